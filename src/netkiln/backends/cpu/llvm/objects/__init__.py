"""Merges object files of any system into one image. They must have no data that they write to.

Whatever lies outside the image, such as the C library, is reached through a *stub* inside it: a jump, followed by the
address to jump to.
"""

import struct
from collections.abc import Sequence

from netkiln.backends.cpu.llvm.link import Image
from netkiln.backends.cpu.llvm.objects import coff, elf, macho
from netkiln.backends.cpu.llvm.objects.parts import Kind, Parsed, Symbol, append
from netkiln.errors import UnsupportedError

_X86_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"  # jmp [rip + 2]
_ARM_JUMP = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, [pc + 8]; br x16
_ADDRESS_IN_STUB = 8
_REACH_OF_ARM_CALL = 128 << 20


def merged(objects: Sequence[bytes]) -> Image:
    content = bytearray()
    parsed = [_parse(code, content) for code in objects]
    image = Image(b"", {name: place for x in parsed for name, place in x.exports.items()}, [], [])
    is_arm = any(x.is_arm for x in parsed)
    stubs: dict[Symbol, int] = {}

    def stub(symbol: Symbol) -> int:
        if symbol not in stubs:
            stubs[symbol] = append(content, (_ARM_JUMP if is_arm else _X86_JUMP) + bytes(8), 16)
            if isinstance(symbol, str):
                image.imports.append((stubs[symbol] + _ADDRESS_IN_STUB, symbol))
            else:
                image.pointers.append((stubs[symbol] + _ADDRESS_IN_STUB, symbol))
        return stubs[symbol]

    for place, kind, symbol, addend, is_indirect in (relocation for x in parsed for relocation in x.relocations):
        if isinstance(symbol, str):
            symbol = image.exports.get(symbol, symbol)
        if is_indirect:
            target = stub(symbol) + _ADDRESS_IN_STUB + addend
        else:
            target = (stub(symbol) if isinstance(symbol, str) else symbol) + addend
        if kind is Kind.DISTANCE:
            struct.pack_into("<i", content, place, target - place)
        elif kind is Kind.ADDRESS:
            image.pointers.append((place, target))
        else:
            (instruction,) = struct.unpack_from("<I", content, place)
            struct.pack_into("<I", content, place, _arm_instruction(instruction, kind, place, target))
    if is_arm and len(content) > _REACH_OF_ARM_CALL:
        raise UnsupportedError(f"the model has {len(content) >> 20} MB of code, which a call cannot reach across")
    return image._replace(content=bytes(content))


def _parse(code: bytes, content: bytearray) -> Parsed:
    """Appends the object's code and data to the content."""
    if code.startswith(elf.MAGIC):
        return elf.parse(code, content)
    if code.startswith(macho.MAGIC):
        return macho.parse(code, content)
    if code.startswith(coff.MAGIC):
        return coff.parse(code, content)
    raise UnsupportedError("the code is in a kind of object file that netkiln cannot load")


def _arm_instruction(instruction: int, kind: Kind, place: int, target: int) -> int:
    """The instruction, made to refer to the target. An image starts a page, so its offsets serve as addresses."""
    if kind is Kind.ARM_CALL:
        return _with_field(instruction, 0, 26, (target - place) >> 2)
    if kind is Kind.ARM_PAGE:
        distance = (target >> 12) - (place >> 12)
        return _with_field(_with_field(instruction, 29, 2, distance), 5, 19, distance >> 2)
    # An add counts in bytes. A load or a store counts in its own width, whose logarithm is in the top two bits.
    is_load_or_store = instruction & 0x3B000000 == 0x39000000
    is_whole_vector = instruction & 0x04800000 == 0x04800000
    scale = 0 if not is_load_or_store else 4 if is_whole_vector else instruction >> 30
    return _with_field(instruction, 10, 12, (target & 0xFFF) >> scale)


def _with_field(word: int, lowest_bit: int, bits: int, value: int) -> int:
    mask = (1 << bits) - 1
    return word & ~(mask << lowest_bit) | (value & mask) << lowest_bit
