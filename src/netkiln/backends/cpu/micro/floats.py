"""Microkernels whose sums are floats."""

from __future__ import annotations

import functools

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.values import BFLOAT, F32, I32, U16, U32, Ptr, Val, fma
from netkiln.backends.cpu.micro.arm import Bf16Squares
from netkiln.backends.cpu.micro.tile import Microkernel, Tile, in_first_lane, pack_panels
from netkiln.backends.cpu.target import Target


class Floats(Microkernel):
    """Float32 arithmetic. Weights that are stored in 16 bits are widened as they are loaded."""

    def __init__(self, stored: ir.DType = ir.F32) -> None:
        super().__init__(ir.F32, stored)

    def load_columns(self, place: Ptr, lanes: int) -> Val:
        return scalar.decode(place.of(scalar.storage_type(self.right)).load(lanes), self.right).to(F32)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return fma(left, right, total)


class LosslessHalves(Floats):
    """For float32 weights that 16 bits hold exactly. Their products are cut up as float32's, and give the same bits."""


class UpperHalves(LosslessHalves):
    """For those whose lower halves are zero. They are bfloat16, but that type is slow to import."""

    def __init__(self) -> None:
        super().__init__(ir.U16)

    def pack(self, right: ir.Value, tile: Tile) -> ir.Value:
        halves: ir.Value = ir.Bitcast(ir.U32)(pack_panels(right, tile, self.group)) >> 16
        return halves.astype(ir.U16)

    def load_columns(self, place: Ptr, lanes: int) -> Val:
        return (place.of(U16).load(lanes).to(U32) << 16).bits_as(F32)


class Bf16Pairs(Microkernel):
    """Both operands in bfloat16, two steps of the depth to an instruction."""

    def __init__(self) -> None:
        super().__init__(ir.BF16, ir.BF16, group=2)

    def load_row(self, place: Ptr, lanes: int) -> Val:
        if _has_bfdot(place.address.k.target):
            # LLVM finds the form that takes one lane only if it cannot see that the bfloats were integers.
            pair = in_first_lane(place.of(I32).load()).bits_as(BFLOAT)
            return pair.k.call("llvm.arithmetic.fence.v8bf16", pair.ty, pair).shuffle([0, 1] * 4)
        return super().load_row(place, lanes)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        if "avx512bf16" in total.k.target.features:
            # LLVM upgrades this older signature, which takes integers.
            return total.k.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.ty.lanes}", total.ty, total, right, left)
        if _has_bfdot(total.k.target):
            return total.k.call("llvm.aarch64.neon.bfdot.v4f32.v8bf16", total.ty, total, right.bits_as(BFLOAT), left)
        # x86's sums in the same order, so that any CPU can test what is built on them.
        upper = fma((left & -0x10000).bits_as(F32), (right & -0x10000).bits_as(F32), total)
        return fma((left << 16).bits_as(F32), (right << 16).bits_as(F32), upper)


def _has_bfdot(target: Target) -> bool:
    return "bf16" in target.features and target.lanes == 4


def for_bf16(target: Target) -> Microkernel:
    """The quickest for two operands in bfloat16, where each row's depth lies together."""
    return Bf16Squares() if _has_bfdot(target) else bf16_pairs()


FLOATS = Floats()
bf16_pairs = functools.cache(Bf16Pairs)  # made on first use, since its type is slow to import
