"""Writes out the branches that given inputs take, and the first iterations of loops, as plain nodes.

Their tensors can then be paired, watched, fed and cut out like any others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from netkiln import ir, reference
from netkiln.ir import Graph, Node, Value

_MOST_NODES = 2000
"""No further iteration is written out once this many nodes have been, since nested loops multiply."""


def unrolled(graph: Graph, inputs: Mapping[str, Any], count: int) -> tuple[Graph, dict[Value, tuple[int, ...]]]:
    """A graph that is right for these inputs only, and the iteration of each enclosing loop for its values."""
    if not any(node.op.bodies() for node in graph.nodes):
        return graph, {}
    replay = _Unrolling({name: x for name, x in graph.defaults.items() if name in graph.inputs} | dict(inputs), count)
    return ir.rebuild(graph, replay=replay), replay.iterations


class _Unrolling(ir.Replay):
    def __init__(self, inputs: Mapping[str, Any], count: int) -> None:
        super().__init__()
        self.inputs, self.count = inputs, count
        self.iterations: dict[Value, tuple[int, ...]] = {}
        self.current: tuple[int, ...] = ()
        self.written = 0

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if ir.current_builder().parent is not None:  # in the iterations that stay a loop
            return super().emit(node, inputs)
        given = [x for x in inputs if x is not None]
        if isinstance(node.op, ir.If):
            return self.inline(node.op.then if self._holds(given[0]) else node.op.otherwise, given[1:])
        results = self._loop(node.op, *given) if isinstance(node.op, ir.Loop) else super().emit(node, inputs)
        self.written += bool(self.current)
        for value in results:
            self.iterations.setdefault(value, self.current)
        return results

    def _loop(self, op: ir.Loop, limit: Value, goes_on: Value, *inputs: Value) -> Sequence[Value]:
        carried: Sequence[Value] = inputs[: op.carried]
        captured, outer, rows = inputs[op.carried :], self.current, list[Sequence[Value]]()
        while (is_unfinished := self._holds(goes_on & (limit > len(rows)))) and len(rows) < self.count:
            if rows and self.written > _MOST_NODES:
                break
            self.current = (*outer, len(rows))
            step = self.iterate(op, ir.constant(len(rows)), carried, captured)
            assert step.goes_on is not None
            carried, goes_on = step.carried, step.goes_on
            rows.append(step.collected)
        self.current = outer
        stacks = [ir.stack(column) for column in zip(*rows, strict=True)]
        if rows and not is_unfinished:
            return [*carried, *stacks]

        def later(iteration: Value, *values: Value) -> ir.Step:
            return self.iterate(op, iteration + len(rows), values, captured)

        rest = ir.loop(limit - len(rows), carried, later, goes_on)
        if not rows:
            return rest
        return [*rest[: op.carried], *map(ir.concat, zip(stacks, rest[op.carried :], strict=True))]

    def _holds(self, condition: Value) -> bool:
        if condition.is_constant:
            return bool(condition.constant())
        graph = ir.current_builder().finish({"holds": condition})
        return bool(reference.evaluate(graph, self.inputs)["holds"])
