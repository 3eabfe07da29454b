"""An ML Program's element types and constants, and the file that holds the large ones."""

import math
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.files import beside, mapped
from netkiln.formats.coreml.schema import MIL, Message
from netkiln.ir.dtypes import BY_NAME, U2, U4, bit_width

_DTYPES = {
    "BOOL": ir.BOOL,
    "STRING": ir.STRING,
    "FLOAT8E4M3FN": BY_NAME["f8e4m3fn"],
    "FLOAT8E5M2": BY_NAME["f8e5m2"],
    **{dtype.name.upper(): dtype for dtype in (ir.F16, ir.BF16, ir.F32, ir.F64, *ir.INTEGERS - {ir.dtypes.I2})},
}
_ODD_WIDTHS = {"UINT1": (U2, 1), "UINT3": (U4, 3), "UINT6": (ir.U8, 6)}
"""Types that netkiln lacks: a wider one, and their bits."""

SPELLINGS = {
    "fp16": ir.F16,
    "fp32": ir.F32,
    "fp64": ir.F64,
    **{dtype.name: dtype for dtype in (ir.BOOL, ir.I8, ir.U8, ir.I16, ir.U16, ir.I32, ir.U32, ir.I64)},
}
"""The types that an operator's parameter may name."""

_MODEL_FOLDER = "@model_path/"
_HEADER, _RECORD = struct.Struct("<II56x"), struct.Struct("<IIQQ40x")
_SENTINEL, _FILE_VERSION, _ALIGNMENT = 0xDEADBEEF, 2, 64
_RECORD_TYPES = {ir.F16: 1, ir.F32: 2, ir.U8: 3, ir.I8: 4}
_FIELDS = {ir.BOOL: "bools", ir.STRING: "strings", ir.F32: "floats", ir.I32: "ints"}
_LEAST_IN_FILE = 10


class Element(NamedTuple):
    dtype: ir.DType
    bits: int


def element_of(tensor_type: Message) -> Element:
    name = MIL.DataType.Name(tensor_type.dataType)
    if name in _ODD_WIDTHS:
        return Element(*_ODD_WIDTHS[name])
    if name not in _DTYPES:
        raise UnsupportedError(f"the element type {name} is not supported")
    return Element(_DTYPES[name], bit_width(_DTYPES[name]))


def sizes_of(tensor_type: Message) -> list[int | None]:
    return [dim.constant.size if dim.HasField("constant") else None for dim in tensor_type.dimensions]


def set_type(tensor_type: Message, dtype: ir.DType, shape: ir.Shape) -> None:
    tensor_type.dataType = MIL.DataType.Value("STRING" if dtype == ir.STRING else dtype.name.upper())
    tensor_type.rank = len(shape)
    for size in shape:
        tensor_type.dimensions.add(**{"constant": {"size": size}} if isinstance(size, int) else {"unknown": {}})


def unpack(packed: ir.Array, bits: int, count: int, *, highest_first: bool = False) -> ir.Array:
    """Bit fields that run across bytes, one to a byte."""
    if not 1 <= bits <= 8 or packed.size * 8 < bits * count:
        raise ModelError(f"{packed.size} bytes cannot hold {count} elements of {bits} bits")
    if bits == 8:
        return packed[:count]
    digits = np.unpackbits(packed, count=bits * count, bitorder="big" if highest_first else "little")
    fields = np.zeros(count, np.uint8)
    for place in range(bits):
        fields |= digits[bits - 1 - place if highest_first else place :: bits] << place
    return fields


class Constants:
    """Reads values, and maps each weights file once."""

    def __init__(self, model_file: Path) -> None:
        self._model_file = model_file
        self._files: dict[str, memoryview] = {}

    def array(self, value: Message) -> ir.Array:
        if value.immediateValue.HasField("list"):
            return np.concatenate([self.array(item).reshape(-1) for item in value.immediateValue.list.values])
        (dtype, bits), sizes = element_of(value.type.tensorType), sizes_of(value.type.tensorType)
        shape, tensor = [size or 0 for size in sizes], value.immediateValue.tensor
        if value.HasField("blobFileValue"):
            content = self._record(value.blobFileValue.fileName, value.blobFileValue.offset)
        elif (field := tensor.WhichOneof("value") or "bytes") == "bytes":
            content = tensor.bytes.values
        else:
            return np.array(getattr(tensor, field).values, dtype).reshape(shape)
        packed, count = np.frombuffer(content, np.uint8), math.prod(shape)
        if packed.size != -(-count * bits // 8) or dtype == ir.STRING:
            raise ModelError(f"{packed.size} bytes are not a tensor of {dtype} and shape {shape}")
        elements = unpack(packed, bits, count) if bits < 8 else packed
        return (elements != 0 if dtype == ir.BOOL else elements.view(dtype)).reshape(shape)

    def _record(self, name: str, offset: int) -> memoryview:
        if name not in self._files:
            self._files[name] = mapped(beside(self._model_file, name.removeprefix(_MODEL_FOLDER)))
        file = self._files[name]
        if offset + _RECORD.size <= len(file):
            sentinel, _, size, start = _RECORD.unpack_from(file, offset)
            if sentinel == _SENTINEL and start + size <= len(file):
                return file[start : start + size]
        raise ModelError(f'the weights file "{name}" is cut short, or damaged at offset {offset}')


class WeightsFile:
    """Writes values: small ones in place, and the others to weights/weight.bin."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._count = file, 0
        file.write(_HEADER.pack(0, _FILE_VERSION))

    def store(self, value: Message, array: ir.Array) -> None:
        set_type(value.type.tensorType, array.dtype, array.shape)
        if array.dtype in _RECORD_TYPES and array.size >= _LEAST_IN_FILE:
            value.blobFileValue.fileName = f"{_MODEL_FOLDER}weights/weight.bin"
            value.blobFileValue.offset = self._append(array)
        elif array.dtype in _FIELDS:
            held = getattr(value.immediateValue.tensor, _FIELDS[array.dtype])
            held.SetInParent()
            held.values.extend(array.reshape(-1).tolist())
        else:
            value.immediateValue.tensor.bytes.values = array.tobytes()

    def _append(self, array: ir.Array) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, self._count = self._file.tell(), self._count + 1
        self._file.write(_RECORD.pack(_SENTINEL, _RECORD_TYPES[array.dtype], array.nbytes, offset + _RECORD.size))
        self._file.write(np.ascontiguousarray(array).data)
        return offset

    def finish(self) -> None:
        self._file.seek(0)
        self._file.write(_HEADER.pack(self._count, _FILE_VERSION))
