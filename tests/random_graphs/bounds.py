"""Evaluates a graph in float64, with a bound on the error of every element.

The reference evaluator runs as usual, and settles sizes and control flow. Beside each primitive that it evaluates, a
rule turns the operands' intervals into the result's.
"""

from dataclasses import dataclass, replace
from unittest import mock

import ml_dtypes
import numpy as np

from netkiln import ir
from netkiln.ir.dtypes import working_type
from netkiln.ops.activations import Sigmoid
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import Dequantize
from netkiln.ops.ranking import TopK
from netkiln.ops.resize import Resize
from netkiln.ops.signal import Dft
from random_graphs import sum_bounds
from random_graphs.intervals import Interval, UndecidedError, rounded, with_error
from random_graphs.map_bounds import IEEE_OPERATIONS, bound_map

HALVES = (ir.F16, ir.BF16)
_NEVER_ROUNDS = (ir.Reindex, ir.Concat, ir.Gather, ir.Where, ir.Bitcast)


@dataclass(frozen=True)
class Allowance:
    """What an engine may do, beyond rounding each operation."""

    fuses_halves: bool = False
    """It may make several 16-bit operators into one, which drops the rounding of their results and constants."""
    bf16_products: bool = False
    """It may round the operands of products to bfloat16."""
    sigmoid_error: float = 0
    """The absolute error of its sigmoid, tanh, erf and expm1."""
    resize_ulps: float = 0
    """Its error where an interpolation meets one element twice, and weighs it by two shares that add up to 1."""
    fourier_ulps: float = 0
    """The error of its fast Fourier transform, in which every bin meets all of the signal's magnitudes."""


class _Bounding(ir.Builder):
    def __init__(self, allowance):
        super().__init__(eager=True)
        self.allowance = allowance
        self.intervals = {}
        """For each value that follows from the inputs, or from an inexact function."""

    def given(self, array):
        value = ir.constant(array)
        self.intervals[value] = Interval.exactly(array)
        return value

    def interval(self, value):
        if value in self.intervals:
            return self.intervals[value]
        exact = Interval.exactly(value.constant())
        if self.allowance.fuses_halves and value.dtype in HALVES and value.size == 1 and exact.low % 0.125 > 0:
            error = np.abs(exact.low) * float(ml_dtypes.finfo(value.dtype).eps) / 2  # it may stand for sqrt(2)
            return Interval(np.asarray(exact.low - error), np.asarray(exact.low + error))
        return exact

    def add(self, op, inputs, compute=None, implementation=None):
        if _is_float_convolution(op, inputs):
            return (self._convolve(op, *inputs),)
        if isinstance(op, Dequantize) and inputs[0] not in self.intervals and not self.allowance.fuses_halves:
            # Weights that stay codes are decoded straight to float32, as the numerics page says.
            with mock.patch.object(self, "allowance", replace(self.allowance, fuses_halves=True)):
                return self.add(op, inputs, compute, implementation)
        results = super().add(op, inputs, compute, implementation)
        is_evaluated = isinstance(op, ir.Primitive) and op.evaluate is not None and inputs
        for y in results if is_evaluated else ():
            if y not in self.intervals and y not in inputs and (found := self._bound(op, inputs, y)) is not None:
                self.intervals[y] = self._stored(found, op, y.dtype)
        if isinstance(op, TopK) and not (x := self.interval(inputs[0])).is_exact and not x.open.any():
            self.intervals[results[0]] = x.map(lambda end: _top_values(op, end))  # whichever elements they are
        if self.allowance.sigmoid_error and isinstance(op, Sigmoid | ir.Tanh | ir.Erf | ir.Expm1):
            low, high = self.interval(results[0])
            error = self.allowance.sigmoid_error
            self.intervals[results[0]] = Interval(np.asarray(low - error), np.asarray(high + error))
        if (
            self.allowance.resize_ulps
            and isinstance(op, Resize)
            and op.mode != "nearest"
            and inputs[0].dtype in ir.FLOATS
        ):
            self.intervals[results[0]] = with_error(
                self.interval(results[0]), self.allowance.resize_ulps, inputs[0].dtype
            )
        if self.allowance.fourier_ulps and isinstance(op, Dft):
            signal, (low, high) = self.interval(inputs[0]).magnitude, self.interval(results[0])
            unit = np.finfo(working_type(inputs[0].dtype)).eps
            error = self.allowance.fourier_ulps * unit * signal.sum((op.axis, -1), keepdims=True)
            error = np.where(np.isfinite(error), error, 0)
            self.intervals[results[0]] = Interval(low - error, high + error)
        return results

    def _stored(self, interval, op, dtype):
        interval = interval.map(np.asarray)
        if dtype in ir.NARROW_FLOATS and not isinstance(op, _NEVER_ROUNDS):
            interval = rounded(interval, dtype, optional=self.allowance.fuses_halves and dtype in HALVES)
        if interval.is_exact or interval.doubtful.any():
            return interval
        return Interval(interval.low, interval.low)

    def _factor(self, x):
        interval = self.interval(x)
        return rounded(interval, ir.BF16, True) if self.allowance.bf16_products and x.dtype == ir.F32 else interval

    def _convolve(self, op, x, w, bias=None):
        bias = None if bias is None else self.interval(bias)
        total = sum_bounds.bound_convolution(op, self._factor(x), self._factor(w), bias, x.dtype)
        y = ir.constant(total.centre_and_radius()[0], x.dtype)
        self.intervals[y] = self._stored(total, op, x.dtype)
        return y

    def _bound(self, op, inputs, y):
        """The result's interval, or None if it is a constant that every engine must agree on."""
        inputs = [x for x in inputs if x is not None]
        nominal, dtype = y.constant(), inputs[-1].dtype
        is_arithmetic = isinstance(op, ir.Map | ir.Reduce | ir.Prefix | ir.Contract | ir.Scatter)
        rounds = is_arithmetic and not {dtype, y.dtype}.isdisjoint(ir.FLOATS)
        if not any(x in self.intervals for x in inputs):
            # Such arithmetic finds the positions that a resize reads, where IEEE's rounding settles each tie.
            is_ieee = isinstance(op, (*IEEE_OPERATIONS, ir.Cast, ir.Floor, ir.Ceil, ir.Max, ir.Min, ir.Where))
            if not rounds or (is_ieee and {dtype, y.dtype}.isdisjoint(HALVES)):
                return None
        operands = [self.interval(x) for x in inputs]
        is_exact = all(x.is_exact for x in operands)
        if isinstance(op, ir.Size) and not is_exact:
            raise UndecidedError("rounding decides a size")
        if isinstance(op, ir.And) and not y.rank and not is_exact:  # as a loop asks whether it goes on
            raise UndecidedError("rounding decides a condition")
        if isinstance(op, ir.Scatter) and not inputs[-1].size:
            return operands[0]
        if not nominal.size or (is_exact and not rounds) or (is_arithmetic and not all(x.size for x in inputs)):
            return Interval.exactly(nominal)
        match op:
            case ir.Reindex() | ir.Concat():
                return Interval(*(op.evaluate(*ends) for ends in zip(*operands, strict=True)))
            case ir.Map():
                return bound_map(op, operands, dtype, nominal)
            case ir.Reduce() | ir.Prefix() | ir.Scatter():
                return sum_bounds.bound_combination(op, operands, dtype, nominal)
            case ir.Contract():
                return sum_bounds.bound_contraction(op, *map(self._factor, inputs), dtype, nominal)
            case ir.Sort():
                return sum_bounds.bound_sort(op, operands[0], nominal)
            case ir.Gather():
                (table, indices), later_axes = operands, inputs[0].rank - 1 - inputs[0].axis(op.axis)
                taken = table.map(lambda end: op.evaluate(end, inputs[1].constant()))
                return taken.opened(indices.doubtful[(..., *[None] * later_axes)], y.dtype)
        return Interval.exactly(nominal).opened(np.ones(nominal.shape, bool), y.dtype)


def _top_values(op, array):
    ordered = np.sort(array, op.axis)
    return np.take(np.flip(ordered, op.axis) if op.largest else ordered, range(op.k), op.axis)


def _is_float_convolution(op, inputs):
    if not isinstance(op, Conv) or inputs[0].dtype not in ir.FLOATS:
        return False
    return 0 not in (*inputs[0].shape, *inputs[1].shape, *op.infer(*inputs).shape)


class _Anchoring(ir.Replay):
    """Notes the interval of each anchored value, and then goes on from the engine's own result for it."""

    def __init__(self, anchors):
        super().__init__()
        self.anchors, self.found = anchors, {}

    def emit(self, node, inputs):
        results = list(super().emit(node, inputs))
        for at, old in enumerate(node.outputs):
            if old in self.anchors and self.anchors[old].shape == results[at].shape:
                builder = ir.current_builder()
                self.found[old] = builder.interval(results[at])
                results[at] = builder.given(self.anchors[old])
        return results


def bind_sizes(replay, graph, inputs):
    for name, type in graph.declared.items():
        replay.dims |= {a: b for a, b in zip(type.shape, inputs[name].shape, strict=True) if isinstance(a, ir.Expr)}


def bound_outputs(graph, inputs, allowance, anchors=None):
    """The element type and the interval of each output, by name.

    Worst-case bounds grow with each layer, so a deep graph is judged a few layers at a time: `anchors` gives an
    engine's outputs, and the nodes that read an output start afresh from that array.
    """
    sources = {name: before_transposing(y) for name, y in graph.outputs.items()}
    replay = _Anchoring({})
    for name, array in (anchors or {}).items():
        source, order = sources[name]
        if (array.dtype, array.ndim) == (source.dtype, source.rank) and source not in replay.anchors:
            replay.anchors[source] = array.transpose(np.argsort(order))
    bind_sizes(replay, graph, inputs)
    with _Bounding(allowance) as builder, np.errstate(all="ignore"):
        outputs = replay.inline(graph, [builder.given(inputs[name]) for name in graph.inputs])
        bounds = {}
        for (name, (source, order)), y in zip(sources.items(), outputs, strict=True):
            found = replay.found.get(source)
            interval = builder.interval(y) if found is None else found.map(lambda end, to=order: end.transpose(to))
            bounds[name] = y.dtype, interval
    builder.intervals.clear()  # values lie in cycles, so their arrays would wait for the collector
    return bounds


def before_transposing(y):
    """The value that an output is a transposed copy of, and the order of its axes there."""
    order = np.arange(y.rank)
    while isinstance(y.op, ir.Transpose):
        y, order = y.node.operands[0], np.array(y.op.order)[order]
    return y, order
