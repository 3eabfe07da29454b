"""The .dat files that hold tensors."""

import math
import struct

import numpy as np

from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir import BOOL, U8, Array

_MAX_RANK = 8
_MAX_ITEMS = 2**48  # beside a size of 0, the other sizes could overflow NumPy's strides
_HEADER = struct.Struct(f"<2sBBII{_MAX_RANK}IIII72x")
_MAGIC = b"\x4e\xef"
_FLOAT, _UNSIGNED, _QUANTIZED_UNSIGNED, _QUANTIZED_SIGNED, _SIGNED, _BOOL = range(6)
_KINDS = {_FLOAT: "f", _UNSIGNED: "u", _QUANTIZED_UNSIGNED: "u", _QUANTIZED_SIGNED: "i", _SIGNED: "i", _BOOL: "b"}
_ITEM_TYPES = {"f": _FLOAT, "u": _UNSIGNED, "i": _SIGNED, "b": _BOOL}
_WIDTHS = {"f": (16, 32, 64), "u": (*range(1, 9), 16, 32, 64), "i": (*range(2, 9), 16, 32, 64), "b": (1, 8)}


def decode_tensor(content: memoryview) -> Array:
    """The tensor in a file's bytes: a view of them, unless its items are narrower than a byte."""
    if len(content) < _HEADER.size or content[:2] != _MAGIC:
        raise ModelError("this is not an NNEF tensor file")
    _, major, _, length, rank, *extents, bits, item_type, signed = _HEADER.unpack_from(content)
    if major != 1 or rank > _MAX_RANK:
        raise ModelError(f"the header has version {major} and rank {rank}; version 1 holds up to {_MAX_RANK} axes")
    # Older files have one type for all integers, and a flag after it.
    kind = "i" if item_type == _UNSIGNED and signed else _KINDS.get(item_type, "")
    if bits not in _WIDTHS.get(kind, ()):
        raise UnsupportedError(f"items of type {item_type:#x} and {bits} bits are not supported")
    shape, data = extents[:rank], np.frombuffer(content, U8, offset=_HEADER.size)
    count = math.prod(shape)
    needed = -(-count * bits // 8)
    if not len(data) >= length == needed or math.prod(filter(None, shape)) >= _MAX_ITEMS:
        raise ModelError(f"the shape {shape} needs {needed} bytes, but the header claims {length} of {len(data)}")
    data = data[:length]
    if bits < 8:
        # Items are packed from the top bit. Each goes to the top of a byte, so that the shift restores its sign.
        rows = np.unpackbits(data, count=count * bits).reshape(count, bits)
        data = np.packbits(rows, axis=1).view("i1" if kind == "i" else U8) >> (8 - bits)
    items = data != 0 if kind == "b" else data.view(f"<{kind}{max(bits // 8, 1)}")
    return np.require(items.reshape(shape), requirements="A")


def encode_tensor(array: Array) -> bytes:
    bits = 1 if array.dtype == BOOL else 8 * array.itemsize
    data = np.packbits(array) if array.dtype == BOOL else array
    if array.ndim > _MAX_RANK or data.nbytes >= 2**32:
        raise UnsupportedError(f"a tensor of shape {list(array.shape)} is beyond NNEF's {_MAX_RANK} axes or 4 GiB")
    extents = (*array.shape, *[0] * (_MAX_RANK - array.ndim))
    header = _HEADER.pack(_MAGIC, 1, 0, data.nbytes, array.ndim, *extents, bits, _ITEM_TYPES[array.dtype.kind], 0)
    return header + data.tobytes()
