"""The simulated machine: its settings, its number formats, and how it rounds and overflows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

import numpy as np

from netkiln import ir
from netkiln.errors import InputError
from netkiln.ir import F64, I8, I16, I64, Array, DType, Value

Rounding: TypeAlias = Literal["half-even", "half-up", "half-away", "floor", "truncate"]
Overflow: TypeAlias = Literal["saturate", "wrap"]

MULTIPLIER_BITS = 15
"""With the widest accumulator, 48 bits, a product by a multiplier still fits 64."""


def _require_among(name: str, value: object, allowed: tuple[object, ...] | range) -> None:
    if value not in allowed:
        shown = f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
        raise InputError(f"{name} must be {shown}, not {value!r}")


@dataclass(frozen=True)
class Widths:
    """The bits of a layer's output and of its weights."""

    activations: int = 8
    weights: int = 8

    def __post_init__(self) -> None:
        _require_among("an activation's width", self.activations, (8, 16))
        _require_among("a weight's width", self.weights, (4, 7, 8, 16))


@dataclass(frozen=True)
class FixedPoint:
    widths: Widths = Widths()
    layers: Mapping[str, Widths] = field(default_factory=dict)
    """Other widths for some layers, by the name of the output tensor or of the source model's node."""
    accumulator_bits: int = 32
    rounding: Rounding = "half-even"
    overflow: Overflow = "saturate"
    power_of_two: bool = False
    """Whether every scale is 1, which makes every rescaling a shift."""
    per_channel: bool = True
    table_bits: int = 8
    """A look-up table has at most 2**table_bits intervals."""

    def __post_init__(self) -> None:
        _require_among("the accumulator's width", self.accumulator_bits, range(8, 49))
        _require_among("the rounding", self.rounding, get_args(Rounding))
        _require_among("the overflow", self.overflow, get_args(Overflow))
        _require_among("a table's width", self.table_bits, range(2, 17))

    def format_for(self, peak: Array | float, bits: int) -> Format:
        """The finest format that holds each peak."""
        mantissa, exponent = np.frexp(bounds(bits)[1] / np.where(np.equal(peak, 0), 1, peak).astype(F64))
        return Format(bits, np.ones_like(mantissa) if self.power_of_two else 2 * mantissa, exponent - 1)

    def shifted(self, x: Value, shift: Array | int) -> Value:
        """x / 2**shift, rounded."""
        counts = np.asarray(shift, I64)
        below_one = (np.int64(1) << counts) - 1
        below_half, half = below_one >> 1, (below_one + 1) >> 1
        match self.rounding:
            case "half-even":
                x = x + below_half + ((x >> counts) & np.minimum(counts, 1))
            case "half-up":
                x = x + half
            case "half-away":
                x = x + ir.where(x < 0, below_half, half)
            case "truncate":
                x = x + ir.where(x < 0, below_one, 0)
        return x >> counts

    def limited(self, x: Value, bits: int) -> tuple[Value, Value]:
        """x brought into a signed word, and how many elements did not fit."""
        least, most = bounds(bits)
        fitted = ((x - least) & (most - least)) + least if self.overflow == "wrap" else clamped(x, least, most)
        return fitted, count(~ir.equal(fitted, x))


@dataclass(frozen=True)
class Format:
    """`real = q / (scale * 2**radix)`, where q is a signed integer of `bits` bits and 1 <= scale < 2."""

    bits: int
    scale: Array
    radix: Array

    @property
    def factor(self) -> Array:
        return np.asarray(np.ldexp(self.scale, self.radix))

    @property
    def dtype(self) -> DType:
        return I8 if self.bits <= 8 else I16

    def encode(self, real: Array) -> Array:
        return nearest(real, self.factor, self.bits).astype(self.dtype)


def bounds(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def nearest(real: Array, factor: Array, bits: int) -> Array:
    """How constants become integers: to the nearest, halves to even, saturating, with NaN as 0."""
    with np.errstate(over="ignore"):
        return np.asarray(np.clip(np.rint(np.nan_to_num(real.astype(F64) * factor)), *bounds(bits)), I64)


def shift_for(ratio: Array, most: int = 62) -> Array:
    """The shift that gives a ratio's multiplier its full width."""
    return np.asarray(np.clip(MULTIPLIER_BITS - np.frexp(ratio)[1], 0, most), I64)


def multiplier_for(ratio: Array, shift: Array) -> Array:
    return np.asarray(np.minimum(np.rint(np.ldexp(ratio, shift)), 2**MULTIPLIER_BITS), I64)


def clamped(x: Value, least: ir.Operand, most: ir.Operand) -> Value:
    return ir.minimum(ir.maximum(x, least), most)


def count(flags: Value) -> Value:
    return flags.astype(I64).sum()
