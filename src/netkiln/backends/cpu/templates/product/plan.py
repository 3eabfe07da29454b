"""The template for matrix products and direct convolutions.

- A *group* is a product of its own: a convolution's group, or one matrix of a batch.
- A *tap* is one position in a convolution's window. A plain product has one.
- A *step* is one round of the tile's inner loop, which takes `micro.group` numbers of the depth.
- A *panel* is the weights of one tile's width of columns, packed in the order in which the tile reads them.
- A *sheaf* is some neighbouring panels, and a *slab* is a part of their depth. Each is sized to stay in cache.
- *Coded* weights are 4- or 8-bit codes. Their depth is cut into taps, each with a *header* of scales, and a *palette*
  may say what each code stands for.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

from netkiln import ir
from netkiln.backends.cpu.micro.coded import FloatsByCodes
from netkiln.backends.cpu.micro.decoding import MAX_BLOCK, decoded_slab_bytes
from netkiln.backends.cpu.micro.floats import LosslessHalves
from netkiln.backends.cpu.micro.tile import MAX_ROWS, Tile
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.settings import SUMS_BYTES
from netkiln.ir import Array, Dim, DType, Value, dims
from netkiln.plan.joins import Place
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.windows import Axis, count_of, merge_axes, taps_of

SOURCE, PANELS, PADDING, PALETTE = range(4)
"""The template's inputs. Where no tap meets padding, the source stands in for it. Few have a palette."""

MOST_BLOCK_ROWS = 288
"""A *block* is the rows that share one pass over the weights. Its sums must fit the scratch memory."""
_SLABS_IN_L2 = 16
_SHEAVES_IN_L2 = 4
_TILES_WORTH_DECODING = 3
_ROWS_WORTH_A_CALL = 48
_ROWS_WORTH_STREAMING_WEIGHTS = 144
"""With so many rows for each pass over weights that do not stay in L2, fetching those hides behind the arithmetic."""


class Product(Template, abstract=True):
    """For each group, rows that are read in place times packed panels. code.py has its loops.

    The rows of its work are those of the result, and the columns are panels. Groups go with whichever is outermost.
    """

    target: Target
    tile: Tile
    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    offset: Dim
    """Of the first row in the source."""
    steps: Dim
    """The depth of one tap, in steps of the tile."""
    columns: Dim
    groups_last: bool = False
    """Whether the result is [rows, groups, columns] rather than [groups, rows, columns]."""
    skips_padding: bool = False
    """Whether a tile leaves out each tap at which all its rows are padding."""
    skipped_bytes: Dim = 0
    """How far into their buffer the panels start. A mixture of experts chooses its weights so."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        groups, rows = count_of(self.groups), count_of(self.rows)
        return (rows, groups, self.columns) if self.groups_last else (groups, rows, self.columns)

    @property
    def total_dtype(self) -> DType:
        return self.tile.micro.total

    @property
    def taps(self) -> int:
        return taps_of(self.rows)

    @property
    def panels(self) -> Dim:
        return dims.ceildiv(self.columns, self.tile.columns)

    @property
    def tap_bytes(self) -> Dim:
        return self.steps * self.tile.step_bytes + self.tile.header_bytes

    @property
    def decodes(self) -> Dim:
        """1 where it pays to write each slab of coded weights out as floats, for all its rows, else 0."""
        micro = self.tile.micro
        if not isinstance(micro, FloatsByCodes):
            return 0
        is_slow_to_look_up = micro.span > 4 * self.tile.lanes  # a lookup takes a shuffle for each vector of colours
        many_rows = (_TILES_WORTH_DECODING - 1) * self.tile.rows
        return 1 if is_slow_to_look_up else dims.is_less(many_rows, count_of(self.rows))

    @property
    def _slab_limit(self) -> Dim:
        """The most steps in a slab."""
        step_bytes = self.tile.step_bytes * (2 if isinstance(self.tile.micro, LosslessHalves) else 1)
        plain = max(self.target.l2_bytes // _SLABS_IN_L2 // step_bytes, 1)
        return dims.select(self.decodes, MAX_BLOCK // self.tile.micro.group, plain)

    @property
    def is_one_slab(self) -> bool:
        return dims.proves_at_most(self.steps * self.taps, self._slab_limit)

    @property
    def slab(self) -> tuple[Dim, Dim]:
        """The taps in a slab, and the steps of each. It is some whole taps, or a part of the only one."""
        steps = dims.maximum(self.steps, 1)
        if self.is_one_slab:
            return self.taps, steps
        if self.taps == 1 and not self.tile.header_bytes:
            return 1, _evenly(steps, self._slab_limit)
        return _evenly(self.taps, dims.maximum(dims.floordiv(self._slab_limit, steps), 1)), steps

    @property
    def sheaf(self) -> int:
        """The most panels that a tile's rows meet one after another. With more, rows are read in fewer passes."""
        if not self.is_one_slab or self.tile.header_bytes:
            return 1
        panel_bytes = max(dims.high(self.steps), 1) * self.taps * self.tile.step_bytes
        cached = self.target.l2_bytes // _SHEAVES_IN_L2 // panel_bytes
        return max(min(cached, SUMS_BYTES // (4 * self.tile.rows * self.tile.columns)), 1)

    @property
    def table_bytes(self) -> int:
        return 8 * MAX_ROWS * self.taps

    @property
    def decoded_bytes(self) -> int:
        return dims.high(self.decodes) * decoded_slab_bytes(self.tile)

    @property
    def scratch_bytes(self) -> int:
        # Where there are several slabs, the sums of a whole block wait for the last.
        sums_bytes = SUMS_BYTES if self.is_one_slab else max(MOST_BLOCK_ROWS * self.tile.columns * 4, SUMS_BYTES)
        return self.table_bytes + self.decoded_bytes + sums_bytes

    @property
    def work(self) -> Work:
        tile, groups, rows = self.tile, count_of(self.groups), count_of(self.rows)
        # A tile of fewer rows takes about as long, since it waits for the weights. Allow for one such tile.
        padded_rows = groups * (rows + tile.rows - 1)
        vector_ticks = self.taps * self.steps * tile.micro.ticks + costs.STEPS_PER_TILE_OVERHEAD
        ticks = padded_rows * self.panels * tile.vectors * vector_ticks

        # Threads that share out the rows each read one group's weights; those that share out columns, all the rows.
        weights_bytes = self.panels * self.taps * self.tap_bytes * (groups if self.groups_last else 1)
        row_bytes = self.steps * tile.micro.group * tile.micro.left.itemsize + 4 * self.columns
        # Coded weights are decoded again for each region, so they want many rows even if they are small.
        stays_cached = dims.high(weights_bytes) <= self.target.l2_bytes // _SHEAVES_IN_L2 and not tile.header_bytes
        least_rows = _ROWS_WORTH_A_CALL if stays_cached else _ROWS_WORTH_STREAMING_WEIGHTS
        down = Cut(rows if self.groups_last else groups * rows, tile.rows, least_rows, costs.streaming(weights_bytes))
        across = self.panels * groups if self.groups_last else self.panels
        return Work(ticks, down, Cut(across, 1, self.sheaf, costs.from_other_cores(groups * rows * row_bytes)))

    @property
    def result_axes(self) -> Sequence[Axis]:
        return [Axis(extent, 0) for extent in self.extents[: 1 if self.groups_last else 2]]

    @property
    def _outer_axes(self) -> tuple[Axis, ...]:
        """The source's axes that the rows of the work run through."""
        return self.rows if self.groups_last else self.groups + self.rows

    @property
    def stand_in_slots(self) -> tuple[int, ...]:
        return () if any(axis.is_padded for axis in self.rows) else (PADDING,)

    @property
    def input_needs(self) -> Sequence[Need]:
        # Any row may read all of an input that is not listed, as of the panels and of a real row of padding. Where no
        # tap meets padding that slot holds the source again, so it must be listed with the source's need.
        return [Need(slot, self._outer_axes) for slot in (SOURCE, *self.stand_in_slots)]

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents) * self.taps * self.steps * self.tile.micro.depth

    @property
    def sibling_key(self) -> Hashable:
        if self.groups or not isinstance(self.columns, int):
            return None
        return self.tile, self.rows, self.offset, self.steps

    @property
    def column_width(self) -> int:
        return self.tile.columns

    def reading_from(self, place: Place) -> Self | None:
        if (axes := place.axes_in_joined(self._outer_axes)) is None:
            return None
        groups = self.groups if self.groups_last else axes[: len(self.groups)]
        return self.replace(groups=groups, rows=axes[len(axes) - len(self.rows) :], offset=self.offset + place.start)


def _evenly(total: Dim, limit: Dim) -> Dim:
    """The size of the fewest equal parts, none above the limit, that cover the total."""
    return dims.ceildiv(total, dims.ceildiv(total, limit))


class CodePlaces(NamedTuple):
    """Where the codes of a column lie among a panel's elements, and how they were changed to lie there."""

    offsets: Array
    shifts: Array
    """For each position of the depth: the element that holds the first column's code, and that code's lowest bit."""
    column_stride: int
    bits: int
    least: int
    """That of the codes' own type."""
    moved: int
    """What was added to each."""


class Weights(NamedTuple):
    """A right operand, packed for a tile."""

    tile: Tile
    packed: Value
    columns: Dim
    steps: Dim
    multiple: int
    """The left operand's depth must be padded to a multiple of this. With several blocks, it is one block's depth."""
    blocks: int = 1
    """Into how many taps the depth is cut."""
    palette: Value | None = None
    places: CodePlaces | None = None
    blocks_apart: int | None = None
    """How far into the depth each block starts after the last, if they overlap."""

    @staticmethod
    def of(right: Value, tile: Tile) -> Weights:
        """Plain panels of [groups, taps, depth, columns]."""
        group = tile.micro.group
        return Weights(tile, tile.micro.pack(right, tile), right.shape[-1], dims.ceildiv(right.shape[-2], group), group)

    def template(
        self, target: Target, groups: Sequence[Axis], rows: Sequence[Axis], offset: Dim, groups_last: bool = False
    ) -> Product:
        blocks = [Axis(1, self.blocks_apart or self.multiple, taps=self.blocks)] if self.blocks > 1 else []
        axes = merge_axes(groups), merge_axes([*rows, *blocks])
        return Product(target, self.tile, *axes, offset, self.steps, self.columns, groups_last)

    def multiply(self, template: Product, source: Value, padding: Value | None = None) -> Value:
        is_padded = any(axis.is_padded for axis in template.rows)
        inputs = [source, self.packed, padding if is_padded else source]
        return template(*inputs) if self.palette is None else template(*inputs, self.palette)


def padding_row(fill: Value, length: Dim) -> Value:
    """A constant fill becomes a weight, so that no kernel runs to make it."""
    row = fill.broadcast_to([length])
    return ir.constant(row.constant().copy()) if row.is_constant else row
