"""The two ways to keep a sequence in tensors, and the sequence operations on each. An index is never negative."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, Shape, Value, dims
from netkiln.ir.records import record
from netkiln.packing import NO_AXIS


def _spliced(x: Value, start: Dim, gone: Dim, *new: Value) -> Value:
    """x with a run of rows replaced."""
    return ir.concat([part for part in (x[:start], *new, x[start + gone :]) if part.shape[0] != 0] or [x[:0]])


@record
class Stacked:
    """Elements of one shape, along the first axis."""

    data: Value

    @property
    def tensors(self) -> list[Value]:
        return [self.data]

    @property
    def length(self) -> Dim:
        return self.data.shape[0]

    def stacked(self, shape: Shape) -> Stacked:
        return Stacked(self.data.reshape(self.length, *shape))

    def ragged(self, width: Dim = 0) -> Ragged:
        shape = self.data.shape[1:]
        table = ir.dims_value(shape).broadcast_to((self.length, len(shape)))
        return Ragged(self.data.reshape(self.data.size), table).ragged(width)

    def at(self, index: Value, shape: Sequence[Dim | None]) -> Value:
        return ir.take(self.data, index)

    def insert(self, index: Dim, x: Value) -> Store:
        if self.length == 0:
            return Stacked(x[None])
        if x.shape != self.data.shape[1:]:
            return self.ragged().insert(index, x)
        return Stacked(_spliced(self.data, index, 0, x[None]).reshape(self.length + 1, *x.shape))

    def erase(self, index: Dim) -> Store:
        return Stacked(_spliced(self.data, index, 1))

    def join(self, axis: int, new_axis: bool, shape: Sequence[Dim | None]) -> Value:
        moved = self.data.moveaxis(0, axis)
        if new_axis:
            return moved
        return moved.reshape(*moved.shape[:axis], self.length * moved.shape[axis + 1], *moved.shape[axis + 2 :])


@record
class Ragged:
    """Elements flattened one after another, and a row of sizes for each."""

    flat: Value
    table: Value

    @property
    def tensors(self) -> list[Value]:
        return [self.flat, self.table]

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    @property
    def volumes(self) -> Value:
        return abs(self.table).prod(1)

    def stacked(self, shape: Shape) -> Stacked:
        return Stacked(self.flat.reshape(self.length, *shape))

    def ragged(self, width: Dim = 0) -> Ragged:
        """With a table of at least this many columns."""
        return Ragged(self.flat, ir.pad(self.table, [(0, dims.maximum(width - self.table.shape[1], 0))], NO_AXIS))

    def at(self, index: Value, shape: Sequence[Dim | None]) -> Value:
        sizes = self._sizes(index, shape)
        return ir.take(self.flat, self._offset(index) + ir.iota(dims.product(sizes))).reshape(*sizes)

    def insert(self, index: Dim, x: Value) -> Store:
        if self.length == 0:
            return Stacked(x[None])
        table = self.ragged(x.rank).table
        new = Stacked(x[None]).ragged(table.shape[1])
        start = self.flat.size if index == self.length else ir.size_of(self._offset(ir.constant(index)))
        return Ragged(_spliced(self.flat, start, 0, new.flat), _spliced(table, index, 0, new.table))

    def erase(self, index: Dim) -> Store:
        start, volume = self._offset(ir.constant(index)), ir.take(self.volumes, ir.constant(index))
        return Ragged(_spliced(self.flat, ir.size_of(start), ir.size_of(volume)), _spliced(self.table, index, 1))

    def join(self, axis: int, new_axis: bool, shape: Sequence[Dim | None]) -> Value:
        table, sizes = self.ragged(len(shape)).table[:, : len(shape)], self._sizes(ir.constant(0), shape)
        free = np.array([at == axis and not new_axis for at in range(len(shape))], bool)
        ir.require(ir.equal(table, table[:1]) | free, "the elements' shapes differ, so they cannot be joined")
        if new_axis:
            return self.stacked(sizes).join(axis, new_axis, shape)
        lengths = table[:, axis]
        total, outer, inner = ir.size_of(lengths.sum()), dims.product(sizes[:axis]), dims.product(sizes[axis + 1 :])
        rows = self.flat.reshape(outer * total, inner)
        if outer != 1:
            rows = ir.take(rows, _row_places(lengths, outer, total))
        return rows.reshape(*ir.with_size(sizes, axis, total))

    def _offset(self, index: Value) -> Value:
        return ir.where(ir.iota(self.length) < index, self.volumes, 0).sum()

    def _sizes(self, index: Value, shape: Sequence[Dim | None]) -> Shape:
        row = ir.take(self.ragged(len(shape)).table, index)
        return tuple(ir.size_of(row[axis]) if size is None else size for axis, size in enumerate(shape))


Store = Stacked | Ragged


def split_evenly(x: Value, axis: int, size: int, keep_dims: bool) -> Store:
    count = x.shape[axis] // size
    return Stacked(x.reshape(*ir.with_size(x.shape, axis, count, *[size] * keep_dims)).moveaxis(axis, 0))


def split_unevenly(x: Value, axis: int, lengths: Value) -> Store:
    """Each piece's rows are sent to their place among the flattened pieces."""
    total, outer, inner = x.shape[axis], dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    table = ir.where(np.arange(x.rank) == axis, lengths[:, None], ir.dims_value(x.shape))
    rows = x.reshape(outer * total, inner)
    if outer != 1:
        rows = ir.Scatter()(rows, _row_places(lengths, outer, total).reshape(outer * total), rows)
    return Ragged(rows.reshape(x.size), table)


def _row_places(lengths: Value, outer: Dim, total: Dim) -> Value:
    """For pieces of shape [outer, length] that join to [outer, total], where each cell is once they are flattened."""
    ends = ir.Prefix("sum", 0)(lengths)
    marks = ir.Scatter("sum")(ir.full((total + 1,), 0, ir.I64), ends, ir.full(ends.shape, 1, ir.I64))
    owners = ir.Prefix("sum", 0)(marks)[:total]
    start, length = ir.take(ends - lengths, owners), ir.take(lengths, owners)
    return start * (outer - 1) + ir.iota(outer)[:, None] * length + ir.iota(total)
