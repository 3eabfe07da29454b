"""Stands in for `cuda.bindings.driver`. Work waits in a queue until a synchronise, as on a real stream."""

import contextlib
import ctypes
import itertools
import re

from cuda.bindings import driver as real
from support.interpreted_gpu import Interpreted, interpret, note_bounds

from netkiln.backends.cuda import driver
from netkiln.backends.cuda.compiler import compile_source

_WORDS = {"32": ctypes.c_int32, "64": ctypes.c_int64}


def has_real_driver():
    try:
        real.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


class FakeDriver:
    def __init__(self, patch):
        self.calls, self.failures, self.capability = [], {}, (9, 0)
        self.version = 13000
        self.host, self.held = Interpreted(), {}
        self._numbers, self._compiled, self._queue, self._capture, self._depth = itertools.count(16), {}, [], None, 0
        self._checks_types = not has_real_driver()
        note_bounds(patch)
        patch.setattr(driver, "cuda", self)
        patch.setattr(driver, "compile_source", self._compile)

    def _compile(self, source, capability):
        binary = compile_source(source, capability)
        self._compiled[binary.cubin] = source, binary
        return binary

    def __getattr__(self, name):
        original = getattr(real, name)
        if not name.startswith("cu"):
            return original

        def call(*arguments):
            if self._checks_types and name not in self.calls:
                with contextlib.suppress(RuntimeError):  # the bindings convert arguments before they seek the library
                    original(*arguments)
            assert self._depth or re.match("cuInit|cuDriver|cuDevice|cuCtxPush", name), f"{name} has no context"
            self.calls.append(name)
            if name in self.failures:
                return getattr(real.CUresult, self.failures[name]), None
            return real.CUresult.CUDA_SUCCESS, self._answer(name, *arguments)

        return call

    def _hold(self, kind, content):
        self.held[number := next(self._numbers)] = content
        return kind(number)

    def _enqueue(self, stream, *work):
        (self._capture if int(stream) else self._queue).append(work)

    def _answer(self, name, *arguments):
        match name, *arguments:
            case ("cuInit", 0):
                pass
            case ("cuDriverGetVersion",):
                return self.version
            case ("cuDeviceGetCount",):
                return 1
            case ("cuDeviceGet", 0):
                return real.CUdevice(0)
            case ("cuDeviceGetAttribute", attribute, _):
                return self.capability[attribute.name.endswith("MINOR")]
            case ("cuDevicePrimaryCtxRetain", _):
                return real.CUcontext(1)
            case ("cuCtxPushCurrent", _) | ("cuCtxPopCurrent",):
                self._depth += 1 if arguments else -1
            case ("cuStreamCreate", 1):
                return self._hold(real.CUstream, None)
            case ("cuMemAlloc", size):
                return real.CUdeviceptr(self.host.allocate(size))
            case ("cuMemHostAlloc", size, 0):
                return self.host.allocate(size)
            case ("cuMemFree" | "cuMemFreeHost", address):
                self.host.free(address)
            case ("cuStreamDestroy" | "cuModuleUnload" | "cuGraphDestroy" | "cuGraphExecDestroy", handle):
                del self.held[int(handle)]
            case ("cuMemcpyHtoDAsync" | "cuMemcpyDtoHAsync" | "cuMemcpyDtoDAsync", destination, source, size, stream):
                self._enqueue(stream, ctypes.memmove, destination, source, size)
            case ("cuModuleLoadData", cubin):
                assert cubin.startswith(b"\x7fELF")
                return self._hold(real.CUmodule, [*self._compiled[cubin], 0])
            case ("cuModuleGetFunction", module, entry):
                assert f".entry {entry.decode()}(" in self.held[int(module)][1].ptx
                return real.CUfunction(int(module))
            case ("cuFuncSetAttribute", function, _, shared):
                self.held[int(function)][2] = shared
            case ("cuLaunchKernel", function, programs, 1, 1, threads, 1, 1, shared, stream, parameters, 0):
                source, binary, allowed = self.held[int(function)]
                assert programs > 0 and binary.shared_bytes <= shared <= allowed
                assert re.search(rf"\.(reqntid|maxntid) {threads}\b", binary.ptx)
                widths = re.findall(r"\.param \.\w(\d+)", re.search(r"\.entry \w+\((.*?)\)", binary.ptx, re.S)[1])
                assert len(widths) == len(source.signature) + len(driver._HIDDEN_ARGUMENTS)
                places = (ctypes.c_uint64 * len(widths)).from_address(parameters)
                *values, scratch, profile = (
                    _WORDS[x].from_address(at).value for x, at in zip(widths, places, strict=True)
                )
                assert (scratch, profile) == (0, 0)
                self._enqueue(stream, interpret, source, programs, values)
            case ("cuStreamBeginCapture", stream, _) if int(stream) and self._capture is None:
                self._capture = []
            case ("cuStreamEndCapture", _):
                work, self._capture = self._capture, None
                return self._hold(real.CUgraph, work)
            case ("cuGraphInstantiate", graph, 0):
                return self._hold(real.CUgraphExec, self.held[int(graph)])
            case ("cuGraphLaunch", graph, 0):
                self._queue += self.held[int(graph)]
            case ("cuStreamSynchronize", 0):
                while self._queue:
                    function, *operands = self._queue.pop(0)
                    function(*operands)
            case _:
                raise AssertionError(f"{name}{arguments} is not a call that this driver knows")
        return None
