"""Lays products of quantised tensors out for the product template."""

from __future__ import annotations

import math

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.coded import ROW_TRAILER
from netkiln.backends.cpu.micro.integers import ShortPairs, for_bytes
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import convolution
from netkiln.backends.cpu.templates.channelwise.plan import channelwise
from netkiln.backends.cpu.templates.product.coded_panels import centre_of, pack_compressed
from netkiln.backends.cpu.templates.product.compressed import Compressed
from netkiln.backends.cpu.templates.product.matrices import multiply
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.ir import Value, dims
from netkiln.ir.dtypes import bit_width
from netkiln.ops.quantization import BlockMatMul, IntegerConv, round_blocks
from netkiln.plan.windows import static_sizes, weight_sizes

_EXACT_FLOAT_TAPS = 2**24 // 255**2
"""A depthwise window of bytes with no more taps than this has sums that float32 holds exactly."""


def _recoded(q: Value, zero: Value | None, dtype: ir.DType) -> tuple[Value, Value]:
    """The same differences from the zero point, as elements of another type and an int32 zero point."""
    point = ir.constant(0, ir.I32) if zero is None else zero.astype(ir.I32)
    if dtype in (q.dtype, ir.I16):
        return q.astype(dtype), point
    return ir.Bitcast(dtype)(q ^ ir.constant(128).astype(q.dtype)), point + (128 if dtype == ir.U8 else -128)


def _is_zero(value: Value) -> bool:
    return value.is_constant and not value.constant().any()


def claim_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, *, target: Target
) -> Value | None:
    if b.rank < 2 or a.rank < 2 or (b.rank > 2 and a.shape[:-2] != b.shape[:-2]):
        return None
    tile = for_bytes(target).best_tile(target, b.shape[-1])
    (a, a_zero), (b, b_zero) = _recoded(a, a_zero, tile.micro.left), _recoded(b, b_zero, ir.I8)
    panels = Weights.of(b.reshape(dims.product(b.shape[:-2]), 1, *b.shape[-2:]), tile)
    y = multiply(a, panels, b.rank - 2, target).reshape(*a.shape[:-1], b.shape[-1])
    # The tile multiplies the stored bytes, so the zero points are taken out of its sums afterwards.
    if not _is_zero(a_zero):
        y = y - a_zero * (b.astype(ir.I32).sum(-2, keep_dims=b.rank > 2) - b_zero * b.shape[-2])
    return y if _is_zero(b_zero) else y - a.astype(ir.I32).sum(-1, keep_dims=True) * b_zero


def claim_conv(
    op: IntegerConv, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, target: Target
) -> Value | None:
    sizes = weight_sizes(w)
    if sizes is None:
        return None
    x, outputs = x.moveaxis(1, -1), sizes[0]
    if sizes[1] == 1 and op.groups == outputs > 1 and math.prod(sizes[2:]) <= _EXACT_FLOAT_TAPS:
        fill = ir.constant(0, x.dtype) if x_zero is None else x_zero.reshape()
        weights = w.astype(ir.F32).reshape(outputs, -1).transpose()
        weights = weights if w_zero is None else weights - w_zero.astype(ir.F32).reshape(-1)
        if (sums := channelwise("weigh", op, x, sizes[2:], fill, target, weights)) is not None:
            centred: Value = sums - fill.astype(ir.F32) * weights.sum(0)
            return centred.astype(ir.I32).moveaxis(-1, 1)
    micro, columns = for_bytes(target), outputs // op.groups
    (x, x_zero), (w, w_zero) = _recoded(x, x_zero, micro.left), _recoded(w, w_zero, ir.I8)
    x_zero, w_zero = x_zero.reshape(), w_zero.reshape(-1)
    fill = x_zero.astype(micro.left)
    y = convolution.convolve(op, x, w, fill, micro.best_tile(target, columns), target)
    if not _is_zero(x_zero):
        y = y - x_zero * (w.astype(ir.I32).reshape(outputs, -1).sum(1) - w_zero * dims.product(sizes[1:]))
    if not _is_zero(w_zero):
        ones = ir.full((op.groups, *sizes[1:]), 1, ir.I8)
        sums = convolution.convolve(op, x, ones, fill, micro.best_tile(target, 1), target)
        y = y - sums[..., None].broadcast_to((*sums.shape, columns)).reshape(*y.shape) * w_zero
    return y.moveaxis(-1, 1)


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
