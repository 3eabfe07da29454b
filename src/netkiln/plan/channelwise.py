"""The template for depthwise convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.plan.product import MAX_TAPS, Axis, Sliding, count_of, padding_row, taps_of, window_axes
from netkiln.plan.target import Target
from netkiln.plan.template import Template, static_sizes, task_count
from netkiln.plan.views import strided_view

_MAX_UNROLLED_TAPS = 32


class Channelwise(Template, abstract=True):
    """Depthwise convolutions and pools. Inputs: the source, a row of padding, and the weights [taps, channels]."""

    combine: Literal["weigh", "sum", "max"]
    axes: tuple[Axis, ...]
    offset: Dim
    channels: int
    pixels: int
    """How many neighbours along the last axis are computed at once, sharing their loads."""
    source_dtype: ir.DType = ir.F32

    @property
    def extents(self) -> tuple[Dim, ...]:
        return count_of(self.axes[:-1]), self.axes[-1].extent, self.channels

    @property
    def units(self) -> Dim:
        return count_of(self.axes[:-1]) * dims.ceildiv(self.axes[-1].extent, self.pixels)

    @property
    def tasks(self) -> Dim:
        return task_count(self.units, self.flops // 16, per_thread=2)

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents) * taps_of(self.axes)


def channelwise(
    combine: Literal["weigh", "sum", "max"],
    op: Sliding,
    x: Value,
    window: Sequence[int],
    fill: Value,
    target: Target,
    *weights: Value,
) -> Value | None:
    channels = x.shape[-1]
    if not isinstance(channels, int) or window[-1] > _MAX_UNROLLED_TAPS or math.prod(window) > MAX_TAPS:
        return None
    source, (offset, strides) = strided_view(x)
    axes = window_axes(op, x.shape[:-1], strides, window)
    pixels = 7 if axes[-1].extent % 7 == 0 else 8 if target.registers >= 32 else 4
    template = Channelwise(combine, tuple(axes), offset, channels, pixels, x.dtype)
    return template(source, padding_row(fill, channels), *weights).reshape(*(axis.extent for axis in axes), channels)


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


def claim_pool(op: MaxPool | SumPool, x: Value, target: Target) -> Value | None:
    op = _without_idle_taps(op, x.shape[2:])
    window = static_sizes(op.window)
    if not window or x.dtype not in ((ir.F32, ir.U8, ir.I8) if isinstance(op, MaxPool) else (ir.F32,)):
        return None
    if set(op.strides) == {1} and math.prod(window) > 2 * sum(window):
        return _axis_by_axis(op, x)
    if 4 * dims.high(x.shape[1]) <= target.lanes:
        return None  # generic loops, along the image's rows, fill the vectors better
    kind: Literal["max", "sum"] = "max" if isinstance(op, MaxPool) else "sum"
    y = channelwise(kind, op, x.moveaxis(1, -1), window, ir.constant(ir.identity_of(kind, x.dtype), x.dtype), target)
    return None if y is None else y.astype(x.dtype).moveaxis(-1, 1)
