"""Code for the generic kernels."""

from __future__ import annotations

from contextlib import ExitStack

from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.loops.region import each_row, span_of
from netkiln.backends.cpu.templates.loops.shuffles import emit_interleaving, emit_transposing
from netkiln.ops.quantization import BYTES
from netkiln.plan.loops import Loops
from netkiln.plan.serial import Updates


def emit_loops(e: Evaluator, kernel: Loops) -> None:
    if kernel.interleaved:
        emit_interleaving(e, kernel)
    elif kernel.across is not None:
        emit_transposing(e, kernel, kernel.across)
    else:
        _emit_nest(e, kernel)


def _emit_nest(e: Evaluator, kernel: Loops) -> None:
    k, store = e.k, kernel.store
    e.hoist(store)
    with each_row(e, kernel), ExitStack() as nest:
        if not kernel.inner:
            e.store(store)
            return
        *middle, last = kernel.inner
        for var in middle:
            e.hoist(store)
            nest.enter_context(e.scope({var: nest.enter_context(k.loop(e.dim(var.extent)))}))
        e.hoist(store)
        start, stop = span_of(e, kernel, last)
        if kernel.looks_up_short_rows:
            with k.loop(start, stop) as at, e.scope({last: at}):
                e.store(store)
            return
        for _ in e.vector_loop(last, start, stop, is_aligned=not kernel.is_one_loop, width=_width(e, kernel)):
            e.store(store)


def _width(e: Evaluator, kernel: Loops) -> int:
    """A reduction down columns takes several vectors at once, so as to read whole lines of cache from each row.

    So does a kernel that stores bytes, since four vectors of floats narrow into one register.
    """
    lanes, stores_bytes = e.k.target.lanes, kernel.store.value.dtype in BYTES and not kernel.reduces_each_row
    widths = (4 * lanes, 2 * lanes) if kernel.reduces_down_columns or stores_bytes else ()
    return next((width for width in widths if kernel.inner[-1].extent % width == 0), lanes)


def emit_updates(e: Evaluator, kernel: Updates) -> None:
    with e.k.loop(e.dim(kernel.row.extent)) as row, e.scope({kernel.row: row}):
        if kernel.column.extent == 1:
            e.store(kernel.store)
            return
        e.hoist(kernel.store)
        for _ in e.vector_loop(kernel.column, 0, e.dim(kernel.column.extent), is_aligned=True):
            e.store(kernel.store)
