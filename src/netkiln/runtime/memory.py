"""Memory that native code works in."""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

from netkiln.errors import InputError

HUGE_PAGE = 2 << 20


def address_of(buffer: memoryview | mmap.mmap) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def too_large(size: int) -> InputError:
    return InputError(f"these inputs need {size / 2**30:,.1f} GiB of memory, which this machine cannot give")


def release_free_heap() -> None:
    """Give the system the memory that has been freed, which the GNU C library otherwise keeps."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Region:
    """Zeroed bytes that cost nothing until they are touched, and that a forked process does not share."""

    def __init__(self, size: int) -> None:
        private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
        try:
            self._map = mmap.mmap(-1, size + HUGE_PAGE, **private)
        except (OSError, OverflowError):
            raise too_large(size) from None
        self._start = -address_of(self._map) % HUGE_PAGE
        self.address, self.size = address_of(self._map) + self._start, size
        self.bytes = memoryview(self._map)[self._start : self._start + size]

    def expect(self, used: int) -> None:
        """Ask for huge pages, except for a first one that would be mostly wasted."""
        if sys.platform == "linux" and self.size > (skipped := HUGE_PAGE if used < HUGE_PAGE // 2 else 0):
            with suppress(OSError):  # a kernel may be built without them
                self._map.madvise(mmap.MADV_HUGEPAGE, self._start + skipped, self.size - skipped)

    def expect_little(self) -> None:
        """Ask for no huge pages, which some systems give unasked."""
        if sys.platform == "linux":
            with suppress(OSError):
                self._map.madvise(mmap.MADV_NOHUGEPAGE)
