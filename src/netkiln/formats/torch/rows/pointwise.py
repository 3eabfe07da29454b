"""Elementwise operators. The export records each result's type, so the operands are simply cast to that."""

import math
import operator
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.formats.torch.table import Row, Scalar, cast, reads, rows
from netkiln.ir import DType, Value
from netkiln.ops import activations as act
from netkiln.ops import arithmetic
from netkiln.ops.arithmetic import atan2, is_negative, truncate
from netkiln.ops.normalization import per_channel


def _in_result_type(function: Row, arity: int) -> Row:
    """The function, with its first arguments as tensors of the result's working type."""

    def row(*args: Any, dtype: DType, **kwargs: Any) -> Any:
        wide = ir.dtypes.working_type(dtype)
        return function(*(None if x is None else cast(x, wide) for x in args[:arity]), *args[arity:], **kwargs)

    return row


def _pointwise(arity: int, table: dict[str, Row]) -> None:
    rows({names: _in_result_type(function, arity) for names, function in table.items()})


def _scaled(x: Value, factor: Scalar) -> Value:
    return x if factor == 1 else x * cast(factor, x.dtype)


def _rounding(function: Row) -> Row:
    return lambda x: function(x) if x.dtype in ir.FLOATS else x


def _divide(a: Value, b: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "floor":
        return truncate(ir.Div()(a, b)) if rounding_mode == "trunc" else a / b
    if a.dtype not in ir.FLOATS:
        return a // b
    rest = ir.Rem()(a, b)  # as in Python, where 1 // 0.1 is 9
    overshoots = ~ir.equal(rest, 0) & ((rest < 0) ^ (b < 0))
    return ir.where(ir.equal(b, 0), a / b, ir.round_even((a - rest) / b) - overshoots.astype(a.dtype))


def _add(a: Value, b: Value, alpha: Scalar = 1) -> Value:
    return a | (b & cast(alpha, ir.BOOL)) if a.dtype == ir.BOOL else a + _scaled(b, alpha)


def _clamp(x: Value, min: "Scalar | None" = None, max: "Scalar | None" = None) -> Value:
    return act.Clip()(x, *(None if bound is None else cast(bound, x.dtype) for bound in (min, max)))


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return ir.where(_scaled(x, beta) > threshold, x, _scaled(act.Softplus()(_scaled(x, beta)), 1 / beta))


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if scale == input_scale == 1:
        return act.Elu(alpha)(x)
    return scale * ir.where(x > 0, x, alpha * ir.expm1(input_scale * x))


_UNARY = (
    *(ir.Abs, ir.Neg, ir.Exp, ir.Expm1, ir.Log, ir.Log1p, ir.Sqrt, ir.Sin, ir.Cos, ir.Atan, ir.Tanh, ir.Erf),
    *(arithmetic.Tan, arithmetic.Asin, arithmetic.Acos, arithmetic.Sinh, arithmetic.Cosh, arithmetic.Asinh),
    *(arithmetic.Acosh, arithmetic.Atanh, arithmetic.Reciprocal, arithmetic.Rsqrt),
    *(act.Relu, act.Sigmoid, act.Silu, act.Mish, act.HardSwish, act.Selu),
)
_pointwise(1, {op.__name__.lower(): op() for op in _UNARY})
_pointwise(
    1,
    {
        "floor": _rounding(ir.floor),
        "ceil": _rounding(ir.ceil),
        "round": _rounding(ir.round_even),
        "trunc": truncate,
        "sign": lambda x: x if x.dtype == ir.BOOL else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
        "round.decimals": lambda x, decimals: ir.round_even(x * 10.0**decimals) / 10.0**decimals,
        "exp2": lambda x: 2**x,
        "erfc": lambda x: 1 - ir.erf(x.astype(ir.F64)),
        "square": lambda x: x * x,
        "log2": lambda x: ir.log(x.astype(ir.F64)) / math.log(2),  # exact on powers of two, once rounded back
        "log10": lambda x: ir.log(x.astype(ir.F64)) / math.log(10),
        "bitwise_not": operator.invert,
        "gelu": lambda x, approximate="none": act.Gelu("tanh" if approximate == "tanh" else "exact")(x),
        "leaky_relu": lambda x, negative_slope=0.01: act.LeakyRelu(negative_slope)(x),
        "prelu": lambda x, weight: act.PRelu()(
            x, cast(weight.reshape() if weight.size == 1 else per_channel(x, weight), x.dtype)
        ),
        "hardsigmoid": act.HardSigmoid(1 / 6, 0.5),
        "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
        "relu6": lambda x: _clamp(x, 0, 6),
        "elu": _elu,
        "softplus": _softplus,
        "clamp clamp.Tensor clip clamp_min clamp_min.Tensor": _clamp,
        "clamp_max clamp_max.Tensor": lambda x, max: _clamp(x, None, max),
        "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: ir.where(mask, cast(value, x.dtype), x),
    },
)
_pointwise(
    2,
    {
        "add.Tensor add.Scalar": _add,
        "sub.Tensor sub.Scalar": lambda a, b, alpha=1: a - _scaled(b, alpha),
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: b - _scaled(a, alpha),
        "mul.Tensor mul.Scalar": lambda a, b: a & b if a.dtype == ir.BOOL else a * b,
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide": lambda a, b: _divide(a, b, rounding_mode="floor"),
        "fmod.Tensor fmod.Scalar": ir.Rem(),
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": operator.mod,
        "pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor": operator.pow,
        "maximum max.other": ir.maximum,
        "minimum min.other": ir.minimum,
        "fmax": lambda a, b: ir.where((a > b) | ~ir.equal(b, b), a, b),
        "fmin": lambda a, b: ir.where((a < b) | ~ir.equal(b, b), a, b),
        "atan2": atan2,
        "hypot": lambda a, b: ir.sqrt(a.astype(ir.F64) * a + b.astype(ir.F64) * b),
        "copysign.Tensor copysign.Scalar": lambda a, b: ir.where(is_negative(b), -abs(a), abs(a)),
        "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": operator.lshift,
        "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": operator.rshift,
        "__lshift__.Tensor __lshift__.Scalar": operator.lshift,
        "__rshift__.Tensor __rshift__.Scalar": operator.rshift,
    },
)
for _name, _op in {"and": ir.And(), "or": ir.Or(), "xor": ir.Xor()}.items():
    _pointwise(2, {f"bitwise_{_name}.{kind} __{_name}__.{kind}": _op for kind in ("Tensor", "Scalar")})
    reads(f"logical_{_name}")(lambda a, b, op=_op: op(a.astype(ir.BOOL), b.astype(ir.BOOL)))

rows(
    {
        "logical_not": lambda x: ~x.astype(ir.BOOL),
        "signbit": is_negative,
        "isnan": lambda x: ~ir.equal(x, x),
        "isinf": lambda x: arithmetic.IsInf()(x if x.dtype in ir.FLOATS else x.astype(ir.F32)),
    }
)


@reads("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def _where(condition: Value, a: Scalar, b: Scalar, *, dtype: DType) -> Value:
    return ir.where(condition.astype(ir.BOOL), cast(a, dtype), cast(b, dtype))


def _promoted(a: Value, b: Scalar) -> list[Value]:
    """PyTorch's rule: the kind decides first, then having axes, then being a tensor."""

    def standing(x: Scalar) -> tuple[int, int, DType]:
        dtype = x.dtype if isinstance(x, Value) else ir.F32 if isinstance(x, float) else ir.as_value(x).dtype
        return (dtype in ir.NUMBERS) + (dtype in ir.FLOATS), 1 + bool(x.rank) if isinstance(x, Value) else 0, dtype

    first, second = standing(a), standing(b)
    dtype = max(first, second, key=lambda item: item[:2])[2]
    if first[:2] == second[:2] and first[2] != second[2]:
        dtype = ir.F32 if {first[2], second[2]} <= ir.NARROW_FLOATS else np.promote_types(first[2], second[2])
    return [cast(a, dtype), cast(b, dtype)]


COMPARISONS: dict[str, Row] = {
    "eq": ir.equal,
    "ne": lambda a, b: ~ir.equal(a, b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
for _name, _compare in COMPARISONS.items():
    reads(f"{_name}.Tensor {_name}.Scalar")(lambda a, b, compare=_compare: compare(*_promoted(a, b)))
