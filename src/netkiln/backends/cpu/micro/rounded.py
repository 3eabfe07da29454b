"""Microkernels for rows that are rounded to 8 bits in blocks, times weights that are 4- or 8-bit codes.

One step takes a whole block. Its integer sums are exact, and are then scaled and added to the float totals.

a block of a row      the integers, then a *trailer* of two floats: their scale, and their sum times that
a step of a panel     a scale for each column, perhaps an offset for each, and then the codes
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.values import F32, I16, I32, U8, Int, Ptr, Val, fma
from netkiln.backends.cpu.micro.arm import Squares
from netkiln.backends.cpu.micro.integers import (
    NeonQuads,
    ShortPairs,
    byte_product_lanes,
    byte_products,
    for_bytes,
    sum_of_halves,
)
from netkiln.backends.cpu.micro.tile import Microkernel, Tap, Tile
from netkiln.backends.cpu.target import Target
from netkiln.ir.dtypes import bit_width

TRAILER_BYTES = 8
_RUN = 32
"""So much of a block is unrolled. It is also as much as 16-bit sums can take: 16 * 15 * 127 is below 2**15."""
_LOW_HALVES = 0x0F0F0F0F


class _NarrowSums(Microkernel):
    """x86 without a dot product of bytes. Its pairs of products saturate at 16 bits, which 4-bit codes cannot reach.

    So the sums stay two 16-bit halves to a lane for a whole run, and cost one multiplication and one addition.
    """

    def __init__(self) -> None:
        super().__init__(ir.U8, ir.I8, group=4)

    @property
    def spare_registers(self) -> int:
        return 2  # the products need one until they are added

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return (total.bits_as(I16) + byte_products(left, right)).bits_as(I32)


def exact_for(bits: int, block: int, target: Target) -> Microkernel | None:
    """What multiplies codes of this width by a row's integers, if that is quicker than floats."""
    exact = for_bytes(target)
    if isinstance(exact, Squares) and block * bits % (8 * exact.group):
        return NeonQuads()  # a block would end inside a column's 8 bytes
    if not isinstance(exact, ShortPairs):
        return exact
    if target.lanes < 8 or byte_product_lanes(target) != target.lanes:
        return None
    return _NarrowSums() if bits == 4 else exact


@dataclass(frozen=True, kw_only=True)
class RoundedByCodes(Microkernel):
    """`right` is the type of the codes, and `group` counts a block's trailer with its integers."""

    exact: Microkernel
    block: int
    header: ir.DType
    """The float type of the scales and the offsets."""
    shared_offset: int | None
    """What is added to every code, unless each column has its own. The rows' trailers are then times this."""

    @staticmethod
    def types_for(exact: Microkernel, bits: int) -> tuple[ir.DType, ir.DType]:
        """Those of the rows' integers and of the codes. The codes are the unsigned operand, where there is one."""
        if isinstance(exact, ShortPairs):
            return exact.left, exact.right
        return ir.I8, ir.dtypes.U4 if bits == 4 else exact.left

    @property
    def total(self) -> ir.DType:
        return ir.F32

    @property
    def depth(self) -> int:
        return self.block

    @property
    def column_header_bytes(self) -> int:
        return self.header.itemsize * (2 if self.shared_offset is None else 1)

    @property
    def column_bytes(self) -> int:
        return self.column_header_bytes + self.block * bit_width(self.right) // 8

    @property
    def ticks(self) -> int:
        return self.block // self.exact.group + 2

    @property
    def spare_registers(self) -> int:
        return self.exact.spare_registers + 1  # for the mask that parts 4-bit codes

    def new_totals(self, k: Function, tile: Tile, count: int) -> list[Variable]:
        return tile.zeros(k, count, F32, in_memory=True)  # they are used only once a block

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return _BlockTap(tile, totals, self)


class _BlockTap(Tap):
    def __init__(self, tile: Tile, totals: Sequence[Variable], micro: RoundedByCodes) -> None:
        super().__init__(tile, totals)
        self.micro = micro

    def step(self, rows: Sequence[Ptr], panels: Sequence[Ptr], number: Int) -> None:
        (panel,), tile, micro = panels, self.tile, self.micro
        k, codes = panel.address.k, panel + tile.columns * micro.column_header_bytes
        sums = tile.zeros(k, len(self.sums), I32)

        def add_run(start: Int, depth: int) -> None:
            own_rows = [row + start * micro.left.itemsize for row in rows]
            own_codes = codes + start * (tile.columns * bit_width(micro.right) // 8)
            for total, part in zip(sums, self._run(own_rows, own_codes, depth), strict=True):
                total.set(total.get() + part)

        whole = micro.block - micro.block % _RUN
        if whole:
            with k.loop(0, whole, _RUN) as start:
                add_run(start, _RUN)
        if whole < micro.block:
            add_run(whole, micro.block - whole)
        self._add_scaled(sums, rows, panel)

    def _run(self, rows: Sequence[Ptr], codes: Ptr, depth: int) -> list[Val]:
        """The tile's 32-bit sums over some of the depth."""
        tile, exact, k = self.tile, self.micro.exact, codes.address.k
        if isinstance(exact, Squares):
            return self._run_in_squares(exact, rows, codes, depth)
        sums = [k.const(0, I32.times(tile.lanes))] * len(self.sums)
        for word in range(depth // exact.group):
            columns = [self._codes(codes, word, first) for first in range(0, tile.columns, tile.lanes)]
            for number, row in enumerate(rows):
                integers = exact.load_row(row.of(I32) + word, tile.lanes)
                for at, column in enumerate(columns, number * tile.vectors):
                    operands = (column, integers) if exact.left == ir.U8 else (integers, column)
                    sums[at] = k.in_order(exact.multiply_add(*operands, sums[at]))
        if isinstance(exact, _NarrowSums):
            return [sum_of_halves(halves) for halves in sums]
        return sums

    def _run_in_squares(self, exact: Squares, rows: Sequence[Ptr], codes: Ptr, depth: int) -> list[Val]:
        """Here a word is 8 bytes, and a vector of codes has two columns."""
        tile = self.tile
        squares = tile.zeros(codes.address.k, exact.held_rows(len(rows)) * tile.vectors, I32)
        for word in range(depth // exact.group):
            columns = (self._codes(codes, word, first) for first in range(0, tile.columns, 2))
            exact.add_step([row + word * exact.group for row in rows], columns, squares)
        return [total.get() for total in exact.in_rows(squares, len(rows))]

    def _codes(self, codes: Ptr, word: int, first_column: int) -> Val:
        """One vector of the codes that meet a word of each row."""
        tile, exact = self.tile, self.micro.exact
        is_halved = bit_width(self.micro.right) == 4
        # The low halves of a byte of 4-bit codes meet one word, and the high halves the next.
        stored, half = divmod(word, 2) if is_halved else (word, 0)
        loaded = exact.load_columns(codes + (stored * tile.columns + first_column) * exact.group, tile.lanes)
        if half and loaded.k.target.is_arm64:
            return (loaded.bits_as(U8) >> 4).bits_as(I32)  # Arm can shift bytes, which needs no mask
        return loaded >> 4 * half & _LOW_HALVES if is_halved else loaded

    def _add_scaled(self, sums: Sequence[Variable], rows: Sequence[Ptr], panel: Ptr) -> None:
        """sum((code + offset) * integer) is sum(code * integer) + offset * sum(integer). The trailer has the last."""
        tile, micro = self.tile, self.micro
        header = panel.of(scalar.storage_type(micro.header))

        def from_header(start: int) -> Val:
            return scalar.decode((header + start).load(tile.lanes), micro.header).to(F32)

        starts = range(0, tile.columns, tile.lanes)
        scales = [from_header(start) for start in starts]
        for number, row in enumerate(rows):
            trailer = (row + micro.block * micro.left.itemsize).of(F32)
            row_scale, row_sum = trailer[0], trailer[1]
            for at, (start, scale) in enumerate(zip(starts, scales, strict=True), number * tile.vectors):
                exact = sums[at].get().to(F32)
                if micro.shared_offset is None:
                    unscaled = fma(exact, row_scale, row_sum * from_header(tile.columns + start))
                else:
                    unscaled = fma(exact, row_scale, row_sum) if micro.shared_offset else exact * row_scale
                self.sums[at].set(fma(unscaled, scale, self.sums[at].get()))
