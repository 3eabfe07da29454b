"""Attention for so few queries that they would leave most lanes idle, as in generating a token.

Vectors run along the head for the two products, and along the keys for the softmax. Each chunk of keys gives each query
a *partial*: its weighted values, its greatest score and its sum of weights. A last step joins a query's partials.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence

from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Variable
from netkiln.backends.cpu.llvm.spans import Span
from netkiln.backends.cpu.llvm.values import F32, Int, Ptr, Val, fma, least, most, select
from netkiln.backends.cpu.templates.attention.head import Head, Matrix, prefetch
from netkiln.backends.cpu.templates.attention.masking import LanesOfKeys
from netkiln.backends.cpu.templates.attention.plan import KEY_CHUNK, MOST_TOGETHER, TiledAttention, padded
from netkiln.backends.cpu.templates.expressions import folded
from netkiln.backends.cpu.templates.softmax.code import greater

_KEYS_TOGETHER = 4
_ROWS_AHEAD = 24
_MOST_SUMS_OF_A_QUERY = 8
_MOST_UNROLLED = 8
"""A loop over so few vectors of a key would cost a tenth of the time."""
_PEAK, _WEIGHT = 0, 1
"""Their places in a partial, after its values."""


def needed_keys(head: Head) -> Span:
    """The keys outside this span have no weight for any query of the head."""
    k = head.k
    start, stop = k.var(head.key_count), k.var(0)
    with k.loop(head.query_count) as query:
        own = LanesOfKeys(head, query).needed_keys()
        start.set(least(start.get(), own.start))
        stop.set(most(stop.get(), own.stop))
    return Span(start.get(), stop.get())


def _four_totals(vectors: Sequence[Val]) -> Val:
    """The sums of four vectors. Neighbours are added within each four lanes first, where shuffles are cheap."""
    lanes = vectors[0].ty.lanes
    evens = [start + at for start in range(0, lanes, 4) for at in (0, 2, lanes, lanes + 2)]
    odds = [at + 1 for at in evens]

    def add_neighbours(a: Val, b: Val) -> Val:
        return a.shuffle(evens, b) + a.shuffle(odds, b)

    return folded(add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:])), 4, operator.add)


class FewQueries:
    """Computes partials. The queries go in *groups*, whose sums fill the registers and share each load of a key."""

    def __init__(self, head: Head) -> None:
        self.head, self.k, self.p, self.lanes = head, head.k, head.p, head.k.target.lanes
        sharing, largest = head.p.sharing, MOST_TOGETHER if head.k.target.registers >= 32 else MOST_TOGETHER // 2
        self.group_size = math.ceil(sharing / math.ceil(sharing / largest)) if isinstance(sharing, int) else 1
        self.scores = Matrix(head.e.scratch.of(F32), KEY_CHUNK)
        self.queries = Matrix(self.scores.row(self.group_size), padded(self.p.head_size))
        self.spare_partials = Matrix(self.queries.row(self.group_size), self.p.partial_size)
        """Room in scratch for those of one group."""

    def attend(self, first_query: Val, keys: Span, partials: Matrix, next_keys: Matrix | None = None) -> None:
        """Fills the partials of one group, for at most a chunk of keys. `next_keys` will be needed after those."""
        k = self.k
        members = least(self.head.query_count - first_query, self.group_size)
        with k.loop(self.group_size) as member:  # a spare member repeats the last query
            self._scale(first_query + least(member, members - 1), self.queries.row(member))
        self._score(keys)
        with k.loop(members) as member:
            self._soften(first_query + member, keys, self.scores.row(member), partials.row(member))
        self._weigh(keys, members, partials, next_keys)

    def skip(self, partial: Ptr) -> None:
        """Says that no key of a chunk has any weight."""
        facts = partial + padded(self.p.value_size)
        facts[_PEAK], facts[_WEIGHT] = -math.inf, 0

    def _zeros(self, count: int) -> list[list[Variable]]:
        """So many sums for each member of the group."""
        zero = self.k.const(0, F32.times(self.lanes))
        return [[self.k.var(zero) for _ in range(count)] for _ in range(self.group_size)]

    def _scale(self, query: Int, scaled: Ptr) -> None:
        size, row = self.p.head_size, self.head.queries().row(query)
        with self.k.loop(0, size, self.lanes) as at:
            (scaled + at).store((row + at).load(self.lanes, self.head.lanes_within(size, at)) * self.p.op.scale)

    def _score(self, keys: Span) -> None:
        k, head, size = self.k, self.head, self.p.head_size
        all_keys, values = head.keys(), head.values()
        with k.loop(keys.start, keys.stop, _KEYS_TOGETHER) as first:
            rows = [all_keys.row(least(first + nth, keys.stop - 1)) for nth in range(_KEYS_TOGETHER)]
            sums = self._zeros(_KEYS_TOGETHER)
            ahead = _row_ahead(keys, first - keys.start, all_keys, values.from_row(keys.start))
            for nth in range(_KEYS_TOGETHER):
                prefetch(ahead + nth * all_keys.stride, size)
            for at in self._each_vector(size):
                factors = [(self.queries.row(member) + at).load(self.lanes) for member in range(self.group_size)]
                for nth, row in enumerate(rows):
                    part = head.load(row, size, at)
                    for factor, totals in zip(factors, sums, strict=True):
                        totals[nth].set(fma(part, factor, totals[nth].get()))
            for member, totals in enumerate(sums):
                (self.scores.row(member) + (first - keys.start)).store(_four_totals([x.get() for x in totals]))

    def _each_vector(self, size: int) -> Iterator[Int]:
        """Yields for each copy of a loop's body: one for whole vectors, and one for a remainder."""
        if size <= _MOST_UNROLLED * self.lanes:
            yield from range(0, size, self.lanes)
            return
        whole = size - size % self.lanes
        with self.k.loop(0, whole, self.lanes) as at:
            yield at
        if whole < size:
            yield whole

    def _soften(self, query: Int, keys: Span, scores: Ptr, partial: Ptr) -> None:
        """Turns one query's scores into weights."""
        k, lanes, masking = self.k, self.lanes, LanesOfKeys(self.head, query)
        peaks = k.var(k.const(-math.inf, F32.times(lanes)))
        with k.loop(0, keys.size, lanes) as at:
            score = masking.apply((scores + at).load(lanes), keys.start + at)
            score = select(k.first_lanes(keys.size - at, lanes), score, -math.inf)
            (scores + at).store(score)
            peaks.set(greater(peaks.get(), score))
        peak = folded(peaks.get(), 1, greater)
        # If every key is masked the weights are all 0, not NaN: another chunk may hold a real one.
        shift = select(peak == -math.inf, 0.0, peak)
        weights = k.var(k.const(0, F32.times(lanes)))
        with k.loop(0, keys.size, lanes) as at:
            (scores + at).store(weight := scalar.exp_nonpositive((scores + at).load(lanes) - shift))
            weights.set(weights.get() + weight)
        facts = partial + padded(self.p.value_size)
        facts[_PEAK], facts[_WEIGHT] = peak, folded(weights.get(), 1, operator.add)

    def _weigh(self, keys: Span, members: Int, partials: Matrix, next_keys: Matrix | None) -> None:
        k, head, size, values = self.k, self.head, self.p.value_size, self.head.values()
        # Beside the sums, the registers hold each member's weight and one vector of the value.
        room = (k.target.registers - 1) // self.group_size - 1
        starts = range(0, size, self.lanes)
        passes = math.ceil(len(starts) / min(room, _MOST_SUMS_OF_A_QUERY))
        vectors_in_pass = math.ceil(len(starts) / passes)
        # Spare members repeat the last, so they may store their equal sums over its own.
        places = [least(member, members - 1) for member in range(self.group_size)]
        weight_rows = [self.scores.row(place) for place in places]
        for number in range(passes):
            own_starts = starts[number * vectors_in_pass :][:vectors_in_pass]
            sums = self._zeros(len(own_starts))
            with k.loop(keys.size) as key:
                row = values.row(keys.start + key)
                if number == 0 and next_keys is not None:
                    prefetch(_row_ahead(keys, key, values, next_keys), size)
                weights = [own[key].splat(self.lanes) for own in weight_rows]
                for nth, at in enumerate(own_starts):
                    part = head.load(row, size, at)
                    for weight, totals in zip(weights, sums, strict=True):
                        totals[nth].set(fma(part, weight, totals[nth].get()))
            for place, totals in zip(places, sums, strict=True):
                for at, total in zip(own_starts, totals, strict=True):
                    (partials.row(place) + at).store(total.get())


def _row_ahead(keys: Span, number: Int, rows: Matrix, following: Matrix) -> Ptr:
    """The row to fetch while one of the span's is multiplied. Past the span's end, it is one of those that follow.

    The stream from memory thus never pauses. A short distance measured better than a whole chunk's.
    """
    later = rows.start.address.k.int(number + _ROWS_AHEAD)
    own, other = rows.row(keys.start + later), following.row(later - keys.size)
    return Ptr(select(later < keys.size, own.address, other.address), own.element)


def join_partials(head: Head, p: TiledAttention, query: Int, partials: Matrix, count: Int) -> None:
    """Gives one query its result."""
    k, lanes, size = head.k, head.k.target.lanes, p.value_size
    facts = Matrix(partials.start + padded(size), partials.stride)
    peak = k.var(k.const(-math.inf, F32))
    with k.loop(count) as chunk:
        peak.set(greater(peak.get(), facts.row(chunk)[_PEAK]))

    starts = range(0, size, lanes)
    weight, sums = k.var(k.const(0, F32)), [k.var(k.const(0, F32.times(lanes))) for _ in starts]
    with k.loop(count) as chunk, k.when(facts.row(chunk)[_WEIGHT] != 0):
        factor = scalar.exp_nonpositive((facts.row(chunk)[_PEAK] - peak.get()).splat(lanes))
        weight.set(fma(facts.row(chunk)[_WEIGHT], factor.lane(0), weight.get()))
        for at, total in zip(starts, sums, strict=True):
            total.set(fma((partials.row(chunk) + at).load(lanes), factor, total.get()))

    row, zeroes_rows = head.results(p).row(query), p.op.masked_rows == "zero"
    is_real = weight.get() > 0 if zeroes_rows else k.int(head.key_count) > 0
    factor = select(is_real, 1.0 / weight.get(), 0.0)
    for at, total in zip(starts, sums, strict=True):
        (row + at).store(total.get() * factor, head.lanes_within(size, at))
    if zeroes_rows:
        with k.when(~is_real):
            _store_times_zero(head, row)


def _store_times_zero(head: Head, row: Ptr) -> None:
    """Stores what weights of 0 would give: 0, or NaN where a value is not finite."""
    k, lanes, size = head.k, head.k.target.lanes, head.p.value_size
    with k.loop(0, size, lanes) as at:
        total = k.var(k.const(0, F32.times(lanes)))
        with k.loop(head.key_count) as key:
            total.set(total.get() + head.load(head.values().row(key), size, at) * 0.0)
        (row + at).store(total.get(), head.lanes_within(size, at))
