"""Constants, compressed weights and quantised activations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from netkiln import ir
from netkiln.formats.coreml.scales import is_held
from netkiln.formats.coreml.schema import IOS17, IOS18
from netkiln.formats.coreml.table import Ints, Values, reads, writes
from netkiln.formats.coreml.tensors import SPELLINGS, unpack
from netkiln.ir import Array, Shape, Value
from netkiln.ops.quantization import BYTES, Dequantize, Quantize

if TYPE_CHECKING:
    from netkiln.formats.coreml.emitter import Emitter, Var


@reads("const")
def _const(val: Value) -> Value:
    return val


@reads("constexpr_cast")
def _constexpr_cast(source_val: Value, output_dtype: str) -> Value:
    return source_val.astype(SPELLINGS[output_dtype])


@reads("quantize")
def _quantize(
    input: Value, scale: Value, output_dtype: str, zero_point: Value | None = None, axis: int | None = None
) -> Value:
    return Quantize(SPELLINGS[output_dtype], None if axis is None else input.axis(axis))(input, scale, zero_point)


@reads("dequantize")
def _dequantize(input: Value, scale: Value, zero_point: Value | None = None, axis: int | None = None) -> Value:
    return Dequantize(None if axis is None else input.axis(axis))(input, scale, zero_point)


@reads("constexpr_affine_dequantize")
def _affine_dequantize(quantized_data: Value, zero_point: Value, scale: Value, axis: int) -> Value:
    return _dequantize(quantized_data, scale, zero_point, axis)


def _holds_bytes(node: ir.Node) -> bool:
    q = node.operands[0]
    return node.output.is_constant and q.dtype in BYTES and q.rank > 0 and not node.op.attributes()["block_size"]


@writes(Dequantize, when=_holds_bytes)
def _write_weights(out: Emitter, op: Dequantize, q: Value, scale: Value, zero_point: Value | None = None) -> Var:
    zeros = np.zeros((), q.dtype) if zero_point is None else zero_point.constant().astype(q.dtype)
    if not is_held(scale.constant(), out.held_as(scale.dtype)):
        return out.array(out.node.output.constant())  # float16 can hold these weights, but not their scale
    scales = scale.constant().astype(out.held_as(scale.dtype))
    arrays = {"quantized_data": q.constant(), "zero_point": zeros.squeeze(), "scale": scales.squeeze()}
    type = ir.TensorType(scales.dtype, q.shape)
    return out.stored("constexpr_affine_dequantize", type, **arrays, axis=np.array(op.axis or 0, ir.I32))


def _over_blocks(x: Value, shape: Shape) -> Value:
    """Each element repeated to fill its block of a larger shape."""
    blocks = [size for count, whole in zip(x.shape, shape, strict=True) for size in (count, whole // count)]
    return x.unsqueeze(*range(1, 2 * x.rank, 2)).broadcast_to(blocks).reshape(*shape)


@reads("constexpr_blockwise_shift_scale")
def _blockwise(data: Value, scale: Value, offset: Value | None = None) -> Value:
    parameters = [y for y in (scale, offset) if y is not None]
    varying = [axis for axis, size in enumerate(scale.shape) if size != 1]
    blocked = [axis for axis, size in enumerate(scale.shape) if size != data.shape[axis]]
    if len(varying) <= 1 and not set(varying) & set(blocked):
        return Dequantize(varying[0] if varying else None)(data, *(y.reshape(y.size) for y in parameters))
    axis = max(blocked, key=lambda at: int(scale.shape[at]), default=0)
    shape = ir.with_size(data.shape, axis, scale.shape[axis])
    op = Dequantize(axis, int(data.shape[axis] // scale.shape[axis]))
    return op(data, *(_over_blocks(y, shape) for y in parameters))


@reads("constexpr_lut_to_dense", until=IOS17)
def _packed_palette(indices: Array, lut: Value, shape: Ints) -> Value:
    bits = max(int(lut.size) - 1, 1).bit_length()
    return ir.take(lut, unpack(indices.reshape(-1), bits, math.prod(shape)).reshape(shape))


@reads("constexpr_lut_to_dense", since=IOS18)
def _palette(indices: Value, lut: Value, vector_axis: int = 0) -> Value:
    *groups, colours, length = lut.shape
    tables = ir.dims.product(groups)
    first = _over_blocks(ir.iota(tables).astype(ir.I32).reshape(*groups) * colours, indices.shape)
    vectors = ir.take(lut.reshape(tables * colours, length), first + indices.astype(ir.I32))
    axis = indices.axis(vector_axis)
    return vectors.moveaxis(-1, axis + 1).reshape(*ir.with_size(indices.shape, axis, indices.shape[axis] * length))


@reads("constexpr_sparse_to_dense", until=IOS17)
def _packed_sparse(nonzero_data: Array, mask: Array, shape: Ints) -> Value:
    return _dense(nonzero_data, unpack(mask.reshape(-1), 1, math.prod(shape)).reshape(shape))


@reads("constexpr_sparse_to_dense", since=IOS18)
def _dense(nonzero_data: Array, mask: Array) -> Value:
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask.astype(bool)] = nonzero_data
    return ir.constant(dense)


def _sparse(dense: Value, mask: Array) -> Values:
    return ir.constant(mask), ir.constant(dense.constant()[mask.astype(bool)])


@reads("constexpr_lut_to_sparse")
def _sparse_palette(indices_mask: Array, indices_nonzero_data: Array, lut: Value, vector_axis: int = 0) -> Values:
    dense = _palette(_dense(indices_nonzero_data, indices_mask), lut, vector_axis)
    return _sparse(dense, np.repeat(indices_mask, int(lut.shape[-1]), vector_axis))


@reads("constexpr_sparse_blockwise_shift_scale")
def _sparse_blockwise(data_mask: Array, nonzero_data: Array, scale: Value, offset: Value | None = None) -> Values:
    return _sparse(_blockwise(_dense(nonzero_data, data_mask), scale, offset), data_mask)
