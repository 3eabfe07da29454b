"""Sees a contraction as a batch of matrix products, which is the form that every device's template takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.plan.views import strided_view
from netkiln.plan.windows import Axis


class MatrixProduct(NamedTuple):
    """For each of a batch, [rows, depth] times [depth, columns]. Each of those four stands for any number of axes."""

    op: ir.Contract
    left: Value
    right: Value

    @staticmethod
    def of(op: ir.Contract, left: Value, right: Value) -> MatrixProduct | None:
        """None if one operand has a summed axis that the other lacks."""
        unshared = set(op.left) ^ set(op.right)
        return MatrixProduct(op, left, right) if unshared <= set(op.result) else None

    def swapped(self) -> MatrixProduct:
        """The same product, with the operands, and so the rows and the columns, changing places."""
        return MatrixProduct(ir.Contract(self.op.right, self.op.left, self.op.result), self.right, self.left)

    def _sizes(self, labels: Sequence[int]) -> list[Dim]:
        size_of = dict(zip(self.op.left + self.op.right, self.left.shape + self.right.shape, strict=True))
        return [size_of[label] for label in labels]

    @property
    def counts(self) -> tuple[Dim, ...]:
        """The size of the batch, and the numbers of rows, of steps in the depth, and of columns."""
        return tuple(dims.product(self._sizes(labels)) for labels in self.op.roles)

    @property
    def batch_rank(self) -> int:
        return len(self.op.roles[0])

    def left_rows(self) -> Value:
        """The left operand as [*batch, *rows, depth]. Its outer axes stay apart, so that it can be read in place."""
        batch, rows, depth, _ = self.op.roles
        ordered = self.left.transpose(*map(self.op.left.index, batch + rows + depth))
        return ordered.reshape(*self._sizes(batch + rows), dims.product(self._sizes(depth)))

    def right_matrices(self, depth_last: bool = False) -> Value:
        """The right operand as [batch, depth, columns], or as [batch, columns, depth]."""
        batch, _, depth, columns = self.op.roles
        roles = (batch, columns, depth) if depth_last else (batch, depth, columns)
        ordered = self.right.transpose(*(self.op.right.index(label) for labels in roles for label in labels))
        return ordered.reshape(*(dims.product(self._sizes(labels)) for labels in roles))

    def result_from(self, products: Value) -> Value:
        """The contraction's result, from [batch, rows, columns]."""
        batch, rows, _, columns = self.op.roles
        labels = batch + rows + columns
        return products.reshape(*self._sizes(labels)).transpose(*map(labels.index, self.op.result))


class RowsInPlace(NamedTuple):
    """Where the rows of a left operand lie. The elements of each row are next to each other."""

    source: Value
    offset: Dim
    batch: list[Axis]
    rows: list[Axis]


def rows_in_place(left: Value, batch_rank: int) -> RowsInPlace:
    """For a value of the shape [*batch, *rows, depth]."""
    source, (offset, strides) = strided_view(left)
    axes = [Axis(size, stride) for size, stride in zip(left.shape[:-1], strides, strict=False)]
    return RowsInPlace(source, offset, axes[:batch_rank], axes[batch_rank:])
