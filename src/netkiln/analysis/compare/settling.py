"""Turns the alignment's matches into pairs, by looking at what the tensors hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from netkiln.analysis.compare.alignment import Match
from netkiln.analysis.compare.layouts import laid_out_like
from netkiln.analysis.compare.wiring import Wiring
from netkiln.analysis.distance import distance
from netkiln.ir import Array, Value

_VANISHING = 10
"""A difference has vanished if the next tensors differ this many times less."""


class Twin(NamedTuple):
    """The expected side's tensor for one of ours."""

    value: Value
    content: Array
    """In our layout."""
    error: float


def settle(
    matches: Sequence[Match], ours: Wiring, got: Mapping[Value, Array], wanted: Mapping[Value, Array], tolerance: float
) -> dict[Value, Twin]:
    """A twin for one tensor of each match, but for the guesses that prove wrong."""
    twins: dict[Value, Twin] = {}
    for match in reversed(matches):
        options = itertools.product(reversed(match.ours), reversed(match.theirs))
        x, twin = min(((x, _twin(got[x], y, wanted[y])) for x, y in options), key=lambda pair: pair[1].error)
        # A scale that a converter has moved across a tensor changes that tensor, and none after it. A fault goes on.
        may_be_moved = match.is_guess and twin.error > tolerance
        if may_be_moved or twin.content.shape != got[x].shape:
            later = [twins[y].error for y in _next_paired(x, ours, twins)]
            if later and math.isfinite(max(later)) and max(later) * _VANISHING < twin.error:
                continue
        twins[x] = twin
    return dict(sorted(twins.items(), key=lambda pair: ours.positions[pair[0]]))


def _twin(got: Array, value: Value, wanted: Array) -> Twin:
    content = laid_out_like(got, wanted)
    return Twin(value, content, distance(got, content))


def _next_paired(start: Value, ours: Wiring, twins: Mapping[Value, Twin]) -> list[Value]:
    seen, pending = set(), list(ours.readers[start])
    for value in pending:
        if value not in seen and value not in twins:
            pending += ours.readers[value]
        seen.add(value)
    return [value for value in seen if value in twins]
