"""Quantising and dequantising, and the products of integers."""

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.rows.convolution import geometry
from netkiln.formats.onnx.rows.shapes import flat_pads
from netkiln.formats.onnx.table import Row, Source, lowers, reads, rows, writes
from netkiln.ir import F32, FLOATS, I32, U8, Value
from netkiln.ir.dtypes import TINY_FLOATS
from netkiln.ops.quantization import (
    BYTES,
    Dequantize,
    DynamicQuantize,
    IntegerConv,
    IntegerMatMul,
    Quantize,
    scaled,
    spread,
)

MICROSOFT = "com.microsoft"
_BLOCKS_SINCE = 21

rows(Row("DynamicQuantizeLinear", DynamicQuantize, since=11))


def _layout(node: Source, x: Value, scale: Value) -> tuple[int | None, int]:
    """The axis and the block size."""
    return (None, 0) if scale.size == 1 else (x.axis(node.attr("axis", 1)), node.attr("block_size", 0))


@reads("QuantizeLinear", since=10)
@reads("QuantizeLinear", domain=MICROSOFT)
def read_quantize(node: Source, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.dtype("output_dtype", U8 if zero_point is None else zero_point.dtype)
    if zero_point is not None and zero_point.dtype != dtype:
        raise ModelError(f"the output type is {dtype}, but the zero point is {zero_point.type}")
    precision = node.dtype("precision", scale.dtype if scale.dtype in FLOATS - TINY_FLOATS else F32)
    op = Quantize(dtype, *_layout(node, x, scale), saturate=bool(node.attr("saturate", 1)))
    return op(x.astype(precision), scale.astype(precision), zero_point)


@reads("DequantizeLinear", since=10)
@reads("DequantizeLinear", domain=MICROSOFT)
def read_dequantize(node: Source, q: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.dtype("output_dtype", scale.dtype)
    scale = scale if scale.dtype == dtype else scale.astype(F32)
    return Dequantize(*_layout(node, q, scale))(q, scale, zero_point).astype(dtype)


def _is_regular(node: ir.Node) -> bool:
    """Whether the parameters have the shapes and the types that ONNX asks for."""
    op, (x, scale, *zero) = node.op, node.operands
    assert isinstance(op, Quantize | Dequantize)
    if isinstance(op, Quantize):
        typed = zero[0].dtype == op.dtype if zero else op.dtype == U8
    else:
        typed = not zero or zero[0].dtype == x.dtype != I32
    shaped = scale.rank == 0 if op.axis is None else scale.size != 1
    return typed and shaped and all(y.shape == scale.shape for y in zero)


@lowers(Quantize, Dequantize)
def _regularise(op: Quantize | Dequantize, x: Value, scale: Value, zero_point: Value | None = None) -> Value | None:
    if scale.size == 1 and (scale.rank or op.axis is not None) and (zero_point is None or zero_point.size == 1):
        return op.replace(axis=None, block_size=0)(
            x, scale.reshape(), None if zero_point is None else zero_point.reshape()
        )
    if zero_point is None:
        return op(x, scale, ir.full(scale.shape, 0, op.dtype)) if isinstance(op, Quantize) and op.dtype != U8 else None
    if x.dtype == I32 and zero_point.is_constant and not zero_point.constant().any():
        return op(x, scale)
    if zero_point.size == 1 and zero_point.shape != scale.shape:
        return op(x, scale, zero_point.reshape().broadcast_to(scale.shape))
    return None


def _has_no_blocks(node: ir.Node) -> bool:
    return isinstance(node.op, Quantize | Dequantize) and not node.op.block_size and _is_regular(node)


@writes(Quantize, since=_BLOCKS_SINCE, when=_is_regular)
@writes(Quantize, since=13, when=_has_no_blocks)
def _write_quantize(out: Emitter, op: Quantize, *inputs: Value | None) -> str:
    saturate = None if op.saturate or op.dtype not in FLOATS else 0
    return out.op("QuantizeLinear", *inputs, axis=op.axis, block_size=op.block_size or None, saturate=saturate)


@writes(Dequantize, since=_BLOCKS_SINCE, when=_is_regular)
@writes(Dequantize, since=13, when=_has_no_blocks)
def _write_dequantize(out: Emitter, op: Dequantize, *inputs: Value | None) -> str:
    return out.op("DequantizeLinear", *inputs, axis=op.axis, block_size=op.block_size or None)


def per_row(parameter: Value) -> Value:
    """A left operand's scales or zero points, which as a vector have an element for each row."""
    return parameter.reshape() if parameter.size == 1 else parameter.unsqueeze(1) if parameter.rank == 1 else parameter


def per_column(parameter: Value) -> Value:
    return parameter.reshape() if parameter.size == 1 else parameter


@reads("MatMulInteger", since=10)
def read_integer_product(
    node: Source, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    zeros = None if a_zero is None else per_row(a_zero), None if b_zero is None else per_column(b_zero)
    return IntegerMatMul()(a, b, *zeros)


def _has_one_left_zero(node: ir.Node) -> bool:
    return all(zero is None or zero.size == 1 for zero in node.inputs[2:3])


@writes(IntegerMatMul, since=10, when=_has_one_left_zero)
def _write_integer_product(out: Emitter, op: IntegerMatMul, *inputs: Value | None) -> str:
    return out.op("MatMulInteger", *inputs)


@reads("ConvInteger", since=10)
def read_integer_conv(
    node: Source, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return IntegerConv(*geometry(node, x, w.shape[2:]), node.attr("group", 1))(x, w, x_zero, w_zero)


@lowers(IntegerConv)
def _simplify_integer_conv(
    op: IntegerConv, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value | None:
    """Pads must be numbers, and ONNX Runtime takes only one zero point for the weights."""
    if op.symbols:
        padded = ir.pad(x, op.pads, 0 if x_zero is None else x_zero.reshape())
        return op.replace(pads=((0, 0),) * len(op.pads))(padded, w, x_zero, w_zero)
    if w_zero is None or w_zero.size == 1:
        return None
    sums = op(x, w, x_zero)
    return sums - op(x, ir.full(w.shape, 1, w.dtype), x_zero) * spread(w_zero.astype(I32), sums, 1)


@writes(IntegerConv, since=10, when=lambda node: not node.op.symbols and all(y.size == 1 for y in node.operands[2:]))
def _write_integer_conv(out: Emitter, op: IntegerConv, *inputs: Value | None) -> str:
    pads = flat_pads(op.pads)
    return out.op("ConvInteger", *inputs, strides=op.strides, dilations=op.dilations, pads=pads, group=op.groups)


def requantize(sums: Value, multiplier: Value, zero_point: Value) -> Value:
    return Quantize(zero_point.dtype)(sums.astype(F32) * multiplier, np.float32(1), zero_point)


@reads("QLinearMatMul", since=10)
def read_quantized_product(
    node: Source,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    multiplier = per_row(a_scale).astype(F32) * per_column(b_scale).astype(F32) / y_scale.reshape().astype(F32)
    if {a.dtype, b.dtype} <= BYTES:
        return requantize(read_integer_product(node, a, b, a_zero, b_zero), multiplier, y_zero)
    one = ir.constant(1, F32)
    return requantize(scaled(a, one, per_row(a_zero)) @ scaled(b, one, per_column(b_zero)), multiplier, y_zero)


@reads("QLinearConv", since=10)
def read_quantized_conv(
    node: Source,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
) -> Value:
    sums = read_integer_conv(node, x, w, x_zero, w_zero)
    sums = sums if bias is None else sums + spread(bias, sums, 1)
    return requantize(sums, spread(x_scale.reshape() * w_scale / y_scale.reshape(), sums, 1), y_zero)
