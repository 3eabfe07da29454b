"""Turns a causal or sliding-window mask into the first key and the last that each query sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Value
from netkiln.plan.masks.narrow import broadcasts_plainly
from netkiln.plan.masks.pieces import Cutter, all_edges, possible_answers

HIDING = -1e9
"""A key whose score gains this or less has no weight, unless the query's other keys are masked too."""

_MEANT_TO_HIDE = -1000.0
_DEEPEST = 6


class Limits(NamedTuple):
    """Where the masks apply: from the key `first` to the one before `stop`. All its values have rank 4.

    Outside, `before` or `after` is added to the score in place of the mask. They are the same for all queries.
    """

    first: Value | None
    stop: Value | None
    before: Value | None
    after: Value | None
    replaces: bool
    """Whether those take the score's place, instead of being added."""
    is_hidden: bool
    """Whether they are known to be `HIDING` or less."""


def with_limits(masks: Sequence[Value], queries: Dim, keys: Dim) -> tuple[Sequence[Value], Limits | None]:
    """Limits and simpler masks that together mean what the masks do, or else those masks and None.

    There may be no masks, one, or one and then the gate of a `GatedAttention`.
    """
    if not masks or masks[0].shape[2:] != (queries, keys):
        return masks, None
    shape, cutter = masks[0].shape, Cutter()
    if not all(broadcasts_plainly(x.shape, shape) for x in masks):
        return masks, None
    parts = [cutter.pieces_of(x) for x in masks]
    edges = all_edges(parts)
    pieces = {answers: tuple(x.at(edges, answers) for x in parts) for answers in possible_answers(edges)}

    # An edge is a limit if every key in view lies on one side of it. A wrong guess here costs time, never an answer.
    in_view = [answers for answers, own in pieces.items() if not _seems_hiding(own[0])]
    uppers = [at for at in range(len(edges)) if all(answers[at] for answers in in_view)]
    lowers = [at for at in range(len(edges)) if not any(answers[at] for answers in in_view)]
    if not in_view or not (uppers or lowers):
        return masks, None
    before, inside, after = (set[tuple[Value, ...]]() for _ in range(3))
    for answers, own in pieces.items():
        is_after, is_before = not all(answers[at] for at in uppers), any(answers[at] for at in lowers)
        (after if is_after else before if is_before else inside).add(own)
    if len(inside) != 1 or len(before) != bool(lowers) or len(after) != bool(uppers):
        return masks, None

    (inner,), outer = inside, [*before, *after]
    replaces = _outside_replaces(inner, outer)
    if replaces is None or any(own[0].shape[2] != 1 for own in outer):
        return masks, None

    def limit(numbers: Sequence[int], tightest: type[ir.Min | ir.Max]) -> Value | None:
        if not numbers:
            return None
        bound = functools.reduce(tightest(), (edges[at].as_value(shape) for at in numbers))
        return ir.minimum(ir.maximum(bound, 0), keys).astype(ir.I32)

    fill_before, fill_after = (_as_fill(next(iter(side))[0]) if side else None for side in (before, after))
    numbers = [ir.scalar_of(fill) for fill in (fill_before, fill_after) if fill is not None]
    is_hidden = all(number is not None and number <= HIDING for number in numbers)
    limits = Limits(limit(lowers, ir.Max), limit(uppers, ir.Min), fill_before, fill_after, replaces, is_hidden)
    return _without_needless(inner), limits


def _seems_hiding(mask: Value, depth: int = 0) -> bool:
    if (number := ir.scalar_of(mask)) is not None:
        return not number if mask.dtype == ir.BOOL else number <= _MEANT_TO_HIDE
    if mask.node is None or depth == _DEEPEST:
        return False
    if isinstance(mask.op, ir.Where):
        return all(_seems_hiding(x, depth + 1) for x in mask.node.operands[1:])
    is_passed_on = isinstance(mask.op, ir.Add | ir.Min | ir.Reshape | ir.Slice) or (
        isinstance(mask.op, ir.Cast) and mask.node.operands[0].dtype in ir.FLOATS
    )
    return is_passed_on and any(_seems_hiding(x, depth + 1) for x in mask.node.operands)


def _outside_replaces(inner: Sequence[Value], outer: Sequence[Sequence[Value]]) -> bool | None:
    """Whether the scores outside the limits are dropped. None if only some are."""
    deciding = [own[-1] for own in outer]  # the gate, or else the mask
    if deciding[0].dtype != ir.BOOL:
        return False
    if all(ir.scalar_of(x) is False for x in deciding):
        return True
    is_gated_alike = len(inner) == 2 and all(gate is inner[1] for gate in deciding)
    return False if is_gated_alike else None


def _as_fill(mask: Value) -> Value:
    return ir.constant([[[[-math.inf]]]], ir.F32) if mask.dtype == ir.BOOL else mask


def _without_needless(masks: Sequence[Value]) -> Sequence[Value]:
    """Without a gate that is always open, and then without a mask that changes nothing."""
    while masks and ir.scalar_of(masks[-1]) == (masks[-1].dtype == ir.BOOL):
        masks = masks[:-1]
    return masks
