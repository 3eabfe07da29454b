"""Code for the generic and the serial kernels."""

from __future__ import annotations

from contextlib import ExitStack

from netkiln import ir
from netkiln.backends.cpu import scalar
from netkiln.backends.cpu.expressions import Evaluator, digits
from netkiln.backends.cpu.shuffles import emit_interleaving, emit_transposing
from netkiln.backends.cpu.values import I64, Ptr, Val, least, select
from netkiln.plan.loops import Loops
from netkiln.plan.serial import LineKernel, Updates, combining_map


def emit_loops(e: Evaluator, kernel: Loops) -> None:
    if kernel.interleaved:
        emit_interleaving(e, kernel)
    elif (across := kernel.across) is not None:
        emit_transposing(e, kernel, across)
    else:
        _emit_nest(e, kernel)


def _emit_nest(e: Evaluator, kernel: Loops) -> None:
    k, store = e.k, kernel.store
    radices = [*(e.dim(var.extent) for var in kernel.outer), e.dim(kernel.chunks)]
    e.hoist(store)
    with k.loop(*e.share(e.dim(kernel.units))) as unit, ExitStack() as nest:
        *position, chunk = digits(unit, radices)
        nest.enter_context(e.scope(dict(zip(kernel.outer, position, strict=True))))
        if not kernel.inner:
            e.store(store)
            return
        *middle, last = kernel.inner
        for var in middle:
            e.hoist(store)
            nest.enter_context(e.scope({var: nest.enter_context(k.loop(e.dim(var.extent)))}))
        e.hoist(store)
        start, stop = 0 if kernel.chunk is None else chunk * kernel.chunk, e.dim(last.extent)
        if kernel.chunk is not None:
            stop = least(stop, start + kernel.chunk)
        width = kernel.vectors(k.target.lanes) * k.target.lanes
        for _ in e.vector_loop(last, start, stop, last.extent % width == 0, width):
            e.store(store)


def emit_updates(e: Evaluator, kernel: Updates) -> None:
    with e.k.loop(e.dim(kernel.row.extent)) as row, e.scope({kernel.row: row}):
        if kernel.column.extent == 1:
            e.store(kernel.store)
            return
        e.hoist(kernel.store)
        for _ in e.vector_loop(kernel.column, 0, e.dim(kernel.column.extent)):
            e.store(kernel.store)


def emit_lines(e: Evaluator, kernel: LineKernel) -> None:
    k, dtype, length = e.k, kernel.dtype, e.dim(kernel.length)
    element = scalar.storage_type(dtype)
    with k.loop(*e.share(e.dim(kernel.lines))) as line:
        source = e.buffer(0, element) + line * length
        if isinstance(kernel.op, ir.Sort):
            _merge_sort(e, kernel, kernel.op, source, *(e.buffer(slot, I64) + line * length for slot in (1, 2)))
            return
        output, op = e.buffer(1, element) + line * length, combining_map(kernel.op.kind, dtype)
        total = k.var(e.literal(ir.identity_of(kernel.op.kind, dtype), dtype))
        with k.loop(length) as at:
            total.set(scalar.apply_map(op, [dtype, dtype], [total.get(), scalar.decode(source[at], dtype)]))
            output[at] = scalar.encode(total.get(), dtype)


def _merge_sort(e: Evaluator, kernel: LineKernel, op: ir.Sort, keys: Ptr, order: Ptr, spare: Ptr) -> None:
    k, length = e.k, e.k.int(e.dim(kernel.length))

    def precedes(first: Val, second: Val) -> Val:
        a, b = (scalar.decode(keys[at], kernel.dtype) for at in ((second, first) if op.descending else (first, second)))
        return (a < b) | ((b != b) & (a == a)) if a.ty.kind == "f" else a < b

    with k.loop(length) as at:
        order[at] = at
    width, source, merged = k.var(1), k.var(order.address), k.var(spare.address)
    with k.forever():
        k.leave(width.get() >= length)
        runs, result = Ptr(source.get(), I64), Ptr(merged.get(), I64)
        with k.loop(0, length, 2 * width.get()) as start:
            middle, stop = least(start + width.get(), length), least(start + 2 * width.get(), length)
            left, right = k.var(start), k.var(middle)
            with k.loop(start, stop) as at:
                i, j = left.get(), right.get()
                a, b = runs[least(i, middle - 1)], runs[least(j, stop - 1)]
                takes_right = (i >= middle) | ((j < stop) & precedes(b, a))
                result[at] = select(takes_right, b, a)
                left.set(i + (~takes_right).to(I64))
                right.set(j + takes_right.to(I64))
        width.set(2 * width.get())
        source.set(result.address)
        merged.set(runs.address)
    with k.loop(length) as at:
        order[at] = Ptr(source.get(), I64)[at]
