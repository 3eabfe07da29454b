"""Map: the scalar operations, applied elementwise with NumPy's broadcasting.

Narrow types compute in their working type and round or wrap back. docs/numerics.md has the corner cases.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import dims
from netkiln.ir.checks import broadcast_shapes, require_same_dtype
from netkiln.ir.dims import Dim
from netkiln.ir.dtypes import (
    ANY,
    BITS,
    BOOL,
    F64,
    FLOATS,
    INTEGERS,
    NAMES,
    NUMBERS,
    ORDERED,
    STRING,
    UNSIGNED,
    Array,
    DType,
    bit_width,
    convert,
    working_type,
)
from netkiln.ir.op import Op, Operand, Primitive
from netkiln.ir.types import TensorType
from netkiln.ir.value import Value, promote


class Elementwise(Op, abstract=True):
    """An operator whose every output element depends on the matching input elements alone."""

    widens = True


class Map(Primitive, abstract=True):
    arity: ClassVar[int] = 1
    on_arrays: ClassVar[Any]
    on_dims: ClassVar[Any] = None

    def result_dtype(self, *operands: DType) -> DType:
        return operands[0]

    def infer(self, *inputs: Value) -> TensorType:
        if len(inputs) != self.arity:
            raise ModelError(f"{self.name} takes {self.arity} inputs, not {len(inputs)}")
        require_same_dtype(self.name, *inputs[-2:])
        return TensorType(self.result_dtype(*[x.dtype for x in inputs]), broadcast_shapes(*[x.shape for x in inputs]))

    def evaluate(self, *arrays: Array) -> Array:
        result = type(self).on_arrays(*(convert(x, working_type(x.dtype)) for x in arrays))
        dtype = self.result_dtype(*(x.dtype for x in arrays))
        return convert(np.asarray(result, STRING if dtype == STRING else None), dtype)

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        function = type(self).on_dims
        return function and np.asarray(np.frompyfunc(function, self.arity, 1)(*inputs), object)


class Unary(Map, abstract=True):
    dtypes = FLOATS


class Binary(Map, abstract=True):
    arity = 2
    dtypes = NUMBERS


class Comparison(Binary, abstract=True):
    dtypes = ORDERED

    def result_dtype(self, *operands: DType) -> DType:
        return BOOL


class Exp(Unary):
    on_arrays = np.exp


class Expm1(Unary):
    on_arrays = np.expm1


class Log(Unary):
    on_arrays = np.log


class Log1p(Unary):
    on_arrays = np.log1p


class Sqrt(Unary):
    on_arrays = np.sqrt


class Sin(Unary):
    on_arrays = np.sin


class Cos(Unary):
    on_arrays = np.cos


class Atan(Unary):
    on_arrays = np.arctan


class Tanh(Unary):
    on_arrays = np.tanh


class Erf(Unary):
    on_arrays = np.vectorize(math.erf, otypes=[F64])


class Floor(Unary):
    on_arrays = np.floor


class Ceil(Unary):
    on_arrays = np.ceil


class Round(Unary):
    """To the nearest integer, and halves to the even one."""

    on_arrays = np.rint


class Neg(Unary):
    dtypes = NUMBERS
    on_arrays, on_dims = np.negative, operator.neg


class Abs(Unary):
    dtypes = NUMBERS
    on_arrays, on_dims = np.abs, lambda a: dims.maximum(a, -a)


class Not(Unary):
    """Logical on bools and bitwise on integers, as And, Or and Xor are."""

    dtypes = BITS
    on_arrays, on_dims = np.invert, lambda a: 1 - a


class Add(Binary):
    on_arrays, on_dims = np.add, operator.add


class Sub(Binary):
    on_arrays, on_dims = np.subtract, operator.sub


class Mul(Binary):
    on_arrays, on_dims = np.multiply, operator.mul


def _truncating_dims(a: Dim, b: Dim) -> Dim:
    signs = (1 - 2 * dims.is_less(a, 0)) * (1 - 2 * dims.is_less(b, 0))
    return signs * dims.floordiv(dims.maximum(a, -a), dims.maximum(b, -b))


class Div(Binary):
    """Integers round towards zero, and give 0 when divided by zero."""

    on_arrays = staticmethod(lambda a, b: a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b)
    on_dims = _truncating_dims


class Rem(Binary):
    """C's remainder, with the dividend's sign. An integer's remainder by zero is 0."""

    on_arrays, on_dims = np.fmod, lambda a, b: (a - _truncating_dims(a, b) * b) * (1 - dims.is_equal(b, 0))


class Max(Binary):
    """NaN if either operand is NaN, as for Min."""

    dtypes = ORDERED
    on_arrays, on_dims = np.maximum, dims.maximum


class Min(Binary):
    dtypes = ORDERED
    on_arrays, on_dims = np.minimum, dims.minimum


def _power(a: Array, b: Array) -> Any:
    if a.dtype in FLOATS:
        return np.float_power(a.astype(F64), b.astype(F64))  # np.power takes a lone 0.5 as sqrt, which differs at -inf
    magnitude = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), a.dtype.type(0), magnitude)


class Pow(Binary):
    """C's pow on floats. Integers wrap; a negative exponent gives 0 unless the base is 1 or -1."""

    on_arrays = _power


class And(Binary):
    dtypes = BITS
    on_arrays, on_dims = np.bitwise_and, dims.minimum


class Or(Binary):
    dtypes = BITS
    on_arrays, on_dims = np.bitwise_or, dims.maximum


class Xor(Binary):
    dtypes = BITS
    on_arrays = np.bitwise_xor


class ShiftLeft(Binary):
    """A negative count, or one of the type's width or more, shifts every bit out; so too for ShiftRight."""

    dtypes = INTEGERS
    on_arrays = np.left_shift


class ShiftRight(Binary):
    """Arithmetic on signed types."""

    dtypes = INTEGERS
    on_arrays = np.right_shift


class Equal(Comparison):
    dtypes = ANY
    on_arrays, on_dims = np.equal, dims.is_equal


class Less(Comparison):
    on_arrays, on_dims = np.less, dims.is_less


class LessEqual(Comparison):
    on_arrays, on_dims = np.less_equal, lambda a, b: 1 - dims.is_less(b, a)


class Where(Map):
    arity = 3
    dtypes = frozenset([BOOL])
    on_arrays, on_dims = np.where, dims.select

    def result_dtype(self, *operands: DType) -> DType:
        return operands[1]


class Cast(Map):
    """See `dtypes.convert`. Floats round to the nearest, and overflow as ml_dtypes' do."""

    dtype: DType

    dtypes = ANY

    def simplify(self, *inputs: Value) -> Value | None:
        return inputs[0] if inputs[0].dtype == self.dtype else None

    def result_dtype(self, *operands: DType) -> DType:
        if self.dtype not in ORDERED or operands[0] == STRING:
            raise ModelError(f"cast cannot turn {NAMES[operands[0]]} into {NAMES.get(self.dtype, self.dtype)}")
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return convert(arrays[0], self.dtype)

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        if self.dtype == BOOL:
            return np.asarray(np.frompyfunc(lambda a: 1 - dims.is_equal(a, 0), 1, 1)(inputs[0]), object)
        return inputs[0]


class Bitcast(Map):
    """The same bits as another type of the same width."""

    dtype: DType

    dtypes = ORDERED

    def result_dtype(self, *operands: DType) -> DType:
        if self.dtype not in ORDERED or bit_width(self.dtype) != bit_width(operands[0]):
            raise ModelError(f"{NAMES[operands[0]]} and {NAMES.get(self.dtype, self.dtype)} differ in width")
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].view(np.uint8) != 0 if self.dtype == BOOL else arrays[0].view(self.dtype)


def _rounds_past(remainder: Value, divisor: Value) -> Value:
    return ~equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


class FloorDiv(Elementwise):
    """Division that rounds down."""

    dtypes = NUMBERS

    def expand(self, a: Value, b: Value) -> Value:
        quotient = Div()(a, b)
        if a.dtype in FLOATS:
            return floor(quotient)
        return quotient if a.dtype in UNSIGNED else quotient - _rounds_past(Rem()(a, b), b).astype(a.dtype)


class FloorMod(Elementwise):
    """The remainder with the divisor's sign."""

    dtypes = NUMBERS

    def expand(self, a: Value, b: Value) -> Value:
        remainder = Rem()(a, b)
        return remainder if a.dtype in UNSIGNED else where(_rounds_past(remainder, b), remainder + b, remainder)


def _promoting(op: Op) -> Callable[[Operand, Operand], Value]:
    return lambda a, b: op(*promote(a, b))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """Where both choices are Python numbers, the result is int64 or float64."""
    with ir.builder_for((condition, a, b)):
        return Where()(*promote(condition), *promote(a, b))


exp, expm1, log, log1p, sqrt, tanh, erf = Exp(), Expm1(), Log(), Log1p(), Sqrt(), Tanh(), Erf()
sin, cos, atan, floor, ceil, round_even = Sin(), Cos(), Atan(), Floor(), Ceil(), Round()
equal, maximum, minimum = _promoting(Equal()), _promoting(Max()), _promoting(Min())
