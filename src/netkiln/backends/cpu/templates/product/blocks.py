"""Lays products of floats by blocks of 4- or 8-bit weights out for the product template."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.coded import ROW_TRAILER
from netkiln.backends.cpu.micro.integers import ShortPairs, for_bytes
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates.product.coded_panels import centre_of, pack_compressed
from netkiln.backends.cpu.templates.product.compressed import Compressed
from netkiln.backends.cpu.templates.product.matrices import multiply
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.ir import Value, dims
from netkiln.ir.dtypes import bit_width
from netkiln.ops.quantization import BlockMatMul, round_blocks
from netkiln.plan.windows import static_sizes


def claim_blocks(
    op: BlockMatMul, x: Value, q: Value, scales: Value, zeros: Value | None = None, *, target: Target
) -> Value | None:
    sizes = static_sizes(q.shape)
    if x.dtype != ir.F32 or sizes is None or not q.is_constant:
        return None
    offsets = ir.full(scales.shape, 0, ir.F32) if zeros is None else -zeros.astype(ir.F32)
    weights = Compressed(q[None, None], op.block_size, scales[None, None], offsets[None, None])
    x, panels = block_operands(x, weights, op.rounds_input, target)
    return None if panels is None else multiply(x, panels, 0, target).reshape(*x.shape[:-1], sizes[1])


def block_operands(x: Value, weights: Compressed, rounds_input: bool, target: Target) -> tuple[Value, Weights | None]:
    """The two sides of a product by blocks of codes, as the product template takes them."""
    codes = _codes_for_dot_products(weights.codes.dtype, target) if rounds_input else None
    panels = None if codes is None else pack_compressed(weights, target, ir.I8, codes)
    if panels and panels.multiple >= min(weights.block, int(weights.codes.shape[2])):
        return _in_bytes(x, panels), panels._replace(multiple=panels.multiple + ROW_TRAILER)
    return BlockMatMul(weights.block, rounds_input).rounded(x), pack_compressed(weights, target)


def _codes_for_dot_products(stored: ir.DType, target: Target) -> ir.DType | None:
    """The type in which the target multiplies such weights by signed bytes, if it has an instruction for that."""
    exact = for_bytes(target)
    has_dot_product = not isinstance(exact, ShortPairs)
    if bit_width(stored) == 8:
        return exact.left if has_dot_product else None
    return ir.dtypes.U4 if has_dot_product or {8: "avx2", 16: "avx512bw"}.get(target.lanes) in target.features else None


def _in_bytes(x: Value, panels: Weights) -> Value:
    """x as blocks of bytes, each with its trailer."""
    micro = panels.tile.micro
    q, scales = round_blocks(x, panels.multiple)
    sums = q.astype(ir.I32).sum(-1, keep_dims=True).astype(ir.F32) * scales
    if micro.header_rows == 1:
        sums *= centre_of(micro.right)  # the offset that all columns share
    shifts = np.arange(0, 32, 8, dtype=np.uint32)
    trailer = ((ir.Bitcast(ir.U32)(y) >> shifts).astype(ir.I8) for y in (scales, sums))
    blocks = ir.concat([q, *trailer], x.rank)
    return blocks.reshape(*x.shape[:-1], dims.product(blocks.shape[-2:]))
