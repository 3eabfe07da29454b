"""Lays products of quantised tensors out for the product template."""

from __future__ import annotations

import math
from typing import Any

from netkiln import ir
from netkiln.ir import Value, dims
from netkiln.ir.dtypes import bit_width
from netkiln.ops.quantization import BlockMatMul, IntegerConv
from netkiln.plan import convolution
from netkiln.plan.channelwise import channelwise
from netkiln.plan.matrices import multiply
from netkiln.plan.product import Axis, Product
from netkiln.plan.target import Target
from netkiln.plan.template import static_sizes
from netkiln.plan.tiles import BYTE_QUADS, SHORT_PAIRS, SIGNED_QUADS, Arithmetic, choose_tile, pack_panels, pad_depth

_EXACT_FLOAT_TAPS = 2**24 // 255**2
_MAX_BLOCKS = 4096


def byte_arithmetic(target: Target) -> Arithmetic:
    if target.features & {"avx512vnni", "avxvnni"} and target.lanes <= (16 if "avx512vnni" in target.features else 8):
        return BYTE_QUADS
    return SIGNED_QUADS if "dotprod" in target.features and target.lanes == 4 else SHORT_PAIRS


def _recoded(q: Value, zero: Value | None, dtype: ir.DType) -> tuple[Value, Value]:
    """The same differences from the zero point, as elements of another type and an int32 zero point."""
    point = ir.constant(0, ir.I32) if zero is None else zero.astype(ir.I32)
    if dtype in (q.dtype, ir.I16):
        return q.astype(dtype), point
    return ir.Bitcast(dtype)(q ^ ir.constant(128).astype(q.dtype)), point + (128 if dtype == ir.U8 else -128)


def _is_zero(value: Value) -> bool:
    return value.is_constant and not value.constant().any()


def claim_matmul(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None, *, target: Target) -> Value | None:
    if b.rank < 2 or a.rank < 2 or (b.rank > 2 and a.shape[:-2] != b.shape[:-2]):
        return None
    tile = choose_tile(target, b.shape[-1], byte_arithmetic(target))
    (a, a_zero), (b, b_zero) = _recoded(a, a_zero, tile.arithmetic.left), _recoded(b, b_zero, ir.I8)
    y = multiply(a, b.reshape(-1, *b.shape[-2:]), b.rank - 2, tile, target).reshape(*a.shape[:-1], b.shape[-1])
    if not _is_zero(a_zero):
        y = y - a_zero * (b.astype(ir.I32).sum(-2, keep_dims=b.rank > 2) - b_zero * b.shape[-2])
    return y if _is_zero(b_zero) else y - a.astype(ir.I32).sum(-1, keep_dims=True) * b_zero


def claim_conv(
    op: IntegerConv, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, *, target: Target
) -> Value | None:
    sizes = convolution.weight_sizes(w)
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
    arithmetic, columns = byte_arithmetic(target), outputs // op.groups
    (x, x_zero), (w, w_zero) = _recoded(x, x_zero, arithmetic.left), _recoded(w, w_zero, ir.I8)
    x_zero, w_zero = x_zero.reshape(), w_zero.reshape(-1)
    fill = x_zero.astype(arithmetic.left)
    y = convolution.convolve(op, x, w, fill, choose_tile(target, columns, arithmetic), target)
    if not _is_zero(x_zero):
        y = y - x_zero * (w.astype(ir.I32).reshape(outputs, -1).sum(1) - w_zero * dims.product(sizes[1:]))
    if not _is_zero(w_zero):
        ones = ir.full((op.groups, *sizes[1:]), 1, ir.I8)
        sums = convolution.convolve(op, x, ones, fill, choose_tile(target, 1, arithmetic), target)
        y = y - sums[..., None].broadcast_to((*sums.shape, columns)).reshape(*y.shape) * w_zero
    return y.moveaxis(-1, 1)


def claim_blocks(op: BlockMatMul, x: Any, q: Any, scales: Any, zeros: Any = None, *, target: Target) -> Value | None:
    """Each block is a tap, whose integers stay packed in 32-bit words and are scaled as they are unpacked."""
    sizes, bits = static_sizes(q.shape), bit_width(q.dtype)
    if x.dtype != ir.F32 or sizes is None or not q.is_constant:
        return None
    (depth, columns), group = sizes, 32 // bits
    block = op.block_size if op.block_size < depth else -(-depth // group) * group
    taps, middle = -(-depth // block), 2 ** (bits - 1) * (q.dtype in ir.UNSIGNED)
    if block % group or taps > _MAX_BLOCKS:
        return None
    shifts = middle - (ir.full(scales.shape, 0, ir.F32) if zeros is None else zeros.astype(ir.F32))
    header = [scales] if _is_zero(shifts) else [scales, shifts]
    tile = choose_tile(target, columns, Arithmetic(ir.F32, ir.dtypes.I4 if bits == 4 else ir.I8, group, len(header)))
    fields = (q.astype(ir.U8) ^ middle) & (2**bits - 1)
    fields = ir.pad(fields, [(0, taps * block - depth), (0, 0)]).reshape(taps, block // group, group, columns)
    words = fields[:, :, 0].astype(ir.U32)
    for at in range(1, group):
        words |= fields[:, :, at].astype(ir.U32) << (bits * at)
    rows = ir.concat([ir.Bitcast(ir.U32)(ir.stack(header, 1)), words], 1)
    source = pad_depth(x, block)
    axes = Axis(dims.product(x.shape[:-1]), taps * block), Axis(1, block, taps)
    y = Product(target, tile, (), axes, 0, block // group, columns)(source, pack_panels(rows[None], tile, 1), source)
    return y.reshape(*x.shape[:-1], columns)
