"""Lays products of floats by blocks of 4- or 8-bit weights out for the product template."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.decoding import MAX_BLOCK
from netkiln.backends.cpu.micro.rounded import RoundedByCodes
from netkiln.backends.cpu.templates.product.coded_panels import pack_compressed
from netkiln.backends.cpu.templates.product.compressed import Compressed
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.backends.cpu.templates.product.rounded_panels import pack_for_rounded_rows
from netkiln.backends.cpu.templates.rounding.plan import rounded_rows
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.ir import Value
from netkiln.ops.quantization import BlockMatMul

_USUAL_BLOCK = 32
"""Where the weights' blocks do not decide, rows are rounded in blocks so short that an outlier harms few others."""


def blocks_of(q: Value, block: int, scales: Value, zeros: Value | None) -> Compressed:
    """Codes [groups, depth, columns], with their parameters as BlockMatMul has them for each group."""
    offsets = ir.constant(np.float32(0)).broadcast_to(scales.shape) if zeros is None else -zeros.astype(ir.F32)
    return Compressed(q[:, None], block, scales[:, None], offsets[:, None])


def block_operands(x: Value, w: Compressed, rounds_input: bool, settings: Settings) -> tuple[Value, Weights | None]:
    """The two sides of a product by blocks of codes, as the product template takes them.

    `rounds_input` says that the model itself rounds x, in the weights' blocks.
    """
    panels = block_panels(w, rounds_input, settings)
    if panels and isinstance(panels.tile.micro, RoundedByCodes):
        return rounded_rows(x, panels.tile.micro), panels
    return BlockMatMul(w.block, rounds_input).rounded(x), panels


def block_panels(w: Compressed, rounds_input: bool, settings: Settings) -> Weights | None:
    size = _rounded_block(w, rounds_input) if rounds_input or settings.precision == "int8" else None
    panels = None if size is None else pack_for_rounded_rows(w, size, settings.target)
    return panels or pack_compressed(w, settings.target)


def _rounded_block(w: Compressed, rounds_input: bool) -> int | None:
    """How many elements of a row share a scale. They must lie within one block of the weights."""
    depth = int(w.codes.shape[2])
    if w.block < depth and w.block <= MAX_BLOCK:
        return w.block
    if rounds_input:
        return depth + -depth % 8 if depth <= min(w.block, MAX_BLOCK) else None
    return _USUAL_BLOCK if w.block >= depth or w.block % _USUAL_BLOCK == 0 else None
