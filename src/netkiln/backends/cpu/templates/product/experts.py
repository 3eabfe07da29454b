"""The template for a product by one expert's weights. All are packed at compile time, and read in place."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.micro.tile import pad_depth
from netkiln.backends.cpu.templates.product.blocks import block_operands, blocks_of
from netkiln.backends.cpu.templates.product.coded_panels import pack_compressed
from netkiln.backends.cpu.templates.product.compressed import Compressed
from netkiln.backends.cpu.templates.product.matrices import microkernel_for
from netkiln.backends.cpu.templates.product.plan import Product, Weights
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.ir import Value
from netkiln.ops.experts import ExpertMatMul
from netkiln.plan.windows import Axis


class ExpertProduct(Product, abstract=True):
    """A product whose panels start at a place that only the run knows."""


def claim_expert(
    op: ExpertMatMul,
    x: Value,
    stack: Value,
    scales: Value | None = None,
    zeros: Value | None = None,
    palette: Value | None = None,
    *,
    settings: Settings,
) -> Value | None:
    if x.dtype != ir.F32 or not all(y is None or y.is_constant for y in (stack, scales, zeros, palette)):
        return None
    (experts, _, columns), target = stack.shape, settings.target
    if stack.dtype == ir.U8 and op.bits <= 4:
        stack = stack.astype(ir.dtypes.U4)
    panels: Weights | None
    if scales is None:
        panels = Weights.of(stack[:, None], microkernel_for(stack, settings).best_tile(target, columns))
        x = x.astype(panels.tile.micro.left)
    elif palette is None:
        x, panels = block_operands(x, blocks_of(stack, op.block_size, scales, zeros), op.rounds_input, settings)
    elif zeros is None and stack.dtype == ir.dtypes.U4 and palette.shape == (16,):
        offsets = ir.full(scales[:, None].shape, 0, ir.I32)
        panels = pack_compressed(
            Compressed(stack[:, None], op.block_size, scales[:, None], offsets, palette, 16), target
        )
    else:
        return None
    if panels is None:
        return None

    x = pad_depth(x, panels.multiple)
    product = panels.template(target, [], [Axis(x.shape[0], x.shape[1])], 0)
    expert_bytes = panels.packed.size // experts * panels.packed.dtype.itemsize
    chosen = ExpertProduct(**product.attributes()).replace(skipped_bytes=op.expert * expert_bytes)
    return panels.multiply(chosen, x).reshape(x.shape[0], columns)
