"""Rules that keep the tensors between quantised layers as integers, and make rounding to those cheap."""

from __future__ import annotations

import math

import numpy as np

from netkiln import ir
from netkiln.ir import F32, F64, INTEGERS, Array, Node, Value
from netkiln.ir.dtypes import bit_width, limits
from netkiln.ops.activations import Clip, LeakyRelu, PRelu, Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import AveragePool, MaxPool, SumPool
from netkiln.ops.quantization import Dequantize, IntegerConv, IntegerMatMul, Quantize, spread
from netkiln.ops.resize import Resize
from netkiln.rewrite.engine import readers, rule
from netkiln.rewrite.patterns import maker
from netkiln.rewrite.quantized import Integers, integers_of, positive_scale

_LONGEST_RUN = 16
"""Of elementwise nodes between a product and its Quantize."""
_LONGEST_ROUNDED_RUN = 6
_MOST_SUMMED_TAPS = 256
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
    return found if has_one_zero and _are_plain_scales(found.scale.constant()) else None


def _image_bytes(x: Value) -> Integers | None:
    """Those, if each channel has one scale."""
    found = _activation_bytes(x)
    return found if found and found.axis in (None, 1) else None


@rule(lambda x, gains: x * gains, for_compiling=True)
def fold_channel_gains(x: Value, gains: Value, matched: Value) -> Value | None:
    """A quantiser that balances channels gives each its gain back after Dequantize."""
    if not gains.is_constant or gains.size == 1 or x.shape != matched.shape or _activation_bytes(x) is None:
        return None
    return _scaled_dequantize(x, gains.constant()) if gains.size in gains.shape else None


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
    """The bytes, if they come from a convolution. Their channels then lie side by side, as a depthwise one wants."""
    is_known = all(isinstance(size, int) for size in (x.shape[1], *pool.window))
    if not is_known or int(x.shape[1]) < 8 or math.prod(pool.window) > _MOST_SUMMED_TAPS or max(pool.window) > 32:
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
    if not is_direct and not _follows_product(x, 2 * _LONGEST_ROUNDED_RUN, (Quantize, Dequantize)):
        return None
    steps = _scaled(x, np.array(1 / step), _LONGEST_RUN)
    if steps is None and is_direct:
        steps = x * (1 / step)
    return None if steps is None else quantize(steps, np.float32(1), zero)


def _scaled(x: Value, factor: Array, reach: int) -> Value | None:
    """x times a constant that broadcasts to it, if that costs nothing at run time."""
    if x.is_constant:
        return (x.astype(F64) * factor).astype(F32)
    node = maker(x)
    if node is None or not reach:
        return None
    op, rest = node.op, node.inputs[1:]
    if integers_of(x) is not None:
        return _scaled_dequantize(x, factor)
    if readers(x) > 1:
        return None  # it would be computed twice
    if isinstance(op, ir.Mul):
        return _scaled_product(node, factor, reach - 1)
    is_positive = _are_plain_scales(factor)
    if isinstance(op, ir.Add | ir.Sub) or (isinstance(op, Clip) and is_positive and factor.size == 1):
        if any(y.shape != x.shape and not y.is_constant for y in node.operands):
            return None
        parts = [None if y is None else _scaled(y, factor, reach - 1) for y in node.inputs]
        return op(*parts) if sum(y is not None for y in parts) == len(node.operands) else None
    if isinstance(op, Relu | LeakyRelu | PRelu):
        before = factor if is_positive and node.operands[0].shape == x.shape else None
    else:
        before = _before_move(node, factor)
    inner = None if before is None else _scaled(node.operands[0], before, reach - 1)
    return None if inner is None else op(inner, *rest)


def _are_plain_scales(numbers: Array) -> bool:
    return bool(((numbers > 1e-30) & (numbers < 1e30)).all())


def _before_move(node: Node, factor: Array) -> Array | None:
    """The factor as it meets the node's source, if the node is a move that it can pass."""
    if isinstance(node.op, ir.Transpose):
        whole = factor.reshape((1,) * (node.output.rank - factor.ndim) + factor.shape)
        return whole.transpose(np.argsort(node.op.order))
    return factor.reshape(()) if isinstance(node.op, ir.Reshape) and factor.size == 1 else None


def _scaled_dequantize(x: Value, factor: Array) -> Value | None:
    """Dequantised integers times a constant, as one Dequantize."""
    found = integers_of(x)
    if found is None or found.block_size or not found.scale.is_constant or found.scale.dtype != F32:
        return None
    scales = spread(found.scale, found.q, found.axis).constant() * factor
    axes = [axis for axis, size in enumerate(scales.shape, x.rank - scales.ndim) if size != 1]
    if len(axes) > 1 or not _are_plain_scales(np.abs(scales)):
        return None
    return Dequantize(*axes)(found.q, scales.reshape(-1 if axes else ()).astype(F32), found.zero)


def _scaled_product(node: Node, factor: Array, reach: int) -> Value | None:
    a, b = node.operands[::-1] if node.operands[0].is_constant else node.operands
    if b.is_constant:
        both = b.constant().astype(F64) * factor
        earlier = _scaled(a, both, reach) if a.shape == node.output.shape else None
        return a * both.astype(F32) if earlier is None else earlier
    for kept, other in ((a, b), (b, a)):
        if other.shape == node.output.shape and (scaled := _scaled(other, factor, reach)) is not None:
            return kept * scaled
    return None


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
