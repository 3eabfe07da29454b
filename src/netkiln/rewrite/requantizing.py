"""Rules that keep the tensors between quantised layers as integers, and make rounding to those cheap."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.ir import F32, INTEGERS, Value
from netkiln.ir.dtypes import bit_width, limits
from netkiln.ops.activations import Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import AveragePool, MaxPool, SumPool
from netkiln.ops.quantization import Dequantize, IntegerConv, IntegerMatMul, Quantize, spread
from netkiln.ops.resize import Resize
from netkiln.rewrite.engine import readers, rule
from netkiln.rewrite.patterns import maker
from netkiln.rewrite.quantized import Integers, integers_of, positive_scale
from netkiln.rewrite.rescaling import are_plain_scales, rescaled, rescaled_dequantize

_LONGEST_RUN = 16
"""Of elementwise nodes between a product and its Quantize."""
_LONGEST_ROUNDED_RUN = 12
"""The same, where the product's result is quantised on the way, as before a residual sum."""
_FEWEST_SUMMED_CHANNELS = 8
_LONGEST_SUMMED_SIDE = 16
_PRODUCTS = (IntegerConv, IntegerMatMul, Conv, ConvTranspose, ir.MatMul)
_MOVES = (ir.Transpose, ir.Reshape)


def _zero_of(zero: Value | None) -> int | None:
    return 0 if zero is None else ir.scalar_of(zero)


def _activation_bytes(x: Value) -> Integers | None:
    """The bytes behind x, if they have one zero point, and scales that keep their order."""
    found = None if x.is_constant else integers_of(x)
    if found is None or not found.are_bytes(found.axis) or not found.scale.is_constant or found.scale.dtype != F32:
        return None
    has_one_zero = found.zero is None or found.zero.size == 1
    return found if has_one_zero and are_plain_scales(found.scale.constant()) else None


def _image_bytes(x: Value) -> Integers | None:
    """Those, if each channel has one scale."""
    found = _activation_bytes(x)
    return found if found and found.axis in (None, 1) else None


@rule(lambda x, gains: x * gains, for_compiling=True)
def fold_channel_gains(x: Value, gains: Value, matched: Value) -> Value | None:
    """A quantiser that balances channels gives each its gain back after Dequantize."""
    if not gains.is_constant or gains.size == 1 or x.shape != matched.shape or _activation_bytes(x) is None:
        return None
    return rescaled_dequantize(x, gains.constant()) if gains.size in gains.shape else None


def _copies_elements(resize: Resize) -> bool:
    return resize.mode == "nearest" and resize.coordinates != "tf_crop_and_resize"


def _leaves_alone(resize: Resize, x: Value, scales: Value | None, axis: int) -> bool:
    axes = [x.axis(each) for each in resize.axes]
    if axis not in axes:
        return True
    at = axes.index(axis)
    is_unscaled = scales is None or ir.scalar_of(scales[at]) == 1
    return is_unscaled and resize.sizes[at] == x.shape[axis] and resize.coordinates != "tf_half_pixel_for_nn"


@rule(lambda pool, x: pool(x), for_compiling=True)
def pool_integers(pool: MaxPool, x: Value) -> Value | None:
    found = _image_bytes(x)
    # A window of nothing but padding gives minus infinity, which no byte stands for.
    sides = zip(pool.window, pool.dilations, pool.pads, x.shape[2:], strict=True)
    always_meets_data = all(
        pads == (0, 0) or (dilation == 1 and ir.dims.low(length) > 0 and max(map(ir.dims.high, pads)) < taps)
        for taps, dilation, pads, length in sides
    )
    return Dequantize(found.axis)(pool(found.q), found.scale, found.zero) if found and always_meets_data else None


@rule(lambda pool, x: pool(x), for_compiling=True)
def average_integers(pool: AveragePool, x: Value) -> Value | None:
    return pool.expand(x) if _summable(pool, x) else None


@rule(lambda pool, x: pool(x), for_compiling=True)
def sum_integers(pool: SumPool, x: Value) -> Value | None:
    """The sum of a window is a depthwise convolution by ones."""
    if (found := _summable(pool, x)) is None:
        return None
    channels = int(x.shape[1])
    ones = ir.constant(np.ones((channels, 1, *pool.window), np.int8))
    sums = IntegerConv(pool.strides, pool.dilations, pool.pads, channels)(found.q, ones, found.zero)
    return sums.astype(F32) * spread(found.scale, sums, found.axis)


def _summable(pool: SumPool | AveragePool, x: Value) -> Integers | None:
    """The bytes, if the channels and the window are such as a depthwise convolution is quick on."""
    channels, is_known = x.shape[1], all(isinstance(size, int) for size in pool.window)
    if not isinstance(channels, int) or channels < _FEWEST_SUMMED_CHANNELS:
        return None
    if not is_known or len(pool.window) not in (1, 2) or max(pool.window) > _LONGEST_SUMMED_SIDE:
        return None
    return _image_bytes(x)


@rule(lambda resize, x, scales: resize(x, scales), for_compiling=True)
def resize_integers(resize: Resize, x: Value, scales: Value | None) -> Value | None:
    found = _activation_bytes(x) if _copies_elements(resize) else None
    if found is None or (found.axis is not None and not _leaves_alone(resize, x, scales, found.axis)):
        return None
    return Dequantize(found.axis)(resize(found.q, scales), found.scale, found.zero)


@rule(lambda quantize, x, scale, zero: quantize(x, scale, zero), for_compiling=True)
def cancel_requantizing(quantize: Quantize, x: Value, scale: Value, zero: Value | None) -> Value | None:
    """Dequantising, then moving or max-pooling, then quantising alike, is doing that to the integers."""
    pool = node if (node := maker(x)) and isinstance(node.op, MaxPool) else None
    found = integers_of(pool.operands[0] if pool else x)
    if found is None or found.q.dtype != quantize.dtype or bit_width(quantize.dtype) > 16:
        return None
    wanted = (positive_scale(scale), _zero_of(zero))
    if None in wanted or wanted != (positive_scale(found.scale), _zero_of(found.zero)):
        return None
    return pool.op(found.q) if pool else found.q


@rule(lambda quantize, x, scale, zero: quantize(x, scale, zero), for_compiling=True)
def quantize_before_copying(quantize: Quantize, x: Value, scale: Value, zero: Value | None) -> Value | None:
    """The parts of a Concat and the source of a nearest Resize are rounded where they are made. Bytes then move."""
    if positive_scale(scale) is None or _zero_of(zero) is None or quantize.block_size or not _copies(x):
        return None
    node = maker(x)
    assert node is not None
    rounded = Quantize(quantize.dtype, saturate=quantize.saturate)
    if isinstance(node.op, ir.Concat):
        return node.op(*(rounded(part, scale, zero) for part in node.operands))
    return node.op(rounded(node.operands[0], scale, zero), *node.inputs[1:])


def _copies(x: Value) -> bool:
    """Whether x is made by a Concat or a nearest Resize, perhaps moved since, that need not also exist as floats."""
    node = maker(x)
    if node is None or x.is_constant:
        return False
    if isinstance(node.op, ir.Concat):
        return readers(x) == 1 or all(map(integers_of, node.operands))
    if isinstance(node.op, Resize):
        return _copies_elements(node.op) and readers(x) == 1
    return isinstance(node.op, _MOVES) and _copies(node.operands[0])


@rule(lambda quantize, x, scale, zero: quantize(x, scale, zero), for_compiling=True)
def saturate_for_relu(quantize: Quantize, x: Value, scale: Value, zero: Value | None) -> Value | None:
    """If the zero point is the least integer, saturation does a Relu's work."""
    if positive_scale(scale) is None or quantize.dtype not in INTEGERS or _zero_of(zero) != limits(quantize.dtype)[0]:
        return None
    node = maker(x)
    return quantize(node.operands[0], scale, zero) if node and isinstance(node.op, Relu) and readers(x) == 1 else None


@rule(lambda quantize, x, scale, zero: quantize(x, scale, zero), for_compiling=True)
def fold_requantizing(quantize: Quantize, x: Value, scale: Value, zero: Value | None) -> Value | None:
    """After a product, the division joins an earlier scale, or else becomes a multiplication.

    Only after a product may a tie round the other way, as it would with the float sums in another order.
    """
    step = positive_scale(scale)
    if step is None or step == 1 or _zero_of(zero) is None or quantize.dtype not in INTEGERS:
        return None
    is_direct = _follows_product(x, _LONGEST_RUN, ())
    if not is_direct and not _follows_product(x, _LONGEST_ROUNDED_RUN, (Quantize, Dequantize)):
        return None
    steps = rescaled(x, np.array(1 / step), _LONGEST_RUN)
    if steps is None and is_direct:
        steps = x * (1 / step)
    return None if steps is None else quantize(steps, np.float32(1), zero)


def _follows_product(x: Value, reach: int, also: tuple[type[ir.Op], ...]) -> bool:
    """Whether only elementwise nodes, moves and these operators lie between some product and x."""
    values = {x}
    for _ in range(reach):
        nodes = {y.node for y in values if y.node is not None and not y.is_constant}
        if any(isinstance(node.op, _PRODUCTS) for node in nodes):
            return True
        passed = (node for node in nodes if isinstance(node.op, (ir.Map, ir.Elementwise, *_MOVES, *also)))
        values = {y for node in passed for y in node.operands}
    return False
