"""The template for matrix products and direct convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, DType, Value, dims
from netkiln.plan.launch import THREADS
from netkiln.plan.target import Target
from netkiln.plan.template import Template, task_count
from netkiln.plan.tiles import Tile

MAX_TAPS = 4096
"""Each tap has a row of addresses on the stack."""

_MAX_BLOCK_ROWS = 288
_ROWS_PER_THREAD = 48
_SLABS_IN_L2 = 16


class Axis(NamedTuple):
    """One of the axes that number a kernel's rows, or its groups.

    Position i and tap t read the source at `i * step + t * dilation - before`, which is padding outside `length`.
    """

    extent: Dim
    stride: Dim
    """In elements of the source."""
    taps: int = 1
    step: int = 1
    dilation: int = 1
    before: Dim = 0
    length: Dim | None = None
    """None where no tap ever falls outside."""


def window_axes(op: Any, shape: Sequence[Dim], strides: Sequence[Dim], window: Sequence[int]) -> list[Axis]:
    """The batch and spatial axes of a source under an operator's strides, dilations and pads."""
    axes = [Axis(shape[0], strides[0])]
    settings = zip(shape[1:], strides[1:], window, op.strides, op.dilations, op.pads, strict=False)
    for length, stride, taps, step, dilation, (before, after) in settings:
        count = dims.floordiv(before + length + after - dilation * (taps - 1) - 1, step) + 1
        limit = None if (before, after) == (0, 0) else length
        axes.append(Axis(count, stride, taps, step, dilation if taps > 1 else 1, before, limit))
    return axes


def merge_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes without trivial ones, and with neighbours that walk memory as one joined."""
    merged: list[Axis] = []
    for axis in axes:
        is_plain = axis == Axis(axis.extent, axis.stride)
        if is_plain and merged and merged[-1] == Axis(merged[-1].extent, axis.extent * axis.stride):
            merged[-1] = Axis(merged[-1].extent * axis.extent, axis.stride)
        elif not is_plain or axis.extent != 1:
            merged.append(axis)
    return tuple(merged)


def count_of(axes: Sequence[Axis]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def taps_of(axes: Sequence[Axis]) -> int:
    return int(dims.product(axis.taps for axis in axes))


def padding_row(fill: Value, length: Dim) -> Value:
    """A constant fill becomes a weight, so that no kernel runs to make it."""
    row = fill.broadcast_to([length])
    return ir.constant(np.array(row.constant())) if row.is_constant else row


def block_size(count: Dim, limit: int, per_thread: int) -> Dim:
    """The size of equal blocks. Given enough, each thread has blocks of its own, as in the kernels round this one."""
    blocks, threads = dims.maximum(dims.ceildiv(count, limit), 1), dims.maximum(THREADS, 1)
    is_enough = dims.is_less(per_thread * threads, count + 1)
    return dims.ceildiv(count, dims.select(is_enough, dims.ceildiv(blocks, threads) * threads, blocks))


class Product(Template, abstract=True):
    """For each group, rows read in place times packed panels. Inputs: the source, the panels, and a row of padding.

    Work runs block of rows by block, within a block panel by panel, and within a panel slab by slab of the depth, so
    that a slab stays in L2 while the next is fetched. Tasks are runs of tiles in that order.
    """

    target: Target
    tile: Tile
    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    offset: Dim
    steps: Dim
    """The depth of one tap, in steps of the tile."""
    columns: Dim
    groups_last: bool = False
    """Whether the result is [rows, groups, columns] rather than [groups, rows, columns]."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        groups, rows = count_of(self.groups), count_of(self.rows)
        return (rows, groups, self.columns) if self.groups_last else (groups, rows, self.columns)

    @property
    def total_dtype(self) -> DType:
        return self.tile.arithmetic.total

    @property
    def row_tiles(self) -> Dim:
        return dims.ceildiv(count_of(self.rows), self.tile.rows)

    @property
    def block_tiles(self) -> Dim:
        height = self.tile.rows
        return block_size(self.row_tiles, _MAX_BLOCK_ROWS // height, _ROWS_PER_THREAD // height)

    @property
    def slab_steps(self) -> int:
        return self.target.l2_bytes // _SLABS_IN_L2 // self.tile.step_bytes

    @property
    def panels(self) -> Dim:
        return dims.ceildiv(self.columns, self.tile.columns)

    @property
    def tiles(self) -> Dim:
        return count_of(self.groups) * self.row_tiles * self.panels

    @property
    def tasks(self) -> Dim:
        cycles = self.tiles * (taps_of(self.rows) * self.steps + 8) * self.tile.rows * self.tile.vectors
        return task_count(self.tiles, cycles * (self.tile.arithmetic.group if self.tile.header_bytes else 1), 4)

    @property
    def scratch_bytes(self) -> int:
        is_one_slab = dims.high(self.steps) * taps_of(self.rows) <= self.slab_steps
        return (self.tile.rows if is_one_slab else _MAX_BLOCK_ROWS) * self.tile.columns * 4

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents) * taps_of(self.rows) * self.steps * self.tile.arithmetic.group
