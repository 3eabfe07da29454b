"""Reads an embedding's codes from the panels of the product that it is tied to, so that they are stored once."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.templates.product.blocks import block_panels, blocks_of
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.ir import Array, Node, Value
from netkiln.ops.quantization import BLOCK_WEIGHTS, BlockMatMul


def block_products(graph: ir.Graph) -> list[Node]:
    """The products whose weights a look-up might share."""
    products = (node for node in graph.walk() if isinstance(node.op, BlockMatMul))
    return [node for node in products if all(weights.is_constant for weights in node.operands[1:])]


def claim_tied(op: ir.Gather, table: Value, indices: Value, products: list[Node], settings: Settings) -> Value | None:
    """A look-up of codes that are the columns of one of the products."""
    if not products or not table.is_constant or table.rank != 2 or table.dtype not in BLOCK_WEIGHTS:
        return None
    by_rows = table.axis(op.axis) == 0
    for product in products:
        q = product.operands[1]
        if q.shape != (table.shape[::-1] if by_rows else table.shape):
            continue
        codes, entries = q.constant(), table.constant()
        if _are_equal(codes, entries.T if by_rows else entries) and (panels := _panels(product, codes, settings)):
            found = _look_up(panels, indices).astype(table.dtype)
            return found if by_rows else found.moveaxis(-1, 0)
    return None


def _are_equal(a: Array, b: Array) -> bool:
    return all(np.array_equal(row.astype(np.int16), other.astype(np.int16)) for row, other in zip(a, b, strict=True))


def _panels(product: Node, codes: Array, settings: Settings) -> Weights | None:
    """They equal those that the product itself gets, and equal weights are stored once."""
    assert isinstance(product.op, BlockMatMul)
    scales, *zeros = (ir.constant(parameter.constant())[None] for parameter in product.operands[2:])
    weights = blocks_of(ir.constant(codes)[None], product.op.block_size, scales, zeros[0] if zeros else None)
    return block_panels(weights, product.op.rounds_input, settings)


def _look_up(panels: Weights, indices: Value) -> Value:
    """The chosen columns' codes, as [*indices, depth]."""
    places, packed = panels.places, panels.packed
    assert places is not None
    panel, within = np.divmod(np.arange(int(panels.columns)), panels.tile.columns)
    starts = panel * int(packed.size // packed.shape[1]) + within * places.column_stride
    addresses = ir.take(ir.constant(starts), indices)[..., None] + places.offsets
    fields = ir.take(packed.reshape(-1), addresses) >> places.shifts.astype(packed.dtype)
    # The field is the code modulo a power of two, after its range was moved.
    above_least: Value = (fields.astype(ir.I32) - places.moved - places.least) & 2**places.bits - 1
    return above_least + places.least
