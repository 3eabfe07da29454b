"""Code for running totals."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import Int, Val, least
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.running.plan import STRIPE, Running
from netkiln.plan.template import Scheduled


def emit_running(e: Evaluator, kernel: Scheduled, p: Running) -> None:
    k, dtype, lanes = e.k, p.dtype, e.k.target.lanes
    length, element = e.dim(p.length), scalar.storage_type(dtype)
    inner = p.inner if isinstance(p.inner, int) and p.inner <= 2 * lanes else e.dim(p.inner)
    source, output, combine = e.buffer(0, element), e.buffer(1, element), ir.combining_map(p.op.kind, dtype)
    identity = scalar.encode(e.literal(ir.identity_of(p.op.kind, dtype), dtype), dtype)

    def advance(total: Val, at: Int) -> Val:
        """Write one result, or a vector of them, and give the next total."""
        operands = [scalar.decode(x, dtype) for x in (total, (source + at).load(total.ty.lanes))]
        following = scalar.encode(scalar.apply_map(combine, [dtype, dtype], operands), dtype)
        (output + at).store(total if p.op.exclusive else following)
        return following

    with k.loop(*e.rows) as unit:
        outer, stripe = digits(unit, [0, e.dim(p.stripes)])
        first_column = stripe * STRIPE

        def start_of(step: Val) -> Int:
            return (outer * length + (length - 1 - step if p.op.reverse else step)) * inner + first_column

        if isinstance(inner, int) and inner <= 2 * lanes:
            # So few totals stay in registers: whole vectors, and then single columns.
            widths = [lanes] * (inner // lanes) + [1] * (inner % lanes)
            totals = [k.var(identity.splat(width)) for width in widths]
            with k.loop(length) as step:
                for at, total in enumerate(totals):
                    total.set(advance(total.get(), start_of(step) + sum(widths[:at])))
        else:
            kept, columns = e.scratch.of(element), least(STRIPE, inner - first_column)
            with k.loop(columns) as column:
                kept[column] = identity
            with k.loop(length) as step:
                for begin, end, width in ((0, columns & -lanes, lanes), (columns & -lanes, columns, 1)):
                    with k.loop(begin, end, width) as column:
                        (kept + column).store(advance((kept + column).load(width), start_of(step) + column))
