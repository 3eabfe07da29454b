"""Microkernels for weights that stay 4- or 8-bit codes in memory.

Each block of the depth that shares its scales is a tap. A tap starts with a header, which has a scale for each column
and perhaps an offset, and its codes follow in 32-bit words.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netkiln import ir
from netkiln.backends.cpu.llvm.emit import Variable
from netkiln.backends.cpu.llvm.values import F32, I8, I16, I32, Int, Ptr, Val, fma
from netkiln.backends.cpu.micro.decoding import Coded, Decoder, decoders
from netkiln.backends.cpu.micro.integers import ShortPairs, for_bytes, pair_products
from netkiln.backends.cpu.micro.tile import Tap, Tile

ROW_TRAILER = 8
"""After each block of bytes that meets coded weights come two floats: its scale, and its sum times that."""
FEW_ROWS = 2
"""A tile of no more rows than this has the registers for a second set of sums."""

_BYTE_PRODUCTS = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class FloatsByCodes(Coded):
    """Decodes each weight to a float in a register."""

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return fma(left, right, total)

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return _DecodingTap(tile, totals, decoders(tile, header, palette))


@dataclass(frozen=True)
class BytesByCodes(Coded):
    """For a left operand that is rounded to signed bytes in blocks. Each block is summed exactly, and then scaled."""

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        # The codes are the unsigned operand, where the instruction wants one.
        k, exact = total.k, for_bytes(total.k.target)
        if not isinstance(exact, ShortPairs):
            return exact.multiply_add(right, left, total)
        # This instruction saturates at 16 bits, which two products with 4-bit codes cannot reach.
        bits = 32 * total.ty.lanes
        pairs = k.call(_BYTE_PRODUCTS[bits], I16.times(bits // 16), right.bits_as(I8), left.bits_as(I8))
        return total + pair_products(pairs.bits_as(I32), k.const(0x10001, total.ty))

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return _IntegerTap(tile, totals, decoders(tile, header, palette))


def for_codes(left: ir.DType) -> type[Coded]:
    return FloatsByCodes if left == ir.F32 else BytesByCodes


class _DecodingTap(Tap):
    """With few rows it is cheaper to scale the tap's sums once than to scale each weight."""

    def __init__(self, tile: Tile, totals: Sequence[Variable], decoders: Sequence[Decoder]) -> None:
        self.totals, self.decoders = totals, decoders
        self.scales_last = len(totals) <= FEW_ROWS * tile.vectors
        super().__init__(tile, tile.zeros(decoders[0].k, len(totals), F32) if self.scales_last else totals)

    def step(self, rows: Sequence[Ptr], panels: Sequence[Ptr], number: Int) -> None:
        for field in range(self.tile.micro.group):
            columns = []
            for decoder, words in zip(self.decoders, self.load(panels), strict=True):
                weights = decoder.unscaled(words, number, field)
                columns.append(weights if self.scales_last else weights * decoder.scale)
            self.add(rows, field, columns)

    def finish(self, row_ends: Sequence[Ptr]) -> None:
        for at, total in enumerate(self.totals if self.scales_last else ()):
            total.set(fma(self.sums[at].get(), self.decoders[at % self.tile.vectors].scale, total.get()))


class _IntegerTap(Tap):
    def __init__(self, tile: Tile, totals: Sequence[Variable], decoders: Sequence[Decoder]) -> None:
        self.totals, self.decoders = totals, decoders
        super().__init__(tile, tile.zeros(decoders[0].k, len(totals), I32))

    def step(self, rows: Sequence[Ptr], panels: Sequence[Ptr], number: Int) -> None:
        if self.tile.micro.group == 4:
            return super().step(rows, panels, number)
        for half in range(2):  # a word's first four codes are the low halves of its bytes
            self.add(rows, half, [words >> 4 * half & 0x0F0F0F0F for words in self.load(panels)])

    def finish(self, row_ends: Sequence[Ptr]) -> None:
        """sum((code + offset) * byte) is sum(code * byte) + offset * sum(byte), and each row's trailer has the last."""
        has_offsets = self.tile.micro.header_rows > 1
        for at, total in enumerate(self.totals):
            trailer, decoder = row_ends[at // self.tile.vectors].of(F32), self.decoders[at % self.tile.vectors]
            correction = trailer[1] * decoder.offset if has_offsets else trailer[1]
            total.set(fma(fma(self.sums[at].get().to(F32), trailer[0], correction), decoder.scale, total.get()))
