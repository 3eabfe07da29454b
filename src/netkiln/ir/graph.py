"""Nodes and graphs, as plain data. A `Builder` makes them; a pass makes a new graph and leaves the old one alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir.dims import Symbol
from netkiln.ir.dtypes import Array, DType
from netkiln.ir.types import Type

if TYPE_CHECKING:
    from netkiln.ir.op import Op
    from netkiln.ir.value import Value


@dataclass(frozen=True, slots=True)
class Origin:
    """The source model's name and operator for a node. Both are untrusted text."""

    name: str
    operator: str

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.operator})'


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value | None, ...]
    """None stands for an optional input that is absent."""
    outputs: tuple[Value, ...] = ()
    origin: Origin | None = None
    defines: tuple[Symbol, ...] = ()
    """The sizes that become known when this node runs. Each stands alone as a dim of an output."""
    compute: DType | None = None
    """The float type to compute in, if not the inputs' own."""
    implementation: str | None = None
    """The kernel to use, if not the planner's choice."""

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        if None not in self.inputs:
            return [*self.inputs]  # type: ignore[list-item]
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


def recipe_of(value: Value) -> list[Node]:
    """The nodes that a value follows from, each after those that it uses."""
    ordered: dict[Node, None] = {}
    pending = [value]
    while pending:
        if (node := pending[-1].node) is None:
            raise ModelError(f"{value!r} is not constant")
        if missing := [x for x in node.operands if x.node not in ordered]:
            pending += missing
        else:
            pending.pop()
            ordered[node] = None
    return list(ordered)


@dataclass(eq=False)
class Graph:
    """Nodes in an order that they can run in. A branch or a loop body is closed over values, but sees outer dims."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    nodes: list[Node]
    declared: dict[str, Type]
    """The inputs' types as given, each dim an integer or a symbol; the values' own types reflect proved equalities."""
    name: str = "graph"
    metadata: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Array] = field(default_factory=dict)
    """Values for inputs that a caller may leave out."""
    reread: Callable[..., Graph] | None = None
    """Reads the source again without assuming that input dims of one name are equal.

    A graph with defaults also takes `overridden`, the names of those that are to be inputs.
    """
    is_typed: bool = False
    """Whether a builder made it. The types of any other, such as one that a file spells out, are not trusted."""

    def __str__(self) -> str:
        return ir.show(self)

    def walk(self) -> Iterator[Node]:
        """Every node, those of branches and bodies too."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies():
                yield from body.walk()
