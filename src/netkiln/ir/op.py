"""The base class of operators."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, dataclass_transform

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir.dims import NO_SYMBOLS, Dim, Expr, Symbol, substitute, symbols_of
from netkiln.ir.dtypes import FLOATS, NAMES, Array, DType, working_type
from netkiln.ir.graph import Graph
from netkiln.ir.records import computed_once, make_record
from netkiln.ir.types import OptionalType, SequenceType, TensorType, Type, UnknownType

if TYPE_CHECKING:
    from netkiln.ir.value import Value

Operand: TypeAlias = "Value | Dim | float | Array | np.generic"

OPERATORS: dict[str, type[Op]] = {}
"""Every operator class that has been imported, by the name that stored graphs use."""

_TYPES = (TensorType, UnknownType, SequenceType, OptionalType)


@dataclass_transform(frozen_default=True)
class Op:
    """An operator: a frozen dataclass whose fields are its attributes. Calling one on values adds a node.

    A subclass defines `expand`, and its result type is what that yields. It may state a cheaper rule in `infer`,
    which must then require all that the expansion does. Fields must be hashable: tuples, never lists.
    """

    name: ClassVar[str]
    dtypes: ClassVar[Set[DType] | None] = None
    """The element types that the first input may have."""
    widens: ClassVar[bool] = False
    """Whether narrow floats are cast to float32 before `expand`, and its results cast back."""
    folds: ClassVar[bool] = True
    """Whether small constant inputs give a constant at once."""
    has_effect: ClassVar[bool] = False
    """Whether the node stays even when nothing uses its outputs."""

    expand: ClassVar[Callable[..., Value | Sequence[Value]] | None] = None
    """The operator in terms of others. Absent optional inputs arrive as None."""
    infer: ClassVar[Callable[..., Type | Sequence[Type]] | None] = None
    """The result types, from the input values."""

    def __init_subclass__(cls, *, name: str | None = None, abstract: bool = False, eq: bool = True) -> None:
        make_record(cls, eq=eq, at_once=not cls.__module__.startswith("netkiln."))
        cls.name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
        if not abstract:
            first = OPERATORS.get(cls.name, cls)
            if first.__module__ != cls.__module__:
                raise ModelError(f'{first.__module__} already defines an operator called "{cls.name}"')
            OPERATORS[cls.name] = cls

    def __call__(self, *inputs: Operand | None) -> Value:
        """Add a node and return its first output."""
        return self.apply(*inputs)[0]

    def apply(self, *inputs: Operand | None) -> tuple[Value, ...]:
        """Add a node and return all its outputs."""
        if (builder := ir.builder.open_builder()) is not None:
            return builder.add(self, self.coerce(inputs))
        with ir.builder_for(inputs):
            return self.apply(*inputs)

    def coerce(self, inputs: Sequence[Operand | None]) -> tuple[Value | None, ...]:
        """Arrays become constants; Python numbers and dims take the element type of the first value."""
        for x in inputs:
            if not isinstance(x, ir.Value):
                break
        else:
            return tuple(inputs)  # type: ignore[arg-type]
        first = next((x for x in inputs if isinstance(x, ir.Value)), None)
        return tuple(None if x is None else ir.as_value(x, like=first) for x in inputs)

    def simplify(self, *inputs: Any) -> Value | None:
        """An existing value that makes the node needless."""
        return None

    def check_dtype(self, value: Value) -> None:
        if self.dtypes is not None and value.dtype not in self.dtypes:
            allowed = ", ".join(name for dtype, name in NAMES.items() if dtype in self.dtypes)
            raise ModelError(f"{self.name} cannot take {value.type}; it takes {allowed}")

    def changes_type(self, inputs: Sequence[Value | None], compute: DType | None) -> tuple[DType, DType] | None:
        """The stored float type and the one to compute in, if they differ."""
        if not self.widens and compute is None:
            return None
        stored = next((x.dtype for x in inputs if x is not None and x.dtype in FLOATS), None)
        if stored is None or (wide := working_type(stored) if compute is None else compute) == stored:
            return None
        return stored, wide

    def lower(self, inputs: Sequence[Value | None], compute: DType | None = None) -> tuple[Value, ...]:
        """Expand one level into the current builder, in the type `compute` if one is given."""
        if change := self.changes_type(inputs, compute):
            stored, wide = change
            if self.expand is None:
                return computed_in(wide, stored, self.apply, inputs)
            return computed_in(wide, stored, lambda *widened: self.lower(widened, wide), inputs)
        if self.expand is None:
            raise UnsupportedError(f"{self.name} has no expansion")
        expanded = self.expand(*inputs)
        return (expanded,) if isinstance(expanded, ir.Value) else tuple(expanded)

    @classmethod
    @functools.cache
    def field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]

    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.field_names()}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.attributes() | changes)

    def bodies(self) -> list[Graph]:
        return [value for name in self.field_names() if isinstance(value := getattr(self, name), Graph)]

    @computed_once
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that the attributes mention."""
        if not (names := self.field_names()):
            return NO_SYMBOLS
        found: list[Dim] = []
        _collect_dims([getattr(self, name) for name in names], found)
        return symbols_of(found) if found else NO_SYMBOLS

    def substitute(self, values: Mapping[Expr, Dim]) -> Self:
        """The operator with the dims in its attributes replaced. Bodies stay as they are."""
        if not values or not self.symbols:
            return self
        old = self.attributes()
        new = {name: _substituted(value, values) for name, value in old.items()}
        return self if all(map(operator.is_, old.values(), new.values())) else type(self)(**new)


class Primitive(Op, abstract=True):
    """One of the closed set of operators that every other expands into, and that back ends implement."""

    evaluate: ClassVar[Callable[..., Any] | None] = None
    """The meaning, on NumPy arrays. Dims in the attributes are integers by then."""

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        """The meaning on object arrays of dims, or None where it has none."""
        return None


def computed_in(
    wide: DType, stored: DType, function: Callable[..., Sequence[Value]], inputs: Sequence[Value | None]
) -> tuple[Value, ...]:
    """The function's results, with what has the type `stored` cast to `wide` on the way in and back on the way out."""
    results = function(*(x.astype(wide) if x is not None and x.dtype == stored else x for x in inputs))
    return tuple(y.astype(stored) if y.dtype == wide else y for y in results)


def _collect_dims(attributes: Iterable[object], found: list[Dim]) -> None:
    for attribute in attributes:
        if type(attribute) is int:  # by far the commonest
            continue
        if isinstance(attribute, Expr):
            found.append(attribute)
        elif isinstance(attribute, tuple):
            _collect_dims(attribute, found)
        elif isinstance(attribute, _TYPES):
            found += attribute.dims()
        elif isinstance(attribute, Graph):
            for node in attribute.nodes:
                found += node.op.symbols
            for value in (*attribute.inputs.values(), *attribute.outputs.values()):
                found += value.type.dims()


def _substituted(attribute: object, values: Mapping[Expr, Dim]) -> object:
    if isinstance(attribute, Expr):
        return substitute(attribute, values)
    if isinstance(attribute, tuple):
        items = [_substituted(item, values) for item in attribute]
        if all(map(operator.is_, attribute, items)):
            return attribute
        return tuple.__new__(type(attribute), items)  # which keeps a named tuple's class
    return attribute.substitute(values) if isinstance(attribute, _TYPES) else attribute
