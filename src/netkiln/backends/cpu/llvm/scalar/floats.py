"""Small steps on float32 and float64, each by the cheapest instructions that the target has."""

import math
import struct
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from netkiln.backends.cpu.llvm.values import I32, Number, Ty, Val, align, by_register, fma, intrinsic, select

_CURRENT_ROUNDING = 4


def is_arm64(x: Val) -> bool:
    return x.k.target.triple.startswith(("aarch64", "arm64"))


def info(x: Val) -> "np.finfo[Any]":
    return np.finfo(f"f{x.ty.bits // 8}")


def known(x: Val) -> float | None:
    """The number in every lane, if the value is a float literal."""
    _, found, digits = x.ref.rstrip(")").partition("0x")
    return struct.unpack(">d", bytes.fromhex(digits))[0] if found and len(digits) == 16 else None


def bits_of(x: Val) -> Val:
    return x.bits_as(Ty("i", x.ty.bits))


def from_bits(bits: Val) -> Val:
    return bits.bits_as(Ty("f", bits.ty.bits))


def is_nan(x: Val) -> Val:
    return x != x


def copysign(magnitude: Number, sign: Val) -> Val:
    return intrinsic("copysign", magnitude, sign)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.k.const(coefficients[-1], x.ty)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _extreme(name: Literal["maximum", "minimum"], first: Number, second: Number) -> Val:
    a, b = align(first, second)
    if is_arm64(a):
        return intrinsic(name, a, b)
    if known(b) is not None:
        a, b = b, a
    # This is x86's instruction, which gives b if either is NaN.
    chosen = select(a > b if name == "maximum" else a < b, a, b)
    constant = known(a)
    return select(is_nan(a), a, chosen) if constant is None or math.isnan(constant) else chosen


def maximum(a: Number, b: Number) -> Val:
    """NaN if either is, as for `minimum` and `clamp`."""
    return _extreme("maximum", a, b)


def minimum(a: Number, b: Number) -> Val:
    return _extreme("minimum", a, b)


def running_extreme(kind: Literal["max", "min"], total: Val, x: Val) -> Val:
    """A step of a reduction: as `maximum` or `minimum`, but sooner ready, and any NaN becomes one of all ones."""
    total, x = align(total, x)
    if is_arm64(x):
        return maximum(total, x) if kind == "max" else minimum(total, x)
    chosen = select(total > x if kind == "max" else total < x, total, x)
    return from_bits(bits_of(chosen) | -(is_nan(total) | is_nan(x)).to(bits_of(x).ty))


def clamp(x: Val, low: float, high: float) -> Val:
    return minimum(maximum(x, low), high)


def to_integral(direction: Literal["floor", "ceil", "rint"], x: Val) -> Val:
    if is_arm64(x) or "sse4.1" in x.k.target.features:
        return intrinsic(direction, x)
    whole = 2.0 ** info(x).nmant
    nearest = copysign(select(abs(x) < whole, abs(x) + whole - whole, x), x)
    if direction == "floor":
        return select(nearest > x, nearest - 1.0, nearest)
    return copysign(select(nearest < x, nearest + 1.0, nearest), x) if direction == "ceil" else nearest


def shifter(x: Val) -> float:
    """Adding this to a small float rounds it to an integer, and leaves that in the sum's low bits."""
    return float(1.5 * 2.0 ** info(x).nmant)


def power_of_two(n: Val) -> Val:
    """2^n, for a whole float among the normal exponents. The one below them gives 0."""
    return from_bits(bits_of(n + (shifter(n) + info(n).maxexp - 1)) << info(n).nmant)


def has_scalef(x: Val) -> bool:
    width = x.ty.bits * x.ty.lanes
    return "avx512vl" in x.k.target.features and (width in (128, 256) or width % 512 == 0)


def times_power_of_two(x: Val, n: Val) -> Val:
    """x * 2^n in one rounding, for x near 1 and a whole float n of nearly twice the exponents' range."""
    k, width = x.k, x.ty.bits * x.ty.lanes
    if has_scalef(x) and width > 512:
        return by_register(times_power_of_two, 512 // x.ty.bits, *align(x, n))
    if has_scalef(x):
        name = f"llvm.x86.avx512.mask.scalef.p{'s' if x.ty.bits == 32 else 'd'}.{width}"
        rounding = [k.const(_CURRENT_ROUNDING, I32)] if width == 512 else []
        return k.call(name, x.ty, x, n, x, k.const(-1, Ty("i", max(x.ty.lanes, 8))), *rounding)
    both = bits_of(n + (shifter(n) + 2 * (info(n).maxexp - 1)))
    half = both >> 1
    return x * from_bits(half << info(n).nmant) * from_bits(both - half << info(n).nmant)


def x86_truncate(x: Val) -> Val | None:
    """Float32 to int32 by x86's instruction, if there is one. NaN and all that does not fit give the least int32."""
    k = x.k
    if x.ty.bits == 32 and x.ty.lanes % 16 == 0 and "avx512f" in k.target.features:
        settings = k.const(0, I32.times(16)), k.const(-1, Ty("i", 16)), k.const(_CURRENT_ROUNDING, I32)
        return by_register(
            lambda part: k.call("llvm.x86.avx512.mask.cvttps2dq.512", I32.times(16), part, *settings), 16, x
        )
    if x.ty.bits == 32 and x.ty.lanes % 8 == 0 and "avx" in k.target.features:
        return by_register(lambda part: k.call("llvm.x86.avx.cvtt.ps2dq.256", I32.times(8), part), 8, x)
    return None


def split(x: Val) -> tuple[Val, Val]:
    """A float64 as the sum of its leading 26 bits and the rest, whose products with short numbers are exact."""
    high = from_bits(bits_of(x) & -(1 << 27))
    return high, x - high
