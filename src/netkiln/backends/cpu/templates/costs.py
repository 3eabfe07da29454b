"""Rough costs, by which a layer's template is chosen. A wrong choice costs time, never an answer.

The unit is the tick, as in `plan/regions.py`. The figures were fitted on AVX2. To check them,
race `benchmarks/cliffs/finder.py` before and after a change.
"""

from __future__ import annotations

import math

from netkiln.backends.cpu.micro.tile import Tile
from netkiln.ir import Dim, dims
from netkiln.plan.windows import Axis

LATENCY = 8
"""A multiply-add must wait so long for the one before it on the same sum."""
TILE_OVERHEAD = 24
"""Clearing a tile's sums, draining the multipliers, and storing the sums."""
STEPS_PER_TILE_OVERHEAD = 8
"""The same with the epilogue, as if it were more steps of the depth."""
TICKS_PER_STORED_VECTOR = 6
ROW_OVERHEAD = 14
"""Starting and ending a loop along a row."""
PIXEL_OVERHEAD = 4
_CALL_OVERHEAD = 100
_TAP_OVERHEAD = 10
"""Loading the addresses of a tile's rows, and starting the loop over the depth."""
_TABLE_ENTRY = 16
"""Finding the addresses of a tile's rows for one tap."""
_COPY = 3
_TRANSPOSE = 6
_LAYOUT_CHANGE = 22
"""For each vector that a kernel of its own reads, transposes and writes."""
_ASSUMED_SIZE = 64
_STREAMED_BYTES_PER_TICK = 8
"""Weights are fetched ahead, so most of their time hides behind the arithmetic."""
_BYTES_PER_TICK_BETWEEN_CORES = 2


def streaming(size: Dim) -> Dim:
    """Reading so many bytes of weights that are not in the thread's own cache."""
    return dims.floordiv(size, _STREAMED_BYTES_PER_TICK)


def from_other_cores(size: Dim) -> Dim:
    """Touching so many bytes that another thread has written, or will read."""
    return dims.floordiv(size, _BYTES_PER_TICK_BETWEEN_CORES)


def assumed(size: Dim) -> int:
    """A size to plan for, where the real one is known only at run time."""
    return max(size, 1) if isinstance(size, int) else _ASSUMED_SIZE


def transposing(channels: int, lanes: int) -> float:
    """Turning one vector's worth of pixels between the layouts. Few channels still take a load for each pixel."""
    return max(channels * _TRANSPOSE, 2 * lanes)


def strided_copy(axis: Axis, lanes: int) -> float:
    """Gathering one vector along the axis: by shuffles if its elements lie near each other, else one at a time."""
    distance = axis.stride * axis.step
    return _COPY * distance if isinstance(distance, int) and distance <= 4 else 2 * lanes


def layout_change(channels: float, lanes: int) -> float:
    """For one pixel."""
    return channels / lanes * _LAYOUT_CHANGE


def product(tile: Tile, groups: int, taps: int, depth: int, columns: int) -> float:
    """For one row of a product, or one pixel of a direct convolution."""
    step = max(tile.rows * tile.vectors, tile.rows + tile.vectors + 1)
    panel = taps * (math.ceil(depth / tile.micro.group) * step + _TAP_OVERHEAD) + TILE_OVERHEAD
    panels = math.ceil(columns / tile.columns)
    return groups * ((panels * panel + taps * _TABLE_ENTRY + _CALL_OVERHEAD) / tile.rows + PIXEL_OVERHEAD)


def channelwise(channels: int, taps: int, pixels: int, lanes: int) -> float:
    """For one pixel of a depthwise convolution or a pool."""
    vectors = math.ceil(channels / lanes)
    return vectors * (1.25 * taps + TILE_OVERHEAD / pixels) + (taps * 4 + _CALL_OVERHEAD) / pixels + PIXEL_OVERHEAD
