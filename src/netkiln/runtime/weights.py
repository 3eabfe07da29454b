"""Streams a model's constants into one run of bytes."""

import functools
import io
import zlib
from typing import IO

import numpy as np

from netkiln.backends.cpu.runtime.program import ALIGNMENT
from netkiln.background import Jobs
from netkiln.runtime.arrays import Array
from netkiln.runtime.memory import HUGE_PAGE, address_of

_SAMPLE = 4096
_SHORT_AXIS = 4
_BATCH = 4 << 20  # so many bytes are worth a thread
_MOST_IN_FLIGHT = 32 << 20  # a larger batch is written at once, so that it is not in memory together with the next


class WeightWriter:
    """Each array is aligned, and identical ones are stored once. Padding at the end keeps a wide load in bounds.

    Another thread writes one batch of arrays while the caller packs the next, so an array must not change once stored.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size, self.checksum = file, 0, 0
        """The file and the checksum are whole only after `finish`."""
        self.in_huge_pages = False
        """Whether large weights are worth mapping so: they stream some 4% faster, but are slower to write."""
        self._offsets: dict[tuple[int, int, int], int] = {}
        self._batch: dict[int, bytes | memoryview] = {}
        """What has yet to be handed to the writer, by its offset."""
        self._batch_start, self._writer = 0, Jobs[int](1)

    def store(self, array: Array) -> int:
        content = contiguous(array).reshape(-1).view(np.uint8).data
        sample = (len(content), zlib.crc32(content[:_SAMPLE]), zlib.crc32(content[-_SAMPLE:]))
        if sample in self._offsets and self._read(self._offsets[sample], len(content)) == content.tobytes():
            return self._offsets[sample]
        self._offsets[sample] = offset = self.size
        self._append(content)
        self._append(bytes(-self.size % ALIGNMENT))
        if self.size - self._batch_start >= _BATCH:
            self._hand_over()
        return offset

    def finish(self) -> None:
        self._append(bytes(2 * ALIGNMENT))
        if self._takes_huge_pages:
            self._append(bytes(-self.size % HUGE_PAGE))
        self._hand_over()
        self._wait()

    @property
    def _takes_huge_pages(self) -> bool:
        return self.in_huge_pages and self.size >= _BATCH

    def _append(self, content: bytes | memoryview) -> None:
        if len(content):
            self._batch[self.size] = content
            self.size += len(content)

    def _read(self, offset: int, size: int) -> bytes:
        if offset in self._batch:
            return bytes(self._batch[offset][:size])
        self._wait()
        self.file.seek(offset)
        return self.file.read(size)

    def _hand_over(self) -> None:
        self._wait()
        first_page = self._batch_start + -self._batch_start % HUGE_PAGE
        pages = range(first_page, self.size if self._takes_huge_pages else 0, HUGE_PAGE)
        job = functools.partial(self._write, self._batch_start, list(self._batch.values()), pages, self.checksum)
        if _BATCH <= self.size - self._batch_start <= _MOST_IN_FLIGHT:
            self._writer.submit("batch", job)
        else:
            self.checksum = job()
        self._batch, self._batch_start = {}, self.size

    def _wait(self) -> None:
        self.checksum = self._writer.results().get("batch", self.checksum)

    def _write(self, offset: int, pieces: list[bytes | memoryview], huge_pages: range, checksum: int) -> int:
        """Gives the checksum of all up to the pieces' end. It may be repeated, as a job is after a failure."""
        for page in huge_pages:  # Linux caches a file in a huge page only where one write fills it
            self.file.seek(page)
            self.file.write(bytes(HUGE_PAGE))
        self.file.seek(offset)
        for piece in pieces:
            self.file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        return checksum


def contiguous(array: Array) -> Array:
    """NumPy's inner loop runs along the last axis, which is slow where that is a panel's group of 2 or 4 integers."""
    if array.flags.c_contiguous or array.ndim < 2 or array.shape[-1] > _SHORT_AXIS:
        return np.ascontiguousarray(array)
    result = np.empty(array.shape, array.dtype)
    for position in range(array.shape[-1]):
        result[..., position] = array[..., position]
    return result


def aligned_in_place(file: io.BytesIO) -> memoryview:
    """Finished weights that are kept in memory. The move eats into their padding."""
    content = file.getbuffer()
    shift = -address_of(content) % ALIGNMENT
    content[shift:] = content[: len(content) - shift]
    return content[shift:]
