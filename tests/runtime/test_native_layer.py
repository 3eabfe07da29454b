"""The interpreter on other systems, and the guard pages themselves."""

import ctypes
import signal

import numpy as np
import pytest
from support.processes import linux_only, start_python

from netkiln.backends.cpu.llvm.emit import Module
from netkiln.backends.cpu.llvm.link import link
from netkiln.backends.cpu.llvm.machine import assembly, compile_module, host_target
from netkiln.backends.cpu.llvm.values import ADDRESS, U16, U32, Ptr
from netkiln.backends.cpu.runtime.interpreter import emit_interpreter
from netkiln.backends.cpu.target import Target


def test_a_store_of_one_narrowed_lane_touches_nothing_else():
    module = Module(host_target())
    k, lanes = module.function("f", None, ADDRESS, ADDRESS, exported=True), module.target.lanes
    wide, narrow = k.parameters
    Ptr(narrow, U16).store((Ptr(wide, U32).load(lanes) >> 16).to(U16), k.first_lanes(1, lanes))
    source, memory, library = np.full(lanes, 7 << 16, np.uint32), np.ones(2, np.uint16), link(compile_module(module))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library["f"])(source.ctypes.data, memory.ctypes.data)
    assert memory.tolist() == [7, 1]


@pytest.mark.parametrize(
    ("triple", "starts_threads_with"),
    [
        ("aarch64-unknown-linux-gnu", "pthread_create"),
        ("arm64-apple-macosx", "pthread_create"),
        ("x86_64-pc-windows-msvc", "CreateThread"),
        ("wasm32-unknown-unknown", None),
        ("thumbv7em-none-eabi", None),
    ],
)
def test_the_interpreter_compiles_for_other_systems(triple, starts_threads_with):
    emit_interpreter(module := Module(Target(triple, "", frozenset())))
    text = assembly(module)
    assert [name for name in ("pthread_create", "CreateThread") if name in text] == [
        *filter(None, [starts_threads_with])
    ]


@linux_only
@pytest.mark.parametrize(("edge", "offset"), [("end", 12), ("start", -1)])
def test_a_stray_read_crashes_under_guard(edge, offset):
    code = f"""
        import ctypes, resource
        from netkiln.runtime.guard import _Guarded
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        buffer = _Guarded(12)
        print(ctypes.string_at(buffer.address, 12).hex(), flush=True)
        ctypes.string_at(buffer.address + {offset}, 1)
    """
    process = start_python(code, NETKILN_GUARD=edge)
    assert (process.communicate()[0], process.returncode) == ("ff" * 12 + "\n", -signal.SIGSEGV)
