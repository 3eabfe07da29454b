"""Code for the product template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from netkiln.backends.cpu import scalar
from netkiln.backends.cpu.codes import decode_slab
from netkiln.backends.cpu.expressions import Evaluator, digits
from netkiln.backends.cpu.rows import fill_table, positions
from netkiln.backends.cpu.tiles import LINE, Operands, multiply_in_place, multiply_tile, total_type
from netkiln.backends.cpu.values import F32, I64, U8, Int, Ptr, Truth, Val, least, most, quotient
from netkiln.plan.product import Axis, Product, count_of, taps_of
from netkiln.plan.template import Scheduled
from netkiln.plan.terms import Store, dense_accesses
from netkiln.plan.tiles import FLOAT, MAX_ROWS


def _parts(total: Int, size: Int) -> Int:
    return most(quotient(total + size - 1, size), 1)


def _evenly(total: Int, limit: Int) -> Int:
    """The size of the fewest equal parts, none above the limit, that cover the total."""
    return _parts(total, _parts(total, limit))


def finish_row(e: Evaluator, kernel: Scheduled, place: Sequence[Int], panel: Int, width: int, totals: Ptr) -> None:
    """Run the epilogue on one panel's stretch of the last coordinate, whose results start at `totals`."""
    *outer, column = kernel.coordinates
    start, is_whole = panel * width, column.extent % width == 0
    stop = start + width if is_whole else least(start + width, e.dim(column.extent))
    # All the panel's vectors at once, so that long formulas overlap.
    lanes = width if is_whole and width.bit_count() == 1 else e.k.target.lanes
    with e.scope(dict(zip(outer, place, strict=True))):
        e.hoist(kernel.store)
        for _ in e.vector_loop(column, start, stop, column.extent % lanes == 0, lanes):
            e.known[kernel.total] = (totals + (e.value(column) - start)).load(lanes)
            e.store(kernel.store)


def prefetch_row(
    e: Evaluator, kernel: Scheduled, place: Sequence[Int], start: Int, count: int, level: Literal[1, 2] = 1
) -> None:
    """Fetch what the epilogue will read and write for a stretch of a row, while its product is computed."""
    *outer, column = kernel.coordinates
    with e.scope(dict(zip(kernel.coordinates, (*place, start), strict=True))):
        for access in dense_accesses(kernel.store, column):
            if not access.index.variables.isdisjoint(outer):
                first = e.address(access)
                for offset in range(0, count * first.element.bits // 8, LINE):
                    (first.of(U8) + offset).prefetch(level, write=isinstance(access, Store))


class _Strip:
    """Some consecutive row tiles of one block, under one panel."""

    def __init__(self, e: Evaluator, kernel: Scheduled, p: Product, at: Int, end: Int) -> None:
        self.e, self.k, self.kernel, self.p = e, e.k, kernel, p
        row_tiles, block_tiles, panels = (e.dim(d) for d in (p.row_tiles, p.block_tiles, p.panels))
        self.group: Int
        self.group, in_group = digits(at, [0, row_tiles * panels]) if p.groups else (0, at)
        block, in_block = digits(in_group, [0, block_tiles * panels])
        height = least(block_tiles, row_tiles - block * block_tiles)
        self.panel, first = digits(in_block, [0, height])
        self.first_tile, self.count = block * block_tiles + first, least(height - first, end - at)
        self.element = scalar.storage_type(p.tile.arithmetic.left)
        self.source = e.buffer(0, self.element) + e.dim(p.offset)
        for position, axis in zip(positions(e, p.groups, self.group), p.groups, strict=True):
            self.source += position * e.dim(axis.stride)

    def place(self, row: Int) -> tuple[Int, Int]:
        return (row, self.group) if self.p.groups_last else (self.group, row)

    def run(self) -> None:
        e, k, p, tile = self.e, self.k, self.p, self.p.tile
        taps, steps, group, limit = taps_of(p.rows), e.dim(p.steps), tile.arithmetic.group, e.dim(p.slab_steps)
        # A slab is a run of whole taps, or part of the only one.
        splits_tap = taps == 1 and not tile.header_bytes
        slab_taps = _evenly(taps, most(quotient(limit, most(steps, 1)), 1))
        slab_steps = _evenly(steps, limit) if splits_tap else steps
        slabs = 1 if p.is_one_slab else _parts(steps, slab_steps) if splits_tap else _parts(taps, slab_taps)
        tap_bytes = steps * tile.step_bytes + tile.header_bytes
        weights = e.buffer(1, U8) + (self.group * e.dim(p.panels) + self.panel) * (taps * tap_bytes)
        table, axes = k.stack(I64, taps * MAX_ROWS), p.rows or (Axis(1, 0),)
        ahead_bytes = quotient(quotient(tap_bytes, most(steps, 1)) + self.count - 1, self.count)
        step_bytes = group * self.element.bits // 8
        palette = e.buffer(3, F32) if tile.arithmetic.span else None
        with k.loop(slabs) as counted, k.loop(self.count) as nth:
            slab = 0 if p.is_one_slab else counted
            first_tap, first_step = (0, slab * slab_steps) if splits_tap else (slab * slab_taps, 0)
            own_taps, own_steps = least(slab_taps, taps - first_tap), least(slab_steps, steps - first_step)
            starts = positions(e, axes, (self.first_tile + nth) * tile.rows + k.vector(range(MAX_ROWS), I64))
            fill_table(e, axes, starts, self.source + first_step * group, e.buffer(2, self.element), table)
            own = weights + (first_tap * tap_bytes + first_step * tile.step_bytes)
            slab_bytes = own_taps * (own_steps * tile.step_bytes + tile.header_bytes)
            ahead = own + (slab_bytes + nth * (own_taps * own_steps) * ahead_bytes)
            rows = table + first_tap * MAX_ROWS
            operands = Operands(rows, own_taps, own_steps, step_bytes, own, ahead, ahead_bytes, palette)
            self._tile(nth, operands, slab, slabs)

    def _tile(self, nth: Val, operands: Operands, slab: Int, slabs: Int) -> None:
        e, k, p, tile = self.e, self.k, self.p, self.p.tile
        row = (self.first_tile + nth) * tile.rows
        tall = least(e.dim(count_of(p.rows)) - row, tile.rows)
        with k.when(slab == slabs - 1), k.loop(tall) as line:
            prefetch_row(e, self.kernel, self.place(row + line), self.panel * tile.columns, tile.columns)
        for in_registers in k.either(p.finishes_in_registers(self.kernel.store) and tall == tile.rows):
            if in_registers:
                self._finish_from_registers(row, multiply_in_place(k, tile, operands))
                continue
            sums = self._multiply_into_scratch(nth, tall, operands, slab > 0)
            with k.when(slab == slabs - 1), k.loop(tall) as line:
                finish_row(e, self.kernel, self.place(row + line), self.panel, tile.columns, sums + line * tile.columns)

    def _finish_from_registers(self, first_row: Int, totals: Sequence[Val]) -> None:
        e, kernel, tile = self.e, self.kernel, self.p.tile
        column = kernel.coordinates[-1]
        in_last_panel = int(column.extent) % tile.columns or tile.columns
        for at, total in enumerate(totals):
            line, vector = divmod(at, tile.vectors)
            start = self.panel * tile.columns + vector * tile.lanes
            is_whole = (vector + 1) * tile.lanes <= in_last_panel
            mask = None if is_whole else e.k.first_lanes(e.dim(column.extent) - start, tile.lanes)
            known = dict(zip(kernel.coordinates, (*self.place(first_row + line), start), strict=True))
            with e.scope(known | {kernel.total: total}), e.lanes(column, mask):
                e.store(kernel.store)

    def _multiply_into_scratch(self, nth: Val, tall: Int, operands: Operands, resumes: Truth) -> Ptr:
        e, k, p, tile = self.e, self.k, self.p, self.p.tile
        sums = (Ptr(e.scratch, U8) + p.decoded_bytes).of(total_type(tile))
        sums += 0 if p.is_one_slab else nth * (tile.rows * tile.columns)
        for decodes in k.either(e.dim(p.decodes) == 1):
            if decodes:
                multiply_tile(k, replace(tile, arithmetic=FLOAT), tall, self._decoded(operands, nth), sums, resumes)
            else:
                multiply_tile(k, tile, tall, operands, sums, resumes)
        return sums

    def _decoded(self, coded: Operands, nth: Val) -> Operands:
        """The operands with the slab as floats in scratch, where the strip's first tile puts them."""
        floats, group = Ptr(self.e.scratch, U8), self.p.tile.arithmetic.group
        with self.k.when(nth == 0):
            decode_slab(self.k, self.p.tile, coded.panel, coded.taps, coded.steps, coded.palette, floats)
        ahead_bytes = quotient(coded.ahead_bytes + group - 1, group)
        return Operands(coded.table, coded.taps, coded.steps * group, 4, floats, coded.ahead, ahead_bytes)


def emit_product(e: Evaluator, kernel: Scheduled, p: Product) -> None:
    e.hoist(kernel.store)
    begin, end = e.share(e.dim(p.tiles))
    cursor = e.k.var(begin)
    with e.k.forever():
        e.k.leave(cursor.get() >= end)
        strip = _Strip(e, kernel, p, cursor.get(), end)
        strip.run()
        cursor.set(cursor.get() + strip.count)
