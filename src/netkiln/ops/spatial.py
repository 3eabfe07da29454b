"""Operators that rearrange images and sequences. Images are N, C, spatial..."""

from typing import Literal

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Dim, Value, dims
from netkiln.ops.indexing import GatherElements
from netkiln.ops.shapes import along


class _Blocks(ir.Op, abstract=True):
    """In "DCR" order the channels count (place in the block, channel); in "CRD", (channel, place in the block)."""

    block: int
    mode: Literal["DCR", "CRD"] = "DCR"

    def order(self, x: Value) -> list[int]:
        """The transposition from [N, C, size, block, size, block...] to the order of the deep form."""
        if x.rank < 3 or self.block < 1:
            raise ModelError(f"{x.type} cannot be arranged in blocks of {self.block}")
        sizes, places = range(2, 2 * x.rank - 2, 2), range(3, 2 * x.rank - 2, 2)
        return [0, *places, 1, *sizes] if self.mode == "DCR" else [0, 1, *places, *sizes]


class DepthToSpace(_Blocks):
    def expand(self, x: Value) -> Value:
        order, (batch, depth, *sizes) = self.order(x), x.shape
        channels = depth // self.block ** len(sizes)
        split = [batch, channels, *(part for size in sizes for part in (size, self.block))]
        y = x.reshape(*(split[axis] for axis in order)).transpose(*map(order.index, range(len(order))))
        return y.reshape(batch, channels, *(size * self.block for size in sizes))


class SpaceToDepth(_Blocks):
    def expand(self, x: Value) -> Value:
        order, (batch, channels, *sizes) = self.order(x), x.shape
        sizes = [size // self.block for size in sizes]
        y = x.reshape(batch, channels, *(part for size in sizes for part in (size, self.block))).transpose(*order)
        return y.reshape(batch, channels * self.block ** len(sizes), *sizes)


class Col2Im(ir.Op):
    """Adds the windows in x[N, C * window, places] back into images [N, C, sizes...]."""

    sizes: tuple[Dim, ...]
    window: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Dim, Dim], ...]

    dtypes = ir.ORDERED
    widens = True

    def expand(self, x: Value) -> Value:
        count, volume = len(self.sizes), dims.product(self.sizes)
        if x.rank != 3 or {len(self.window), len(self.strides), len(self.dilations), len(self.pads)} != {count}:
            raise ModelError(f"{x.type} does not hold windows of an image with {count} axes")
        targets = ir.pad(ir.iota(volume).reshape(*self.sizes), self.pads, volume)  # padding lands on a spare row
        for axis, settings in enumerate(zip(self.window, self.strides, self.dilations, strict=True)):
            targets = ir.Window(axis, *settings)(targets)
        (batch, depth, places), taps = x.shape, dims.product(self.window)
        ir.require_equal(places, dims.product(targets.shape[:count]), "there are {0} windows, but the image has {1}")
        planes = batch * (depth // taps)
        updates = x.reshape(planes, taps, places).transpose().reshape(places * taps, planes)
        sums = ir.Scatter("sum")(ir.full((volume + 1, planes), 0, x.dtype), targets.reshape(places * taps), updates)
        return sums[:volume].transpose().reshape(batch, depth // taps, *self.sizes)


class MaxUnpool(ir.Op):
    """Zeros of this shape, with each element of x at its index into the flattened whole."""

    shape: tuple[Dim, ...]

    def expand(self, x: Value, indices: Value) -> Value:
        zeros = ir.full((dims.product(self.shape),), 0, x.dtype)
        return ir.Scatter()(zeros, indices.reshape(x.size), x.reshape(x.size)).reshape(*self.shape)


class ReverseSequence(ir.Op):
    """Reverses the first lengths[i] steps of row i."""

    time_axis: int
    batch_axis: int

    def expand(self, x: Value, lengths: Value) -> Value:
        time, batch = x.axis(self.time_axis), x.axis(self.batch_axis)
        if time == batch:
            raise ModelError(f"axis {time} cannot be both time and batch")
        t = along(time, x.rank, ir.iota(x.shape[time]))
        lengths = along(batch, x.rank, lengths.astype(ir.I64).reshape(x.shape[batch]))
        return GatherElements(time)(x, ir.where(t < lengths, lengths - 1 - t, t).broadcast_to(x.shape))


class Roll(ir.Op):
    """A cyclic shift of one axis, as NumPy's."""

    axis: int
    shift: Dim

    def expand(self, x: Value) -> Value:
        axis = x.axis(self.axis)
        size = x.shape[axis]
        if not isinstance(size, int) or not isinstance(self.shift, int):
            return ir.take(x, (ir.iota(size) - self.shift) % size, axis)
        cut = -self.shift % max(size, 1)
        return ir.concat([ir.Slice(axis, cut)(x), ir.Slice(axis, 0, cut)(x)], axis) if cut else x
