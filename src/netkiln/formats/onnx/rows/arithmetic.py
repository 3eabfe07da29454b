"""Elementwise arithmetic, casts and matrix products."""

import functools

from netkiln import ir
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.table import Row, Source, flag, reads, rows, writes
from netkiln.ir import F64, FLOATS, Value
from netkiln.ir.dtypes import FLOAT8
from netkiln.ir.lazy_dtypes import TypeSet
from netkiln.ops import arithmetic as ops
from netkiln.ops.strings import cast_text

_POWERS_OF_TWO = TypeSet("f8e8m0")

rows(
    *(Row(op.__name__, op) for op in (ir.Abs, ir.Neg, ir.Exp, ir.Log, ir.Sqrt, ir.Sin, ir.Cos, ir.Atan, ir.Tanh)),
    *(Row(op.__name__, op) for op in (ir.Floor, ir.Ceil, ir.Round, ir.Not, ir.MatMul)),
    *(Row(op.__name__, op, since=7) for op in (ir.Add, ir.Sub, ir.Mul, ir.Div)),
    *(Row(op.__name__, op, since=7) for op in (ir.Equal, ir.Less, ir.And, ir.Or, ir.Xor)),
    *(Row(op.__name__, op) for op in (ops.Reciprocal, ops.Sign, ops.Tan, ops.Asin, ops.Acos)),
    *(Row(op.__name__, op) for op in (ops.Sinh, ops.Cosh, ops.Asinh, ops.Acosh, ops.Atanh)),
    *(Row(f"Bitwise{op.__name__}", op, since=18) for op in (ir.Not, ir.And, ir.Or, ir.Xor)),
    Row("LessOrEqual", ir.LessEqual, since=12),
    Row("Expm1", ir.Expm1, since=29),
    Row("Log1p", ir.Log1p, since=29),
    Row("IsNaN", ops.IsNan),
    Row("IsInf", ops.IsInf, detect_negative=flag("negative", 1), detect_positive=flag("positive", 1)),
)
# ONNX Runtime has no Where for these types.
rows(Row("Where", ir.Where), when=lambda node: node.output.dtype not in (ir.BOOL, ir.I16, ir.U16))


@reads("Greater", since=7)
def read_greater(node: Source, a: Value, b: Value) -> Value:
    return ir.Less()(b, a)


@reads("GreaterOrEqual")
def read_greater_or_equal(node: Source, a: Value, b: Value) -> Value:
    return ir.LessEqual()(b, a)


@reads("Erf")
def read_erf(node: Source, x: Value) -> Value:
    return ir.erf(x if x.dtype in FLOATS else x.astype(F64)).astype(x.dtype)


@reads("Pow", since=7)
def read_pow(node: Source, base: Value, exponent: Value) -> Value:
    if base.dtype == exponent.dtype:
        dtype = base.dtype
    elif base.dtype in FLOATS:
        dtype = ir.dtypes.working_type(base.dtype)
    else:
        dtype = F64 if exponent.dtype in FLOATS else ir.I64
    return ir.Pow()(base.astype(dtype), exponent.astype(dtype)).astype(base.dtype)


@reads("Mod")
def read_mod(node: Source, a: Value, b: Value) -> Value:
    return (ir.Rem() if node.choice("fmod", 0, 1) else ir.FloorMod())(a, b)


@reads("BitShift")
def read_bit_shift(node: Source, x: Value, count: Value) -> Value:
    return (ir.ShiftLeft() if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else ir.ShiftRight())(x, count)


@reads("Sum", "Max", "Min")
def read_variadic(node: Source, first: Value, *others: Value) -> Value:
    return functools.reduce({"Sum": ir.Add, "Max": ir.Max, "Min": ir.Min}[node.proto.op_type](), others, first)


@reads("Mean")
def read_mean(node: Source, first: Value, *others: Value) -> Value:
    parts = [x.astype(ir.dtypes.working_type(x.dtype)) for x in (first, *others)]
    return (functools.reduce(ir.Add(), parts) / len(parts)).astype(first.dtype)


def cast(node: Source, x: Value, dtype: ir.DType) -> Value:
    """x in another element type, by the node's `saturate` and `round_mode`."""
    if ir.STRING in (x.dtype, dtype):
        return cast_text(x, dtype)
    saturate = bool(node.attr("saturate", 1))
    if dtype in _POWERS_OF_TWO and x.dtype != dtype:
        return ops.RoundToPowerOfTwo(node.choice("round_mode", "up", "down", "nearest"), saturate)(x)
    if dtype in ir.INTEGERS and ir.dtypes.bit_width(dtype) < 8 and x.dtype in FLOATS:
        # The specification leaves open what is out of range; ONNX's reference gives 0.
        (least, most), x = ir.dtypes.limits(dtype), x.astype(ir.dtypes.working_type(x.dtype))
        x = ir.where((x > least - 1) & (x < most + 1), x, 0)
    if not saturate or dtype not in FLOAT8 or x.dtype == dtype:
        return x.astype(dtype)
    if node.opset < 24 and dtype.name.endswith("fnuz") and x.dtype in FLOATS:
        x = x.astype(ir.dtypes.working_type(x.dtype))
        x = ir.where(ops.IsInf()(x), float("nan"), x)
    return ops.SaturatingCast(dtype)(x)


@reads("Cast", since=6)
def read_cast(node: Source, x: Value) -> Value:
    return cast(node, x, node.dtype("to"))


@reads("CastLike")
def read_cast_like(node: Source, x: Value, like: Value) -> Value:
    return cast(node, x, like.dtype)


@reads("BitCast")
def read_bit_cast(node: Source, x: Value) -> Value:
    return ir.Bitcast(node.dtype("to"))(x)


@reads("Gemm")
def read_gemm(node: Source, a: Value, b: Value, c: Value | None = None) -> Value:
    ir.require_same_dtype("Gemm", a, b, c)
    a = a.swapaxes(-1, -2) if node.attr("transA", 0) and a.rank > 1 else a
    b = b.transpose(1, 0) if node.attr("transB", 0) else b.transpose(0, 1)
    alpha, beta, product = node.attr("alpha", 1.0), node.attr("beta", 1.0), a @ b
    y = product if alpha == 1 else alpha * product
    if c is not None and beta != 0:
        y = (y + (c if beta == 1 else beta * c)).reshape(*product.shape)
    return y.astype(a.dtype)


@writes(ir.Erf, ir.Pow, ir.Max, ir.Min)
def write_namesake(out: Emitter, op: ir.Op, *inputs: Value) -> str:
    return out.op(type(op).__name__, *inputs)


@writes(ir.FloorMod, since=28)
@writes(ir.FloorMod, when=lambda node: node.output.dtype not in FLOATS)
@writes(ir.Rem)
def write_mod(out: Emitter, op: ir.Op, a: Value, b: Value) -> str:
    return out.op("Mod", a, b, fmod=int(isinstance(op, ir.Rem)))


@writes(ir.ShiftLeft, ir.ShiftRight)
def write_bit_shift(out: Emitter, op: ir.Op, x: Value, count: Value) -> str:
    return out.op("BitShift", x, count, direction="LEFT" if isinstance(op, ir.ShiftLeft) else "RIGHT")


@writes(ir.Cast, ops.RoundToPowerOfTwo)
@writes(ops.SaturatingCast, since=24, when=lambda node: node.output.dtype in FLOAT8 - _POWERS_OF_TWO)
def write_cast(out: Emitter, op: ir.Op, x: Value) -> str:
    dtype, saturate, rounding = out.node.output.dtype, isinstance(op, ops.SaturatingCast), "nearest"
    if isinstance(op, ops.RoundToPowerOfTwo):
        saturate, rounding = op.saturate, op.rounding
    out.require("Cast", out.node.output)
    return out.op(
        "Cast",
        x,
        to=dtype,
        saturate=int(saturate) if dtype in FLOAT8 else None,
        round_mode=rounding if dtype in _POWERS_OF_TWO else None,
    )


@writes(ir.Bitcast, since=26)
def write_bit_cast(out: Emitter, op: ir.Bitcast, x: Value) -> str:
    return out.op("BitCast", x, to=op.dtype)
