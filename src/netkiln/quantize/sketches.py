"""Small summaries of activations, from which ranges and errors can be worked out for any gains."""

from __future__ import annotations

import copy
import math

import numpy as np

from netkiln.ir import F32, F64, Array
from netkiln.ops.convolution import Conv
from netkiln.quantize.layers import Layer
from netkiln.quantize.statistics import Histogram

_VALUES_PER_SAMPLE = 2**15
_MOST_VALUES = 2**19
_MOST_PEAKS = 64
_PATCHES_PER_SAMPLE = 384
_LARGEST_BLOCK = 288
"""Correlations are kept only within blocks of a layer's depth, since their cost grows with the cube of the size."""


def _places(array: Array, axis: int, most: int, rng: np.random.Generator) -> tuple[Array, ...]:
    """Indices along the other axes: of every position, or of `most` random ones."""
    others = array.shape[:axis] + array.shape[axis + 1 :]
    count = math.prod(others)
    return np.unravel_index(np.arange(count) if count <= most else np.sort(rng.choice(count, most, False)), others)


class Channels:
    """Each channel's extremes, and all the channels at some random positions."""

    def __init__(self, channels: int, axis: int) -> None:
        self.axis = axis
        self.extremes = np.repeat(np.array([[np.inf], [-np.inf]], F32), channels, axis=1)
        self._rows: list[tuple[Array, float]] = []
        """Each with how many positions one of its rows stands for."""
        self._peaks: list[Array] = []
        """Each channel's largest magnitude, for each of the first samples."""
        self._quota = max(_VALUES_PER_SAMPLE // channels, 16)
        self._most_rows = _MOST_VALUES // _VALUES_PER_SAMPLE * self._quota
        self._rng = np.random.default_rng(0)

    def add(self, array: Array) -> None:
        if not array.size:
            return
        array, axis = array[None], self.axis + 1  # so that even a vector has another axis
        others = tuple(at for at in range(array.ndim) if at != axis)
        least, most = self.extremes
        lows, highs = array.min(others), array.max(others)
        self.extremes = np.stack([np.minimum(least, lows), np.maximum(most, highs)])
        if len(self._peaks) < _MOST_PEAKS:
            self._peaks.append(np.maximum(highs, -lows))
        rows = np.moveaxis(array, axis, -1)[_places(array, axis, self._quota, self._rng)]
        self._rows.append((rows, array.size / rows.size))
        if sum(len(rows) for rows, _ in self._rows) > self._most_rows:
            self._thin()

    def _thin(self) -> None:
        if self._quota > 1:
            self._quota //= 2
            self._rows = [(rows[::2].copy(), share * len(rows) / len(rows[::2])) for rows, share in self._rows]
        else:
            self._rows = [(rows, 2 * share) for rows, share in self._rows[::2]]

    def summary(self) -> Array:
        """Four rows: the channels' least values, their greatest, their variances, and their peaks in a usual sample."""
        if not self._rows:  # its branch never ran
            return np.zeros((4, self.extremes.shape[1]))
        rows = np.concatenate([rows for rows, _ in self._rows])
        return np.vstack([self.extremes, rows.var(0, F64), np.median(self._peaks, 0)])

    def count_into(self, histogram: Histogram, gains: Array | float = 1, shifts: Array | float = 0) -> None:
        histogram.add(self.extremes * gains + shifts)
        for rows, share in self._rows:
            histogram.add(rows * gains + shifts, share)


class Patches:
    """The means and the products of what a layer's weights are multiplied by, at some random positions."""

    def __init__(self, layer: Layer, axis: int) -> None:
        self.axis, self.count = axis, 0
        self._conv = layer.node.op if isinstance(layer.node.op, Conv) else None
        shape = [int(size) for size in layer.weights.shape]
        self._window = shape[2:]
        self.groups, self.depth = (self._conv.groups, math.prod(shape[1:])) if self._conv else (1, shape[0])
        self.blocks = math.ceil(self.depth / _LARGEST_BLOCK)
        self.block = math.ceil(self.depth / self.blocks)
        self.origin = np.zeros((self.groups, self.depth), F32)
        """The sums and products are of differences from this, so that a large mean does not drown the variation."""
        self.sums = np.zeros((self.groups, self.depth))
        self.products = np.zeros((self.groups, self.blocks, self.block, self.block), F32)
        self._rng = np.random.default_rng(0)

    def add(self, array: Array) -> None:
        if not array.size:
            return
        if self._conv:
            patches = self._windows(self._conv, array)
        else:
            array, axis = array[None], self.axis + 1
            patches = np.moveaxis(array, axis, -1)[_places(array, axis, _PATCHES_PER_SAMPLE, self._rng)]
        patches = patches.reshape(-1, self.groups, self.depth)
        if not len(patches):
            return
        if not self.count:
            self.origin = patches.mean(0)
        patches = patches - self.origin
        self.count += len(patches)
        self.sums += patches.sum(0, F64)
        blocks = np.ascontiguousarray(np.moveaxis(self.in_blocks(patches), 0, -1))
        with np.errstate(over="ignore", invalid="ignore"):  # the rounding does without products that are not finite
            self.products += blocks @ blocks.swapaxes(-1, -2)

    def balanced(self, gains: Array, shifts: Array) -> Patches:
        """What would have been seen if each channel had been multiplied and shifted so."""
        seen = copy.copy(self)
        gains, shifts = (each.repeat(math.prod(self._window)).reshape(self.sums.shape) for each in (gains, shifts))
        seen.origin, seen.sums = self.origin * gains + shifts, self.sums * gains
        gains = self.in_blocks(gains)
        with np.errstate(over="ignore", invalid="ignore"):
            seen.products = (self.products * gains[..., None] * gains[..., None, :]).astype(F32)
        return seen

    def means(self) -> Array:
        return np.asarray(self.origin + self.sums / self.count)

    def covariances(self) -> Array:
        shift = self.in_blocks(self.sums / self.count)
        return np.asarray(self.products / self.count - shift[..., None] * shift[..., None, :])

    def in_blocks(self, array: Array) -> Array:
        """[..., depth] as [..., blocks, block], filled with zeros."""
        pads = [(0, 0)] * (array.ndim - 1) + [(0, self.blocks * self.block - self.depth)]
        return np.pad(array, pads).reshape(*array.shape[:-1], self.blocks, self.block)

    def _windows(self, conv: Conv, array: Array) -> Array:
        """[positions, channels, taps], with zeros where a window hangs over the edge."""
        sizes, counts, befores = array.shape[2:], [], []
        for size, taps, stride, dilation, pads in zip(
            sizes, self._window, conv.strides, conv.dilations, conv.pads, strict=True
        ):
            span = (taps - 1) * dilation + 1
            before, after = (pad if isinstance(pad, int) else span // 2 for pad in pads)
            counts.append(max((size + before + after - span) // stride + 1, 0))
            befores.append(before)
        outputs = np.broadcast_to(0, (len(array), 1, *counts))
        sample, *positions = _places(outputs, 1, _PATCHES_PER_SAMPLE, self._rng)
        offsets = np.indices(self._window).reshape(len(sizes), -1)
        indices, inside = [], np.ones((len(sample), offsets.shape[1]), bool)
        for at, size in enumerate(sizes):
            index = positions[at][:, None] * conv.strides[at] + offsets[at] * conv.dilations[at] - befores[at]
            inside &= (index >= 0) & (index < size)
            indices.append(np.clip(index, 0, size - 1))
        windows = np.moveaxis(array, 1, -1)[(sample[:, None], *indices)] * inside[..., None]
        return np.asarray(windows.swapaxes(1, 2))
