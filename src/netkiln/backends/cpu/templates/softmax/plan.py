"""Softmax in float32: a template for rows that lie together in memory, and a cheaper expansion for all others."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.exponential import SoftmaxExp
from netkiln.backends.cpu.target import Target
from netkiln.ir import Dim, Value, dims
from netkiln.ops.normalization import LogSoftmax, Softmax
from netkiln.ops.reductions import ReduceLogSumExp
from netkiln.plan.denormals import LEAST_NORMAL, flush_denormals
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.views import strided_view
from netkiln.plan.windows import Axis, count_of, merge_axes

_HUGE_ROW = 2**15


class RowSoftmax(Template, abstract=True):
    """It keeps each exponential in the result until the row's sum is known, so it takes no epilogue."""

    rows: tuple[Axis, ...]
    offset: Dim
    length: Dim
    is_logarithmic: bool

    takes_epilogue = False
    may_overlap = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return count_of(self.rows), self.length

    @property
    def work(self) -> Work:
        return Work(count_of(self.rows) * (self.length + 32), Cut(count_of(self.rows)))

    @property
    def result_axes(self) -> Sequence[Axis]:
        return [Axis(count_of(self.rows), 0)]

    @property
    def input_needs(self) -> Sequence[Need]:
        return [Need(0, self.rows)]

    @property
    def flops(self) -> Dim:
        return 5 * dims.product(self.extents)


def claim_softmax(op: Softmax | LogSoftmax, x: Value, target: Target) -> Value | None:
    if x.dtype != ir.F32:
        return None
    axes = x.axes(op.axes)
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = x.transpose(*order)
    rows = moved.reshape(*moved.shape[: x.rank - len(axes)], dims.product(x.shape[axis] for axis in axes))
    source, (offset, strides) = strided_view(rows, contiguous=None)
    is_long = dims.high(rows.shape[-1]) >= min(target.lanes, 8)
    # Rows that could be read only from a copy are better summed where they lie.
    needs_copy = isinstance(source.op, ir.Reshape | ir.Transpose) and order != sorted(order)
    # The template gives each row to one thread, while the generic kernels can share a row out.
    is_one_huge_row = dims.high(dims.product(rows.shape[:-1])) == 1 and dims.low(rows.shape[-1]) >= _HUGE_ROW
    if strides[-1] != 1 or needs_copy or not is_long or is_one_huge_row:
        return _by_generic_kernels(op, x)
    along = merge_axes([Axis(size, stride) for size, stride in zip(rows.shape[:-1], strides, strict=False)])
    y = RowSoftmax(along, offset, rows.shape[-1], isinstance(op, LogSoftmax))(source)
    return y.reshape(*moved.shape).transpose(*map(order.index, range(x.rank)))


def claim_log_sum_exp(op: ReduceLogSumExp, x: Value) -> Value | None:
    """The greatest term is 1, so the quicker exponential serves here too."""
    if x.dtype != ir.F32:
        return None
    peak = x.max(op.axes, keep_dims=True)
    total = op.total(SoftmaxExp()(flush_denormals(x - peak)))
    peak = peak.reshape(*total.shape)
    return ir.where(abs(peak) < math.inf, ir.log(total) + peak, peak)


def _by_generic_kernels(op: Softmax | LogSoftmax, x: Value) -> Value:
    """These run with denormals on, so no multiplication may meet one or make one."""
    shifted = x - x.max(op.axes, keep_dims=True)
    weights = SoftmaxExp()(flush_denormals(shifted))
    total = weights.sum(op.axes, keep_dims=True)
    if isinstance(op, LogSoftmax):
        return shifted - ir.log(total)
    return ir.where(weights < total * LEAST_NORMAL, 0, weights) * (1 / total)
