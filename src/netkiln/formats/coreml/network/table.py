"""The table of layers, and their weights."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.coreml.schema import Message
from netkiln.formats.coreml.tensors import unpack
from netkiln.formats.table import Results
from netkiln.ir import Value
from netkiln.ops.quantization import Dequantize
from netkiln.ops.shapes import along

LAYERS: dict[str, Callable[..., Results]] = {}
"""`f(parameters, *inputs)` by the layer's field in the schema. Whatever it gives is cast to float32."""

_Layer = TypeVar("_Layer", bound=Callable[..., Results])


def layer(*kinds: str) -> Callable[[_Layer], _Layer]:
    def register(function: _Layer) -> _Layer:
        LAYERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def floats(numbers: Sequence[float]) -> Value:
    return ir.constant(np.array(numbers, np.float32))


def integers(x: Value | Sequence[int]) -> Value:
    """A blob or a repeated field as int64."""
    return x.astype(ir.I64) if isinstance(x, Value) else ir.constant(np.array(x, np.int64))


def weights(stored: Message, *shape: int, channel_axis: int = 0) -> Value:
    """A WeightParams message as float32; without a shape, a vector. Quantised ones have a scale for each channel."""
    scheme, count = stored.quantization, math.prod(shape)
    if stored.int8RawValue:
        array = np.frombuffer(stored.int8RawValue, np.int8)
    elif stored.rawValue:
        packed, bits = np.frombuffer(stored.rawValue, np.uint8), scheme.numberOfBits
        array = unpack(packed, bits, count if shape else packed.size * 8 // bits, highest_first=True)
    else:
        array = np.frombuffer(stored.float16Value, "<f2") if stored.float16Value else np.array(stored.floatValue, "f4")
    if shape and array.size != count:
        raise ModelError(f"{array.size} weights cannot take the shape {list(shape)}")
    values = ir.constant(array.reshape(shape or -1))
    if array.dtype.kind == "f":
        return values.astype(ir.F32)
    if scheme.HasField("lookupTableQuantization"):
        return ir.take(floats(scheme.lookupTableQuantization.floatValue), values)
    is_nibble = array.dtype == np.uint8 and scheme.numberOfBits <= 4
    return _linear(values.astype(ir.dtypes.U4) if is_nibble else values, scheme.linearQuantization, channel_axis)


def _linear(q: Value, linear: Message, axis: int) -> Value:
    """`q * scale + bias` as a Dequantize, so that q stays packed. A channel without a scale is its bias alone."""
    scale, bias = np.broadcast_arrays(np.array(linear.scale, "f4"), np.array(linear.bias or [0], "f4"))
    with np.errstate(all="ignore"):
        is_flat = ~np.isfinite(bias / scale) & np.isfinite(scale)
    if is_flat.any():
        q, scale = ir.where(along(axis, q.rank, ir.constant(is_flat)), 0, q), np.where(is_flat, 1, scale)
    return Dequantize(axis)(q, scale, -bias / scale)


def bias_of(p: Message, channels: int) -> Value | None:
    return weights(p.bias, channels) if p.hasBias else None
