"""Applies rules to each node as the graph is rebuilt, so that one forward pass reaches a fixed point."""

from __future__ import annotations

import inspect
import typing
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from netkiln import ir
from netkiln.errors import Error, NotStaticError
from netkiln.ir import Graph, Node, Value
from netkiln.ir.records import record
from netkiln.rewrite.patterns import Pattern, trace

_Function = TypeVar("_Function", bound=Callable[..., Value | None])
_DEEPEST = 40  # rules that fire on each other's results this many times over are going round in circles


@record
class Rule:
    pattern: Pattern
    roots: tuple[type[ir.Op], ...]
    build: Callable[..., Value | None]
    parameters: tuple[str, ...]
    for_compiling: bool


@record
class Firing:
    rule: str
    origin: ir.Origin | None


RULES: dict[str, Rule] = {}
"""By name, in the order in which they are tried."""


def rule(pattern: Callable[..., Value], *, for_compiling: bool = False) -> Callable[[_Function], _Function]:
    """Register a function that builds a replacement for what the pattern matches, or declines with None.

    The function's annotations say what the pattern's variables match: `Value` any value, `Value | None` an optional
    input, `float` a constant of one element, and an operator class any such operator. A parameter called `matched`
    gets the value being replaced. A replacement of another type than that is discarded. A rule `for_compiling` is
    left out when a graph is rewritten to be saved.
    """

    def register(build: _Function) -> _Function:
        if (first := RULES.get(build.__name__)) and first.build.__module__ != build.__module__:
            raise Error(f'{first.build.__module__} already defines a rewrite rule called "{build.__name__}"')
        traced = trace(pattern, typing.get_type_hints(build))
        parameters = tuple(inspect.signature(build).parameters)
        RULES[build.__name__] = Rule(traced, traced.roots(), build, parameters, for_compiling)
        return build

    return register


LoopRule = Callable[[Node], Sequence[Value] | None]

LOOP_RULES: dict[str, tuple[LoopRule, bool]] = {}
"""Each with whether it is only for compiling, in the order in which they are tried."""


def loop_rule(*, for_compiling: bool = False) -> Callable[[LoopRule], LoopRule]:
    """Register a function that builds a replacement for a Loop's outputs, after the other rules have seen its body."""

    def register(build: LoopRule) -> LoopRule:
        LOOP_RULES[build.__name__] = build, for_compiling
        return build

    return register


GraphRule = Callable[[Graph], Graph | None]

GRAPH_RULES: dict[str, GraphRule] = {}


def graph_rule(build: GraphRule) -> GraphRule:
    """Register a function that may replace the whole graph. It runs only when compiling, after the other rules."""
    GRAPH_RULES[build.__name__] = build
    return build


def _rounds_coarsely(node: Node) -> bool:
    """Whether it is arithmetic on floats of 8 bits or fewer, where one rounding less may double the answer."""
    types = [x.type for x in (*node.operands[:1], *node.outputs)]
    is_tiny = all(isinstance(type, ir.TensorType) and type.dtype in ir.dtypes.TINY_FLOATS for type in types)
    return is_tiny and not isinstance(node.op, ir.Reindex | ir.Cast)


class _Rewriter(ir.Replay):
    def __init__(self, graph: Graph, disabled: Collection[str], limit: int | None, compiling: bool) -> None:
        super().__init__()
        names = [*RULES, *LOOP_RULES, *GRAPH_RULES]
        if unknown := sorted(set(disabled) - set(names)):
            raise Error(f"no rewrite rule is called {', '.join(unknown)}; the rules are {', '.join(names)}")
        self.loop_rules = {
            name: build
            for name, (build, for_compiling) in LOOP_RULES.items()
            if name not in disabled and (compiling or not for_compiling)
        }
        self.graph_rules = {name: build for name, build in GRAPH_RULES.items() if compiling and name not in disabled}
        wanted = {name: rule for name, rule in RULES.items() if compiling or not rule.for_compiling}
        self.rules = {name: rule for name, rule in wanted.items() if name not in disabled}
        self.by_root: dict[type[ir.Op], list[tuple[str, Rule]]] = {}
        self.by_kinds: dict[tuple[type, ...], list[tuple[str, Rule]]] = {}
        self.limit, self.depth = limit, 0
        self.firings: list[Firing] = []
        self.readers = Counter(graph.outputs.values())
        for node in graph.walk():
            self.readers.update({*node.operands, *(y for body in node.op.bodies() for y in body.outputs.values())})

    def run(self, graph: Graph) -> Graph:
        graph = ir.rebuild(graph, self, replay=self)
        for name, build in self.graph_rules.items():
            if len(self.firings) != self.limit and (changed := build(graph)) is not None:
                self.firings.append(Firing(name, None))
                graph = changed
        return graph

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        results = super().emit(node, inputs)
        inherit_readers(node.outputs, results)
        return results

    def __call__(self, node: Node) -> Sequence[Value] | None:
        if isinstance(node.op, ir.Loop):
            return self._rewrite_loop(node, node.op)
        candidates = self._candidates(node)
        if not candidates or len(node.outputs) != 1 or _rounds_coarsely(node):
            return None
        for name, rule in candidates:
            for found in rule.pattern.match(node.outputs[0], node, {"matched": node.outputs[0]}):
                if len(self.firings) == self.limit:
                    return None
                arguments = [found.get(parameter) for parameter in rule.parameters]
                if (result := self._fire(name, arguments, node)) is not None:
                    return [result]
        return None

    def _candidates(self, node: Node) -> list[tuple[str, Rule]]:
        """The rules that may match, judged once for each class of operator with the classes that make its inputs."""
        kind = type(node.op)
        if kind not in self.by_root:
            self.by_root[kind] = [(name, rule) for name, rule in self.rules.items() if issubclass(kind, rule.roots)]
        if not (rules := self.by_root[kind]):
            return rules
        kinds = (kind, *[type(None if x is None else x.op) for x in node.inputs])
        if kinds not in self.by_kinds:
            self.by_kinds[kinds] = [(name, rule) for name, rule in rules if rule.pattern.may_match(kind, kinds[1:])]
        return self.by_kinds[kinds]

    def _rewrite_loop(self, node: Node, op: ir.Loop) -> Sequence[Value] | None:
        if any(isinstance(inner.op, ir.Deferred) for inner in op.body.walk()):
            return None  # it is rewritten once its ranks are known
        for name, build in self.loop_rules.items():
            if len(self.firings) == self.limit:
                break
            number = len(self.firings)
            self.firings.append(Firing(name, node.origin))
            if (results := build(node)) is not None:
                return results
            del self.firings[number:]
        return None

    def _fire(self, name: str, arguments: Sequence[object], node: Node) -> Value | None:
        if self.depth == _DEEPEST:
            raise Error(f'the rewrite rule "{name}" keeps matching its own result')
        number = len(self.firings)
        self.firings.append(Firing(name, node.origin))  # numbered before the firings that it sets off
        self.depth += 1
        try:
            result = self.rules[name].build(*arguments)
        except NotStaticError:
            result = None
        finally:
            self.depth -= 1
        if result is not None and result.type == node.output.type:
            return result
        del self.firings[number]
        return None


def readers(value: Value) -> int:
    """For a rule: how many nodes and outputs read the value, so that it does not compute a shared one twice."""
    rewriter = value.builder.transform
    assert isinstance(rewriter, _Rewriter)
    return max(rewriter.readers[value], 1)


def inherit_readers(old: Sequence[Value], new: Sequence[Value]) -> None:
    """While rules are at work, note that each new value has the readers of the old one that it replaces."""
    if isinstance(rewriter := ir.current_builder().transform, _Rewriter):
        for before, after in zip(old, new, strict=True):
            rewriter.readers[after] = max(rewriter.readers[after], rewriter.readers[before])


def rewrite(
    graph: Graph, *, disabled: Collection[str] = (), limit: int | None = None, compiling: bool = False
) -> Graph:
    """The graph with every rule applied but those named. `limit` stops after that many firings, for bisection."""
    result = _Rewriter(graph, disabled, limit, compiling).run(graph)
    if (reread := graph.reread) is not None:
        result.reread = lambda **options: rewrite(
            reread(**options), disabled=disabled, limit=limit, compiling=compiling
        )
    return result


def firings(graph: Graph, *, disabled: Collection[str] = (), compiling: bool = False) -> list[Firing]:
    """What `rewrite` does to the graph, in the order in which `limit` counts."""
    rewriter = _Rewriter(graph, disabled, None, compiling)
    rewriter.run(graph)
    return rewriter.firings
