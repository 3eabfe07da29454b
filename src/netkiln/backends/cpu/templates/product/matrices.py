"""Lays a contraction out for the product template."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.micro.floats import FLOATS, Floats, for_bf16
from netkiln.backends.cpu.micro.tile import Microkernel, pad_depth
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates.product.blocks import block_operands, blocks_of
from netkiln.backends.cpu.templates.product.compressed import find_compressed
from netkiln.backends.cpu.templates.product.halving import lossless_halves, may_be_few
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.ir import Value, dims
from netkiln.ops.quantization import BlockMatMul
from netkiln.plan.contractions import MatrixProduct, rows_in_place
from netkiln.plan.views import VIEWS
from netkiln.plan.windows import static_sizes

_WORTH_HALVING = 1 << 16
"""Fewer weights than this stay in cache anyway, so widening them in the tile would only cost time."""
_FEW_COLUMNS = 2
"""With no more columns than this, dot products along the depth fill vectors better than a tile does."""


def microkernel_for(weights: Value, settings: Settings, has_few_rows: bool = False) -> Microkernel:
    """How to multiply by these float32 weights. Large ones that were stored in 16 bits stay so."""
    if not weights.is_constant:
        return FLOATS
    if settings.precision == "bf16":
        return for_bf16(settings.target) if settings.target.has_fast_bf16 else Floats(stored=ir.BF16)
    if dims.high(weights.size) < _WORTH_HALVING:
        return FLOATS
    while weights.node is not None and isinstance(weights.op, (*VIEWS, ir.Cast)) and weights.dtype == ir.F32:
        weights = weights.node.operands[0]
    if has_few_rows and weights.dtype == ir.F32 and isinstance(weights.op, ir.Constant):
        return lossless_halves(weights.op.array, settings.target) or FLOATS
    is_cheap_to_widen = weights.dtype in ir.dtypes.HALVES and (weights.dtype != ir.F16 or settings.target.widens_halves)
    return Floats(stored=weights.dtype) if is_cheap_to_widen else FLOATS


def claim_contract(op: ir.Contract, a: Value, b: Value, settings: Settings) -> Value | None:
    product = MatrixProduct.of(op, a, b)
    if product is None or a.dtype != ir.F32:
        return None
    # The right operand is the one that is packed, which is free for a constant.
    if a.is_constant or (dims.high(product.counts[-1]) <= _FEW_COLUMNS and not b.is_constant):
        product = product.swapped()
    _, rows, depth, columns = product.counts
    is_worth_packing = rows != 1 or product.right.is_constant
    if depth == 1 or dims.high(columns) <= _FEW_COLUMNS or not is_worth_packing:
        return None

    right = product.right_matrices()
    right = right.reshape(right.shape[0], 1, depth, columns)
    left, weights = product.left_rows(), None
    if (compressed := find_compressed(right)) is not None:
        left, weights = block_operands(left, compressed, False, settings)
    if weights is None:
        micro = microkernel_for(right, settings, may_be_few(rows))
        weights = Weights.of(right, micro.best_tile(settings.target, columns))
    left = left.astype(weights.tile.micro.left)
    return product.result_from(multiply(left, weights, product.batch_rank, settings.target))


def claim_blocks(
    op: BlockMatMul, x: Value, q: Value, scales: Value, zeros: Value | None = None, *, settings: Settings
) -> Value | None:
    if x.dtype != ir.F32 or static_sizes(q.shape) is None or not q.is_constant:
        return None
    weights = blocks_of(q[None], op.block_size, scales[None], None if zeros is None else zeros[None])
    left, panels = block_operands(x, weights, op.rounds_input, settings)
    return None if panels is None else multiply(left, panels, 0, settings.target).reshape(*x.shape[:-1], q.shape[1])


def multiply(left: Value, weights: Weights, batch_rank: int, target: Target) -> Value:
    """[*batch, *rows, depth] times the weights, as [groups, rows, columns]."""
    source, offset, batch, rows = rows_in_place(pad_depth(left, weights.multiple), batch_rank)
    return weights.multiply(weights.template(target, batch, rows, offset), source)
