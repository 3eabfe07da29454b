"""What a kernel tells the scheduler and the planner about its work, as plain data.

A kernel's work is a grid of rows and columns, and a *region* is a rectangle of that grid. Each kernel chooses what its
rows and columns stand for: pixels and panels of output channels for a convolution, say. It can compute any region, and
an element's bits never depend on the region that it lies in. So the number of threads never changes an answer.

Costs are in *ticks*. A tick is the time of one vector multiply-add, or about half a cycle.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln.ir import Dim
from netkiln.plan import terms
from netkiln.plan.terms import Store, Var
from netkiln.plan.windows import Axis


class Cut(NamedTuple):
    """One axis of the grid. All but its extent is advice, which may cost time if it is wrong but never an answer."""

    extent: Dim
    grain: int = 1
    """Cuts at multiples of this waste the least, such as the height of a register tile."""
    least: Dim = 1
    """A thread should not be handed less of the axis than this at a time."""
    overhead: Dim = 0
    """The ticks that each further thread along the axis adds, mostly by reading what the others read too."""


class Work(NamedTuple):
    ticks: Dim
    """The cost of the whole grid on one thread."""
    rows: Cut
    columns: Cut = Cut(1)


class Need(NamedTuple):
    """Which part of one buffer each row of the grid touches, whatever its columns.

    The axes' positions divide the rows into equal runs, the first axis outermost. They need not reach down to single
    rows. With no axes, any row may touch any element.

    A need promises that every position of an axis touches the same pattern of elements, moved along by the stride, and
    that all of those lie inside the buffer. So where `extent * stride` is the buffer's size, position i stays within
    the ith part: if it strayed, then the first position or the last would leave the buffer.
    """

    slot: int
    axes: tuple[Axis, ...]
    writes: bool = False


def needs_of_store(store: Store, counters: Sequence[tuple[Var, Axis]]) -> list[Need]:
    """The needs of a store and of all its loads.

    `counters` has the variables that the grid's rows run through, outermost first. Each comes with an axis, whose
    stride is left out, that says which values of the variable each position takes.
    """
    parts = store.walk()
    # Padding and clipped loops make some positions touch less than others, which would break a need's promise.
    conditions = [part.index for part in parts if isinstance(part, terms.Inside)]
    conditions += [part.remaining for part in parts if isinstance(part, terms.Clipped)]
    irregular = frozenset[Var]().union(*(condition.variables for condition in conditions))

    needs = []
    for access in (part for part in parts if isinstance(part, terms.Load | Store)):
        axes = []
        for var, axis in counters:
            stride = access.index.stride(var)
            if stride is None or (var in irregular and access is not store):
                break
            axes.append(axis._replace(stride=stride))
        needs.append(Need(access.slot, tuple(axes), writes=access is store))
    return needs


@terms.remembered
def equal_parts(axes: tuple[Axis, ...], size: Dim) -> tuple[Dim, Axis | None]:
    """Into how many equal parts a need divides a buffer, such that each run of rows stays within its own part.

    Also gives the axis along which a window then slides through each whole part, if there is one.
    """
    count: Dim = 1
    for axis in axes:
        if axis.is_plain and axis.extent == 1:
            continue
        if axis.places is None or axis.places * axis.stride != size:
            break
        if not axis.is_plain:
            return count, axis
        count, size = count * axis.extent, axis.stride
    return count, None
