"""Follows a value back to stored ones, giving the scalar expression for one of its elements."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence

import numpy as np

from netkiln import ir
from netkiln.ir import Dim, Value
from netkiln.plan import terms, views
from netkiln.plan.fusion import Fusion
from netkiln.plan.joins import Joins
from netkiln.plan.terms import ZERO, Index, Scalar, Var, flatten
from netkiln.plan.views import Indices


def element_type(value: Value) -> ir.DType:
    return ir.I64 if value.dtype == ir.STRING else value.dtype


def expanding_builder() -> ir.Builder:
    """A builder that holds only primitives, for a template that traces a part of its operator for itself."""
    return ir.Builder(transform=lambda node: node.op.lower(node.inputs, node.compute) if node.op.expand else None)


class Tracer:
    """Traces the values of one kernel, numbering its buffers, loop variables and checks."""

    def __init__(self, fusion: Fusion, first_slots: Sequence[Value], joins: Joins | None = None) -> None:
        self._fusion, self._joins = fusion, joins or Joins()
        self.buffers = [self._joins.buffer_of(fusion.root(value)) for value in first_slots]
        """The value in each slot."""
        self._slots = {value: slot for slot, value in reversed(list(enumerate(self.buffers)))}
        self.given: dict[Value, Scalar] = {}
        """Values that a template supplies."""
        self.nodes: dict[ir.Node, None] = {}
        """Those whose work the kernel does."""
        self.checks: dict[ir.Node, int] = {}
        """Those whose indices it checks, with the numbers of their checks."""
        self._numbers = itertools.count()
        self._traced: dict[tuple[Value, Indices], Scalar] = {}

    def variables(self, shape: Sequence[Dim]) -> tuple[Var, ...]:
        return tuple(Var(next(self._numbers), size) for size in shape)

    def slot(self, value: Value) -> int:
        if value not in self._slots:
            self._slots[value] = len(self.buffers)
            self.buffers.append(value)
        return self._slots[value]

    def locate(self, value: Value, flat: Index) -> tuple[Value, Index]:
        """The buffer that holds an element of a stored value, and its index there."""
        buffer = self._fusion.root(value)
        for place in self._joins.nested_places(buffer):
            buffer, flat = place.joined, place.index_in_joined(flat)
        return buffer, flat

    def lookup(self, node: ir.Node, position: Scalar, extent: Dim) -> Index:
        """A number from the data as an index along an axis. The kernel checks it, unless it is known to be in range."""
        if (known := _as_index(position, self.buffers)) is not None and known.is_within(extent):
            return known
        if isinstance(position, terms.Load) and (table := self.buffers[position.slot]).is_constant:
            numbers = table.constant()
            if numbers.min() >= 0 and numbers.max() < ir.dims.low(extent):
                return Index.of(terms.Lookup(position, extent, terms.UNCHECKED))
        return Index.of(terms.Lookup(position, extent, self.checks.setdefault(node, len(self.checks))))

    def read(self, value: Value, indices: Indices) -> Scalar:
        """An element of an operand: loaded if the value is stored, else computed in place."""
        if value in self.given:
            return self.given[value]
        if isinstance(value.op, ir.Constant) and value.size == 1 and value.dtype != ir.STRING:
            return terms.Literal(value.dtype, value.op.array.tobytes())
        if value.size == 0:
            return terms.Literal(element_type(value), bytes(element_type(value).itemsize))
        if value in self._fusion.stored:
            buffer, index = self.locate(value, flatten(indices, value.shape))
            return terms.Load(element_type(value), self.slot(buffer), index)
        if (value, indices) not in self._traced:
            self._traced[value, indices] = self.compute(value, indices)
        return self._traced[value, indices]

    def compute(self, value: Value, indices: Indices) -> Scalar:
        """An element from its node's operands."""
        node, dtype = value.node, element_type(value)
        assert node is not None
        self.nodes[node] = None
        operands = node.operands
        match node.op:
            case ir.Map() as op:
                read = (self.read(x, views.broadcast_indices(indices, value.shape, x.shape)) for x in operands)
                return terms.Apply(dtype, op, tuple(read))
            case ir.Iota():
                return terms.Position(dtype, indices[0])
            case ir.Dims(elements):
                choices = [terms.Position(ir.I64, ZERO + element) for element in elements]
                chosen = _pieces(flatten(indices, value.shape), [1] * len(elements), choices)
                return chosen if dtype == ir.I64 else terms.Apply(dtype, ir.Cast(dtype), (chosen,))
            case ir.Pad(pads):
                inner = tuple(index + -before for index, (before, _) in zip(indices, pads, strict=True))
                result, fill = self.read(operands[0], inner), self.read(operands[1], ())
                for index, size, pad in reversed(list(zip(inner, operands[0].shape, pads, strict=True))):
                    result = result if pad == (0, 0) else _inside(index, size, result, fill)
                return result
            case ir.Concat(axis):
                axis = value.axis(axis)
                sizes = [x.shape[axis] for x in operands]
                starts = zip(operands, itertools.accumulate(sizes, initial=0), strict=False)
                parts = [self.read(x, views.replaced(indices, axis, indices[axis] + -start)) for x, start in starts]
                return _pieces(indices[axis], sizes, parts)
            case ir.Gather(axis):
                source, positions = operands
                axis = source.axis(axis)
                after = axis + positions.rank
                index = self.lookup(node, self.read(positions, indices[axis:after]), source.shape[axis])
                if source.size == 0:  # nothing to load, but the index must still be checked
                    nothing = self.read(source, ())
                    return terms.Inside(dtype, index, 0, nothing, nothing)
                return self.read(source, (*indices[:axis], index, *indices[after:]))
            case ir.Reduce(kind, axes, keep_dims):
                source = operands[0]
                axes = source.axes(axes)
                over = self.variables([source.shape[axis] for axis in axes])
                inner_indices = iter(var.index for var in over)
                kept = iter(index for axis, index in enumerate(indices) if not keep_dims or axis not in axes)
                at = tuple(next(inner_indices if axis in axes else kept) for axis in range(source.rank))
                return terms.Reduced(dtype, kind, tuple(var for var in over if var.extent != 1), self.read(source, at))
        return self.read(operands[0], views.source_indices(node, indices))


def _as_index(position: Scalar, buffers: Sequence[Value], reach: int = 12) -> Index | None:
    """The position as an index, if it is a sum of counts and of checked indices. Its range is then known."""
    match position:
        case terms.Position(ir.I64, index):
            return index
        case terms.Literal(ir.I64, content):
            return ZERO + int.from_bytes(content, sys.byteorder, signed=True)
        case terms.Load(ir.I64, slot, index) if buffers[slot].is_constant:
            numbers = buffers[slot].constant().ravel()  # counts of fixed sizes have been folded into constants
            steps = np.diff(numbers)
            if steps.size and 0 < steps[0] <= ir.dims.MAX_SYMBOL and (steps == steps[0]).all():
                return index * int(steps[0]) + int(numbers[0])
        case terms.Apply(ir.I64, ir.Add() | ir.Mul() as combine, operands) if reach:
            a, b = (_as_index(x, buffers, reach - 1) for x in operands)
            if a is None or b is None:
                return None
            if isinstance(combine, ir.Add):
                return a + b
            # A factor of 0 would drop an index, and its check with it.
            return a * b.offset if not b.items and b.offset != 0 else None
    return None


def _inside(index: Index, extent: Dim, then: Scalar, otherwise: Scalar) -> Scalar:
    if index.is_within(extent):
        return then
    least, most = index.span
    if ir.dims.proves_at_most(extent, least) or ir.dims.proves_at_most(most, -1):
        return otherwise
    return terms.Inside(then.dtype, index, extent, then, otherwise)


def _pieces(index: Index, sizes: Sequence[Dim], parts: Sequence[Scalar]) -> Scalar:
    """The part that the index falls in, when they are laid end to end."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    boundary = sum(sizes[:half])
    first, second = _pieces(index, sizes[:half], parts[:half]), _pieces(index + -boundary, sizes[half:], parts[half:])
    return _inside(index, boundary, first, second)
