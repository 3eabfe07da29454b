"""Code for the rounding template. It makes two passes over each block: for its peak, and to round it."""

from __future__ import annotations

import math
import operator

from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.scalar.floats import shifter
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import F32, I32, Ptr, intrinsic, select
from netkiln.backends.cpu.templates.expressions import Evaluator, folded
from netkiln.backends.cpu.templates.rounding.plan import RoundedRows
from netkiln.plan.template import Scheduled

_WIDEST = 32
"""So many floats narrow to one vector of bytes."""
_MAGNITUDE = 0x7FFFFFFF
_PEAK = 127


def emit_rounding(e: Evaluator, kernel: Scheduled, p: RoundedRows) -> None:
    k, blocks = e.k, e.dim(p.blocks)
    with k.loop(*e.rows) as row:
        source = e.buffer(0, F32) + e.dim(p.offset)
        for position, axis in zip(digits(row, [e.dim(axis.extent) for axis in p.rows]), p.rows, strict=True):
            source += position * e.dim(axis.stride)
        result = e.buffer(1, scalar.storage_type(p.dtype)) + row * blocks * p.length
        with k.loop(blocks) as block:
            _round_block(source + block * p.block, result + block * p.length, p)


def _round_block(source: Ptr, result: Ptr, p: RoundedRows) -> None:
    k, width = source.address.k, math.gcd(p.block, _WIDEST)

    # Magnitudes are compared as integers, among which NaN is the greatest. It then spoils the scale, as it should.
    peaks = k.var(k.const(0, I32.times(width)))
    with k.loop(0, p.block, width) as at:
        peaks.set(intrinsic("smax", peaks.get(), (source + at).of(I32).load(width) & _MAGNITUDE))
    scale = folded(peaks.get(), 1, lambda a, b: intrinsic("smax", a, b)).bits_as(F32) / _PEAK
    divisor = select(scale > 0, scale, 1)

    sums = k.var(k.const(0, I32.times(width)))
    with k.loop(0, p.block, width) as at:
        shifted = (source + at).load(width) / divisor + shifter(divisor)
        integers = shifted.bits_as(I32) - k.const(shifter(divisor), F32).bits_as(I32)
        # Only a denormal scale, which is inexact, takes a number out of range.
        integers = intrinsic("smin", intrinsic("smax", integers, -_PEAK - 1), _PEAK)
        sums.set(sums.get() + integers)
        (result + at).store(integers.to(result.element))

    trailer = (result + p.block).of(F32)
    trailer[0] = scale
    trailer[1] = folded(sums.get(), 1, operator.add).to(F32) * scale * p.sum_factor
