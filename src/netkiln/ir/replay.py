"""Builds a graph's nodes again, in another builder. Every pass is a replay with a transform."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from netkiln.errors import NotStaticError
from netkiln.ir.builder import Builder, Transform, current_builder
from netkiln.ir.control import If, Loop, Step, cond, loop, none_collected
from netkiln.ir.deferred import Deferred
from netkiln.ir.dims import Dim, Expr, Symbol
from netkiln.ir.dtypes import Array
from netkiln.ir.graph import Graph, Node
from netkiln.ir.literals import constant
from netkiln.ir.types import OptionalType, TensorType, Type
from netkiln.ir.value import Value


def match_dims(old: Type, new: Type, found: dict[Expr, Dim], only: Callable[[Symbol], bool]) -> None:
    """Record what the symbols that stand alone in the old type have become."""
    old, new = (x.content if isinstance(x, OptionalType) else x for x in (old, new))
    if isinstance(old, TensorType) and isinstance(new, TensorType):
        for before, after in zip(old.shape, new.shape, strict=False):
            if isinstance(before, Symbol) and only(before) and (before is not after or before in found):
                found[before] = after


@dataclass
class Replay:
    """Adds a graph's nodes to the current builder. Subclasses override `emit` to build some of them differently."""

    dims: dict[Expr, Dim] = field(default_factory=dict)
    """What the old graph's symbols stand for in the new one."""
    _rebuilt: Collection[Node] = field(default=(), init=False)
    """The nodes of a graph that is being rebuilt whole, checks and all."""

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """The graph's outputs for these inputs. The symbols of its inputs must be in `dims`, unless they stay."""
        builder = current_builder()
        values = dict(zip(graph.inputs.values(), arguments, strict=True))
        # An eager replay frees each array after its last use.
        last_user = {x: node for node in graph.nodes for x in node.operands} if builder.eager else {}
        kept = set(graph.outputs.values())
        for node in graph.nodes:
            with builder.at(node.origin):
                results = self.emit(node, [None if x is None else values[x] for x in node.inputs])
            for old, new in zip(node.outputs, results, strict=True):
                values[old] = new
                new.name = new.name or old.name
                if node.defines:
                    match_dims(old.type, new.type, self.dims, node.defines.__contains__)
            for x in node.operands if last_user else ():
                if last_user[x] is node and x not in kept:
                    values.pop(x, None)
        return [values[y] for y in graph.outputs.values()]

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """The new outputs of an old node."""
        match node.op:
            case If(then, otherwise):
                condition, *captured = (x for x in inputs if x is not None)
                return cond(condition, lambda: self.inline(then, captured), lambda: self.inline(otherwise, captured))
            case Loop() as repeated:
                return self._emit_loop(repeated, *(x for x in inputs if x is not None))
            case Deferred(lacks=()) as deferred:
                with suppress(NotStaticError):
                    return deferred.translate(inputs)
        op = node.op.substitute(self.dims) if self.dims else node.op
        if node in self._rebuilt:
            return current_builder().repeat(node, op, inputs)
        return current_builder().add(op, inputs, node.compute, node.implementation)

    def _emit_loop(self, op: Loop, limit: Value, condition: Value, *inputs: Value) -> Sequence[Value]:
        initial, captured = inputs[: op.carried], inputs[op.carried :]
        if current_builder().eager and not (condition.constant() and limit.constant() > 0):
            collected = list(op.body.outputs.values())[1 + op.carried :]
            return [*initial, *(none_collected(y.type.substitute(self.dims)) for y in collected)]
        return loop(limit, initial, lambda at, *carried: self.iterate(op, at, carried, captured), condition)

    def iterate(self, op: Loop, iteration: Value, carried: Sequence[Value], captured: Sequence[Value]) -> Step:
        """Add a loop's body to the current builder."""
        for type, value in zip(list(op.body.declared.values())[1:], carried, strict=False):
            match_dims(type, value.type, self.dims, op.varying.__contains__)
        goes_on, *results = self.inline(op.body, [iteration, *carried, *captured])
        return Step(results[: op.carried], results[op.carried :], goes_on)


def rebuild(
    graph: Graph,
    transform: Transform | None = None,
    *,
    replay: Replay | None = None,
    types: Mapping[str, Type] | None = None,
    values: Mapping[str, Array] | None = None,
    optimistic: bool = False,
) -> Graph:
    """A new graph with the same meaning. `types` narrows inputs' types, and `values` turns inputs into constants."""
    replay, types, values = replay or Replay(), types or {}, values or {}
    replay._rebuilt = set(graph.walk()) if graph.is_typed else ()
    with Builder(transform=transform, optimistic=optimistic) as builder:
        given = {name: TensorType(array.dtype, array.shape) for name, array in values.items()}
        for name, type in {**types, **given}.items():
            match_dims(graph.declared[name], type, replay.dims, lambda symbol: True)
        arguments = [
            constant(values[name])
            if name in values
            else builder.input(name, types.get(name) or type.substitute(replay.dims))
            for name, type in graph.declared.items()
        ]
        outputs = dict(zip(graph.outputs, replay.inline(graph, arguments), strict=True))
        defaults = {name: array for name, array in graph.defaults.items() if name not in values}
        return builder.finish(outputs, name=graph.name, metadata=dict(graph.metadata), defaults=defaults)


def expand(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    """The graph in primitives, apart from the nodes that `keep` claims and those that have no expansion."""

    def transform(node: Node) -> Sequence[Value] | None:
        if keep(node) or (node.op.expand is None and not node.op.changes_type(node.inputs, node.compute)):
            return None
        return node.op.lower(node.inputs, node.compute)

    return rebuild(graph, transform)
