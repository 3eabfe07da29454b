"""The operations whose machine instructions trap, are undefined for some operands, or call a library."""

import math

from netkiln.backends.cpu.llvm.scalar.floats import bits_of, copysign, from_bits, info, maximum, split, to_integral
from netkiln.backends.cpu.llvm.values import F64, Ty, Val, intrinsic, select


def _safe_divisor(b: Val) -> Val:
    return select((b == 0) | (b == -1) if b.ty.kind == "i" else b == 0, 1, b)


def divide_integers(a: Val, b: Val) -> Val:
    quotient = select(b == 0, 0, a // _safe_divisor(b))
    return select(b == -1, -a, quotient) if b.ty.kind == "i" else quotient


def integer_remainder(a: Val, b: Val) -> Val:
    return a % _safe_divisor(b)


def float_remainder(a: Val, b: Val) -> Val:
    """C's fmod, exactly: long division in float64, some 24 bits of the quotient a step."""
    k, size, divisor = a.k, abs(a).to(F64), abs(b).to(F64)
    least_normal, fraction_mask = float(info(size).tiny), (1 << 52) - 1
    fraction = bits_of(select(divisor < least_normal, divisor * 2.0**52, divisor)) & fraction_mask
    remainder = k.var(select((size < math.inf) & (divisor > 0), size, math.nan))
    with k.forever():
        left = remainder.get()
        unfinished = left >= divisor
        k.leave(~unfinished.any())
        aligned = from_bits(bits_of(left) & ~fraction_mask | fraction) * 2.0**-23
        step = select(left < least_normal, divisor, maximum(aligned, divisor))
        times, (high, low) = to_integral("floor", left / step), split(step)
        rest = left - times * high - times * low
        remainder.set(select(unfinished, select(rest < 0, rest + step, rest), left))
    return copysign(remainder.get().to(a.ty), a)


def integer_power(base: Val, exponent: Val) -> Val:
    k = base.k
    total, square = k.var(k.const(1, base.ty)), k.var(base)
    remaining = k.var(select(exponent < 0, exponent & 1, exponent))
    with k.forever():
        bits, factor = remaining.get(), square.get()
        k.leave(~(bits != 0).any())
        total.set(total.get() * select(bits & 1 != 0, factor, 1))
        square.set(factor * factor)
        remaining.set(bits >> 1)
    return select((exponent < 0) & (abs(base) != 1), 0, total.get())


def _unsigned(x: Val) -> Val:
    return x.to(Ty("u", x.ty.bits))


def shift_left(x: Val, count: Val) -> Val:
    return select(_unsigned(count) < x.ty.bits, x << count, 0)


def shift_right(x: Val, count: Val) -> Val:
    if x.ty.kind == "u":
        return select(count < x.ty.bits, x >> count, 0)
    return x >> intrinsic("umin", count, x.ty.bits - 1)
