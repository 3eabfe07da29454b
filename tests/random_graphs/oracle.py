"""Tells a wrong answer from rounding: each element must lie within its bound of a float64 evaluation."""

import functools
from contextlib import suppress
from dataclasses import replace

import numpy as np

from netkiln import Error, ir
from netkiln.errors import AssumptionError
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.reference import evaluate
from netkiln.rewrite import rewrite
from netkiln.runtime.variants import optimistically
from random_graphs.bounds import HALVES, Allowance, bind_sizes, bound_outputs
from random_graphs.intervals import UndecidedError, choose, hull


class Watcher(ir.Replay):
    """Evaluates a graph, passing each node's results through a function."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def emit(self, node, inputs):
        results = super().emit(node, inputs)
        return [self.watch(node, inputs, y) if isinstance(y.type, ir.TensorType) else y for y in results]

    def run(self, graph, inputs):
        bind_sizes(self, graph, inputs)
        with ir.Builder(eager=True), np.errstate(all="ignore"):
            outputs = self.inline(graph, [ir.constant(inputs[name]) for name in graph.inputs])
            return {name: y.constant() for name, y in zip(graph.outputs, outputs, strict=True)}


def objection_to(outputs, bounds):
    """What is wrong with the first output that breaks its bounds, if one does. It starts with the output's name."""
    if list(outputs) != list(bounds):
        return f"the outputs are {list(outputs)}"
    for name, (dtype, interval) in bounds.items():
        got = outputs[name]
        if (got.dtype, got.shape) != (dtype, interval.low.shape):
            return f"{name} is {got.dtype}{got.shape}, not {dtype}{interval.low.shape}"
        if (wrong := ~interval.holds(got)).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            allowed = f"from {interval.low[at]} to {interval.high[at]}"
            return f"{name} {list(at)} is {got[at]}, not {allowed} ({wrong.sum()} of {wrong.size} differ)"
    return None


def tightness(bounds):
    """How many float elements there are, and how many are bound to within 1% of their tensor's typical size."""
    count = tight = 0
    for dtype, interval in bounds.values():
        if dtype in ir.FLOATS:
            centre, radius = interval.centre_and_radius()
            sizes = np.abs(centre[np.isfinite(centre)])
            # A tensor of zeros has no size, and its bounds allow only for a few flushed denormals.
            typical = max(sizes.mean() if sizes.size else 0, 1e-30)
            count += radius.size
            tight += int((radius <= 0.01 * np.fmax(np.abs(centre), typical)).sum())
    return {"float elements": count, "float elements bound within 1%": tight}


class Oracle:
    """What a graph gives for some inputs. If the reference refuses them, `outputs` is None and `refusal` says why."""

    def __init__(self, graph, inputs):
        self.graph, self.inputs, self._bounds = graph, inputs, {}
        try:
            self.outputs, self.refusal = evaluate(graph, inputs), None
        except Error as error:
            self.outputs, self.refusal = None, error

    @functools.cached_property
    def steps(self):
        """Each node's operator, with its operands and then a result. An input has no operator."""
        found = [(None, [x]) for x in self.inputs.values()]

        def watch(node, inputs, y):
            tensors = (x for x in (*inputs, y) if x is not None and isinstance(x.type, ir.TensorType))
            found.append((node.op, [x.constant() for x in tensors]))
            return y

        Watcher(watch).run(self.graph, self.inputs)
        return found

    def bounds(self, allowance=None):
        allowance = allowance or Allowance()
        if allowance not in self._bounds:
            self._bounds[allowance] = bound_outputs(self.graph, self.inputs, allowance)
        return self._bounds[allowance]

    def objection(self, outputs):
        """What is wrong with a compiled model's outputs, if anything.

        Only a rewrite may drop a 16-bit rounding. The answer must then suit both the graph as it was drawn, with any of
        its roundings dropped, and the rewritten graph, with all of its own.
        """
        objection = objection_to(outputs, self.bounds())
        if objection and "from nan to nan" in objection and self._may_skip_nan():
            raise UndecidedError("attention may skip a masked key or value that is not finite")
        if not objection or not any(x.dtype in HALVES for _, arrays in self.steps for x in arrays):
            return objection
        for graph in (optimistically(self.graph), self.graph):  # a model's first build, and its second
            with suppress(AssumptionError):
                rewritten = rewrite(graph, compiling=True)
                if not objection_to(outputs, bound_outputs(rewritten, self.inputs, Allowance())):
                    return objection_to(outputs, self.bounds(Allowance(fuses_halves=True)))
        return objection

    def _may_skip_nan(self):
        found = []

        def watch(node, inputs, y):
            if isinstance(node.op, Attention | GatedAttention):
                is_masked = len(node.operands) > 3 or node.op.causal_offset is not None
                found.append(is_masked and not all(np.isfinite(x.constant()).all() for x in inputs[1:3]))
            return y

        Watcher(watch).run(rewrite(self.graph, compiling=True), self.inputs)
        return any(found)

    def objection_to_translation(self, outputs, translation, allowance=None):
        """The same for the outputs of another graph, which should mean the same but may round at other steps.

        Both graphs' bounds hold the true answer. So an element may also lie within the translation's own bounds, where
        those are finite and meet this graph's.
        """
        if objection_to(outputs, self.bounds()) is None:
            return None
        allowance = replace(allowance or Allowance(), fuses_halves=True)
        bounds, theirs = dict(self.bounds(allowance)), bound_outputs(translation, self.inputs, allowance)
        for name, (dtype, own) in bounds.items():
            _, other = theirs.get(name, bounds[name])
            if dtype != ir.STRING and (other.low.shape, other.low.dtype) == (own.low.shape, own.low.dtype):
                meets = (other.low <= own.high) & (own.low <= other.high) & np.isfinite(other.magnitude)
                bounds[name] = dtype, choose(meets, hull([*own, *other]), own)
        return objection_to(outputs, bounds)
