"""Arithmetic, logic, activations and casts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.formats import lowerings
from netkiln.formats.nnef.emitter import TRACT_TYPES, Emitter, Spelling, type_name
from netkiln.formats.nnef.table import BOTH, KHRONOS, TRACT, Site, add_row, chosen, lowers, on, reads, writes
from netkiln.formats.nnef.values import MAX_TENSORS, aligned, as_tensor, counted, is_dim, one_type
from netkiln.formats.table import Attr, Row
from netkiln.ir import BOOL, F32, F64, FLOATS, I64, INTEGERS, NUMBERS, DType, Value, dims, equal, where
from netkiln.ir.dtypes import NAMES
from netkiln.ops import activations, arithmetic

EXACT_IN_FLOAT = 2**24
BOOLS, SINGLES = frozenset([BOOL]), frozenset([F32])
GENERIC_TYPES = {"scalar": F32, "integer": I64, "logical": BOOL}
_TRACT_NAMES = {name: dtype for dtype, name in NAMES.items() if dtype in TRACT_TYPES} | {"tdim": I64}


def tract_type(name: str) -> DType:
    return chosen("type", name.lower(), _TRACT_NAMES)


def _reads_unary(name: str, formula: Callable[[Value], Value]) -> None:
    @reads(name)
    def read(x: Value) -> Value:
        return formula(x)


def _reads_binary(name: str, formula: Callable[[Value, Value], Value]) -> None:
    @reads(name)
    def read(x: object, y: object) -> Value:
        return formula(*aligned(*one_type(x, y)))


@reads("min")
def _min(x: object, y: object) -> Any:
    return dims.minimum(x, y) if is_dim(x) and is_dim(y) else ir.minimum(*aligned(*one_type(x, y)))


@reads("max")
def _max(x: object, y: object) -> Any:
    return dims.maximum(x, y) if is_dim(x) and is_dim(y) else ir.maximum(*aligned(*one_type(x, y)))


def round_away(x: Value) -> Value:
    """To the nearest integer, and halves away from zero."""
    return where(equal(abs(x - ir.round_even(x)), 0.5), x + 0.5 * arithmetic.Sign()(x), ir.round_even(x))


_FUNCTIONS: list[type[ir.Op]] = [ir.Exp, ir.Log, ir.Sqrt, ir.Sin, ir.Cos, ir.Atan, ir.Tanh, ir.Floor, ir.Ceil]
_FUNCTIONS += [arithmetic.Tan, arithmetic.Asin, arithmetic.Acos, arithmetic.Sinh, arithmetic.Cosh, arithmetic.Rsqrt]
_FUNCTIONS += [arithmetic.Asinh, arithmetic.Acosh, arithmetic.Atanh, arithmetic.Sign]
_FUNCTIONS += [activations.Relu, activations.Sigmoid, ir.Abs, ir.Neg]
for _op in _FUNCTIONS:
    add_row(Row(_op.name, _op), "x", BOTH, on(FLOATS))
for _op in (ir.Abs, ir.Neg):
    add_row(Row(_op.name, _op), "x", TRACT, on(ir.SIGNED))
_BINARY: dict[str, type[ir.Op]] = {"add": ir.Add, "sub": ir.Sub, "mul": ir.Mul, "div": ir.Div, "pow": ir.Pow}
_BINARY |= {"min": ir.Min, "max": ir.Max, "lt": ir.Less, "le": ir.LessEqual, "eq": ir.Equal}
for _name, _op in _BINARY.items():
    add_row(Row(_name, _op), "x y", KHRONOS, on(FLOATS))
    add_row(Row(_name, _op), "x y", TRACT, on(NUMBERS))
for _op, _inputs in ((ir.Not, "x"), (ir.And, "x y"), (ir.Or, "x y")):
    add_row(Row(_op.name, _op), _inputs, BOTH, on(BOOLS))
    add_row(Row(f"tract_core_bit{_op.name}", _op), _inputs, TRACT)

_SIGNS: dict[str, Any] = {"detect_positive": Attr("positive", True), "detect_negative": Attr("negative", True)}
add_row(Row("tract_core_is_inf", arithmetic.IsInf, **_SIGNS), "input", TRACT, on(SINGLES))
add_row(Row("tract_core_is_nan", arithmetic.IsNan), "x", TRACT, on(SINGLES))
add_row(Row("tract_core_erf", ir.Erf), "x", TRACT, on(SINGLES))
# Their older spellings, which tract no longer reads.
add_row(Row("tract_onnx_isinf", arithmetic.IsInf, **_SIGNS), "input")
add_row(Row("tract_onnx_is_nan", arithmetic.IsNan), "x")
add_row(Row("tract_onnx_erf", ir.Erf), "x")

add_row(Row("tract_core_xor", ir.Xor), "x y", TRACT, on(BOOLS))
add_row(Row("tract_core_bitxor", ir.Xor), "x y", TRACT)
add_row(Row("tract_shl", ir.ShiftLeft), "x y")
add_row(Row("tract_shr", ir.ShiftRight), "x y")
add_row(Row("tract_core_round_even", ir.Round), "x", TRACT)
add_row(Row("tract_core_hard_swish", activations.HardSwish), "x", TRACT, on(SINGLES))
add_row(Row("tract_core_silu", activations.Silu), "x", TRACT, on(SINGLES))
add_row(Row("tract_transformers_silu", activations.Silu), "x")
add_row(Row("silu", activations.Silu), "x", KHRONOS)
add_row(Row("gelu", activations.Gelu, fixed={"mode": "sigmoid"}), "x", KHRONOS)
add_row(Row("rcp", arithmetic.Reciprocal), "x", KHRONOS)
add_row(Row("recip", arithmetic.Reciprocal), "x", TRACT)
add_row(Row("softplus", activations.Softplus), "x")
add_row(Row("prelu", activations.PRelu), "x alpha")
add_row(Row("leaky_relu", activations.LeakyRelu, alpha=Attr("slope")), "x", BOTH, on(SINGLES))
add_row(Row("elu", activations.Elu, alpha=Attr("alpha", 1.0)), "x", KHRONOS)
_SELU: dict[str, Any] = {
    "alpha": Attr("alpha", activations.Selu.alpha),
    "lambda": Attr("gamma", activations.Selu.gamma),
}
add_row(Row("selu", activations.Selu, **_SELU), "x", KHRONOS)

_reads_binary("gt", lambda x, y: x > y)
_reads_binary("ge", lambda x, y: x >= y)
_reads_binary("ne", lambda x, y: ~equal(x, y))
_reads_unary("copy", lambda x: x)
_reads_unary("round", round_away)
_reads_unary("sqr", lambda x: x * x)
_reads_unary("square", lambda x: x * x)
_reads_unary("rsqr", lambda x: 1 / (x * x))
_reads_unary("log2", lambda x: ir.log(x) / math.log(2))


@reads()
def select(condition: Value, true_value: object, false_value: object) -> object:
    if true_value is false_value and not condition.rank:
        return true_value
    return where(*aligned(condition, *one_type(true_value, false_value)))


@writes(BOTH, ir.Where)
def _write_select(out: Emitter, op: ir.Where, *inputs: Value) -> Spelling:
    # Khronos' interpreter crashes on a scalar among operands that broadcast.
    rank = out.results[0].rank
    return out.call("select", *(out.aligned(*inputs) if out.tract else [out.lifted(x, rank) for x in inputs]))


@reads()
def clamp(x: object, a: object, b: object) -> Value:
    value, low, high = aligned(*one_type(x, a, b))
    return activations.Clip()(value, low, high) if _in_order(low, high) else ir.maximum(ir.minimum(value, high), low)


def _in_order(*bounds: Value | None) -> bool:
    """Whether two bounds are known not to cross, since that is where clamp and Clip differ."""
    numbers = [ir.scalar_of(bound) for bound in bounds if bound is not None]
    return len(numbers) == 2 and None not in numbers and numbers[0] <= numbers[1]


@writes(TRACT, activations.Clip, when=lambda node: node.output.dtype == F32 and _in_order(*node.inputs[1:]))
def _write_clamp(out: Emitter, op: activations.Clip, *inputs: Value) -> Spelling:
    return out.call("clamp", *out.aligned(*inputs))


@reads()
def softabs(x: Value, epsilon: float) -> Value:
    return ir.sqrt(x * x + epsilon)


@reads()
def add_n(x: list[object]) -> Value:
    first, *others = aligned(*one_type(*x or [[0.0]]))
    return sum(others, first)


@reads()
def copy_n(x: Value, times: int) -> list[Value]:
    return [x] * counted(times, MAX_TENSORS)


@reads()
def tract_core_pow_const(input: Value, exponent: float) -> Value:
    return input ** as_tensor(exponent, input.dtype)


@reads("tract_core_gelu_approx", "tract_transformers_gelu_approx")
def _gelu_approx(input: Value, fast_impl: bool = False) -> Value:
    if fast_impl:  # squares where the formula cubes
        return 0.5 * input * (1 + ir.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input * input)))
    return activations.Gelu("tanh")(input)


@writes(TRACT, activations.Gelu, when=lambda node: node.op.mode == "tanh" and node.output.dtype == F32)
def _write_gelu(out: Emitter, op: activations.Gelu, x: Value) -> Spelling:
    return out.call("tract_core_gelu_approx", x, fast_impl=False)


@reads()
def cast(site: Site, input: Value) -> Value:
    return input.astype(chosen("type", site.generic or type_name(input.dtype), GENERIC_TYPES))


@reads()
def tract_core_cast(input: object, to: str) -> Value:
    return as_tensor(input, tract_type(to))


@writes(BOTH, ir.Cast)
def _write_cast(out: Emitter, op: ir.Cast, x: Value) -> Spelling:
    return out.cast(x, op.dtype)


lowers(BOTH, ir.Expm1)(lowerings.expm1_by_tanh)
lowers(BOTH, ir.Log1p)(lowerings.log1p_by_log)


@lowers(BOTH, ir.Erf)
def _erf(op: ir.Op, x: Value) -> Value | None:
    """Formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7."""
    if x.dtype != F32:
        return None if x.dtype == F64 else ir.erf(x.astype(F32)).astype(x.dtype)
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return arithmetic.Sign()(x) * (1 - series * ir.exp(-(x * x)))


@lowers(KHRONOS, ir.Round)
def _round(op: ir.Op, x: Value) -> Value:
    below = ir.floor(x)
    odd = ~equal(2 * ir.floor(0.5 * below), below)
    return where((x - below > 0.5) | (equal(x - below, 0.5) & odd), below + 1, below)


@lowers(BOTH, ir.Rem)
def _remainder(op: ir.Op, a: Value, b: Value) -> Value:
    if a.dtype in INTEGERS:
        divisor = where(equal(b, 0), 1, b)
        return a - ir.Div()(a, divisor) * divisor
    if a.dtype != F64:  # the quotient's integer part then multiplies back exactly, up to 2 ** 29
        return op(a.astype(F64), b.astype(F64)).astype(a.dtype)
    rest = abs(a) - ir.floor(abs(a / b)) * abs(b)
    rest = where(rest < 0, rest + abs(b), rest)
    return where(abs(a) < abs(b), a, where(a < 0, -rest, rest))


@lowers(TRACT, ir.ShiftLeft, ir.ShiftRight)
def _shift(op: ir.Op, x: Value, count: Value) -> Value | None:
    """As a product or a quotient, since tract's shifts take their count modulo the width."""
    if x.dtype not in INTEGERS & TRACT_TYPES:
        return None
    width, left = 8 * x.dtype.itemsize, isinstance(op, ir.ShiftLeft)
    usable = width if left or x.dtype in ir.UNSIGNED else width - 1
    within = (count >= 0) & (count < usable)
    powers = np.array([1 << at for at in range(usable)], np.uint64).astype(x.dtype)
    power = ir.take(powers, where(within, count, 0).astype(I64))
    if left or x.dtype in ir.UNSIGNED:
        return where(within, x * power if left else ir.Div()(x, power), 0)
    return where(within, x // power, -(x < 0).astype(x.dtype))


@lowers(BOTH, ir.Max, ir.Min, ir.Equal, ir.Less, ir.LessEqual, ir.Xor)
def _on_bools(op: ir.Op, a: Value, b: Value) -> Value | None:
    formulas: dict[type[ir.Op], Callable[[], Value]] = {
        ir.Max: lambda: a | b,
        ir.Min: lambda: a & b,
        ir.Equal: lambda: ~(a ^ b),
        ir.Less: lambda: ~a & b,
        ir.LessEqual: lambda: ~a | b,
        ir.Xor: lambda: (a | b) & ~(a & b),
    }
    return formulas[type(op)]() if a.dtype == BOOL else None


@lowers(KHRONOS, ir.Equal, ir.Less, ir.LessEqual)
def _compare_as_floats(op: ir.Op, *operands: Value) -> Value | None:
    """Exact against a constant that float32 holds, along with its neighbours."""
    if operands[0].dtype in INTEGERS and any(
        x.is_constant and (abs(x.constant() * 1.0) < EXACT_IN_FLOAT).all() for x in operands
    ):
        return op(*(x.astype(F32) for x in operands))
    return None


@lowers(TRACT, ir.Abs, ir.Neg)
def _on_unsigned(op: ir.Op, x: Value) -> Value | None:
    return None if x.dtype not in ir.UNSIGNED else x if isinstance(op, ir.Abs) else 0 - x
