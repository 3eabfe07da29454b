"""Patterns: expressions traced on placeholder values, and matched against the nodes behind a real value."""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Node, Op, Value

Bindings: TypeAlias = dict[str, Any]

_COMMUTATIVE = (ir.Add, ir.Mul, ir.Max, ir.Min, ir.And, ir.Or, ir.Xor, ir.Equal)
_PLACEHOLDER = ir.TensorType(ir.F64, ())


def maker(value: Value | None) -> Node | None:
    """The node that made the value, unless the user has pinned how that node is computed."""
    node = None if value is None else value.node
    return node if node is not None and node.compute is None and node.implementation is None else None


def scalar_in(value: Value, node: Node) -> Any:
    """The number in a one-element constant that adds no axes to the node's other operands, or else None."""
    number = ir.scalar_of(value)
    if number is None or not value.rank or any(x is not value and x.rank >= value.rank for x in node.operands):
        return number
    return None


class Pattern:
    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        """Each way to extend `found` so that the value, an input of `reader`, fits."""
        raise NotImplementedError

    def roots(self) -> tuple[type[Op], ...]:
        """The operators that a matching value can come from."""
        raise ModelError("a pattern must apply an operator")

    def may_match(self, kind: type, operand_kinds: Sequence[type] = ()) -> bool:
        """False if no value can match that an operator of this class makes, from operands that those classes make."""
        return True


def _bind(name: str, content: object, found: Bindings) -> Iterator[Bindings]:
    if name not in found:
        yield {**found, name: content}
    elif found[name] == content:
        yield found


@dataclass(eq=False)
class _AnyValue(Pattern):
    name: str
    optional: bool

    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        return _bind(self.name, value, found) if value is not None or self.optional else iter(())


@dataclass(eq=False)
class _AnyNumber(Pattern):
    name: str

    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        number = None if value is None else scalar_in(value, reader)
        return _bind(self.name, number, found) if isinstance(number, int | float) else iter(())

    def may_match(self, kind: type, operand_kinds: Sequence[type] = ()) -> bool:
        return issubclass(kind, ir.Constant)


@dataclass(eq=False)
class _Literal(Pattern):
    """Whole numbers and halves match exactly; the rest match as the value's type would round them."""

    number: float

    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        if value is None or not isinstance(number := scalar_in(value, reader), int | float):
            return
        slack = 0.0
        if value.dtype in ir.FLOATS and self.number % 0.5:
            slack = float(ir.dtypes.facts_of(value.dtype).eps) * (0.5 if value.dtype in ir.NARROW_FLOATS else 4)
        if math.isclose(number, self.number, rel_tol=slack):
            yield found

    def may_match(self, kind: type, operand_kinds: Sequence[type] = ()) -> bool:
        return issubclass(kind, ir.Constant)


@dataclass(eq=False)
class _Either(Pattern):
    choices: tuple[Pattern, ...]

    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        for choice in self.choices:
            yield from choice.match(value, reader, found)

    def roots(self) -> tuple[type[Op], ...]:
        return tuple(kind for choice in self.choices for kind in choice.roots())

    def may_match(self, kind: type, operand_kinds: Sequence[type] = ()) -> bool:
        return any(choice.may_match(kind, operand_kinds) for choice in self.choices)


@dataclass(eq=False)
class _Both(Pattern):
    first: Pattern
    second: Pattern

    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        for extended in self.second.match(value, reader, found):
            yield from self.first.match(value, reader, extended)

    def may_match(self, kind: type, operand_kinds: Sequence[type] = ()) -> bool:
        return self.second.may_match(kind, operand_kinds)


@dataclass(eq=False)
class _Applied(Pattern):
    kinds: tuple[type[Op], ...]
    wanted: Op | str
    """The exact operator, or the name that any operator of these kinds is bound to."""
    inputs: tuple[Pattern, ...]

    def match(self, value: Value | None, reader: Node, found: Bindings) -> Iterator[Bindings]:
        node = maker(value)
        if node is None or not isinstance(node.op, self.kinds) or node.outputs[0] is not value:
            return iter(())
        if isinstance(self.wanted, str):
            if found.get(self.wanted, node.op) != node.op:
                return iter(())
            found = {**found, self.wanted: node.op}
        elif self.wanted != node.op:
            return iter(())
        return self._match_node(node, found)

    def _match_node(self, node: Node, found: Bindings) -> Iterator[Bindings]:
        count = len(self.inputs)
        if len(node.inputs) > count and any(x is not None for x in node.inputs[count:]):
            return
        inputs = node.inputs + (None,) * (count - len(node.inputs))
        yield from self._match_from(0, inputs, node, found)
        if isinstance(node.op, _COMMUTATIVE) and inputs[0] is not inputs[1]:
            yield from self._match_from(0, inputs[::-1], node, found)

    def _match_from(self, at: int, inputs: Sequence[Value | None], node: Node, found: Bindings) -> Iterator[Bindings]:
        if at == len(self.inputs):
            yield found
            return
        for extended in self.inputs[at].match(inputs[at], node, found):
            yield from self._match_from(at + 1, inputs, node, extended)

    def roots(self) -> tuple[type[Op], ...]:
        return self.kinds

    def may_match(self, kind: type, operand_kinds: Sequence[type] = ()) -> bool:
        if not issubclass(kind, self.kinds):
            return False
        orders = [operand_kinds, operand_kinds[::-1]] if issubclass(kind, _COMMUTATIVE) else [operand_kinds]
        return any(all(part.may_match(own) for part, own in zip(self.inputs, order, strict=False)) for order in orders)


class _AnyOp(Op, abstract=True):
    variable: str
    kinds: tuple[type[Op], ...]


class _Connective(Op, abstract=True):
    needs_all: bool


def either(*choices: Value) -> Value:
    """In a pattern: any one of these expressions."""
    return _Connective(False)(*choices)


def both(variable: Value, expression: Value) -> Value:
    """In a pattern: the expression, with the variable bound to its value."""
    return _Connective(True)(variable, expression)


def product(a: Value, b: Value, number: float) -> Value:
    """In a pattern: the three factors, multiplied in any order."""
    return either(a * b * number, a * number * b, b * number * a)


class _Tracer(ir.Builder):
    """Records what a pattern's function applies, with no typing and no folding."""

    def __init__(self) -> None:
        super().__init__()
        self.patterns: dict[Value | None, Pattern] = {}

    def hold(self, pattern: Pattern) -> Value:
        value = Value(_PLACEHOLDER, self)
        self.patterns[value] = pattern
        return value

    def add(self, op: Op, inputs: Sequence[Value | None], *tags: Any, **named: Any) -> tuple[Value, ...]:
        parts = tuple(self.patterns[x] for x in inputs)
        match op:
            case ir.Cast(ir.F64):  # what promotion does to every operand
                return (self.hold(parts[0]),)
            case ir.Constant(array):
                return (self.hold(_Literal(float(array.item()))),)
            case _Connective(needs_all):
                return (self.hold(_Both(*parts) if needs_all else _Either(parts)),)
            case _AnyOp(variable, kinds):
                return (self.hold(_Applied(kinds, variable, parts)),)
        return (self.hold(_Applied((type(op),), op, parts)),)

    def variable(self, name: str, annotation: object) -> Value | Op:
        kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
        if Value in kinds:
            return self.hold(_AnyValue(name, optional=type(None) in kinds))
        if annotation is float:
            return self.hold(_AnyNumber(name))
        if all(isinstance(kind, type) and issubclass(kind, Op) for kind in kinds):
            return _AnyOp(name, typing.cast("tuple[type[Op], ...]", kinds))
        raise ModelError(f'the pattern variable "{name}" must be annotated as a Value, a float or an operator')


def trace(expression: Callable[..., Value], annotations: Mapping[str, object]) -> Pattern:
    """The pattern that a function spells. A parameter that is not annotated stands for any value."""
    with _Tracer() as tracer:
        names = inspect.signature(expression).parameters
        return tracer.patterns[expression(*(tracer.variable(name, annotations.get(name, Value)) for name in names))]
