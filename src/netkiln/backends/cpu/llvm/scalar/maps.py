"""The code for each Map."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar import arithmetic, exponential, floats, power, quantizing, sigmoids, trigonometric
from netkiln.backends.cpu.llvm.scalar.casts import cast
from netkiln.backends.cpu.llvm.scalar.storage import decode, encode, narrowed, storage_type
from netkiln.backends.cpu.llvm.values import I32, Val, align, intrinsic, least, most, select

_Table: TypeAlias = dict[type[ir.Map], Callable[..., Val]]

_ON_ANY: _Table = {
    ir.Neg: operator.neg,
    ir.Abs: operator.abs,
    ir.Add: operator.add,
    ir.Sub: operator.sub,
    ir.Mul: operator.mul,
    ir.Equal: operator.eq,
    ir.Less: operator.lt,
    ir.LessEqual: operator.le,
}
_ON_FLOATS: _Table = _ON_ANY | {
    ir.Exp: exponential.exp,
    exponential.SoftmaxExp: exponential.exp_nonpositive,
    ir.Expm1: exponential.expm1,
    ir.Log: exponential.log,
    ir.Log1p: exponential.log1p,
    ir.Sqrt: partial(intrinsic, "sqrt"),
    ir.Sin: trigonometric.sin,
    ir.Cos: trigonometric.cos,
    ir.Atan: trigonometric.atan,
    ir.Tanh: sigmoids.tanh,
    ir.Erf: sigmoids.erf,
    ir.Floor: partial(floats.to_integral, "floor"),
    ir.Ceil: partial(floats.to_integral, "ceil"),
    ir.Round: partial(floats.to_integral, "rint"),
    ir.Div: operator.truediv,
    ir.Rem: arithmetic.float_remainder,
    ir.Max: floats.maximum,
    ir.Min: floats.minimum,
    ir.Pow: power.power,
}
_ON_INTEGERS: _Table = _ON_ANY | {
    ir.Not: operator.invert,
    ir.And: operator.and_,
    ir.Or: operator.or_,
    ir.Xor: operator.xor,
    ir.Div: arithmetic.divide_integers,
    ir.Rem: arithmetic.integer_remainder,
    ir.Max: lambda a, b: a.k.int(most(a, b)),
    ir.Min: lambda a, b: a.k.int(least(a, b)),
    ir.Pow: arithmetic.integer_power,
    ir.ShiftLeft: arithmetic.shift_left,
    ir.ShiftRight: arithmetic.shift_right,
}


def apply_map(op: ir.Map, dtypes: Sequence[ir.DType], operands: Sequence[Val]) -> Val:
    """Operands and result are in register types, and the result is rounded or wrapped to its element type."""
    match op:
        case ir.Where():
            return select(*operands)
        case ir.Cast():
            return cast(operands[0], dtypes[0], op.dtype)
        case quantizing.ToByte():
            return quantizing.to_byte(operands[0], operands[1], op.dtype)
        case quantizing.FromByte():
            return quantizing.from_byte(*operands)
        case quantizing.WholeToInteger():
            return operands[0].to(I32)
        case ir.Bitcast():
            return decode(encode(operands[0], dtypes[0]).bits_as(storage_type(op.dtype)), op.dtype)
    result = (_ON_FLOATS if dtypes[0] in ir.FLOATS else _ON_INTEGERS)[type(op)](*align(*operands))
    return result if isinstance(op, ir.Max | ir.Min) else narrowed(result, op.result_dtype(*dtypes))
