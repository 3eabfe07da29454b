"""The loader. Code for another system runs here too, wherever the CPU and the calling convention agree."""

import ctypes
import math
import platform
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.processes import linux_only

import netkiln
from netkiln.backends.cpu.llvm.emit import Module
from netkiln.backends.cpu.llvm.link import link
from netkiln.backends.cpu.llvm.machine import compile_module, compile_text, host_target
from netkiln.backends.cpu.llvm.objects import merged
from netkiln.backends.cpu.llvm.values import ADDRESS, F64, I64, U8, Ptr
from netkiln.runtime import compiler

EXAMPLES = Path(__file__).parents[2] / "examples"
HOST = host_target().triple
APPLE, WINDOWS = f"{HOST.partition('-')[0]}-apple-darwin23", "x86_64-pc-windows-msvc"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="borrows Linux's C library")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
# Every convention passes and returns one double in the same register.
every_format = pytest.mark.parametrize(
    "triple", [HOST, pytest.param(APPLE, marks=on_linux), pytest.param(WINDOWS, marks=[on_linux, on_x86])]
)
OF_A_DOUBLE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)


@every_format
def test_linked_code_reaches_its_data_its_jump_tables_and_the_c_library(triple):
    module = Module(replace(host_target(), triple=triple))
    k = module.function("a_function_with_a_long_name", F64, F64, exported=True)
    table, (x,) = Ptr(k.address_of(module.data(bytes(range(250)) * 40)), U8), k.parameters
    for case in k.switch(x.to(I64), range(20)):
        looked_up = table[x.to(I64) + 486 * case].to(F64) + table[490 * case + 7].to(F64)
        k.ret(k.call("atan", F64, (looked_up + x) * (0.001 * case + 0.003)))
    k.ret(x)
    library = link(compile_module(module))
    xs = [case + 0.25 for case in range(20)]
    wanted = [
        math.atan((487 * case % 250 + (490 * case + 7) % 250 + x) * (0.001 * case + 0.003)) for case, x in enumerate(xs)
    ]
    assert list(map(OF_A_DOUBLE(library["a_function_with_a_long_name"]), xs)) == pytest.approx(wanted, rel=1e-12)


@every_format
def test_objects_call_each_other_and_take_each_others_addresses(triple):
    module = Module(target := replace(host_target(), triple=triple))
    inner, outer = module.function("inner", F64, F64), module.function("outer", F64, F64)
    inner.ret(inner.parameters[0] * 1.25)
    by_address = outer.opaque(outer.address_of("inner").to(I64)).to(ADDRESS)
    outer.ret(outer.call(by_address, F64, outer.call("inner", F64, outer.parameters[0]) + 3.5))
    library = link(merged([compile_text(module.alone(k), target) for k in (outer, inner)]))
    assert OF_A_DOUBLE(library["outer"])(2) == 7.5


def test_a_frame_may_span_many_pages():
    """Windows has such a function call the system, which touches each page in turn."""
    k = (module := Module(host_target())).function("f", F64, F64, exported=True)
    numbers = k.stack(F64, 20_000)
    with k.loop(20_000) as at:
        numbers[at] = at.to(F64) * 2
    k.ret(numbers[k.parameters[0].to(I64)])
    library = link(compile_module(module))
    assert OF_A_DOUBLE(library["f"])(12_345) == 24_690


@on_linux
def test_a_whole_model_runs_from_apples_object_format(monkeypatch):
    target = replace(host_target(), triple=APPLE)
    monkeypatch.setattr(compiler, "host_target", lambda: target)
    digits = np.load(EXAMPLES / "digits.npz")
    found = netkiln.compile(netkiln.load(EXAMPLES / "digits.onnx"), threads=2).run({"image": digits["image"]})
    assert np.mean(found["probabilities"].argmax(1) == digits["label"]) > 0.95


@linux_only
def test_code_is_not_writable():
    (module := Module(host_target())).function("f", None, exported=True)
    library = link(compile_module(module))
    mappings = (line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines())
    (access,) = [access for span, access in mappings if library["f"] in range(*(int(x, 16) for x in span.split("-")))]
    assert access.startswith("r-x")


def test_a_function_that_the_process_lacks_is_named():
    k = (module := Module(host_target())).function("f", None, exported=True)
    k.call_void("no_such_function")
    with pytest.raises(netkiln.Error, match="calls no_such_function"):
        link(compile_module(module))
