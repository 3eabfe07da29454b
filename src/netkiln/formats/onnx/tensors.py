"""ONNX's element types, and its tensors as arrays that view the mapped files."""

import math
from pathlib import Path

import numpy as np

from netkiln import files, ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.onnx.library import TensorProto, onnx
from netkiln.ir.lazy_dtypes import NUMPY_NAMES, TypeTable

_SPELLINGS = {"FLOAT": "f32", "DOUBLE": "f64", "STRING": "str", "BOOL": "bool"}
_SPELLINGS |= {f"FLOAT{name[1:].upper()}": name for name in NUMPY_NAMES if name.startswith("f")}
_SPELLINGS |= {spelling.upper(): name for name, spelling in NUMPY_NAMES.items() if name.startswith(("i", "u", "bf"))}

TYPE_NAMES = {code: _SPELLINGS[spelling] for spelling, code in TensorProto.DataType.items() if spelling in _SPELLINGS}
DTYPES = TypeTable(TYPE_NAMES)
CODES = DTYPES.inverse()

_LISTS = {
    ir.F32: ("float_data", ir.F32),
    ir.F64: ("double_data", ir.F64),
    ir.I64: ("int64_data", ir.I64),
    **dict.fromkeys((ir.U64, ir.U32), ("uint64_data", ir.U64)),
    **dict.fromkeys((ir.I32, ir.I16, ir.I8, ir.U16, ir.U8, ir.BOOL, ir.F16), ("int32_data", ir.I32)),
}
"""For each of NumPy's own types, the field that lists a tensor's elements where it has no raw data, and its type."""

OWN_FILE = ""
"""The location of data that was left inside the model's file."""

_PLACE_KEYS = ("location", "offset", "length", "checksum", "basepath")
"""The last two do not bear on the values: ONNX neither checks the one nor reads the other from a file."""


def dtype_of(code: int) -> ir.DType:
    if code in DTYPES:
        return DTYPES[code]
    if code and code in TensorProto.DataType.values():
        raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code).lower()} is not supported")
    raise ModelError(f"{code} is not an element type")


def _embedded(tensor: TensorProto, dtype: ir.DType) -> ir.Array:
    """As `onnx.numpy_helper.to_array`, which is left the rare types."""
    if dtype not in _LISTS or tensor.HasField("segment"):
        return onnx.numpy_helper.to_array(tensor)
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
    field, listed = _LISTS[dtype]
    elements = np.array(getattr(tensor, field), listed).reshape(tensor.dims)
    return elements.astype(ir.U16).view(dtype) if dtype == ir.F16 else elements.astype(dtype, copy=False)


class Tensors:
    """Decodes one model's tensors. `content` is its own file, and external data lies beside its `path`."""

    def __init__(self, content: memoryview, path: Path | None = None) -> None:
        self.path, self.contents = path, {OWN_FILE: content}

    def array(self, tensor: TensorProto | onnx.SparseTensorProto) -> ir.Array:
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"a tensor has the negative shape {list(tensor.dims)}")
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._densified(tensor)
        dtype = dtype_of(tensor.data_type)
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return _embedded(tensor, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            wanted = ir.TensorType(dtype, tuple(tensor.dims))
            raise ModelError(f'the data of "{tensor.name}" does not make a {wanted}: {error}') from None

    def _external(self, tensor: TensorProto, dtype: ir.DType) -> ir.Array:
        place = {entry.key: entry.value for entry in tensor.external_data}
        for key in place:
            if key not in _PLACE_KEYS and not key.startswith("prepacked"):  # ONNX Runtime's extra copies of the data
                raise UnsupportedError(f'the external data of "{tensor.name}" has the unknown key "{key}"')
        location, start = place.get("location", OWN_FILE), int(place.get("offset", 0))
        bits = ir.dtypes.bit_width(dtype)
        length = ir.dims.ceildiv(math.prod(tensor.dims) * bits, 8)
        content = self._content(location)
        if int(place.get("length", length)) != length:
            raise ValueError(f"it has {place['length']} bytes, not {length}")
        if not 0 <= start <= len(content) - length:
            raise ValueError(f'"{location}" has {len(content)} bytes, but {start + length} are needed')
        data = content[start : start + length]
        if bits % 8 == 0:
            return np.frombuffer(data, dtype).reshape(tensor.dims)
        return onnx.numpy_helper.to_array(
            TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
        )

    def _content(self, location: str) -> memoryview:
        if location not in self.contents:
            if self.path is None:
                raise ModelError(f'the weights are in "{location}", so the model must be loaded from a path')
            self.contents[location] = files.mapped(files.beside(self.path, location))
        return self.contents[location]

    def _densified(self, tensor: onnx.SparseTensorProto) -> ir.Array:
        values, indices, shape = self.array(tensor.values), self.array(tensor.indices), tuple(tensor.dims)
        if len(shape) > ir.limits.MAX_RANK or math.prod(filter(None, shape)) > ir.limits.MAX_SPARSE_ELEMENTS:
            raise UnsupportedError(f'the sparse tensor "{tensor.values.name}" is too large: {list(shape)}')
        dense = np.full(shape, "", object) if values.dtype == ir.STRING else np.zeros(shape, values.dtype)
        try:
            dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        except (IndexError, ValueError, TypeError) as error:
            raise ModelError(f'the sparse tensor "{tensor.values.name}" is damaged: {error}') from None
        return dense
