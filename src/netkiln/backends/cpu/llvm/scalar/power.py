"""C's pow, as exp(y log x) with the logarithm in twice the result's precision."""

from __future__ import annotations

import math
from dataclasses import dataclass

from netkiln.backends.cpu.llvm.scalar import coefficients
from netkiln.backends.cpu.llvm.scalar.exponential import (
    EXP_RANGE,
    LN2,
    exp,
    exponent_and_fraction,
    log,
    multiple_of_ln2,
    with_log_limits,
)
from netkiln.backends.cpu.llvm.scalar.floats import (
    bits_of,
    clamp,
    known,
    polynomial,
    split,
    times_power_of_two,
    to_integral,
)
from netkiln.backends.cpu.llvm.values import F32, F64, Val, fma, intrinsic, select


def power(x: Val, y: Val) -> Val:
    match known(y):
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return select(x == -math.inf, math.inf, abs(intrinsic("sqrt", x)))
    size = exp(y.to(F64) * log(abs(x).to(F64))).to(F32) if x.ty.bits == 32 else _positive_power(abs(x), y)
    whole = to_integral("rint", y) == y
    odd = whole & (to_integral("rint", y * 0.5) != y * 0.5)
    size = select(abs(x) == 1, 1.0, size)
    signed = select(odd & (bits_of(x) < 0), -size, size)
    return select(y == 0, 1.0, select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed))


@dataclass(frozen=True, eq=False)
class _Pair:
    """A number as a float64 and that one's rounding error."""

    high: Val
    low: Val

    def __add__(self, other: _Pair) -> _Pair:
        total = _sum(self.high, other.high)
        return _Pair(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: _Pair) -> _Pair:
        product = _product(self.high, other.high)
        return _Pair(product.high, product.low + fma(self.high, other.low, self.low * other.high))


def _sum(a: Val, b: Val) -> _Pair:
    total = a + b
    from_b = total - a
    return _Pair(total, (a - (total - from_b)) + (b - from_b))


def _product(a: Val, b: Val) -> _Pair:
    (a_high, a_low), (b_high, b_low), product = split(a), split(b), a * b
    return _Pair(product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, a_high * b_high - product))))


def _long_log(x: Val) -> _Pair:
    """The series of `exponential.log`, with its first two terms in pairs."""
    k, (n, f) = x.k, exponent_and_fraction(x)
    divisor = _sum(f, k.const(2.0, x.ty))
    quotient = f / divisor.high
    back = _product(quotient, divisor.high)
    s = _Pair(quotient, (f - back.high - back.low - quotient * divisor.low) / divisor.high)
    square = s * s
    tail = square.high * polynomial(square.high, coefficients.LOG_TAIL[64])
    series = _sum(k.const(1 / 3, x.ty), tail)
    atanh = s + s * square * _Pair(series.high, series.low + 2.0**-54 / 3)
    total = _Pair(n * LN2[64][0], n * LN2[64][1]) + _Pair(atanh.high * 2.0, atanh.low * 2.0)
    total = _sum(total.high, total.low)
    return _Pair(with_log_limits(x, total.high), total.low)


def _positive_power(x: Val, y: Val) -> Val:
    logarithm = _long_log(x)
    exponent = _product(y, logarithm.high)
    high = clamp(exponent.high, *EXP_RANGE[64])
    low = select(high == exponent.high, fma(y, logarithm.low, exponent.low), 0.0)
    n = multiple_of_ln2(high)
    r = _sum(fma(n, -LN2[64][0], high), fma(n, -LN2[64][1], low))
    head = _sum(x.k.const(1.0, x.ty), r.high)
    tail = fma(r.high * r.high, polynomial(r.high, coefficients.EXPM1[64]), fma(r.low, head.high, head.low))
    return times_power_of_two(head.high + tail, n)
