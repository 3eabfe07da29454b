"""The two products of many queries: keys times queries, and values times weights.

Both operands lie in scratch at strides that are compiled in, so one call takes the register tile through a whole block
with no table of addresses. A head is so shallow that a call for each tile would cost a sixth of the time.
"""

from __future__ import annotations

from typing import NamedTuple

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.values import U8, Int, Ptr
from netkiln.backends.cpu.micro.tile import Tap, Tile, widest

_UNROLL = 4


class Form(NamedTuple):
    tile: Tile
    row_stride: int
    step_stride: int
    """Those of the left operand, in words."""
    rows: int | None
    steps: int | None
    """One of the two is compiled in, and the other is the count of keys."""
    resumes: bool
    """Whether the product is added to the sums that are there."""


@subroutine
def multiply_block(k: Function, form: Form, left: Ptr, right: Ptr, sums: Ptr, count: Int) -> None:
    """left[rows, steps] times right[steps, the tile's columns]. A count of rows is rounded up to whole tiles."""
    tile, steps = form.tile, count if form.steps is None else form.steps
    remainder = 0 if form.rows is None else form.rows % tile.rows
    whole = count if form.rows is None else form.rows - remainder
    with k.loop(0, whole, tile.rows) as row:
        _multiply_rows(k, form, tile.rows, steps, left + row * form.row_stride, right, sums + row * tile.columns)
    if remainder:
        _multiply_rows(k, form, remainder, steps, left + whole * form.row_stride, right, sums + whole * tile.columns)


def _multiply_rows(k: Function, form: Form, height: int, steps: Int, left: Ptr, right: Ptr, sums: Ptr) -> None:
    tile = form.tile
    totals = tile.zeros(k, height * tile.vectors, tile.total_type)
    # Only the largest tile runs often enough to be worth unrolling.
    is_usual = height == tile.rows and tile.vectors == widest(k.target)
    whole = steps & -_UNROLL if is_usual else 0
    for start, stop, unrolled in ((0, whole, _UNROLL), (whole, steps, 1))[0 if is_usual else 1 :]:
        with k.loop(start, stop, unrolled) as first:
            words, panel = left + first * form.step_stride, right.of(U8) + first * tile.step_bytes
            for step in range(unrolled):
                rows = [words + (row * form.row_stride + step * form.step_stride) for row in range(height)]
                Tap(tile, totals).step(rows, [panel + step * tile.step_bytes], first + step)
    for number, total in enumerate(totals):
        place = sums + number * tile.lanes
        place.store(total.get() + place.load(tile.lanes) if form.resumes else total.get())
