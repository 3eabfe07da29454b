"""Which positions of a generic kernel's loops a region covers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from netkiln.backends.cpu.llvm.spans import Span, digits, each_period
from netkiln.backends.cpu.llvm.values import Int
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.plan.loops import Loops
from netkiln.plan.terms import Var


@contextmanager
def each_row(e: Evaluator, kernel: Loops) -> Iterator[None]:
    """A loop over the region's rows, in which the variables that count them have their values."""
    with ExitStack() as nest:
        if kernel.counted and not kernel.is_one_loop:
            *outer, last = kernel.counted
            own = e.rows
            if outer:  # the last variable has a loop of its own, so that only each run of it needs divisions
                run, own = nest.enter_context(each_period(e.k, own, e.dim(last.extent)))
                positions: list[Int] = digits(run, [0, *(e.dim(var.extent) for var in outer[1:])])
                nest.enter_context(e.scope(dict(zip(outer, positions, strict=True))))
                e.hoist(kernel.store)
            nest.enter_context(e.scope({last: nest.enter_context(e.k.loop(*own))}))
        yield


def span_of(e: Evaluator, kernel: Loops, var: Var) -> Span:
    """The values that one of the other variables takes in the region."""
    if kernel.is_one_loop:
        return e.rows
    extent = e.dim(var.extent)
    return e.columns.times(kernel.stretch, extent) if var is kernel.stretched else Span(0, extent)
