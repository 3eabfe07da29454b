"""A TFLite file's tensors: their types, their data, and the real numbers that quantised ones stand for."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import MISFITS
from netkiln.ir import Array, Value
from netkiln.ops.quantization import Dequantize, Quantize

_TABLE_BYTES = 16
_MOST_GROWTH = 4


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_TYPE_NAMES = names_of(schema.TensorType)
_DTYPES = {dtype.name.upper(): dtype for dtype in ir.ORDERED}


def parse(content: memoryview) -> Any:
    if bytes(content[4:8]) != b"TFL3":
        raise ModelError("this is not a TFLite model")
    try:
        packed = schema.Model.GetRootAs(content)
        if any(total > _MOST_GROWTH * len(content) for total in itertools.accumulate(_least_bytes(packed))):
            raise ModelError("this TFLite model is damaged: it lists more than its bytes can hold")
        model = schema.ModelT.InitFromObj(packed)
    except (struct.error, *MISFITS):
        raise ModelError("this TFLite model is truncated or damaged") from None
    if not model.subgraphs:
        raise ModelError("this TFLite model has no graph")
    return model


def _least_bytes(model: Any) -> Iterator[int]:
    """The room that each part would need on its own. A FlatBuffer's lists can share items, and so multiply them."""
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        yield _TABLE_BYTES * (1 + graph.OperatorsLength()) + len(graph.Name() or b"")
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            levels = sparsity.DimMetadataLength() if (sparsity := tensor.Sparsity()) else 0
            yield _TABLE_BYTES * (1 + levels + tensor.VariantTensorsLength()) + len(tensor.Name() or b"")
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        yield _TABLE_BYTES * (1 + signature.InputsLength() + signature.OutputsLength())


def listed(vector: Any) -> list[Any]:
    """A FlatBuffer's vector, which is None when it is absent."""
    return vector.tolist() if isinstance(vector, np.ndarray) else list(vector or ())


def name_of(tensor: Any) -> str:
    return str(tensor.name or b"", errors="replace")


def dtype_of(code: int) -> ir.DType:
    if (name := _TYPE_NAMES.get(code, str(code))) not in _DTYPES:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[name]


def input_type(tensor: Any) -> ir.TensorType:
    sizes = listed(tensor.shapeSignature) or listed(tensor.shape)
    return ir.TensorType(dtype_of(tensor.type), tuple(size if size >= 0 else ir.fresh_symbol() for size in sizes))


def stored_value(tensor: Any, buffer: Any, content: memoryview) -> Value:
    """A tensor that no operator gives: a constant, or a state that starts as zeros."""
    dtype, shape = dtype_of(tensor.type), listed(tensor.shape)
    # A model over 2 GB keeps its data after the FlatBuffer.
    beyond = content[buffer.offset : buffer.offset + buffer.size]
    data = np.frombuffer(beyond if buffer.data is None else buffer.data, np.uint8)
    if not data.size and (tensor.isVariable or 0 in shape):
        return quantised(ir.full(shape, 0, ir.F32), tensor) if is_quantised(tensor) else ir.full(shape, 0, dtype)
    if not data.size and tensor.sparsity is None:
        raise ModelError(f'"{name_of(tensor)}" has no bytes of data, and no earlier operator gives it')
    try:
        flat = data.view(dtype) if (bits := ir.dtypes.bit_width(dtype)) >= 8 else _unpacked(data, bits, dtype)
        if tensor.sparsity is not None:
            return ir.constant(_densified(flat, shape, tensor.sparsity))
        return ir.constant((flat if bits >= 8 else flat[: math.prod(shape)]).reshape(shape))
    except MISFITS:
        wanted = ir.TensorType(dtype, tuple(shape))
        raise ModelError(f'"{name_of(tensor)}" has {data.size} bytes of data, which do not make a {wanted}') from None


def _unpacked(data: Array, bits: int, dtype: ir.DType) -> Array:
    fields: Array = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.ravel().view(dtype)


def _densified(values: Array, shape: list[int], sparsity: Any) -> Array:
    """Each level of the traversal is dense, or has compressed rows. The levels beyond the rank run within a block."""
    if math.prod(shape) > ir.limits.MAX_SPARSE_ELEMENTS:
        raise UnsupportedError(f"a sparse tensor is too large: {shape}")
    order, blocked = listed(sparsity.traversalOrder), listed(sparsity.blockMap)
    # Every path ends at a value or at a compressed row, so the file bounds their number.
    most = values.size + sum(level.arraySegments.values.size for level in sparsity.dimMetadata if level.arraySegments)
    paths = np.zeros((1, 0), ir.I64)
    for level in sparsity.dimMetadata:
        is_dense = level.format == schema.DimensionType.DENSE
        counts = (
            np.full(len(paths), level.denseSize) if is_dense else np.diff(level.arraySegments.values.astype(ir.I64))
        )
        if counts.sum() > most or paths.shape[1] == 2 * len(shape):
            raise ValueError
        steps = np.arange(counts.sum()) % level.denseSize if is_dense else level.arrayIndices.values
        paths = np.column_stack([np.repeat(paths, counts, 0), steps])
    places = dict(zip(order, paths.T, strict=True))
    for inner, axis in enumerate(blocked, len(shape)):
        places[axis] = places[axis] * sparsity.dimMetadata[order.index(inner)].denseSize + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values
    return dense


def is_quantised(tensor: Any) -> bool:
    details = tensor.quantization
    if details is not None and details.detailsType:
        raise UnsupportedError(f'"{name_of(tensor)}" has blockwise or custom quantisation, which is not supported')
    return details is not None and any(listed(details.scale)) and dtype_of(tensor.type) in ir.INTEGERS


def _parameters(tensor: Any) -> tuple[int | None, Array, Array]:
    """The axis, the scale and the zero point."""
    details, scale = tensor.quantization, np.array(tensor.quantization.scale, ir.F32)
    zero = np.resize(listed(details.zeroPoint) or [0], scale.size).astype(dtype_of(tensor.type))
    if scale.size == 1:
        return None, scale.reshape(()), zero.reshape(())
    # Old converters give a bias the axis of its weights.
    return details.quantizedDimension if len(listed(tensor.shape)) > 1 else 0, scale, zero


def dequantised(q: Value, tensor: Any) -> Value:
    axis, scale, zero = _parameters(tensor)
    return q.astype(ir.F32) * scale if q.dtype == ir.I64 else Dequantize(axis)(q, scale, zero)


def quantised(x: Value, tensor: Any) -> Value:
    axis, scale, zero = _parameters(tensor)
    return Quantize(zero.dtype, axis)(x, scale, zero)


def transposed(w: Value, *order: int) -> Value:
    """Quantised weights are transposed as integers, so that their Dequantize stays next to its user."""
    if w.node is None or not isinstance(op := w.node.op, Dequantize):
        return w.transpose(*order)
    q, *parameters = w.node.inputs
    assert q is not None
    return op.replace(axis=None if op.axis is None else order.index(op.axis))(q.transpose(*order), *parameters)
