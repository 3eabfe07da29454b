"""Cuts a mask into pieces along the places where it compares a key's number with something.

Such a place is an *edge*: the key's number, which is the index on the last axis, either is below a bound or is not.
Once each edge has an answer, what is left of a causal mask is a constant, or a padding mask that all queries share.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Node, Value
from netkiln.plan.masks.affine import WIDE_INTEGERS, Affine, affine_of
from netkiln.plan.masks.narrow import Move, broadcasts_plainly, move_of, spreading

_MOST_EDGES = 5
_DEEPEST = 40
_LOGIC = (ir.Where, ir.And, ir.Or, ir.Xor, ir.Not, ir.Equal, ir.Less, ir.LessEqual)
_FOLLOWED = (*_LOGIC, ir.Add, ir.Sub, ir.Mul, ir.Neg, ir.Min, ir.Max, ir.Cast)
"""Masks are made with these. None of them tells -0 from 0, which may thus count as one value."""

Answers = tuple[bool, ...]
"""For each edge, whether the key is below it."""


class Pieces(NamedTuple):
    edges: tuple[Affine, ...]
    """Each one's bound, which is the same for all keys."""
    values: dict[Answers, Value]
    """The narrow value for each set of answers that can occur."""

    def at(self, edges: Sequence[Affine], answers: Answers) -> Value:
        """The value for the answers to some edges, among which are all of its own."""
        return self.values[tuple(answers[edges.index(edge)] for edge in self.edges)]

    def moved(self, move: Move) -> Pieces | None:
        if self.edges and move.source_axes[-1:] != (len(self.edges[0].steps) - 1,):
            return None  # the keys are no longer the last axis
        moved = (edge.moved(move) for edge in self.edges)
        edges = tuple(edge._replace(offset=edge.offset - move.starts[-1]) for edge in moved)
        values = {answers: move.of(x) for answers, x in self.values.items()}
        # Edges that have become equal are one edge from now on.
        distinct = tuple(dict.fromkeys(edges))
        return _tabulated(distinct, lambda answers: Pieces(edges, values).at(distinct, answers))


def all_edges(parts: Sequence[Pieces]) -> tuple[Affine, ...]:
    return tuple(dict.fromkeys(edge for part in parts for edge in part.edges))


def possible_answers(edges: Sequence[Affine]) -> Iterator[Answers]:
    """All but those in which a key is below one bound and not below a greater."""
    ordered = [(a, b) for a, b in itertools.permutations(range(len(edges)), 2) if edges[a].is_at_most(edges[b])]
    for answers in itertools.product((False, True), repeat=len(edges)):
        if not any(answers[lesser] and not answers[greater] for lesser, greater in ordered):
            yield answers


class Cutter:
    def __init__(self) -> None:
        self._known: dict[Value, Pieces] = {}

    def pieces_of(self, x: Value, depth: int = 0) -> Pieces:
        """Whatever is not understood is one piece."""
        if x not in self._known:
            varies_by_query = x.rank >= 2 and x.shape[-2] != 1
            found = self._cut(x.node, depth + 1) if x.node and varies_by_query and depth < _DEEPEST else None
            self._known[x] = found or Pieces((), {(): x})
        return self._known[x]

    def _cut(self, node: Node, depth: int) -> Pieces | None:
        if isinstance(node.op, ir.Constant):
            return _pieces_of_constant(node.op.array)
        if isinstance(node.op, ir.Concat):
            return self._cut_join(node, node.op, depth)
        if isinstance(node.op, ir.Slice) and node.output.shape[node.op.axis] == 1:
            return None  # a reader may spread that axis, and the edges would then move along it
        if (move := move_of(node)) is not None:
            return self.pieces_of(node.operands[0], depth).moved(move)
        if not isinstance(node.op, _FOLLOWED):
            return None
        if not all(broadcasts_plainly(x.shape, node.output.shape) for x in node.operands):
            return None
        if (compared := _pieces_of_comparison(node)) is not None:
            return compared

        parts = []
        for x in node.operands:
            part = self.pieces_of(x, depth).moved(spreading(x.shape, node.output.rank))
            assert part is not None
            parts.append(part)
        if len(edges := all_edges(parts)) > _MOST_EDGES:
            return None
        values = {each: _applied(node.op, [x.at(edges, each) for x in parts]) for each in possible_answers(edges)}
        return Pieces(edges, values)

    def _cut_join(self, node: Node, op: ir.Concat, depth: int) -> Pieces | None:
        """The mask for the past, and then that for the new keys. The seam between them is one more edge."""
        rank = node.output.rank
        if len(node.operands) != 2 or node.output.axis(op.axis) != rank - 1 or node.output.shape[-1] == 1:
            return None
        earlier, later = (self.pieces_of(x, depth) for x in node.operands)
        if any(x.shape[-1] != 1 for part in (earlier, later) for x in part.values.values()):
            return None
        seam = Affine((0,) * rank, node.operands[0].shape[-1])
        later = later._replace(edges=tuple(edge.plus(seam) for edge in later.edges))
        edges = tuple(dict.fromkeys((seam, *earlier.edges, *later.edges)))
        if len(edges) > _MOST_EDGES:
            return None
        return _tabulated(edges, lambda answers: (earlier if answers[0] else later).at(edges, answers))


def _tabulated(edges: tuple[Affine, ...], value_at: Callable[[Answers], Value]) -> Pieces | None:
    """None if some answers that a part has ruled out can no longer be ruled out."""
    try:
        return Pieces(edges, {answers: value_at(answers) for answers in possible_answers(edges)})
    except KeyError:
        return None


def _filled(number: object, dtype: ir.DType, rank: int) -> Value:
    return ir.constant(np.full((1,) * rank, number, dtype))


def _pieces_of_comparison(node: Node) -> Pieces | None:
    """One edge, if the node compares the key's number with something that is the same for all keys."""
    if not isinstance(node.op, ir.Less | ir.LessEqual) or node.operands[0].dtype not in WIDE_INTEGERS:
        return None
    shape = node.output.shape
    left, right = (affine_of(x, shape) for x in node.operands)
    # The node is true where the margin is above 0.
    margin = right.plus(left.negated())
    margin = margin._replace(offset=margin.offset + isinstance(node.op, ir.LessEqual))
    if abs(margin.steps[-1]) != 1 or any(x.shape[-1] != 1 for x, _ in margin.terms):
        return None
    rest = margin._replace(steps=(*margin.steps[:-1], 0))
    is_true_below = margin.steps[-1] == -1  # rest - key > 0; and otherwise key + rest > 0, or key >= 1 - rest
    edge = rest if is_true_below else rest.negated()._replace(offset=1 - rest.offset)
    return Pieces((edge,), {(below,): _filled(below == is_true_below, ir.BOOL, len(shape)) for below in (False, True)})


def _pieces_of_constant(array: ir.Array) -> Pieces | None:
    """A matrix with one value along each diagonal, such as a triangle of ones, has an edge wherever that changes."""
    if not array.size or array.size != array.shape[-2] * array.shape[-1] or array.shape[-1] == 1:
        return None
    matrix = array.reshape(array.shape[-2:])
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])  # from the bottom left to the top right
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(changes) > 2 or not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    steps = (*(0,) * (array.ndim - 2), 1, 0)
    edges = tuple(Affine(steps, int(change) - (len(matrix) - 1)) for change in changes)
    fills = [_filled(diagonals[at], array.dtype, array.ndim) for at in (0, *changes)]
    return Pieces(edges, {answers: fills[answers.count(False)] for answers in possible_answers(edges)})


def _applied(op: ir.Op, operands: Sequence[Value]) -> Value:
    """The map on narrow values of one rank, without those that a constant makes needless."""
    numbers = [ir.scalar_of(x) for x in operands]
    if isinstance(op, ir.Where) and (numbers[0] is not None or operands[1] is operands[2]):
        return operands[1] if numbers[0] else operands[2]
    if isinstance(op, ir.And | ir.Or) and operands[0].dtype == ir.BOOL:
        decisive = isinstance(op, ir.Or)
        for known, other in ((0, 1), (1, 0)):
            if numbers[known] is not None:
                return operands[known] if numbers[known] == decisive else operands[other]
    result = op(*operands)
    return _filled(0, result.dtype, result.rank) if ir.scalar_of(result) == 0 else result
