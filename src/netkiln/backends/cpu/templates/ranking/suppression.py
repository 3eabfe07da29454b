"""Code for non-maximum suppression: sort the boxes that score enough, then hold each against those already picked."""

from __future__ import annotations

from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.scalar.floats import maximum, minimum
from netkiln.backends.cpu.llvm.values import BIT, F32, I32, I64, Int, Ptr, Val, quotient, select
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.ranking.plan import Suppression
from netkiln.backends.cpu.templates.ranking.sorting import Pairs, keys_of, vectors_of
from netkiln.plan.template import Scheduled


class _Box(NamedTuple):
    """One box, or a vector of them."""

    top: Val
    left: Val
    bottom: Val
    right: Val
    area: Val


def emit_suppression(e: Evaluator, kernel: Scheduled, p: Suppression) -> None:
    k, count, most = e.k, e.dim(p.boxes), e.dim(p.most)
    room = e.dim(p.candidate_room)
    candidates = Pairs.within(e.scratch, I32, room)
    picked = [e.scratch.of(F32) + (4 * room + at * e.dim(p.picked_room)) for at in range(len(_Box._fields))]
    overlap = e.buffer(2, F32)[0]
    least_score = e.buffer(3, F32)[0] if p.has_least_score else None
    with k.loop(*e.rows) as group:
        boxes = e.buffer(0, F32) + quotient(group, e.dim(p.classes)) * count * 4
        row = e.buffer(kernel.store.slot, I64) + group * (1 + most)
        held = _sorted_candidates(k, e.buffer(1, F32) + group * count, count, least_score, candidates)
        found = k.var(0)
        with k.loop(held) as rank:
            k.leave(found.get() >= most)
            place = candidates.places[rank].to(I64)
            box = _read_box(boxes + place * 4, p.centred)
            with k.when(~_overlaps_any(k, box, picked, found.get(), overlap)):
                for array, number in zip(picked, box, strict=True):
                    array[found.get()] = number
                found.set(found.get() + 1)
                row[found.get()] = place
        row[0] = found.get()


def _sorted_candidates(k: Function, scores: Ptr, count: Int, least_score: Val | None, pairs: Pairs) -> Val:
    """Fills the pairs, best first, and gives their number."""
    held = k.var(0)
    for at, mask in vectors_of(k, count, k.target.lanes):
        own = (scores + at).load(k.target.lanes, mask)
        wanted = own == own if least_score is None else own > least_score
        with k.when(wanted.any()):
            pairs.append(held, keys_of(own, ir.F32, descending=True), at, wanted if mask is None else wanted & mask)
    pairs.sort(held.get())
    return held.get()


def _read_box(numbers: Ptr, centred: bool) -> _Box:
    spans = [(numbers[axis], numbers[axis + 2]) for axis in (0, 1)]
    if centred:
        spans = [(centre - size / 2, centre + size / 2) for centre, size in spans]
    else:
        spans = [(minimum(*span), maximum(*span)) for span in spans]
    (top, bottom), (left, right) = spans
    return _Box(top, left, bottom, right, (bottom - top) * (right - left))


def _overlaps_any(k: Function, box: _Box, picked: list[Ptr], count: Val, overlap: Val) -> Val:
    lanes, overlaps = k.target.lanes, k.var(k.const(False, BIT))
    with k.loop(0, count, lanes) as at:
        other = _Box(*((array + at).load(lanes) for array in picked))
        height = _shared_length(box.top, box.bottom, other.top, other.bottom)
        shared = height * _shared_length(box.left, box.right, other.left, other.right)
        too_close = shared / (box.area + other.area - shared) > overlap
        overlaps.set((too_close & k.first_lanes(count - at, lanes)).any())
        k.leave(overlaps.get())
    return overlaps.get()


def _shared_length(start: Val, end: Val, other_start: Val, other_end: Val) -> Val:
    """A NaN needs no care here, since it has made its box's area NaN too."""
    length = select(other_end < end, other_end, end) - select(other_start > start, other_start, start)
    return select(length > 0, length, 0)
