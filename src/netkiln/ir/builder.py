"""Builds a graph, typing, folding and sharing each node as it is added."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from typing import Any, Self

import numpy as np

from netkiln import ir
from netkiln.errors import AssumptionError, Error, InputError, ModelError, UnsupportedError
from netkiln.ir import dims
from netkiln.ir.checks import Check
from netkiln.ir.dims import RUN_COUNT, Dim, Expr, Symbol, symbols_of
from netkiln.ir.dtypes import DType
from netkiln.ir.graph import Graph, Node, Origin, recipe_of
from netkiln.ir.limits import MAX_BODY_DEPTH, require_within_limits
from netkiln.ir.literals import Constant, Dims
from netkiln.ir.op import Op
from netkiln.ir.types import TensorType, Type
from netkiln.ir.value import Value

Transform = Callable[[Node], Sequence[Value] | None]
"""Sees each new node, and may build and return values that replace its outputs. Those nodes come to it too."""

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)

open_builder = _current.get
"""The builder that is open, if any."""


class Builder:
    """Operators called inside `with builder:` add their nodes to it.

    `parent` makes it a branch or a loop body, which captures the outer values that it uses. `eager` evaluates every
    node at once. `optimistic` assumes that input sizes which meet in a broadcast are equal.
    """

    def __init__(
        self,
        *,
        parent: Builder | None = None,
        transform: Transform | None = None,
        eager: bool = False,
        optimistic: bool = False,
    ) -> None:
        self.parent, self.eager, self.optimistic = parent, eager, optimistic
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MAX_BODY_DEPTH:
            raise UnsupportedError(f"branches and loops nest more than {MAX_BODY_DEPTH} deep")
        self.iterations: tuple[Value, ...] = parent.iterations if parent else ()
        """The counters of the loops that are open, the innermost first."""
        self.transform: Transform | None = parent.transform if parent else transform
        self.origin: Origin | None = parent.origin if parent else None
        self.inputs: dict[str, Value] = {}
        self.declared: dict[str, Type] = {}
        self.captured: dict[Value, Value] = {}
        self.nodes: list[Node] = []
        self.entry_checks: list[Node] = []
        self.equalities: dict[Expr, Dim] = parent.equalities if parent else {}
        self.symbols: set[Symbol] = set(parent.symbols) if parent else {RUN_COUNT}
        """The symbols that have a value at this point."""
        self._entry_symbols: set[Symbol] = set()
        self._shared: dict[Hashable, tuple[Value, ...]] = {}
        self._tokens: list[Token[Builder | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens.pop())

    def at(self, origin: Origin | None) -> AbstractContextManager[None]:
        """Give this origin to the nodes made, and to the errors raised, inside."""
        return _AtOrigin(self, origin)

    def input(self, name: str, type: Type) -> Value:
        if name in self.inputs:
            raise ModelError(f'two inputs are called "{name}"')
        with self.at(Origin(name, "input")):
            if not all(
                isinstance(size, Expr) or (isinstance(size, int | np.integer) and size >= 0) for size in type.dims()
            ):
                raise ModelError(f"the sizes of {type} must be names or counts")
            require_within_limits(type)
        self.declared[name] = type
        self.inputs[name] = value = self.parameter(type, name)
        if self.parent is None:
            self._entry_symbols |= symbols_of(type.dims())
        return value

    def parameter(self, type: Type, name: str | None = None) -> Value:
        """A value that comes from outside, and brings the symbols in its type."""
        self.symbols |= symbols_of(type.dims())
        return Value(type.substitute(self.equalities), self, name=name)

    def add(
        self, op: Op, inputs: Sequence[Value | None], compute: DType | None = None, implementation: str | None = None
    ) -> tuple[Value, ...]:
        """The outputs of the operator: of a new node, of an equal older one, or constants."""
        if self.equalities:
            op = op.substitute(self.equalities)
        if isinstance(op, Check):
            self._require(op)
            return ()
        adopted = tuple([x if x is None or x.builder is self else self.adopt(x) for x in inputs])
        key = (op, adopted, compute, implementation)
        if (shared := self._shared.get(key)) is not None:
            return shared
        if adopted and adopted[0] is not None:
            op.check_dtype(adopted[0])
        node = Node(op, adopted, (), self.origin, (), compute, implementation)
        simple = op.simplify(*adopted)
        outputs = (self.adopt(simple),) if simple is not None else self._build(node)
        if not self.eager:
            self._shared[key] = outputs
        return outputs

    def repeat(self, old: Node, op: Op, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        """As `add`, for a node of a graph that is being rebuilt whole, so that the checks which it needs are here.

        Most nodes come through a pass with their inputs' types unchanged, and those are not typed again.
        """
        if self.equalities:
            op = op.substitute(self.equalities)
        if op is not old.op or not old.outputs or not self._are_like(old.inputs, inputs) or not self._may_define(old):
            return self.add(op, inputs, old.compute, old.implementation)
        key = (op, tuple(inputs), old.compute, old.implementation)
        if (shared := self._shared.get(key)) is not None:
            return shared
        node = Node(op, key[1], (), self.origin, old.defines, old.compute, old.implementation)
        self.symbols.update(old.defines)
        outputs = []
        for before in old.outputs:
            value = Value(before.type.substitute(self.equalities), self, node)
            value.is_constant = before.is_constant
            outputs.append(value)
        node.outputs = tuple(outputs)
        self._shared[key] = results = self._append(node)
        return results

    def _may_define(self, old: Node) -> bool:
        """A size keeps its symbol, and so later nodes their types, unless the graph could come to define it twice."""
        return not old.defines or (self.parent is None and self.symbols.isdisjoint(old.defines))

    def _are_like(self, olds: Sequence[Value | None], news: Sequence[Value | None]) -> bool:
        """Whether typing and folding could tell no difference between two lists of inputs."""
        if len(olds) != len(news):
            return False
        for old, new in zip(olds, news, strict=True):
            if old is None or new is None:
                if old is not new:
                    return False
                continue
            if new.builder is not self or not isinstance(old.type, TensorType):
                return False  # what a container holds depends on the nodes that made it
            if new.type is not old.type and new.type != old.type:
                return False
            before, after = old.node and old.node.op, new.node and new.node.op
            if before is not after and (old.is_constant or new.is_constant or Dims in (type(before), type(after))):
                return False
            if old.is_constant != new.is_constant:
                return False
        return True

    def _build(self, node: Node) -> tuple[Value, ...]:
        if type(node.op) is Constant and not node.inputs:  # a third of all nodes, with nothing to infer or fold
            require_within_limits(tensor := node.op.infer())
            value = Value(tensor, self, node)
            value.is_constant = True
            if self.eager and self.transform is None:
                return (value,)  # with no cycle through its node, the array is freed as soon as it is unused
            node.outputs = (value,)
            return self._append(node)
        results = ir.inference.results_of(node, self)
        values = [result for result in results if isinstance(result, Value)]
        if len(values) == len(results) and (results or self.eager):
            return tuple(values)
        outputs = []
        mentioned: set[Symbol] = set()
        for result in results:
            found = result.type if isinstance(result, Value) else result
            if self.equalities:
                found = found.substitute(self.equalities)
            outputs.append(Value(found, self, node))
            _note_symbols(found, mentioned)
        node.outputs = tuple(outputs)
        if new := mentioned - self.symbols:
            node.defines = tuple(sorted(new, key=dims.sort_key))
            self.symbols |= new
        elif _are_constant(node.inputs) and not node.op.symbols and ir.inference.can_evaluate(node.op):
            for output in outputs:
                output.is_constant = True
        return self._append(node)

    def _append(self, node: Node) -> tuple[Value, ...]:
        """Keep a typed node, and show it to the transform."""
        place = len(self.nodes)
        if not self.eager:
            self.nodes.append(node)
        replacement = self.transform(node) if self.transform else None
        if replacement is not None and not node.outputs:  # it has an effect, so being unused would not drop it
            del self.nodes[place]
        return node.outputs if replacement is None else tuple(map(self.adopt, replacement))

    def adopt(self, value: Value) -> Value:
        """This builder's stand-in for a value: itself, a copy of a constant, or a capture from outside."""
        if value.builder is self:
            return value
        if value.is_constant or isinstance(value.op, Dims):
            return self._copy(value)
        if self.parent is None:
            raise ModelError(f"{value!r} belongs to another graph")
        outer = self.parent.adopt(value)
        if outer not in self.captured:
            self.captured[outer] = self.parameter(outer.type, outer.name)
        return self.captured[outer]

    def _copy(self, value: Value) -> Value:
        if isinstance(value.op, Constant) and value.node is not None:
            with self, self.at(value.node.origin):
                (copy,) = self.add(value.op, ())
            copy.name = copy.name or value.name
            return copy
        copies: dict[Value, Value] = {}
        for node in recipe_of(value):
            with self, self.at(node.origin):
                inputs = [None if x is None else copies[x] for x in node.inputs]
                results = self.add(node.op, inputs, node.compute, node.implementation)
            for old, new in zip(node.outputs, results, strict=True):
                copies[old], new.name = new, new.name or old.name
        return copies[value]

    def redirect(self, old: Value, new: Value) -> None:
        """From now on, building again what gave the old value gives the new one."""
        for key, outputs in self._shared.items():
            if old in outputs:
                self._shared[key] = tuple(new if y is old else y for y in outputs)

    def _require(self, check: Check) -> None:
        verdict = check.verdict()
        if verdict is False:
            kind = AssumptionError if check.assumed else InputError if self.eager else ModelError
            raise kind(check.describe())
        key = (check.left, check.relation, check.right)
        if verdict or key in self._shared:
            return
        self._shared[key] = ()
        if not check.symbols <= self._entry_symbols:
            self.nodes.append(Node(check, (), (), self.origin))
            return
        if self.optimistic and check.relation == "broadcast":
            hope = check.replace(relation="==", assumed=True)
            check = check if hope.verdict() is False else hope
        self.entry_checks.append(Node(check, (), (), self.origin))
        if check.relation == "==" and (solution := dims.solve(check.left, check.right)):
            self._unify(*solution)

    def _unify(self, atom: Expr, value: Dim) -> None:
        """Use an equality everywhere, which is sound because it is checked before any node runs."""
        change = {atom: value}
        for old, new in list(self.equalities.items()):
            self.equalities[old] = dims.substitute(new, change)
            if not isinstance(old, Symbol) and isinstance(renamed := dims.substitute(old, change), dims.Applied):
                self.equalities[renamed] = self.equalities[old]
        self.equalities[atom] = value
        for held in (*self.inputs.values(), *(output for node in self.nodes for output in node.outputs)):
            if any(isinstance(dim, Expr) and not dim.symbols.isdisjoint(atom.symbols) for dim in held.type.dims()):
                held.type = held.type.substitute(change)

    def finish(self, outputs: Mapping[str, Value], **details: Any) -> Graph:
        """The graph of the nodes that these outputs need. `details` are Graph's other fields."""
        results = {name: self.adopt(value) for name, value in outputs.items()}
        nodes = self.entry_checks + needed_nodes(self.nodes, results.values())
        return Graph(dict(self.inputs), results, nodes, dict(self.declared), is_typed=True, **details)


class _AtOrigin:
    """A class, since a generator takes three times as long, and every pass enters one for each node."""

    def __init__(self, builder: Builder, origin: Origin | None) -> None:
        self._builder, self._origin = builder, origin

    def __enter__(self) -> None:
        self._outer = self._builder.origin
        self._builder.origin = self._origin or self._outer

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._builder.origin = self._outer
        if isinstance(error, Error):
            error.node = error.node or (str(self._origin) if self._origin else None)


def _note_symbols(type: Type, found: set[Symbol]) -> None:
    for dim in type.dims():
        if isinstance(dim, Expr):
            found |= dim.symbols


def _are_constant(inputs: Iterable[Value | None]) -> bool:
    return all(x is None or x.is_constant for x in inputs)


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those that have an effect, or that give the outputs or their sizes."""
    values = set(outputs)
    symbols = set(symbols_of(dim for value in values for dim in value.type.dims()))
    kept = []
    for node in reversed(nodes):
        if node.op.has_effect or not values.isdisjoint(node.outputs) or not symbols.isdisjoint(node.defines):
            kept.append(node)
            values.update(node.operands)
            symbols |= node.op.symbols
            for value in node.outputs:
                _note_symbols(value.type, symbols)
    return kept[::-1]


def current_builder() -> Builder:
    return _current.get() or builder_for(())


def builder_for(operands: Iterable[object]) -> Builder:
    """The builder that is open, or else that of the first value."""
    builder = _current.get() or next((x.builder for x in operands if isinstance(x, Value)), None)
    if builder is None:
        raise ModelError("no graph is being built")
    return builder
