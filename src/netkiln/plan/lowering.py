"""Expands a graph until only a device's templates, and the primitives that generic kernels implement, are left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from netkiln import ir
from netkiln.ir import Node, Value
from netkiln.ir.dtypes import working_type
from netkiln.plan.denormals import flush_denormals
from netkiln.plan.hoisting import hoist_packing
from netkiln.plan.joins import GrowingConcats, with_slices_rejoined
from netkiln.plan.layout import TransposeSinker

Claim = Callable[[Node], Value | Sequence[Value] | None]
"""A device's offer for a node: its outputs from a template, or None if no template suits it."""


def lower(graph: ir.Graph, claim: Claim, replay: ir.Replay | None = None) -> ir.Graph:
    lower_node = functools.partial(_lower_node, claim=claim, sinker=TransposeSinker(), concats=GrowingConcats())
    return ir.rebuild(graph, lower_node, replay=replay)


def _lower_node(node: Node, claim: Claim, sinker: TransposeSinker, concats: GrowingConcats) -> Sequence[Value] | None:
    """What replaces the node's outputs, or None if it stays. Each node that this builds comes here in turn."""
    op = node.op
    if node.outputs and all(output.is_constant for output in node.outputs):
        return None
    if isinstance(op, ir.Loop):
        return hoist_packing(node)
    if change := op.changes_type(node.inputs, node.compute):
        return _widened(node, *change)
    has_elements = bool(node.outputs) and all(0 not in value.shape for value in (*node.operands, *node.outputs))
    if has_elements and (claimed := claim(node)) is not None:
        return [claimed] if isinstance(claimed, Value) else claimed
    if op.expand is not None:
        return op.lower(node.inputs, node.compute)
    if isinstance(op, ir.Require) and node.operands[0].rank:
        return op.apply(node.operands[0].min())
    simpler = concats.from_earlier(op, node.operands) if isinstance(op, ir.Concat) else None
    if simpler is None:
        simpler = _simplify_primitive(node)
    if simpler is None:
        simpler = sinker.sink(node)
    if isinstance(op, ir.Concat):
        concats.note(op, node.operands, node.output if simpler is None else simpler)
    return None if simpler is None else [simpler]


def _widened(node: Node, stored: ir.DType, wide: ir.DType) -> list[Value]:
    """The node between casts, so that a template for the wide type can claim it."""
    inputs = [x.astype(wide) if x is not None and x.dtype == stored else x for x in node.inputs]
    results = ir.current_builder().add(node.op, inputs, None, node.implementation)
    return [new.astype(old.dtype) for new, old in zip(results, node.outputs, strict=True)]


def _simplify_primitive(node: Node) -> Value | None:
    """The primitive in the narrower form that kernels take, or None if it has that form."""
    op, operands = node.op, node.operands
    if isinstance(op, ir.Reduce | ir.Prefix | ir.Contract):
        wide = working_type(node.output.dtype)
        is_exact_when_narrow = isinstance(op, ir.Reduce) and op.kind in ("max", "min")
        if wide != node.output.dtype and not is_exact_when_narrow:
            return op(*(x.astype(wide) for x in operands)).astype(node.output.dtype)
    if isinstance(op, ir.Gather | ir.Scatter) and operands[1].dtype != ir.I64:
        # A huge unsigned index must stay out of range, not wrap round to a negative one.
        positions = ir.minimum(operands[1], 2**63 - 1) if operands[1].dtype == ir.U64 else operands[1]
        return op(operands[0], positions.astype(ir.I64), *operands[2:])
    if isinstance(op, ir.Prefix | ir.Sort) and op.axis != (last := operands[0].rank - 1):
        return op.replace(axis=last)(operands[0].moveaxis(op.axis, last)).moveaxis(last, op.axis)
    if isinstance(op, ir.Contract):
        return _contraction_by_reductions(op, *operands)
    if isinstance(op, ir.Concat):
        return with_slices_rejoined(op, operands)
    return None


def _contraction_by_reductions(op: ir.Contract, left: Value, right: Value) -> Value:
    """Axes that only one operand has are summed first, and the rest is offered to the templates again."""
    if lone := (set(op.left) ^ set(op.right)) - set(op.result):
        kept_left, kept_right = (tuple(label for label in own if label not in lone) for own in (op.left, op.right))
        left = left.sum([axis for axis, label in enumerate(op.left) if label in lone])
        right = right.sum([axis for axis, label in enumerate(op.right) if label in lone])
        return ir.Contract(kept_left, kept_right, op.result)(left, right)

    summed = [label for label in dict.fromkeys(op.left + op.right) if label not in op.result]
    labels = [*op.result, *summed]
    left, right = _spread(left, op.left, labels), _spread(right, op.right, labels)
    if left.dtype == ir.F32:  # a generic kernel runs with denormals on
        left, right = flush_denormals(left), flush_denormals(right)
    return (left * right).sum(range(len(op.result), len(labels)))


def _spread(x: Value, own: Sequence[int], labels: Sequence[int]) -> Value:
    """The operand with one axis for each label, of size 1 for those it lacks."""
    ordered = x.transpose(*(own.index(label) for label in labels if label in own))
    return ordered.unsqueeze(*(axis for axis, label in enumerate(labels) if label not in own))
