"""Code for the templates that give the start of a sorted order."""

from __future__ import annotations

from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import I32, I64, Int, Ptr, Val, least, quotient, select, transposed
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.ranking.plan import ColumnSelection, Selection, ShortSelection
from netkiln.backends.cpu.templates.ranking.sorting import Pairs, greatest, key_type, keys_of, vectors_of
from netkiln.plan.template import Scheduled

_COLUMNS_AHEAD = 32


def emit_selection(e: Evaluator, kernel: Scheduled, p: Selection) -> None:
    k, key = e.k, key_type(p.dtype)
    length, count, groups = e.dim(p.length), e.dim(p.count), e.dim(p.groups)
    pairs = Pairs.within(e.scratch, key, e.dim(p.room))
    with k.loop(*e.rows) as number:
        line = e.buffer(0, scalar.storage_type(p.dtype)) + number * length
        worst_wanted, held = k.var(k.const(greatest(key), key)), k.var(0)
        with k.when(length >= 2 * groups):
            _find_best_of_groups(k, p, line, pairs.keys, groups, quotient(length, groups))
            pairs.sort(groups)
            worst_wanted.set(pairs.keys[count - 1])

        is_open = k.var(k.int(1) == 1)
        for at, mask in vectors_of(k, length, p.lanes):
            keys = keys_of((line + at).load(p.lanes, mask), p.dtype, p.descending)
            wanted = keys <= worst_wanted.get()
            with k.when(wanted.any()), k.when(is_open.get()):
                pairs.append(held, keys, at, wanted if mask is None else wanted & mask)
                with k.when(held.get() > 2 * groups):
                    # Many ties, or bad luck. Keep the best so far; whatever comes later must beat the last of those.
                    pairs.sort(held.get())
                    held.set(count)
                    last = pairs.keys[count - 1]
                    is_open.set(last != ~greatest(key))
                    worst_wanted.set(select(is_open.get(), last - 1, last))
        pairs.sort(held.get())
        order = e.buffer(1, I64) + number * count
        with k.loop(count) as at:
            order[at] = pairs.places[at].to(I64)


def _find_best_of_groups(k: Function, p: Selection, line: Ptr, best: Ptr, groups: Int, rounds: Int) -> None:
    """Element i goes to group i % groups, so that a run of good elements is spread over many groups."""
    with k.loop(0, groups, p.lanes) as at:
        (best + at).store(k.const(greatest(best.element), best.element.times(p.lanes)))
    with k.loop(rounds) as dealt, k.loop(0, groups, p.lanes) as at:
        keys = keys_of((line + (dealt * groups + at)).load(p.lanes), p.dtype, p.descending)
        (best + at).store(k.int(least(keys, (best + at).load(p.lanes))))


def emit_column_selection(e: Evaluator, kernel: Scheduled, p: ColumnSelection) -> None:
    k, length, inner = e.k, e.dim(p.length), e.dim(p.inner)
    with k.loop(*e.rows) as unit:
        outer, vector = digits(unit, [0, quotient(inner + p.lanes - 1, p.lanes)])
        column = vector * p.lanes
        source = e.buffer(0, scalar.storage_type(p.dtype)) + (outer * length * inner + column)
        order = e.buffer(1, I64) + (outer * p.count * inner + column)
        for is_whole in k.either(p.inner % p.lanes == 0 or k.int(column) + p.lanes <= inner):
            mask = None if is_whole else k.first_lanes(inner - column, p.lanes)
            for rank, places in enumerate(_best_of_columns(k, p, source, length, inner, mask)):
                (order + rank * inner).store(places.to(I64), mask)


def emit_short_selection(e: Evaluator, kernel: Scheduled, p: ShortSelection) -> None:
    k, lines, element = e.k, e.dim(p.lines), scalar.storage_type(p.dtype)
    columns, ranked = e.scratch.of(element), k.stack(I32, p.count * p.lanes)
    with k.loop(*e.rows) as unit:
        first = unit * p.lanes
        # Lanes past the last line read that line again.
        starts = [e.buffer(0, element) + least(first + lane, lines - 1) * p.length for lane in range(p.lanes)]
        for at, mask in vectors_of(k, p.length, p.lanes):
            for row, vector in enumerate(transposed([(start + at).load(p.lanes, mask) for start in starts])):
                (columns + (at + row) * p.lanes).store(vector)
        for rank, places in enumerate(_best_of_columns(k, p, columns, p.length, p.lanes, None)):
            (ranked + rank * p.lanes).store(places)
        with k.loop(least(lines - first, p.lanes)) as lane:
            for rank in range(p.count):
                e.buffer(1, I64)[(first + lane) * p.count + rank] = ranked[lane + rank * p.lanes].to(I64)


def _best_of_columns(
    k: Function, p: ColumnSelection | ShortSelection, top: Ptr, length: Int, inner: Int, mask: Val | None
) -> list[Val]:
    """An insertion sort in each lane, which drops whatever falls off its end."""
    best = [k.var(k.const(0, key_type(p.dtype).times(p.lanes))) for _ in range(p.count)]
    places = [k.var(k.const(0, I32.times(p.lanes))) for _ in range(p.count)]
    for is_filling, rows in ((True, (0, least(length, p.count))), (False, (p.count, length))):
        with k.loop(*rows) as row:
            (top + (row * inner + _COLUMNS_AHEAD)).prefetch()  # too many rows stream at once for the CPU to follow
            key = keys_of((top + row * inner).load(p.lanes, mask), p.dtype, p.descending)
            beats = [(key < kept.get()) | (is_filling and row <= rank) for rank, kept in enumerate(best)]
            for ranked, new in ((best, key), (places, row.to(I32))):
                for rank in reversed(range(p.count)):
                    entering = select(beats[rank - 1], ranked[rank - 1].get(), new) if rank else new
                    ranked[rank].set(select(beats[rank], entering, ranked[rank].get()))
    return [each.get() for each in places]
