"""Lets a kernel write its result straight into the Concat that it is a part of, so that nothing is copied.

Seen from its axis, a Concat's result is some wide rows, and each part is a stretch of every row. A part that is
*placed* has no memory of its own. Its kernel stores to that stretch, and any other kernel that reads it finds it there.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Node, Value, dims
from netkiln.plan.fusion import FUSIBLE, MOST_FUSED_PARTS, Fusion, is_weight
from netkiln.plan.template import Template
from netkiln.plan.terms import Index
from netkiln.plan.views import is_alias
from netkiln.plan.windows import Axis

_NARROWEST_BYTES = 32
"""Counting a narrow element as the float32 that it is computed from. Less would leave its kernel's vectors part empty,
which costs more than the copy."""


class Place(NamedTuple):
    """Where a part lies in the value that it is joined into."""

    joined: Value
    rows: Dim
    width: Dim
    """Of the part's stretch, in elements."""
    pitch: Dim
    """The width of a whole row."""
    start: Dim

    def index_in_joined(self, index: Index) -> Index:
        if self.rows == 1:
            return index + self.start
        row, column = index.divmod(self.width)
        return row * self.pitch + column + self.start

    def within(self, outer: Place | None) -> Place:
        """The same place in the value that `joined` lies in, if both have the same rows. Nests then stay shallow."""
        if outer is None or (outer.rows, outer.width) != (self.rows, self.pitch):
            return self
        return outer._replace(width=self.width, start=outer.start + self.start)

    def axes_in_joined(self, axes: Sequence[Axis]) -> tuple[Axis, ...] | None:
        """A template's axes over the part, with the strides that they have in the joined value.

        The first axes must run through all the part's rows. Whatever else the template does then stays within a row.
        """
        moved, remaining = [], self.rows * self.width
        for axis in axes:
            if remaining == self.width or (axis.is_plain and axis.extent == 1):
                moved.append(axis)
                continue
            rows_apart = dims.divide_exactly(axis.stride, self.width)
            if rows_apart is None or axis.places is None or axis.places * axis.stride != remaining:
                return None
            moved.append(axis._replace(stride=rows_apart * self.pitch))
            remaining = axis.stride
        return tuple(moved) if remaining == self.width else None


class Joins:
    """The places of the parts of a graph's stored Concats."""

    def __init__(self) -> None:
        self.places: dict[Value, Place] = {}
        self.filled: set[tuple[Node, Value]] = set()
        """Each Concat with each of its operands that is placed in it."""

    def nested_places(self, value: Value) -> list[Place]:
        """The value's place, then that of the value that it is joined into, and so on. Empty if it is not placed."""
        places = []
        while value in self.places:
            places.append(self.places[value])
            value = places[-1].joined
        return places

    def buffer_of(self, value: Value) -> Value:
        """The value in whose memory this one lies."""
        places = self.nested_places(value)
        return places[-1].joined if places else value


def choose_places(graph: ir.Graph, fusion: Fusion) -> Joins:
    concats = [x for x in graph.nodes if isinstance(x.op, ir.Concat) and x.output in fusion.stored]
    concats = [node for node in concats if not is_weight(node.output)]
    joins = Joins()
    if not concats:
        return joins

    facts = _Facts(graph, fusion)
    for node in reversed(concats):  # an outer Concat first, since its place bears on those of an inner one's parts
        assert isinstance(node.op, ir.Concat)
        joined, axis = node.output, node.output.axis(node.op.axis)
        rows, pitch = dims.product(joined.shape[:axis]), dims.product(joined.shape[axis:])
        widths = [dims.product(part.shape[axis:]) for part in node.operands]
        roots = [fusion.root(facts.before_reshapes(part)) for part in node.operands]
        appearances = Counter(roots)
        starts = itertools.accumulate(widths, initial=0)
        for part, root, width, start in zip(node.operands, roots, widths, starts, strict=False):
            place = Place(joined, rows, width, pitch, start).within(joins.places.get(joined))
            is_free = appearances[root] == 1 and root not in joins.places
            if is_free and facts.allows(root, [place, *joins.nested_places(place.joined)]):
                joins.places[root] = place
                joins.filled.add((node, part))
    return joins


class _Facts:
    """What decides whether a value may be placed."""

    def __init__(self, graph: ir.Graph, fusion: Fusion) -> None:
        self._fusion = fusion
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._defined_at = {symbol: self._positions[node] for node in graph.nodes for symbol in node.defines}
        self._exposed = {fusion.root(value) for value in (*graph.inputs.values(), *graph.outputs.values())}
        """The values that something other than a kernel's loads and stores deals in, which must be dense."""
        self._template_readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if isinstance(node.op, Template):
                self._template_readers[fusion.root(node.operands[0])].append(node)
                others = (x for slot, x in enumerate(node.operands) if slot not in (0, *node.op.stand_in_slots))
                self._exposed.update(map(fusion.root, others))
            elif not isinstance(node.op, FUSIBLE):
                self._exposed.update(map(fusion.root, (*node.operands, *node.outputs)))

    def before_reshapes(self, part: Value) -> Value:
        while part not in self._fusion.stored and part.node is not None and is_alias(part.node):
            part = part.node.operands[0]
        return part

    def allows(self, root: Value, places: Sequence[Place]) -> bool:
        """`places` has the one on offer, and then those that it would lie within."""
        if root not in self._fusion.stored or root in self._exposed or is_weight(root) or root.node is None:
            return False
        place = places[0]
        if root.size != place.rows * place.width or root.size == 0 or root.dtype == ir.STRING:
            return False
        if place.rows != 1 and dims.low(place.width) * max(root.dtype.itemsize, 4) < _NARROWEST_BYTES:
            return False
        # The joined value's memory is taken when its first part is computed, so its size must be known by then.
        symbols = ir.symbols_of(size for each in places for size in each.joined.shape)
        if any(self._defined_at.get(symbol, -1) > self._positions[root.node] for symbol in symbols):
            return False
        return self._can_write(root, places) and all(_can_read(x, places) for x in self._template_readers[root])

    def _can_write(self, root: Value, places: Sequence[Place]) -> bool:
        if root not in self._fusion.templates:
            return True
        template = self._fusion.templates[root].op
        assert isinstance(template, Template)
        # A template stores whole vectors along its last coordinate, so that must not straddle two rows.
        fits = (x.rows == 1 or dims.divide_exactly(x.width, template.extents[-1]) is not None for x in places)
        return template.takes_epilogue and all(fits)


def _can_read(node: Node, places: Sequence[Place]) -> bool:
    assert isinstance(node.op, Template)
    return reading_from_places(node.op, places) is not None


def reading_from_places(template: Template, places: Sequence[Place]) -> Template | None:
    """The template for a first input that has these nested places."""
    for place in places:
        if (moved := template.reading_from(place)) is None:
            return None
        template = moved
    return template


class GrowingConcats:
    """Builds a Concat on an earlier one that has all its parts but the last, or all but the first.

    Each layer of a DenseNet joins the results of all the layers before it. Built so, each Concat has two parts, and is
    placed in the next one. Nothing is then copied, where otherwise each result would be copied for every later layer.
    """

    def __init__(self) -> None:
        self._built: dict[tuple[object, ...], Value] = {}

    def note(self, op: ir.Concat, parts: Sequence[Value], joined: Value) -> None:
        self._built[self._key(op, parts)] = joined

    def from_earlier(self, op: ir.Concat, parts: Sequence[Value]) -> Value | None:
        if len(parts) <= MOST_FUSED_PARTS:
            return None
        if (earlier := self._built.get(self._key(op, parts[:-1]))) is not None:
            return op(earlier, parts[-1])
        if (earlier := self._built.get(self._key(op, parts[1:]))) is not None:
            return op(parts[0], earlier)
        return None

    @staticmethod
    def _key(op: ir.Concat, parts: Sequence[Value]) -> tuple[object, ...]:
        return ir.current_builder(), op, *parts  # what one branch has built, no other can use


def with_slices_rejoined(op: ir.Concat, parts: Sequence[Value]) -> Value | None:
    """The Concat with a value in place of neighbouring parts that are its two halves. None if it has no such parts.

    YOLO splits a layer's result and joins both halves to others. That layer can then write straight into the Concat.
    """
    rejoined = [parts[0]]
    for part in parts[1:]:
        whole = _whole_of(rejoined[-1], part, part.axis(op.axis))
        rejoined[-1:] = [rejoined[-1], part] if whole is None else [whole]
    return None if len(rejoined) == len(parts) else op(*rejoined)


def _whole_of(first: Value, second: Value, axis: int) -> Value | None:
    """The value that the two are the start and the rest of, along the axis, if there is one."""
    if first.node is None or second.node is None or first.node.inputs != second.node.inputs:
        return None
    if not isinstance(first.op, ir.Slice) or not isinstance(second.op, ir.Slice):
        return None
    whole = first.node.operands[0]
    if any(whole.axis(op.axis) != axis or op.step != 1 for op in (first.op, second.op)):
        return None
    length = whole.shape[axis]
    starts = first.op.span(length)[0], second.op.span(length)[0]
    return whole if starts == (0, first.shape[axis]) and first.shape[axis] + second.shape[axis] == length else None
