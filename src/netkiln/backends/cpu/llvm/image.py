"""Merges x86-64 ELF objects into one run of bytes, which needs little more than a copy to run at any address."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from netkiln.errors import UnsupportedError

_ALLOCATED, _SYMBOL_TABLE, _RELOCATIONS = 2, 2, 4
_ABSOLUTE, _RELATIVE, _CALL, _THROUGH_TABLE = 1, 2, 4, (9, 41, 42)
_JUMP_TO_NEXT_WORD = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"
_LINE = 64


class Image(NamedTuple):
    """Code and read-only data. Places are offsets into the content."""

    content: bytes
    exports: dict[str, int]
    pointers: list[tuple[int, int]]
    """The place of each word that must hold an address in the image, and the place that it points to."""
    imports: list[tuple[int, str]]
    """The place of each word that must hold the address of a function of the process, and that function's name."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    applies_to: int
    alignment: int
    entry_size: int


class _Object:
    """A relocatable object that has no writable data."""

    def __init__(self, code: bytes, content: bytearray) -> None:
        """Appends its sections to the content."""
        table_offset, count = struct.unpack_from("<40xQ12xH", code)
        sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", code, table_offset + 64 * at)) for at in range(count)]
        parts = [code[section.offset : section.offset + section.size] for section in sections]
        starts = {}
        for at, section in enumerate(sections):
            if section.flags & _ALLOCATED:
                starts[at] = _append(content, parts[at], max(section.alignment, _LINE))

        self.symbols: list[int | str] = []
        """The place of each, or its name if it is defined elsewhere."""
        self.exports: dict[str, int] = {}
        table = next(at for at, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
        names = parts[sections[table].link]
        for name_offset, attributes, home, value in struct.iter_unpack("<IBxHQ8x", parts[table]):
            name, place = names[name_offset : names.index(0, name_offset)].decode(), starts.get(home, 0) + value
            self.symbols.append(name if name and not home else place)
            if home and attributes >> 4:
                self.exports[name] = place

        self.relocations = [
            (starts[section.applies_to] + offset, kind, self.symbols[symbol], addend)
            for section, part in zip(sections, parts, strict=True)
            if section.kind == _RELOCATIONS and section.applies_to in starts
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", part)
        ]


def _append(content: bytearray, part: bytes, alignment: int) -> int:
    content += bytes(-len(content) % alignment) + part
    return len(content) - len(part)


def merged(objects: Sequence[bytes]) -> Image:
    content = bytearray()
    parsed = [_Object(code, content) for code in objects]
    image = Image(b"", {name: place for x in parsed for name, place in x.exports.items()}, [], [])
    stubs: dict[int | str, int] = {}

    def stub(symbol: int | str) -> int:
        """A jump, followed by the symbol's address. Code reaches through it what may lie more than 2 GB away."""
        if symbol not in stubs:
            stubs[symbol] = _append(content, _JUMP_TO_NEXT_WORD + bytes(8), 16)
            if isinstance(symbol, str):
                image.imports.append((stubs[symbol] + 8, symbol))
            else:
                image.pointers.append((stubs[symbol] + 8, symbol))
        return stubs[symbol]

    for place, kind, symbol, addend in (relocation for x in parsed for relocation in x.relocations):
        if isinstance(symbol, str):
            symbol = image.exports.get(symbol, symbol)
        near = stub(symbol) if isinstance(symbol, str) else symbol
        if kind == _ABSOLUTE:
            image.pointers.append((place, near + addend))
        elif kind in (_RELATIVE, _CALL, *_THROUGH_TABLE):
            target = stub(symbol) + 8 if kind in _THROUGH_TABLE else near
            struct.pack_into("<i", content, place, target + addend - place)
        else:
            raise UnsupportedError(f"the code has a relocation of the unknown kind {kind}")
    return image._replace(content=bytes(content))
