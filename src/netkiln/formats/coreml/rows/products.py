"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from netkiln import ir
from netkiln.formats.coreml.table import WIDE, Values, reads, writes
from netkiln.ir import Value, dims
from netkiln.ops.attention import Attention
from netkiln.ops.linalg import Einsum

if TYPE_CHECKING:
    from netkiln.formats.coreml.emitter import Emitter, Var


@reads("linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = x @ weight.astype(x.dtype).transpose()
    return y if bias is None or (bias.is_constant and not bias.constant().any()) else y + bias.astype(x.dtype)


@reads("matmul")
def matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    dtype = y.dtype if x.is_constant else x.dtype
    x, y = (z.swapaxes(-1, -2) if turned and z.rank > 1 else z for z, turned in ((x, transpose_x), (y, transpose_y)))
    return x.astype(dtype) @ y.astype(dtype)


@writes(ir.MatMul, when=lambda node: all(x.rank >= 2 and x.dtype in WIDE for x in node.operands))
def _write_matmul(out: Emitter, op: ir.MatMul, x: Value, y: Value) -> Var:
    return out.result("matmul", x=x, y=y, transpose_x=False, transpose_y=False)


@reads("einsum")
def _einsum(values: Values, equation: Value) -> Value:
    return Einsum(str(equation.constant().item()))(*values)


@reads("scaled_dot_product_attention")
def _attention(query: Value, key: Value, value: Value, attn_mask: Value | None = None) -> Value:
    batch = query.shape[:-2]
    if attn_mask is not None and attn_mask.dtype != ir.BOOL:  # it may be of another float type
        query, key, value, attn_mask = ir.promote(query, key, value, attn_mask)

    def in_four_axes(x: Value) -> Value:
        x = x.unsqueeze(*range(max(query.rank, 4) - x.rank))
        if x.rank > 4:
            x = x.broadcast_to((*batch[:-1], *x.shape[-3:])).reshape(dims.product(batch[:-1]), *x.shape[-3:])
        return x

    operands = (in_four_axes(x) for x in (query, key, value, attn_mask) if x is not None)
    y = Attention(1 / math.sqrt(int(query.shape[-1])))(*operands)
    return y.reshape(*batch, *y.shape[2:])
