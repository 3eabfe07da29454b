"""Integer tensors, such as positions, as linear functions of their indices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, Node, Value, dims
from netkiln.plan.masks.narrow import Move, broadcasts_plainly, move_of, spreading

WIDE_INTEGERS = (ir.I32, ir.I64)
"""Positions are far too small to wrap round in these."""

_DEEPEST = 10
_LARGEST_CONSTANT = 2**30
_BEYOND_ANY_POSITION = 2**48


class Affine(NamedTuple):
    """The element at some indices is `offset + sum(steps * indices)`, plus that of each narrow term times its sign."""

    steps: tuple[int, ...]
    offset: Dim = 0
    terms: tuple[tuple[Value, int], ...] = ()

    def plus(self, other: Affine) -> Affine:
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Affine(steps, self.offset + other.offset, self.terms + other.terms)

    def negated(self) -> Affine:
        return Affine(tuple(-step for step in self.steps), -self.offset, tuple((x, -sign) for x, sign in self.terms))

    def moved(self, move: Move) -> Affine:
        steps = tuple(0 if axis is None else self.steps[axis] for axis in move.source_axes)
        offset = self.offset + sum(step * start for step, start in zip(steps, move.starts, strict=True))
        return Affine(steps, offset, tuple((move.of(x), sign) for x, sign in self.terms))

    def is_at_most(self, other: Affine) -> bool:
        """Whether that can be proved for every element."""
        grows_no_faster = all(own <= others for own, others in zip(self.steps, other.steps, strict=True))
        return grows_no_faster and self.terms == other.terms and dims.proves_at_most(self.offset, other.offset)

    def as_value(self, shape: ir.Shape) -> Value:
        """A narrow int64 value, for a tensor of this shape."""
        total = ir.constant(self.offset, ir.I64).reshape(*(1,) * len(shape))
        for axis, step in enumerate(self.steps):
            if step:
                total = total + ir.iota(shape[axis]).reshape(*ir.with_size((1,) * len(shape), axis, shape[axis])) * step
        for x, sign in self.terms:  # the greatest integer may stand for no limit, and must not wrap round
            total = total + ir.minimum(ir.maximum(x.astype(ir.I64), -_BEYOND_ANY_POSITION), _BEYOND_ANY_POSITION) * sign
        return total


def affine_of(x: Value, shape: ir.Shape, depth: int = 0) -> Affine:
    """For a value that broadcasts plainly to the shape. Whatever is not understood becomes a term."""
    found = None if x.node is None or depth == _DEEPEST else _affine_of_node(x.node, depth + 1)
    if found is None:
        found = Affine((0,) * x.rank, terms=((x, 1),))
    # The index of an axis of size 1 stays 0, however far that axis is then spread.
    steps = tuple(0 if size == 1 else step for step, size in zip(found.steps, x.shape, strict=True))
    return found._replace(steps=steps).moved(spreading(x.shape, len(shape)))


def _affine_of_node(node: Node, depth: int) -> Affine | None:
    shape = node.output.shape
    if (move := move_of(node)) is not None:
        return affine_of(node.operands[0], node.operands[0].shape, depth).moved(move)
    if not all(x.dtype in WIDE_INTEGERS and broadcasts_plainly(x.shape, shape) for x in node.operands):
        return None
    match node.op, node.operands:
        case ir.Iota(), _:
            return Affine((1,))
        case ir.Dims(elements=[element]), _:
            return Affine((0,) * len(shape), element)
        case ir.Constant(array), _:
            return _affine_of_array(array)
        case ir.Cast(ir.I64), [x]:
            return affine_of(x, shape, depth)
        case ir.Neg(), [x]:
            return affine_of(x, shape, depth).negated()
        case ir.Add(), [a, b]:
            return affine_of(a, shape, depth).plus(affine_of(b, shape, depth))
        case ir.Sub(), [a, b]:
            return affine_of(a, shape, depth).plus(affine_of(b, shape, depth).negated())
    return None


def _affine_of_array(array: ir.Array) -> Affine | None:
    """Where sizes are fixed, counting has been folded into constants."""
    if not array.size or not -_LARGEST_CONSTANT < array.min() <= array.max() < _LARGEST_CONSTANT:
        return None
    steps = []
    for axis in range(array.ndim):
        differences = np.diff(array, axis=axis)
        steps.append(int(differences.flat[0]) if differences.size else 0)
        if (differences != steps[-1]).any():
            return None
    return Affine(tuple(steps), int(array.flat[0]))
