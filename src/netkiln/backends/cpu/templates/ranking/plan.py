"""Templates that rank: TopK, sorts, and non-maximum suppression.

They compare *keys*, signed integers that are in the same order as the elements, so one sort serves every type.
"""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.target import Target
from netkiln.ir import Dim, DType, Value, dims
from netkiln.ir.dtypes import working_type
from netkiln.ops.detection import NonMaxSuppression
from netkiln.plan.estimates import likeliest
from netkiln.plan.layout import in_stored_order
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import Template

PLACE_BYTES = 4
_MOST_IN_REGISTERS = 12
_LONGEST_SHORT_LINE = 1024


def key_bytes(dtype: DType) -> int:
    return max(working_type(dtype).itemsize, 4)


def rounded_up(count: Dim, multiple: int) -> Dim:
    return dims.ceildiv(count, multiple) * multiple


class _Ranking(Template, abstract=True):
    """Gives the positions of elements of `dtype`, in the order of their values."""

    lanes: int
    descending: bool
    dtype: DType

    takes_epilogue = False

    @property
    def total_dtype(self) -> DType:
        return ir.I64


class Selection(_Ranking, abstract=True):
    """The start of each line's sorted order.

    A first pass deals the line into groups and finds the best of each. At least `count` elements are as good as the
    `count`th best of those, and few more are, so a second pass collects only such candidates for sorting.
    """

    lines: Dim
    length: Dim
    count: Dim

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.lines, self.count

    @property
    def groups(self) -> Dim:
        """Twice the count gives about 1.4 times the count as candidates. A long line needs four vectors in flight."""
        vectors = dims.minimum(dims.floordiv(self.length, 64 * self.lanes) + 1, 4)
        return dims.maximum(rounded_up(2 * self.count, self.lanes), vectors * self.lanes)

    @property
    def room(self) -> Dim:
        """The most candidates that are held, and a vector's worth that may be read past them."""
        return rounded_up(dims.minimum(self.length, 2 * self.groups + self.lanes) + self.lanes, 16)

    @property
    def work(self) -> Work:
        return Work(self.lines * (self.length + 60 * self.count + 100), Cut(self.lines))

    @property
    def scratch_bytes(self) -> Dim:
        return 2 * self.room * (key_bytes(self.dtype) + PLACE_BYTES)


class ColumnSelection(_Ranking, abstract=True):
    """The first few of each column of [outer, length, inner] in order. Each lane keeps one column's in registers."""

    outer: Dim
    length: Dim
    inner: Dim
    count: int

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.outer, self.count, self.inner

    @property
    def units(self) -> Dim:
        return self.outer * dims.ceildiv(self.inner, self.lanes)

    @property
    def work(self) -> Work:
        return Work(self.units * _insertion_cycles(self.length, self.count), Cut(self.units))


class ShortSelection(_Ranking, abstract=True):
    """The first few of each of many short lines. A vector's worth of lines are turned into columns, in scratch."""

    lines: Dim
    length: int
    count: int

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.lines, self.count

    @property
    def units(self) -> Dim:
        return dims.ceildiv(self.lines, self.lanes)

    @property
    def work(self) -> Work:
        return Work(self.units * _insertion_cycles(self.length, self.count), Cut(self.units))

    @property
    def scratch_bytes(self) -> int:
        return (self.length + self.lanes) * self.lanes * self.dtype.itemsize


def _insertion_cycles(length: Dim, count: int) -> Dim:
    """For a vector of columns."""
    return length * (3 + 2 * count)


def _suits_a_line_to_a_lane(lines: Dim, length: int, count: int, lanes: int) -> bool:
    """`Selection` spends a cycle on an element, but hundreds on each line's two sorts and missed branches."""
    one_by_one = min(max(likeliest(lines), 1), lanes) * (length + 400 + 80 * count)
    return length <= _LONGEST_SHORT_LINE and int(_insertion_cycles(length, count)) < one_by_one


def claim_order(x: Value, axis: int, count: Dim, descending: bool, target: Target) -> Value | None:
    """The indices of the first elements along an axis, in sorted order."""
    if dims.low(x.shape[axis]) > dims.MAX_SYMBOL:
        return None

    def order(x: Value, axis: int) -> Value:
        outer, length, inner = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
        ir.require_at_most(length, dims.MAX_SYMBOL, "an axis of {0} elements is too long to sort")
        few = count if isinstance(count, int) and count <= _MOST_IN_REGISTERS else None
        if few and 2 * dims.high(inner) >= target.lanes:
            columns = ColumnSelection(target.lanes, descending, x.dtype, outer, length, inner, few)
            return columns(x).reshape(*ir.with_size(x.shape, axis, count))
        lines = x.moveaxis(axis, -1)
        if few and isinstance(length, int) and _suits_a_line_to_a_lane(outer * inner, length, few, target.lanes):
            chosen = ShortSelection(target.lanes, descending, x.dtype, outer * inner, length, few)(lines)
        else:
            chosen = Selection(target.lanes, descending, x.dtype, outer * inner, length, count)(lines)
        return chosen.reshape(*lines.shape[:-1], count).moveaxis(-1, axis)

    return in_stored_order(order, x, x.axis(axis))


class Suppression(Template, abstract=True):
    """For each image and class, how many boxes are picked, and then those boxes. The rest of the row is not written.

    The inputs are the boxes, the scores, the overlap and perhaps the least score.
    """

    lanes: int
    centred: bool
    has_least_score: bool
    images: Dim
    classes: Dim
    boxes: Dim
    most: Dim

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.units, 1 + self.most

    @property
    def total_dtype(self) -> DType:
        return ir.I64

    @property
    def candidate_room(self) -> Dim:
        return rounded_up(self.boxes + self.lanes, 16)

    @property
    def picked_room(self) -> Dim:
        return rounded_up(self.most + self.lanes, 16)

    @property
    def units(self) -> Dim:
        return self.images * self.classes

    @property
    def work(self) -> Work:
        return Work(self.units * self.boxes * 4, Cut(self.units))

    @property
    def scratch_bytes(self) -> Dim:
        """Keys and places, twice over for sorting; then the four edges and the area of each picked box."""
        return 4 * (4 * self.candidate_room + 5 * self.picked_room)


def claim_suppression(
    op: NonMaxSuppression, boxes: Value, scores: Value, limit: Value, *thresholds: Value, target: Target
) -> Value | None:
    images, classes, count = scores.shape
    if any(x.dtype != ir.F32 for x in (boxes, scores, *thresholds)) or dims.low(count) > dims.MAX_SYMBOL:
        return None
    groups, most = images * classes, op.most_picks(limit, count)
    template = Suppression(target.lanes, op.centred, len(thresholds) > 1, images, classes, count, most)
    picks = template(boxes, scores, *(x.reshape() for x in thresholds))

    # A mark at the end of each group's rows, summed along the result, tells which group each row belongs to.
    counts, numbers = picks[:, 0], ir.iota(groups)
    ends, total = ir.Prefix("sum", 0)(counts), ir.size_of(counts.sum())
    marks = ir.Scatter("sum")(ir.full([total + 1], 0, ir.I64), ends, ir.full([groups], 1, ir.I64))
    owners = ir.Prefix("sum", 0)(marks)[:total]
    shifts = numbers * (1 + most) + 1 - (ends - counts)  # from a row of the result to its place among the picks
    chosen = ir.take(picks.reshape(picks.size), ir.take(shifts, owners) + ir.iota(total))
    return ir.stack([ir.take(numbers // classes, owners), ir.take(numbers % classes, owners), chosen], 1)
