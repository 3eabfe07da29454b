"""Weights that stay as 4- or 8-bit codes in memory: how they are found, and how their panels are packed.

Each block of the depth is a tap. It starts with `Arithmetic.header` rows, and its codes follow in 32-bit words.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Array, DType, Value
from netkiln.ir.dtypes import I4, U4, bit_width, limits
from netkiln.ops.quantization import BLOCK_WEIGHTS, Dequantize, is_palettised, spread
from netkiln.plan.product import MAX_TAPS, Panels
from netkiln.plan.target import Target
from netkiln.plan.template import static_sizes
from netkiln.plan.tiles import MAX_BLOCK, MAX_SPAN, Arithmetic, choose_tile, field_shift, pack_panels
from netkiln.plan.views import VIEWS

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
        elif not isinstance(node.op, ir.Cast) or node.operands[0].dtype not in (ir.F16, ir.BF16):
            break
        w = node.operands[0]

    def move(x: Value) -> Value:
        x = x.broadcast_to(w.shape)
        for node in reversed(moves):
            x = node.op(x, *node.operands[1:])
        return x

    return w, move


def compressed_panels(w: Value, target: Target) -> Panels | None:
    """Panels of the codes behind float32 weights [groups, taps, depth, columns], if the model stores them so."""
    found = _find_codes(w)
    return found and pack_compressed(found, target)


def _find_codes(w: Value) -> Compressed | None:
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
        if stride < 0 or _colours_along(found, 2) > colours or colours > _MAX_COLOURS:
            return None
    codes = (indices.astype(ir.I32) & colours - 1).astype(U4 if colours <= 16 else ir.U8)
    offsets = ir.constant(found[:, :, :1] & -colours, ir.I32)
    scales = ir.full(offsets.shape, 1, ir.F32)
    return Compressed(codes, int(w.shape[2]), scales, offsets, palette.astype(ir.F32).reshape(-1), colours, stride)


def _colours_along(indices: Array, axis: int) -> int:
    """The least power of two that covers the bits which change along the axis."""
    return 1 << int(np.abs(indices ^ indices.take([0], axis)).max()).bit_length()


def _tap_depth(block: int, depth: int, group: int) -> int | None:
    """The depth of a tap: whole words within one block, and if possible a divisor of it, so that nothing is padded."""
    whole = block if block < depth else depth + -depth % group
    divisors = [size for size in range(group, MAX_BLOCK + 1, group) if whole % size == 0]
    if block < depth or 4 * divisors[-1] >= min(whole, MAX_BLOCK):
        return max(divisors, default=None)
    return math.ceil(whole / math.ceil(whole / MAX_BLOCK) / group) * group


def pack_compressed(w: Compressed, target: Target, left: DType = ir.F32, right: DType | None = None) -> Panels | None:
    """The panels, with codes of the type `right`, for a left operand of the type `left`."""
    (groups, taps, depth, columns), bits = map(int, w.codes.shape), bit_width(w.codes.dtype)
    group = 32 // bits
    size = _tap_depth(w.block, depth, group)
    if size is None or taps * (blocks := -(-depth // size)) > MAX_TAPS:
        return None
    if right is None:
        right = (I4 if bits == 4 else ir.I8) if w.palette is None else w.codes.dtype
    # Codes change type by moving their range, which the offsets undo. Dot products need no row for the usual move.
    moved = int(limits(right)[0] - limits(w.codes.dtype)[0])
    offsets = w.offsets - moved
    is_centred = w.palette is None and offsets.is_constant and (offsets.constant() == centre_of(right)).all()
    header = [w.scales] if is_centred else [w.scales, offsets]
    span = 0 if w.palette is None else _span(w, target.lanes)
    tile = choose_tile(target, columns, Arithmetic(left, right, group, len(header), span, w.stride))

    fields = (w.codes.astype(ir.I16) + moved).astype(ir.U8) & 2**bits - 1
    fields = ir.pad(fields, [(0, blocks * size - depth), (0, 0)]).reshape(groups, taps, blocks, -1, group, columns)
    words = fields[..., 0, :].astype(ir.U32)
    for field in range(1, group):
        words |= fields[..., field, :].astype(ir.U32) << field_shift(field)
    starts = np.arange(blocks, dtype=np.int32) * size
    header = [ir.take(row, starts // min(w.block, depth), 2) for row in header]
    if w.stride:
        header[1] += starts[:, None] * w.stride
    rows = ir.concat([*(ir.Bitcast(ir.U32)(row).unsqueeze(3) for row in header), words], 3).reshape(
        groups, taps * blocks, -1, columns
    )
    palette = None if w.palette is None else ir.pad(w.palette, [(0, (blocks * size - depth) * w.stride + MAX_SPAN)])
    return Panels(tile, pack_panels(rows, tile, 1), columns, size // group, size, blocks, palette)


def centre_of(codes: DType) -> int:
    """The offset that puts 0 in the middle of a type's range, which is what a header without offsets means."""
    return -(2 ** (bit_width(codes) - 1)) if codes in ir.UNSIGNED else 0


def _span(w: Compressed, lanes: int) -> int:
    """How far past its first column's offset one vector of columns reads the palette, as a power of two."""
    offsets = w.offsets.constant()
    beyond = offsets - offsets[..., np.arange(offsets.shape[-1]) // lanes * lanes]
    reach = 2 * MAX_SPAN if beyond.min() < 0 else int(beyond.max()) + max(w.colours, 16)
    return min(1 << (reach - 1).bit_length(), 2 * MAX_SPAN)
