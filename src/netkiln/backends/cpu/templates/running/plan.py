"""The template for running sums, products and extremes along any axis."""

from __future__ import annotations

from netkiln import ir
from netkiln.ir import Dim, DType, Value, dims
from netkiln.ir.dtypes import working_type
from netkiln.ops.reductions import Cumulative
from netkiln.plan.layout import in_stored_order
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import Template

STRIPE = 1024
"""Columns. Threads that share a page of each row take longer than one alone, as each prefetches the other's part."""


class Running(Template, abstract=True):
    """Works down the middle axis of [outer, length, inner]. Every total is made in order, one element after another.

    Each row of the work is a stripe of columns, whose totals stay in scratch while the stripe is read from top to
    bottom.
    """

    op: Cumulative
    dtype: DType
    outer: Dim
    length: Dim
    inner: Dim

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.outer, self.length, self.inner

    @property
    def total_dtype(self) -> DType:
        return self.dtype

    @property
    def stripes(self) -> Dim:
        return dims.ceildiv(self.inner, STRIPE)

    @property
    def work(self) -> Work:
        return Work(self.outer * self.length * (4 + dims.floordiv(self.inner, 4)), Cut(self.outer * self.stripes))

    @property
    def scratch_bytes(self) -> int:
        return STRIPE * self.dtype.itemsize


def claim_running(op: Cumulative, x: Value) -> Value | None:
    if working_type(x.dtype) != x.dtype:
        return None  # it is widened, and then offered again

    def totals(x: Value, axis: int) -> Value:
        sizes = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
        return Running(op.replace(axis=1), x.dtype, *sizes)(x).reshape(*x.shape)

    return in_stored_order(totals, x, x.axis(op.axis))


def claim_prefix(op: ir.Prefix, x: Value) -> Value | None:
    return claim_running(Cumulative(op.kind, op.axis), x)
