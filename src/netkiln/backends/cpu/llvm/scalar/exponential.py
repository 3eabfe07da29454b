"""exp, log and their neighbours."""

import math

import numpy as np

from netkiln.backends.cpu.llvm.scalar import coefficients
from netkiln.backends.cpu.llvm.scalar.floats import (
    bits_of,
    clamp,
    copysign,
    from_bits,
    has_scalef,
    info,
    maximum,
    polynomial,
    power_of_two,
    shifter,
    times_power_of_two,
    to_integral,
)
from netkiln.backends.cpu.llvm.values import I32, Val, fma, select
from netkiln.ir.maps import Unary

LN2 = {32: (0.693145751953125, 1.4286068203094173e-06), 64: (0.6931471803691238, 1.9082149292705877e-10)}
"""ln 2 in two parts, the first so short that its product with any exponent is exact."""

EXP_RANGE = {32: (-104.0, 89.0), 64: (-746.0, 710.0)}
"""Beyond these, exp rounds to zero or overflows."""

_LOG2_E = math.log2(math.e)


class SoftmaxExp(Unary, abstract=True):
    """The exponential of a number up to 0. It is quicker than Exp, and never gives a denormal."""

    on_arrays = np.exp


def multiple_of_ln2(x: Val) -> Val:
    """The whole number nearest to x / ln 2."""
    return fma(x, _LOG2_E, shifter(x)) - shifter(x)


def _reduce(x: Val) -> tuple[Val, Val]:
    """n and r, where x = n ln 2 + r."""
    n, (high, low) = multiple_of_ln2(x), LN2[x.ty.bits]
    return n, fma(n, -low, fma(n, -high, x))


def _small_expm1(r: Val) -> Val:
    return fma(r * r, polynomial(r, coefficients.EXPM1[r.ty.bits]), r)


def exp(x: Val) -> Val:
    n, r = _reduce(clamp(x, *EXP_RANGE[x.ty.bits]))
    return times_power_of_two(polynomial(r, coefficients.EXP[32]) if x.ty.bits == 32 else _small_expm1(r) + 1.0, n)


def exp_nonpositive(x: Val) -> Val:
    """Float32 exp for x <= 0, as softmax needs it: within 2e-7 absolutely, and 0 where it would be subnormal."""
    # Scaling must not underflow even where its result is dropped, since that alone takes a hundred cycles.
    exponent = x * _LOG2_E
    kept = maximum(exponent, -126.0 if has_scalef(x) else -127.0)
    n = to_integral("floor", kept)
    mantissa = polynomial(kept - n, coefficients.EXP2[32])
    if has_scalef(x):
        return select(exponent < -126.0, 0.0, times_power_of_two(mantissa, n))
    return mantissa * power_of_two(n)


def expm1(x: Val) -> Val:
    n, r = _reduce(clamp(x, -40.0, EXP_RANGE[x.ty.bits][1]))
    small = _small_expm1(r)
    # 2^n may overflow where the result does not, so work with its half.
    half = power_of_two(n - 1.0)
    return copysign(select(n == 0, small, fma(half, small, half - 0.5) * 2.0), x)


def exponent_and_fraction(x: Val) -> tuple[Val, Val]:
    """n and f, where a positive x = 2^n (1 + f), and 1 + f is within a factor of sqrt(2) of 1."""
    places = info(x).nmant
    subnormal = x < float(info(x).tiny)
    bits = bits_of(select(subnormal, x * 2.0**places, x))
    least = int(np.array(math.sqrt(0.5), info(x).dtype).view(f"i{x.ty.bits // 8}"))
    exponent = bits - least >> places
    n = exponent.to(I32).to(x.ty)
    return select(subnormal, n - places, n), from_bits(bits - (exponent << places)) - 1.0


def _log(x: Val, correction: Val | None = None) -> Val:
    """log(x), plus a correction too small to add afterwards. log(1 + f) = 2 atanh(s), with s = f / (2 + f)."""
    (n, f), (high, low) = exponent_and_fraction(x), LN2[x.ty.bits]
    s = f / (f + 2.0)
    square = s * s
    least_part = n * low if correction is None else fma(n, low, correction)
    tail = fma(s, fma(square, polynomial(square, coefficients.LOG[x.ty.bits]), -f), least_part)
    return with_log_limits(x, fma(n, high, f + tail))


def with_log_limits(x: Val, logarithm: Val) -> Val:
    """The logarithm where x is positive and finite, and C's result elsewhere."""
    return select(x > 0, select(x < math.inf, logarithm, x), select(x == 0, -math.inf, x.k.const(math.nan, x.ty)))


def log(x: Val) -> Val:
    return _log(x)


def log1p(x: Val) -> Val:
    rounded = x + 1.0
    return copysign(_log(rounded, (x - (rounded - 1.0)) / rounded), x)
