"""Microkernels whose sums are floats."""

from __future__ import annotations

import functools

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.values import F32, Ptr, Val, fma
from netkiln.backends.cpu.micro.tile import Microkernel


class Floats(Microkernel):
    """Float32 arithmetic. Weights that are stored in 16 bits are widened as they are loaded."""

    def __init__(self, stored: ir.DType = ir.F32) -> None:
        super().__init__(ir.F32, stored)

    def load_columns(self, place: Ptr, lanes: int) -> Val:
        return scalar.decode(place.of(scalar.storage_type(self.right)).load(lanes), self.right).to(F32)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return fma(left, right, total)


class Bf16Pairs(Microkernel):
    """Both operands in bfloat16, two steps of the depth to an instruction."""

    def __init__(self) -> None:
        super().__init__(ir.BF16, ir.BF16, group=2)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        if "avx512bf16" in total.k.target.features:
            # LLVM upgrades this older signature, which spares the vocabulary a bfloat type.
            return total.k.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.ty.lanes}", total.ty, total, right, left)
        # The same sums in the same order, so that any CPU can test what is built on them.
        upper = fma((left & -0x10000).bits_as(F32), (right & -0x10000).bits_as(F32), total)
        return fma((left << 16).bits_as(F32), (right << 16).bits_as(F32), upper)


FLOATS = Floats()
bf16_pairs = functools.cache(Bf16Pairs)  # made on first use, since its type is slow to import
