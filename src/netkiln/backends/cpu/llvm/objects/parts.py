"""What the readers of object files have in common. A *place* is an offset in the image that is being made."""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from netkiln.errors import UnsupportedError

CACHE_LINE = 64
"""Each section starts one, so that a loop's speed does not depend on the functions before it."""


class Kind(Enum):
    """What a relocation writes about its target."""

    ADDRESS = auto()
    DISTANCE = auto()
    """From the place, in 32 bits."""
    ARM_CALL = auto()
    ARM_PAGE = auto()
    """The distance in pages of 4 KB, for an `adrp`."""
    ARM_WITHIN_PAGE = auto()


Symbol: TypeAlias = int | str
"""A place, or the C name of a function that the object does not define."""

Relocation: TypeAlias = tuple[int, Kind, Symbol, int, bool]
"""Its place, its kind, its symbol, an addend, and whether it is *indirect*.

The target is the symbol plus the addend. In an indirect one, a word that holds the symbol's address stands in for it.
"""


class Parsed(NamedTuple):
    is_arm: bool
    exports: dict[str, int]
    relocations: list[Relocation]


def append(content: bytearray, part: bytes, alignment: int) -> int:
    """Gives its place."""
    content += bytes(-len(content) % alignment) + part
    return len(content) - len(part)


def name_at(names: bytes, offset: int) -> str:
    return names[offset : names.index(0, offset)].decode()


def addend_at(content: bytearray, place: int, size: int) -> int:
    """COFF and Mach-O keep an addend in the place that is to be relocated."""
    return int.from_bytes(content[place : place + size], "little", signed=True)


def unknown(what: str, number: int) -> UnsupportedError:
    return UnsupportedError(f"the code has the {what} {number}, which netkiln cannot load")
