"""Rules that give arithmetic one spelling and drop what does nothing. x + 0 and x * 0 stay: -0 and NaN need them."""

import math

from netkiln import ir
from netkiln.ir import BOOL, FLOATS, INTEGERS, Broadcast, Cast, DType, Reduce, Reshape, Value, dims, sqrt
from netkiln.ir.dtypes import NAMES, TINY_FLOATS, facts_of, limits
from netkiln.ops.activations import Relu
from netkiln.ops.arithmetic import Reciprocal, Rsqrt
from netkiln.ops.reductions import ReduceMean
from netkiln.rewrite.engine import rule
from netkiln.rewrite.patterns import either, maker

_Arithmetic = ir.Add | ir.Sub | ir.Mul | ir.Div | ir.Pow


@rule(lambda x: either(x * 1, x / 1, x**1, ir.Neg()(-x)))
def drop_identity(x: Value) -> Value | None:
    return None if NAMES[x.dtype] == "f8e8m0" else x  # it has no sign, so a negation is NaN


@rule(lambda x, combine, zero: combine(x, zero))
def drop_zero(x: Value, combine: ir.Add | ir.Sub, zero: float) -> Value | None:
    keeps_sign = x.dtype not in FLOATS or (math.copysign(1, zero) < 0) == isinstance(combine, ir.Add)
    return x if zero == 0 and keeps_sign else None


@rule(lambda x, combine, spread, y: combine(x, spread(y)))
def drop_broadcast_of_number(
    x: Value, combine: _Arithmetic, spread: Broadcast, y: Value, matched: Value
) -> Value | None:
    return combine(x, y.reshape()) if ir.scalar_of(y) is not None and x.shape == matched.shape else None


@rule(lambda spread, condition, a, b: ir.where(spread(condition), a, b))
def choose_before_broadcasting(spread: Broadcast, condition: Value, a: Value, b: Value) -> Value | None:
    return None if a.rank or b.rank else spread(ir.where(condition, a, b))


def _is_lossless(source: DType, target: DType) -> bool:
    if source == BOOL:
        return target not in TINY_FLOATS
    if source in FLOATS:
        return target in (ir.F32, ir.F64) and source.itemsize < target.itemsize
    least, most = limits(source)
    if target in INTEGERS:
        return bool(limits(target)[0] <= least and most <= limits(target)[1])
    return target in FLOATS - TINY_FLOATS and max(most, -least) <= 2 ** (facts_of(target).nmant + 1)


@rule(lambda x, first, second: second(first(x)))
def merge_casts(x: Value, first: Cast, second: Cast) -> Value | None:
    # An integer wraps where the float that holds it would saturate.
    same_road = second.dtype == x.dtype or second.dtype not in INTEGERS or x.dtype not in INTEGERS
    return second(x) if _is_lossless(x.dtype, first.dtype) and (same_road or first.dtype in INTEGERS) else None


def _is_never_negative(x: Value, reach: int = 6) -> bool:
    """Whether every element is provably +0, above it, or NaN."""
    node = maker(x)
    if node is None or not reach:
        return False
    match node.op:
        case ir.Constant():
            return (number := ir.scalar_of(x)) is not None and math.copysign(1, number) > 0
        case ir.Abs() | ir.Exp():
            return True
        case ir.Mul() if node.inputs[0] is node.inputs[1]:
            return True
        case ir.Add() | ir.Mul() | ReduceMean() | Reduce("sum") | Reshape():
            return all(_is_never_negative(operand, reach - 1) for operand in node.operands)
    return False


@rule(lambda x, exponent: x**exponent)
def spell_out_power(x: Value, exponent: float) -> Value | None:
    if exponent in (2, 3, 4):
        square = x * x
        return square if exponent == 2 else square * (x if exponent == 3 else square)
    if x.dtype not in FLOATS - TINY_FLOATS or exponent not in (-1, 0.5, -0.5):
        return None
    if exponent == -1:
        return 1 / x
    # pow differs from sqrt at -0 and at -inf.
    root, at_infinity = (sqrt(x), math.inf) if exponent > 0 else (Rsqrt()(x), 0)
    return root if _is_never_negative(x) else ir.where(ir.equal(x, -math.inf), at_infinity, abs(root))


@rule(lambda x: either(1 / sqrt(x), Reciprocal()(sqrt(x))))
def recognise_rsqrt(x: Value) -> Value:
    return Rsqrt()(x)


@rule(lambda x: ir.maximum(x, 0))
def recognise_relu(x: Value) -> Value | None:
    return Relu()(x) if x.dtype in ir.NUMBERS else None


@rule(lambda x, total, count: total(x) / count)
def recognise_mean(x: Value, total: Reduce, count: float) -> Value | None:
    if total.kind != "sum" or x.dtype not in FLOATS or count != dims.product(x.shape[a] for a in x.axes(total.axes)):
        return None
    return ReduceMean(x.axes(total.axes), total.keep_dims)(x)


@rule(lambda x, reduce, reshape: reshape(reduce(x)))
def keep_reduced_axes(x: Value, reduce: Reduce | ReduceMean, reshape: Reshape, matched: Value) -> Value | None:
    kept = tuple(1 if axis in x.axes(reduce.axes) else size for axis, size in enumerate(x.shape))
    return reduce.replace(keep_dims=True)(x) if matched.shape == kept else None
