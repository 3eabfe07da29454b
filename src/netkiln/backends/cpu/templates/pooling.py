"""Chooses a template for each pool."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Literal

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.quantizing import WholeToInteger
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.channelwise.plan import channelwise, channelwise_cost
from netkiln.backends.cpu.templates.pixelwise.plan import apply_pixelwise, plan_pixelwise
from netkiln.backends.cpu.templates.wishes import layout_changes
from netkiln.ir import Value, dims
from netkiln.ops.convolution import window_counts
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.plan.layout import Layout, layout_of
from netkiln.plan.loops import SHORT_STRIDE
from netkiln.plan.windows import static_sizes

_MOST_SLICED_TAPS = 9


def _without_idle_taps(op: MaxPool | SumPool, lengths: ir.Shape) -> MaxPool | SumPool:
    """Models ask for a global pool with a window far larger than the image, most of which only ever meets padding."""
    window, pads = [], []
    for taps, dilation, (before, after), length in zip(op.window, op.dilations, op.pads, lengths, strict=True):
        idle = dims.minimum(taps - dims.ceildiv(before + length, dilation), after // dilation)
        idle = max(idle, 0) if isinstance(idle, int) else 0
        window.append(taps - idle)
        pads.append((before, after - idle * dilation))
    return op.replace(window=tuple(window), pads=tuple(pads))


def _axis_by_axis(op: MaxPool | SumPool, x: Value) -> Value:
    """A large window costs the sum of its sides, not their product."""
    for own in range(len(op.window)):
        window = tuple(size if axis == own else 1 for axis, size in enumerate(op.window))
        pads = tuple(pad if axis == own else (0, 0) for axis, pad in enumerate(op.pads))
        x = op.replace(window=window, pads=pads)(x)
    return x


def _by_slices(op: MaxPool | SumPool, x: Value, window: Sequence[int]) -> Value:
    """Picking every third or fourth element of a row is slow, so whole rows are combined first, which leaves few."""
    combine = ir.maximum if isinstance(op, MaxPool) else operator.add
    settings = zip(window, op.strides, op.dilations, window_counts(x, *op.geometry), strict=True)
    for axis, (taps, step, dilation, count) in enumerate(settings, 2):
        starts = range(0, taps * dilation, dilation)
        x = functools.reduce(combine, [ir.Slice(axis, at, at + (count - 1) * step + 1, step)(x) for at in starts])
    return x


def _bytes_by_slices(op: MaxPool | SumPool, x: Value, window: Sequence[int], fill: float) -> Value:
    """The maximum of one slice for each tap, channels last. Loops compare a register of bytes at once."""
    padded = ir.pad(x.moveaxis(1, -1), [*op.pads, (0, 0)], ir.constant(fill, x.dtype))
    taps = [padded]
    settings = zip(window, op.strides, op.dilations, window_counts(x, *op.geometry), strict=True)
    for axis, (size, step, dilation, count) in enumerate(settings, 1):
        starts = range(0, size * dilation, dilation)
        taps = [ir.Slice(axis, at, at + (count - 1) * step + 1, step)(y) for y in taps for at in starts]
    return functools.reduce(ir.maximum, taps).moveaxis(-1, 1)


def _without_pad(op: MaxPool | SumPool, x: Value, fill: float) -> tuple[MaxPool | SumPool, Value, float]:
    """The pool with a Pad before it as its own padding, its source, and what it is padded with."""
    padded, order = x, tuple(range(x.rank))
    if isinstance(x.op, ir.Transpose) and x.node is not None:
        padded, order = x.node.operands[0], x.op.order
    if not isinstance(padded.op, ir.Pad) or padded.node is None:
        return op, x, fill
    source, given = padded.node.operands[0], ir.scalar_of(padded.node.operands[1])
    batch, channels, *spatial = (padded.op.pads[axis] for axis in order)
    has_own = any(pad != (0, 0) for pad in op.pads)
    if given is None or math.isnan(given) or batch != (0, 0) or channels != (0, 0) or (has_own and given != fill):
        return op, x, fill
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(op.pads, spatial, strict=True))
    return op.replace(pads=pads), source.transpose(*order), given


def claim_pool(op: MaxPool | SumPool, x: Value, target: Target, wish: Layout | None) -> Value | None:
    op = _without_idle_taps(op, x.shape[2:])
    window = static_sizes(op.window)
    if not window or x.dtype not in ((ir.F32, ir.U8, ir.I8) if isinstance(op, MaxPool) else (ir.F32,)):
        return None
    if set(op.strides) == {1} and math.prod(window) > 2 * sum(window):
        return _axis_by_axis(op, x)
    is_unpadded = all(pad == (0, 0) for pad in op.pads) and not isinstance(x.op, ir.Pad)
    if is_unpadded and x.rank > 3 and {*window, *op.strides} <= {3, SHORT_STRIDE} and layout_of(x) == "first":
        return _by_slices(op, x, window)
    shape = (*x.shape[:2], *window_counts(x, *op.geometry))
    kind: Literal["max", "sum"] = "max" if isinstance(op, MaxPool) else "sum"
    op, x, fill = _without_pad(op, x, float(ir.identity_of(kind, x.dtype)))
    if x.dtype != ir.F32 and math.prod(window) <= _MOST_SLICED_TAPS and dims.low(x.shape[1]) >= target.lanes:
        return _bytes_by_slices(op, x, window, fill)
    if x.dtype == ir.F32:
        along_pixels = plan_pixelwise(
            kind, op, x, window, (x.shape[1], 1, 1), (wish or layout_of(x)) == "last", target, fill
        )
        channels = costs.assumed(x.shape[1])
        across = channelwise_cost(x.shape[1], window, target) + layout_changes(op, x, channels, wish, target)
        if along_pixels is not None and along_pixels.cost < across:
            return apply_pixelwise(along_pixels, x, shape)
    if 4 * dims.high(x.shape[1]) <= target.lanes:
        return None  # generic loops, along the image's rows, fill the vectors better
    y = channelwise(kind, op, x.moveaxis(1, -1), window, ir.constant(fill, x.dtype), target)
    return None if y is None else (y if x.dtype == ir.F32 else WholeToInteger()(y).astype(x.dtype)).moveaxis(-1, 1)
