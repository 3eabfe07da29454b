"""Describes, axis by axis, where a kernel finds its source's elements: in plain rows, or under a sliding window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from netkiln.ir import Dim, Value, dims
from netkiln.ops.convolution import Conv
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.ops.quantization import IntegerConv

MAX_TAPS = 4096
"""Kernels keep a row of addresses for each tap of a window."""

Sliding = Conv | IntegerConv | MaxPool | SumPool


class Axis(NamedTuple):
    """One axis along which a kernel moves through a buffer.

    The kernel has `extent` positions. Position i reads, for each tap t, the place `i * step + t * dilation - before`.
    An axis that gives only an extent and a stride is *plain*: position i reads place i.
    """

    extent: Dim
    stride: Dim
    """The elements from one place of the buffer to the next."""
    taps: int = 1
    step: int = 1
    dilation: int = 1
    before: Dim = 0
    length: Dim | None = None
    """How many places the buffer has along an axis that is not plain, if that is known."""
    is_padded: bool = False
    """Whether a tap may fall outside those places. It then reads padding, not the buffer."""

    @property
    def is_plain(self) -> bool:
        return self[2:] == _NO_WINDOW

    @property
    def places(self) -> Dim | None:
        return self.extent if self.is_plain else self.length

    @property
    def span(self) -> int:
        """How many places lie from a position's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    def in_runs(self, count: int) -> Axis:
        """The same reads, when each position stands for a run of so many."""
        runs, span = dims.ceildiv(self.extent, count), (count - 1) * self.step + self.span
        return Axis(runs, self.stride, span, count * self.step, 1, self.before, self.places, is_padded=True)


_NO_WINDOW = Axis(0, 0)[2:]


def window_axes(op: Sliding, shape: Sequence[Dim], strides: Sequence[Dim], window: Sequence[int]) -> list[Axis]:
    """The batch axis and the spatial axes of a source with that shape and those strides, under an operator's window."""
    axes = [Axis(shape[0], strides[0])]
    settings = zip(shape[1:], strides[1:], window, op.strides, op.dilations, op.pads, strict=False)
    for length, stride, taps, step, dilation, (before, after) in settings:
        count = dims.floordiv(before + length + after - dilation * (taps - 1) - 1, step) + 1
        is_padded = (before, after) != (0, 0)
        if taps == step == 1 and not is_padded:
            axes.append(Axis(count, stride))
        else:
            axes.append(Axis(count, stride, taps, step, dilation if taps > 1 else 1, before, length, is_padded))
    return axes


def merge_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The same walk with fewer axes: plain ones of one position go, and plain neighbours with no gap are joined."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.is_plain and merged and merged[-1] == Axis(merged[-1].extent, axis.extent * axis.stride):
            merged[-1] = Axis(merged[-1].extent * axis.extent, axis.stride)
        elif not axis.is_plain or axis.extent != 1:
            merged.append(axis)
    return tuple(merged)


def count_of(axes: Sequence[Axis]) -> Dim:
    """How many positions the axes have together."""
    return dims.product(axis.extent for axis in axes)


def taps_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.taps for axis in axes)


def weight_sizes(w: Value) -> tuple[int, ...] | None:
    """The shape of a convolution's weights, if templates can take it."""
    sizes = static_sizes(w.shape)
    return sizes if sizes and len(sizes) > 2 and math.prod(sizes[2:]) <= MAX_TAPS else None


def static_sizes(shape: Sequence[Dim]) -> tuple[int, ...] | None:
    """The shape, if all of it is known at compile time."""
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None
