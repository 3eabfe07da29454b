"""Rebuilds a graph so that it computes only the cuts that it needs."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ir
from netkiln.ir import Dim, Graph, Node, Value, dims
from netkiln.rewrite.engine import graph_rule
from netkiln.rewrite.slices.cuts import Cut, narrowed_op, taken
from netkiln.rewrite.slices.needs import Needs, narrow_slices


@graph_rule
def move_slices_up(graph: Graph) -> Graph | None:
    if not (slices := narrow_slices(graph)):
        return None
    # Only slices that reach a product are worth moving: the planner fuses the others with what they read.
    trial = Needs(graph, slices)
    useful = {node: cut for node, cut in trial.slices.items() if node.operands[0] in trial.saves_work}
    if not useful or not (needs := Needs(graph, useful)).saves_work:
        return None
    return ir.rebuild(graph, replay=_Narrowing(needs))


class _Narrowing(ir.Replay):
    """The new value of each narrowed one is its cut."""

    def __init__(self, needs: Needs) -> None:
        super().__init__()
        self._needs = needs

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        results, old = super().inline(graph, arguments), list(graph.outputs.values())
        for position, cut in self._needs.results[graph].items():
            results[position] = self._part(old[position], results[position], cut)
        return results

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if node in self._needs.operands:
            return self._emit_narrowed(node, list(inputs))
        if node not in self._needs.slices or node.operands[0] not in self._needs.narrowed:
            return super().emit(node, inputs)
        part = inputs[0]
        assert part is not None
        if isinstance(node.op, ir.Slice):
            return [part]
        only_index = -1 if self._needs.slices[node].start == -1 else 0
        return [node.op(part, ir.constant(only_index).reshape(*node.operands[1].shape))]

    def _emit_narrowed(self, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        for position, cut in self._needs.operands[node].items():
            old, new = node.inputs[position], inputs[position]
            assert old is not None and new is not None
            inputs[position] = self._part(old, new, cut)
        op = narrowed_op(node.op, node.output.shape, self._needs.narrowed[node.output])
        return ir.current_builder().add(op.substitute(self.dims), inputs, node.compute, node.implementation)

    def _part(self, old: Value, new: Value, cut: Cut) -> Value:
        if old in self._needs.narrowed:
            return new
        size, before, after = (self._renamed(dim) for dim in (cut.size, cut.before, cut.after))
        return taken(new, cut._replace(size=size, before=before, after=after))

    def _renamed(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.dims)
