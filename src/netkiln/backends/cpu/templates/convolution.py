"""Chooses a template for each convolution, and lays direct ones out, channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.floats import FLOATS
from netkiln.backends.cpu.micro.tile import Tile, pad_depth
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.channelwise.plan import channelwise, channelwise_cost
from netkiln.backends.cpu.templates.pixelwise.plan import apply_pixelwise, plan_pixelwise
from netkiln.backends.cpu.templates.product.coded_panels import compressed_weights
from netkiln.backends.cpu.templates.product.matrices import microkernel_for
from netkiln.backends.cpu.templates.product.plan import Product, Weights, padding_row
from netkiln.backends.cpu.templates.product.scaled import convolve_scaled, split_channel_scale
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.backends.cpu.templates.winograd import plan as winograd
from netkiln.backends.cpu.templates.wishes import layout_changes
from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir import Value, dims
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import IntegerConv
from netkiln.ops.shapes import along
from netkiln.plan.layout import Layout, in_stored_order, layout_of
from netkiln.plan.views import strided_view
from netkiln.plan.windows import Axis, merge_axes, weight_sizes, window_axes

_FEW_CHANNELS = 4
_FEW_WEIGHTS = 1 << 15
_LONG_ROW = 128
_WORTH_SKIPPING = 0.9
_MOST_PLACES = 1024
IMPLEMENTATIONS = ("direct", "winograd")


class _Choice(NamedTuple):
    cost: float
    """For each output pixel, with the changes of layout that it needs."""
    build: Callable[[], Value | None]
    """Gives the result, without its bias."""


def claim_conv(
    op: Conv,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    settings: Settings,
    wish: Layout | None,
    implementation: str | None = None,
) -> Value | None:
    if implementation not in (None, *IMPLEMENTATIONS):
        raise ModelError(f'a convolution is {" or ".join(IMPLEMENTATIONS)}, not "{implementation}"')
    sizes = weight_sizes(w)
    if x.dtype != ir.F32 or sizes is None:
        return None
    layer = _Layer(op, x, w, sizes, settings, wish)
    if implementation == "winograd":
        y = layer.by_winograd(forced=True).build()
        if y is None:
            raise UnsupportedError("Winograd needs one or two axes, one group, strides of 1 and a small window")
    elif not _has_few_weights(op, x, w) and (panels := compressed_weights(_by_group(w, op.groups), settings.target)):
        zero = ir.constant(0, ir.F32)
        y = _convolve_with(op, x.moveaxis(1, -1), panels, sizes[2:], zero, settings.target).moveaxis(-1, 1)
    else:
        choices = [layer.by_product(), layer.across_channels(), layer.along_pixels()]
        choices += [layer.by_winograd(forced=False)] * (implementation is None)
        y = min(choices, key=lambda choice: choice.cost).build()
    if y is None or bias is None:
        return y
    return in_stored_order(lambda stored, axis: stored + along(axis, stored.rank, bias), y, 1)


def _has_few_weights(op: Conv, x: Value, w: Value) -> bool:
    """Whether its result is far larger than its weights. Keeping those compressed would only rule templates out."""
    result = op.infer(x, w).shape[1:]
    size_of = costs.assumed if int(w.size) <= _FEW_WEIGHTS else dims.low  # where it may matter, nothing is guessed
    return 2 * int(w.size) <= math.prod(map(size_of, result))


def claim_channel_mixing(op: ir.Contract, w: Value, x: Value, settings: Settings) -> Value | None:
    """Weights times a matrix of long rows are a convolution by one tap, which need not transpose the matrix."""
    batch, rows, depth, columns = op.roles
    if not w.is_constant or x.is_constant or batch or list(op.left) != [*rows, *depth] or len(depth) != 1:
        return None
    if len(rows) != 1 or not columns or list(op.right[-2:]) != [*depth, columns[-1]]:
        return None
    if list(op.result) != [*op.right[:-2], *rows, columns[-1]] or dims.low(x.shape[-1]) < _LONG_ROW:
        return None
    signals = x.reshape(dims.product(x.shape[:-2]), *x.shape[-2:])
    y = claim_conv(Conv((1,), (1,), ((0, 0),)), signals, w[..., None], settings=settings, wish="first")
    return None if y is None else y.reshape(*x.shape[:-2], *y.shape[1:])


_UNSUITED = _Choice(math.inf, lambda: None)


class _Layer:
    """The ways to compute one float32 convolution."""

    def __init__(
        self, op: Conv, x: Value, w: Value, sizes: Sequence[int], settings: Settings, wish: Layout | None
    ) -> None:
        self.op, self.x, self.w, self.settings, self.target, self.wish = op, x, w, settings, settings.target, wish
        self.outputs, self.depth, *self.window = sizes
        self.columns = self.outputs // op.groups
        self.micro = FLOATS if self.depth == 1 else microkernel_for(w, settings)
        self.changes = layout_changes(op, x, self.outputs, wish, self.target)

    def _channels_last(self, cost: float, build: Callable[[Value], Value | None]) -> _Choice:
        def between_transposes() -> Value | None:
            y = build(self.x.moveaxis(1, -1))
            return None if y is None else y.moveaxis(-1, 1)

        return _Choice(cost + self.changes, between_transposes)

    def by_product(self) -> _Choice:
        op, left, tile = self.op, self.micro.left, self.micro.best_tile(self.target, self.columns)
        taps, depth = math.prod(self.window), self.depth
        copying = 0.0
        if runs_along_rows(op, self.depth, self.window):
            depth = self.window[-1] * (1 if layout_of(self.x) == "first" else self.depth)
            taps = taps * self.depth // depth
            # It reads either layout, but only without padding.
            is_padded = any(pad != (0, 0) for pad in op.pads)
            moved = self.depth * math.prod(op.strides) * (is_padded - (self.depth > 1 and layout_of(self.x) == "first"))
            copying = costs.layout_change(moved, self.target.lanes)
        cost = costs.product(tile, op.groups, taps, depth, self.columns) + copying

        def build(x: Value) -> Value:
            if self.micro == FLOATS and (scaled := split_channel_scale(op, x, self.w)):
                return convolve_scaled(*scaled, _by_group(self.w, 1), tile, self.target)
            return convolve(op, x.astype(left), self.w, ir.constant(0, left), tile, self.target)

        return self._channels_last(cost, build)

    def by_winograd(self, forced: bool) -> _Choice:
        op, speed = self.op, self.micro.group
        if not forced and self.settings.precision == "bf16" and self.micro.left != ir.BF16:
            return _UNSUITED  # its weights would be larger than float32's, where the point is to halve them
        share = winograd.share_of_time(op, self.x.moveaxis(1, -1), self.w, self.target, speed, forced)
        if share is None:
            return _UNSUITED
        tile = self.micro.best_tile(self.target, self.columns)
        direct = costs.product(tile, 1, math.prod(self.window), self.depth, self.columns)
        return self._channels_last(share * direct, lambda x: winograd.convolve(op, x, self.w, self.target))

    def across_channels(self) -> _Choice:
        if not self.depth == 1 < self.op.groups:
            return _UNSUITED

        def build(x: Value) -> Value | None:
            repeated = x[..., None].broadcast_to((*x.shape, self.columns)).reshape(*x.shape[:-1], self.outputs)
            weights, zero = self.w.reshape(self.outputs, -1).transpose(), ir.constant(0, ir.F32)
            return channelwise("weigh", self.op, repeated, self.window, zero, self.target, weights)

        repeating = costs.layout_change(self.outputs * math.prod(self.op.strides), self.target.lanes) * (
            self.columns > 1
        )
        return self._channels_last(channelwise_cost(self.outputs, self.window, self.target) + repeating, build)

    def along_pixels(self) -> _Choice:
        op, x = self.op, self.x
        channels_last = (self.wish or layout_of(x)) == "last"
        channels = op.groups, self.depth, self.columns
        template = plan_pixelwise("weigh", op, x, self.window, channels, channels_last, self.target)
        if template is None:
            return _UNSUITED
        return _Choice(template.cost, lambda: apply_pixelwise(template, x, op.infer(x, self.w).shape, self.w))


def runs_along_rows(op: Conv | IntegerConv, depth: int, window: Sequence[int]) -> bool:
    return depth <= _FEW_CHANNELS and op.groups == op.dilations[-1] == 1 < window[-1]


def _by_group(w: Value, groups: int) -> Value:
    """Weights as [groups, taps, depth, columns]."""
    return w.reshape(groups, w.shape[0] // groups, w.shape[1], -1).transpose(0, 3, 2, 1)


def convolve(op: Conv | IntegerConv, x: Value, w: Value, fill: Value, tile: Tile, target: Target) -> Value:
    """A direct convolution of a channels-last source that is padded with `fill`; the result is channels last too."""
    _, depth, *window = map(int, w.shape)
    if runs_along_rows(op, depth, window):
        return _convolve_along_rows(op, x, w.astype(tile.micro.right), fill, tile, target)
    if tile.micro.total == ir.I32 and depth > tile.micro.group and depth % tile.micro.group:
        return _convolve_with(op, x, _in_two_parts(_by_group(w, op.groups), tile), window, fill, target)
    panels = Weights.of(_by_group(w, op.groups), tile)
    return _convolve_with(op, x, panels, window, fill, target, isinstance(op, Conv) and _should_skip_padding(op, x, w))


def _in_two_parts(right: Value, tile: Tile) -> Weights:
    """Panels for a depth that is not whole steps, so that the source need not be copied to pad it.

    Each tap becomes two, and the second ends where the depth does. Its weights are 0 where it overlaps the first.
    """
    groups, taps, depth, columns = map(int, right.shape)
    part = math.ceil(depth / (2 * tile.micro.group)) * tile.micro.group
    second = ir.pad(right[:, :, part:], [(2 * part - depth, 0), (0, 0)])
    parts = ir.stack([right[:, :, :part], second], 2).reshape(groups, 2 * taps, part, columns)
    return Weights.of(parts, tile)._replace(multiple=1, blocks=2, blocks_apart=depth - part)


def _should_skip_padding(op: Conv, x: Value, w: Value) -> bool:
    """Whether whole lines of the window often meet only padding, as they do with a wide dilation or on a small map."""
    inside = 1.0
    for axis in window_axes(op, x.shape[:-1], [0] * x.rank, list(map(int, w.shape[2:])))[1:-1]:
        if axis.is_padded and axis.length is not None and isinstance(axis.before, int):
            starts = np.arange(min(costs.assumed(axis.extent), _MOST_PLACES)) * axis.step - axis.before
            places = starts[:, None] + np.arange(axis.taps) * axis.dilation
            inside *= float(np.mean((places >= 0) & (places < costs.assumed(axis.length))))
    # Padding times an infinite weight is NaN, which a skip would lose.
    return inside < _WORTH_SKIPPING and w.is_constant and bool(np.isfinite(w.constant()).all())


def _convolve_with(
    op: Conv | IntegerConv,
    x: Value,
    panels: Weights,
    window: Sequence[int],
    fill: Value,
    target: Target,
    skips_padding: bool = False,
) -> Value:
    grouped = pad_depth(x.reshape(*x.shape[:-1], op.groups, x.shape[-1] // op.groups), panels.multiple, fill)
    source, (offset, strides) = strided_view(grouped)
    axes = window_axes(op, x.shape[:-1], strides, window)
    template = panels.template(target, [Axis(op.groups, strides[-2])], axes, offset, groups_last=True)
    y = panels.multiply(template.replace(skips_padding=skips_padding), source, padding_row(fill, grouped.shape[-1]))
    return y.reshape(*(axis.extent for axis in axes), op.groups * panels.columns)


def _convolve_along_rows(op: Conv | IntegerConv, x: Value, w: Value, fill: Value, tile: Tile, target: Target) -> Value:
    """With so few channels the depth runs along the image's rows, in whichever layout the image already has."""
    outputs, channels, *window = map(int, w.shape)
    group = tile.micro.group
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
    # The source is padded already, and its length along each axis is no longer that of the image.
    unpadded = [axis._replace(before=0, length=None, is_padded=False) for axis in axes]
    rows = [axis._replace(stride=stride) for axis, stride in zip(unpadded, strides, strict=True)]
    # A step reads several pixels, so the last axis must not pass for a plain one.
    rows[-1] = rows[-1]._replace(taps=1, dilation=0)
    template = Product(
        target, tile, (), merge_axes([*rows[:1], *planes, *rows[1:]]), offset, w.shape[-1] // group, outputs
    )
    y = template(source, tile.micro.pack(w.transpose(1, 2, 0)[None], tile), source)
    return y.reshape(*(axis.extent for axis in axes), outputs)
