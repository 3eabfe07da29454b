"""The generic kernel: a nest of loops round one store, with as few and as long loops as its indices allow."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from netkiln.ir import Dim, dims
from netkiln.ir.records import computed_once, record
from netkiln.plan.regions import Cut, Need, Work, needs_of_store
from netkiln.plan.template import StoringKernel
from netkiln.plan.terms import (
    ZERO,
    Apply,
    Index,
    Load,
    Lookup,
    Quotient,
    Reduced,
    Remainder,
    Store,
    Term,
    Var,
    remembered,
    substitute,
)
from netkiln.plan.windows import Axis

_STRETCH = 64
"""How much of a long loop one column of the work covers: whole lines of cache, and whole vectors on any target."""
_TRANSPOSED_STRETCH = 16
_SHORT_REDUCTION = 4
SHORT_STRIDE = 4
"""Elements that lie no further apart are moved as whole vectors, and shuffled."""
_TICKS_PER_ROW = 8


@record
class Loops(StoringKernel):
    """Vectors run along the last inner loop. With no inner loop they run along the reductions instead."""

    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    store: Store

    @property
    def nest(self) -> tuple[Var, ...]:
        return self.outer + self.inner

    @computed_once
    def _reductions(self) -> list[Reduced]:
        return [term for term in self.store.walk() if isinstance(term, Reduced)]

    @property
    def reduces_each_row(self) -> bool:
        """Whether a reduction is found once for a run of the inner loops, which must therefore not be cut."""
        return any(term.over and term.variables <= set(self.outer) for term in self._reductions)

    @property
    def reduces_down_columns(self) -> bool:
        """Whether each lane of a vector has a reduction of its own."""
        return not self.reduces_each_row and any(term.over for term in self._reductions)

    @computed_once
    def interleaved(self) -> tuple[Var, ...]:
        """The last loops, if together they are so short that the one round them should fill the vectors."""
        count = next((n for n in (2, 1) if n < len(self.nest) and _is_short(_volume(self.nest[-n:]))), 0)
        if not count or _volume(self.nest) == 0 or not self._may_be_rearranged:
            return ()
        long, *short = own = self.nest[-count - 1 :]
        is_dense = all(self.store.index.stride(var) == _volume(own[at:]) for at, var in enumerate(own, 1))
        is_near = all(_is_short(term.index.stride(long)) for term in self.store.walk() if isinstance(term, Load))
        return tuple(short) if is_dense and is_near and not _is_short(long.extent) else ()

    @computed_once
    def across(self) -> Var | None:
        """An outer loop along which loads are dense that would otherwise gather, as in a transpose."""
        if not self._may_be_rearranged or self.interleaved:
            return None
        *others, last = self.nest
        wide = (var for var in reversed(others) if not _is_short(var.extent))
        return next((var for var in wide if loads_along(self.store, var, last)), None)

    @property
    def looks_up_short_rows(self) -> bool:
        """Whether it copies a few elements a row from where data says, which mostly empty vectors would slow down."""
        value = self.store.value
        if not self.inner or not _is_short(self.inner[-1].extent) or not isinstance(value, Load):
            return False
        return any(isinstance(atom, Lookup) and self.inner[-1] in atom.variables for atom, _ in value.index.items)

    @property
    def _may_be_rearranged(self) -> bool:
        is_dense = len(self.nest) > 1 and self.store.index.stride(self.nest[-1]) == 1
        return is_dense and not self._reductions and not self.looks_up_short_rows

    @property
    def is_one_loop(self) -> bool:
        """Whether it is a single elementwise loop. Each element is then a row of the work."""
        return not self.outer and len(self.inner) == 1 and not self._reductions

    @computed_once
    def stretched(self) -> Var | None:
        """The loop whose stretches are the columns of the work, if there is one."""
        if self.interleaved:
            return self.nest[-len(self.interleaved) - 1]
        if self.across is not None:
            return self.across
        if not self.inner or self.reduces_each_row or self.is_one_loop:
            return None
        return self.inner[-1] if dims.high(self.inner[-1].extent) > self.stretch else None

    @property
    def stretch(self) -> int:
        return _STRETCH if self.across is None else _TRANSPOSED_STRETCH

    @computed_once
    def counted(self) -> tuple[Var, ...]:
        """The loops whose positions are the rows of the work."""
        if self.interleaved:
            return self.nest[: -len(self.interleaved) - 1]
        if self.across is not None:
            return tuple(var for var in self.nest[:-1] if var is not self.across)
        return self.inner if self.is_one_loop else self.outer

    @property
    def units(self) -> Dim:
        """Into how many pieces threads could share it."""
        return _volume(self.outer) * (dims.ceildiv(self.inner[-1].extent, _STRETCH) if self._cuts_inner else 1)

    @property
    def _cuts_inner(self) -> bool:
        return bool(self.inner) and not self.reduces_each_row

    @computed_once
    def work(self) -> Work:
        rows = _volume(self.counted)
        ticks = dims.floordiv(self.flops + 4 * self._count(Load), 8)
        if self.is_one_loop:
            return Work(ticks, Cut(rows, grain=_STRETCH))
        columns = 1 if self.stretched is None else dims.ceildiv(self.stretched.extent, self.stretch)
        # Threads that share a row each pay for starting it, and fetch each other's parts by mistake.
        return Work(ticks + _TICKS_PER_ROW * rows, Cut(rows), Cut(columns, overhead=8 * _TICKS_PER_ROW * rows))

    @computed_once
    def needs(self) -> Sequence[Need]:
        return needs_of_store(self.store, [(var, Axis(var.extent, 0)) for var in self.counted])

    @property
    def sizes(self) -> list[Dim]:
        return [var.extent for var in self.nest]

    @property
    def result_size(self) -> Dim:
        return _volume(self.nest)

    @computed_once
    def flops(self) -> Dim:
        return self._count(Apply)

    def _count(self, kind: type[Term]) -> Dim:
        """How often terms of one kind are evaluated, each once for every position of the loops that it depends on."""
        return sum(_volume(tuple(term.variables)) for term in self.store.walk() if isinstance(term, kind))


def _is_short(distance: Dim | None) -> bool:
    return isinstance(distance, int) and 0 <= distance <= SHORT_STRIDE


def _volume(variables: Sequence[Var]) -> Dim:
    return dims.product(var.extent for var in variables)


def is_streaming(term: Term, var: Var) -> bool:
    """Whether most loads that depend on the variable read consecutive elements as it runs."""
    strides = [load.index.stride(var) for load in term.walk() if isinstance(load, Load) and var in load.variables]
    return 2 * strides.count(1) >= len(strides)


def loads_along(store: Store, across: Var, last: Var) -> list[Load]:
    """The loads that always run, are dense along one variable, and take long strides with the last."""
    found: dict[Load, None] = {}
    pending, seen = [store.value], set()
    while pending:
        if (term := pending.pop()) in seen:
            continue
        seen.add(term)
        if isinstance(term, Apply):
            pending += term.operands
        elif isinstance(term, Load) and term.index.stride(across) == 1 and not term.can_fail:
            stride = term.index.stride(last)
            if stride is not None and dims.high(stride) > SHORT_STRIDE:
                found[term] = None
    return list(found)


@remembered
def loop_kernel(variables: tuple[Var, ...], store: Store) -> Loops:
    """The kernel that makes the store for every position of these loops."""
    nest = tuple(var for var in variables if var.extent != 1)
    while change := _split(store) or _merge(nest, store):
        indices, old, new = change
        respell = functools.partial(_respelled, old=old, new=new)
        nest, store = respell(nest), substitute(store, indices, respell)
    if not nest:
        return Loops((), (), store)

    reductions = [term for term in store.walk() if isinstance(term, Reduced) and term.over]
    if per_row := [term for term in reductions if term.variables <= set(nest[:-1])]:
        # The outer loops are those that such reductions depend on, so that each is found once.
        depth = max((nest.index(var) + 1 for term in per_row for var in term.variables), default=0)
        return Loops(nest[:depth], nest[depth:], store)
    long = [term for term in reductions if dims.high(term.over[-1].extent) > _SHORT_REDUCTION]
    if not all(is_streaming(term, nest[-1]) for term in long):
        return Loops(nest, (), store)  # vectors along the last loop would gather, so they run along the reductions
    return Loops(nest[:-1], nest[-1:], store)


_Change = tuple[dict[Var, Index], tuple[Var, ...], tuple[Var, ...]]
"""The indices that replace some variables, the loops that go, and the loops that come in their place."""


def _respelled(nest: tuple[Var, ...], old: tuple[Var, ...], new: tuple[Var, ...]) -> tuple[Var, ...]:
    """The nest with new loops in place of the old, if it has those."""
    if old[0] not in nest:
        return nest
    at = nest.index(old[0])
    return nest[:at] + new + nest[at + len(old) :]


def _split(store: Store) -> _Change | None:
    """Two loops in place of one, where that makes a division vanish."""
    parts = store.walk()
    for term in parts:
        if isinstance(term, Quotient | Remainder):
            for var, factor in term.dividend.items:
                period = dims.divide_exactly(term.divisor, factor)
                if not isinstance(var, Var) or period is None or period == 1 or dims.low(period) < 0:
                    continue
                if (count := dims.divide_exactly(var.extent, period)) is not None and count not in (0, 1):
                    unused = 1 + max(other.number for other in parts if isinstance(other, Var))
                    outer, inner = Var(var.number, count), Var(unused, period)
                    return {var: outer.index * period + inner.index}, (var,), (outer, inner)
    return None


def _merge(nest: tuple[Var, ...], store: Store) -> _Change | None:
    """One loop in place of two that every index walks as one."""
    parts = store.walk()
    factors = [dict(term.items) for term in parts if isinstance(term, Index)]
    for loops in (nest, *(term.over for term in parts if isinstance(term, Reduced))):
        for outer, inner in itertools.pairwise(loops):
            if all(own.get(outer, 0) == own.get(inner, 0) * inner.extent for own in factors):
                merged = Var(inner.number, outer.extent * inner.extent)
                return {outer: ZERO, inner: merged.index}, (outer, inner), (merged,)
    return None
