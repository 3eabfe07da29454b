"""Code for depthwise convolutions and pools."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu import scalar
from netkiln.backends.cpu.expressions import Evaluator, digits
from netkiln.backends.cpu.rows import fill_table, positions
from netkiln.backends.cpu.values import ADDRESS, F32, I64, Ptr, Val, fma
from netkiln.plan.channelwise import Channelwise
from netkiln.plan.product import taps_of
from netkiln.plan.template import Scheduled


def emit_channelwise(e: Evaluator, kernel: Scheduled, p: Channelwise) -> None:
    k, lanes = e.k, e.k.target.lanes
    *outer, last = p.axes
    line_var, pixel_var, channel_var = kernel.coordinates
    element, width = scalar.storage_type(p.source_dtype), e.dim(last.extent)
    reach = sorted({pixel * last.step + tap * last.dilation for pixel in range(p.pixels) for tap in range(last.taps)})
    lines = taps_of(tuple(outer))
    table = k.stack(I64, lines * len(reach) + 1)
    source = e.buffer(0, element) + e.dim(p.offset)
    start = k.const(ir.identity_of("max" if p.combine == "max" else "sum", ir.F32), F32.times(lanes))
    runs = e.dim(ir.dims.ceildiv(last.extent, p.pixels))
    # Every column is checked against the edge, since the last run may reach past the end.
    length = (last.extent - 1) * last.step + (last.taps - 1) * last.dilation + 1 if last.length is None else last.length
    axes = [*outer, last._replace(taps=1, length=length)]
    e.hoist(kernel.store)

    def combine(total: Val, x: Val, weight: Val | None) -> Val:
        if weight is not None:
            return fma(x, weight, total)
        return total + x if p.combine == "sum" else scalar.apply_map(ir.Max(), [ir.F32, ir.F32], [total, x])

    with k.loop(*e.share(e.dim(p.units))) as unit:
        line, run = digits(unit, [0, runs])
        first = run * p.pixels
        columns = k.vector(reach, I64) + (first * last.step - e.dim(last.before))
        fill_table(e, axes, [*positions(e, outer, line), columns], source, e.buffer(1, element), table)
        for _ in e.vector_loop(channel_var, 0, p.channels):
            channel = e.value(channel_var)
            totals = [k.var(start) for _ in range(p.pixels)]
            with k.loop(lines) as tap_line:
                weights = [
                    (e.buffer(2, F32) + ((tap_line * last.taps + tap) * p.channels + channel)).load(lanes, e.mask)
                    if p.combine == "weigh"
                    else None
                    for tap in range(last.taps)
                ]
                for at, column in enumerate(reach):
                    row = Ptr(table[tap_line * len(reach) + at].to(ADDRESS), element)
                    x = (row + channel).load(lanes, e.mask).to(F32)
                    for tap, weight in enumerate(weights):
                        pixel, between = divmod(column - tap * last.dilation, last.step)
                        if not between and 0 <= pixel < p.pixels:
                            totals[pixel].set(combine(totals[pixel].get(), x, weight))
            for pixel, total in enumerate(totals):
                known = {line_var: line, pixel_var: first + pixel, kernel.total: total.get()}
                with k.when(last.extent % p.pixels == 0 or first + pixel < width), e.scope(known):
                    e.store(kernel.store)
