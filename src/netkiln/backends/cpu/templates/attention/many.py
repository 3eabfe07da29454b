"""Attention for many queries. Scratch holds transposed blocks, one query to a lane.

bundle    some tiles of one key head
block     some keys and their values, copied to scratch, where they stay while the tiles take turns
tile      as many queries as the microkernel has columns; their scores for the block stay in L1
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import Span
from netkiln.backends.cpu.llvm.values import (
    ADDRESS,
    F32,
    I64,
    U32,
    Int,
    Ptr,
    Val,
    fma,
    least,
    most,
    parts,
    quotient,
    select,
    transposed,
)
from netkiln.backends.cpu.micro.floats import FLOATS, bf16_pairs
from netkiln.backends.cpu.micro.tile import MAX_ROWS
from netkiln.backends.cpu.templates.attention.head import Head, Matrix, QueryRows, prefetch
from netkiln.backends.cpu.templates.attention.masking import LanesOfQueries
from netkiln.backends.cpu.templates.attention.plan import TiledAttention, copied_stride, padded
from netkiln.backends.cpu.templates.attention.products import Form, multiply_block
from netkiln.backends.cpu.templates.softmax.code import greater
from netkiln.ir import dims

_ROWS_AHEAD = 16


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


class _Block(NamedTuple):
    """Keys and values as the microkernel reads them. Row 0 is that of the key `first`."""

    first: Int
    keys: Matrix
    values: Matrix


class Bundle:
    def __init__(self, head: Head, p: TiledAttention, number: Int) -> None:
        self.head, self.k, self.p = head, head.k, p
        bundled = head.e.dim(p.bundled)
        self.first_tile = number * bundled
        self.tile_count = least(head.e.dim(p.tiles) - self.first_tile, bundled)
        self.scores = head.e.scratch.of(F32)
        self.tile_scratch = Matrix(self.scores + (p.key_block + MAX_ROWS) * p.width, p.tile_floats)
        self.needed = Matrix(self.k.stack(I64, 2 * dims.high(p.bundled)), 2)
        """For each tile, the start and the stop of the keys that it needs."""

    def _tile(self, member: Val) -> Iterator[_Tile]:
        """Yields each width that the tile may have, while its code is written. A head's last may be narrower."""
        k, p, lanes = self.k, self.p, self.k.target.lanes
        first, count = (self.first_tile + member) * p.width, p.queries
        widths = [min(count, p.width), count % p.width or p.width] if isinstance(count, int) else range(1, p.width + 1)
        needed = parts(least(self.head.query_count - first, p.width), lanes)
        for vectors in k.switch(k.int(needed), sorted({math.ceil(width / lanes) for width in widths})):
            yield _Tile(self.head, p, first, vectors, self.scores, self.tile_scratch.row(member))

    def run(self) -> None:
        k, p = self.k, self.p
        start, stop = k.var(self.head.key_count), k.var(0)
        with k.loop(self.tile_count) as member:
            needed = self.needed.row(member)
            for tile in self._tile(member):
                needed[0], needed[1] = tile.begin()
            start.set(least(start.get(), needed[0]))
            stop.set(most(stop.get(), needed[1]))

        # Blocks start at fixed places, so that a tile's sums do not depend on the others in its bundle.
        with k.loop(quotient(start.get(), p.key_block) * p.key_block, stop.get(), p.key_block) as first:
            block = self._block(Span(first, least(first + p.key_block, stop.get())))
            with k.loop(self.tile_count) as member:
                needed = self.needed.row(member)
                keys = Span(most(first, needed[0]), least(first + p.key_block, needed[1]))
                with k.when(k.int(keys.size) > 0):
                    for tile in self._tile(member):
                        tile.attend(block, keys)

        with k.loop(self.tile_count) as member:
            for tile in self._tile(member):
                tile.finish()

    def _block(self, span: Span) -> _Block:
        """Copies some keys and their values to scratch, as float32.

        Where they lie, their stride is often a multiple of a large power of two, and L1 could hold few of them.
        """
        p, head, group = self.p, self.head, 2 if self.p.in_pairs else 1
        keys = Matrix(self.tile_scratch.row(dims.high(p.bundled)), copied_stride(p.head_size))
        values = Matrix(keys.row(p.key_block + MAX_ROWS), copied_stride(p.value_size))
        self._copy(head.keys().from_row(span.start), keys, span.size, p.head_size // group)
        value_rows = quotient(span.size + group - 1, group)
        self._copy(head.values().from_row(quotient(span.start, group)), values, value_rows, p.value_size)
        return _Block(span.start, keys, values)

    def _copy(self, source: Matrix, destination: Matrix, rows: Int, size: int) -> None:
        with self.k.loop(rows) as row:
            prefetch(source.row(row + _ROWS_AHEAD), size)
            for at in range(0, size, self.k.target.lanes):
                (destination.row(row) + at).store(self.head.load(source.row(row), size, at))


class _Tile:
    """Some vectors of queries. Its values span them all, which gives the CPU independent work."""

    def __init__(self, head: Head, p: TiledAttention, first: Int, vectors: int, scores: Ptr, scratch: Ptr) -> None:
        self.head, self.k, self.p, self.first, self.scores = head, head.k, p, first, scores
        self.shape = (bf16_pairs() if p.in_pairs else FLOATS).tile(head.k.target, vectors)
        self.width, self.group = self.shape.columns, self.shape.micro.group
        self.table = head.k.stack(I64, self.width)
        self.queries = scratch
        self.results = self.queries + padded(p.head_size) * p.width
        self.peaks = self.results + padded(p.value_size) * p.width
        self.weights = self.peaks + p.width

    def _filled(self, number: float) -> Val:
        return self.k.const(number, F32.times(self.width))

    def _move(self, rows: QueryRows, block: Ptr, size: int, factors: Val, outward: bool) -> None:
        """Copies the queries in, or the results out. Spare lanes repeat the last query."""
        k, stored_factors = self.k, self.k.stack(F32, self.width)
        with k.loop(self.width) as lane:
            row = rows.row(least(self.first + lane, self.head.query_count - 1))
            self.table[lane] = row.address.to(I64)
            prefetch(row, size, write=outward)
        stored_factors.store(factors)
        _transpose(k, (size, outward), self.table, block, self.width, stored_factors)

    def begin(self) -> Span:
        """Gives the keys that the tile needs."""
        p = self.p
        self._move(self.head.queries(), self.queries, p.head_size, self._filled(p.op.scale), outward=False)
        self._pair_up(self.queries, p.head_size)
        with self.k.loop(p.value_size) as row:
            (self.results + row * self.width).store(self._filled(0))
        self.peaks.store(self._filled(-math.inf))
        self.weights.store(self._filled(0))
        needed = LanesOfQueries(self.head, self.first, self.width).needed_keys()
        return Span(needed.start & -self.group, needed.stop)  # a pair of values is never parted

    def attend(self, block: _Block, span: Span) -> None:
        k, p, group = self.k, self.p, self.group
        keys = block.keys.row(span.start - block.first)
        values = block.values.row(quotient(span.start - block.first, group))
        scoring = Form(self.shape, copied_stride(p.head_size), 1, None, p.head_size // group, resumes=False)
        multiply_block(k, scoring, keys, self.queries, self.scores, span.size)
        self._soften(span)
        self._pair_up(self.scores, span.size)
        weighing = Form(self.shape, 1, copied_stride(p.value_size), p.value_size, None, resumes=True)
        multiply_block(k, weighing, values, self.scores, self.results, quotient(span.size + group - 1, group))

    def _pair_up(self, block: Ptr, rows: Int) -> None:
        """Makes a block of floats the microkernel's right operand, where it lies."""
        if not self.p.in_pairs:
            return
        with self.k.loop(quotient(rows + 1, 2)) as step:
            first, second = ((block + least(2 * step + nth, rows - 1) * self.width).load(self.width) for nth in (0, 1))
            low, high = (scalar.apply_map(ir.Cast(ir.BF16), [ir.F32], [x]).bits_as(U32) for x in (first, second))
            (block + step * self.width).of(U32).store(low >> 16 | select(2 * step + 1 < rows, high, 0))

    def _soften(self, keys: Span) -> None:
        """Turns a block of scores into weights, and rescales what earlier blocks gave."""
        k, width, masking = self.k, self.width, LanesOfQueries(self.head, self.first, self.width)
        old_peak = self.peaks.load(width)
        peak = k.var(old_peak)
        for is_within_limits in k.either(masking.is_within_limits(keys) if masking.has_limits else True):
            with k.loop(keys.size) as key:
                place = self.scores + key * width
                score = masking.apply(loaded := place.load(width), keys.start + key, is_within_limits)
                if score is not loaded:
                    place.store(score)
                peak.set(greater(peak.get(), score))
        self.peaks.store(peak.get())

        # While every key is masked the weights are all 0, not NaN: a later block may hold a real one.
        shift = select(peak.get() == -math.inf, 0.0, peak.get())
        decay, added = scalar.exp_nonpositive(old_peak - shift), k.var(self._filled(0))
        with k.loop(keys.size) as key:
            place = self.scores + key * width
            place.store(weight := scalar.exp_nonpositive(place.load(width) - shift))
            added.set(added.get() + weight)
        self.weights.store(fma(self.weights.load(width), decay, added.get()))
        with k.when(((old_peak != -math.inf) & (decay != 1)).any()), k.loop(self.p.value_size) as row:
            place = self.results + row * width
            place.store(place.load(width) * decay)

    def _zero_weights(self, chosen: Val) -> None:
        """Gives some queries what weights of 0 would: 0, or NaN where a value is not finite."""
        k, values = self.k, self.head.values()
        with k.when(chosen.any()), k.loop(self.p.value_size) as row:
            total, place = k.var(k.const(0, F32)), self.results + row * self.width
            with k.loop(quotient(self.head.key_count + self.group - 1, self.group)) as step:
                word = scalar.decode(values.row(step)[row], self.p.key_dtype)
                total.set(total.get() + word * 0.0)
                if self.p.in_pairs:
                    total.set(total.get() + (word.bits_as(U32) << 16).bits_as(F32) * 0.0)
            place.store(select(chosen, total.get(), place.load(self.width)))

    def finish(self) -> None:
        p, weight = self.p, self.weights.load(self.width)
        is_real = weight > 0 if p.op.masked_rows == "zero" else (self.k.int(self.head.key_count) > 0).splat(self.width)
        if p.op.masked_rows == "zero":
            self._zero_weights(weight != weight)
        factors = select(is_real, 1.0 / weight, 0.0)
        self._move(self.head.results(p), self.results, p.value_size, factors, outward=True)
