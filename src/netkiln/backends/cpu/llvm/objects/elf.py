"""Reads Linux's object files, for x86-64 and 64-bit Arm."""

import struct
from typing import NamedTuple

from netkiln.backends.cpu.llvm.objects.parts import (
    CACHE_LINE,
    Kind,
    Parsed,
    Relocation,
    Symbol,
    append,
    name_at,
    unknown,
)

MAGIC = b"\x7fELF"
_X86, _ARM = 62, 183
_ALLOCATED = 2  # a flag of sections
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # kinds of section

_KINDS = {
    _X86: {
        1: (Kind.ADDRESS, False),  # R_X86_64_64
        **dict.fromkeys((2, 4), (Kind.DISTANCE, False)),  # PC32, PLT32
        **dict.fromkeys((9, 41, 42), (Kind.DISTANCE, True)),  # GOTPCREL and its relaxable forms
    },
    _ARM: {
        257: (Kind.ADDRESS, False),  # R_AARCH64_ABS64
        261: (Kind.DISTANCE, False),  # PREL32
        275: (Kind.ARM_PAGE, False),  # ADR_PREL_PG_HI21
        **dict.fromkeys((277, 278, 284, 285, 286, 299), (Kind.ARM_WITHIN_PAGE, False)),  # ADD and LDSTn_ABS_LO12_NC
        **dict.fromkeys((282, 283), (Kind.ARM_CALL, False)),  # JUMP26, CALL26
        311: (Kind.ARM_PAGE, True),  # ADR_GOT_PAGE
        312: (Kind.ARM_WITHIN_PAGE, True),  # LD64_GOT_LO12_NC
    },
}
"""For each type of relocation, its kind and whether it is indirect."""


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


def parse(code: bytes, content: bytearray) -> Parsed:
    machine, table_offset, count = struct.unpack_from("<18xH20xQ12xH", code)
    if machine not in _KINDS:
        raise unknown("machine type", machine)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", code, table_offset + 64 * at)) for at in range(count)]
    parts = [code[section.offset : section.offset + section.size] for section in sections]
    starts = {}
    for at, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            starts[at] = append(content, parts[at], max(section.alignment, CACHE_LINE))

    table = next(at for at, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
    names, symbols, exports = parts[sections[table].link], list[Symbol](), {}
    for name_offset, attributes, home, value in struct.iter_unpack("<IBxHQ8x", parts[table]):
        place, is_global = starts.get(home, 0) + value, attributes >> 4
        symbols.append(place if home else name_at(names, name_offset))
        if home and is_global:
            exports[name_at(names, name_offset)] = place

    kinds, relocations = _KINDS[machine], list[Relocation]()
    for section, part in zip(sections, parts, strict=True):
        if section.kind == _RELOCATIONS and section.applies_to in starts:
            for offset, number, symbol, addend in struct.iter_unpack("<QIIq", part):
                if number not in kinds:
                    raise unknown("relocation type", number)
                kind, is_indirect = kinds[number]
                relocations.append((starts[section.applies_to] + offset, kind, symbols[symbol], addend, is_indirect))
    return Parsed(machine == _ARM, exports, relocations)
