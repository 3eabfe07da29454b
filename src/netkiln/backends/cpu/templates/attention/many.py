"""Attention for many queries. Scratch holds transposed blocks, one query to a lane."""

from __future__ import annotations

import math

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.values import (
    ADDRESS,
    F32,
    I32,
    I64,
    U8,
    U32,
    Int,
    Ptr,
    Truth,
    Val,
    by_register,
    fma,
    joined,
    least,
    quotient,
    select,
    transposed,
)
from netkiln.backends.cpu.micro.floats import FLOATS, bf16_pairs
from netkiln.backends.cpu.micro.multiply import Panels, Rows, Sums, multiply_tile
from netkiln.backends.cpu.micro.tile import MAX_ROWS
from netkiln.backends.cpu.templates.attention.head import Head, prefetch
from netkiln.backends.cpu.templates.attention.plan import KEY_BLOCK, TiledAttention
from netkiln.backends.cpu.templates.expressions import Evaluator


@subroutine
def _transpose(k: Function, form: tuple[int, bool], table: Ptr, block: Ptr, width: Int, factors: Ptr) -> None:
    """Copies between rows, whose addresses are in the table, and the columns of a block, scaling each by its factor."""
    (size, outward), lanes = form, k.target.lanes
    with k.loop(0, width, lanes) as column, k.loop(0, size, lanes) as start:
        mask = k.first_lanes(size - start, lanes) if size % lanes else None
        rows = [Ptr(table[column + lane].to(ADDRESS), F32) + start for lane in range(lanes)]
        lines = [block + ((start + lane) * width + column) for lane in range(lanes)]
        scale = (factors + column).load(lanes)
        if outward:
            for row, vector in zip(rows, transposed([line.load(lanes) * scale for line in lines]), strict=True):
                row.store(vector, mask)
        else:
            for line, vector in zip(lines, transposed([row.load(lanes, mask) for row in rows]), strict=True):
                line.store(vector * scale)


class ManyQueries(Head):
    """Some vectors of queries of one key head. Its values span them all, which gives the CPU independent work."""

    def __init__(self, e: Evaluator, p: TiledAttention, batch: Int, head: Int, first: Int, vectors: int) -> None:
        super().__init__(e, p, batch, head)
        self.first, self.tile = first, (bf16_pairs() if p.in_pairs else FLOATS).tile(e.k.target, vectors)
        self.width = self.tile.columns
        self.table = e.k.stack(I64, max(self.width, MAX_ROWS))
        self.factors = e.k.stack(F32, self.width)
        self.scores = e.scratch.of(F32)
        self.queries = self.scores + KEY_BLOCK * p.width
        self.results = self.queries + (p.head_size + self.tile.lanes) * p.width
        self.peak, self.weight = (e.k.var(e.k.const(x, F32.times(self.width))) for x in (-math.inf, 0))
        # Spare lanes repeat the last query.
        self.numbers = least(
            e.k.vector(range(self.width), I32) + e.k.int(first).to(I32), e.k.int(self.count - 1).to(I32)
        )

    def _find_rows(self, start: Ptr, head_stride: Int, query_stride: Int, size: int, write: bool) -> None:
        with self.k.loop(self.width) as lane:
            head, position = self._place(least(self.first + lane, self.count - 1))
            row = start + (head * head_stride + position * query_stride)
            self.table[lane] = row.address.to(I64)
            prefetch(row, size, write)

    def run(self, is_cold: Truth) -> None:
        """`is_cold` says that the keys and values may not be in cache."""
        e, k, p = self.e, self.k, self.p
        (q, (head_stride, query_stride, _)), (keys, (key_stride, _)) = self._operand(0), self._operand(1)
        (values, (value_stride, _)), group = self._operand(2), self.tile.micro.group
        self._find_rows(q, head_stride, query_stride, p.head_size, write=False)
        self.factors.store(k.const(p.op.scale, F32.times(self.width)))
        _transpose(k, (p.head_size, False), self.table, self.queries, self.width, self.factors)
        head_steps = self._as_steps(self.queries, p.head_size)
        with k.loop(p.value_size) as row:
            (self.results + row * self.width).store(k.const(0, self.peak.ty))
        positions = None if p.causal_offset is None else k.int(self._place(k.int(self.numbers).to(I64))[1]).to(I32)
        with k.loop(0, e.dim(p.keys), KEY_BLOCK) as first:
            count = least(e.dim(p.keys) - first, KEY_BLOCK)
            own_keys, own_values = keys + first * key_stride, values + quotient(first, group) * value_stride
            with k.loop(0, count, self.tile.rows) as key:
                with k.when(is_cold), k.loop(key, key + self.tile.rows) as later:
                    prefetch(own_keys + (later + 2 * self.tile.rows) * key_stride, p.head_size // group)
                    prefetch(own_values + quotient(later, group) * value_stride, p.value_size)
                self._multiply(own_keys, key, count, (key_stride, 1), head_steps, self.queries, self.scores)
            self._soften(first, count, positions)
            key_steps = self._as_steps(self.scores, count)
            with k.loop(0, p.value_size, self.tile.rows) as row:
                self._multiply(own_values, row, p.value_size, (1, value_stride), key_steps, self.scores, self.results)
        self._finish()

    def _as_steps(self, block: Ptr, rows: Int) -> Int:
        """Makes a block of floats the microkernel's right operand, where it lies, and gives its number of steps."""
        if not self.p.in_pairs:
            return rows
        k, steps = self.k, quotient(rows + 1, 2)
        with k.loop(steps) as step:
            first, second = ((block + least(2 * step + nth, rows - 1) * self.width).load(self.width) for nth in (0, 1))
            low, high = (scalar.apply_map(ir.Cast(ir.BF16), [ir.F32], [x]).bits_as(U32) for x in (first, second))
            (block + step * self.width).of(U32).store(low >> 16 | select(2 * step + 1 < rows, high, 0))
        return steps

    def _multiply(
        self, left: Ptr, row: Val, rows: Int, strides: tuple[Int, Int], depth: Int, right: Ptr, sums: Ptr
    ) -> None:
        """One tile of left[rows, depth] times right[depth, width]. The results gain it; the scores become it."""
        numbers = least(self.k.vector(range(MAX_ROWS), I64) + row, rows - 1)  # a spare row repeats the last
        self.table.store((left + numbers * strides[0]).address.to(I64))
        own_rows = Rows(least(rows - row, self.tile.rows), self.table, 1, depth, step_bytes=strides[1] * 4)
        own_sums = Sums(sums + row * self.width, self.width, resumes=sums is self.results)
        multiply_tile(self.k, self.tile, own_rows, Panels(right.of(U8)), own_sums)

    def _mask_entries(self, slot: int, key: Val, dtype: ir.DType) -> Val:
        mask, (key_stride, query_stride) = self._operand(slot, dtype)
        row = mask + key * key_stride
        if self.p.views[slot].strides[-1] == 0:
            return row.load()
        k, lanes = self.k, self.tile.lanes
        if self.p.views[slot].strides[-1] != 1:
            return by_register(lambda at: (row + at.to(I64) * query_stride).load(), lanes, k.int(self.numbers))
        *whole, last = (self.first + at for at in range(0, self.width, lanes))
        live = k.first_lanes(self.count - last, lanes)
        remainder = select(live, (row + last).load(lanes, live), row[self.count - 1])
        return joined([*((row + at).load(lanes) for at in whole), remainder])

    def _soften(self, first_key: Val, count: Int, positions: Val | None) -> None:
        """Turn a block of scores into weights, and rescale what earlier blocks gave."""
        k, peak, old = self.k, self.peak, self.peak.get()
        with k.loop(count) as key:
            place = self.scores + key * self.width
            score = self._masked(loaded := place.load(self.width), first_key + key, positions)
            if score is not loaded:
                place.store(score)
            peak.set(select(peak.get() > score, peak.get(), score))
        # While every key is masked the weights are all 0, not NaN: a later block may hold a real one.
        shift = select(peak.get() == -math.inf, 0.0, peak.get())
        decay, added = scalar.exp_nonpositive(old - shift), k.var(k.const(0, old.ty))
        with k.loop(count) as key:
            place = self.scores + key * self.width
            place.store(value := scalar.exp_nonpositive(place.load(self.width) - shift))
            added.set(added.get() + value)
        self.weight.set(fma(self.weight.get(), decay, added.get()))
        with k.when((first_key > 0) & (decay != 1).any()), k.loop(self.p.value_size) as row:
            place = self.results + row * self.width
            place.store(place.load(self.width) * decay)

    def _zero_weights(self, chosen: Val) -> None:
        """Give some queries what weights of 0 would: 0, or NaN where a value is not finite."""
        k, (values, (stride, _)) = self.k, self._operand(2)
        with k.when(chosen.any()), k.loop(self.p.value_size) as row:
            total, place = k.var(k.const(0, F32)), self.results + row * self.width
            group = self.tile.micro.group
            with k.loop(quotient(self.e.dim(self.p.keys) + group - 1, group)) as step:
                word = values[step * stride + row]
                total.set(total.get() + word * 0.0)
                if self.p.in_pairs:
                    total.set(total.get() + (word.bits_as(U32) << 16).bits_as(F32) * 0.0)
            place.store(select(chosen, total.get(), place.load(self.width)))

    def _finish(self) -> None:
        e, k, p, weight = self.e, self.k, self.p, self.weight.get()
        is_real = weight > 0 if p.op.masked_rows == "zero" else (k.int(e.dim(p.keys)) > 0).splat(self.width)
        if p.op.masked_rows == "zero":
            self._zero_weights(weight != weight)
        self._find_rows(*self._result(), p.value_size, write=True)
        self.factors.store(select(is_real, 1.0 / weight, 0.0))
        _transpose(k, (p.value_size, True), self.table, self.results, self.width, self.factors)
