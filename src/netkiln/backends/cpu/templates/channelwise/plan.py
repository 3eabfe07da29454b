"""The template for depthwise convolutions and pools whose vectors run across the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from netkiln import ir
from netkiln.backends.cpu.micro.tile import Microkernel, pad_depth
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.product.plan import padding_row
from netkiln.backends.cpu.templates.settings import SUMS_BYTES, Combine
from netkiln.ir import Dim, Value, dims
from netkiln.plan.denormals import flush_weights
from netkiln.plan.joins import Place
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.views import strided_view
from netkiln.plan.windows import MAX_TAPS, Axis, Sliding, count_of, taps_of, window_axes

SOURCE, PADDING, WEIGHTS = range(3)
"""The template's inputs. The source is channels-last, and the weights are [vectors of channels, taps, lanes]."""

TURN_BYTES = SUMS_BYTES // 2
VECTORS_PER_COLUMN = 4
_MAX_UNROLLED_TAPS = 40
_MOST_PIXELS = 8
"""As many sums as keep two multipliers busy, each taking four cycles."""


def table_piece(columns: int) -> int:
    """How many entries of the table are written at once, for a run that reads so many columns.

    Layers that agree on this share a function. 12 and 20 hold windows of 3 and 5 taps, at a stride of 1 or of 2.
    """
    return next((piece for piece in (4, 12) if columns <= piece), 20)


def table_width(columns: int) -> int:
    """The entries in a line of the table."""
    return columns + -columns % table_piece(columns)


class Channelwise(Template, abstract=True):
    """The rows of its work are runs of pixels, and each column is a few vectors of channels."""

    combine: Combine
    axes: tuple[Axis, ...]
    offset: Dim
    channels: int
    pixels: int
    """The length of a *run*: neighbours along the last axis that are computed at once, sharing their loads."""
    lanes: int
    source_dtype: ir.DType = ir.F32
    quads: Microkernel | None = None
    """The dot product that weighs bytes, as `quads.py` has it. Without one, all sums are floats."""

    @property
    def total_dtype(self) -> ir.DType:
        return ir.F32 if self.quads is None else ir.I32

    @property
    def extents(self) -> tuple[Dim, ...]:
        return count_of(self.axes[:-1]), self.axes[-1].extent, self.channels

    @property
    def runs(self) -> Axis:
        """Those of one line of the result."""
        return self.axes[-1].in_runs(self.pixels)

    @property
    def table_bytes(self) -> int:
        """For each line of the window, an address for each column that a run reads. Sums follow, so it is padded."""
        return 64 * taps_of(self.axes[:-1]) * math.ceil(table_width(self.pixels * self.axes[-1].taps) / 8)

    @property
    def scratch_bytes(self) -> int:
        pixel_floats = max(self.channels + -self.channels % self.lanes, 2 * self.lanes)
        return self.table_bytes + 4 * self.lanes + max(TURN_BYTES, 4 * self.pixels * pixel_floats)

    @property
    def work(self) -> Work:
        runs, vectors = count_of(self.axes[:-1]) * self.runs.extent, math.ceil(self.channels / self.lanes)
        ticks = runs * self.pixels * vectors * (taps_of(self.axes) + costs.TICKS_PER_STORED_VECTOR)
        columns = math.ceil(vectors / VECTORS_PER_COLUMN)
        # Its neighbours share out the pixels, so a thread that takes some channels finds half of them elsewhere.
        across = Cut(columns, least=columns, overhead=costs.from_other_cores(4 * dims.product(self.extents)))
        return Work(ticks, Cut(runs), across)

    @property
    def result_axes(self) -> Sequence[Axis]:
        lines, width, _ = self.extents
        return Axis(lines, 0), Axis(width, 0).in_runs(self.pixels)

    @property
    def input_needs(self) -> Sequence[Need]:
        return [Need(SOURCE, (*self.axes[:-1], self.runs))]

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents) * taps_of(self.axes)

    def reading_from(self, place: Place) -> Self | None:
        axes = place.axes_in_joined(self.axes)
        return None if axes is None else self.replace(axes=axes, offset=self.offset + place.start)


def _takes(channels: Dim, window: Sequence[int]) -> bool:
    return isinstance(channels, int) and window[-1] <= _MAX_UNROLLED_TAPS and math.prod(window) <= MAX_TAPS


def channelwise_cost(channels: Dim, window: Sequence[int], target: Target) -> float:
    if not _takes(channels, window):
        return math.inf
    return costs.channelwise(int(channels), math.prod(window), _MOST_PIXELS, target.lanes)


def _run_length(last: Axis, target: Target) -> int:
    """The run that wastes least past the end of a line. Its sums share the registers with as many weights."""
    most = _MOST_PIXELS - (_MOST_PIXELS + min(last.taps, _MOST_PIXELS) >= target.registers)
    if not isinstance(last.extent, int):
        return most
    width = last.extent
    if width == 1:  # as in a streaming model, where filling the table costs as much as the sums
        return 1
    # A run of under six pixels takes as long as one of six, since its sums wait for each other.
    return min(range(most, 0, -1), key=lambda pixels: math.ceil(width / pixels) * (max(pixels, 6) + 1))


def _in_vectors(w: Value, lanes: int) -> Value:
    """[taps, channels] as [vectors, taps, lanes]. The last vector ends with the last channel, if they fill one."""
    taps, channels = map(int, w.shape)
    if channels > lanes and channels % lanes:
        w = ir.concat([w[:, : channels - channels % lanes], w[:, -lanes:]], 1)
    return pad_depth(w, lanes).reshape(taps, -1, lanes).swapaxes(0, 1)


def channelwise(
    combine: Combine,
    op: Sliding,
    x: Value,
    window: Sequence[int],
    fill: Value,
    target: Target,
    *weights: Value,
    quads: Microkernel | None = None,
) -> Value | None:
    """The source and the result are channels last, and a convolution's weights are [taps, channels]."""
    if not _takes(x.shape[-1], window):
        return None
    channels, lanes = int(x.shape[-1]), target.lanes
    source, (offset, strides) = strided_view(x)
    axes = window_axes(op, x.shape[:-1], strides, window)
    template = Channelwise(combine, tuple(axes), offset, channels, _run_length(axes[-1], target), lanes, x.dtype, quads)
    packed = (_in_vectors(flush_weights(w), lanes) for w in weights)
    return template(source, padding_row(fill, channels), *packed).reshape(*(axis.extent for axis in axes), channels)
