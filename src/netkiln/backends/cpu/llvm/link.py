"""Makes object code callable in this process."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from netkiln.errors import UnsupportedError

_ALLOCATED, _SYMBOL_TABLE, _RELOCATIONS = 2, 2, 4
_ABSOLUTE, _RELATIVE, _CALL, _THROUGH_TABLE = 1, 2, 4, (9, 41, 42)
_STUB = struct.Struct("<8sQ")
_JUMP_TO_NEXT_WORD = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"


class Library:
    """`library[name]` is an exported function's address. The code is freed with this object."""

    def __init__(self, lookup: Callable[[str], int], owner: object) -> None:
        self._lookup, self._owner = lookup, owner

    def __getitem__(self, name: str) -> int:
        return self._lookup(name)


def link(code: bytes) -> Library:
    """LLVM's linker costs a warm start more time and memory than all else, so the commonest system does without."""
    return _link_elf(code) if sys.platform == "linux" and os.uname().machine == "x86_64" else link_with_llvm(code)


def link_with_llvm(code: bytes) -> Library:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler()
    held = [llvm.JITLibraryBuilder().add_object_img(code).add_current_process().link(jit, "model")]

    def lookup(name: str) -> int:
        held.append(jit.lookup("model", name))
        return int(held[-1][name])

    return Library(lookup, (held, jit))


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


def _link_elf(code: bytes) -> Library:
    """Loads a relocatable x86-64 object that has no writable data."""
    table_offset, count = struct.unpack_from("<40xQ12xH", code)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", code, table_offset + 64 * at)) for at in range(count)]
    contents = [code[section.offset : section.offset + section.size] for section in sections]
    table = next(at for at, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
    symbols, names = list(struct.iter_unpack("<IBxHQ8x", contents[table])), contents[sections[table].link]

    # Each symbol has a stub, through which code reaches what may lie more than 2 GB away.
    starts, end = {}, _STUB.size * len(symbols)
    for at, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            starts[at] = end + -end % max(section.alignment, 64)
            end = starts[at] + section.size
    image, process = mmap.mmap(-1, end, mmap.MAP_PRIVATE), ctypes.CDLL(None, use_errno=True)
    base = ctypes.addressof(ctypes.c_char.from_buffer(image))
    for at, start in starts.items():
        image[start : start + len(contents[at])] = contents[at]

    near, exported = [], {}
    for at, (name_offset, attributes, home, value) in enumerate(symbols):
        name = names[name_offset : names.index(0, name_offset)].decode()
        address = base + starts.get(home, 0) + value
        if name and not home:
            address = _find(process, name)
        elif attributes >> 4:
            exported[name] = address
        _STUB.pack_into(image, _STUB.size * at, _JUMP_TO_NEXT_WORD, address)
        near.append(address if home else base + _STUB.size * at)

    for section, content in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.applies_to in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                place = starts[section.applies_to] + offset
                if kind == _ABSOLUTE:
                    struct.pack_into("<Q", image, place, near[symbol] + addend)
                elif kind in (_RELATIVE, _CALL, *_THROUGH_TABLE):
                    target = base + _STUB.size * symbol + 8 if kind in _THROUGH_TABLE else near[symbol]
                    struct.pack_into("<i", image, place, target + addend - base - place)
                else:
                    raise UnsupportedError(f"the code has a relocation of the unknown kind {kind}")
    if process.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(end), mmap.PROT_READ | mmap.PROT_EXEC):
        raise UnsupportedError(f"this system forbids running generated code: {os.strerror(ctypes.get_errno())}")
    return Library(exported.__getitem__, image)


def _find(process: ctypes.CDLL, name: str) -> int:
    try:
        return ctypes.cast(process[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"the code calls {name}, which this process lacks") from None
