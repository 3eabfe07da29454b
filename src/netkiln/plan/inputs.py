"""What a run asks of its inputs' sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from netkiln import ir
from netkiln.errors import Fault


class InputSize(NamedTuple):
    """One axis of one input. Its size gives a symbol its value, or else must equal `dim`."""

    name: str
    axis: int
    dim: ir.Dim
    mismatch: Fault | None
    """What to report, with the size that came and the size that was due. None if this axis defines the symbol."""


def input_sizes(graph: ir.Graph) -> Iterator[InputSize]:
    """In an order in which each symbol is defined before it is compared."""
    defined: set[ir.Dim] = set()
    for name, type in graph.declared.items():
        for axis, dim in enumerate(type.dims()):
            message = f'the input "{name}" must be {type}, but its axis {axis} has size {{0}}'
            if isinstance(dim, int):
                yield InputSize(name, axis, dim, Fault(message))
            elif dim in defined:
                # Exporters give unrelated sizes one name, so this only means that another build is needed.
                yield InputSize(name, axis, dim, Fault(f"{message}, and {dim} is {{1}} elsewhere", assumed=True))
            else:
                defined.add(dim)
                yield InputSize(name, axis, dim, None)


def entry_symbols(graph: ir.Graph) -> frozenset[ir.Symbol]:
    """The symbols that the inputs' shapes define."""
    return ir.symbols_of(dim for type in graph.declared.values() for dim in type.dims())
