"""Builds the integer graph of a whole model: its layers in order, with branches and loops round them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from netkiln import ir
from netkiln.ir import F64, Array, Dim, Expr, Graph, Value
from netkiln.ir.replay import match_dims
from netkiln.quantize.fixed_point.arithmetic import FixedPoint, Format, Widths
from netkiln.quantize.fixed_point.lowering import Fixed, LayerBuilder, converted, enter
from netkiln.quantize.fixed_point.steps import Control, Step, is_float


@dataclass
class Machine:
    settings: FixedPoint
    widths: Mapping[Value, Widths]
    formats: Mapping[Value, Format]
    """Of each tensor that has one of its own."""
    is_watched: bool = False
    """Whether every layer's integers and counters must stay in the graph, to be probed."""
    known: dict[Value, Fixed | Value] = field(default_factory=dict)
    """The new form of each of the float graph's values."""
    conversions: defaultdict[Value, dict[int, Fixed]] = field(default_factory=lambda: defaultdict(dict))
    """For a branch's result or a carried value: each of its two sources, brought to its format."""
    dims: dict[Expr, Dim] = field(default_factory=dict)
    """The new symbol for each size that depends on data."""

    def build(self, graph: Graph, steps: Sequence[Step | Control]) -> Graph:
        with ir.Builder() as builder:
            for name, x in graph.inputs.items():
                given = builder.input(name, x.type)
                self._note(x, enter(given, self.formats[x]) if is_float(x) else given)
            self._run(steps)
            outputs = {name: self._leave(y) for name, y in graph.outputs.items()}
            return builder.finish(outputs, name=graph.name, metadata=graph.metadata)

    def constants(self, x: Value) -> dict[str, Array]:
        """What the layer that makes a tensor must be loaded with."""
        numbered = self.conversions[x].items()
        return self.fixed(x).constants | {f"{key}{at}": y for at, each in numbered for key, y in each.constants.items()}

    def counters(self, x: Value) -> list[tuple[str, Value]]:
        return [pair for each in (self.fixed(x), *self.conversions[x].values()) for pair in each.counters.items()]

    def fixed(self, x: Value) -> Fixed:
        found = self.known[x]
        assert isinstance(found, Fixed)
        return found

    def _leave(self, x: Value) -> Value:
        found = self.known.get(x, x)
        return found if isinstance(found, Value) else (found.q.astype(F64) / found.format.factor).astype(x.dtype)

    def _note(self, old: Value, new: Fixed | Value) -> None:
        self.known[old] = self._kept(new) if isinstance(new, Fixed) else new

    def _kept(self, fixed: Fixed) -> Fixed:
        """The tensor as one of the body that is being built, even if it only stands for an outer one."""
        q = ir.current_builder().adopt(fixed.q)
        if self.is_watched:
            # A graph drops the nodes that no output needs, unless a check reads them. These checks cannot fail.
            for value in (q, *fixed.counters.values()):
                ir.require(ir.equal(value, value), "a simulated tensor differs from itself")
        return Fixed(q, fixed.format, fixed.counters, fixed.constants)

    def _run(self, steps: Sequence[Step | Control]) -> None:
        for step in steps:
            node = step.node
            with ir.current_builder().at(node.origin):
                results: Sequence[Fixed | Value]
                if isinstance(step, Step):
                    widths = self.widths.get(step.result, self.settings.widths)
                    # A move or a comparison has no format of its own.
                    format = self.formats.get(step.result) or self.settings.format_for(0, widths.activations)
                    results = [LayerBuilder(step, self.known, self.settings, widths, format, self.dims).build()]
                else:
                    results = self._loop(step) if isinstance(node.op, ir.Loop) else self._branch(step)
                for old, new in zip([step.result] if isinstance(step, Step) else node.outputs, results, strict=True):
                    self._note(old, new)
                    match_dims(old.type, _held(new).type, self.dims, node.defines.__contains__)

    def _plain(self, x: Value) -> Value:
        return _held(self.known.get(x, x))

    def _brought_to(self, target: Value, x: Value, number: int) -> Value:
        """One of the sources of a branch's result or of a carried value, in that one's format."""
        if not is_float(target):
            return self._plain(x)
        source = x.constant() if x.is_constant else self.fixed(x)
        self.conversions[target][number] = fixed = self._kept(converted(source, self.formats[target], self.settings))
        return fixed.q

    def _like(self, old: Value, new: Value) -> Fixed | Value:
        return Fixed(new, self.formats[old]) if is_float(old) else new

    def _capture(self, inner: Sequence[Value], outer: Sequence[Value]) -> None:
        self.known.update({x: self.known.get(source, source) for x, source in zip(inner, outer, strict=True)})

    def _branch(self, step: Control) -> list[Fixed | Value]:
        node = step.node

        def run(number: int) -> list[Value]:
            branch = node.op.bodies()[number]
            self._capture(list(branch.inputs.values()), node.operands[1:])
            self._run(step.bodies[number])
            pairs = zip(node.outputs, branch.outputs.values(), strict=True)
            return [self._brought_to(target, y, number) for target, y in pairs]

        results = ir.cond(self._plain(node.operands[0]), lambda: run(0), lambda: run(1))
        return [self._like(old, new) for old, new in zip(node.outputs, results, strict=True)]

    def _loop(self, step: Control) -> list[Fixed | Value]:
        node, op = step.node, step.node.op
        assert isinstance(op, ir.Loop)
        limit, starts, *operands = node.operands
        counter, *inputs = op.body.inputs.values()
        goes_on, *results = op.body.outputs.values()
        carried, following, collected = inputs[: op.carried], results[: op.carried], results[op.carried :]
        stacks = node.outputs[op.carried :]

        def iterate(iteration: Value, *values: Value) -> ir.Step:
            self.known[counter] = iteration
            self._capture(inputs[op.carried :], operands[op.carried :])
            for x, value in zip(carried, values, strict=True):
                self._note(x, self._like(x, value))
                match_dims(x.type, value.type, self.dims, op.varying.__contains__)
            self._run(step.bodies[0])
            handed_on = [self._brought_to(x, y, 1) for x, y in zip(carried, following, strict=True)]
            pairs = zip(stacks, collected, strict=True)
            rows = [self._brought_to(stack, y, 0) if y.is_constant else self._plain(y) for stack, y in pairs]
            return ir.Step(handed_on, rows, self._plain(goes_on))

        first = [self._brought_to(x, y, 0) for x, y in zip(carried, operands, strict=False)]
        ends = ir.loop(self._plain(limit), first, iterate, self._plain(starts))
        outputs = [self._like(x, end) for x, end in zip(carried, ends, strict=False)]
        for stack, y, end in zip(stacks, collected, ends[op.carried :], strict=True):
            keeps_format = is_float(y) and not y.is_constant
            outputs.append(Fixed(end, self.fixed(y).format) if keeps_format else self._like(stack, end))
        return outputs


def _held(x: Fixed | Value) -> Value:
    return x.q if isinstance(x, Fixed) else x
