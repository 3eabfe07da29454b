"""Code for the product template: one region of rows @ weights, a register tile at a time.

`plan.py` has the words. To *fetch* is to ask for memory ahead of its use, which never changes an answer.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.spans import Span, each_period, each_piece, each_stretch
from netkiln.backends.cpu.llvm.values import (
    ADDRESS,
    BIT,
    F32,
    I64,
    LINE,
    U8,
    Int,
    Ptr,
    Truth,
    Val,
    least,
    most,
    parts,
    quotient,
    select,
)
from netkiln.backends.cpu.micro.coded import FEW_ROWS, FloatsByCodes
from netkiln.backends.cpu.micro.decoding import Coded, decode_slab, decoded_slab_bytes
from netkiln.backends.cpu.micro.floats import FLOATS
from netkiln.backends.cpu.micro.multiply import Ahead, Panels, Rows, Sums, form_number, forms_by_height, multiply
from netkiln.backends.cpu.micro.tile import MAX_ROWS, Tile
from netkiln.backends.cpu.templates.calls import Call, Passed
from netkiln.backends.cpu.templates.epilogue import Block, Epilogue, pass_epilogue
from netkiln.backends.cpu.templates.product.plan import MOST_BLOCK_ROWS, PADDING, PALETTE, PANELS, SOURCE, Product
from netkiln.backends.cpu.templates.rows import Walk, fill_table, first_taps, first_taps_of_tile, pass_axis
from netkiln.backends.cpu.templates.settings import SUMS_BYTES
from netkiln.plan.template import Scheduled
from netkiln.plan.windows import Axis, count_of

_STEPS_PER_TURN = 700
"""Some 4,000 cycles, beside which the two switches of denormals in a turn cost about 1%."""
_ROWS_AHEAD_BYTES = 1024
"""How far past the next tile's rows to fetch, since a shallow tile takes less time than memory does to answer."""


class _Layer(NamedTuple):
    """A `Product` in generated code. Its Python values are compiled in, and the rest are the call's arguments."""

    tile: Tile
    groups_last: bool
    skips_padding: bool
    source: Ptr
    offset: Int
    padding: Ptr
    weights: Ptr
    skipped_bytes: Int
    palette: Ptr | None
    groups: tuple[Walk, ...]
    rows: tuple[Walk, ...]
    row_count: Int
    columns: Int
    panels: Int
    taps: Int
    steps: Int
    sheaf: Int
    slab_taps: Int
    slab_steps: Int
    decodes: Int
    multiply: Passed
    multiply_decoded: Passed | None
    epilogue: Epilogue

    @property
    def has_sheaves_of_one(self) -> bool:
        """Whether a sheaf is known to be one panel, which is the only size that is ever compiled in."""
        return isinstance(self.sheaf, int)


def emit_product(call: Call, kernel: Scheduled, p: Product) -> None:
    tile, element = p.tile, scalar.storage_type(p.tile.micro.left)
    has_palette = isinstance(tile.micro, Coded) and tile.micro.span
    most_rows, step_bytes = ir.dims.high(kernel.work.rows.extent), tile.micro.group * element.bits // 8
    forms = forms_by_height(tile, p.steps if p.slab[1] == p.steps else None, step_bytes, most_rows)
    decoded_forms = [] if p.decodes == 0 else forms_by_height(tile._replace(micro=FLOATS), None, 4, most_rows)
    row_axis = 0 if p.groups_last else 1  # among the result's coordinates
    layer = _Layer(
        tile=tile,
        groups_last=p.groups_last and bool(p.groups),
        skips_padding=p.skips_padding,
        source=call.buffer(SOURCE, element),
        offset=call.word(p.offset),
        padding=call.buffer(PADDING, element),
        weights=call.buffer(PANELS, U8),
        skipped_bytes=call.word(p.skipped_bytes),
        palette=call.buffer(PALETTE, F32) if has_palette else None,
        groups=tuple(pass_axis(call, axis) for axis in p.groups),
        rows=tuple(pass_axis(call, axis) for axis in p.rows or [Axis(1, 0)]),
        row_count=call.word(count_of(p.rows)),
        columns=call.word(p.columns),
        panels=call.word(p.panels),
        taps=call.word(p.taps),
        steps=call.word(p.steps),
        sheaf=1 if tile.header_bytes else call.word(p.sheaf),
        slab_taps=call.word(p.slab[0]),
        slab_steps=call.word(p.slab[1]),
        decodes=call.dim(p.decodes),
        multiply=call.pass_subroutine(multiply, *forms),
        multiply_decoded=call.pass_subroutine(multiply, *decoded_forms) if decoded_forms else None,
        epilogue=pass_epilogue(call, kernel, row_axis, tile.columns, fetch_level=1),
    )
    call.continue_with(_multiply_region, layer)


def _multiply_region(call: Call, layer: _Layer) -> None:
    k, tile = call.k, layer.tile
    with (
        _each_group(call, layer) as (group, rows, panels),
        each_piece(k, rows, MOST_BLOCK_ROWS // tile.rows, tile.rows) as block,  # these share a pass over the weights
        each_piece(k, panels, layer.sheaf) as sheaf,  # these panels stay in L2 while the block's rows pass over them
    ):
        work = _BlockBySheaf(call, layer, group, block, sheaf)
        with (
            work.each_slab() as slab,  # a part of the depth, where even one panel is too deep to stay in cache
            each_stretch(k, block, work.turn_rows) as turn,  # these rows' sums stay in L1 until the epilogue
        ):
            # The epilogue must see denormals, so they are off only while a turn is multiplied.
            with flushing_denormals(k, tile.micro.total == ir.F32), each_stretch(k, turn, tile.rows) as tile_rows:
                work.multiply(slab, turn, tile_rows)
            with k.when(slab.is_last):
                layer.epilogue.finish(work.block_of(turn), work.sums_of(turn, turn.start), work.width)


@contextmanager
def _each_group(call: Call, layer: _Layer) -> Iterator[tuple[Int, Span, Span]]:
    """Gives each group that the region touches, with the rows and the panels of it that are in the region."""
    with ExitStack() as loop:
        if not layer.groups:
            yield 0, call.rows, call.columns
        elif layer.groups_last:
            group, panels = loop.enter_context(each_period(call.k, call.columns, layer.panels))
            yield group, call.rows, panels
        else:
            group, rows = loop.enter_context(each_period(call.k, call.rows, layer.row_count))
            yield group, rows, call.columns


class _Slab(NamedTuple):
    taps: Span
    steps: Span
    """Of each of those taps."""
    is_first: Truth
    is_last: Truth
    weights: Ptr
    """Its start in the sheaf's first panel."""
    bytes_per_panel: Int
    fetched_per_step: Int
    """How many bytes of what comes next each step of a tile fetches."""


class _BlockBySheaf:
    """Some rows of one group times some of its panels: where their operands and their sums are."""

    def __init__(self, call: Call, layer: _Layer, group: Int, block: Span, sheaf: Span) -> None:
        self.k, self.layer, self.tile, self.group, self.block = call.k, layer, layer.tile, group, block
        self.call, tile = call, layer.tile
        self.source = layer.source + layer.offset
        for axis, position in zip(layer.groups, first_taps(layer.groups, group), strict=True):
            self.source += position * axis.stride

        self.panels = 1 if layer.has_sheaves_of_one else sheaf.size
        self.tap_bytes = layer.steps * tile.step_bytes + tile.header_bytes
        self.panel_bytes = layer.taps * self.tap_bytes
        self.weights = layer.weights + (layer.skipped_bytes + (group * layer.panels + sheaf.start) * self.panel_bytes)
        self.columns, self.width = sheaf.times(tile.columns, layer.columns), self.panels * tile.columns
        self.has_all_columns = self.k.int(self.panels) == layer.panels
        self.is_one_slab = (layer.slab_taps >= layer.taps) & (layer.slab_steps >= layer.steps)

        # Scratch holds the table of rows, then any decoded slab, and then the sums.
        self.table = call.scratch.of(I64)
        self.decoded = (self.table + layer.taps * MAX_ROWS).of(U8)
        may_decode = not isinstance(layer.decodes, int) or layer.decodes
        self.sums = (self.decoded + (decoded_slab_bytes(tile) if may_decode else 0)).of(tile.total_type)

        worth_a_switch = quotient(_STEPS_PER_TURN, most(layer.taps * layer.steps * tile.micro.ticks, 1) * self.panels)
        fitting = quotient(SUMS_BYTES // (4 * tile.rows), self.width)
        self.turn_rows = most(least(worth_a_switch, fitting), 1) * tile.rows

    @contextmanager
    def each_slab(self) -> Iterator[_Slab]:
        k, layer, tile = self.k, self.layer, self.tile
        all_steps = most(layer.steps, 1)  # even a depth of nothing needs a pass, which gives zeros
        with (
            each_stretch(k, Span(0, layer.taps), layer.slab_taps) as taps,
            k.loop(0, all_steps, layer.slab_steps) as at,
        ):
            steps = Span(at, least(at + layer.slab_steps, layer.steps))
            is_first = (k.int(taps.start) == 0) & (at == 0)
            is_last = (k.int(taps.stop) == layer.taps) & (at + layer.slab_steps >= all_steps)
            weights = self.weights + (taps.start * self.tap_bytes + steps.start * tile.step_bytes)
            slab_bytes = taps.size * (steps.size * tile.step_bytes + tile.header_bytes)

            # The block's tiles together fetch as many weights as they read, or each one fetches the next one's rows.
            of_weights = parts(quotient(self.tap_bytes, all_steps), parts(self.block.size, tile.rows))
            of_rows = least(parts(self._tile_bytes, layer.taps * all_steps * self.panels), LINE)
            fetched = select(self._keeps_weights, of_rows, k.int(of_weights))
            yield _Slab(taps, steps, is_first, is_last, weights, slab_bytes, fetched)

    @property
    def _keeps_weights(self) -> Val:
        """Whether this sheaf is all its group's weights. They then stay in cache, and it is the rows that stream."""
        return self.has_all_columns & self.is_one_slab

    @property
    def _tile_bytes(self) -> Int:
        """How far the source moves on from one tile to the next. It is only a guess where the depth is in blocks."""
        last = self.layer.rows[-1]
        return self.tile.rows * last.step * last.stride * (self.source.element.bits // 8)

    def block_of(self, rows: Span) -> Block:
        return Block(rows.start, rows.size, self.columns, (self.group,))

    def sums_of(self, turn: Span, row: Int) -> Ptr:
        """With one slab, every turn reuses the same sums. With several, the whole block's wait for the last."""
        first_kept = select(self.k.const(self.is_one_slab, BIT), self.k.int(turn.start), self.block.start)
        return self.sums + (row - first_kept) * self.width

    def multiply(self, slab: _Slab, turn: Span, tile_rows: Span) -> None:
        k, layer, tile = self.k, self.layer, self.tile
        # Whole rows of the result are one stream, which the CPU fetches by itself.
        with k.when(~self.has_all_columns & slab.is_last):
            layer.epilogue.prefetch(self.call, self.block_of(tile_rows))

        rows = self._rows(slab, tile_rows)
        panels = Panels(slab.weights, self.panels, self.panel_bytes, layer.palette)
        sums = Sums(self.sums_of(turn, tile_rows.start), self.width, resumes=~k.const(slab.is_first, BIT))
        ahead = self._ahead(slab, tile_rows)
        for decodes in k.either(layer.decodes == 1):
            if decodes:
                self._multiply_decoded(slab, tile_rows, rows, sums, ahead)
            else:
                self.call.run(layer.multiply, rows, panels, sums, ahead, nth=form_number(k, tile, rows.height))

    def _rows(self, slab: _Slab, tile_rows: Span) -> Rows:
        """Lists the addresses of a tile's rows."""
        k, layer, micro = self.k, self.layer, self.tile.micro
        starts = first_taps_of_tile(layer.rows, k.int(tile_rows.start), tile_rows.size)
        fill_table(self.table, layer.rows, starts, self.source + slab.steps.start * micro.group, layer.padding)
        count = tile_rows.size
        if isinstance(micro, FloatsByCodes):
            # A tile of few rows rounds in its own way. Only a product of few rows may use it, whatever its region.
            count = select(k.int(layer.row_count) > FEW_ROWS, most(count, FEW_ROWS + 1), k.int(count))
        step_bytes = micro.group * self.source.element.bits // 8
        skipped = layer.padding if layer.skips_padding else None
        return Rows(
            count, self.table + slab.taps.start * MAX_ROWS, slab.taps.size, slab.steps.size, step_bytes, skipped
        )

    def _ahead(self, slab: _Slab, tile_rows: Span) -> Ahead:
        tile_number = quotient(tile_rows.start - self.block.start, self.tile.rows)
        fetched_so_far = tile_number * slab.taps.size * slab.steps.size * slab.fetched_per_step
        next_weights = slab.weights + self.panels * (slab.bytes_per_panel + fetched_so_far)
        # Of all the taps, the last meets each new row of the source first.
        newest_row = Ptr(self.table[(self.layer.taps - 1) * MAX_ROWS].to(ADDRESS), U8)
        next_rows = newest_row + (self._tile_bytes + _ROWS_AHEAD_BYTES)
        return Ahead(
            Ptr(select(self._keeps_weights, next_rows.address, next_weights.address), U8), slab.fetched_per_step
        )

    def _multiply_decoded(self, slab: _Slab, tile_rows: Span, rows: Rows, sums: Sums, ahead: Ahead) -> None:
        """The block's first tile writes the slab out as floats, and all its tiles then read those."""
        k, group = self.k, self.tile.micro.group
        with k.when(k.int(tile_rows.start) == self.block.start):
            decode_slab(k, self.tile, slab.weights, rows.taps, rows.steps, self.layer.palette, self.decoded)
        rows = rows._replace(height=tile_rows.size, steps=rows.steps * group, step_bytes=4)
        ahead = ahead._replace(bytes_per_step=parts(ahead.bytes_per_step, group))
        passed, nth = self.layer.multiply_decoded, form_number(k, self.tile, rows.height)
        assert passed is not None
        self.call.run(passed, rows, Panels(self.decoded), sums, ahead, nth=nth)
