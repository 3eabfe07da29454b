"""Lays a contraction out for the product template."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.plan.coded_panels import compressed_panels
from netkiln.plan.product import Axis, Panels
from netkiln.plan.target import Target
from netkiln.plan.template import Settings
from netkiln.plan.tiles import BF16_PAIRS, FLOAT, Arithmetic, choose_tile, pad_depth
from netkiln.plan.views import VIEWS, strided_view

_WORTH_HALVING = 1 << 16
_FEW_COLUMNS = 2
"""With no more columns than this, dot products along the depth fill vectors better than a tile does."""


def float_arithmetic(weights: Value, settings: Settings) -> Arithmetic:
    """How to multiply by these float32 weights. Large ones that were stored in 16 bits stay so."""
    if not weights.is_constant:
        return FLOAT
    if settings.precision == "bf16":
        return BF16_PAIRS if "avx512bf16" in settings.target.features else Arithmetic(ir.F32, ir.BF16)
    if dims.high(weights.size) < _WORTH_HALVING:
        return FLOAT
    while weights.node is not None and isinstance(weights.op, (*VIEWS, ir.Cast)) and weights.dtype == ir.F32:
        weights = weights.node.operands[0]
    if weights.dtype == ir.F16 and "f16c" in settings.target.features:
        return Arithmetic(ir.F32, ir.F16)
    return Arithmetic(ir.F32, ir.BF16) if weights.dtype == ir.BF16 else FLOAT


def claim_contract(op: ir.Contract, a: Value, b: Value, settings: Settings) -> Value | None:
    left, right = op.left, op.right
    if a.dtype != ir.F32 or not set(left) ^ set(right) <= set(op.result):
        return None
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))

    def volume(labels: Sequence[int]) -> Dim:
        return dims.product(sizes[label] for label in labels)

    batch, rows, depth, columns = op.roles
    if a.is_constant or (dims.high(volume(columns)) <= _FEW_COLUMNS and not b.is_constant):
        a, b, left, right, rows, columns = b, a, right, left, columns, rows
    if volume(depth) == 1 or dims.high(volume(columns)) <= _FEW_COLUMNS or (volume(rows) == 1 and not b.is_constant):
        return None
    a = a.transpose(*map(left.index, batch + rows + depth))
    a = a.reshape(*a.shape[: len(batch + rows)], volume(depth))
    b = b.transpose(*map(right.index, batch + depth + columns))
    b = b.reshape(volume(batch), 1, volume(depth), volume(columns))
    panels = compressed_panels(b, settings.target)
    panels = panels or Panels.of(b, choose_tile(settings.target, volume(columns), float_arithmetic(b, settings)))
    labels = batch + rows + columns
    result = multiply(a.astype(panels.tile.arithmetic.left), panels, len(batch), settings.target)
    return result.reshape(*(sizes[label] for label in labels)).transpose(*map(labels.index, op.result))


def multiply(a: Value, panels: Panels, batch_rank: int, target: Target) -> Value:
    """[*batch, *rows, depth] times the panels, as [groups, rows, columns]."""
    a = pad_depth(a, panels.multiple)
    source, (offset, strides) = strided_view(a)
    axes = [Axis(size, stride) for size, stride in zip(a.shape[:-1], strides, strict=False)]
    return panels.template(target, axes[:batch_rank], axes[batch_rank:], offset)(*panels.inputs(source, source))
