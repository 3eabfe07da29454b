"""Elementwise arithmetic that the scalar primitives do not cover."""

import math
from typing import Literal

from netkiln import ir
from netkiln.ir import F32, F64, FLOATS, NUMBERS, DType, Elementwise, Value, atan, equal, exp, log, log1p, sqrt, where

_HUGE = 1e8  # beyond this, x * x + 1 is x * x even in float64


class FloatFunction(Elementwise, abstract=True):
    dtypes = FLOATS


class Reciprocal(FloatFunction):
    def expand(self, x: Value) -> Value:
        return 1 / x


class Rsqrt(FloatFunction):
    def expand(self, x: Value) -> Value:
        return 1 / sqrt(x)


class IsNan(FloatFunction):
    def expand(self, x: Value) -> Value:
        return ~equal(x, x)


class IsInf(FloatFunction):
    negative: bool = True
    positive: bool = True

    def expand(self, x: Value) -> Value:
        if self.negative and self.positive:
            return equal(abs(x), math.inf)
        if self.negative or self.positive:
            return equal(-x if self.negative else x, math.inf)
        return x < -math.inf  # never


class Sign(Elementwise):
    """-1, 0 or 1; NaN stays NaN."""

    dtypes = NUMBERS

    def expand(self, x: Value) -> Value:
        return ir.minimum(x, 1) if x.dtype in ir.UNSIGNED else where(x > 0, 1, where(x < 0, -1, x))


class Tan(FloatFunction):
    def expand(self, x: Value) -> Value:
        return ir.sin(x) / ir.cos(x)


class Asin(FloatFunction):
    def expand(self, x: Value) -> Value:
        return atan(x / sqrt((1 - x) * (1 + x)))


class Acos(FloatFunction):
    def expand(self, x: Value) -> Value:
        return 2 * atan(sqrt((1 - x) / (1 + x)))


class Sinh(FloatFunction):
    def expand(self, x: Value) -> Value:
        # 2 sinh(x/2) cosh(x/2) overflows only where the result does.
        less_one = ir.expm1(0.5 * abs(x))
        half = less_one + 1
        return _with_sign_of(x, 0.5 * less_one * (1 + 1 / half) * (half + 1 / half))


class Cosh(FloatFunction):
    def expand(self, x: Value) -> Value:
        half = exp(0.5 * abs(x))
        return 0.5 * half * half + 0.5 / (half * half)


class Asinh(FloatFunction):
    def expand(self, x: Value) -> Value:
        a = abs(x)
        return _with_sign_of(x, where(a > _HUGE, log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a)))))


class Acosh(FloatFunction):
    def expand(self, x: Value) -> Value:
        return where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


class Atanh(FloatFunction):
    def expand(self, x: Value) -> Value:
        return 0.5 * (log1p(x) - log1p(-x))


class SaturatingCast(Elementwise):
    """A cast to a narrow float in which whatever is out of range becomes the nearest finite value."""

    dtype: DType

    dtypes = ir.ORDERED
    widens = False

    def expand(self, x: Value) -> Value:
        least, most = ir.dtypes.limits(self.dtype)
        return ir.minimum(ir.maximum(x.astype(F64 if x.dtype == F64 else F32), least), most).astype(self.dtype)


class RoundToPowerOfTwo(Elementwise):
    """The magnitude as an f8e8m0. What is too large becomes NaN, unless it is finite and `saturate` is set."""

    rounding: Literal["up", "down", "nearest"] = "up"
    saturate: bool = True

    dtypes = ir.ORDERED
    widens = False

    def expand(self, x: Value) -> Value:
        magnitude, fraction_bits = abs(x.astype(F64)), 52
        carry = {"up": (1 << fraction_bits) - 1, "nearest": 1 << (fraction_bits - 1), "down": 0}[self.rounding]
        code = ir.maximum(((ir.Bitcast(ir.I64)(magnitude) + carry) >> fraction_bits) - (1023 - 127), 0)
        code = where(magnitude < math.inf, ir.minimum(code, 254 if self.saturate else 255), 255)
        return ir.Bitcast(ir.dtypes.BY_NAME["f8e8m0"])(code.astype(ir.U8))


def truncate(x: Value) -> Value:
    """Rounds towards zero."""
    return where(x < 0, ir.ceil(x), ir.floor(x)) if x.dtype in FLOATS else x


def is_negative(x: Value) -> Value:
    """True of -0.0 too."""
    return (x < 0) | (1 / x < 0)


def atan2(y: Value, x: Value) -> Value:
    # Equal magnitudes are the diagonal, even if they are infinite, or the axis if they are zero.
    angle = atan(where(equal(abs(y), abs(x)), abs(Sign()(y)), abs(y / x)))
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return where(x < 0, -magnitude, magnitude)
