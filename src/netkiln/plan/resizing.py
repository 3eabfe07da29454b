"""Enlarges images by plain moves, in the layout in which they are stored."""

from __future__ import annotations

import functools

from netkiln import ir
from netkiln.ir import Value, dims
from netkiln.ops.resize import Resize
from netkiln.ops.spatial import DepthToSpace
from netkiln.plan.layout import in_stored_order, layout_of

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_LARGEST_FACTOR = 64


def _repeats_each_element(op: Resize, factor: int) -> bool:
    """Whether the output at i is the input at i // factor."""
    if op.coordinates in _CENTRED:
        return op.rounding in ("round_prefer_floor", "round_prefer_ceil")
    if op.coordinates == "asymmetric" and op.rounding == "round_prefer_floor":
        return factor <= 2
    if op.rounding == "ceil_to_shrink":
        return op.coordinates == "asymmetric"
    return op.coordinates in ("asymmetric", "tf_half_pixel_for_nn") and op.rounding == "floor"


def claim_resize(op: Resize, x: Value, scales: Value | None) -> Value | None:
    """A nearest resize by whole factors is a broadcast, which needs no indices and fuses with its reader."""
    if op.mode != "nearest":
        return None
    factors = [1] * x.rank
    for at, (axis, size) in enumerate(zip(map(x.axis, op.axes), op.sizes, strict=True)):
        factor = dims.divide_exactly(size, x.shape[axis])
        if not isinstance(factor, int) or not 0 < factor <= _LARGEST_FACTOR:
            return None
        if not _repeats_each_element(op, factor) or (scales is not None and ir.scalar_of(scales[at]) != factor):
            return None
        factors[axis] = factor
    for axis, factor in enumerate(factors):
        if factor > 1:
            x = in_stored_order(functools.partial(_repeated, factor=factor), x, axis)
    return x


def _repeated(x: Value, axis: int, factor: int) -> Value:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return x.unsqueeze(axis + 1).broadcast_to((*before, size, factor, *after)).reshape(*before, size * factor, *after)


def claim_depth_to_space(op: DepthToSpace, x: Value) -> Value | None:
    """A channels-last image stays so. Its expansion would merge axes that no transpose can then move past."""
    if layout_of(x) != "last":
        return None
    batch, depth, *sizes = x.shape
    channels, order = depth // op.block ** len(sizes), op.order(x)
    split = [batch, channels, *(part for size in sizes for part in (size, op.block))]
    # As numbers of those axes: the batch, then the image's own, and then the parts of the depth.
    stored = [0, *order[-len(sizes) :], *order[1 : -len(sizes)]]
    y = x.moveaxis(1, -1).reshape(*(split[axis] for axis in stored))
    y = y.transpose(*map(stored.index, [0, *range(2, len(split)), 1]))
    return y.reshape(batch, *(size * op.block for size in sizes), channels).moveaxis(-1, 1)
