"""Makes object code callable in this process, in the same way on every system.

Code and constants lie in one mapping, so no distance between them can overflow an instruction. LLVM's own linkers
map sections apart, and abort the process when those land too far from each other.
"""

import struct
from typing import NamedTuple

from netkiln.backends.cpu.llvm import pages


class Image(NamedTuple):
    """Code and read-only data, which need little more than a copy to run from any page. Places are offsets in it."""

    content: bytes
    exports: dict[str, int]
    pointers: list[tuple[int, int]]
    """The place of each word that must hold an address in the image, and the place that it points to."""
    imports: list[tuple[int, str]]
    """The place of each word that must hold the address of a function of the system, and that function's name."""


class Library:
    """`library[name]` is an exported function's address. The code is freed with this object."""

    def __init__(self, image: Image) -> None:
        self._exports, self._pages = image.exports, pages.CodePages(len(image.content))
        memory = self._pages.bytes
        memory[:] = image.content
        for place, offset in image.pointers:
            struct.pack_into("<Q", memory, place, self._pages.address + offset)
        for place, name in image.imports:
            struct.pack_into("<Q", memory, place, pages.system_function(name))
        self._pages.make_executable()

    def __getitem__(self, name: str) -> int:
        return self._pages.address + self._exports[name]


def link(code: Image | bytes) -> Library:
    """Loads an image, or an object file."""
    if isinstance(code, Image):
        return Library(code)
    from netkiln.backends.cpu.llvm.objects import merged  # a warm start does without it

    return Library(merged([code]))
