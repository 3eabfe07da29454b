"""Attention for so few queries that they would leave most lanes idle, as in generating a token.

Vectors run along the head for the two products, and along the keys for the softmax. Each block of keys and values comes
from memory once, and stays in cache while the queries take turns.
"""

from __future__ import annotations

import math
import operator

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.values import F32, I32, I64, Int, Val, fma, least, select
from netkiln.backends.cpu.templates.attention.head import Head, prefetch
from netkiln.backends.cpu.templates.attention.plan import KEY_BLOCK, TiledAttention
from netkiln.backends.cpu.templates.expressions import Evaluator, folded
from netkiln.backends.cpu.templates.softmax.code import greater

_SUMS_TOGETHER = 8
_KEYS_AHEAD = 16


def _totals_of(vectors: list[Val]) -> Val:
    """The vector whose lanes are the sums of these."""
    lanes = len(vectors)
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


class FewQueries(Head):
    """All the queries of one key head."""

    def __init__(self, e: Evaluator, p: TiledAttention, batch: Int, head: Int) -> None:
        super().__init__(e, p, batch, head)
        self.lanes = lanes = e.k.target.lanes
        self.padded_head, self.padded_value = (size + -size % lanes for size in (p.head_size, p.value_size))
        self.scores = e.scratch.of(F32)
        self.queries = self.scores + KEY_BLOCK
        self.results = self.queries + p.few * self.padded_head
        self.peaks, self.weights = e.k.stack(F32, p.few), e.k.stack(F32, p.few)
        self.query: Int = 0
        """The one whose turn it is."""

    def run(self) -> None:
        k, keys = self.k, self.e.dim(self.p.keys)
        with k.loop(self.count) as self.query:
            self._begin()
        with k.loop(0, keys, KEY_BLOCK) as first, k.loop(self.count) as self.query:
            count = least(keys - first, KEY_BLOCK)
            decay = self._soften(count, self._score(first, count))
            self._weigh(first, count, decay)
        with k.loop(self.count) as self.query:
            self._finish()

    def _mask(self, size: int, start: Int) -> Val | None:
        """The lanes from `start` that lie within a row."""
        return self.k.first_lanes(size - start, self.lanes) if size % self.lanes else None

    def _begin(self) -> None:
        k, p, lanes = self.k, self.p, self.lanes
        q, (head_stride, query_stride, _) = self._operand(0)
        head, position = self._place(self.query)
        row = q + (head * head_stride + position * query_stride)
        with k.loop(0, p.head_size, lanes) as at:
            scaled = (row + at).load(lanes, self._mask(p.head_size, at)) * p.op.scale
            (self.queries + (self.query * self.padded_head + at)).store(scaled)
        with k.loop(0, p.value_size, lanes) as at:
            (self.results + (self.query * self.padded_value + at)).store(k.const(0, F32.times(lanes)))
        self.peaks[self.query], self.weights[self.query] = -math.inf, 0

    def _mask_entries(self, slot: int, key: Val, dtype: ir.DType) -> Val:
        mask, (key_stride, query_stride) = self._operand(slot, dtype)
        row = mask + self.query * query_stride
        if self.p.views[slot].strides[-2] == 1:
            first = key.lane(0)
            return (row + first).load(self.lanes, self.k.first_lanes(self.e.dim(self.p.keys) - first, self.lanes))
        return (row + key * key_stride).load()

    def _score(self, first: Val, count: Int) -> Val:
        """Fill the block's scores, with -inf past its end, and give the greatest."""
        k, p, lanes = self.k, self.p, self.lanes
        keys, (key_stride, _) = self._operand(1)
        values, (value_stride, _) = self._operand(2)
        query, last = self.queries + self.query * self.padded_head, first + count - 1
        position = None if p.causal_offset is None else k.int(self._place(self.query)[1]).to(I32)
        peak = k.var(k.const(-math.inf, F32.times(lanes)))
        with k.loop(first, first + count, lanes) as key:
            with k.when(k.int(self.query) == 0), k.loop(key, key + lanes) as own:
                prefetch(keys + (own + _KEYS_AHEAD) * key_stride, p.head_size)
                prefetch(values + own * value_stride, p.value_size)
            rows = [keys + least(key + lane, last) * key_stride for lane in range(lanes)]
            sums = [k.var(k.const(0, F32.times(lanes))) for _ in rows]
            with k.loop(0, p.head_size, lanes) as at:
                factor, mask = (query + at).load(lanes), self._mask(p.head_size, at)
                for row, total in zip(rows, sums, strict=True):
                    total.set(fma((row + at).load(lanes, mask), factor, total.get()))
            numbers = k.vector(range(lanes), I64) + key
            score = self._masked(_totals_of([total.get() for total in sums]), k.int(least(numbers, last)), position)
            score = select(numbers <= last, score, -math.inf)
            (self.scores + (key - first)).store(score)
            peak.set(greater(peak.get(), score))
        return folded(peak.get(), 1, greater)

    def _soften(self, count: Int, block_peak: Val) -> Val:
        """Turn the scores into weights, and give the factor for what earlier blocks gave."""
        k, lanes, old = self.k, self.lanes, self.peaks[self.query]
        self.peaks[self.query] = peak = greater(old, block_peak)
        # While every key is masked the weights are all 0, not NaN: a later block may hold a real one.
        shift = select(peak == -math.inf, 0.0, peak)
        added = k.var(k.const(0, F32.times(lanes)))
        with k.loop(0, count, lanes) as key:
            (self.scores + key).store(weight := scalar.exp_nonpositive((self.scores + key).load(lanes) - shift))
            added.set(added.get() + weight)
        decay = scalar.exp_nonpositive((old - shift).splat(lanes)).lane(0)
        self.weights[self.query] = fma(self.weights[self.query], decay, folded(added.get(), 1, operator.add))
        return decay

    def _weigh(self, first: Val, count: Int, decay: Val) -> None:
        k, size, lanes = self.k, self.p.value_size, self.lanes
        values, (stride, _) = self._operand(2)
        results = self.results + self.query * self.padded_value
        for start in range(0, size, _SUMS_TOGETHER * lanes):
            sums = {at: k.var(k.const(0, F32.times(lanes))) for at in range(start, size, lanes)[:_SUMS_TOGETHER]}
            with k.loop(count) as key:
                row, weight = values + (first + key) * stride, self.scores[key]
                for at, total in sums.items():
                    mask = self._mask(size, at) if at + lanes > size else None
                    total.set(fma((row + at).load(lanes, mask), weight, total.get()))
            for at, total in sums.items():
                (results + at).store(fma((results + at).load(lanes), decay, total.get()))

    def _finish(self) -> None:
        k, p, lanes, weight = self.k, self.p, self.lanes, self.weights[self.query]
        start, head_stride, query_stride = self._result()
        head, position = self._place(self.query)
        row = start + (head * head_stride + position * query_stride)
        is_real = weight > 0 if p.op.masked_rows == "zero" else k.int(self.e.dim(p.keys)) > 0
        with k.loop(0, p.value_size, lanes) as at:
            mask = self._mask(p.value_size, at)
            total = k.var((self.results + (self.query * self.padded_value + at)).load(lanes))
            if p.op.masked_rows == "zero":
                with k.when(weight != weight):
                    total.set(self._times_zero(at, mask))
            (row + at).store(total.get() * select(is_real, 1.0 / weight, 0.0), mask)

    def _times_zero(self, at: Val, mask: Val | None) -> Val:
        """What weights of 0 would give: 0, or NaN where a value is not finite."""
        k, (values, (stride, _)) = self.k, self._operand(2)
        total = k.var(k.const(0, F32.times(self.lanes)))
        with k.loop(self.e.dim(self.p.keys)) as key:
            total.set(total.get() + (values + (key * stride + at)).load(self.lanes, mask) * 0.0)
        return total.get()
