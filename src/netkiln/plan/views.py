"""Reindexing primitives as maps from an output's indices to their input's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.plan.terms import ZERO, Index, Var, flatten, remembered, unflatten

Indices = tuple[Index, ...]
VIEWS = (ir.Reshape, ir.Transpose, ir.Slice, ir.Broadcast, ir.Window)


def is_alias(node: ir.Node) -> bool:
    """Whether the output is the input's elements in the same order."""
    if isinstance(node.op, ir.Transpose):
        moved = [axis for axis, size in zip(node.op.order, node.output.shape, strict=True) if size != 1]
        return moved == sorted(moved)
    if isinstance(node.op, ir.Broadcast):
        return node.operands[0].size == node.output.size != 0
    return isinstance(node.op, ir.Reshape)


@remembered
def axis_groups(old: ir.Shape, new: ir.Shape) -> Sequence[tuple[range, range]]:
    """The shortest runs of axes that a reshape turns into each other."""
    groups, i, j = [], 0, 0
    while i < len(old) and j < len(new):
        ends = [(a, b) for a in range(i + 1, len(old) + 1) for b in range(j + 1, len(new) + 1)]
        equal = [(a, b) for a, b in ends if dims.product(old[i:a]) == dims.product(new[j:b]) != 0]
        if old[i] == 1 or new[j] == 1:
            a, b = i + (old[i] == 1), j + (new[j] == 1)
        else:
            a, b = equal[0] if equal else (len(old), len(new))
        groups.append((range(i, a), range(j, b)))
        i, j = a, b
    return groups + [(range(i, len(old)), range(j, len(new)))] * (i < len(old) or j < len(new))


def broadcast_indices(indices: Indices, shape: ir.Shape, source: ir.Shape) -> Indices:
    skipped = len(shape) - len(source)
    return tuple(
        index if own == size else index * dims.is_less(1, own)
        for index, size, own in zip(indices[skipped:], shape[skipped:], source, strict=True)
    )


def source_indices(node: ir.Node, indices: Indices) -> Indices:
    """Where one of the `VIEWS` finds an element."""
    return _source_indices(node.op, node.operands[0].shape, node.output.shape, indices)


@remembered
def _source_indices(view: ir.Op, source: ir.Shape, shape: ir.Shape, indices: Indices) -> Indices:
    match view:
        case ir.Reshape():
            return tuple(
                index
                for old, new in axis_groups(source, shape)
                for index in unflatten(
                    flatten(indices[new.start : new.stop], shape[new.start : new.stop]), source[old.start : old.stop]
                )
            )
        case ir.Transpose(order):
            return tuple(indices[order.index(axis)] for axis in range(len(order)))
        case ir.Slice() as op:
            axis = op.axis % len(source)
            return replaced(indices, axis, indices[axis] * op.step + op.span(source[axis])[0])
        case ir.Window() as op:
            axis = op.axis % len(source)
            return replaced(indices[:-1], axis, indices[axis] * op.stride + indices[-1] * op.dilation)
    return broadcast_indices(indices, shape, source)


def replaced(indices: Indices, axis: int, index: Index) -> Indices:
    return (*indices[:axis], index, *indices[axis + 1 :])


class Strided(NamedTuple):
    """Where a tensor's elements lie in another's memory."""

    offset: Dim
    strides: tuple[Dim, ...]


@remembered
def _counters(shape: ir.Shape) -> tuple[tuple[Var, ...], Indices]:
    variables = tuple(Var(number, size) for number, size in enumerate(shape))
    return variables, tuple(var.index for var in variables)


@remembered
def _strides_of(flat: Index, variables: tuple[Var, ...]) -> tuple[Strided, bool]:
    """How the index moves with each variable, and whether that tells all of it and never goes backwards."""
    factors = dict(flat.items)
    is_plain = all(isinstance(atom, Var) and dims.low(factor) >= 0 for atom, factor in flat.items)
    return Strided(flat.offset, tuple(factors.get(var, 0) for var in variables)), is_plain


def strided_view(value: Value, contiguous: int | None = -1) -> tuple[Value, Strided]:
    """The furthest source in which the value can be read in place, its axis `contiguous` having a stride of 1."""
    variables, indices = _counters(value.shape)
    found = None
    while True:
        view, is_plain = _strides_of(flatten(indices, value.shape) if indices else ZERO, variables)
        is_dense = contiguous is None or view.strides[contiguous] == 1 or variables[contiguous].extent == 1
        if found is None or (is_plain and is_dense):
            found = value, view
        if (node := value.node) is None or value.is_constant or not isinstance(node.op, VIEWS):
            return found
        value, indices = node.operands[0], source_indices(node, indices)
