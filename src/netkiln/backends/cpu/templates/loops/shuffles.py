"""Loop kernels that change a layout. They move elements between lanes, where a plain nest would fetch each alone."""

from __future__ import annotations

import itertools

from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import each_stretch
from netkiln.backends.cpu.llvm.values import Int, Ptr, joined, least, load_transposed, transposed
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.loops.region import each_row, span_of
from netkiln.plan.loops import Loops, loads_along
from netkiln.plan.terms import Var


def emit_interleaving(e: Evaluator, kernel: Loops) -> None:
    """Vectorise the loop round some very short ones, and store their results in turn."""
    k, store, lanes = e.k, kernel.store, e.k.target.lanes
    short = kernel.interleaved
    long = kernel.nest[-len(short) - 1]
    places = [dict(zip(short, at, strict=True)) for at in itertools.product(*(range(int(x.extent)) for x in short))]
    count = len(places)
    order = [at % count * lanes + at // count for at in range(count * lanes)]
    e.hoist(store)
    start, stop = span_of(e, kernel, long)
    with each_row(e, kernel):
        e.hoist(store)
        for _ in e.vector_loop(long, start, stop, is_aligned=True):
            parts = []
            for place in places:
                with e.scope(dict(place)):
                    parts.append(scalar.encode(e.value(store.value), store.value.dtype).splat(lanes))
            with e.scope(dict(places[0])):
                destination, together = e.element_address(store), joined(parts)
            for at in range(0, count * lanes, lanes):
                mask = None if e.mask is None else k.first_lanes((stop - e.value(long)) * count - at, lanes)
                (destination + at).store(together.shuffle(order[at : at + lanes]), mask)


def emit_transposing(e: Evaluator, kernel: Loops, across: Var) -> None:
    """Work in squares of the last variable and of the one along which some loads are dense."""
    k, store, lanes = e.k, kernel.store, e.k.target.lanes
    last = kernel.nest[-1]
    squares = {
        load: k.stack(scalar.storage_type(load.dtype), lanes * lanes) for load in loads_along(store, across, last)
    }
    e.hoist(store)
    with each_row(e, kernel), each_stretch(k, span_of(e, kernel, across), lanes) as (start, stop):
        for _ in e.vector_loop(last, 0, e.dim(last.extent), is_aligned=True):
            for load, square in squares.items():
                with e.scope({across: start}):
                    stride, rows = e.dim(load.index.stride(last) or 0), e.dim(last.extent) - e.value(last)
                    _load_square(k, (), e.element_address(load), stride, rows, stop - start, square)
            with k.loop(start, stop) as at, e.scope({across: at}):
                for load, square in squares.items():
                    e.known[load] = scalar.decode((square + (at - start) * lanes).load(lanes), load.dtype)
                e.store(store)


@subroutine
def _load_square(k: Function, _: tuple[()], source: Ptr, stride: Int, rows: Int, columns: Int, square: Ptr) -> None:
    """Copies at most a vector's worth of rows, and of columns, into a square, transposed."""
    lanes = k.target.lanes
    places = [source + least(row, rows - 1) * stride for row in range(lanes)]
    for is_whole in k.either(columns == lanes):
        if is_whole:
            found = load_transposed(places, lanes)
        else:
            mask = k.first_lanes(columns, lanes)
            found = transposed([place.load(lanes, mask) for place in places])
        for at, column in enumerate(found):
            (square + at * lanes).store(column)
