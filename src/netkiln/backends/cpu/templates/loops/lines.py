"""Code that works along one line at a time: running totals and sorts, where no template is used."""

from __future__ import annotations

from collections.abc import Callable

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.values import I64, Ptr, Val, least, select
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.plan.serial import LineKernel

_Precedes = Callable[[Val, Val], Val]


def emit_lines(e: Evaluator, kernel: LineKernel) -> None:
    k, dtype, length = e.k, kernel.dtype, e.dim(kernel.length)
    element = scalar.storage_type(dtype)
    with k.loop(*e.rows) as line:
        source = e.buffer(0, element) + line * length
        if isinstance(kernel.op, ir.Sort):
            order, spare = (e.buffer(slot, I64) + line * length for slot in (1, 2))
            with k.loop(length) as at:
                order[at] = at
            _merge_sort(k, _ordering(source, dtype, kernel.op.descending), order, spare, k.int(length))
            return
        output, op = e.buffer(1, element) + line * length, ir.combining_map(kernel.op.kind, dtype)
        total = k.var(e.literal(ir.identity_of(kernel.op.kind, dtype), dtype))
        with k.loop(length) as at:
            total.set(scalar.apply_map(op, [dtype, dtype], [total.get(), scalar.decode(source[at], dtype)]))
            output[at] = scalar.encode(total.get(), dtype)


def _ordering(keys: Ptr, dtype: ir.DType, descending: bool) -> _Precedes:
    def precedes(first: Val, second: Val) -> Val:
        a, b = (scalar.decode(keys[at], dtype) for at in ((second, first) if descending else (first, second)))
        return (a < b) | ((b != b) & (a == a)) if a.ty.kind == "f" else a < b

    return precedes


def _merge_sort(k: Function, precedes: _Precedes, order: Ptr, spare: Ptr, length: Val) -> None:
    """Sort positions in place, keeping ties in order."""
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
