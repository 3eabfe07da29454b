"""Pairs up the tensors of two graphs: by name, by origin, by their places among those paired, and by their weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from netkiln import ir
from netkiln.analysis.compare.layouts import fits, fits_in_some_order
from netkiln.analysis.compare.weights import constants_gap
from netkiln.analysis.compare.wiring import Wiring, is_foldable, is_view, sources, viewed
from netkiln.ir import Value
from netkiln.ir.maps import Map
from netkiln.ops.activations import Activation

_ALIKE = 0.9
"""The likeness from which two layers count as having the same weights."""
_SAME_CONSTANTS = 1e-4


class Match(NamedTuple):
    """One of our tensors here is one of theirs. Where there are several, only their contents can tell which."""

    ours: Sequence[Value]
    theirs: Sequence[Value]
    is_guess: bool
    """Whether the two may differ even though the models are equivalent."""


def align(ours: Wiring, theirs: Wiring, ends: Mapping[Value, Value]) -> list[Match]:
    """The tensors that both sides have and can watch, in our order. `ends` pairs the inputs and the outputs."""
    alignment = _Alignment(ours, theirs)
    for x, y in ends.items():
        alignment.pair([x], [y])
    for key, may_match in ((_name, _may_match_reordered), (_spelling, _may_match_reordered), (_origin, _may_match)):
        others = _by(key, theirs)
        for shared, x in _by(key, ours).items():
            twin = others.get(shared)
            if twin is not None and ours.is_free(x) and theirs.is_free(twin) and may_match(x, twin):
                is_mistaken = _lies_elsewhere(x, ours, twin, theirs) or _lies_elsewhere(twin, theirs, x, ours)
                if not is_mistaken:
                    alignment.pair([x], [twin])
    for x in ours.values:
        if ours.is_free(x):
            alignment.find_twin(x)
    watchable = [m for m in alignment.matches if m.ours[0] in ours.positions and m.theirs[0] in theirs.positions]
    comparable = [m for m in watchable if m.ours[0] not in ends or _may_match_reordered(m.ours[0], m.theirs[0])]
    return sorted(comparable, key=lambda match: ours.positions[match.ours[-1]])


def _name(value: Value) -> str | None:
    return value.name


def _spelling(value: Value) -> str | None:
    """What is left of a name in a format that allows only identifiers."""
    return value.name and re.sub(r"[\W_]+", "", value.name).lower()


def _origin(value: Value) -> Hashable:
    node = value.node
    return node and node.origin and node.origin.name and (node.origin.name, node.outputs.index(value))


def _by(key: Callable[[Value], Hashable], side: Wiring) -> dict[Hashable, Value]:
    """The last value with each key, since a source node's result is the last that is made for it."""
    return {(found, side.iterations.get(value, ())): value for value in side.values if (found := key(value))}


def _lies_elsewhere(x: Value, ours: Wiring, y: Value, theirs: Wiring) -> bool:
    """Whether the weights show that y only has x's name, as happens when a converter numbers the layers anew."""
    if not ours.products[x]:
        return False
    if viewed(x) in ours.fingerprints and isinstance(viewed(y).op, Activation):
        return True
    own = ours.fingerprints[ours.products[x][-1]]

    def is_among(products: Iterable[Value]) -> bool:
        return any(own.likeness(theirs.fingerprints[product]) >= _ALIKE for product in products)

    return not is_among(theirs.products[y]) and is_among(theirs.fingerprints)


def _same_kind(x: Value, y: Value) -> bool:
    return x.dtype == y.dtype or {x.dtype, y.dtype} <= ir.FLOATS


def _may_match(x: Value, y: Value) -> bool:
    tensors = isinstance(x.type, ir.TensorType) and isinstance(y.type, ir.TensorType)
    return tensors and _same_kind(x, y) and fits(x.shape, y.shape)


def _may_match_reordered(x: Value, y: Value) -> bool:
    return _same_kind(x, y) and fits_in_some_order(x.shape, y.shape)


def _role(value: Value) -> Hashable:
    """The operator, and which of its outputs the value is."""
    return None if value.node is None else (value.node.op.name, value.node.outputs.index(value))


def _place(value: Value, rename: Callable[[Value], Value | None]) -> Hashable:
    # Two moves of one tensor differ only in their fields, and a nameless tensor is a rule's or a reader's own.
    move: Any = value.op if isinstance(value.op, ir.Transpose | ir.Slice) and not value.op.symbols else None
    return _role(value), move, value.name is None, frozenset(map(rename, sources(value)))


class _Alignment:
    def __init__(self, ours: Wiring, theirs: Wiring) -> None:
        self.ours, self.theirs = ours, theirs
        self.matches: list[Match] = []
        self.twins: dict[Value, Value] = {}
        """Of the pairs that have one layout."""
        self.guessed: set[Value] = set()
        self.marked: dict[int, Value] = {}
        """Their tensor with each mark."""
        self.places: defaultdict[Hashable, list[Value]] = defaultdict(list)
        for y in theirs.values:
            self.places[_place(y, lambda x: x)].append(y)

    def pair(self, xs: Sequence[Value], ys: Sequence[Value], is_guess: bool = False) -> None:
        self.matches.append(Match(xs, ys, is_guess))
        self.ours.taken.update(xs)
        self.theirs.taken.update(ys)
        self.guessed.update(xs if is_guess else ())
        x, y = xs[-1], ys[-1]
        if _may_match(x, y) or (x.node is None and x.type == y.type):
            self.twins[x] = y
        mark = self.ours.marks.get(viewed(x), self.theirs.marks.get(viewed(y), len(self.matches)))
        for side, values in ((self.ours, xs), (self.theirs, ys)):
            for value in values:
                side.marks.setdefault(viewed(value), mark)
        self.marked[mark] = viewed(y)

    def find_twin(self, x: Value) -> None:
        in_place = [y for y in self.places[_place(x, self.twins.get)] if self.theirs.is_free(y) and _may_match(x, y)]
        if x in self.ours.fingerprints:
            if (y := self._product_like(x, in_place)) is not None:
                self._pair_products(x, y)
                self._pair_sources(x, y)
        elif candidates := in_place or self._nearby(x):
            y = candidates[0]
            if len(candidates) > 1:
                y = min(candidates, key=lambda y: (x.op != y.op) + constants_gap(x, y))
            is_guess = not in_place or not self.guessed.isdisjoint(sources(x))
            if not (is_guess and is_view(x)):  # two layouts flatten to different orders
                self.pair([x], [y], is_guess)

    def _nearby(self, x: Value) -> list[Value]:
        """Their nodes of x's operator that follow from the same paired tensors, through whatever lies between."""
        marks = self.ours.paired_sources(x)
        if not marks or isinstance(x.op, ir.Reindex | ir.Gather):  # what a move gives depends on the layout
            return []
        found = [
            y
            for y in self.theirs.free_after(self.marked[max(marks)])
            if _role(x) == _role(y) and _may_match_reordered(x, y) and self.theirs.paired_sources(y) == marks
        ]
        if isinstance(x.op, ir.Elementwise | Map):
            # An activation has many spellings, and the steps of one are not those of another.
            direct = [y for y in found if self.ours.reads_only_paired(x) and self.theirs.reads_only_paired(y)]
            found = [y for y in direct if constants_gap(x, y) < _SAME_CONSTANTS]
        return sorted(found, key=self.theirs.positions.__getitem__)

    def _product_like(self, x: Value, in_place: list[Value]) -> Value | None:
        """The product in x's place; or else one with its weights, nearby if there is one; or else any nearby."""
        own, others = self.ours.fingerprints[x], self.theirs.fingerprints

        def likeness(y: Value) -> float:
            return round(own.likeness(others[y]), 4) if y in others else 0  # rounded, so that order settles a tie

        if in_place:
            return max(in_place, key=lambda y: (likeness(y), -constants_gap(x, y)))
        nearby = [y for y in self._nearby(x) if y in others and others[y].shape == own.shape]
        anywhere = [y for y in others if self.theirs.is_free(y) and others[y].shape == own.shape and _same_kind(x, y)]
        # A channel with one weight is like every other.
        for candidates in (nearby, anywhere if own.shape[1] > 1 else []):
            if candidates and likeness(best := max(candidates, key=likeness)) >= _ALIKE:
                return best
        return max(nearby, key=likeness, default=None)

    def _pair_products(self, x: Value, y: Value) -> None:
        """One side may hold in its product the bias or the batch norm that the other applies after it."""
        xs, ys = self.ours.with_foldable(x), self.theirs.with_foldable(y)
        if _spelt(xs) == _spelt(ys):
            self.pair([x], [y])
        elif all(map(self.ours.is_free, xs)) and all(map(self.theirs.is_free, ys)):
            self.pair(xs, ys)
        elif self.theirs.marks.get(ys[-1], -1) != self.ours.marks.get(xs[-1]):
            self.pair([x], [y], is_guess=True)

    def _pair_sources(self, x: Value, y: Value) -> None:
        """What two paired products read is the same, however each side spells the activation that makes it."""
        a, b = (_unpadded(sources(value)[0]) for value in (x, y))
        are_free = self.ours.is_free(a) and self.theirs.is_free(b)
        if are_free and not (is_foldable(a) or is_foldable(b)) and _may_match_reordered(a, b):
            self.pair([a], [b], is_guess=True)


def _spelt(run: Sequence[Value]) -> list[Hashable]:
    return [(_role(value), value.node and len(value.node.operands)) for value in run]


def _unpadded(value: Value) -> Value:
    while isinstance((value := viewed(value)).op, ir.Pad) and sources(value):
        value = sources(value)[0]
    return value
