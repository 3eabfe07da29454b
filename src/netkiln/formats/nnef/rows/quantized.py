"""The quantisers, which round real numbers to a grid, and tract's products of integers."""

import math
from collections.abc import Sequence

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.nnef.rows.elementwise import round_away, tract_type
from netkiln.formats.nnef.rows.products import einsum
from netkiln.formats.nnef.rows.windows import Sliding
from netkiln.formats.nnef.table import chosen, reads
from netkiln.formats.nnef.values import aligned, as_tensor, one_type
from netkiln.ir import F32, F64, I32, Dim, Value
from netkiln.ops.arithmetic import Sign
from netkiln.ops.quantization import IntegerConv, Quantize
from netkiln.ops.shapes import along


def levels(bits: int) -> int:
    if not 1 <= bits <= 32:
        raise ModelError(f"a quantiser cannot have {bits} bits")
    return 1 << bits


def clamped(x: Value, least: ir.Operand, most: ir.Operand) -> Value:
    return ir.maximum(ir.minimum(x, most), least)


@reads()
def min_max_linear_quantize(x: Value, min: object, max: object, bits: int, signed: bool, symmetric: bool) -> Value:
    x, low, high = aligned(*one_type(x, min, max))
    steps = float(levels(bits) - 1 - (signed and symmetric))
    return round_away((clamped(x, low, high) - low) / (high - low) * steps) / steps * (high - low) + low


@reads()
def linear_quantize(x: Value, min: object, max: object, bits: int) -> Value:
    return min_max_linear_quantize(x, min, max, bits, False, False)


@reads()
def zero_point_linear_quantize(
    x: Value, zero_point: object, scale: object, bits: int, signed: bool, symmetric: bool
) -> Value:
    x, zero, step = aligned(*one_type(x, zero_point, scale))
    most = (levels(bits) // 2 if signed else levels(bits)) - 1.0
    least = (-most if symmetric else -most - 1) if signed else 0.0
    return (clamped(round_away(x / step) + zero, least, most) - zero) * step


@reads()
def logarithmic_quantize(x: Value, max: object, bits: int) -> Value:
    x, high = aligned(*one_type(x, max))
    top = ir.ceil(_log2(high))
    return Sign()(x) * 2.0 ** round_away(clamped(_log2(abs(x)), top - (levels(bits) - 1.0), top))


def _log2(x: Value) -> Value:
    """In float64, so that a power of two gives a whole number."""
    return (ir.log(x.astype(F64)) / math.log(2)).astype(x.dtype)


def _require_integers(*operands: Value) -> None:
    if any(x.dtype not in ir.INTEGERS for x in operands):
        raise UnsupportedError("an integer product of tensors that graph.quant describes is not supported")


def _requantized(sums: Value, multiplier: Value, zero_point: Value, type: str) -> Value:
    dtype = tract_type(type)
    if dtype == I32 and ir.scalar_of(multiplier) == 1:
        return sums + zero_point.astype(I32)
    real = F32 if dtype.itemsize == 1 else F64
    return Quantize(dtype)(ir.round_even(sums.astype(real) * multiplier.astype(real)) + zero_point.astype(real), 1.0)


@reads()
def tract_core_einsum_q(
    inputs: tuple[Value, Value],
    expr: str,
    acc: str,
    output: str,
    bias: Value,
    a0: Value,
    a_scale: Value,
    b0: Value,
    b_scale: Value,
    c0: Value,
    c_scale: Value,
) -> Value:
    """The equation also has a term for each parameter, which names the axis that it runs along."""
    _require_integers(*inputs)
    terms, result = expr.split("->")
    left, right, *axes = terms.split(",")

    def placed(parameter: Value, axis: str, term: str) -> Value:
        return parameter.reshape() if parameter.size == 1 else along(term.index(axis), len(term), parameter)

    given = (bias, a0, a_scale, b0, b_scale, c0, c_scale)
    owners = (result, left, result, right, result, result, result)
    bias, a0, a_scale, b0, b_scale, c0, c_scale = (placed(*three) for three in zip(given, axes, owners, strict=True))
    centred = [x.astype(I32) - zero.astype(I32) for x, zero in zip(inputs, (a0, b0), strict=True)]
    sums = einsum(centred, f"{left},{right}->{result}", "i32") + bias.astype(I32)
    return _requantized(sums, a_scale * b_scale / c_scale, c0, output)


@reads()
def tract_core_qconv(
    input: Value,
    filter: Value,
    bias: Value,
    groups: int = 1,
    dilation: Sequence[int] = (),
    stride: Sequence[int] = (),
    padding: Sequence[tuple[Dim, Dim]] = (),
    border: str = "constant",
    a0: object = 0,
    a_scale: object = 1.0,
    b0: object = 0,
    b_scale: object = 1.0,
    c0: object = 0,
    c_scale: object = 1.0,
    output_dt: str = "",
) -> Value:
    """Here `a` is the filter and `b` the input."""
    _require_integers(input, filter)
    chosen("border", border, {"constant": None})

    def per_channel(parameter: object) -> Value:
        return along(1, input.rank, as_tensor(parameter).reshape(-1))

    geometry = Sliding(border, padding, stride, dilation).over(input.shape[2:], filter.shape[2:])
    zeros = as_tensor(b0, input.dtype), as_tensor(a0, filter.dtype)
    sums = IntegerConv(*geometry[1:], groups)(input, filter, *zeros) + per_channel(bias).astype(I32)
    multiplier = per_channel(a_scale) * per_channel(b_scale) / per_channel(c_scale)
    return _requantized(sums, multiplier, per_channel(c0), output_dt)
