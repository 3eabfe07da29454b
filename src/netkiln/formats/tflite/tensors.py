"""A TFLite file's tensors: their types and their data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import MISFITS
from netkiln.formats.tflite import fields
from netkiln.ir import Array
from netkiln.ir.lazy_dtypes import NUMPY_NAMES, TypeTable


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_TYPE_NAMES = names_of(schema.TensorType)
_DTYPES = TypeTable({spelling.upper(): name for name, spelling in NUMPY_NAMES.items() if name != "str"})


def listed(vector: Any) -> list[Any]:
    """A FlatBuffer's vector, which is None when it is absent."""
    return vector.tolist() if isinstance(vector, np.ndarray) else list(vector or ())


def name_of(tensor: Any) -> str:
    return text_of(tensor.name)


def text_of(string: bytes | None) -> str:
    return str(string or b"", errors="replace")


def item(items: Sequence[Any] | None, index: int, kind: str) -> Any:
    if not items or not 0 <= index < len(items):
        raise ModelError(f"there is no {kind} {index}")
    return items[index]


def dtype_of(code: int) -> ir.DType:
    if (name := _TYPE_NAMES.get(code, str(code))) not in _DTYPES:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[name]


def declared_sizes(tensor: Any) -> list[int]:
    """With -1 for an open size."""
    return listed(tensor.shapeSignature) or listed(tensor.shape)


def tensor_type(tensor: Any, sizes: Sequence[int] | None = None) -> ir.TensorType:
    sizes = declared_sizes(tensor) if sizes is None else sizes
    return ir.TensorType(dtype_of(tensor.type), tuple(size if size >= 0 else ir.fresh_symbol() for size in sizes))


def stored_array(tensor: Any, data: Array) -> Array:
    """The elements of a tensor that no operator gives."""
    dtype, shape = dtype_of(tensor.type), listed(tensor.shape)
    if not data.size and tensor.sparsity is None and 0 not in shape:
        raise ModelError(f'"{name_of(tensor)}" has no bytes of data, and no earlier operator gives it')
    try:
        if not data.size and 0 in shape:
            return np.zeros(shape, dtype)
        flat = data.view(dtype) if (bits := ir.dtypes.bit_width(dtype)) >= 8 else _unpacked(data, bits, dtype)
        if tensor.sparsity is not None:
            return _densified(flat, shape, tensor.sparsity)
        return (flat if bits >= 8 else flat[: math.prod(shape)]).reshape(shape)
    except MISFITS:
        wanted = ir.TensorType(dtype, tuple(shape))
        raise ModelError(f'"{name_of(tensor)}" has {data.size} bytes of data, which do not make a {wanted}') from None


def _unpacked(data: Array, bits: int, dtype: ir.DType) -> Array:
    parts: Array = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return parts.ravel().view(dtype)


def _densified(values: Array, shape: list[int], sparsity: Any) -> Array:
    """Each level of the traversal is dense, or has compressed rows. The levels beyond the rank run within a block."""
    if math.prod(shape) > ir.limits.MAX_SPARSE_ELEMENTS:
        raise UnsupportedError(f"a sparse tensor is too large: {shape}")
    for table in (sparsity, *sparsity.dimMetadata):
        fields.require_understood(table)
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
