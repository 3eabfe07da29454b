"""ONNX Runtime's quantised operators."""

from collections.abc import Callable, Sequence

import numpy as np

from netkiln import ir
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.rows.convolution import read_average_pool, read_global_average_pool
from netkiln.formats.onnx.rows.microsoft import (
    needed,
    padded,
    plus,
    read_embedding_norm,
    refuse_attributes,
)
from netkiln.formats.onnx.rows.quantization import (
    MICROSOFT,
    per_column,
    read_integer_product,
    read_quantized_conv,
    requantize,
)
from netkiln.formats.onnx.rows.recurrent import directions_of
from netkiln.formats.onnx.table import Source, reads, writes
from netkiln.ir import F16, F32, I32, U8, Array, DType, Value
from netkiln.ir.dims import ceildiv
from netkiln.ir.dtypes import BY_NAME, NAMES, bit_width, convert, limits
from netkiln.ops.activations import LeakyRelu, Sigmoid
from netkiln.ops.normalization import Softmax
from netkiln.ops.quantization import BlockMatMul, Dequantize, DynamicLstm, Quantize, UnpackBits, dynamic_product, scaled
from netkiln.ops.recurrent import Lstm
from netkiln.ops.reductions import ReduceMean

_INTEGER_ACCURACY = 4
"""The `accuracy_level` that lets MatMulNBits round its input to 8 bits."""
_BLOCK_SIZES = (16, 32, 64, 128, 256)

# What bitsandbytes' sixteen codes stand for: small floats with the sign in the top bit, or quantiles of the normal.
_FP4_LEVELS = [sign * magnitude / 12 for sign in (1, -1) for magnitude in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4_LEVELS = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


def _unpacker(node: Source, zero_points: Value | None) -> UnpackBits:
    """Without zero points the middle of the range stands for 0, which is how a signed type unpacks."""
    bits = node.choice("bits", 4, 2, 8)
    unsigned, signed = BY_NAME[f"u{bits}"], BY_NAME[f"i{bits}"]
    return UnpackBits(signed if zero_points is None else unsigned)


@reads("MatMulNBits", domain=MICROSOFT)
def read_block_product(node: Source, x: Value, packed: Value, scales: Value, *optional: Value | None) -> Value:
    zeros, group_indices, bias = padded(optional, 3)
    refuse_attributes(node, weight_prepacked=0)
    depth, columns, size, unpack = node.attr("K"), node.attr("N"), node.attr("block_size"), _unpacker(node, zeros)
    blocks, held = ceildiv(depth, size), BY_NAME[NAMES[unpack.dtype].replace("2", "4")]
    rounds_input = node.attr("accuracy_level", 0) == _INTEGER_ACCURACY
    if packed.size == 0:  # a projection that has been left out
        return plus(ir.full((*x.shape[:-1], columns), 0, x.dtype), bias)

    def unpacked(bytes: Value, count: ir.Dim) -> Value:
        return unpack(bytes.reshape(columns, -1))[:, :count].astype(held)

    if zeros is not None:
        zeros = (unpacked(zeros, blocks) if zeros.dtype == U8 else zeros.reshape(columns, blocks)).transpose()
    q, scales = unpacked(packed, depth).transpose(), scales.reshape(columns, blocks).transpose()
    if group_indices is None:
        return plus(BlockMatMul(size, rounds_input)(x, q, scales, zeros), bias)
    return plus(_grouped_product(x, q, scales, zeros, group_indices.reshape(-1)[:depth], size), bias)


def _grouped_product(x: Value, q: Value, scales: Value, zeros: Value | None, groups: Value, size: int) -> Value:
    """BlockMatMul in which `groups` gives the block of each row of the weights."""
    ir.require((groups >= 0) & (groups < scales.shape[0]), '"g_idx" names a block that does not exist')
    if groups.is_constant:
        # GPTQ only shuffles the rows of whole blocks. Shuffling the input instead lets the weights stay codes.
        order = np.argsort(groups.constant(), kind="stable")
        places = np.arange(order.size)
        if np.array_equal(groups.constant()[order], places // size):
            ir.require_equal(x.shape[-1], q.shape[0], "the inner sizes are {0} and {1}")
            if not np.array_equal(order, places):
                x, q = ir.take(x, order, x.rank - 1), ir.take(q, order)
            return BlockMatMul(size)(x, q, scales, zeros)
    return x @ scaled(q, ir.take(scales, groups), None if zeros is None else ir.take(zeros, groups))


@reads("MatMulBnb4", domain=MICROSOFT)
def read_bitsandbytes_product(node: Source, x: Value, packed: Value, scales: Value) -> Value:
    """The weights [N, K] are one run of 4-bit codes, high bits first, whose blocks may straddle rows."""
    depth, columns, size = node.attr("K"), node.attr("N"), node.attr("block_size")
    levels = ir.constant((_FP4_LEVELS, _NF4_LEVELS)[node.choice("quant_type", 1, 0)], x.dtype)
    codes = ir.stack([packed >> 4, packed & 15], -1).reshape(-1)[: columns * depth]
    w = Dequantize(0, size)(ir.take(levels, codes.astype(I32)), scales.reshape(-1)).reshape(columns, depth)
    return x @ (w.transpose() if node.attr("transB", 1) else w)


def _packed(values: Array, dtype: DType, multiple: int) -> Array:
    """UnpackBits' inverse on the rows of a matrix, which are first filled out to a multiple of elements."""
    bits = bit_width(dtype)
    fields = (convert(values, np.dtype(np.int16)) - limits(dtype)[0]).astype(U8)
    fields = np.pad(fields, ((0, 0), (0, -fields.shape[1] % multiple)))
    return fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4


def _has_standard_blocks(node: ir.Node) -> bool:
    x, q, _, *zeros = node.operands
    assert isinstance(node.op, BlockMatMul)
    packable = all(y.is_constant and y.dtype == q.dtype for y in (q, *zeros))
    return packable and node.op.block_size in _BLOCK_SIZES and x.dtype in (F32, F16) and q.size != 0


@writes(BlockMatMul, when=_has_standard_blocks)
def _write_block_product(
    out: Emitter, op: BlockMatMul, x: Value, q: Value, scales: Value, zeros: Value | None = None
) -> str:
    (depth, columns), bits = map(int, q.shape), bit_width(q.dtype)
    packed = _packed(q.constant().T, q.dtype, op.block_size).reshape(columns, -1, op.block_size * bits // 8)
    by_column = scales.constant().T if scales.is_constant else out.op("Transpose", scales)
    packed_zeros = None
    if zeros is not None or q.dtype in ir.UNSIGNED:
        given = np.zeros(tuple(map(int, scales.shape)), U8) if zeros is None else zeros.constant()
        packed_zeros = _packed(given.T, q.dtype, 8 // bits)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": op.block_size}
    accuracy = _INTEGER_ACCURACY if op.rounds_input else None
    return out.op("MatMulNBits", x, packed, by_column, packed_zeros, domain=MICROSOFT, accuracy_level=accuracy, **sizes)


@reads("GatherBlockQuantized", domain=MICROSOFT)
def read_block_gather(node: Source, q: Value, indices: Value, scales: Value, zeros: Value | None = None) -> Value:
    axis, block_axis = q.axis(node.attr("gather_axis", 0)), q.axis(node.attr("quantize_axis", 1))
    if q.dtype == U8:
        unpack = _unpacker(node, zeros)
        q, zeros = unpack(q), None if zeros is None else unpack(zeros)[..., : scales.shape[-1]]
    size = node.attr("block_size", 128) or int(q.shape[block_axis])
    scales = scales.broadcast_to(ir.with_size(q.shape, block_axis, scales.shape[block_axis]))
    inside = (indices >= -q.shape[axis]) & (indices < q.shape[axis])
    rows = ir.take(Dequantize(block_axis, size)(q, scales, zeros), ir.where(inside, indices, 0), axis)
    return ir.where(inside.reshape(*indices.shape, *(1,) * (q.rank - 1 - axis)), rows, 0)


@reads("DynamicQuantizeMatMul", domain=MICROSOFT)
def read_dynamic_product(
    node: Source, x: Value, w: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Value:
    return plus(dynamic_product(x, w, per_column(scale), None if zero is None else per_column(zero)), bias)


@reads("MatMulIntegerToFloat", domain=MICROSOFT)
def read_product_to_float(
    node: Source, a: Value, b: Value, a_scale: Value, b_scale: Value, *optional: Value | None
) -> Value:
    a_zero, b_zero, bias = padded(optional, 3)
    scale = per_column(a_scale).astype(F32) * per_column(b_scale).astype(F32)
    return plus((read_integer_product(node, a, b, a_zero, b_zero).astype(F32) * scale).astype(a_scale.dtype), bias)


@reads("MatMulInteger16", domain=MICROSOFT)
def read_wide_integer_product(node: Source, a: Value, b: Value) -> Value:
    dtype = ir.U32 if {a.dtype, b.dtype} <= ir.UNSIGNED else I32
    return a.astype(dtype) @ b.astype(dtype)


@reads("QGemm", domain=MICROSOFT)
def read_quantized_gemm(
    node: Source,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    *optional: Value | None,
) -> Value:
    bias, y_scale, y_zero = padded(optional, 3)
    a, b = (x.transpose() if node.attr(flag, 0) else x for x, flag in ((a, "transA"), (b, "transB")))
    sums = plus(read_integer_product(node, a, b, a_zero, b_zero), bias)
    multiplier = a_scale.reshape() * float(node.attr("alpha", 1.0)) * per_column(b_scale)
    if y_scale is None:
        return sums.astype(F32) * multiplier
    return requantize(sums, multiplier / y_scale.reshape(), *needed(y_zero_point=y_zero))


@reads("QLinearConv", domain=MICROSOFT)
def read_any_layout_conv(node: Source, x: Value, *others: Value) -> Value:
    channels = -1 if node.attr("channels_last", 0) else 1
    return read_quantized_conv(node, x.moveaxis(channels, 1), *others).moveaxis(1, channels)


def _softmax(node: Source, x: Value) -> Value:
    axis = x.axis(node.attr("axis", -1))
    return Softmax((axis,) if node.attr("opset") >= 13 else tuple(range(axis, x.rank)))(x)


def _pooled(pool: Callable[[Source, Value], Value]) -> Callable[[Source, Value], Value]:
    def read(node: Source, x: Value) -> Value:
        channels = -1 if node.attr("channels_last", 0) else 1
        return pool(node, x.moveaxis(channels, 1)).moveaxis(1, channels)

    return read


# The float function between each operator's Dequantizes and its Quantize, and its number of operands.
_FLOAT_FORMS: dict[str, tuple[Callable[..., Value], int]] = {
    "QLinearAdd": (lambda node, a, b: a + b, 2),
    "QLinearMul": (lambda node, a, b: a * b, 2),
    "QLinearSigmoid": (lambda node, x: Sigmoid()(x), 1),
    "QLinearLeakyRelu": (lambda node, x: LeakyRelu(node.attr("alpha", 0.01))(x), 1),
    "QLinearSoftmax": (_softmax, 1),
    "QLinearAveragePool": (_pooled(read_average_pool), 1),
    "QLinearGlobalAveragePool": (_pooled(read_global_average_pool), 1),
    "QLinearReduceMean": (lambda node, x: ReduceMean(x.axes(node.attr("axes")), bool(node.attr("keepdims")))(x), 1),
}


def _dequantized(triples: Sequence[Value | None]) -> list[Value]:
    """The floats of inputs that come as integers, scale, zero point, and so on."""
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return [Dequantize()(*needed(operand=q, scale=scale), zero) for q, scale, zero in parts]


@reads(*_FLOAT_FORMS, domain=MICROSOFT)
def read_through_floats(node: Source, first: Value, *others: Value | None) -> Value:
    function, count = _FLOAT_FORMS[node.proto.op_type]
    *operands, scale, zero = padded([first, *others], 3 * count + 2)
    return Quantize(first.dtype)(function(node, *_dequantized(operands)), *needed(output_scale=scale), zero)


@reads("QLinearWhere", domain=MICROSOFT)
def read_quantized_where(node: Source, condition: Value, first: Value, *others: Value | None) -> Value:
    *operands, scale, zero = padded([first, *others], 8)
    return Quantize(first.dtype)(ir.where(condition, *_dequantized(operands)), *needed(output_scale=scale), zero)


@reads("QLinearConcat", domain=MICROSOFT)
def read_quantized_concat(node: Source, scale: Value, zero: Value, *operands: Value | None) -> Value:
    parts = [Quantize(zero.dtype)(x, scale, zero) for x in _dequantized(operands)]
    return ir.concat(parts, parts[0].axis(node.attr("axis")))


@reads("QEmbedLayerNormalization", domain=MICROSOFT)
def read_quantized_embedding_norm(node: Source, ids: Value, *others: Value | None) -> list[Value]:
    segment_ids, *inputs = padded(others, 17)
    triples = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    tables = [None if triple[0] is None else _dequantized(triple)[0] for triple in triples]
    return read_embedding_norm(node, ids, segment_ids, *tables, inputs[5])[:2]


@reads("DynamicQuantizeLSTM", domain=MICROSOFT)
def read_dynamic_lstm(node: Source, x: Value, w: Value, r: Value, *others: Value | None) -> list[Value]:
    biases, lengths, hidden, state, peepholes, w_scale, w_zero, r_scale, r_zero = padded(others, 9)
    w_scale, w_zero, r_scale, r_zero = needed(
        W_scale=w_scale, W_zero_point=w_zero, R_scale=r_scale, R_zero_point=r_zero
    )
    results = []
    for at, layer in enumerate(directions_of(node, Lstm())):
        op = DynamicLstm(**{name: getattr(layer, name) for name in DynamicLstm.field_names()})
        weights = (both[at] for both in (w, w_scale, w_zero, r, r_scale, r_zero))
        bias = None if biases is None else biases[at].reshape(2, -1).sum(0)
        states = (None if both is None else both[at] for both in (hidden, state, peepholes))
        results.append(op.apply(x, *weights, bias, lengths, *states))
    steps, *last = zip(*results, strict=True)
    return [ir.stack(steps, 1), *map(ir.stack, last)]
