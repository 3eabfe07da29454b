"""Makes object code callable in this process."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

from netkiln.backends.cpu.llvm.image import Image, merged
from netkiln.errors import UnsupportedError

Linkable: TypeAlias = Image | bytes | tuple[bytes, ...]
"""An image, an object file, or object files that call each other."""


class Library:
    """`library[name]` is an exported function's address. The code is freed with this object."""

    def __init__(self, lookup: Callable[[str], int], owner: object) -> None:
        self._lookup, self._owner = lookup, owner

    def __getitem__(self, name: str) -> int:
        return self._lookup(name)


def prelinked(objects: Sequence[bytes], triple: str) -> Linkable:
    """The objects in the form that is quickest to link on the system that they are for."""
    return merged(objects) if triple.startswith("x86_64") and "linux" in triple else tuple(objects)


def link(code: Linkable) -> Library:
    """LLVM's linker costs a warm start more time and memory than all else, so the commonest system does without."""
    if isinstance(code, Image):
        return _load(code)
    objects = (code,) if isinstance(code, bytes) else code
    if sys.platform == "linux" and os.uname().machine == "x86_64":
        return _load(merged(objects))
    return link_with_llvm(*objects)


def link_with_llvm(*objects: bytes) -> Library:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler()
    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    held = [builder.add_current_process().link(jit, "model")]

    def lookup(name: str) -> int:
        held.append(jit.lookup("model", name))
        return int(held[-1][name])

    return Library(lookup, (held, jit))


def _load(image: Image) -> Library:
    memory, process = mmap.mmap(-1, len(image.content), mmap.MAP_PRIVATE), ctypes.CDLL(None, use_errno=True)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    memory[:] = image.content
    for place, offset in image.pointers:
        struct.pack_into("<Q", memory, place, base + offset)
    for place, name in image.imports:
        struct.pack_into("<Q", memory, place, _find(process, name))
    if process.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise UnsupportedError(f"this system forbids running generated code: {os.strerror(ctypes.get_errno())}")
    return Library(lambda name: base + image.exports[name], memory)


def _find(process: ctypes.CDLL, name: str) -> int:
    try:
        return ctypes.cast(process[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"the code calls {name}, which this process lacks") from None
