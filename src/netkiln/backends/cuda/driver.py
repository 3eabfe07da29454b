"""A GPU, through the CUDA driver. Work goes to the default stream of the primary context, which others share."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cuda

from netkiln import forks
from netkiln.backends.cuda.compiler import WARP, compile_source, cuda_needed
from netkiln.backends.cuda.device import Command, Copy
from netkiln.backends.cuda.source import Source
from netkiln.background import in_parallel
from netkiln.errors import Error, UnsupportedError
from netkiln.ir import Array

_LEAST_CAPABILITY = 80
_FIRST_DRIVERS = {12: 525, 13: 580}
"""The first release of the Linux driver for each major version of CUDA."""
_STAGING_BYTES = 16 << 20
_DEFAULT_STREAM = 0
_HIDDEN_ARGUMENTS = (0, 0)
"""Triton ends every kernel's parameters with two pointers to scratch space, which these kernels do not use."""


class _Kernel(NamedTuple):
    function: Any
    threads: int
    shared_bytes: int


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(cuda, name)(*arguments)
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        wanted = f" for another {arguments[0] / 2**20:,.0f} MB" if name == "cuMemAlloc" else ""
        raise Error(f"the GPU has too little free memory{wanted}")
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        raise UnsupportedError("the NVIDIA driver finds no GPU")
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise Error(f"the NVIDIA driver failed in {name}: {status.name}")
    return results[0] if results else None


def _release(context: Any, name: str, handle: Any) -> None:
    """This may run in any thread, and has nobody to tell of a failure."""
    cuda.cuCtxPushCurrent(context)
    getattr(cuda, name)(handle)
    cuda.cuCtxPopCurrent()


def _open(ordinal: int) -> tuple[Any, int]:
    """The device's primary context, which is kept for the life of the process, and its compute capability."""
    try:
        _call("cuInit", 0)
    except RuntimeError:  # the bindings could not load the library
        raise UnsupportedError('the device "cuda" needs the NVIDIA driver, which is not installed') from None
    if ordinal >= (count := _call("cuDeviceGetCount")):
        raise UnsupportedError(f"there is no GPU {ordinal}; the NVIDIA driver finds {count}")
    device, names = _call("cuDeviceGet", ordinal), cuda.CUdevice_attribute
    major = _call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    if 10 * major + minor < _LEAST_CAPABILITY:
        raise UnsupportedError(f"GPU {ordinal} has compute capability {major}.{minor}, but netkiln needs 8.0 or more")
    _check_driver(ordinal, 10 * major + minor)
    return _call("cuDevicePrimaryCtxRetain", device), 10 * major + minor


def _check_driver(ordinal: int, capability: int) -> None:
    major, rest = divmod(_call("cuDriverGetVersion"), 1000)
    if major < (needed := cuda_needed(capability)):
        release = f" (release {_FIRST_DRIVERS[needed]} or later)" if needed in _FIRST_DRIVERS else ""
        raise UnsupportedError(
            f"the NVIDIA driver supports CUDA {major}.{rest // 10}, but Triton's kernels for GPU {ordinal} "
            f"need a driver for CUDA {needed}{release}"
        )


class Gpu:
    def __init__(self, ordinal: int, threads: int) -> None:
        """`threads` compile kernels."""
        self.ordinal, self._threads, self._lock = ordinal, threads, forks.Lock()
        self._context, self._capability = _open(ordinal)
        with self.claimed():
            self._capturing = _call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._tie(self, "cuStreamDestroy", self._capturing)
            self._staging = int(_call("cuMemHostAlloc", _STAGING_BYTES, 0))
            self._tie(self, "cuMemFreeHost", self._staging)
        self._staged = 0
        """How much of the pinned memory holds uploads that may still be under way."""

    def _tie(self, owner: object, release: str, handle: Any) -> None:
        weakref.finalize(owner, _release, self._context, release, handle).atexit = False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._lock:
            _call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                cuda.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(_call("cuMemAlloc", min(size, 2**63)))

    def free(self, address: int) -> None:
        _release(self._context, "cuMemFree", address)

    def upload(self, address: int, array: Array) -> None:
        array = np.ascontiguousarray(array)
        for start, size in _pieces(array.nbytes):
            if self._staged + size > _STAGING_BYTES:
                self.wait()
            ctypes.memmove(self._staging + self._staged, array.ctypes.data + start, size)
            _call("cuMemcpyHtoDAsync", address + start, self._staging + self._staged, size, _DEFAULT_STREAM)
            self._staged += size

    def download(self, address: int, array: Array) -> None:
        for start, size in _pieces(array.nbytes):
            _call("cuMemcpyDtoHAsync", self._staging, address + start, size, _DEFAULT_STREAM)
            self.wait()
            ctypes.memmove(array.ctypes.data + start, self._staging, size)

    def load(self, sources: Sequence[Source]) -> list[_Kernel]:
        binaries = in_parallel(lambda source: compile_source(source, self._capability), sources, self._threads)
        kernels = []
        for source, binary in zip(sources, binaries, strict=True):
            self._tie(self, "cuModuleUnload", module := _call("cuModuleLoadData", binary.cubin))
            function = _call("cuModuleGetFunction", module, binary.name.encode())
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, limit, binary.shared_bytes)
            kernels.append(_Kernel(function, WARP * source.warps, binary.shared_bytes))
        return kernels

    def submit(self, command: Command, stream: Any = _DEFAULT_STREAM) -> None:
        if isinstance(command, Copy):
            _call("cuMemcpyDtoDAsync", *command, stream)
            return
        # The driver reads a 32-bit parameter from the low half of its word.
        words = np.array([*command.arguments, *_HIDDEN_ARGUMENTS], np.int64)
        places = words.ctypes.data + words.itemsize * np.arange(len(words))
        function, threads, shared = command.kernel
        _call("cuLaunchKernel", function, command.programs, 1, 1, threads, 1, 1, shared, stream, places.ctypes.data, 0)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        _call("cuStreamBeginCapture", self._capturing, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for command in commands:
                self.submit(command, self._capturing)
        finally:
            graph = _call("cuStreamEndCapture", self._capturing)
        try:
            executable = _call("cuGraphInstantiate", graph, 0)
        finally:
            cuda.cuGraphDestroy(graph)

        def replay() -> None:
            _call("cuGraphLaunch", executable, _DEFAULT_STREAM)

        self._tie(replay, "cuGraphExecDestroy", executable)
        return replay

    def wait(self) -> None:
        _call("cuStreamSynchronize", _DEFAULT_STREAM)
        self._staged = 0


def _pieces(size: int) -> list[tuple[int, int]]:
    return [(start, min(size - start, _STAGING_BYTES)) for start in range(0, size, _STAGING_BYTES)]
