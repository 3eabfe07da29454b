"""Evaluates NNEF's compositional syntax, which adds the operators that it reaches to the graph being built."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.nnef import syntax
from netkiln.formats.nnef.emitter import type_name
from netkiln.formats.nnef.table import READERS, Operator, Site
from netkiln.formats.nnef.values import Unbound, bounded, combine, convert, describe, is_dim

MAX_DEPTH = 200
"""How deep expressions and fragments may nest together."""

BASE_STEPS, _STEPS_PER_TOKEN, _STEPS_PER_OPERATOR = 500_000, 40, 20
_MAX_ARRAY_DEPTH = 16
_DEPTH_OF_A_SCAN = 16  # tracing a loop's body takes much of Python's stack
_UNARY = {"-": "neg", "+": "copy", "!": "not"}
_BINARY = {"+": "add", "-": "sub", "*": "mul", "/": "div", "^": "pow", "&&": "and", "||": "or"}
_BINARY |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_SETTLED_BY = {"&&": False, "||": True}
_GENERIC = "?"  # the key in a scope for the type that a generic fragment was given

Scope = dict[str, Any]
_T = TypeVar("_T")


def _length_of(items: object) -> int:
    return len(items if isinstance(items, str) else convert(items, list[object]))


def _scalar(x: object) -> float:
    return float(x if isinstance(x, str) else convert(x, float))


BUILTINS: dict[str, Callable[[Any], Any]] = {
    "length_of": _length_of,
    "range_of": lambda items: list(range(_length_of(items))),
    "shape_of": lambda x: list(x.shape) if isinstance(x, ir.Value) else [],
    "scalar": _scalar,
    "integer": lambda x: x if is_dim(x) else bounded(int(_scalar(x))),
    "logical": lambda x: bool(x if isinstance(x, str) else _scalar(x)),
    "string": lambda x: str(x).lower() if isinstance(x, bool) else str(x),
}


class Evaluator:
    def __init__(self, document: syntax.Document, own: Mapping[str, Operator]) -> None:
        """`own` are the operators that only the model's reader can supply."""
        self.document, self.own = document, own
        self.symbols: dict[str, Any] = {name: Unbound(name) for name in document.symbols}
        """What the names of sizes stand for; every scope sees them."""
        self.limit = BASE_STEPS + _STEPS_PER_TOKEN * document.length
        self.steps = self.depth = 0

    def operator(self, name: str) -> Operator | None:
        return self.own.get(name) or READERS.get(name)

    def fragment(self, name: str) -> syntax.Fragment | None:
        """The model's own definition, which wins over a standard operator of that name."""
        found = self.document.fragments.get(name)
        return found if found and found.body is not None else None

    def lacking(self) -> list[str]:
        return sorted(
            name
            for name in self.document.invoked
            if not (name in BUILTINS or self.fragment(name) or self.operator(name))
        )

    def charge(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self.limit:
            raise ModelError(f"the fragments and arrays take more than {self.limit} steps to expand")

    def weighed(self, value: _T) -> _T:
        """Charge for all that an array holds, since arrays that share their items can double with each line."""
        level: list[object] = [value]
        for _ in range(_MAX_ARRAY_DEPTH):
            self.charge(sum(len(items) for items in level if isinstance(items, list | tuple | str)))
            if not (level := [item for items in level if isinstance(items, list | tuple) for item in items]):
                return value
        raise ModelError(f"an array nests more than {_MAX_ARRAY_DEPTH} deep")

    def evaluate(self, expression: syntax.Expression, scope: Scope) -> Any:
        self.charge(1)
        self.depth += 1
        try:
            if self.depth > MAX_DEPTH:
                raise ModelError(f"fragments and expressions nest more than {MAX_DEPTH} deep")
            match expression:
                case syntax.Name(name):
                    if name not in scope and name not in self.symbols:
                        raise ModelError(f'"{name}" is not defined')
                    return scope[name] if name in scope else self.symbols[name]
                case syntax.Invocation(name, generic):
                    kind = scope.get(_GENERIC) if generic == "?" else generic
                    return self._invoke(name, *self._arguments(expression, scope), kind)
                case syntax.Group(container, items):
                    return self.weighed(container([self.evaluate(item, scope) for item in items]))
                case syntax.Unary(sign, operand):
                    return self._unary(sign, self.evaluate(operand, scope))
                case syntax.Chain(first, rest):
                    value = self.evaluate(first, scope)
                    for sign, operand in rest:
                        if not (sign in _SETTLED_BY and value is _SETTLED_BY[sign]):
                            value = self._binary(sign, value, self.evaluate(operand, scope))
                    return value
                case syntax.Conditional(condition, then, otherwise):
                    return self.evaluate(then if convert(self.evaluate(condition, scope), bool) else otherwise, scope)
                case syntax.Index(array, index):
                    return _item(self.evaluate(array, scope), convert(self.evaluate(index, scope), int))
                case syntax.Range(array, start, stop):
                    bounds = [x if x is None else convert(self.evaluate(x, scope), int) for x in (start, stop)]
                    return self.weighed(_items(self.evaluate(array, scope))[slice(*bounds)])
                case syntax.Comprehension():
                    return self.weighed(list(self._comprehend(expression, scope)))
            return expression
        finally:
            self.depth -= 1

    def evaluate_as(self, operator: Operator, call: syntax.Invocation, scope: Scope) -> Any:
        """The result of an invocation whose place gives it a meaning of its own."""
        return self._apply(call.name, *self._arguments(call, scope), call.generic, operator)

    def _arguments(self, call: syntax.Invocation, scope: Scope) -> tuple[list[Any], Scope]:
        positional = [self.evaluate(item, scope) for item in call.positional]
        return positional, {key: self.evaluate(item, scope) for key, item in call.named}

    def _unary(self, sign: str, value: Any) -> Any:
        if isinstance(value, ir.Value):
            return self._apply(_UNARY[sign], [value], {})
        return not convert(value, bool) if sign == "!" else combine("*", -1 if sign == "-" else 1, value)

    def _binary(self, sign: str, a: object, b: object) -> Any:
        if sign in _BINARY and (isinstance(a, ir.Value) or isinstance(b, ir.Value)):
            return self._apply(_BINARY[sign], [a, b], {})
        self.weighed((a, b))
        return self.weighed(combine(sign, a, b))

    def _comprehend(self, comprehension: syntax.Comprehension, scope: Scope) -> Iterator[Any]:
        columns = [_items(self.evaluate(array, scope)) for _, array in comprehension.loops]
        if len(set(map(len, columns))) > 1:
            raise ModelError("the arrays of a comprehension differ in length")
        self.charge(len(scope))
        inner = dict(scope)
        for row in zip(*columns, strict=True):
            for (target, _), item in zip(comprehension.loops, row, strict=True):
                inner.update(unpack(target, item))
            if convert(self.evaluate(comprehension.condition, inner), bool):
                yield self.evaluate(comprehension.item, inner)

    def _invoke(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], generic: str | None) -> Any:
        if fragment := self.fragment(name):
            results = tuple(self.expand(fragment, arguments, keywords, generic).values())
            return results[0] if len(results) == 1 else results
        try:
            if name in BUILTINS and len(arguments) == 1:
                return self.weighed(BUILTINS[name](self.weighed(*arguments)))
        except (ValueError, OverflowError):
            raise ModelError(f"{name} cannot take {describe(*arguments)}") from None
        return self._apply(name, arguments, keywords, generic)

    def expand(
        self,
        fragment: syntax.Fragment,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        generic: str | None = None,
    ) -> Scope:
        """A fragment's results, by name."""
        self.charge(len(fragment.parameters) + len(fragment.results))
        scope = _bind(fragment.name, list(fragment.parameters), arguments, keywords)
        for name, default in fragment.parameters.items():
            if name not in scope and default is None:
                raise ModelError(f'{fragment.name} lacks the argument "{name}"')
            if name not in scope and default is not None:
                scope[name] = self.evaluate(default, {})
        deduced = next((type_name(x.dtype) for x in scope.values() if isinstance(x, ir.Value)), None)
        scope[_GENERIC] = generic or deduced or fragment.generic
        for assignment in fragment.body or ():
            scope.update(unpack(assignment.target, self.evaluate(assignment.value, scope)))
        return results_of(fragment, scope)

    def _apply(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        generic: str | None = None,
        operator: Operator | None = None,
    ) -> Any:
        operator = operator or self.operator(name)
        if operator is None:
            raise ModelError(f"{name} takes one argument" if name in BUILTINS else f"{name} must be a whole statement")
        self.charge(_STEPS_PER_OPERATOR)
        given = _bind(name, list(operator.parameters), arguments, keywords)
        self.weighed(list(given.values()))
        site = Site(generic, self.document.tract, self.symbols, self._expand_named)
        result = operator(name, site, given)
        self.charge(_STEPS_PER_OPERATOR * len(result) if isinstance(result, list) else 0)
        return result

    def _expand_named(self, name: str, keywords: Mapping[str, Any]) -> Scope:
        fragment = self.fragment(name)
        if fragment is None:
            raise ModelError(f'there is no fragment "{name}"')
        self.depth += _DEPTH_OF_A_SCAN
        try:
            return self.expand(fragment, [], keywords)
        finally:
            self.depth -= _DEPTH_OF_A_SCAN


def _bind(name: str, parameters: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Scope:
    if len(arguments) > len(parameters):
        raise ModelError(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
    if unknown := set(keywords) - set(parameters[len(arguments) :]):
        raise ModelError(f'{name} cannot take the argument "{min(unknown)}" here')
    return {**dict(zip(parameters, arguments, strict=False)), **keywords}


def results_of(fragment: syntax.Fragment, scope: Scope) -> Scope:
    if missing := [name for name in fragment.results if name not in scope]:
        raise ModelError(f'{fragment.name} does not assign its result "{missing[0]}"')
    return {name: scope[name] for name in fragment.results}


def unpack(target: syntax.Expression, value: Any) -> Iterator[tuple[str, Any]]:
    """What an assignment gives each name."""
    if isinstance(target, syntax.Name):
        yield target.text, value
    elif isinstance(target, syntax.Group):
        if not isinstance(value, list | tuple) or len(value) != len(target.items):
            raise ModelError(f"{describe(value)} cannot be assigned to {len(target.items)} names")
        for part, item in zip(target.items, value, strict=True):
            yield from unpack(part, item)


def _items(value: object) -> Sequence[Any]:
    if isinstance(value, ir.Value) and value.rank == 1 and (known := value.known_dims()) is not None:
        return known
    if not isinstance(value, list | tuple | str):
        raise ModelError(f"{describe(value)} has no items")
    return value


def _item(value: object, index: int) -> Any:
    items = _items(value)
    if not 0 <= index < len(items):
        raise ModelError(f"index {index} is out of range for {describe(items)}")
    return items[index]
