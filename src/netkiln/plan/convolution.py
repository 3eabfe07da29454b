"""Chooses a template for each convolution, and lays direct ones out, channels last."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir import Value
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import IntegerConv
from netkiln.plan import winograd
from netkiln.plan.channelwise import channelwise
from netkiln.plan.coded_panels import compressed_panels
from netkiln.plan.matrices import float_arithmetic
from netkiln.plan.product import MAX_TAPS, Axis, Panels, Product, merge_axes, padding_row, window_axes
from netkiln.plan.target import Target
from netkiln.plan.template import Settings, static_sizes
from netkiln.plan.tiles import BF16_PAIRS, FLOAT, Tile, choose_tile, pack_panels, pad_depth
from netkiln.plan.views import strided_view

_FEW_CHANNELS = 4
_MAX_SHIFTED_TAPS = 16
_WORTH_SHIFTING = 16
IMPLEMENTATIONS = ("direct", "winograd")


def weight_sizes(w: Value) -> tuple[int, ...] | None:
    """The shape of a convolution's weights, if the templates can take it."""
    sizes = static_sizes(w.shape)
    return sizes if sizes and len(sizes) > 2 and math.prod(sizes[2:]) <= MAX_TAPS else None


def claim_conv(
    op: Conv, x: Value, w: Value, bias: Value | None = None, *, settings: Settings, implementation: str | None
) -> Value | None:
    if implementation not in (None, *IMPLEMENTATIONS):
        raise ModelError(f'a convolution is {" or ".join(IMPLEMENTATIONS)}, not "{implementation}"')
    sizes = weight_sizes(w)
    if x.dtype != ir.F32 or sizes is None:
        return None
    if implementation is None and _wastes_lanes(op, sizes, settings.target):
        y = _with_taps_as_outputs(op, x, w)
    else:
        y = _by_best_template(op, x.moveaxis(1, -1), w, sizes, settings, implementation)
    return (y if bias is None else y + bias).moveaxis(-1, 1)


def _by_best_template(
    op: Conv, x: Value, w: Value, sizes: Sequence[int], settings: Settings, implementation: str | None
) -> Value:
    """The source and the result are channels last."""
    target, outputs = settings.target, sizes[0]
    forced, zero = implementation == "winograd", ir.constant(0, ir.F32)
    if not forced and (panels := compressed_panels(_by_group(w, op.groups), target)):
        return _convolve_with(op, x, panels, sizes[2:], zero, target)
    arithmetic = FLOAT if sizes[1] == 1 else float_arithmetic(w, settings)
    tries_winograd = forced or (implementation is None and (settings.precision == "fp32" or arithmetic == BF16_PAIRS))
    if tries_winograd and (found := winograd.claim(op, x, w, target, arithmetic.group, forced)) is not None:
        return found
    if forced:
        raise UnsupportedError("Winograd needs one or two axes, one group, strides of 1 and a small window")
    multiplier = outputs // op.groups
    if sizes[1] == 1 < op.groups and 2 * multiplier <= target.lanes:
        repeated = x[..., None].broadcast_to((*x.shape, multiplier)).reshape(*x.shape[:-1], outputs)
        found = channelwise("weigh", op, repeated, sizes[2:], zero, target, w.reshape(outputs, -1).transpose())
        if found is not None:
            return found
    tile = choose_tile(target, multiplier, arithmetic)
    return convolve(op, x.astype(arithmetic.left), w, zero.astype(arithmetic.left), tile, target)


def _wastes_lanes(op: Conv, sizes: Sequence[int], target: Target) -> bool:
    outputs, *summed, taps = sizes
    is_plain = op.groups == op.strides[-1] == 1 < taps <= _MAX_SHIFTED_TAPS
    return is_plain and 2 * outputs <= target.lanes and math.prod(summed) >= _WORTH_SHIFTING


def _with_taps_as_outputs(op: Conv, x: Value, w: Value) -> Value:
    """Each tap of the last axis makes channels of its own, which are shifted and added. The result has them last."""
    outputs, *summed, taps = map(int, w.shape)
    parts = op(x, w.moveaxis(-1, 0).reshape(taps * outputs, *summed, 1)).moveaxis(1, -1)
    step = op.dilations[-1]
    length = parts.shape[-2] - (taps - 1) * step
    shifted = (parts[..., at * step : at * step + length, at * outputs : (at + 1) * outputs] for at in range(taps))
    return functools.reduce(operator.add, shifted)


def _by_group(w: Value, groups: int) -> Value:
    """Weights as [groups, taps, depth, columns]."""
    return w.reshape(groups, w.shape[0] // groups, w.shape[1], -1).transpose(0, 3, 2, 1)


def convolve(op: Conv | IntegerConv, x: Value, w: Value, fill: Value, tile: Tile, target: Target) -> Value:
    """A direct convolution of a channels-last source that is padded with `fill`; the result is channels last too."""
    _, depth, *window = map(int, w.shape)
    if depth <= _FEW_CHANNELS and op.groups == op.dilations[-1] == 1 < window[-1]:
        return _convolve_along_rows(op, x, w.astype(tile.arithmetic.right), fill, tile, target)
    return _convolve_with(op, x, Panels.of(_by_group(w, op.groups), tile), window, fill, target)


def _convolve_with(
    op: Conv | IntegerConv, x: Value, panels: Panels, window: Sequence[int], fill: Value, target: Target
) -> Value:
    grouped = pad_depth(x.reshape(*x.shape[:-1], op.groups, x.shape[-1] // op.groups), panels.multiple, fill)
    source, (offset, strides) = strided_view(grouped)
    axes = window_axes(op, x.shape[:-1], strides, window)
    template = panels.template(target, [Axis(op.groups, strides[-2])], axes, offset, groups_last=True)
    y = template(*panels.inputs(source, padding_row(fill, grouped.shape[-1])))
    return y.reshape(*(axis.extent for axis in axes), op.groups * panels.columns)


def _convolve_along_rows(op: Conv | IntegerConv, x: Value, w: Value, fill: Value, tile: Tile, target: Target) -> Value:
    """With so few channels the depth runs along the image's rows, in whichever layout the image already has."""
    outputs, channels, *window = map(int, w.shape)
    group = tile.arithmetic.group
    axes = window_axes(op, x.shape[:-1], [0] * x.rank, window)
    is_planar = isinstance(x.op, ir.Transpose) and x.op.order[-1] != x.rank - 1
    if not is_planar:
        x = pad_depth(x, group, fill)
        w = pad_depth(w.moveaxis(1, -1), group).reshape(outputs, -1, window[-1] * x.shape[-1])
    else:
        w = pad_depth(w, group).reshape(outputs, -1, window[-1] + -window[-1] % group)
    *pads, (before, after) = op.pads
    spare = -window[-1] % group if is_planar else 0
    padded = ir.pad(x, [*pads, (before, after + spare), (0, 0)], fill)
    source, (offset, strides) = strided_view(
        padded.moveaxis(-1, 1) if is_planar else padded.reshape(*padded.shape[:-2], -1)
    )
    if is_planar:
        planes, strides = [Axis(1, strides[1], channels)], (strides[0], *strides[2:])
    else:
        planes, strides = [], (*strides[:-1], x.shape[-1])
    rows = [axis._replace(stride=stride, before=0, length=None) for axis, stride in zip(axes, strides, strict=True)]
    rows[-1] = rows[-1]._replace(taps=1)
    template = Product(
        target, tile, (), merge_axes([*rows[:1], *planes, *rows[1:]]), offset, w.shape[-1] // group, outputs
    )
    y = template(source, pack_panels(w.transpose(1, 2, 0)[None], tile), source)
    return y.reshape(*(axis.extent for axis in axes), outputs)
