"""Looks bytes up in a table of 256, by the shuffles that pick from whole registers."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.llvm.values import I8, U8, Ptr, Val, by_register, intrinsic
from netkiln.backends.cpu.target import Target
from netkiln.ir import Array, DType

_PIECE = 16
"""The bytes that one shuffle picks from, and that are looked up at once."""


class ByteTable(ir.Map, abstract=True):
    """Any function from a byte to a byte. The entries are in the order of the operand's bits."""

    entries: bytes
    dtype: DType

    def result_dtype(self, *operands: DType) -> DType:
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return np.asarray(np.frombuffer(self.entries, self.dtype)[arrays[0].view(np.uint8)])


def look_up_cost(target: Target) -> int | None:
    """In simple instructions for a vector of floats. None if the target has no shuffles for it."""
    if "avx2" in target.features:
        return 2 * target.lanes
    return 6 if target.is_arm64 else None


def table_words(op: ByteTable, target: Target) -> list[int]:
    """The table as `look_up` reads it."""
    pieces = np.frombuffer(op.entries, np.uint8).reshape(2, -1, _PIECE)
    if "avx2" in target.features:
        changes = np.concatenate([pieces[:, :1], pieces[:, 1:] ^ pieces[:, :-1]], 1)
        pieces = changes.swapaxes(0, 1)
    return np.frombuffer(pieces.tobytes(), "<i8").tolist()  # type: ignore[no-any-return]


def look_up(table: Ptr, x: Val) -> Val:
    """Gives unsigned bytes."""
    lanes, piece = x.ty.lanes, _by_x86_shuffles if "avx2" in x.k.target.features else _by_arm_tables
    whole = x.splat(_PIECE) if lanes == 1 else x.shuffle([at % lanes for at in range(lanes + -lanes % _PIECE)])
    found = by_register(lambda part: piece(table.of(I8), part), _PIECE, whole.to(I8)).to(U8)
    return found.lane(0) if lanes == 1 else found.shuffle(range(lanes))


def _by_x86_shuffles(table: Ptr, x: Val) -> Val:
    """Each half of a register serves one half of the table.

    A shuffle gives 0 for a negative index, so an index that falls by 16 each time meets every piece up to its own.
    Each piece is stored as its difference from the one before, and the differences add up to the entry.
    """
    k, ty = x.k, I8.times(2 * _PIECE)
    index, found = x.shuffle(range(2 * _PIECE), x ^ -128), k.const(0, ty)
    for start in range(0, 256, 2 * _PIECE):
        found ^= k.call("llvm.x86.avx2.pshuf.b", ty, (table + start).load(2 * _PIECE), index)
        index = intrinsic("ssub.sat", index, _PIECE)
    return found.shuffle(range(_PIECE)) ^ found.shuffle(range(_PIECE, 2 * _PIECE))


def _by_arm_tables(table: Ptr, x: Val) -> Val:
    """One instruction picks from four registers, and gives 0 for an index beyond them."""
    found = x.k.const(0, x.ty)
    for start in range(0, 256, 4 * _PIECE):
        pieces = [(table + at).load(_PIECE) for at in range(start, start + 4 * _PIECE, _PIECE)]
        found |= x.k.call("llvm.aarch64.neon.tbl4.v16i8", x.ty, *pieces, x - start)
    return found
