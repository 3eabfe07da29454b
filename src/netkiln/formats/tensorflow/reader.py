"""Reads a frozen GraphDef. Its placeholders are the inputs, and the nodes that nothing uses are the outputs."""

from __future__ import annotations

import functools
import graphlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.graph_pb2 import GraphDef

from netkiln import ir
from netkiln.errors import ModelError, NotStaticError, UnsupportedError
from netkiln.formats.tensorflow import protos
from netkiln.formats.tensorflow_ops import OPERATORS
from netkiln.formats.tensorflow_ops.calls import call_limits
from netkiln.formats.tensorflow_ops.control import while_loop
from netkiln.formats.tensorflow_ops.registry import Operator
from netkiln.ir import Value

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_UNFROZEN = {"Enter", "Exit", "Merge", "NextIteration", "Switch", "VarHandleOp", "VariableV2", "ReadVariableOp"}


def read(path: Path) -> ir.Graph:
    with ir.Builder() as builder:
        proto = protos.parse(path)
        reader = _Reader(proto)
        reader.refuse_unknown_operators()
        inputs = [builder.input(node.name, protos.placeholder_type(node)) for node in reader.placeholders]
        try:
            outputs = reader.run(inputs)
        except NotStaticError:
            whole = TensorFlowGraph("GraphDef", (None,) * len(reader.outputs), (), proto.SerializeToString())
            outputs = whole.apply(*inputs)
        return builder.finish(dict(zip(reader.outputs, outputs, strict=True)))


class TensorFlowGraph(ir.Deferred):
    """A whole graph in which some rank waits for the inputs."""

    source: bytes

    def translate(self, inputs: Sequence[Value | None]) -> Sequence[Value]:
        return _Reader(GraphDef.FromString(self.source)).run([x for x in inputs if x is not None])


def operator_names() -> list[str]:
    return [*_Reader(GraphDef()).operators, *_PLACEHOLDERS]


def _producer(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def _in_order(nodes: Sequence[Any]) -> dict[str, Any]:
    """The nodes by name, each after those that it uses."""
    by_name = {node.name: node for node in nodes}
    if len(by_name) < len(nodes):
        ((repeated, _),) = Counter(node.name for node in nodes).most_common(1)
        raise ModelError(f'two nodes are called "{repeated}"')
    sources = {node.name: [_producer(reference) for reference in node.input] for node in nodes}
    try:
        return {name: by_name[name] for name in graphlib.TopologicalSorter(sources).static_order() if name in by_name}
    except graphlib.CycleError as error:
        raise ModelError(f"these nodes depend on themselves: {', '.join(error.args[1][1:])}") from None


class _Scope:
    """The graph or a function, decoded once however often it is called."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.nodes = _in_order(nodes)
        self._attributes: dict[str, dict[str, Any]] = {}

    def attributes(self, node: Any, names: Sequence[str]) -> dict[str, Any]:
        if node.name not in self._attributes:
            self._attributes[node.name] = {
                key: protos.attribute_of(node.attr[key]) for key in names if key in node.attr
            }
        return self._attributes[node.name]


class _Reader:
    def __init__(self, graph: Any) -> None:
        self.graph, self.scopes = graph, dict[str, _Scope]()
        self.functions = {function.signature.name: function for function in graph.library.function}
        self.calls = call_limits(len(graph.node) + sum(len(function.node_def) for function in self.functions.values()))
        self.placeholders = [node for node in graph.node if node.op in _PLACEHOLDERS]
        self.operators = {
            **OPERATORS,
            **{name: Operator(functools.partial(self._named_call, name)) for name in self.functions},
            "Const": Operator(lambda *, value: ir.current_builder().adopt(value)),
            **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), Operator(self._partitioned_call)),
            **dict.fromkeys(("If", "StatelessIf"), Operator(self._if)),
            **dict.fromkeys(("Case", "StatelessCase"), Operator(self._case)),
            **dict.fromkeys(("While", "StatelessWhile"), Operator(self._while)),
        }

    @functools.cached_property
    def outputs(self) -> list[str]:
        used = {_producer(reference) for node in self.graph.node for reference in node.input}
        ends = [node for node in self.graph.node if node.name not in used]
        if names := [node.name for node in ends if node.op not in (*_PLACEHOLDERS, "NoOp", "Assert")]:
            return names
        raise ModelError("the graph has no outputs")

    def refuse_unknown_operators(self) -> None:
        unknown = {node.op for node in self._reachable_nodes()} - self.operators.keys() - set(_PLACEHOLDERS)
        if unfrozen := sorted(unknown & _UNFROZEN):
            raise UnsupportedError(f"the graph holds {', '.join(unfrozen)}; {protos.FREEZING}")
        if unknown:
            raise UnsupportedError(f"these operators are not supported: {', '.join(sorted(unknown))}")

    def _reachable_nodes(self) -> Iterator[Any]:
        """A library often keeps functions that only training would call."""
        pending, unseen = list(self.graph.node), dict(self.functions)
        while pending:
            yield (node := pending.pop())
            given = [attribute for name, attribute in node.attr.items() if not name.startswith("_")]
            for name in (node.op, *(f.name for attribute in given for f in (attribute.func, *attribute.list.func))):
                pending += unseen.pop(name).node_def if name in unseen else []

    def run(self, inputs: Sequence[Value]) -> Sequence[Value]:
        given = {node.name: x for node, x in zip(self.placeholders, inputs, strict=True)}
        outputs = self._evaluate(_Scope(self.graph.node), given, self.outputs)
        if not all(isinstance(y, Value) for y in outputs):
            raise UnsupportedError("an output is a tensor list")
        return outputs

    def _evaluate(self, scope: _Scope, given: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
        results = {name: [x] for name, x in given.items()}

        def lookup(reference: str) -> Any:
            """`node`, `node:1` or, in a function, `node:port:0`."""
            name, *port = reference.split(":")
            try:
                ports = self._ports(scope.nodes[name].op) if len(port) > 1 else ()
                return results[name][(ports.index(port[0]) if ports else 0) + (int(port[-1]) if port else 0)]
            except (LookupError, ValueError):
                raise ModelError(f'"{reference}" is used, but no node gives it') from None

        for node in (node for name, node in scope.nodes.items() if name not in given):
            with ir.current_builder().at(ir.Origin(node.name, node.op)):
                if (operator := self.operators.get(node.op)) is None:
                    raise ModelError("a function cannot hold this operator")
                inputs = [lookup(reference) for reference in node.input if not reference.startswith("^")]
                results[node.name] = operator.apply(inputs, scope.attributes(node, operator.attributes))
            for at, value in enumerate(results[node.name]):
                if isinstance(value, Value):
                    value.name = value.name or (f"{node.name}:{at}" if at else node.name)
        return [lookup(reference) for reference in wanted]

    def _ports(self, op: str) -> Sequence[str]:
        if op in self.functions:
            return [result.name for result in self.functions[op].signature.output_arg]
        return self.operators[op].ports

    def _call(self, name: str, inputs: Sequence[Any]) -> list[Any]:
        if (function := self.functions.get(name)) is None:
            raise ModelError(f'there is no function "{name}"')
        if name not in self.scopes:
            self.scopes[name] = _Scope(function.node_def)
        given = dict(zip((argument.name for argument in function.signature.input_arg), inputs, strict=True))
        wanted = [function.ret[y.name] for y in function.signature.output_arg]
        with self.calls.inside(len(function.node_def)):
            return self._evaluate(self.scopes[name], given, wanted)

    def _named_call(self, name: str, *inputs: Any) -> Sequence[Any]:
        return self._call(name, inputs)

    def _partitioned_call(self, *inputs: Any, f: Any) -> Sequence[Any]:
        return self._call(f.name, inputs)

    def _if(self, condition: Value, *inputs: Any, then_branch: Any, else_branch: Any) -> Sequence[Value]:
        """Any tensor but a scalar is true if it has elements."""
        truth = ir.constant(condition.size) > 0 if condition.rank else condition
        return ir.cond(
            truth, lambda: self._call(then_branch.name, inputs), lambda: self._call(else_branch.name, inputs)
        )

    def _case(self, index: Value, *inputs: Any, branches: Sequence[Any]) -> Sequence[Value]:
        """The last branch also takes every index that is out of range."""

        def among(first: int, last: int) -> Sequence[Value]:
            if first == last:
                return self._call(branches[first].name, inputs)
            middle = (first + last) // 2
            early = (index >= first) & (index <= middle)
            return ir.cond(early, lambda: among(first, middle), lambda: among(middle + 1, last))

        return among(0, max(len(branches) - 1, 0))

    def _while(self, *inputs: Any, cond: Any, body: Any) -> Sequence[Any]:
        return while_loop(functools.partial(self._call, cond.name), functools.partial(self._call, body.name), inputs)
