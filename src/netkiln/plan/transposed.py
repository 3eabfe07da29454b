"""Turns a transposed convolution into ordinary ones."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.plan.template import static_sizes


def claim_transposed(
    op: ConvTranspose, x: Value, w: Value, bias: Value | None = None, *, wanted: ir.Shape
) -> Value | None:
    """Ordinary convolutions, with a set of output channels for each phase of the stride."""
    sizes = static_sizes(w.shape)
    if x.dtype != ir.F32 or sizes is None or any(dilation != 1 for dilation in op.dilations):
        return None
    _, columns, *window = sizes
    rank, outputs = len(window), columns * op.groups
    # Enough padding at the end for the output to reach as far as it is extended.
    extra = [dims.ceildiv(dims.maximum(-after, 0), step) for (_, after), step in zip(op.pads, op.strides, strict=True)]
    early = [dims.ceildiv(dims.maximum(-first, 0), step) for (first, _), step in zip(op.pads, op.strides, strict=True)]
    late = [-(-size // stride) - 1 + more for size, stride, more in zip(window, op.strides, extra, strict=True)]
    y = _phases(op, x, w, bias, early, late)
    batch, *counts = y.shape[: 1 + rank]
    y = y.transpose(0, *(at for axis in range(rank) for at in (1 + axis, rank + 2 + axis)), rank + 1, y.rank - 1)
    y = y.reshape(batch, *(count * stride for count, stride in zip(counts, op.strides, strict=True)), outputs)
    for axis, ((first, _), step, skipped, length) in enumerate(zip(op.pads, op.strides, early, wanted, strict=True), 1):
        start = first + skipped * step
        y = ir.Slice(axis, start, start + length)(y)
    return y.reshape(batch, *wanted, outputs).moveaxis(-1, 1)


def _phases(op: ConvTranspose, x: Value, w: Value, bias: Value | None, early: list[Dim], late: list[Dim]) -> Value:
    """[batch, *positions, groups, *phases, columns], from as few convolutions as need no padded weights.

    A weight of zero would turn an infinite input into NaN, so phases with fewer taps are convolved apart.
    """
    inputs, columns, *window = map(int, w.shape)
    rank = len(window)
    for axis, (size, stride) in enumerate(zip(window, op.strides, strict=True)):
        if longer := size % stride:
            parts = []
            for run in (range(longer), range(longer, stride)):
                kept = np.array([tap for tap in range(size) if tap % stride in run], np.int64)
                own = op.replace(strides=(*op.strides[:axis], len(run), *op.strides[axis + 1 :]))
                parts.append(_phases(own, x, ir.take(w, kept, 2 + axis), bias, early, late))
            return ir.concat(parts, rank + 2 + axis)
    taps = [size // stride for size, stride in zip(window, op.strides, strict=True)]
    counts = [size + a + b for size, a, b in zip(x.shape[2:], early, late, strict=True)]
    shape = (x.shape[0], *counts, op.groups, *op.strides, columns)
    bias = None if bias is None else bias.reshape(op.groups, *[1] * rank, columns).broadcast_to(shape[1 + rank :])
    if 0 in taps:
        return ir.full(shape, 0 if bias is None else bias, x.dtype)
    split = [size for pair in zip(taps, op.strides, strict=True) for size in pair]
    w = w.reshape(op.groups, inputs // op.groups, columns, *split)
    w = w.transpose(0, *range(4, w.rank, 2), 2, 1, *range(3, w.rank, 2))
    w = w.reshape(-1, inputs // op.groups, *taps)[(..., *[slice(None, None, -1)] * rank)]
    pads = tuple((count - 1 + a, b) for count, a, b in zip(taps, early, late, strict=True))
    conv = Conv((1,) * rank, (1,) * rank, pads, op.groups)
    return conv(x, w, None if bias is None else bias.reshape(-1)).moveaxis(1, -1).reshape(*shape)
