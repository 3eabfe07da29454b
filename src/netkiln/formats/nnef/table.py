"""NNEF's operator table: one set of readers for both dialects, and the writers of each."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.nnef.emitter import KHRONOS_TYPES, TRACT_TYPES, Emitter, Spelling
from netkiln.formats.nnef.values import aligned, convert, one_type
from netkiln.formats.table import REQUIRED, Entry, Lowering, Row, Table

Writer = Callable[..., Spelling]
"""Takes the emitter, the operator and the node's inputs, and gives the right-hand side for the node's outputs."""

_FIELD_KINDS: dict[object, object] = {key: kind for kind in (int, float, bool) for key in (kind, kind.__name__)}
"""By a field's annotation, which is text in some modules."""

_Choice = TypeVar("_Choice")
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Site:
    """What an operator may need to know of the place where it is invoked."""

    generic: str | None
    tract: bool
    symbols: dict[str, Any]
    expand: Callable[[str, Mapping[str, Any]], dict[str, Any]]
    """Gives the results of one of the model's fragments, by name."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    parameters: dict[str, tuple[Any, Any]]
    """Each one's annotation and default."""
    takes_site: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Operator":
        """The function's signature is the operator's, apart from a first parameter called `site`."""
        parameters = {
            name.rstrip("_"): (found.annotation, REQUIRED if found.default is found.empty else found.default)
            for name, found in inspect.signature(function).parameters.items()
        }
        return cls(function, parameters, parameters.pop("site", None) is not None)

    def __call__(self, name: str, site: Site, given: Mapping[str, Any]) -> Any:
        arguments: list[Any] = [site] if self.takes_site else []
        for key, (kind, default) in self.parameters.items():
            if key not in given and default is REQUIRED:
                raise ModelError(f'{name} lacks the argument "{key}"')
            try:
                arguments.append(convert(given[key], kind) if key in given else default)
            except ModelError as error:
                raise ModelError(f'the argument "{key}" of {name}: {error.cause}') from None
        try:
            return self.function(*arguments)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ModelError(f"the arguments of {name} do not fit together: {error}") from error


class Dialect(Table[None, Writer]):
    def __init__(self, title: str, types: Set[ir.DType]) -> None:
        super().__init__(title)
        self.types = types

    def writer(self, node: ir.Node, version: int = 1) -> Writer | None:
        types = [value.type for value in (*node.operands, *node.outputs)]
        held = all(isinstance(type, ir.TensorType) and type.dtype in self.types for type in types)
        return super().writer(node, version) if held else None


READERS: dict[str, Operator] = {}
TRACT, KHRONOS = Dialect("NNEF", TRACT_TYPES), Dialect("Khronos' NNEF", KHRONOS_TYPES)
BOTH = (TRACT, KHRONOS)
Dialects = Dialect | Sequence[Dialect]
Guard = Callable[[Any], object]
"""Says whether a writer suits a node."""


def _each(dialects: Dialects) -> Sequence[Dialect]:
    return [dialects] if isinstance(dialects, Dialect) else dialects


def reads(*names: str) -> Callable[[_Function], _Function]:
    """Registers a function as the operators of these names, or else of its own."""

    def register(function: _Function) -> _Function:
        READERS.update(dict.fromkeys(names or [function.__name__], Operator.of(function)))
        return function

    return register


def writes(dialects: Dialects, *ops: type[ir.Op], when: Guard | None = None) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for dialect in _each(dialects):
            for op in ops:
                dialect.writers[op].append(Entry(function, when=when))
        return function

    return register


def lowers(dialects: Dialects, *ops: type[ir.Op]) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        for dialect in _each(dialects):
            dialect.lowers(*ops)(function)
        return function

    return register


def on(dtypes: Set[ir.DType]) -> Guard:
    """Suits the nodes whose first input has one of these types."""
    return lambda node: node.operands[0].dtype in dtypes


def add_row(row: Row, inputs: str, dialects: Dialects = (), when: Guard | None = None) -> None:
    """Read an operator that is one of ours, and write it in these dialects. `inputs` names its tensors."""
    names, elementwise = inputs.split(), issubclass(row.op, ir.Map | ir.Elementwise)

    def read(*arguments: Any) -> ir.Value:
        tensors, given = arguments[: len(names)], dict(zip(row.attrs, arguments[len(names) :], strict=True))
        op = row.read({key: tuple(value) if isinstance(value, list) else value for key, value in given.items()})
        return op(*aligned(*one_type(*tensors))) if elementwise else op(*tensors)

    def write(out: Emitter, op: ir.Op, *tensors: ir.Value) -> Spelling:
        return out.call(row.name, *(out.aligned(*tensors) if elementwise else tensors), **row.write(op) or {})

    def suits(node: ir.Node) -> bool:
        return row.write(node.op) is not None and len(node.inputs) == len(names) and (when is None or bool(when(node)))

    parameters: dict[str, tuple[Any, Any]] = dict.fromkeys(names, (object if elementwise else ir.Value, REQUIRED))
    declared = {field.name: field.type for field in fields(row.op)}  # type: ignore[arg-type]
    for key, attr in row.attrs.items():
        parameters[key] = str if attr.values else _FIELD_KINDS[declared[attr.field]], attr.default
    READERS.setdefault(row.name, Operator(read, parameters))
    writes(dialects, row.op, when=suits)(write)


def chosen(setting: str, value: str, choices: Mapping[str, _Choice]) -> _Choice:
    if value not in choices:
        raise UnsupportedError(f"the {setting} {value!r} is not one of {', '.join(choices)}")
    return choices[value]
