"""Fills many narrow parts of a Concat in one launch, which walks a table of them.

Each part keeps its own generic kernel. Those differ only in their arguments, so they share a few functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Node, Value, dims
from netkiln.ir.records import computed_once, record
from netkiln.plan.launch import Kernel, buffers_of, launch_node, launch_of
from netkiln.plan.regions import Cut, Work

_MOST_SEPARATE = 8
"""So few parts stay launches of their own, which can join chains and batches."""
_WIDEST = 4096
"""In elements of a row. A wider part is worth a launch, in which the threads can share it."""
ROWS_AT_ONCE = 64
"""So many rows go through all the parts while their lines of the result are in cache."""


class Part(NamedTuple):
    kernel: Kernel
    slots: tuple[int, ...]
    """For each of its own slots, that of the whole."""
    rows_each: Dim
    """How many rows of its own work go with each row of the whole."""


@record
class Parts(Kernel):
    """The rows of its work are the Concat's, and the columns are the parts."""

    parts: tuple[Part, ...]
    rows: Dim

    @property
    def result_size(self) -> Dim:
        return sum(part.kernel.result_size for part in self.parts)

    @computed_once
    def symbols(self) -> frozenset[ir.Symbol]:
        return frozenset[ir.Symbol]().union(*(part.kernel.symbols for part in self.parts))

    @computed_once
    def work(self) -> Work:
        ticks = sum(part.kernel.work.ticks for part in self.parts)
        # Threads that share out the parts write to the same lines of cache, so rows are the better cut.
        columns = Cut(len(self.parts), overhead=dims.floordiv(ticks, 4))
        return Work(ticks, Cut(self.rows, least=ROWS_AT_ONCE), columns)

    @property
    def flops(self) -> Dim:
        return sum(part.kernel.flops for part in self.parts)


def with_parts_in_table(copies: Sequence[Node], rows: Dim) -> list[Node]:
    """The launches that fill a Concat of so many rows, with one in place of all the narrow ones if those are many."""
    if len(copies) <= _MOST_SEPARATE:
        return list(copies)
    tabled = {node: each for node in copies if (each := _rows_each(node, rows)) is not None}
    if len(tabled) <= _MOST_SEPARATE:
        return list(copies)

    slots: dict[Value, int] = {}
    parts = tuple(
        Part(launch_of(node).kernel, tuple(slots.setdefault(value, len(slots)) for value in buffers_of(node)), each)
        for node, each in tabled.items()
    )
    origins = [origin for node in tabled for origin in launch_of(node).origins]
    table = launch_node(Parts(parts, rows), list(slots), copies[0].outputs, origins)
    return [table, *(node for node in copies if node not in tabled)]


def _rows_each(node: Node, rows: Dim) -> Dim | None:
    """As `Part.rows_each`, or None if the launch cannot be in a table."""
    op = launch_of(node)
    width = dims.divide_exactly(op.kernel.result_size, rows)
    if op.checks or not isinstance(width, int) or width > _WIDEST:
        return None
    return dims.divide_exactly(op.kernel.work.rows.extent, rows)
