"""Packs compressed weights for the product template, in the form that micro/coded.py describes."""

from __future__ import annotations

import math

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.coded import FloatsByCodes
from netkiln.backends.cpu.micro.decoding import MAX_BLOCK, MAX_SPAN, field_shift
from netkiln.backends.cpu.micro.tile import pack_panels
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates.product.compressed import Compressed, find_compressed
from netkiln.backends.cpu.templates.product.plan import CodePlaces, Weights
from netkiln.ir import Value
from netkiln.ir.dtypes import bit_width, limits
from netkiln.plan.windows import MAX_TAPS


def compressed_weights(w: Value, target: Target) -> Weights | None:
    """Panels of the codes behind float32 weights [groups, taps, depth, columns], if the model stores them so."""
    found = find_compressed(w)
    return found and pack_compressed(found, target)


def _tap_depth(block: int, depth: int, group: int) -> int | None:
    """The depth of a tap: whole words within one block, and if possible a divisor of it, so that nothing is padded."""
    whole = block if block < depth else depth + -depth % group
    divisors = [size for size in range(group, MAX_BLOCK + 1, group) if whole % size == 0]
    if block < depth or 4 * divisors[-1] >= min(whole, MAX_BLOCK):
        return max(divisors, default=None)
    return math.ceil(whole / math.ceil(whole / MAX_BLOCK) / group) * group


def pack_compressed(w: Compressed, target: Target) -> Weights | None:
    """The panels, for a left operand of float32."""
    (groups, taps, depth, columns), bits = map(int, w.codes.shape), bit_width(w.codes.dtype)
    group = 32 // bits
    size = _tap_depth(w.block, depth, group)
    if size is None or taps * (blocks := -(-depth // size)) > MAX_TAPS:
        return None
    right = (ir.dtypes.I4 if bits == 4 else ir.I8) if w.palette is None else w.codes.dtype
    # Codes change type by moving their range, which the offsets undo.
    least = int(limits(w.codes.dtype)[0])
    moved = int(limits(right)[0]) - least
    offsets = w.offsets - moved
    is_centred = w.palette is None and offsets.is_constant and not offsets.constant().any()
    header = [w.scales] if is_centred else [w.scales, offsets]
    span = 0 if w.palette is None else _span(w, target.lanes)
    tile = FloatsByCodes(ir.F32, right, group, not is_centred, span, w.stride).best_tile(target, columns)

    starts = np.arange(blocks, dtype=np.int32) * size
    header = [ir.take(row, starts // min(w.block, depth), 2) for row in header]
    if w.stride:
        header[1] += starts[:, None] * w.stride
    heads = (ir.Bitcast(ir.U32)(row).unsqueeze(3) for row in header)
    rows = ir.concat([*heads, _words(w.codes.astype(ir.I16) + moved, bits, size)], 3)
    packed = pack_panels(rows.reshape(groups, taps * blocks, -1, columns), tile, 1)
    palette = None if w.palette is None else ir.pad(w.palette, [(0, (blocks * size - depth) * w.stride + MAX_SPAN)])

    block, within = np.divmod(np.arange(depth), size)
    word_rows = block * int(rows.shape[3]) + len(header) + within // group
    shifts = np.array([field_shift(field) for field in within % group])
    places = CodePlaces(word_rows * tile.columns, shifts, 1, bits, least, moved)
    return Weights(tile, packed, columns, size // group, size, blocks, palette, places)


def _words(codes: Value, bits: int, size: int) -> Value:
    """Codes [groups, taps, depth, columns] as [groups, taps, blocks, steps, columns], padded with zeros."""
    (groups, taps, depth, columns), group = codes.shape, 32 // bits
    fields = ir.pad(codes.astype(ir.U8) & 2**bits - 1, [(0, -depth % size), (0, 0)])
    fields = fields.reshape(groups, taps, -1, size // group, group, columns)
    words = fields[..., 0, :].astype(ir.U32)
    for field in range(1, group):
        words |= fields[..., field, :].astype(ir.U32) << field_shift(field)
    return words


def _span(w: Compressed, lanes: int) -> int:
    """How far past its first column's offset one vector of columns reads the palette, as a power of two."""
    offsets = w.offsets.constant()
    beyond = offsets - offsets[..., np.arange(offsets.shape[-1]) // lanes * lanes]
    reach = 2 * MAX_SPAN if beyond.min() < 0 else int(beyond.max()) + max(w.colours, 16)
    return min(1 << (reach - 1).bit_length(), 2 * MAX_SPAN)
