"""Reads macOS's object files. Their sections come with addresses, and keep their distances in the image."""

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

MAGIC = b"\xcf\xfa\xed\xfe"
_X86, _ARM = 0x01000007, 0x0100000C
_HEADER_BYTES, _SEGMENT_BYTES, _SYMBOL_BYTES = 32, 72, 16
_SEGMENT, _SYMBOL_TABLE = 0x19, 0x2  # load commands
_SECTION = struct.Struct("<16s16xQQIIII16x")
_NOT_LOADED = (b"__compact_unwind", b"__eh_frame")
_EXTERNAL = 1  # a flag of symbols

_UNSIGNED, _ARM_ADDEND = 0, 10
_SUBTRACTOR = {_X86: 5, _ARM: 1}
_KINDS = {
    _X86: {
        **dict.fromkeys((1, 2, 6, 7, 8), (Kind.DISTANCE, False)),  # SIGNED, BRANCH, SIGNED_1, _2 and _4
        **dict.fromkeys((3, 4), (Kind.DISTANCE, True)),  # GOT_LOAD, GOT
    },
    _ARM: {
        2: (Kind.ARM_CALL, False),  # BRANCH26
        3: (Kind.ARM_PAGE, False),  # PAGE21
        4: (Kind.ARM_WITHIN_PAGE, False),  # PAGEOFF12
        5: (Kind.ARM_PAGE, True),  # GOT_LOAD_PAGE21
        6: (Kind.ARM_WITHIN_PAGE, True),  # GOT_LOAD_PAGEOFF12
    },
}
"""For each type of relocation of an instruction, its kind and whether it is indirect."""


class _Section(NamedTuple):
    name: bytes
    address: int
    size: int
    offset: int
    log_alignment: int
    relocations_offset: int
    relocation_count: int


def parse(code: bytes, content: bytearray) -> Parsed:
    (machine,) = struct.unpack_from("<4xI", code)
    if machine not in _KINDS:
        raise unknown("machine type", machine)
    commands = dict(_commands(code))
    headers = map(_Section._make, _SECTION.iter_unpack(commands[_SEGMENT][_SEGMENT_BYTES:]))
    sections = [section for section in headers if not section.name.startswith(_NOT_LOADED)]
    base = append(content, b"", max(CACHE_LINE, *(1 << section.log_alignment for section in sections)))
    content += bytes(max(section.address + section.size for section in sections))
    for section in sections:
        start = base + section.address
        content[start : start + section.size] = code[section.offset : section.offset + section.size]

    offset, count, names_offset = struct.unpack_from("<8xIII", commands[_SYMBOL_TABLE])
    table, symbols, exports = code[offset : offset + count * _SYMBOL_BYTES], list[Symbol](), {}
    for name_offset, flags, home, address in struct.iter_unpack("<IBB2xQ", table):
        name = name_at(code, names_offset + name_offset).removeprefix("_")
        symbols.append(base + address if home else name)
        if home and flags & _EXTERNAL:
            exports[name] = base + address

    relocations = list[Relocation]()
    for section in sections:
        records = code[section.relocations_offset : section.relocations_offset + 8 * section.relocation_count]
        relocations += _relocations(records, machine, content, base, base + section.address, symbols)
    return Parsed(machine == _ARM, exports, relocations)


def _commands(code: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with its kind. An object file has only one segment."""
    (count,), at = struct.unpack_from("<16xI", code), _HEADER_BYTES
    for _ in range(count):
        kind, size = struct.unpack_from("<II", code, at)
        yield kind, code[at : at + size]
        at += size


def _relocations(
    records: bytes, machine: int, content: bytearray, base: int, start: int, symbols: list[Symbol]
) -> Iterator[Relocation]:
    """Those of the section at the place `start`, in an object whose address 0 is the place `base`."""
    addend = 0
    subtracted: Symbol | None = None
    for offset, fields in struct.iter_unpack("<II", records):
        place, index, number = start + offset, fields & 0xFFFFFF, fields >> 28
        size, names_symbol = 1 << (fields >> 25 & 3), fields >> 27 & 1
        # An addend or a subtractor says something about the relocation that follows it.
        if number == _ARM_ADDEND:
            addend = index - (index >> 23 << 24)  # 24 bits, with a sign
            continue
        # Without a symbol, the place already holds the address in the object.
        symbol = symbols[index] if names_symbol else base
        if number == _SUBTRACTOR[machine]:
            subtracted = symbol
            continue
        if number == _UNSIGNED and size == 8 and subtracted is None:
            yield place, Kind.ADDRESS, symbol, addend_at(content, place, 8), False
        elif number == _UNSIGNED and size == 4 and isinstance(subtracted, int):
            yield place, Kind.DISTANCE, symbol, addend_at(content, place, 4) + place - subtracted, False
        elif number not in _KINDS[machine]:
            raise unknown("relocation type", number)
        elif names_symbol:  # otherwise it is a distance between sections, which have not moved apart
            kind, is_indirect = _KINDS[machine][number]
            if machine == _X86:
                addend = addend_at(content, place, 4) - 4  # x86 measures from the end of the field
            yield place, kind, symbol, addend, is_indirect
        addend, subtracted = 0, None
