"""The Winograd template, and the choice of its transforms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.floats import FLOATS
from netkiln.backends.cpu.micro.tile import Tile
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.winograd.transforms import ROOTS, Transform
from netkiln.ir import Dim, Value, dims
from netkiln.ops.convolution import Conv
from netkiln.plan.denormals import flush_weights
from netkiln.plan.joins import Place
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.views import strided_view
from netkiln.plan.windows import Axis, count_of, window_axes

SOURCE, PANELS, PADDING = range(3)
"""The template's inputs. The source is channels-last, and the panels have a tap for each point."""

MOST_BLOCK_TILES = 12
_FEWEST_BLOCK_TILES = 5
"""Fewer patches would not pay for a pass over the weights, even if they then overflow L2."""
_LINE_FLOATS = 16

_LONGEST = {1: 10, 2: 6}
"""By the number of axes: longer transforms lose too much accuracy."""

_LONGEST_FILTER = 7
_ASSUMED_LENGTH = {1: 512, 2: 28}
_BYTES_PER_CYCLE = 5
"""At which weights come from beyond L2: the memory's rate that `benchmarks/limits.py` prints, for each core's cycle."""
_TICKS_PER_TRANSFORMED_VECTOR = 20
"""For each point. To measure it, fit `bench --profile` times of layers that differ only in their channels."""
_MIN_CACHE = 128 << 10
_MIN_CHANNELS = 16
_WORTH_ITS_ROUNDING = 0.9
_DEEP = 128
_LONGEST_WHEN_DEEP = 6
"""Rounding grows with the depth, so more channels than `_DEEP` get shorter transforms."""


class Winograd(Template, abstract=True):
    """A block of patches is transformed into scratch, multiplied point by point, and transformed back panel by panel.

    The rows of its work are patches, and the columns are panels.
    """

    tile: Tile
    transforms: tuple[Transform, ...]
    axes: tuple[Axis, ...]
    """The batch and spatial axes of the convolution itself."""
    offset: Dim
    depth: int
    columns: int
    block_tiles: int
    """The most patches in a block, in tiles."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        return *(axis.extent for axis in self.axes), self.columns

    @property
    def points(self) -> int:
        return math.prod(transform.length for transform in self.transforms)

    @property
    def stretches(self) -> list[int]:
        """Along each spatial axis, the outputs that one patch covers. Dilated ones interleave over them."""
        return [each.outputs * axis.dilation for axis, each in zip(self.axes[1:], self.transforms, strict=True)]

    @property
    def patch_counts(self) -> list[Dim]:
        """Along each axis, the batch too."""
        pairs = zip(self.axes[1:], self.stretches, strict=True)
        return [self.axes[0].extent, *(dims.ceildiv(axis.extent, stretch) * axis.dilation for axis, stretch in pairs)]

    @property
    def row_floats(self) -> int:
        """Of one transformed point of one patch."""
        return self.depth + -self.depth % self.tile.lanes

    @property
    def input_plane(self) -> int:
        """The floats of scratch for one point. The spare line keeps the planes out of each other's cache sets."""
        return self.block_tiles * self.tile.rows * self.row_floats + _LINE_FLOATS

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.points * (self.input_plane + product_plane(self.tile))

    @property
    def work(self) -> Work:
        patches, panels = dims.product(self.patch_counts), math.ceil(self.columns / self.tile.columns)
        transform_ticks = self.points * _TICKS_PER_TRANSFORMED_VECTOR
        inward = patches * (transform_ticks * self.row_floats // self.tile.lanes)
        onward = patches * panels * self.tile.vectors * (self.points * self.depth + transform_ticks)
        weights_bytes = 4 * self.points * self.depth * panels * self.tile.columns
        down = Cut(patches, least=self.block_tiles * self.tile.rows, overhead=costs.streaming(weights_bytes))
        # Threads that share out the panels each transform all the patches.
        values_bytes = 4 * count_of(self.axes) * (self.depth + self.columns)
        across = Cut(panels, least=panels, overhead=inward + costs.from_other_cores(values_bytes))
        return Work(inward + onward, down, across)

    @property
    def result_axes(self) -> Sequence[Axis]:
        return Axis(self.axes[0].extent, 0), Axis(self.axes[1].extent, 0).in_runs(self.stretches[0])

    @property
    def input_needs(self) -> Sequence[Need]:
        return [Need(SOURCE, (self.axes[0], self.axes[1].in_runs(self.stretches[0])))]

    @property
    def flops(self) -> Dim:
        return 2 * count_of(self.axes) * math.prod(t.taps for t in self.transforms) * self.depth * self.columns

    def reading_from(self, place: Place) -> Self | None:
        axes = place.axes_in_joined(self.axes)
        return None if axes is None else self.replace(axes=axes, offset=self.offset + place.start)


def product_plane(tile: Tile) -> int:
    """As `input_plane`, for one panel's products. It is the same for all layers, so their addresses are constants."""
    return MOST_BLOCK_TILES * tile.rows * tile.columns + _LINE_FLOATS


def _longest(w: Value) -> int:
    """The longest transform that is accurate enough for these weights."""
    return _LONGEST_WHEN_DEEP if int(w.shape[1]) > _DEEP else _LONGEST[w.rank - 2]


def _halves(op: Conv, w: Value) -> list[tuple[Conv, Value]]:
    """A long filter is the sum of two shorter ones. Any other has no halves."""
    if w.rank != 3 or not min(_LONGEST_FILTER, _longest(w) - 1) < int(w.shape[2]) <= 4 * _LONGEST_FILTER:
        return []
    ((before, after),), (dilation,), taps = op.pads, op.dilations, int(w.shape[2])
    half = taps // 2
    early = op.replace(pads=((before, after - (taps - half) * dilation),)), w[..., :half]
    late = op.replace(pads=((before - half * dilation, after),)), w[..., half:]
    return [early, late]


def _as_signal(op: Conv, x: Value, w: Value) -> tuple[Conv, Value, Value] | None:
    """An unstrided convolution of an image by one row, or by one column, as a convolution along one axis."""
    if w.rank != 4:
        return None
    (batch, height, width, channels), (down, across) = x.shape, op.pads
    if w.shape[2] == 1 and down == (0, 0):  # each row is a sample
        return Conv((1,), op.dilations[1:], (across,)), x.reshape(batch * height, width, channels), w[:, :, 0]
    if w.shape[3] == 1 and across == (0, 0) and isinstance(width, int):  # the taps lie a row apart
        signal = Conv((1,), (op.dilations[0] * width,), ((down[0] * width, down[1] * width),))
        return signal, x.reshape(batch, height * width, channels), w[..., 0]
    return None


def _best_transforms(op: Conv, x: Value, w: Value, target: Target) -> tuple[tuple[Transform, ...], float] | None:
    """The quickest transforms, and their time over a direct convolution's in float32."""
    columns, depth, *window = map(int, w.shape)
    axes = window_axes(op, x.shape[:-1], [0] * x.rank, window)
    lengths = [axis.extent if isinstance(axis.extent, int) else _ASSUMED_LENGTH[len(window)] for axis in axes[1:]]

    def cycles(rows: int, taps: int) -> float:
        arithmetic, fetching = rows / target.lanes, 4 / _BYTES_PER_CYCLE
        return taps * depth * columns * (max(arithmetic, fetching) + min(arithmetic, fetching) / 4)

    def cost(transforms: tuple[Transform, ...]) -> float:
        spans = zip(lengths, transforms, op.dilations, strict=True)
        patches = math.prod(-(-length // (t.outputs * dilation)) * dilation for length, t, dilation in spans)
        points = math.prod(t.length for t in transforms)
        return (
            cycles(patches, points)
            + patches * points * (depth + columns) / target.lanes * _TICKS_PER_TRANSFORMED_VECTOR / 2
        )

    sizes = [size for size in ROOTS if size <= _longest(w)]
    choices = [[Transform(size - taps + 1, taps) for size in sizes if 1 < size - taps + 1 <= 6] for taps in window]
    best = min(itertools.product(*choices), key=cost, default=None)
    return None if best is None else (best, cost(best) / cycles(math.prod(lengths), math.prod(window)))


def share_of_time(op: Conv, x: Value, w: Value, target: Target, direct_speed: int, forced: bool) -> float | None:
    """Winograd's time over that of a direct form that is `direct_speed` times float32's, if it suits and gains."""
    columns, depth, *window = map(int, w.shape)
    if op.groups != 1 or set(op.strides) != {1} or len(window) not in _LONGEST or max(window) < 2:
        return None
    if min(window) < 2:
        signal = _as_signal(op, x, w)
        return None if signal is None else share_of_time(*signal, target, direct_speed, forced)
    if not forced and (not w.is_constant or target.l2_bytes < _MIN_CACHE or min(depth, columns) < _MIN_CHANNELS):
        return None
    if halves := _halves(op, w):
        first, second = (share_of_time(part, x, weights, target, direct_speed, forced) for part, weights in halves)
        return None if first is None or second is None else (first + second) / 2
    found = _best_transforms(op, x, w, target)
    return found[1] * direct_speed if found and (forced or found[1] * direct_speed < _WORTH_ITS_ROUNDING) else None


def convolve(op: Conv, x: Value, w: Value, target: Target) -> Value:
    """The source and the result are channels last. `share_of_time` must have found that it suits."""
    if signal := _as_signal(op, x, w):
        batch, outputs, *lengths = op.infer(x.moveaxis(-1, 1), w).shape
        return convolve(*signal, target).reshape(batch, *lengths, outputs)
    if halves := _halves(op, w):
        first, second = (convolve(part, x, weights, target) for part, weights in halves)
        return first + second
    columns, depth, *window = map(int, w.shape)
    found = _best_transforms(op, x, w, target)
    assert found is not None
    best, _ = found
    source, (offset, strides) = strided_view(x)
    axes = window_axes(op, x.shape[:-1], strides, window)
    w = flush_weights(w)
    for transform in best:
        w = w.moveaxis(2, -1) @ ir.constant(transform.of_weights().T, ir.F32)
    tile = FLOATS.best_tile(target, columns)
    points = math.prod(transform.length for transform in best)
    fitting = target.l2_bytes // 2 // (4 * points * (depth + tile.columns) * tile.rows)
    block_tiles = min(max(fitting, _FEWEST_BLOCK_TILES), MOST_BLOCK_TILES)
    template = Winograd(tile, best, tuple(axes), offset, depth, columns, block_tiles)
    panels = FLOATS.pack(w.reshape(1, columns, depth, points).transpose(0, 3, 2, 1), tile)
    return template(source, panels, ir.constant(np.zeros(depth, np.float32)))
