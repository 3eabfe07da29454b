"""Code for the softmax template. It makes three passes over each row: for the peak, for the sum, and to normalise."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import F32, Int, Ptr, Val, least, most, quotient, select
from netkiln.backends.cpu.templates.expressions import Evaluator, folded
from netkiln.backends.cpu.templates.softmax.plan import RowSoftmax
from netkiln.plan.template import Scheduled

_ROWS_TOGETHER = 8
"""Each pass ends in a chain of steps that wait for each other. Those of neighbouring rows overlap."""
_FLOATS_TOGETHER = 2048
_VECTORS_TOGETHER = 2
_STRETCH = 8192
"""Rounding grows with the terms that meet one total, so a long sum is a sum of shorter ones."""


def greater(a: Val, b: Val) -> Val:
    """One instruction, which may lose a NaN. The NaN's exponential then spoils the row's sum all the same."""
    return select(a > b, a, b)


class _Passes:
    def __init__(self, e: Evaluator, p: RowSoftmax) -> None:
        self.e, self.k, self.p, self.length, self.lanes = e, e.k, p, e.dim(p.length), e.k.target.lanes

    def source(self, row: Int) -> Ptr:
        e, rows = self.e, self.p.rows
        positions = digits(row, [e.dim(axis.extent) for axis in rows])
        offsets = (position * e.dim(axis.stride) for position, axis in zip(positions, rows, strict=True))
        return e.buffer(0, F32) + functools.reduce(operator.add, offsets, e.dim(self.p.offset))

    def result(self, row: Int) -> Ptr:
        return self.e.buffer(1, F32) + row * self.length

    def _fold(
        self, start: Int, stop: Int, identity: float, combine: Callable[[Val, Val], Val], term: Callable[..., Val]
    ) -> Val:
        """Combine `term(at, lanes, mask)` over a stretch of a row."""
        k, lanes, width = self.k, self.lanes, _VECTORS_TOGETHER * self.lanes
        wide, whole = k.var(k.const(identity, F32.times(width))), start + ((stop - start) & -width)
        with k.loop(start, whole, width) as at:
            wide.set(combine(wide.get(), term(at, width, None)))
        total = k.var(combine(wide.get().shuffle(range(lanes)), wide.get().shuffle(range(lanes, width))))
        if self.p.length % width != 0:
            with k.loop(whole, stop, lanes) as at:
                mask = k.first_lanes(stop - at, lanes)
                total.set(combine(total.get(), select(mask, term(at, lanes, mask), identity)))
        return folded(total.get(), 1, combine)

    def peak(self, row: Int) -> Val:
        source = self.source(row)
        return self._fold(0, self.length, -math.inf, greater, lambda at, lanes, mask: (source + at).load(lanes, mask))

    def total(self, row: Int, peak: Val) -> Val:
        source, result = self.source(row), self.result(row)

        def weight(at: Val, lanes: int, mask: Val | None) -> Val:
            found = scalar.exp_nonpositive((source + at).load(lanes, mask) - peak)
            if not self.p.is_logarithmic:
                (result + at).store(found, mask)
            return found

        total = self.k.var(self.k.const(0, F32))
        with self.k.loop(0, self.length, _STRETCH) as start:
            total.set(total.get() + self._fold(start, least(start + _STRETCH, self.length), 0, operator.add, weight))
        return total.get()

    def normalise(self, kernel: Scheduled, row: Int, peak: Val, factor: Val) -> None:
        """`factor` is the logarithm of the row's sum, or else its reciprocal."""
        e, source, result, column = self.e, self.source(row), self.result(row), kernel.coordinates[-1]
        for _ in e.vector_loop(column, 0, self.length, is_aligned=True):
            at = e.value(column)
            if self.p.is_logarithmic:
                (result + at).store((source + at).load(self.lanes, e.mask) - peak - factor, e.mask)
            else:
                (result + at).store((result + at).load(self.lanes, e.mask) * factor, e.mask)


def emit_softmax(e: Evaluator, kernel: Scheduled, p: RowSoftmax) -> None:
    k, passes = e.k, _Passes(e, p)
    peaks, totals = k.stack(F32, _ROWS_TOGETHER), k.stack(F32, _ROWS_TOGETHER)
    totals.store(k.const(1, F32.times(_ROWS_TOGETHER)))
    together = most(least(quotient(_FLOATS_TOGETHER, passes.length), _ROWS_TOGETHER), 1)
    begin, end = e.rows
    with flushing_denormals(k), k.loop(begin, end, together) as first:
        count = least(end - first, together)
        with k.loop(count) as nth:
            peaks[nth] = passes.peak(first + nth)
        with k.loop(count) as nth:
            totals[nth] = passes.total(first + nth, peaks[nth])
        sums = totals.load(_ROWS_TOGETHER)
        totals.store(scalar.apply_map(ir.Log(), [ir.F32], [sums]) if p.is_logarithmic else 1.0 / sums)
        with k.loop(count) as nth:
            passes.normalise(kernel, first + nth, peaks[nth], totals[nth])
