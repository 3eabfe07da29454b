"""How each element type lies in memory and in registers, and the way between the two."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.floats import bits_of, from_bits, is_arm64, is_nan
from netkiln.backends.cpu.llvm.values import BIT, F16, F32, I32, I64, U8, U16, U32, Ty, Val, select
from netkiln.ir.dtypes import NAMES, DType, bit_width, facts_of, working_type

_FRACTION_BITS, _BIAS = 23, 127


def storage_type(dtype: DType) -> Ty:
    """The type in memory. A string is a handle."""
    if dtype == ir.BOOL or dtype in ir.NARROW_FLOATS:
        return Ty("u", 8 * dtype.itemsize)
    return register_type(dtype)


@cache
def register_type(dtype: DType) -> Ty:
    """The type that arithmetic is done in."""
    if dtype in (ir.BOOL, ir.STRING):
        return BIT if dtype == ir.BOOL else I64
    return Ty("f" if dtype in ir.FLOATS else "i" if dtype in ir.SIGNED else "u", 8 * working_type(dtype).itemsize)


def decode(stored: Val, dtype: DType) -> Val:
    if dtype == ir.BOOL:
        return stored != 0
    if NAMES[dtype] == "bf16":
        return from_bits(stored.to(U32) << 16)
    if dtype == ir.F16 and _converts_halves(stored):
        return stored.bits_as(F16).to(F32)
    if NAMES[dtype] == "f8e8m0":
        power = from_bits(stored.to(U32) << _FRACTION_BITS)
        return select(stored == 255, math.nan, select(stored == 0, 2.0**-_BIAS, power))
    if dtype in ir.NARROW_FLOATS:
        return _decode_float(stored.to(I32), _layout(dtype))
    spare = _spare_bits(dtype)
    return stored << spare >> spare if spare else stored


def encode(value: Val, dtype: DType) -> Val:
    """Floats round to the nearest, and halves to even; integers wrap."""
    if dtype == ir.BOOL:
        return value.to(U8)
    if NAMES[dtype] == "bf16":
        bits = value.bits_as(U32)
        return select(is_nan(value), bits >> 16 | 0x40, _shift_to_nearest(bits, 16)).to(U16)
    if dtype == ir.F16 and _converts_halves(value):
        return value.to(F16).bits_as(U16)
    if NAMES[dtype] == "f8e8m0":
        return _encode_power_of_two(value).to(U8)
    if dtype in ir.NARROW_FLOATS:
        return _encode_float(value, _layout(dtype)).to(storage_type(dtype))
    spare = _spare_bits(dtype)
    return value & 0xFF >> spare if spare else value


def narrowed(value: Val, dtype: DType) -> Val:
    """A value of the register type, rounded or wrapped to one that the element type has."""
    return value if working_type(dtype) == dtype else decode(encode(value, dtype), dtype)


def _spare_bits(dtype: DType) -> int:
    return 8 * dtype.itemsize - bit_width(dtype)


def _converts_halves(x: Val) -> bool:
    return is_arm64(x) or "f16c" in x.k.target.features


def _shift_to_nearest(bits: Val, count: int) -> Val:
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


class _Layout(NamedTuple):
    """A narrow float type with a sign, an exponent and a fraction. The last four fields are codes."""

    fraction_bits: int
    least_exponent: int
    has_infinity: bool
    has_negative_zero: bool
    sign: int
    greatest: int
    overflow: int
    nan: int

    @property
    def rebias(self) -> int:
        """What a normal code lacks of float32's exponent."""
        return self.least_exponent + _BIAS - 1 << self.fraction_bits


@cache
def _layout(dtype: DType) -> _Layout:
    facts = facts_of(dtype)
    samples = np.array([facts.max, math.inf, math.nan, -0.0], np.float32).astype(dtype)
    greatest, overflow, nan, negative_zero = samples.view(f"u{dtype.itemsize}").tolist()
    has_infinity, sign = math.isinf(samples[1]), 1 << facts.bits - 1
    return _Layout(facts.nmant, facts.minexp, has_infinity, negative_zero != 0, sign, greatest, overflow, nan)


def _decode_float(code: Val, layout: _Layout) -> Val:
    size = code & layout.sign - 1
    normal = from_bits(size + layout.rebias << _FRACTION_BITS - layout.fraction_bits)
    subnormal = size.to(F32) * 2.0 ** (layout.least_exponent - layout.fraction_bits)
    value = select(size < 1 << layout.fraction_bits, subnormal, normal)
    if not layout.has_negative_zero:
        value = select(code == layout.nan, math.nan, value)
    elif layout.overflow > layout.greatest:
        value = select(size > layout.greatest, math.nan, value)
    if layout.has_infinity:
        value = select(size == layout.overflow, math.inf, value)
    return select(code >= layout.sign, -value, value)


def _encode_float(value: Val, layout: _Layout) -> Val:
    size = abs(value)
    normal = _shift_to_nearest(bits_of(size), _FRACTION_BITS - layout.fraction_bits) - layout.rebias
    # The last place of this float32 is worth the least subnormal, so adding it rounds as needed.
    anchor = layout.least_exponent - layout.fraction_bits + _FRACTION_BITS
    subnormal = bits_of(size + 2.0**anchor) - (anchor + _BIAS << _FRACTION_BITS)
    code = select(size < 2.0**layout.least_exponent, subnormal, normal)
    code = select(is_nan(value), layout.nan, select(code > layout.greatest, layout.overflow, code))
    negative = bits_of(value) < 0
    return select(negative if layout.has_negative_zero else negative & (code != 0), code | layout.sign, code)


def _encode_power_of_two(value: Val) -> Val:
    """Halves round up; zero and negative numbers are NaN."""
    bits, half = bits_of(value), 1 << _FRACTION_BITS - 1
    code = select(bits < half + half // 2, 0, bits + half >> _FRACTION_BITS)
    return select((bits > 0) & (value < math.inf), code, 255)
