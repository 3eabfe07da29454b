"""Operators on quantised tensors whose answer is not just their real one, rounded to the nearest even code.

Some of LiteRT's kernels move or compare codes and never look at a scale. Others have a rounding of their own, which
shows wherever ties are common. Each kernel here gives None for tensors that it leaves to real arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import MISFITS
from netkiln.formats.tensorflow_ops.registry import Operator, ints
from netkiln.formats.tflite.coding import Coded, Coding
from netkiln.formats.tflite.recurrent import STATE_INPUTS
from netkiln.formats.tflite.rounding import fixed_point, half_away, multiplied, saturated
from netkiln.ir import F32, F64, I8, I16, I32, I64, U8, DType, Value
from netkiln.ir.dtypes import SUB_BYTE_INTEGERS, bit_width
from netkiln.ops.quantization import IntegerMatMul, spread
from netkiln.ops.shapes import sizes_in

_BOUNDS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_HALF_BYTES = "its rows of codes end within a byte, so LiteRT would leave part of the output unwritten"
_FINEST_TIES = 256
"""Ties are common when a ratio of scales is a multiple of one over this."""


@dataclass
class Step:
    """An operator with its inputs, and the element type and the coding of its first output."""

    name: str
    operator: Operator
    attributes: Mapping[str, Any]
    inputs: Sequence[Coded]
    dtype: DType
    coding: Coding | None

    def run(self, *inputs: Value) -> list[Value]:
        """The operator without its fused activation. Inputs that are left out are taken as they are stored."""
        return self.operator.apply([*inputs, *(x.value for x in self.inputs[len(inputs) :])], self.attributes)

    @property
    def activation(self) -> str:
        return str(self.attributes.get("fused_activation_function", "NONE"))

    @property
    def zero(self) -> int:
        return 0 if self.coding is None else int(self.coding.zero.flat[0])

    def stored(self, codes: Value, activation: str) -> list[Value]:
        """Whole numbers as the output's codes, bounded by an activation."""
        if activation not in _BOUNDS or self.coding is None:
            return [saturated(codes, self.dtype)]
        steps = (float(np.float32(bound) / self.coding.scale) for bound in _BOUNDS[activation])
        low, high = (self.zero + math.copysign(np.floor(abs(x) + 0.5), x) for x in steps)
        return [saturated(codes, self.dtype, low, high)]

    def scales(self, count: int = 1) -> list[float] | None:
        """Those of the first inputs and then the output's, if each of them has just one."""
        codings = [*(x.coding for x in self.inputs[:count]), self.coding]
        scales = [float(each.scale) for each in codings if each is not None and each.axis is None]
        is_narrow = self.name == "QUANTIZE" or self.dtype in (I8, U8, I16)
        return scales if len(scales) == count + 1 and is_narrow and self.activation in ("NONE", *_BOUNDS) else None


Kernel = Callable[[Step], "list[Value] | None"]
_KERNELS: dict[str, Kernel] = {}


def on_codes(step: Step) -> list[Value] | None:
    """The operator's outputs, unless real arithmetic gives them."""
    if step.name not in _KERNELS:
        return None
    try:
        with np.errstate(all="ignore"):
            return _KERNELS[step.name](step)
    except MISFITS as error:
        raise ModelError(f"its options, its inputs and their scales do not fit together: {error}") from error


def _kernel(names: str) -> Callable[[Kernel], Kernel]:
    def register(kernel: Kernel) -> Kernel:
        _KERNELS.update(dict.fromkeys(names.split(), kernel))
        return kernel

    return register


def _centred(x: Coded) -> Value:
    """The codes less the zero point, in a float type that holds them."""
    assert x.coding is not None
    return x.value.astype(F32 if bit_width(x.value.dtype) <= 16 else F64) - float(x.coding.zero)


def _span(x: Coded) -> int:
    """A bound on centred codes."""
    return 1 << bit_width(x.value.dtype)


def _copying(position: int) -> Kernel:
    """`position` is that of the input whose codes go to the output."""

    def copy(step: Step) -> list[Value] | None:
        return step.run() if position < len(step.inputs) and step.inputs[position].value.dtype == step.dtype else None

    return copy


_kernel("""
    BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE DILATE DYNAMIC_UPDATE_SLICE EXPAND_DIMS FLOOR_DIV FLOOR_MOD
    MATRIX_DIAG MATRIX_SET_DIAG MAXIMUM MINIMUM NEG REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR
    REVERSE_SEQUENCE REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT_V SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNIQUE UNPACK
""")(_copying(0))
_kernel("FILL SCATTER_ND SELECT SELECT_V2 SPLIT")(_copying(1))
_kernel("ONE_HOT SPARSE_TO_DENSE")(_copying(2))
_kernel("BITCAST CAST DENSIFY GATHER_ND RANK SHAPE WHERE")(Step.run)


@_kernel("CONCATENATION MIRROR_PAD PACK")
def _copy_if_alike(step: Step) -> list[Value] | None:
    parts = step.inputs if step.name in ("CONCATENATION", "PACK") else step.inputs[:1]
    if step.activation != "NONE" or any(x.value.dtype != step.dtype for x in parts):
        return None
    if step.coding is None or all(step.coding.is_like(x.coding) for x in parts):
        return step.run()
    if step.name != "CONCATENATION" or step.dtype not in (U8, I16) or not (scales := step.scales(len(parts))):
        return None
    if step.dtype == I16:
        return step.run()
    ratios = (np.float32(scale) * (1 / np.float32(scales[-1])) for scale in scales)
    rescaled = (half_away(_centred(x) * ratio) + step.zero for x, ratio in zip(parts, ratios, strict=False))
    return step.run(*(saturated(x, U8) for x in rescaled))


@_kernel("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
def _compare(step: Step) -> list[Value] | None:
    """Only bytes are brought to one scale first."""
    return step.run() if all(x.value.dtype == I16 for x in step.inputs) else None


@_kernel("PAD PADV2")
def _pad(step: Step) -> list[Value] | None:
    x, paddings, *fill = (each.value for each in step.inputs)
    if x.dtype != step.dtype or (step.coding is not None and step.coding.axis is not None):
        return None
    return step.run(x, paddings, *(fill or [ir.constant(step.zero, x.dtype)]))


@_kernel("GATHER")
def _gather(step: Step) -> list[Value]:
    """The output takes the table's type, whatever the file says of it."""
    table = step.inputs[0].value
    if table.dtype in SUB_BYTE_INTEGERS and math.prod(table.shape[table.axis(step.attributes["axis"]) + 1 :]) % 2:
        raise UnsupportedError(_HALF_BYTES)
    return step.run()


@_kernel("EMBEDDING_LOOKUP")
def _look_up(step: Step) -> list[Value] | None:
    indices, (table, coding) = step.inputs[0].value, step.inputs[1]
    if step.dtype not in ir.FLOATS:
        if (
            table.dtype not in ir.INTEGERS
            or step.dtype not in ir.INTEGERS
            or bit_width(table.dtype) != bit_width(step.dtype)
        ):
            return None
        if _row_bits(table) % 8:
            raise UnsupportedError(_HALF_BYTES)
        return [y if y.dtype == step.dtype else ir.Bitcast(step.dtype)(y) for y in step.run()]
    if coding is None:
        return None
    rows = Coded(table if coding.block_size else _rows_from_whole_bytes(table), coding)
    rows = _symmetric(rows, refuses_zero_points=step.dtype == F32)
    return [y.astype(step.dtype) for y in step.run(indices, rows.real())]


def _row_bits(table: Value) -> ir.Dim:
    return ir.dims.product(table.shape[1:]) * bit_width(table.dtype) if table.dtype in SUB_BYTE_INTEGERS else 0


def _rows_from_whole_bytes(table: Value) -> Value:
    """LiteRT reads a row of narrow codes from the start of the byte in which it begins."""
    if not _row_bits(table) % 8:
        return table
    per_byte, length = 8 // bit_width(table.dtype), ir.dims.product(table.shape[1:])
    starts = ir.iota(table.shape[0]) * length // per_byte * per_byte
    return ir.take(table.reshape(table.size), starts[:, None] + ir.iota(length)).reshape(*table.shape)


def _symmetric(weights: Coded, refuses_zero_points: bool = False) -> Coded:
    """Beside float data, codes are signed and have no zero point, even in the old files that call them uint8."""
    codes, coding = weights
    if coding is None or coding.block_size:
        return weights
    if refuses_zero_points and coding.zero.any():
        return weights  # LiteRT has no answer, so they can only mean what they say
    codes = ir.Bitcast(I8)(codes) if codes.dtype == U8 else codes
    return Coded(codes, coding.centred(codes.dtype))


@_kernel("BATCH_MATMUL")
def _sums_of_codes(step: Step) -> list[Value] | None:
    """With an int32 output, no scale or zero point counts."""
    a, b = (x.value for x in step.inputs)
    if (a.dtype, b.dtype, step.dtype) != (I8, I8, I32):
        return None
    a, b = (x.swapaxes(-1, -2) if step.attributes[flag] else x for x, flag in ((a, "adj_x"), (b, "adj_y")))
    return [IntegerMatMul()(a, b)]


@_kernel("QUANTIZE")
def _quantise(step: Step) -> list[Value] | None:
    (x,), coding = step.inputs, step.coding
    if scales := step.scales():
        factor = fixed_point(scales[0] / scales[1])
        return step.stored(multiplied(_centred(x), factor, _span(x)) + step.zero, "NONE")
    # LiteRT's fast kernels round a float's ties to even, but it has none for these.
    if x.value.dtype == F32 and coding is not None and (coding.axis is not None or step.dtype in SUB_BYTE_INTEGERS):
        scale, zero = (
            spread(ir.constant(each.astype(F32)), x.value, coding.axis, coding.block_size)
            for each in (coding.scale, coding.zero)
        )
        return [saturated(half_away((x.value / scale).astype(F64)) + zero.astype(F64), step.dtype)]
    return None


@_kernel("ABS LEAKY_RELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
def _rescaling_activation(step: Step) -> list[Value] | None:
    if not (scales := step.scales()):
        return None
    x, most, (given, wanted) = _centred(step.inputs[0]), _span(step.inputs[0]), scales
    y = multiplied(abs(x) if step.name == "ABS" else x, fixed_point(given / wanted), most)
    if step.name == "LEAKY_RELU":
        slope = given * step.attributes["alpha"] / wanted
        y = ir.where(x < 0, multiplied(x, fixed_point(slope), most).astype(y.dtype), y)
    return step.stored(y + step.zero, step.name)


@_kernel("PRELU")
def _prelu(step: Step) -> list[Value] | None:
    if not (scales := step.scales(2)):
        return None
    (x, slope), (given, slope_scale, wanted) = step.inputs, scales
    centred = _centred(x).astype(F64 if step.dtype == I16 else F32)
    positive = multiplied(centred, fixed_point(given / wanted), _span(x))
    sloped = centred * _centred(slope).astype(centred.dtype)
    negative = multiplied(sloped, fixed_point(given * slope_scale / wanted), _span(x) * _span(slope))
    return step.stored(ir.where(centred < 0, negative.astype(positive.dtype), positive) + step.zero, "NONE")


def _has_common_ties(*ratios: float) -> bool:
    return all((x * _FINEST_TIES).is_integer() for x in ratios) and not all(x.is_integer() for x in ratios)


@_kernel("ADD SUB")
def _add(step: Step) -> list[Value] | None:
    scales = step.scales(2)
    if not scales or not _has_common_ties(*(ratios := [x / scales[2] for x in scales[:2]])):
        return None
    (total,) = step.run(*(_centred(x).astype(F64) * ratio for x, ratio in zip(step.inputs, ratios, strict=True)))
    return step.stored(half_away(total) + step.zero, step.activation)


@_kernel("MUL")
def _multiply(step: Step) -> list[Value] | None:
    scales = step.scales(2)
    if not scales:
        return None
    if not _has_common_ties(ratio := scales[0] * scales[1] / scales[2]) and step.dtype != I16:
        return None
    a, b = step.inputs
    product = _centred(a).astype(F64) * _centred(b).astype(F64)
    return step.stored(multiplied(product, fixed_point(ratio), _span(a) * _span(b)) + step.zero, step.activation)


@_kernel("MEAN SUM")
def _reduce(step: Step) -> list[Value] | None:
    x = step.inputs[0]
    if not (scales := step.scales()):
        return None
    axes = x.value.axes(ints(step.inputs[1].value))
    count = ir.dims.product(x.value.shape[axis] for axis in axes)
    if not isinstance(count, int) or not count:
        return None
    mantissa, exponent = fixed_point(scales[0] / scales[1])
    if step.name == "MEAN":
        # The division joins the factor, which gives up exponent to keep its bits.
        shift = min(count.bit_length() - 1, 32, 31 + exponent)
        mantissa, exponent = (mantissa << shift) // count, exponent - shift
    most = count * _span(x)
    total = _centred(x).astype(F32 if most < 2**24 else F64).sum(axes, step.attributes["keep_dims"])
    return step.stored(multiplied(total, (mantissa, exponent), most) + step.zero, "NONE")


@_kernel("AVERAGE_POOL_2D")
def _average_pool(step: Step) -> list[Value] | None:
    x = step.inputs[0]
    if x.value.dtype != step.dtype or step.dtype not in (I8, U8, I16):
        return None
    # A mean is a tie or at least 1 / (2 * count) from one, so half of that tells ties from rounding errors.
    count = max(step.attributes["filter_height"] * step.attributes["filter_width"], 1)
    (mean,) = step.run(x.value.astype(F32 if count * _span(x) < 2**19 else F64))
    return step.stored(half_away(mean, slack=1 / (4 * count)), step.activation)


@_kernel("MAX_POOL_2D")
def _max_pool(step: Step) -> list[Value] | None:
    x, coding = step.inputs[0], step.coding
    if x.value.dtype != step.dtype or coding is None:
        return None
    if coding.is_like(x.coding) and step.activation == "NONE":
        return None  # the rewrite rules then pool the codes themselves
    return step.stored(step.run(x.value.astype(F32))[0], step.activation)


@_kernel("RESIZE_BILINEAR")
def _resize(step: Step) -> list[Value] | None:
    x, size = (each.value for each in step.inputs)
    if x.dtype != step.dtype or x.dtype not in (I8, U8, I16):
        return None
    (real,) = step.run(x.astype(F32))
    if x.dtype == U8:
        return [saturated(ir.floor(real + 0.5), U8)]
    # Signed codes are weighted in 1024ths along each axis, in a type that holds the products.
    y = x.astype(I32 if x.dtype == I8 else F64)
    for axis, new in zip((1, 2), sizes_in(size), strict=True):
        y = _interpolated(y, axis, new, step.attributes["align_corners"], step.attributes["half_pixel_centers"])
    magnitude = (abs(y) + 2**19) // 2**20
    return [ir.where(y < 0, -magnitude, magnitude).astype(x.dtype)]


def _interpolated(x: Value, axis: int, new: ir.Dim, align_corners: bool, half_pixel: bool) -> Value:
    ends = ir.dims.is_less(1, new) * align_corners
    old, steps = ir.constant(x.shape[axis] - ends, I64), ir.constant(ir.dims.maximum(new - ends, 1), I64)
    stride = (1024 * old + steps // 2) // steps
    places = ir.maximum(ir.iota(new) * stride + (stride // 2 - 512 if half_pixel else 0), 0)
    lower, upper = (ir.take(x, ir.minimum(at // 1024, x.shape[axis] - 1), axis) for at in (places, places + 1023))
    share = (places % 1024).astype(x.dtype).reshape(new, *[1] * (x.rank - axis - 1))
    return lower * (1024 - share) + upper * share


_PRODUCTS = {
    "BATCH_MATMUL": (0, 1, None),
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}
"""The positions of the data, the weights and the bias."""


def real_inputs(name: str, inputs: Sequence[Coded | None]) -> list[Value | None]:
    """The real numbers that an operator takes its inputs for, which are not always what their codings say."""
    given = dict(enumerate(inputs))
    data_at, weights_at, bias_at = _PRODUCTS.get(name, (0, None, None))
    data, weights, bias = (None if at is None else given.get(at) for at in (data_at, weights_at, bias_at))
    if data and data.value.dtype in ir.FLOATS and (name in _PRODUCTS or name in STATE_INPUTS):
        given = {at: x and _symmetric(x, name in ("BATCH_MATMUL", "FULLY_CONNECTED")) for at, x in given.items()}
    elif data and weights and weights_at and data.coding and weights.coding:
        if bias and bias_at and bias.value.dtype in (I32, I64):
            given[bias_at] = Coded(bias.value, _coding_of_sums(data.coding, weights.coding, bias.value.dtype))
        # The kernels that take a scale for each channel never read signed weights' zero points.
        by_channel = name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV") or (
            name == "FULLY_CONNECTED" and weights.coding.axis is not None
        )
        if by_channel and weights.value.dtype != U8:
            given[weights_at] = _symmetric(weights)
    elif name not in (*STATE_INPUTS, "DEQUANTIZE", "QUANTIZE"):
        # Elsewhere, LiteRT takes wide integers at face value.
        given = {at: Coded(x.value, None) if x and x.value.dtype in (I32, I64) else x for at, x in given.items()}
    return [x and x.real() for x in given.values()]


def _coding_of_sums(data: Coding, weights: Coding, dtype: DType) -> Coding:
    """A bias is added to the sums of products of codes, so it has their scale whatever the file says."""
    if data.axis is not None or weights.block_size:
        raise UnsupportedError("an integer bias needs one scale for the data, and at most one for each output channel")
    scale = np.asarray(data.scale * weights.scale)
    return Coding(scale, np.zeros(scale.shape, dtype), None if weights.axis is None else 0)
