"""Lays products of quantised tensors out for the product template."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.quantizing import WholeToInteger
from netkiln.backends.cpu.micro.floats import FLOATS
from netkiln.backends.cpu.micro.integers import dot_product_of
from netkiln.backends.cpu.micro.seven_bits import tile_for_weights
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import convolution, costs
from netkiln.backends.cpu.templates.channelwise.plan import channelwise, channelwise_cost
from netkiln.backends.cpu.templates.channelwise.quads import pack_quads
from netkiln.backends.cpu.templates.pixelwise.plan import apply_pixelwise, plan_pixelwise
from netkiln.backends.cpu.templates.product.matrices import multiply
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.backends.cpu.templates.wishes import layout_changes
from netkiln.ir import Value, dims
from netkiln.ops.convolution import window_counts
from netkiln.ops.quantization import IntegerConv, spread
from netkiln.plan.layout import Layout, layout_of
from netkiln.plan.windows import weight_sizes

_EXACT_FLOAT_TAPS = 2**24 // 255**2
"""Float32 holds a sum of so many products of bytes exactly."""
_PADDED_PIXEL_TICKS = 12
_WIDENING = 1.25
"""How much longer the pixelwise template takes when it must widen its source."""


def _recoded(q: Value, zero: Value | None, dtype: ir.DType) -> tuple[Value, Value]:
    """The same differences from the zero point, as elements of another type and an int32 zero point."""
    point = ir.constant(0, ir.I32) if zero is None else zero.astype(ir.I32)
    if dtype in (q.dtype, ir.I16):
        return q.astype(dtype), point
    return ir.Bitcast(dtype)(q ^ ir.constant(128).astype(q.dtype)), point + (128 if dtype == ir.U8 else -128)


def _is_zero(value: Value) -> bool:
    return value.is_constant and not value.constant().any()


def claim_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, *, target: Target
) -> Value | None:
    if b.rank < 2 or a.rank < 2 or (b.rank > 2 and a.shape[:-2] != b.shape[:-2]):
        return None
    b, b_zero = _recoded(b, b_zero, ir.I8)
    tile = tile_for_weights(a.dtype, b, b.shape[-2], b.shape[-1], target)
    a, a_zero = _recoded(a, a_zero, tile.micro.left)
    panels = Weights.of(b.reshape(dims.product(b.shape[:-2]), 1, *b.shape[-2:]), tile)
    y = multiply(a, panels, b.rank - 2, target).reshape(*a.shape[:-1], b.shape[-1])
    # The tile multiplies the stored bytes, so the zero points are taken out of its sums afterwards.
    if not _is_zero(a_zero):
        y = y - a_zero * (b.astype(ir.I32).sum(-2, keep_dims=b.rank > 2) - b_zero * b.shape[-2])
    return y if _is_zero(b_zero) else y - a.astype(ir.I32).sum(-1, keep_dims=True) * b_zero


def _depthwise(
    op: IntegerConv, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, target: Target
) -> Value | None:
    """The source and the result are channels last."""
    channels, _, *window = map(int, w.shape)
    fill = ir.constant(0, x.dtype) if x_zero is None else x_zero.reshape()
    codes, offsets = _recoded(w.reshape(channels, -1).transpose(), w_zero, ir.I8)
    quads = dot_product_of(target)
    if quads is not None and codes.is_constant and _is_zero(offsets) and channels >= target.lanes:
        sums = channelwise("weigh", op, x, window, fill, target, pack_quads(codes, window), quads=quads)
        zero = _recoded(fill, fill, quads.left)[1]
        return sums if sums is None or _is_zero(zero) else sums - zero * codes.astype(ir.I32).sum(0)
    if math.prod(window) > _EXACT_FLOAT_TAPS:
        return None
    weights = (codes.astype(ir.I32) - offsets.reshape(-1)).astype(ir.F32)
    if (sums := channelwise("weigh", op, x, window, fill, target, weights)) is None:
        return None
    return WholeToInteger()(sums if _is_zero(fill) else sums - fill.astype(ir.F32) * weights.sum(0))


def _cost_across_channels(op: IntegerConv, sizes: Sequence[int], target: Target) -> float:
    """For one pixel, as `costs` has it."""
    outputs, depth, *window = sizes
    if depth == 1 and op.groups == outputs > 1:
        return channelwise_cost(outputs, window, target)
    taps, copying = math.prod(window), 0.0
    if convolution.runs_along_rows(op, depth, window):  # on a padded copy, with four bytes to a pixel
        taps, depth, copying = taps // window[-1], 4 * window[-1], _PADDED_PIXEL_TICKS * math.prod(op.strides)
    # As a float product that is so much shallower as bytes are quicker.
    steps, columns = math.ceil(depth / (4 if dot_product_of(target) else 2)), outputs // op.groups
    return costs.product(FLOATS.best_tile(target, columns), op.groups, taps, steps, columns) + copying


def _along_pixels(
    op: IntegerConv, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, target: Target, wish: Layout | None
) -> Value | None:
    """With few channels, floats along the pixels may beat bytes across the channels. Short sums are exact in them."""
    outputs, depth, *window = sizes = list(map(int, w.shape))
    fill = 0 if x_zero is None else ir.scalar_of(x_zero)
    if fill is None or depth * math.prod(window) > _EXACT_FLOAT_TAPS:
        return None
    channels, channels_last = (op.groups, depth, outputs // op.groups), (wish or layout_of(x)) == "last"
    template = plan_pixelwise("weigh", op, x, window, channels, channels_last, target, float(fill))
    across = _cost_across_channels(op, sizes, target) + layout_changes(op, x, outputs, wish, target)
    if template is None or _WIDENING * template.cost >= across:
        return None
    weights = w.astype(ir.F32) if w_zero is None else w.astype(ir.F32) - spread(w_zero, w, 0).astype(ir.F32)
    shape = (x.shape[0], outputs, *window_counts(x, tuple(window), op.strides, op.dilations, op.pads))
    sums = apply_pixelwise(template, x, shape, weights)
    return WholeToInteger()(sums - spread(fill * weights.reshape(outputs, -1).sum(1), sums, 1) if fill else sums)


def claim_conv(
    op: IntegerConv,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    target: Target,
    wish: Layout | None,
) -> Value | None:
    sizes = weight_sizes(w)
    if sizes is None:
        return None
    if (y := _along_pixels(op, x, w, x_zero, w_zero, target, wish)) is not None:
        return y
    x, outputs = x.moveaxis(1, -1), sizes[0]
    if sizes[1] == 1 and op.groups == outputs > 1 and (y := _depthwise(op, x, w, x_zero, w_zero, target)) is not None:
        return y.moveaxis(-1, 1)
    (w, w_zero), columns = _recoded(w, w_zero, ir.I8), outputs // op.groups
    tile = tile_for_weights(x.dtype, w, sizes[1], columns, target)
    micro = tile.micro
    x, x_zero = _recoded(x, x_zero, micro.left)
    x_zero, w_zero = x_zero.reshape(), w_zero.reshape(-1)
    fill = x_zero.astype(micro.left)
    y = convolution.convolve(op, x, w, fill, tile, target)
    if not _is_zero(x_zero):
        y = y - x_zero * (w.astype(ir.I32).reshape(outputs, -1).sum(1) - w_zero * dims.product(sizes[1:]))
    if not _is_zero(w_zero):
        ones = ir.full((op.groups, *sizes[1:]), 1, ir.I8)
        sums = convolution.convolve(op, x, ones, fill, micro.best_tile(target, 1), target)
        y = y - sums[..., None].broadcast_to((*sums.shape, columns)).reshape(*y.shape) * w_zero
    return y.moveaxis(-1, 1)
