"""Turns IR text into machine code, on any number of threads at once.

LLVM allows that if each thread has its own context and target machine. But llvmlite's wrappers take one lock round
every call, so this file calls the C functions beneath them, with the prototypes that llvmlite declares.
"""

import ctypes
import functools
from contextlib import ExitStack
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

_PASSES = ("SimplifyCFG", "SROA", "InstCombine", "SimplifyCFG")
"""Kernels are written as vector code already, so LLVM only has to tidy them."""
_LONG_CALLS = ("ParseAssembly", "RunNewModulePassManager", "TargetMachineEmitToMemory")
"""Only these let go of the GIL, since it takes up to 5 ms to win it back from a thread that is running Python."""


@functools.cache
def _function(name: str) -> Any:
    kind = ctypes.CDLL if name in _LONG_CALLS else ctypes.PyDLL
    symbol, library = f"LLVMPY_{name}", kind(ffi.lib._name, handle=ffi.lib._handle)
    declared, function = getattr(ffi.lib, symbol), library[symbol]
    function.restype = declared.restype
    if declared.argtypes is not None:
        function.argtypes = declared.argtypes
    return function


def _checked(name: str, *arguments: object) -> Any:
    """Calls a function whose last parameter receives a message if it fails."""
    message = ctypes.c_char_p()
    result = _function(name)(*arguments, ctypes.byref(message))
    text = message.value
    if text is not None:
        _function("DisposeString")(message)
    if text:
        raise RuntimeError(f"LLVM refused the generated code: {text.decode(errors='replace')}")
    return result


def generate(text: str, machine: llvm.TargetMachine, as_object: bool) -> bytes:
    """An object file, or else assembly. No other thread may use the machine meanwhile."""
    with ExitStack() as cleanup:

        def owned(resource: Any, dispose: str) -> Any:
            cleanup.callback(_function(dispose), resource)
            return resource

        context = owned(_function("ContextCreate")(), "ContextDispose")
        module = owned(_checked("ParseAssembly", context, text.encode()), "DisposeModule")
        _checked("VerifyModule", module)  # a hundredth of the time, and invalid IR could compile to a wrong answer

        tuning = owned(_function("CreatePipelineTuningOptions")(), "DisposePipelineTuningOptions")
        builder = owned(_function("CreatePassBuilder")(machine, tuning), "DisposePassBuilder")
        passes = owned(_function("CreateNewModulePassManager")(), "DisposeNewModulePassManger")
        for name in _PASSES:
            _function(f"module_Add{name}Pass")(passes)
        _function("RunNewModulePassManager")(passes, module, builder)

        code = owned(_checked("TargetMachineEmitToMemory", machine, module, int(as_object)), "DisposeMemoryBuffer")
        return ctypes.string_at(_function("GetBufferStart")(code), _function("GetBufferSize")(code))
