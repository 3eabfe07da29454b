"""tanh and erf. In float32, where activations spend their time, each is one quotient of polynomials."""

from collections.abc import Sequence

from netkiln.backends.cpu.llvm.scalar import coefficients
from netkiln.backends.cpu.llvm.scalar.exponential import exp, expm1
from netkiln.backends.cpu.llvm.scalar.floats import clamp, copysign, minimum, polynomial
from netkiln.backends.cpu.llvm.values import Val, fma, select


def _saturating(x: Val, quotient: Sequence[Sequence[float]], greatest_square: float) -> Val:
    """Past the fitted range the quotient is held, so the product grows, and is cut to exactly 1."""
    square = minimum(x * x, greatest_square)
    above, below = (polynomial(square, terms) for terms in quotient)
    return clamp(x * above / below, -1.0, 1.0)


def tanh(x: Val) -> Val:
    if x.ty.bits == 32:
        return _saturating(x, coefficients.TANH_QUOTIENT[32], 81.0)
    grown = expm1(minimum(abs(x), 20.0) * 2.0)
    return copysign(grown / (grown + 2.0), x)


def erf(x: Val) -> Val:
    if x.ty.bits == 32:
        return _saturating(x, coefficients.ERF_QUOTIENT[32], 15.0)
    size = minimum(abs(x), 6.0)
    square = size * size
    near = fma(size, polynomial(square, coefficients.ERF[64]), size)
    far = 1.0 - exp(-square) * polynomial((size - 2.0) / (size + 2.0), coefficients.ERFC[64])
    return copysign(select(size < 1, near, far), x)
