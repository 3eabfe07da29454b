"""Code for the sampling template."""

from __future__ import annotations

from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import ADDRESS, F32, I64, Int, Ptr, Val, fma, least, select
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.sampling.plan import BLOCK, PlaneSampling, Sampling
from netkiln.ir import dims
from netkiln.plan.template import Scheduled


def emit_sampling(e: Evaluator, kernel: Scheduled, p: Sampling) -> None:
    k, points = e.k, e.dim(p.points)
    channels = p.channels if isinstance(p.channels, int) else e.dim(p.channels)  # a known count spares narrow loops
    point, neighbours = p.neighbours
    addresses = e.scratch.of(I64)
    weights = (addresses + len(neighbours) * BLOCK).of(F32)
    with k.loop(*e.rows) as unit:
        image, block = digits(unit, [0, e.dim(p.blocks)])
        first, count = image * points + block * BLOCK, least(points - block * BLOCK, BLOCK)
        pixels = (e.buffer(1, F32) + image * e.dim(dims.product(p.sizes)) * channels).address.to(I64)
        for _ in e.vector_loop(point, first, first + count):
            for number, neighbour in enumerate(neighbours):
                address = e.value(neighbour.offset).to(I64) * (4 * channels) + pixels
                if p.op.padding == "constant":
                    address = select(e.value(neighbour.inside), address, e.buffer(2, F32).address.to(I64))
                place = e.value(point) - first + number * BLOCK
                (addresses + place).store(address.splat(e.width))
                (weights + place).store(e.value(neighbour.weight).splat(e.width))

        with k.loop(count) as at:  # points may lie anywhere, so all their misses are started before any is waited for
            for number in range(len(neighbours)):
                Ptr(addresses[at + number * BLOCK].to(ADDRESS), F32).prefetch()
        with k.loop(count) as at:
            rows = [Ptr(addresses[at + number * BLOCK].to(ADDRESS), F32) for number in range(len(neighbours))]
            shares = [weights[at + number * BLOCK] for number in range(len(neighbours))]
            result = e.buffer(kernel.store.slot, F32) + (first + at) * channels
            _blend(rows, [] if p.op.mode == "nearest" else shares, result, channels, k.target.lanes)


def emit_plane_sampling(e: Evaluator, kernel: Scheduled, p: PlaneSampling) -> None:
    k, points, channels = e.k, e.dim(p.points), e.dim(p.channels)
    point, neighbours = p.neighbours
    with k.loop(*e.rows) as unit:
        image, block = digits(unit, [0, e.dim(p.blocks)])
        first, count = image * points + block * BLOCK, least(points - block * BLOCK, BLOCK)
        for _ in e.vector_loop(point, first, first + count):
            found = [[e.value(term).splat(e.width) for term in neighbour] for neighbour in neighbours]
            with k.loop(image * channels, (image + 1) * channels) as plane:
                pixels = e.buffer(1, F32) + plane * e.dim(dims.product(p.sizes))
                # Every offset lies within the image, even in a lane that holds no point, so no load needs a mask.
                values = [(pixels + offset).load() for offset, _, _ in found]
                if p.op.padding == "constant":
                    values = [select(inside, x, p.op.fill) for x, (_, _, inside) in zip(values, found, strict=True)]
                total = _weighted(values, [] if p.op.mode == "nearest" else [weight for _, weight, _ in found])
                (e.buffer(kernel.store.slot, F32) + ((plane - image) * points + e.value(point))).store(total, e.mask)


def _weighted(values: list[Val], shares: list[Val]) -> Val:
    """With no shares there is one value, which stays as it is."""
    total = values[0] * shares[0] if shares else values[0]
    for value, share in zip(values[1:], shares[1:], strict=True):
        total = fma(value, share, total)
    return total


def _blend(rows: list[Ptr], shares: list[Val], result: Ptr, channels: Int, lanes: int) -> None:
    """One point's channels: whole vectors, and then narrower and narrower ones, which need no masks."""
    k = result.address.k
    start: Int = 0
    for width in (lanes >> halvings for halvings in range(lanes.bit_length())):
        stop = channels & -width
        if not (isinstance(channels, int) and start == stop):
            with k.loop(start, stop, width) as channel:
                (result + channel).store(_weighted([(row + channel).load(width) for row in rows], shares))
        start = stop
