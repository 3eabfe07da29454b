"""Generates the code for a kernel's dims, indices and scalar expressions, a vector at a time."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.scalar.floats import running_extreme
from netkiln.backends.cpu.llvm.scalar.quantizing import FromByte, ToByte
from netkiln.backends.cpu.llvm.scalar.tables import ByteTable, look_up, table_words
from netkiln.backends.cpu.llvm.values import I32, I64, U64, Int, Ptr, Val, least, most, quotient, select, spaced
from netkiln.backends.cpu.templates.calls import Argument, Call
from netkiln.ir import dims
from netkiln.plan import terms
from netkiln.plan.loops import SHORT_STRIDE, is_streaming
from netkiln.plan.terms import Index, Scalar, Store, Term, Var

_STEPS_PER_PARTIAL_SUM = 512
"""Rounding grows with the number of terms that meet one total, so a long sum is a sum of shorter ones."""
_TOTALS_IN_FLIGHT = 4
_LIGHT_WORK = 8
_LIGHT_MAPS = (
    ir.Add,
    ir.Sub,
    ir.Mul,
    ir.Abs,
    ir.Neg,
    ir.Equal,
    ir.Less,
    ir.Not,
    ir.And,
    ir.Or,
    ir.Where,
    ir.Cast,
    FromByte,
)
_PASSED_TO: dict[ir.DType, tuple[type[ir.Map], ...]] = {
    ir.F32: (ir.Add, ir.Sub, ir.Mul, ir.Div, FromByte),
    ir.I32: (ir.Add, ir.Sub, ir.Mul, FromByte, ToByte),
}
"""The maps whose constant operands are arguments."""
_FRACTION_BITS = 2**23 - 1


class Evaluator(Call):
    """A function in which terms are computed. One that does not depend on the vectorised variable stays a scalar."""

    def __init__(self, k: Function, arguments: list[Argument] | None = None) -> None:
        super().__init__(k, arguments)
        self.known: dict[Term, Int] = {}
        """What has been computed in the enclosing blocks."""
        self.vector: Var | None = None
        self.mask: Val | None = None
        self.width = k.target.lanes
        self._passed_literals: dict[terms.Literal, Val] = {}
        self._origins: dict[int, tuple[ir.Dim, Val]] = {}
        """For each slot, the offset of its first access, and the address there."""

    def on_arrays(self, arrays: Sequence[Ptr]) -> Evaluator:
        """An evaluator in the same function whose slots are these arrays, which need not be known at its entry."""
        other = copy.copy(self)
        other.addresses = {slot: array.address for slot, array in enumerate(arrays)}
        other._origins = {slot: (0, address) for slot, address in other.addresses.items()}
        return other

    @contextmanager
    def scope(self, values: dict[Any, Any] | None = None) -> Iterator[None]:
        """A block of code, in which these terms have these values."""
        outer, self.known = self.known, self.known | (values or {})
        yield
        self.known = outer

    @contextmanager
    def lanes(self, var: Var | None, mask: Val | None, width: int = 0) -> Iterator[None]:
        """A block in which the variable runs along the lanes from its value, and only masked-in lanes are real."""
        outer = self.vector, self.mask, self.width
        self.vector, self.mask, self.width = var, mask, width or self.width
        with self.scope():
            yield
        self.vector, self.mask, self.width = outer

    def vector_loop(self, var: Var, start: Int, stop: Int, is_aligned: bool = False, width: int = 0) -> Iterator[None]:
        """Yields for each copy of the loop's body: one for whole vectors, and one for a masked remainder.

        If the loop `is_aligned`, it starts at a multiple of the width, and stops at one or at the variable's extent.
        """
        k, width = self.k, width or self.k.target.lanes
        remainder = var.extent % width if is_aligned and not isinstance(var, terms.Clipped) else None
        if remainder == 0:
            yield from self.whole_vectors(var, start, stop, width)
            return
        if k.target.has_masks:  # they cost nothing, so one copy serves
            with (
                k.loop(start, stop, width) as at,
                self.scope({var: at}),
                self.lanes(var, k.first_lanes(stop - at, width), width),
            ):
                yield
            return
        end = start + (stop - start & -width)
        if dims.high(var.extent) >= width:
            yield from self.whole_vectors(var, start, end, width)
        # A remainder that is known now makes the mask a constant, and its stores need no branches.
        count = remainder if isinstance(remainder, int) else stop - end
        with k.when(end < stop), self.scope({var: end}), self.lanes(var, k.first_lanes(count, width), width):
            yield

    def whole_vectors(self, var: Var, start: Int, stop: Int, width: int) -> Iterator[None]:
        with self.k.loop(start, stop, width) as at, self.scope({var: at}), self.lanes(var, None, width):
            yield

    def hoist(self, term: Term, is_reached: bool = True) -> None:
        """Compute now whatever parts of the term no variable that is still unbound affects."""
        for part in terms.hoistable(term, self.known, is_reached):
            self.value(part)

    def index(self, index: Index, first_lane: bool = False) -> Int:
        total = self.dim(index.offset)
        for atom, factor in index.items:
            value = self.value(atom)
            if atom is self.vector and not first_lane:
                value = value + self.k.vector(range(self.width), I64)
            total = value * self.dim(factor) + total
        return total

    def value(self, term: Scalar | terms.Atom) -> Val:
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.k.int(self.known[term])

    def _varies(self, term: Term) -> bool:
        return self.vector in term.variables

    def _compute(self, term: Scalar | terms.Atom) -> Int:
        match term:
            case terms.Apply(dtype, ByteTable() as op, (operand,)):
                table = self.pass_table(table_words(op, self.k.target))
                return look_up(table, self.value(operand)).to(scalar.register_type(dtype))
            case terms.Apply(_, op, operands):
                return scalar.apply_map(op, [x.dtype for x in operands], [self._operand(op, x) for x in operands])
            case terms.Load(dtype):
                return scalar.decode(self._load(*self._from_origin(term)), dtype)
            case terms.Literal(dtype, content):
                return self.literal(np.frombuffer(content, dtype), dtype)
            case terms.Position(_, index):
                return self.index(index)
            case terms.Quotient(dividend, divisor):
                return quotient(self.index(dividend), most(self._divisor(divisor), 1))
            case terms.Remainder(dividend, divisor):
                return self.index(dividend) - self.value(terms.Quotient(dividend, divisor)) * self._divisor(divisor)
            case terms.Lookup():
                return self._lookup(term)
            case terms.Inside():
                return self._choose(term)
            case terms.Reduced():
                return self._reduce(term)
        raise AssertionError(f"{term} has no value here")

    def _divisor(self, dim: ir.Dim) -> Int:
        return dim if isinstance(dim, int) else self.dim(dim)  # dividing by a constant is only a multiplication

    def _operand(self, op: ir.Map, term: Scalar) -> Val:
        """A scale or a shift often differs from layer to layer, and no instruction depends on it: it is an argument."""
        if not isinstance(term, terms.Literal) or not isinstance(op, _PASSED_TO.get(term.dtype, ())):
            return self.value(term)
        bits = int(np.frombuffer(term.content, np.int32)[0])
        if isinstance(op, ir.Div) and bits & _FRACTION_BITS == 0:
            return self.value(term)  # dividing by a power of two is a multiplication
        if isinstance(op, ir.Mul) and term.dtype == ir.I32 and abs(bits).bit_count() <= 1:
            return self.value(term)  # and multiplying an integer by one is a shift
        if term not in self._passed_literals:
            word = self.word(bits)
            with self.k.at_entry():
                self._passed_literals[term] = word.to(I32).bits_as(scalar.register_type(term.dtype))
        return self._passed_literals[term]

    def literal(self, number: Any, dtype: ir.DType) -> Val:
        with np.errstate(all="ignore"):
            wide = np.asarray(number, dtype).astype(ir.dtypes.working_type(dtype))
        return self.k.const(wide.item(), scalar.register_type(dtype))

    def element_address(self, access: terms.Load | Store) -> Ptr:
        """Where the first lane's element is."""
        origin, index = self._from_origin(access)
        return origin + self.index(index, first_lane=True)

    def _from_origin(self, access: terms.Load | Store) -> tuple[Ptr, Index]:
        """A place in the access's buffer, and the access's index from there.

        The place's offset is an argument, even if it is 0, so kernels that differ only in a constant index are one.
        """
        element = scalar.storage_type(access.dtype if isinstance(access, terms.Load) else access.value.dtype)
        if access.slot not in self._origins:
            start, offset = self.buffer(access.slot, element), access.index.offset
            word = self.word(offset)
            with self.k.at_entry():
                start += word
            self._origins[access.slot] = offset, start.address
        offset, address = self._origins[access.slot]
        return Ptr(address, element), access.index if offset == 0 else access.index + -offset

    def _load(self, buffer: Ptr, index: Index) -> Val:
        if self.vector is None or not self._varies(index):
            return buffer[self.index(index)]
        k, stride, lanes = self.k, index.stride(self.vector), self.width
        if stride == 1:
            return (buffer + self.index(index, first_lane=True)).load(lanes, self.mask)
        if isinstance(stride, int) and 1 < stride <= SHORT_STRIDE and (self.mask is None or k.target.has_masks):
            return spaced(buffer + self.index(index, first_lane=True), stride, lanes, self.mask)
        if stride is None or dims.high(stride) > 1 or dims.low(stride) < 0:
            return (buffer + self.index(index)).load(lanes, self.mask)
        # A size that may be 1 at run time broadcasts with a stride of 0 or 1.
        result, start = k.var(k.const(0, buffer.element.times(lanes))), buffer + self.index(index, first_lane=True)
        with k.when(self.dim(stride) == 1) as otherwise:
            result.set(start.load(lanes, self.mask))
            otherwise()
            result.set(start.load())
        return result.get()

    def store(self, store: Store) -> None:
        dtype = store.value.dtype
        value = scalar.encode(self.value(store.value), dtype)
        origin, index = self._from_origin(store)
        if self.vector is None:
            origin[self.index(index)] = value
        else:
            dense = self.vector.extent == 1 or index.stride(self.vector) == 1
            (origin + self.index(index, first_lane=dense)).store(value.splat(self.width), self.mask)

    def _live(self, condition: Val) -> Val:
        return condition if self.mask is None or condition.ty.lanes == 1 else condition & self.mask

    def _lookup(self, term: terms.Lookup) -> Val:
        k, position, size = self.k, self.value(term.position), self.dim(term.extent)
        if term.check == terms.UNCHECKED:
            return position
        wrapped = select(position < 0, position + size, position)
        bad = self._live(wrapped.to(U64) >= k.int(size).to(U64))
        with k.when(bad.any()):
            details = self.scratch.of(I64)
            with k.loop(bad.ty.lanes) as lane, k.when(bad.lane(lane)):
                details[0], details[1] = position.lane(lane), size
                k.ret(term.check + 1)
        return wrapped

    def _choose(self, term: terms.Inside) -> Val:
        k = self.k
        inside = self._is_inside(term)
        lanes = self.width if self._varies(term) else 1
        result = k.var(k.const(0, scalar.register_type(term.dtype).times(lanes)))
        for branch, chosen in ((term.then, inside), (term.otherwise, ~inside)):
            live = self._live(chosen)
            mask = self.mask if chosen.ty.lanes == 1 else live
            with k.when(live.any()), self.lanes(self.vector, mask):
                result.set(select(chosen, self.value(branch), result.get()))
        return result.get()

    def _is_inside(self, term: terms.Inside) -> Val:
        k, extent = self.k, self.k.int(self.dim(term.extent))
        if self.vector is None or term.index.stride(self.vector) != 1:
            return k.int(self.index(term.index)).to(U64) < extent.to(U64)
        # The lanes inside are one run. Its ends are small numbers, so far fewer registers compare them.
        first, width = k.int(self.index(term.index, first_lane=True)), self.width
        start, stop = (k.int(least(most(end, 0), width)).to(I32) for end in (-first, extent - first))
        lanes = k.vector(range(width), I32)
        return (lanes >= start) & (lanes < stop)

    def _reduce(self, term: terms.Reduced) -> Val:
        k, dtype = self.k, term.dtype
        op, start = ir.combining_map(term.kind, dtype), self.literal(ir.identity_of(term.kind, dtype), dtype)
        if not term.over:
            return scalar.apply_map(op, [dtype, dtype], [start, self.value(term.body)])
        *outer, last = term.over
        across = self._varies(term)
        along = not across and is_streaming(term.body, last)
        start = start.splat(self.width if across else k.target.lanes if along else 1)
        stretch = _STEPS_PER_PARTIAL_SUM * (k.target.lanes if along else 1)
        is_long = math.prod(dims.high(var.extent) for var in term.over) > stretch

        def combine(a: Val, b: Val) -> Val:
            if dtype in ir.FLOATS and (term.kind == "max" or term.kind == "min"):
                return running_extreme(term.kind, a, b)
            return scalar.apply_map(op, [dtype, dtype], [a, b])

        def add_range(total: Variable, first: Int, stop: Int) -> None:
            if not along:
                with k.loop(first, stop) as at, self.scope({last: at}):
                    total.set(combine(total.get(), self.value(term.body)))
                return
            if _is_worth_widening(term, wide := _TOTALS_IN_FLIGHT * k.target.lanes):
                totals, end = k.var(start.lane(0).splat(wide)), first + (stop - first & -wide)
                for _ in self.whole_vectors(last, first, end, wide):
                    totals.set(combine(totals.get(), self.value(term.body)))
                total.set(combine(total.get(), folded(totals.get(), k.target.lanes, combine)))
                first = end
            for _ in self.vector_loop(last, first, stop, is_aligned=True):
                element = self.value(term.body)
                total.set(combine(total.get(), element if self.mask is None else select(self.mask, element, start)))

        total = k.var(start)
        with ExitStack() as nest:
            nest.enter_context(self.lanes(self.vector, self.mask) if across else self.lanes(None, None))
            for var in outer:
                self.hoist(term.body, not term.may_be_empty)
                nest.enter_context(self.scope({var: nest.enter_context(k.loop(self._count(var)))}))
            self.hoist(term.body, not term.may_be_empty)
            if is_long and term.kind == "sum" and dtype in ir.FLOATS:
                with k.loop(0, self._count(last), stretch) as first:
                    add_range(partial := k.var(start), first, least(first + stretch, self._count(last)))
                    total.set(total.get() + partial.get())
            else:
                add_range(total, 0, self._count(last))
        return folded(total.get(), 1, combine) if along else total.get()

    def _count(self, var: Var) -> Int:
        extent = self.dim(var.extent)
        return least(extent, self.index(var.remaining)) if isinstance(var, terms.Clipped) else extent


def _is_worth_widening(term: terms.Reduced, width: int) -> bool:
    """Whether each step does so little that it would wait for the last one's total."""
    last = term.over[-1]
    work = [part for part in term.body.walk() if isinstance(part, terms.Apply) and last in part.variables]
    is_light = len(work) <= _LIGHT_WORK and all(isinstance(part.op, _LIGHT_MAPS) for part in work)
    return is_light and dims.high(last.extent) >= 2 * width


def folded(totals: Val, lanes: int, combine: Callable[[Val, Val], Val]) -> Val:
    """A vector's halves combined, again and again, until so many lanes are left."""
    while (half := totals.ty.lanes // 2) >= lanes:
        totals = combine(*(totals.shuffle(range(at, at + half)) if half > 1 else totals.lane(at) for at in (0, half)))
    return totals
