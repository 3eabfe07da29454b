"""Reads Windows' object files, for x86-64."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from netkiln.backends.cpu.llvm.objects.parts import (
    CACHE_LINE,
    Kind,
    Parsed,
    Relocation,
    Symbol,
    addend_at,
    append,
    name_at,
    unknown,
)

MAGIC = b"\x64\x86"  # the machine type
_HEADER, _SECTION = struct.Struct("<2xH4xII4x"), struct.Struct("<8s8xIII4xH2xI")
_SYMBOL, _RELOCATION = struct.Struct("<8sIH2xBB"), struct.Struct("<IIH")
_LOADED = (b".text", b".rdata")  # the rest describes frames, for exceptions and debuggers
_IS_CODE, _HAS_MANY_RELOCATIONS = 0x20, 0x01000000  # flags of sections
_EXTERNAL = 2  # a class of symbols
_ADDR64, _REL32, _REL32_5 = 1, 4, 9


class _Section(NamedTuple):
    name: bytes
    size: int
    offset: int
    relocations_offset: int
    relocation_count: int
    flags: int

    @property
    def alignment(self) -> int:
        """Each constant is a section of its own, so only code is given whole cache lines."""
        stated = 1 << (self.flags >> 20 & 15) >> 1
        return max(stated, CACHE_LINE if self.flags & _IS_CODE else 1)


def parse(code: bytes, content: bytearray) -> Parsed:
    count, symbols_offset, symbol_count = _HEADER.unpack_from(code)
    headers = _SECTION.iter_unpack(code[_HEADER.size : _HEADER.size + count * _SECTION.size])
    sections = {number: x for number, x in enumerate(map(_Section._make, headers), 1) if x.name.startswith(_LOADED)}
    starts = {
        number: append(content, code[x.offset : x.offset + x.size], x.alignment) for number, x in sections.items()
    }

    names = code[symbols_offset + symbol_count * _SYMBOL.size :]
    symbols, exports, at = dict[int, Symbol](), {}, 0
    while at < symbol_count:
        short, value, home, storage, extra_records = _SYMBOL.unpack_from(code, symbols_offset + at * _SYMBOL.size)
        # A long name is four zeros, and then an offset into the names.
        name = name_at(short + b"\0", 0) or name_at(names, int.from_bytes(short[4:], "little"))
        symbols[at] = starts[home] + value if home in starts else name
        if home in starts and storage == _EXTERNAL and sections[home].flags & _IS_CODE:
            exports[name] = starts[home] + value
        at += 1 + extra_records

    relocations = list[Relocation]()
    for number, section in sections.items():
        for offset, symbol, kind in _relocations_of(section, code):
            place = starts[number] + offset
            if kind == _ADDR64:
                relocations.append((place, Kind.ADDRESS, symbols[symbol], addend_at(content, place, 8), False))
            elif _REL32 <= kind <= _REL32_5:
                # The distance is from the instruction's end, and the type says how many bytes follow the field.
                addend = addend_at(content, place, 4) - 4 - (kind - _REL32)
                relocations.append((place, Kind.DISTANCE, symbols[symbol], addend, False))
            else:
                raise unknown("relocation type", kind)
    return Parsed(False, exports, relocations)


def _relocations_of(section: _Section, code: bytes) -> Iterator[tuple[int, int, int]]:
    first, count = 0, section.relocation_count
    if section.flags & _HAS_MANY_RELOCATIONS:  # the true count is in a record of its own
        first, count = 1, _RELOCATION.unpack_from(code, section.relocations_offset)[0]
    start, stop = (section.relocations_offset + at * _RELOCATION.size for at in (first, count))
    return _RELOCATION.iter_unpack(code[start:stop])
