"""Kernels whose elements depend on those before them: running totals, sorts and scatters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, DType, Value, dims
from netkiln.plan.launch import Kernel
from netkiln.plan.template import StoringKernel, Template, task_count
from netkiln.plan.terms import Store, Var


@dataclass(frozen=True)
class LineKernel(Kernel):
    """Prefix or Sort along the last axis. Its buffers are the input, the output and, for a sort, a spare output."""

    op: ir.Prefix | ir.Sort
    dtype: DType
    lines: Dim
    length: Dim

    @property
    def buffer_count(self) -> int:
        return 2 + isinstance(self.op, ir.Sort)

    @property
    def symbols(self) -> tuple[ir.Symbol, ...]:
        return tuple(sorted(ir.symbols_of([self.lines, self.length]), key=dims.sort_key))

    @property
    def tasks(self) -> Dim:
        return task_count(self.lines, self.lines * self.length * (50 if isinstance(self.op, ir.Sort) else 4))

    @property
    def kind(self) -> str:
        return self.op.name


class Selection(Template, abstract=True):
    """The start of each line's sorted order. Three times as much again follows it, as room to work in."""

    descending: bool
    dtype: DType
    lines: Dim
    length: Dim
    count: Dim

    is_open = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.lines, 4 * self.count

    @property
    def total_dtype(self) -> DType:
        return ir.I64

    @property
    def tasks(self) -> Dim:
        return task_count(self.lines, self.lines * (4 * self.length + 100 * self.count))


def claim_selection(op: ir.Gather, order: Value, positions: Value) -> Value | None:
    """Taking the first few of a sorted order needs no full sort."""
    if not (isinstance(order.op, ir.Sort) and order.node and op.axis == order.op.axis == order.rank - 1):
        return None
    is_count = isinstance(positions.op, ir.Iota) or (
        positions.is_constant and np.array_equal(positions.constant(), np.arange(int(positions.size)))
    )
    if not is_count:
        return None
    x, (*rows, length), (count,) = order.node.operands[0], order.shape, positions.shape
    ir.require_at_most(count, length, "the first {0} cannot be taken from {1} elements")
    chosen = Selection(order.op.descending, x.dtype, dims.product(rows), length, count)(x)
    return chosen.reshape(chosen.shape[0], 4, count)[:, 0].reshape(*rows, count)


@dataclass(frozen=True)
class Updates(StoringKernel):
    """Stores that may hit one place twice, so one task does them row by row."""

    row: Var
    column: Var
    store: Store

    @property
    def sizes(self) -> list[Dim]:
        return [self.row.extent, self.column.extent]

    @property
    def tasks(self) -> Dim:
        return dims.minimum(self.row.extent, 1)
