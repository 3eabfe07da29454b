"""Runs the scalar code generators on arrays, a chosen number of lanes at a time."""

import ctypes
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Module
from netkiln.backends.cpu.llvm.link import link
from netkiln.backends.cpu.llvm.machine import compile_module, host_target
from netkiln.backends.cpu.llvm.values import ADDRESS, I64, Ptr

HOST = host_target()
_ON_X86 = HOST.triple.startswith("x86_64")
_AVX2 = HOST.features & {"sse4.1", "avx", "avx2", "fma", "f16c"}
# The host, and older CPUs whose code also runs on it, with the lanes to try.
SETUPS = {"host": (HOST, HOST.lanes), "one lane": (HOST, 1)}
if _ON_X86:
    SETUPS["avx2"] = replace(HOST, cpu="x86-64", features=_AVX2).shaped_like("avx2"), 8
    SETUPS["sse2"] = replace(HOST, cpu="x86-64", features=frozenset()).shaped_like("portable"), 4


class Job(NamedTuple):
    """`body` takes and gives values in register types."""

    body: object
    arrays: tuple
    result: np.dtype


def map_job(op, *arrays):
    dtypes = [x.dtype for x in arrays]
    apply = partial(scalar.apply_map, op, dtypes)
    return Job(lambda *operands: apply(operands), arrays, op.result_dtype(*dtypes))


def module_of(jobs, target, lanes):
    module = Module(target)
    for number, job in enumerate(jobs):
        k = module.function(f"job{number}", None, I64, *[ADDRESS] * (1 + len(job.arrays)), exported=True)
        count, output, *inputs = k.parameters
        with k.loop(0, count, lanes) as at:
            operands = [
                scalar.decode((Ptr(address, scalar.storage_type(x.dtype)) + at).load(lanes), x.dtype)
                for address, x in zip(inputs, job.arrays, strict=True)
            ]
            value = job.body(*operands)
            assert value.ty == scalar.register_type(job.result).times(lanes)
            (Ptr(output, scalar.storage_type(job.result)) + at).store(scalar.encode(value, job.result))
    return module


def run(jobs, setup="host"):
    target, lanes = SETUPS[setup] if isinstance(setup, str) else setup
    library, results = link(compile_module(module_of(jobs, target, lanes))), []
    for number, job in enumerate(jobs):
        count = len(job.arrays[0])
        padded = count + -count % lanes
        buffers = [np.zeros(padded, job.result), *(np.resize(x, padded) for x in job.arrays)]
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(buffers))
        signature(library[f"job{number}"])(padded, *(x.ctypes.data for x in buffers))
        results.append(buffers[0][:count])
    return results


def run_map(op, *arrays, setup="host"):
    return run([map_job(op, *arrays)], setup)[0]


def random_bits(dtype, count, seed=0):
    """Every exponent is as likely as any other."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


def corners(dtype):
    """The values of a type where operations tend to go wrong."""
    if dtype == ir.BOOL:
        return np.array([False, True])
    low, high = ir.dtypes.limits(dtype)
    if dtype in ir.INTEGERS:
        numbers = [low, low + 1, high - 1, high, high // 2 + 1, *range(-3, 9), 15, 16, 31, 32, 33, 63, 64, 100, 257]
        return np.array([n for n in numbers if low <= n <= high], ir.dtypes.working_type(dtype)).astype(dtype)
    sizes = np.array([0, 5e-324, 1e-310, 1e-45, 1e-40, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 255.9, 256, 1e9, high, np.inf])
    sizes = np.concatenate([sizes, 2.0 ** np.array([23, 24, 31, 32, 52, 53, 63, 64]), [2**23 + 1, 2**31 - 0.5]])
    with np.errstate(all="ignore"):
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))
