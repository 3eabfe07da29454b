"""Look-ups that move whole rows."""

from __future__ import annotations

from netkiln import ir
from netkiln.ir import Value
from netkiln.ops.indexing import GatherElements, GatherND


def claim_gather_elements(op: GatherElements, x: Value, indices: Value) -> Value | None:
    """Exporters pick rows by repeating each index along its row, as in `x.gather(1, i[..., None].expand(...))`."""
    axis = x.axis(op.axis)
    if indices.node is None or not isinstance(indices.op, ir.Broadcast) or axis == x.rank - 1:
        return None
    source = indices.node.operands[0]
    source = source.unsqueeze(*range(x.rank - source.rank))
    is_repeated = all(size == 1 for size in source.shape[axis + 1 :])
    if not is_repeated or ir.with_size(indices.shape, axis) != ir.with_size(x.shape, axis):
        return None
    rows = source.reshape(*source.shape[: axis + 1], 1).broadcast_to((*indices.shape[: axis + 1], 1))
    return GatherND(axis)(x, rows)
