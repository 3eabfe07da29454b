"""Chooses a template for each convolution, and lays direct ones out, channels last."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir import Value
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import BLOCK_WEIGHTS, Dequantize
from netkiln.plan import winograd
from netkiln.plan.channelwise import channelwise
from netkiln.plan.matrices import float_arithmetic
from netkiln.plan.product import MAX_TAPS, Axis, Product, merge_axes, padding_row, window_axes
from netkiln.plan.target import Target
from netkiln.plan.template import Settings, static_sizes
from netkiln.plan.tiles import BF16_PAIRS, FLOAT, Arithmetic, Tile, choose_tile, pack_panels, pad_depth
from netkiln.plan.views import strided_view

_FEW_CHANNELS = 4
IMPLEMENTATIONS = ("direct", "winograd")


def weight_sizes(w: Value) -> tuple[int, ...] | None:
    """The shape of a convolution's weights, if the templates can take it."""
    sizes = static_sizes(w.shape)
    return sizes if sizes and len(sizes) > 2 and math.prod(sizes[2:]) <= MAX_TAPS else None


def claim_conv(
    op: Conv, x: Any, w: Any, bias: Any = None, *, settings: Settings, implementation: str | None
) -> Value | None:
    if implementation not in (None, *IMPLEMENTATIONS):
        raise ModelError(f'a convolution is {" or ".join(IMPLEMENTATIONS)}, not "{implementation}"')
    sizes, target = weight_sizes(w), settings.target
    if x.dtype != ir.F32 or sizes is None:
        return None
    x, outputs = x.moveaxis(1, -1), sizes[0]
    if sizes[1] > 1 and implementation != "winograd" and (quantised := _bytes_and_scales(w)):
        tile = choose_tile(target, outputs // op.groups, Arithmetic(ir.F32, ir.I8))
        scaled = convolve(op, x, quantised[0], ir.constant(0, ir.F32), tile, target) * quantised[1]
        return (scaled if bias is None else scaled + bias).moveaxis(-1, 1)
    arithmetic = FLOAT if sizes[1] == 1 else float_arithmetic(w, settings)
    y, forced = None, implementation == "winograd"
    if forced or (implementation is None and (settings.precision == "fp32" or arithmetic == BF16_PAIRS)):
        y = winograd.claim(op, x, w, target, arithmetic.group, forced)
    if y is None and forced:
        raise UnsupportedError("Winograd needs one or two axes, one group, strides of 1 and a small window")
    if y is None and sizes[1] == 1 and op.groups == outputs > 1:
        y = channelwise("weigh", op, x, sizes[2:], ir.constant(0, ir.F32), target, w.reshape(outputs, -1).transpose())
    if y is None:
        tile = choose_tile(target, outputs // op.groups, arithmetic)
        y = convolve(op, x.astype(arithmetic.left), w, ir.constant(0, arithmetic.left), tile, target)
    return (y if bias is None else y + bias).moveaxis(-1, 1)


def _bytes_and_scales(w: Value) -> tuple[Value, Value] | None:
    """Constant weights as signed bytes and a scale for each output channel, if that is how they were stored."""
    if not isinstance(w.op, Dequantize) or w.node is None or not w.is_constant or w.op.block_size:
        return None
    q, scale, *zero = w.node.operands
    if q.dtype not in BLOCK_WEIGHTS or (scale.size != 1 and w.axis(w.op.axis or 0) != 0):
        return None
    centred = q.astype(ir.I16) - (zero[0].astype(ir.I16).reshape(-1, *[1] * (q.rank - 1)) if zero else 0)
    fits = np.array_equal(values := centred.constant(), values.astype(np.int8))
    return (centred.astype(ir.I8), scale.reshape(-1)) if fits else None


def convolve(op: Any, x: Value, w: Value, fill: Value, tile: Tile, target: Target) -> Value:
    """A direct convolution of a channels-last source that is padded with `fill`; the result is channels last too."""
    outputs, depth, *window = map(int, w.shape)
    w, group, columns = w.astype(tile.arithmetic.right), tile.arithmetic.group, outputs // op.groups
    if depth <= _FEW_CHANNELS and op.groups == op.dilations[-1] == 1 < window[-1]:
        return _convolve_along_rows(op, x, w, fill, tile, target)
    grouped = pad_depth(x.reshape(*x.shape[:-1], op.groups, depth), group, fill)
    source, (offset, strides) = strided_view(grouped)
    axes, groups = window_axes(op, x.shape[:-1], strides, window), merge_axes([Axis(op.groups, strides[-2])])
    template = Product(target, tile, groups, merge_axes(axes), offset, grouped.shape[-1] // group, columns, True)
    panels = pack_panels(w.reshape(op.groups, columns, depth, -1).transpose(0, 3, 2, 1), tile)
    padding = padding_row(fill, grouped.shape[-1])
    return template(source, panels, padding).reshape(*(axis.extent for axis in axes), outputs)


def _convolve_along_rows(op: Any, x: Value, w: Value, fill: Value, tile: Tile, target: Target) -> Value:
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
