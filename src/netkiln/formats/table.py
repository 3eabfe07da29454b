"""What every format's operator table shares: two-way rows, and lowering a graph to what the table can write."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir.records import record

REQUIRED: Any = object()
"""The default of an attribute that has none."""

NEWEST = 1 << 30
"""A version beyond every real one."""

ANY_DOMAIN = "*"
"""The domain of a reader that serves its operator's name in every domain."""

Results = ir.Value | Sequence[ir.Value]
Lowering = Callable[..., Results | None]
_Read = TypeVar("_Read")
_Write = TypeVar("_Write")
_Lowering = TypeVar("_Lowering", bound=Lowering)


@record
class Attr:
    """A format's attribute as a field of our operator. `values` maps the format's spellings to ours."""

    field: str
    default: Any = REQUIRED
    values: Mapping[Any, Any] | None = None

    def read(self, name: str, given: Mapping[str, Any]) -> Any:
        value = given.get(name, self.default)
        if value is REQUIRED:
            raise ModelError(f'the attribute "{name}" is missing')
        if self.values is not None and value not in self.values:
            raise ModelError(f'the attribute "{name}" is {value!r}, not one of {list(self.values)}')
        return value if self.values is None else self.values[value]

    def write(self, op: ir.Op) -> Any:
        """The format's spelling of the field, or REQUIRED if it has none."""
        ours = getattr(op, self.field)
        if self.values is None:
            return ours
        return next((theirs for theirs, value in self.values.items() if value == ours), REQUIRED)


def flag(field: str, default: int = 0) -> Attr:
    """An integer attribute that is a bool field."""
    return Attr(field, default, {0: False, 1: True})


def one_of(field: str, *options: Any) -> Attr:
    """An attribute whose spellings are the field's own. The first is its default."""
    return Attr(field, options[0], {option: option for option in options})


class Row:
    """A format's operator that is one of ours, input for input, in versions `since` to `until`.

    `fixed` gives fields that the format's operator implies. Any other field keeps its default.
    """

    def __init__(
        self,
        name: str,
        op: type[ir.Op],
        /,
        *,
        since: int = 1,
        until: int = NEWEST,
        domain: str = "",
        fixed: Mapping[str, Any] | None = None,
        **attrs: Attr,
    ) -> None:
        self.name, self.op, self.since, self.until, self.domain = name, op, since, until, domain
        self.fixed, self.attrs = fixed or {}, attrs

    def read(self, attributes: Mapping[str, Any]) -> ir.Op:
        return self.op(**self.fixed, **{attr.field: attr.read(name, attributes) for name, attr in self.attrs.items()})

    def write(self, op: ir.Op) -> dict[str, Any] | None:
        """The format's attributes, or None if this row cannot say the operator."""
        attributes = {name: attr.write(op) for name, attr in self.attrs.items()}
        if op.symbols or any(value is REQUIRED for value in attributes.values()) or self.read(attributes) != op:
            return None
        return attributes


@record
class Entry(Generic[_Read]):
    function: _Read
    since: int = 1
    until: int = NEWEST
    when: Callable[[ir.Node], object] | None = None

    def suits(self, version: int, node: ir.Node | None = None) -> bool:
        return self.since <= version <= self.until and (node is None or self.when is None or bool(self.when(node)))


class Table(Generic[_Read, _Write]):
    """A format's readers by (domain, name), and its writers and lowerings by operator. The first that suits wins."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.readers: dict[tuple[str, str], list[Entry[_Read]]] = defaultdict(list)
        self.writers: dict[type[ir.Op], list[Entry[_Write]]] = defaultdict(list)
        self.lowerings: dict[type[ir.Op], list[Lowering]] = defaultdict(list)
        self._add_rest: Callable[[], None] | None = None

    def add_later(self, add_rest: Callable[[], None]) -> None:
        """The function adds the remaining entries, once they are needed. Several threads may call it at once."""
        self._add_rest = add_rest

    def complete(self) -> Self:
        """The table with all its entries, for a caller who lists them."""
        if (add_rest := self._add_rest) is not None:
            add_rest()
            self._add_rest = None
        return self

    def reader(self, name: str, version: int = 1, domain: str = "") -> _Read | None:
        return self._known_reader(name, version, domain) or self.complete()._known_reader(name, version, domain)

    def _known_reader(self, name: str, version: int, domain: str) -> _Read | None:
        entries = self.readers.get((domain, name)) or self.readers.get((ANY_DOMAIN, name), [])
        return next((entry.function for entry in entries if entry.suits(version)), None)

    def writers_of(self, node: ir.Node, version: int = 1) -> Iterator[_Write]:
        return (entry.function for entry in _inherited(self.complete().writers, node.op) if entry.suits(version, node))

    def writer(self, node: ir.Node, version: int = 1) -> _Write | None:
        return next(self.writers_of(node, version), None)

    def lowers(self, *ops: type[ir.Op]) -> Callable[[_Lowering], _Lowering]:
        """Registers `f(op, *inputs)`, which spells a node that no writer suits in other operators, or gives None."""

        def register(function: _Lowering) -> _Lowering:
            for op in ops:
                self.lowerings[op].append(function)
            return function

        return register

    def lower(
        self, graph: ir.Graph, version: int = 1, writer: Callable[[ir.Node, int], _Write | None] | None = None
    ) -> ir.Graph:
        """The graph with a writer for every node but constants: any other is lowered, or expanded, and tried again."""

        def is_written(node: ir.Node) -> bool:
            return isinstance(node.op, ir.Constant) or (writer or self.writer)(node, version) is not None

        def transform(node: ir.Node) -> Sequence[ir.Value] | None:
            if node.compute is not None and node.op.changes_type(node.inputs, node.compute):
                return node.op.lower(node.inputs, node.compute)
            if is_written(node):
                return None
            for lowering in _inherited(self.complete().lowerings, node.op):
                if (results := lowering(node.op, *node.inputs)) is not None:
                    return [results] if isinstance(results, ir.Value) else results
            return None if node.op.expand is None else node.op.lower(node.inputs, node.compute)

        lowered = ir.rebuild(graph, transform)
        if lacking := {node.op.name: node for node in lowered.walk() if not is_written(node)}:
            places = (f"{name} in {node.origin}" if node.origin else name for name, node in lacking.items())
            raise UnsupportedError(f"{self.title} cannot express {', '.join(places)}")
        return lowered


def _inherited(registry: Mapping[type[ir.Op], list[_Read]], op: ir.Op) -> Iterator[_Read]:
    return (item for kind in type(op).__mro__ for item in registry.get(kind, ()))
