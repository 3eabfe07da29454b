"""The microkernel for float rows, and weights that stay 4- or 8-bit codes in memory.

Each block of the depth that shares its scales is a tap. A tap starts with a header, which has a scale for each column
and perhaps an offset, and its codes follow in 32-bit words.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netkiln.backends.cpu.llvm.emit import Variable
from netkiln.backends.cpu.llvm.values import F32, Int, Ptr, Val, fma
from netkiln.backends.cpu.micro.decoding import Coded, Decoder, decoders
from netkiln.backends.cpu.micro.tile import Tap, Tile

FEW_ROWS = 2
"""A tile of no more rows than this has the registers for a second set of sums."""


@dataclass(frozen=True)
class FloatsByCodes(Coded):
    """Decodes each weight to a float in a register."""

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return fma(left, right, total)

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return _DecodingTap(tile, totals, decoders(tile, header, palette))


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
