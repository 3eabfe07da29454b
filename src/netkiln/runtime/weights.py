"""Streams a model's constants into one run of bytes."""

import io
import zlib
from typing import IO

import numpy as np

from netkiln.backends.cpu.runtime.program import ALIGNMENT
from netkiln.runtime.arrays import Array
from netkiln.runtime.memory import address_of

_SAMPLE = 4096


class WeightWriter:
    """Each array is aligned, and identical ones are stored once. Padding at the end keeps a wide load in bounds."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size, self.checksum = file, 0, 0
        self._offsets: dict[tuple[int, int, int], int] = {}

    def store(self, array: Array) -> int:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        sample = (len(content), zlib.crc32(content[:_SAMPLE]), zlib.crc32(content[-_SAMPLE:]))
        if sample in self._offsets:
            self.file.seek(self._offsets[sample])
            same = self.file.read(len(content)) == content.tobytes()
            self.file.seek(self.size)
            if same:
                return self._offsets[sample]
        self._offsets[sample] = offset = self.size
        self._write(content)
        self._write(bytes(-self.size % ALIGNMENT))
        return offset

    def finish(self) -> None:
        self._write(bytes(2 * ALIGNMENT))

    def _write(self, content: bytes | memoryview) -> None:
        self.file.write(content)
        self.size, self.checksum = self.size + len(content), zlib.crc32(content, self.checksum)


def aligned_in_place(file: io.BytesIO) -> memoryview:
    """Finished weights that are kept in memory. The move eats into their padding."""
    content = file.getbuffer()
    shift = -address_of(content) % ALIGNMENT
    content[shift:] = content[: len(content) - shift]
    return content[shift:]
