"""The template whose vectors run along the pixels. It suits convolutions with few channels, and channels-first data.

A *band* of the image is first copied into scratch, with its padding, as one *plane* for each channel. Where the
window has a stride, each phase of the stride gets a plane of its own. Every tap of the window is then a fixed distance
into the planes, so all of a band's rows are computed as one long run of vectors, however narrow the image is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from netkiln import ir
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.settings import SUMS_BYTES, Combine
from netkiln.ir import Dim, Value, dims
from netkiln.plan.denormals import flush_weights
from netkiln.plan.joins import Place
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.views import strided_view
from netkiln.plan.windows import Axis, Sliding, count_of, merge_axes, window_axes

SOURCE, WEIGHTS = range(2)
"""The template's inputs. Only a convolution has weights, which are [groups, blocks, terms, outputs]."""

PLANE_WORDS = 7
"""In the record that says where a plane's elements are in the source."""

_LINE_FLOATS = 16
_TRANSPOSED_FLOATS = 1024
_LARGEST_PLANE = 3072
"""In floats. With one channel, a plane and its sums then fit L1 together."""
_SUMS_FLOATS = 12 << 10
_SMALLEST_BAND = 256
_MOST_TERMS = 1536
"""Rounding grows with the terms of one sum, so a deeper one is a sum of slabs."""
_MOST_OUTPUTS_WITH_SLABS = 48
"""With slabs, the sums of all a group's outputs wait in scratch at once."""
_MOST_OUTPUTS_SIDE_BY_SIDE = 96
_LARGEST_STAGE = 1 << 18
_MOST_VECTORS = 8


class PixelTile(NamedTuple):
    """The sums that stay in registers: so many vectors of pixels for each of so many output channels."""

    outputs: int
    vectors: int

    @property
    def cost(self) -> float:
        """For one term of the sums. Half of the pixels' loads cross a line of cache, and cost double."""
        loads = 1.5 * self.vectors + self.outputs
        return max(self.outputs * self.vectors, loads, costs.LATENCY) + loads / 8


def phases_of(axis: Axis) -> int:
    """How many phases of the stride the taps reach."""
    return min(axis.step, (axis.taps - 1) * axis.dilation + 1)


def halo_of(axis: Axis) -> int:
    """How much further than its outputs a band reads, in a plane's elements."""
    return (axis.taps - 1) * axis.dilation // axis.step


class Share(NamedTuple):
    """The channels that are computed together: several whole groups, or some outputs of one."""

    groups: int
    outputs: int
    """Of each group."""
    slab: int
    """How many of a group's inputs are in scratch at once."""


class Pixelwise(Template, abstract=True):
    """Convolutions and pools. The result is [batch, channels, slices, rows, columns], or has its channels last.

    The rows of its work are those of the images, or their pixels if each is one row. The columns are shares of
    channels.
    """

    combine: Combine
    axes: tuple[Axis, Axis, Axis, Axis]
    """The batch, then the slices of a volume, the rows and the columns."""
    offset: Dim
    channel_stride: Dim
    fill: float
    groups: Dim
    depth: int
    outputs: int
    """`depth` and `outputs` count the channels of one group."""
    channels_last: bool
    lanes: int
    tile: PixelTile
    share: Share
    band: int
    """How many floats of a plane a band may fill."""
    source_dtype: ir.DType = ir.F32
    """Bytes become floats as they are copied into the planes."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        batch, *places = (axis.extent for axis in self.axes)
        channels = self.groups * self.outputs
        return (batch, *places, channels) if self.channels_last else (batch, channels, *places)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def reads_channels_last(self) -> bool:
        return self.channel_stride == 1 and self.axes[-1].stride != 1

    @property
    def planes_per_channel(self) -> int:
        return _planes_per_channel(self.axes)

    @property
    def plane(self) -> int:
        """The distance between planes: room for a tile to overrun the band, and an odd number of lines of cache."""
        return (-(-(self.band + self.tile.vectors * self.lanes) // _LINE_FLOATS) | 1) * _LINE_FLOATS

    @property
    def widest_band(self) -> int:
        """A band is kept a few times as tall as its halo, since the halo's rows are copied for two bands."""
        *_, rows, columns = self.axes
        height = min(2 * halo_of(rows) + 1, dims.high(rows.extent)) + halo_of(rows)
        widest = max(self.band // height - halo_of(columns), self.lanes)
        return widest - widest % self.lanes

    @property
    def stage_floats(self) -> int:
        return self.share.groups * self.share.slab * self.planes_per_channel * self.plane

    @property
    def turn(self) -> int | None:
        """How many pixels are computed before their epilogue, if not a whole band. Their sums then stay in L1."""
        if not self.channels_last or self.share.slab < self.depth:
            return None
        step = self.tile.vectors * self.lanes
        return max(SUMS_BYTES // (4 * self.share.groups * self.share.outputs * step), 1) * step

    @property
    def sums_plane(self) -> int:
        return self.plane if self.turn is None else (-(-self.turn // _LINE_FLOATS) + 1 | 1) * _LINE_FLOATS

    @property
    def sums_floats(self) -> int:
        return (self.share.groups * self.share.outputs + self.tile.outputs) * self.sums_plane

    @property
    def padded_channels(self) -> int:
        """Those of a share, in whole vectors."""
        return math.ceil(self.share.groups * self.share.outputs / self.lanes) * self.lanes

    @property
    def pixels_transposed(self) -> int:
        """How many pixels' sums are transposed at once, for the epilogue of a channels-last result."""
        return max(_TRANSPOSED_FLOATS // (self.padded_channels * self.lanes), 1) * self.lanes

    @property
    def transposed_floats(self) -> int:
        return self.pixels_transposed * self.padded_channels if self.channels_last else 0

    @property
    def scratch_bytes(self) -> int:
        floats = self.stage_floats + self.sums_floats + self.transposed_floats
        return 4 * (floats + self.share.slab * self.taps) + 8 * PLANE_WORDS * self.planes_per_channel

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents) * self.depth * self.taps

    @property
    def is_one_row(self) -> bool:
        return self.axes[2].extent == 1

    @property
    def pixels_per_row(self) -> int:
        """If the image is one row, how many pixels a row of the work has. Channels-first stores are whole vectors."""
        return 1 if self.channels_last else self.lanes

    @property
    def rows_per_image(self) -> Dim:
        """Of the work."""
        return dims.ceildiv(self.axes[3].extent, self.pixels_per_row) if self.is_one_row else self.axes[2].extent

    @property
    def output_shares(self) -> int:
        return math.ceil(self.outputs / self.share.outputs)

    @property
    def work(self) -> Work:
        elements, images = dims.product(self.extents), count_of(self.axes[:2])
        ticks = dims.floordiv(self.flops + 16 * elements, 2 * self.lanes)
        if self.is_one_row:
            grain = self.tile.vectors * self.lanes // self.pixels_per_row
            down = Cut(images * self.rows_per_image, grain, least=self.widest_band // self.pixels_per_row)
        else:  # a band copies its halo too, so it should be a few times as tall
            least = max(4 * halo_of(self.axes[2]), _SMALLEST_BAND // costs.assumed(self.axes[3].extent), 1)
            down = Cut(images * self.rows_per_image, least=least)
        # Channels-first planes are apart anyway. Otherwise, threads that share out the channels copy the same pixels.
        is_planar = not (self.channels_last or self.reads_channels_last) and self.output_shares == 1
        shares = dims.ceildiv(self.groups, self.share.groups) * self.output_shares
        if is_planar:
            return Work(ticks, down._replace(overhead=dims.floordiv(ticks, 8)), Cut(shares))
        return Work(ticks, down, Cut(shares, least=shares, overhead=costs.from_other_cores(4 * elements)))

    @property
    def result_axes(self) -> Sequence[Axis]:
        count = 1 if not self.channels_last else 4 if self.is_one_row else 3
        return [Axis(extent, 0) for extent in self.extents[:count]]

    @property
    def input_needs(self) -> Sequence[Need]:
        *outer, cut = self.axes if self.is_one_row else self.axes[:3]
        if not cut.is_plain:  # every phase of the stride is copied as far as the longest
            cut = cut._replace(taps=(halo_of(cut) + 1) * cut.step, dilation=1)
        return [Need(SOURCE, (*outer, cut.in_runs(self.lanes) if self.is_one_row and not self.channels_last else cut))]

    def reading_from(self, place: Place) -> Self | None:
        axes = place.axes_in_joined(self.axes)
        return None if axes is None else self.replace(axes=axes, offset=self.offset + place.start)

    @property
    def cost(self) -> float:
        """For each output pixel, in the units of `costs`."""
        *_, rows, columns = self.axes
        width = min(costs.assumed(columns.extent), self.widest_band)
        pitch = width + halo_of(columns)
        height = min(costs.assumed(rows.extent), self.band // pitch - halo_of(rows))
        step, pixels = self.tile.vectors * self.lanes, height * width
        steps = math.ceil(((height - 1) * pitch + width) / step)
        groups, blocks = costs.assumed(self.groups), math.ceil(self.outputs / self.tile.outputs)
        multiplying = groups * blocks * steps * (self.depth * self.taps * self.tile.cost + costs.TILE_OVERHEAD)

        vectors_in_row = math.ceil(pitch / self.lanes)
        channels = groups * self.depth
        if self.reads_channels_last:
            row_cost = vectors_in_row * costs.transposing(channels, self.lanes)
        else:
            row_cost = channels * (vectors_in_row * costs.strided_copy(columns, self.lanes) + costs.ROW_OVERHEAD)
        staging = self.planes_per_channel * (height + halo_of(rows)) * row_cost

        results, vectors_in_row = groups * self.outputs, math.ceil(width / self.lanes)
        if self.channels_last:
            finishing = vectors_in_row * costs.transposing(results, self.lanes) + width * costs.PIXEL_OVERHEAD
        else:
            finishing = results * costs.ROW_OVERHEAD
        return (multiplying + staging + height * finishing) / pixels


def _planes_per_channel(axes: Sequence[Axis]) -> int:
    _, slices, rows, columns = axes
    return slices.taps * phases_of(rows) * phases_of(columns)


@functools.lru_cache(256)
def _choose_tile(target: Target, outputs: int, pixels: int) -> PixelTile:
    def fits(tile: PixelTile) -> bool:  # beside the sums lie all of the fewer operands, and one of the others
        return tile.outputs * tile.vectors + min(tile) + 1 <= target.registers

    def cost(tile: PixelTile) -> float:
        steps = math.ceil(pixels / (tile.vectors * target.lanes))
        return math.ceil(outputs / tile.outputs) * steps * tile.cost

    tiles = (PixelTile(count, vectors) for count in range(1, 13) for vectors in range(_MOST_VECTORS, 0, -1))
    return min(filter(fits, tiles), key=cost)


def _four_axes(axes: Sequence[Axis]) -> tuple[Axis, Axis, Axis, Axis] | None:
    """The batch and exactly three spatial axes, with trivial ones added in front."""
    batch, *spatial = axes[0], *merge_axes(axes[1:])
    if not 0 < len(spatial) <= 3:
        return None
    slices, rows, columns = [Axis(1, 0)] * (3 - len(spatial)) + spatial
    return batch, slices, rows, columns


def _channels_together(groups: Dim, smaller_side: int, is_transposed: bool) -> int:
    """How many groups a share takes. Channels-last data is read and written in whole lines of cache."""
    if not isinstance(groups, int) or not is_transposed:
        return 1
    return min(math.ceil(_LINE_FLOATS / smaller_side), groups)


def plan_pixelwise(
    combine: Combine,
    op: Sliding,
    x: Value,
    window: Sequence[int],
    channels: tuple[Dim, int, int],
    channels_last: bool,
    target: Target,
    fill: float = 0.0,
) -> Pixelwise | None:
    """The template for x [batch, channels, ...], if its planes fit. `channels` has the groups, depth and outputs."""
    groups, depth, outputs = channels
    _, (offset, (batch_stride, channel_stride, *strides)) = strided_view(x, contiguous=None)
    axes = _four_axes(window_axes(op, (x.shape[0], *x.shape[2:]), (batch_stride, *strides), window))
    if axes is None:
        return None
    *_, rows, columns = axes
    channels_last &= groups * outputs != 1
    pixels = costs.assumed(rows.extent) * (costs.assumed(columns.extent) + halo_of(columns)) - halo_of(columns)
    tile = _choose_tile(target, outputs, min(pixels, _LARGEST_PLANE))

    # The least band that is worth its halo decides how many channels fit in scratch at once.
    tallest = min(2 * halo_of(rows) + 1, dims.high(rows.extent)) + halo_of(rows)
    least_band = max(tallest * (2 * target.lanes + halo_of(columns)), _SMALLEST_BAND)
    budget, planes = target.l2_bytes // 3 // 4, _planes_per_channel(axes)
    slab = max(min(depth, budget // (planes * least_band), _MOST_TERMS // math.prod(window)), 1)
    if slab < depth and outputs > _MOST_OUTPUTS_WITH_SLABS:
        return None
    if target.lanes < slab < depth:
        slab -= slab % target.lanes

    is_transposed = channels_last or (channel_stride == 1 and columns.stride != 1)
    together = 1 if slab < depth else _channels_together(groups, min(depth, outputs), is_transposed)
    together = max(min(together, budget // (planes * least_band * slab)), 1)
    if slab < depth or together > 1 or (channels_last and outputs <= _MOST_OUTPUTS_SIDE_BY_SIDE):
        at_once = outputs
    else:
        at_once = min(math.lcm(tile.outputs, target.lanes) if channels_last else tile.outputs, outputs)
    band = min(budget // (planes * together * slab), _LARGEST_PLANE)
    if not channels_last or slab < depth:  # the sums of a whole band wait for the epilogue
        band = min(band, _SUMS_FLOATS // (together * at_once))
    share, band = Share(together, at_once, slab), max(band, least_band)
    sizes = groups, depth, outputs, channels_last, target.lanes, tile, share, band
    template = Pixelwise(combine, axes, offset, channel_stride, fill, *sizes, x.dtype)
    return template if template.stage_floats + template.sums_floats <= _LARGEST_STAGE else None


def apply_pixelwise(template: Pixelwise, x: Value, shape: ir.Shape, w: Value | None = None) -> Value:
    """The result, of the channels-first `shape`. The weights are a convolution's."""
    inputs = [strided_view(x, contiguous=None)[0]]
    if w is not None:
        block = template.tile.outputs
        grouped = flush_weights(w).reshape(template.groups, template.outputs, template.depth * template.taps)
        padded = ir.pad(grouped, [(0, -template.outputs % block), (0, 0)])
        inputs.append(padded.reshape(template.groups, -1, block, padded.shape[-1]).swapaxes(2, 3))
    y = template(*inputs)
    if template.channels_last:
        return y.reshape(shape[0], *shape[2:], shape[1]).moveaxis(-1, 1)
    return y.reshape(*shape)
