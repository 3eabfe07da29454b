"""Tells a wrong answer from rounding, by how far the reference's own answer moves when each node is jittered."""

import functools
import math
from contextlib import suppress

import ml_dtypes
import numpy as np

from netkiln import Error, ir
from netkiln.ops.quantization import Dequantize
from netkiln.reference import evaluate

_EXACT = (ir.Reindex, ir.Gather, ir.Concat, ir.Constant, ir.Where, ir.If, ir.Loop, ir.Max, ir.Min, ir.Abs, ir.Neg)
_TRIALS = 24
_MARGIN = 4


class Watcher(ir.Replay):
    """Evaluates a graph, passing each node's results through a function."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def emit(self, node, inputs):
        results = super().emit(node, inputs)
        return [self.watch(node, inputs, y) if isinstance(y.type, ir.TensorType) else y for y in results]

    def run(self, graph, inputs):
        for name, type in graph.declared.items():
            self.dims |= {a: b for a, b in zip(type.shape, inputs[name].shape, strict=True) if isinstance(a, ir.Expr)}
        with ir.Builder(eager=True), np.errstate(all="ignore"):
            outputs = self.inline(graph, [ir.constant(inputs[name]) for name in graph.inputs])
            return {name: y.constant() for name, y in zip(graph.outputs, outputs, strict=True)}


def _wide(array):
    return ir.dtypes.convert(np.asarray(array), ir.F64)


def _typical(array):
    sizes = np.abs(array[np.isfinite(array)])
    return np.median(sizes[sizes > 0]) if sizes.any() else 0


def _may_overflow(node, inputs):
    is_growing = isinstance(node.op, ir.Add | ir.Sub | ir.Mul | ir.Pow | ir.Exp | ir.Reduce | ir.Contract)
    return is_growing and all(np.isfinite(x.constant()).all() for x in inputs)


def _jitter(rng, sign, node, inputs, y):
    if y.dtype not in ir.FLOATS or isinstance(node.op, _EXACT) or getattr(node.op, "kind", "") in ("max", "min"):
        return y
    exact, facts = _wide(y.constant()), ml_dtypes.finfo(y.dtype)
    if y.dtype == ir.F16 and sign < 0 and _may_overflow(node, inputs):  # fused, it is computed in float32
        exact = np.clip(exact, float(facts.min), float(facts.max))
    scale = np.where(np.isfinite(exact), np.abs(exact), 0)
    if not isinstance(node.op, ir.Map):  # a sum's error follows its terms, however small the sum is
        first = inputs[0]
        terms = _typical(_wide(first.constant())) if isinstance(first.type, ir.TensorType) else 0
        scale = scale + max(_typical(exact), terms)
    count = inputs[0].size // max(y.size, 1) if isinstance(node.op, ir.Reduce) else 1
    ulps = 1 if y.dtype in ir.NARROW_FLOATS else max(8, math.sqrt(count))
    step = float(facts.eps) * ulps * scale + float(facts.smallest_subnormal)
    return ir.constant(np.asarray(exact + sign * step * rng.choice([-1.5, -1, 1, 1.5], exact.shape)), y.dtype)


class Oracle:
    """What a graph gives for some inputs; `outputs` is None if it refuses them."""

    def __init__(self, graph, inputs):
        self.graph, self.inputs, self._trials = graph, inputs, {}
        try:
            self.outputs = evaluate(graph, inputs)
        except Error:
            self.outputs = None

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

    @functools.cached_property
    def _expanded(self):
        """A norm magnifies the rounding of its own mean. Expanded, narrow weights would fold and escape the jitter."""
        return ir.expand(self.graph, lambda node: isinstance(node.op, Dequantize) and node.output.dtype != ir.F32)

    def _jittered(self, trial):
        if trial not in self._trials:
            jitter = functools.partial(_jitter, np.random.default_rng(trial // 2), (-1) ** trial)
            self._trials[trial] = self.outputs
            with suppress(Error):  # rounding may decide a size
                outputs = Watcher(jitter).run(self._expanded, self.inputs)
                self._trials[trial] = {
                    name: y if (y := outputs[name]).shape == want.shape else want for name, want in self.outputs.items()
                }
        return self._trials[trial]

    def objection(self, outputs, floor=0):
        """What is wrong with these outputs, if anything. Float differences up to `floor` are not."""
        if list(outputs) != list(self.outputs):
            return f"the outputs are {list(outputs)}"
        for name, want in self.outputs.items():
            got = outputs[name]
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            wrong = _differs(got, want)
            if wrong.any() and want.dtype in (ir.F32, ir.F64):  # spares most cases the jittered runs
                wrong &= _distance(got, want) > max(32 * np.finfo(want.dtype).eps * _typical(want), floor)
            if wrong.any() and want.dtype in (ir.F16, ir.BF16):  # so few values that jitters may cancel exactly
                wrong &= ~(_distance(got, want) / np.abs(_wide(want)) <= float(ml_dtypes.finfo(want.dtype).eps))
            for trial in range(_TRIALS):
                if not wrong.any():
                    break
                reach = _distance(self._jittered(trial)[name], want)
                wrong &= (_distance(got, want) > _MARGIN * reach) | (reach == 0)
                wrong &= (reach == 0) | (want.dtype in ir.FLOATS)  # an index that rounding decides may be any
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                return f"{name}{list(at)} is {got[at]}, not {want[at]} ({wrong.sum()} of {wrong.size} differ)"
        return None


def _differs(a, b):
    return np.asarray((a != b) & ((a == a) | (b == b)))


def _distance(a, b):
    if a.dtype == ir.STRING:
        return _differs(a, b).astype(float)
    return np.where(_differs(a, b), np.nan_to_num(np.abs(_wide(a) - _wide(b)), nan=np.inf, posinf=np.inf), 0)
