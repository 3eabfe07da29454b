"""Turns a transposed convolution into ordinary ones.

Along one axis, input i and tap t add to the output at `i * stride + t * dilation`. Write that place as
`position * stride + phase`. Each phase is then an ordinary convolution of the input, by those taps that land on it, and
the phases interleave.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.plan.layout import Layout, layout_of
from netkiln.plan.windows import static_sizes

_MOST_SEPARATE_PHASES = 4


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs, and so are channels of one convolution."""

    taps: list[list[int]]
    """For each phase, its taps in the order of the inputs that they weigh."""
    lags: range
    """How far before a position those inputs lie."""


class _Positions(NamedTuple):
    """The positions along one axis that the cropped output needs."""

    first: Dim
    length: Dim


def _phases_of(size: int, stride: int, dilation: int, apart: bool) -> list[_Phases]:
    """A weight of zero would turn an infinite input into NaN, so phases with other lags are never padded to match."""

    def lags(taps: list[int]) -> range:
        if not taps:
            return range(0)
        return range(
            taps[-1] * dilation // stride, taps[0] * dilation // stride + 1, dilation // math.gcd(stride, dilation)
        )

    each = [[tap for tap in reversed(range(size)) if tap * dilation % stride == phase] for phase in range(stride)]
    if apart:
        return [_Phases([taps], lags(taps)) for taps in each]
    return [_Phases(list(run), shared) for shared, run in itertools.groupby(each, lags)]


def claim_transposed(
    op: ConvTranspose, x: Value, w: Value, bias: Value | None = None, *, wanted: ir.Shape, wish: Layout | None = None
) -> Value | None:
    sizes = static_sizes(w.shape)
    if x.dtype != ir.F32 or sizes is None:
        return None
    _, columns, *window = sizes
    rank, outputs = len(window), columns * op.groups
    # With several phases, a depthwise convolution's channels would no longer line up with its input's.
    is_depthwise = 1 < op.groups == sizes[0] == outputs
    apart = (
        is_depthwise and wish != "first" and layout_of(x) == "last" and math.prod(op.strides) <= _MOST_SEPARATE_PHASES
    )
    phases = [_phases_of(*settings, apart) for settings in zip(window, op.strides, op.dilations, strict=True)]
    positions = []
    for (cropped, _), stride, length in zip(op.pads, op.strides, wanted, strict=True):
        first = dims.floordiv(cropped, stride)
        positions.append(_Positions(first, dims.ceildiv(cropped + length, stride) - first))

    def joined(chosen: list[_Phases]) -> Value:
        """[batch, *positions, *phases, groups, columns], with these phases of the first axes and all of the rest."""
        if len(chosen) == rank:
            return _convolved(op, x, w, bias, chosen, positions)
        parts = [joined([*chosen, own]) for own in phases[len(chosen)]]
        return parts[0] if len(parts) == 1 else ir.concat(parts, 1 + rank + len(chosen))

    interleaved = [at for axis in range(1, 1 + rank) for at in (axis, rank + axis)]
    lengths = [own.length * stride for own, stride in zip(positions, op.strides, strict=True)]
    channels = 2 * rank + 1, 2 * rank + 2
    if wish == "first":
        y = joined([]).transpose(0, *channels, *interleaved).reshape(x.shape[0], outputs, *lengths)
    else:
        y = joined([]).transpose(0, *interleaved, *channels).reshape(x.shape[0], *lengths, outputs).moveaxis(-1, 1)
    for axis, ((cropped, _), stride, length) in enumerate(zip(op.pads, op.strides, wanted, strict=True), 2):
        y = ir.Slice(axis, cropped % stride, cropped % stride + length)(y)
    return y.reshape(x.shape[0], outputs, *wanted)


def _convolved(
    op: ConvTranspose,
    x: Value,
    w: Value,
    bias: Value | None,
    phases: Sequence[_Phases],
    positions: Sequence[_Positions],
) -> Value:
    """Some phases of each axis, as [batch, *positions, *phases, groups, columns]."""
    inputs, columns = map(int, w.shape[:2])
    rank, depth = len(phases), inputs // op.groups
    counts, widths = [own.length for own in positions], [len(own.taps) for own in phases]
    if not all(own.lags for own in phases):
        shape = (x.shape[0], *counts, *widths, op.groups, columns)
        return ir.full(shape, 0 if bias is None else bias.reshape(op.groups, columns), x.dtype)

    for axis, own in reversed(list(enumerate(phases, 2))):
        w = ir.take(w, np.array(own.taps, np.int64), axis)
    w = w.reshape(op.groups, depth, *w.shape[1:])  # [groups, depth, columns, then the phases and the taps of each axis]
    w = w.transpose(0, *range(3, w.rank, 2), 2, 1, *range(4, w.rank, 2))
    w = w.reshape(-1, depth, *(len(own.lags) for own in phases))
    if bias is not None:
        bias = bias.reshape(op.groups, 1, columns).broadcast_to((op.groups, math.prod(widths), columns)).reshape(-1)

    # Where the output needs less than the whole input, the pad would be negative: the result is cropped instead.
    axes = list(zip(phases, positions, x.shape[2:], strict=True))
    pads = [(own.lags[-1] - first, first + count - own.lags[0] - size) for own, (first, count), size in axes]
    kept = tuple((dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pads)
    y = Conv((1,) * rank, tuple(own.lags.step for own in phases), kept, op.groups)(x, w, bias)
    for axis, ((before, _), count) in enumerate(zip(pads, counts, strict=True), 2):
        start = dims.maximum(-before, 0)
        y = ir.Slice(axis, start, start + count)(y)
    y = y.reshape(x.shape[0], op.groups, *widths, columns, *counts)
    return y.transpose(0, *range(rank + 3, y.rank), *range(2, rank + 2), 1, rank + 2)
