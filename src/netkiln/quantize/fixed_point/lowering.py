"""Builds each layer of the simulated machine from integer operators."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from netkiln import ir
from netkiln.ir import F64, I8, I64, Array, Dim, Expr, Value
from netkiln.ir.dtypes import convert
from netkiln.ops.activations import Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.quantization import IntegerConv, IntegerMatMul
from netkiln.quantize.fixed_point import arithmetic
from netkiln.quantize.fixed_point.arithmetic import FixedPoint, Format, Widths, clamped, count, nearest
from netkiln.quantize.fixed_point.steps import Kind, Step, is_float

_ALIGNED_SHIFT = 32
_WIDE_CONSTANT_BITS = 52
_DEEPEST_BYTE_PRODUCT = 2**17 - 1
"""Up to this many products of two bytes cannot overflow 32 bits."""


@dataclass
class Fixed:
    """A float tensor of the model as the machine holds it."""

    q: Value
    format: Format
    counters: dict[str, Value] = field(default_factory=dict)
    """How many elements overflowed, in the output or in the accumulator."""
    constants: dict[str, Array] = field(default_factory=dict)
    """What the layer that made it must be loaded with."""


def enter(x: Value, format: Format) -> Fixed:
    """A host's conversion, which rounds and saturates as for constants."""
    steps = ir.round_even(x.astype(F64) * format.factor)
    fitted = clamped(steps, *arithmetic.bounds(format.bits))
    return Fixed(fitted.astype(format.dtype), format, {"saturated": count(~ir.equal(fitted, steps))})


def converted(x: Fixed | Array, format: Format, settings: FixedPoint) -> Fixed:
    """A tensor or a constant in another format. A tensor that has that format already keeps its integers."""
    if not isinstance(x, Fixed):
        q = format.encode(convert(x, F64))
        return Fixed(ir.constant(q), format, constants={"operand": q})
    ratio = format.factor / x.format.factor
    shift = arithmetic.shift_for(ratio)
    multiplier = arithmetic.multiplier_for(ratio, shift)
    y, saturated = settings.limited(settings.shifted(x.q.astype(I64) * multiplier, shift), format.bits)
    return Fixed(y.astype(format.dtype), format, {"saturated": saturated}, {"multiplier": multiplier, "shift": shift})


@dataclass
class LayerBuilder:
    """Builds one step. `known` has the new form of every earlier value that is not constant."""

    step: Step
    known: Mapping[Value, Fixed | Value]
    settings: FixedPoint
    widths: Widths
    format: Format
    """The result's."""
    dims: Mapping[Expr, Dim]
    counters: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.node, self.op = self.step.node, self.step.node.op.substitute(self.dims)

    def build(self) -> Fixed | Value:
        match self.step.kind:
            case Kind.EXACT:
                return self.op(*(None if x is None else self._plain(x) for x in self.node.inputs))
            case Kind.ENTRY:
                return enter(self._plain(self.node.operands[0]), self.format)
            case Kind.MOVE:
                return self._move()
            case Kind.PRODUCT:
                return self._product()
            case Kind.SUM:
                x = self._fixed(0)
                return self._accumulated(self.op(x.q.astype(I64)), x.format.factor, self._bias())
            case Kind.MULTIPLY:
                a, b = self._fixed(0), self._fixed(1)
                return self._rescaled(a.q.astype(I64) * b.q.astype(I64), a.format.factor * b.format.factor)
            case Kind.ALIGNED:
                return self._aligned()
            case Kind.CLAMP:
                x = self._fixed(0)
                return self._rescaled(x.q.astype(I64), x.format.factor)
            case Kind.TABLE:
                return self._table()

    def _plain(self, x: Value) -> Value:
        found = self.known.get(x, x)
        assert isinstance(found, Value)
        return found

    def _fixed(self, position: int) -> Fixed:
        """An operand. A constant gets a format of its own, as wide as the layer's output."""
        x = self.node.operands[position]
        if isinstance(found := self.known.get(x), Fixed):
            return found
        return self._encoded(f"operand{position}", x.constant(), self.widths.activations)

    def _encoded(
        self, name: str, real: Array, bits: int, channel_axis: int | None = None, least_peak: float = 0
    ) -> Fixed:
        real = convert(real, F64)
        axes = tuple(axis for axis in range(real.ndim) if axis != channel_axis)
        peak = np.abs(real).max(axes, keepdims=channel_axis is not None, initial=least_peak, where=np.isfinite(real))
        format = self.settings.format_for(peak, bits)
        q = format.encode(real)
        self.constants |= {name: q, f"{name}_scale": format.scale, f"{name}_radix": format.radix}
        return Fixed(ir.constant(q), format)

    def _move(self) -> Fixed | Value:
        x, others = self._fixed(0), self.node.operands[1:]
        if isinstance(self.op, ir.Cast):
            return Fixed(x.q, x.format)
        moved = self.op(x.q, *(x.format.encode(y.constant()) if is_float(y) else self._plain(y) for y in others))
        return Fixed(moved, x.format, constants=self.constants) if is_float(self.step.result) else moved

    def _product(self) -> Fixed:
        op, rank = self.op, self.node.output.rank
        along_channels = (-1, *(1,) * (rank - 2)) if isinstance(op, Conv | ConvTranspose) else (-1,)
        bias = self.node.operands[2].constant().reshape(along_channels) if self.node.operands[2:] else self._bias()
        a, b = self._product_operand(0, bias), self._product_operand(1, bias)
        depth = b.q.size // b.q.shape[0] if isinstance(op, Conv) else a.q.shape[-1]
        on_bytes = a.q.dtype == b.q.dtype == I8 and isinstance(depth, int) and depth <= _DEEPEST_BYTE_PRODUCT
        if on_bytes and isinstance(op, Conv):
            sums = IntegerConv(op.strides, op.dilations, op.pads, op.groups)(a.q, b.q)
        elif on_bytes and isinstance(op, ir.MatMul):
            sums = IntegerMatMul()(a.q, b.q)
        else:
            sums = op(a.q.astype(I64), b.q.astype(I64))
        factor = a.format.factor * (b.format.factor.reshape(along_channels) if b.format.scale.ndim else b.format.factor)
        return self._accumulated(sums.astype(I64), factor, bias)

    def _product_operand(self, position: int, bias: Array | None) -> Fixed:
        x, axis = self.node.operands[position], None
        if not x.is_constant:
            return self._fixed(position)
        if position == 1 and self.settings.per_channel:
            match self.op:
                case Conv():
                    axis = 0
                case ConvTranspose(groups=1):
                    axis = 1
                case ir.MatMul() if x.rank > 1:
                    axis = x.rank - 1
        least_peak = 0.0
        if bias is not None:  # weights near 0 must not make the accumulator's unit so fine that the bias overflows
            steps = (
                float(np.abs(bias).max(initial=0, where=np.isfinite(bias))) * self._fixed(1 - position).format.factor
            )
            least_peak = math.ldexp(steps / self.step.gain, self.widths.weights + 1 - self.settings.accumulator_bits)
        return self._encoded("weights", x.constant(), self.widths.weights, axis, least_peak)

    def _bias(self) -> Array | None:
        return None if self.step.bias is None else self.step.bias.constant()

    def _accumulated(self, sums: Value, factor: Array, bias: Array | None) -> Fixed:
        factor = factor / self.step.gain
        if bias is not None:
            self.constants["bias"] = nearest(bias, factor, _WIDE_CONSTANT_BITS)
            sums = sums + self.constants["bias"]
        sums, self.counters["accumulator_overflows"] = self.settings.limited(sums, self.settings.accumulator_bits)
        return self._rescaled(sums, factor)

    def _rescaled(self, wide: Value, factor: Array) -> Fixed:
        ratio = self.format.factor / factor
        shift = arithmetic.shift_for(ratio)
        self.constants["multiplier"] = arithmetic.multiplier_for(ratio, shift)
        return self._narrowed(wide * self.constants["multiplier"], shift)

    def _aligned(self) -> Fixed | Value:
        """Operands are brought to one fine format, where the operator is exact; a comparison ends there."""
        variable = {x: found for x in self.node.operands if isinstance(found := self.known.get(x), Fixed)}
        coarsest = np.min([x.format.factor for x in variable.values()] or [self.format.factor])
        factor = self.format.factor if is_float(self.step.result) else np.asarray(coarsest)
        shift = arithmetic.shift_for(factor / coarsest, _ALIGNED_SHIFT)
        operands = []
        for at, x in enumerate(self.node.operands):
            if x in variable:
                multiplier = arithmetic.multiplier_for(factor / variable[x].format.factor, shift)
                self.constants[f"multiplier{at}"] = multiplier
                operands.append(variable[x].q.astype(I64) * multiplier)
            elif is_float(x):
                self.constants[f"operand{at}"] = nearest(x.constant(), np.ldexp(factor, shift), _WIDE_CONSTANT_BITS)
                operands.append(ir.constant(self.constants[f"operand{at}"]))
            else:
                operands.append(self._plain(x))
        wide = self.op(*operands)
        return self._narrowed(wide, shift) if is_float(self.step.result) else wide

    def _narrowed(self, wide: Value, shift: Array) -> Fixed:
        self.constants["shift"] = shift
        y = self.settings.shifted(wide, shift)
        if self.step.clamp is not None:
            self.constants["clamp"] = nearest(_clamp_bounds(self.step.clamp), self.format.factor, _WIDE_CONSTANT_BITS)
            y = clamped(y, *self.constants["clamp"])
        y, self.counters["saturated"] = self.settings.limited(y, self.format.bits)
        return Fixed(y.astype(self.format.dtype), self.format, self.counters, self.constants)

    def _table(self) -> Fixed:
        x = self._fixed(0)
        least, most = arithmetic.bounds(x.format.bits)
        fraction_bits = max(x.format.bits - self.settings.table_bits, 0)
        knots = np.arange(least, most + 2, 2**fraction_bits) / x.format.factor
        with ir.Builder(eager=True):
            settings = (None if y is None else convert(y.constant(), F64).reshape(()) for y in self.node.inputs[1:])
            heights = self.op(knots, *settings).constant()
        self.constants["table"] = self.format.encode(heights)
        table = self.constants["table"].astype(I64)
        place = x.q.astype(I64) - least
        interval, fraction = place >> fraction_bits, place & (2**fraction_bits - 1)
        y = ir.take(table, interval)
        if fraction_bits:
            y = y + self.settings.shifted(ir.take(np.diff(table), interval) * fraction, fraction_bits)
        saturated = nearest(heights, self.format.factor, _WIDE_CONSTANT_BITS) != table
        counters = {"saturated": count(ir.take(saturated, interval))}
        return Fixed(y.astype(self.format.dtype), self.format, counters, self.constants)


def _clamp_bounds(node: ir.Node) -> Array:
    if isinstance(node.op, Relu):
        return np.array([0, math.inf])
    given = zip((*node.inputs[1:], None, None), (-math.inf, math.inf), strict=False)
    return np.array([default if bound is None else float(bound.constant().item()) for bound, default in given])
