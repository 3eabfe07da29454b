"""What loading code asks of each operating system: memory that can be run, and the addresses of its functions.

Pages are first writable and then executable, never both. So they need no MAP_JIT on Apple's chips, which is for pages
that are both, and whose switch would stop a thread from running any other model's code while it writes.
"""

import ctypes
import functools
import mmap
import os
import sys
from contextlib import suppress

from netkiln.errors import UnsupportedError

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


def system_function(name: str) -> int:
    for library in _libraries():
        with suppress(AttributeError):
            return ctypes.cast(library[name], _POINTER).value or 0
    raise UnsupportedError(f"the code calls {name}, which this process lacks")


def _forbidden(cause: str) -> UnsupportedError:
    return UnsupportedError(f"this system forbids running generated code: {cause}")


if sys.platform == "win32":
    NO_ACCESS, READ_ONLY, _READ_WRITE, _READ_EXECUTE = 0x01, 0x02, 0x04, 0x20
    _COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
    _THIS_PROCESS = _POINTER(-1)

    _kernel = ctypes.CDLL("kernel32", use_last_error=True)
    _kernel.VirtualAlloc.restype = _POINTER

    @functools.cache
    def _libraries() -> list[ctypes.CDLL]:
        """ntdll has `__chkstk`, with which a function touches each page of a large frame in turn."""
        return [_kernel, ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll")]

    def protect(address: int, size: int, access: int) -> bool:
        """Sets what may be done with whole pages. False if the system refuses."""
        former = ctypes.byref(ctypes.c_ulong())
        return not size or bool(_kernel.VirtualProtect(_POINTER(address), _SIZE(size), access, former))

    class CodePages:
        """Windows never lets the memory of an `mmap` run, so these are allocated and freed by hand."""

        def __init__(self, size: int) -> None:
            self.address: int = _kernel.VirtualAlloc(None, _SIZE(max(size, 1)), _COMMIT_AND_RESERVE, _READ_WRITE)
            # Made now, since the module's names may be gone by the time that Python frees this object.
            self._free = functools.partial(_kernel.VirtualFree, _POINTER(self.address), _SIZE(0), _RELEASE)
            if not self.address:
                raise MemoryError
            self.bytes = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")

        def make_executable(self) -> None:
            if not protect(self.address, len(self.bytes), _READ_EXECUTE):
                raise _forbidden(ctypes.FormatError(ctypes.get_last_error()))
            _kernel.FlushInstructionCache(_THIS_PROCESS, _POINTER(self.address), _SIZE(len(self.bytes)))

        def __del__(self) -> None:
            self._free()

else:
    NO_ACCESS, READ_ONLY = 0, mmap.PROT_READ

    _process = ctypes.CDLL(None, use_errno=True)

    def _libraries() -> list[ctypes.CDLL]:
        return [_process]

    def protect(address: int, size: int, access: int) -> bool:
        """Sets what may be done with whole pages. False if the system refuses."""
        return not size or not _process.mprotect(_POINTER(address), _SIZE(size), access)  # qemu refuses a size of 0

    class CodePages:
        def __init__(self, size: int) -> None:
            memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            self.bytes = memoryview(memory)[:size]

        def make_executable(self) -> None:
            if not protect(self.address, len(self.bytes), mmap.PROT_READ | mmap.PROT_EXEC):
                raise _forbidden(os.strerror(ctypes.get_errno()))
            _flush_instruction_cache(self.address, len(self.bytes))

    def _flush_instruction_cache(address: int, size: int) -> None:
        """Arm's does not follow writes, so it may still hold code that once lay at these addresses."""
        system = os.uname()
        if system.sysname == "Darwin":
            _process.sys_icache_invalidate(_POINTER(address), _SIZE(size))
        elif system.machine == "aarch64":
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](_POINTER(address), _POINTER(address + size))
