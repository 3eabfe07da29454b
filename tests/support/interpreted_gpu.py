"""A device that runs kernels with Triton's interpreter on NumPy memory, and fails any access outside their buffers."""

import contextlib
import ctypes
import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from netkiln.backends.cuda.device import Copy
from netkiln.backends.cuda.walk import Walk

_POISON = 0xFF
_builder = interpreter.interpreter_builder
_bounds = {}
"""The bytes that each launch may touch, by its kernel and arguments."""


def _elementwise(function):
    def apply(*operands):
        result = np.asarray(function(*(x.handle.data for x in operands)), operands[0].handle.data.dtype)
        dtype = operands[0].dtype
        is_block = any(x.type.is_block() for x in operands)
        return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return apply


_SAME_NAMES = ["exp", "expm1", "log", "log1p", "sin", "cos", "atan", "tanh", "floor", "ceil", "rint", "fmod", "pow"]
_FUNCTIONS = {name: getattr(np, name) for name in _SAME_NAMES}
_FUNCTIONS |= {"erf": np.vectorize(math.erf, otypes=[float]), "sqrt_rn": np.sqrt, "div_rn": np.divide}
_LIBDEVICE = SimpleNamespace(**{name: _elementwise(function) for name, function in _FUNCTIONS.items()})


def _numbers(handle):
    """The interpreter holds a bfloat16 as an integer, truncates to it, and cannot multiply it."""
    return handle.data.view(ml_dtypes.bfloat16).astype(np.float32) if handle.dtype == tl.bfloat16 else handle.data


def _cast(self, source, type, rounding=None):
    if type.scalar == tl.bfloat16:
        return TensorHandle(_numbers(source).astype(ml_dtypes.bfloat16).view(np.uint16), type.scalar)
    return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(type)), type.scalar)


def _dot(self, a, b, total, precision, *settings):
    factors = [_numbers(a), _numbers(b)]
    if precision.name == "TF32":  # tensor cores ignore the low 13 bits
        factors = [(x.view(np.int32) & -0x2000).view(np.float32) for x in factors]
    return TensorHandle(np.matmul(*factors, dtype=np.float32) + total.data, total.dtype.scalar)


def _splat(self, type, scalar):
    """The interpreter's own gives the result of a comparison the type of its operands."""
    return TensorHandle(np.full(type.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _all_ones(self, type):
    return TensorHandle(~np.zeros(1, interpreter._get_np_dtype(type)), type.scalar)


def _checked(access, mask_at, bounds):
    def checked(self, pointers, *rest):
        touched = pointers.data[np.broadcast_to(rest[mask_at].data.astype(bool), pointers.data.shape)]
        inside = np.any([(start <= touched) & (touched < end) for start, end in bounds], 0)
        assert inside.all(), "a kernel reaches outside its buffers"
        return access(self, pointers, *rest)

    return checked


def note_bounds(patch):
    launch = Walk._launch

    def noting(walk, step, buffers):
        spans = [(x.memory.address, x.memory.address + x.nbytes) for x in (*buffers, walk.resident.status)]
        emit, walk.emit = walk.emit, (commands := []).append
        launch(walk, step, buffers)
        walk.emit = emit
        for command in commands:
            _bounds.update({(x.source, *command.arguments): spans for x in step.routines})
            emit(command)

    patch.setattr(Walk, "_launch", noting)


def interpret(source, programs, arguments):
    names = {"tl": tl, "core": tl.core, "libdevice": _LIBDEVICE}
    exec(source.text, names)
    tensors = []
    for (_, name), argument in zip(source.signature, arguments, strict=True):
        type, held = tl.str_to_ty(name, None), np.uint64 if name[0] == "*" else f"int{name[1:]}"
        tensors.append(tl.tensor(TensorHandle(np.array([argument], held), type), type))
    assert all(arguments[at] % 16 == 0 for at in source.aligned), "a hint to the compiler is false"
    with _interpreting(names["kernel"], _bounds[source, *arguments]):
        _builder.set_grid_dim(programs, 1, 1)
        for program in reversed(range(programs)):
            _builder.set_grid_idx(program, 0, 0)
            names["kernel"](*tensors)


@contextlib.contextmanager
def _interpreting(kernel, bounds):
    """Triton is changed only meanwhile, so that the same process can compile too."""
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(interpreter._patch_lang(kernel).restore)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(triton.JITFunction, "__call__", lambda self, *args, **options: self.fn(*args, **options))
        patch.setattr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        mended = {"cast_impl": _cast, "create_fp_to_fp": _cast, "create_dot": _dot, "get_all_ones_value": _all_ones}
        for name, method in (mended | {"create_splat": _splat}).items():
            patch.setattr(InterpreterBuilder, name, method)
        for name, mask_at in {"create_masked_load": 0, "create_masked_store": 1}.items():
            patch.setattr(InterpreterBuilder, name, _checked(getattr(InterpreterBuilder, name), mask_at, bounds))
        yield


class Interpreted:
    ordinal = 0

    def __init__(self):
        self.memory, self.sources = {}, []

    def claimed(self):
        return contextlib.nullcontext()

    def allocate(self, size):
        memory = np.full(size + 256, _POISON, np.uint8)
        self.memory[address := memory.ctypes.data + -memory.ctypes.data % 256] = memory
        return address

    def free(self, address):
        del self.memory[address]

    def upload(self, address, array):
        array = np.ascontiguousarray(array)
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address, array):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def load(self, sources):
        self.sources += sources
        return sources

    def submit(self, command):
        (ctypes.memmove if isinstance(command, Copy) else interpret)(*command)

    def record(self, commands):
        return lambda: [self.submit(command) for command in commands]

    def wait(self):
        pass


def install(patch):
    """From now on, every model for the device "cuda" gets the device that this returns."""
    note_bounds(patch)
    device = Interpreted()
    patch.setattr("netkiln.runtime.cuda.open_device", lambda ordinal, threads: device)
    return device
