"""An operator is a function: its positional parameters are the inputs, and its keyword-only ones the attributes.

Files may leave attributes out, so each default here is the one in TensorFlow's own registry.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats import MISFITS

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    ports: tuple[str, ...] = ()
    """The outputs' names, if there is more than one name. Library functions refer to outputs by them."""

    @functools.cached_property
    def attributes(self) -> list[str]:
        return [name for name, p in inspect.signature(self.function).parameters.items() if p.kind == p.KEYWORD_ONLY]

    def apply(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        given = {name: attributes[name] for name in self.attributes if name in attributes}
        try:
            outputs = self.function(*inputs, **given)
        except MISFITS as error:
            types = ", ".join(str(getattr(x, "type", x)) for x in inputs)
            raise ModelError(f"its attributes and its inputs ({types}) do not fit together: {error}") from error
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, ports: tuple[str, ...] = ()) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, ports)))
        return function

    return register


def operators(**functions: Callable[..., Any]) -> None:
    OPERATORS.update((name, Operator(function)) for name, function in functions.items())


def ints(x: ir.Value) -> list[int]:
    """Integers that must be known at compile time, such as axes."""
    return [] if x.size == 0 else [int(item) for item in x.constant().flat]


def an_int(x: ir.Value) -> int:
    (only,) = ints(x)
    return only
