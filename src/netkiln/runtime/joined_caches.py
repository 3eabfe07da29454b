"""Turns the updates of a model's caches into plain joins, which can grow in place.

An update is a join when every item of the batch fills its cache, as one sequence always does. That is assumed and
checked: a run that breaks it needs another build.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from netkiln import ir
from netkiln.formats.caches import UpdateCache
from netkiln.ir import Graph, Node, Value

_BROKEN = "the new rows of a cache do not follow all its old ones"


def with_joined_caches(graph: Graph, pasts: Collection[str]) -> Graph:
    """`pasts` name the inputs that hold caches."""
    held = {graph.inputs[name] for name in pasts}
    known = ir.symbols_of(dim for type in graph.declared.values() for dim in type.dims())
    updates = {node: node.op for node in graph.nodes if isinstance(node.op, UpdateCache) and _may_join(node, held)}
    updates = {node: op for node, op in updates.items() if op.symbols <= known}
    if not updates:
        return graph
    with ir.Builder() as builder:
        arguments = [builder.input(name, type) for name, type in graph.declared.items()]
        for node, op in updates.items():  # these come first, so that every size in the graph is simplified by them
            ir.Check(op.total, "==", node.operands[2].shape[2] + op.added, _BROKEN, assumed=True).apply()
        outputs = dict(zip(graph.outputs, _Joining(updates=updates).inline(graph, arguments), strict=True))
        return builder.finish(outputs, name=graph.name, metadata=graph.metadata, defaults=graph.defaults)


def _may_join(node: Node, pasts: Collection[Value]) -> bool:
    assert isinstance(node.op, UpdateCache)
    new, _, *past = node.operands
    if not past or past[0] not in pasts or node.op.added != new.shape[2]:
        return False
    # A cache of a fixed length is written inside, and never at its end.
    old, total = past[0].shape[2], node.op.total
    return not isinstance(old, int) and not isinstance(total, int) and total != old


@dataclass
class _Joining(ir.Replay):
    updates: Collection[Node] = ()

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if node not in self.updates:
            return super().emit(node, inputs)
        new, starts, past = (x for x in inputs if x is not None)
        ir.Require(_BROKEN, assumed=True).apply(ir.equal(starts, ir.constant(past.shape[2])))
        return [ir.concat([past, new], 2)]
