"""Packs 4- or 8-bit weights for the product template, in the form that micro/rounded.py describes."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.rounded import TRAILER_BYTES, RoundedByCodes, exact_for
from netkiln.backends.cpu.micro.tile import Tile
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates.product.compressed import Compressed
from netkiln.backends.cpu.templates.product.plan import CodePlaces, Weights
from netkiln.ir import Array, Value
from netkiln.ir.dtypes import bit_width, limits


def pack_for_rounded_rows(w: Compressed, block: int, target: Target) -> Weights | None:
    """The panels, if the target has a quick way to multiply these weights by rows that are rounded in such blocks."""
    (_, taps, depth, columns), bits = map(int, w.codes.shape), bit_width(w.codes.dtype)
    exact = exact_for(bits, block, target)
    is_known = w.scales.is_constant and w.offsets.is_constant and w.palette is None
    if exact is None or not is_known or taps > 1 or not block or block % (32 // bits):
        return None
    left, right = RoundedByCodes.types_for(exact, bits)

    # Codes change type by moving their range, which the offsets undo.
    least = int(limits(w.codes.dtype)[0])
    moved = int(limits(right)[0]) - least
    owners = np.arange(0, depth, block) // w.block
    scales, offsets = w.scales.constant()[:, 0, owners], w.offsets.constant()[:, 0, owners] - moved
    centre = -(2 ** (bits - 1)) if right in ir.UNSIGNED else 0
    shared_offset = centre if (offsets == centre).all() else None
    header = _narrowest(np.stack([scales, offsets] if shared_offset is None else [scales], 2), target)

    group = block + TRAILER_BYTES // left.itemsize
    micro = RoundedByCodes(
        left, right, group, exact=exact, block=block, header=header.dtype, shared_offset=shared_offset
    )
    tile = micro.best_tile(target, columns)
    codes = _code_bytes(w.codes[:, 0], moved, micro, tile)
    places = CodePlaces(*_offsets_and_shifts(depth, micro, tile), exact.group, bits, least, moved)
    packed = ir.concat([_header_bytes(header, tile), codes], 3)
    return Weights(tile, packed, columns, len(owners), group, places=places)


def _narrowest(header: Array, target: Target) -> Array:
    """In 16 bits if that loses nothing, which spares a tenth of the memory that 4-bit weights stream."""
    if not target.widens_halves:
        return header
    with np.errstate(over="ignore"):
        halves = header.astype(ir.F16)
    return halves if np.array_equal(halves, header) else header


def _header_bytes(header: Array, tile: Tile) -> Value:
    """[groups, blocks, rows, columns] as [groups, panels, blocks, bytes]."""
    padded = np.pad(header, [(0, 0), (0, 0), (0, 0), (0, -header.shape[-1] % tile.columns)])
    by_panel = padded.reshape(*header.shape[:-1], -1, tile.columns).transpose(0, 3, 1, 2, 4)
    return ir.constant(np.ascontiguousarray(by_panel).reshape(*by_panel.shape[:3], -1).view(np.uint8))


def _code_bytes(codes: Value, moved: int, micro: RoundedByCodes, tile: Tile) -> Value:
    """[groups, depth, columns] as [groups, panels, blocks, bytes]."""
    (groups, depth, columns), together = codes.shape, micro.exact.group
    stored = codes.astype(ir.I8 if codes.dtype not in ir.UNSIGNED else ir.U8).astype(ir.U8) + moved % 256
    stored = ir.pad(stored, [(0, -depth % micro.block), (0, -columns % tile.columns)])
    blocks, panels = stored.shape[1] // micro.block, stored.shape[2] // tile.columns
    if bit_width(micro.right) == 4:
        halves = stored.reshape(groups, -1, 2, together, stored.shape[2])
        stored = halves[:, :, 0] | halves[:, :, 1] << 4
    words = stored.reshape(groups, blocks, -1, together, panels, tile.columns)
    return words.transpose(0, 4, 1, 2, 5, 3).reshape(groups, panels, blocks, -1)


def _offsets_and_shifts(depth: int, micro: RoundedByCodes, tile: Tile) -> tuple[Array, Array]:
    """Where `_code_bytes` puts each code of a panel's first column."""
    together = micro.exact.group
    block, within = np.divmod(np.arange(depth), micro.block)
    stored, half = np.divmod(within // together, 8 // bit_width(micro.right))
    first_codes = block * tile.step_bytes + micro.column_header_bytes * tile.columns
    return first_codes + stored * together * tile.columns + within % together, 4 * half
