"""Finds the 4- or 8-bit codes behind weights that a model stores compressed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Value
from netkiln.ir.dtypes import HALVES
from netkiln.ops.quantization import BLOCK_WEIGHTS, Dequantize, is_palettised, spread
from netkiln.plan.views import VIEWS
from netkiln.plan.windows import static_sizes

_MAX_COLOURS = 256
_SHALLOWEST = 16
"""With less depth than this, the headers would outweigh what the codes save."""


class Compressed(NamedTuple):
    """Weights [groups, taps, depth, columns]: `(code + offset) * scale`, or `palette[code + offset] * scale`."""

    codes: Value
    block: int
    """For how much of the depth a scale and an offset hold. They are [groups, taps, blocks, columns]."""
    scales: Value
    offsets: Value
    palette: Value | None = None
    colours: int = 0
    """Every code into the palette is below this."""
    stride: int = 0
    """What each element of the depth adds to the offset, where each has a palette of its own."""


def _stored_form(w: Value) -> tuple[Value, Callable[[Value], Value]]:
    """What the weights were before they were moved about and widened, and a function that makes the same moves."""
    moves = []
    while (node := w.node) is not None:
        if isinstance(node.op, VIEWS) or (isinstance(node.op, ir.Gather) and not is_palettised(w)):
            moves.append(node)
        elif not isinstance(node.op, ir.Cast) or node.operands[0].dtype not in HALVES:
            break
        w = node.operands[0]

    def move(x: Value) -> Value:
        x = x.broadcast_to(w.shape)
        for node in reversed(moves):
            x = node.op(x, *node.operands[1:])
        return x

    return w, move


def find_compressed(w: Value) -> Compressed | None:
    """How float32 weights [groups, taps, depth, columns] are stored, if that is as codes."""
    sizes = static_sizes(w.shape)
    if not w.is_constant or sizes is None or sizes[2] < _SHALLOWEST:
        return None
    stored, move = _stored_form(w)
    if not isinstance(op := stored.op, Dequantize) or stored.node is None:
        return _find_palette(w)
    q, *parameters = stored.node.operands
    if q.dtype not in BLOCK_WEIGHTS | ir.FLOATS:
        return None
    each, *zeros = (move(spread(y.astype(ir.F32), q, op.axis, op.block_size)).constant() for y in parameters)
    block = math.gcd(*(at for y in (each, *zeros) for at in _changes(y))) or sizes[2]
    scales = ir.constant(each[:, :, ::block].copy())
    if q.dtype in BLOCK_WEIGHTS:
        offsets = ir.constant(-zeros[0][:, :, ::block]) if zeros else ir.full(scales.shape, 0, ir.F32)
        return Compressed(move(q), block, scales, offsets)
    found = None if zeros and zeros[0].any() else _find_palette(move(q))
    return found and found._replace(block=block, scales=scales, offsets=found.offsets.broadcast_to(scales.shape))


def _changes(parameter: Array) -> list[int]:
    """The places along the depth at which some column's parameter changes."""
    return [int(at) + 1 for at in np.flatnonzero((parameter[:, :, 1:] != parameter[:, :, :-1]).any((0, 1, 3)))]


def _find_palette(w: Value) -> Compressed | None:
    """Palettes for groups of channels lie end to end in one table, so the high bits of an index choose among them."""
    stored, move = _stored_form(w)
    if not is_palettised(stored) or stored.node is None:
        return None
    palette, indices = stored.node.operands
    indices = move(indices.reshape(*stored.shape))
    found, count = indices.constant().astype(np.int64), int(palette.size)
    if found.min() < 0 or found.max() >= count or not np.isfinite(palette.constant()).all():
        return None
    colours, stride = _colours_along(found, 2), 0
    if colours > _MAX_COLOURS:
        colours = _colours_along(found, 3)
        stride = int((found[0, 0, 1, 0] & -colours) - (found[0, 0, 0, 0] & -colours))
        found -= np.arange(found.shape[2])[:, None] * stride
        if stride < 0 or found.min() < 0 or not _colours_along(found, 2) <= colours <= _MAX_COLOURS:
            return None
    codes = (indices.astype(ir.I32) & colours - 1).astype(ir.dtypes.U4 if colours <= 16 else ir.U8)
    offsets = ir.constant(found[:, :, :1] & -colours, ir.I32)
    scales = ir.full(offsets.shape, 1, ir.F32)
    return Compressed(codes, int(w.shape[2]), scales, offsets, palette.astype(ir.F32).reshape(-1), colours, stride)


def _colours_along(indices: Array, axis: int) -> int:
    """The least power of two that covers the bits which change along the axis."""
    return 1 << int((indices ^ indices.take([0], axis)).max()).bit_length()
