"""sin, cos and atan."""

import math

from netkiln.backends.cpu.llvm.scalar import coefficients
from netkiln.backends.cpu.llvm.scalar.floats import bits_of, copysign, from_bits, info, polynomial, shifter
from netkiln.backends.cpu.llvm.values import F64, I64, U8, U64, Ptr, Ty, Val, fma, select

_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
"""The first two parts have 33 bits, so their products with a count below `_LARGE` are exact."""
_LARGE = 2.0**20
_WINDOW = Ty("u", 192)


def sin(x: Val) -> Val:
    return from_bits(bits_of(_sine(abs(x), 0)) ^ bits_of(copysign(0.0, x)))


def cos(x: Val) -> Val:
    return _sine(abs(x), 1)


def _sine(x: Val, quarter_turns: int) -> Val:
    """The sine of x >= 0 plus some quarter turns."""
    count, rest = _reduce(x.to(F64))
    quadrant, r = count.to(Ty("i", x.ty.bits)) + quarter_turns, rest.to(x.ty)
    square = r * r
    sine = fma(r * square, polynomial(square, coefficients.SIN[x.ty.bits]), r)
    cosine = fma(square, polynomial(square, coefficients.COS[x.ty.bits]), 1.0)
    value = select(quadrant & 1 == 0, sine, cosine)
    return select(quadrant & 2 == 0, value, -value)


def _reduce(x: Val) -> tuple[Val, Val]:
    """The nearest count of quarter turns, of which the last two bits are right, and the angle that is left."""
    k, lanes = x.k, x.ty.lanes
    shifted = fma(x, 2 / math.pi, shifter(x))
    n, r = shifted - shifter(x), x
    for part in _HALF_PI:
        r = fma(n, -part, r)
    count, rest = k.var(bits_of(shifted)), k.var(r)
    large = (x >= _LARGE) & (x < math.inf)
    with k.when(large.any()):
        counts, angles = k.stack(I64, lanes), k.stack(F64, lanes)
        angles.store(select(large, x, _LARGE))
        with k.loop(lanes) as lane:
            counts[lane], angles[lane] = _reduce_large(angles[lane])
        count.set(select(large, counts.load(lanes), count.get()))
        rest.set(select(large, angles.load(lanes), r))
    return count.get(), rest.get()


def _reduce_large(x: Val) -> tuple[Val, Val]:
    """Payne and Hanek's method: multiply by just those bits of 2 / pi that land near the binary point."""
    k, bits, digits = x.k, bits_of(x), coefficients.TWO_OVER_PI
    table = Ptr(k.address_of(k.module.data(digits.to_bytes(160, "little"))), U8)
    mantissa, exponent = bits & (1 << 52) - 1 | 1 << 52, (bits >> 52) - 1075
    point = _WINDOW.bits - 2
    skipped = digits.bit_length() - point - exponent
    window = (table + (skipped + 7 >> 3)).load(_WINDOW.bits // 8).bits_as(_WINDOW)
    turns = window * (mantissa << (-skipped & 7)).to(U64).to(_WINDOW)
    high, low = (turns >> point - 64).to(I64), (turns >> point - 128).to(U64)
    fraction = fma(low.to(F64), 2.0**-64, high.to(F64))
    return (turns >> point).to(I64) + (high < 0).to(I64), fraction * (math.pi * 2.0**-65)


def atan(x: Val) -> Val:
    size = abs(x)
    r = select(size > 1, 1.0 / size, size)
    square = r * r
    angle = fma(r * square, polynomial(square, coefficients.ATAN[x.ty.bits]), r)
    half_pi = float(info(x).dtype.type(math.pi / 2))
    complement = half_pi - angle + (_HALF_PI[0] - half_pi + _HALF_PI[1])
    return copysign(select(size > 1, complement, angle), x)
