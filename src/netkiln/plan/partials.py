"""Shares a long reduction with few results between threads.

It is cut into blocks of a fixed size, whatever the number of threads, so that number never changes an answer. One
kernel reduces each block, a second combines the blocks' results, and the kernel that wanted the reduction loads it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from netkiln.ir import Dim, DType, dims
from netkiln.plan.estimates import likeliest
from netkiln.plan.loops import Loops, is_streaming, loop_kernel
from netkiln.plan.terms import ZERO, Apply, Clipped, Load, Reduced, Scalar, Store, Var, flat_index, substitute

NewBuffer = Callable[[DType, Dim], int]
"""Makes a buffer of so many elements, and gives its slot."""

_BLOCK_ELEMENTS = 16384
_BLOCK_ROWS = 1024
"""For a reduction down columns, each step of which takes a vector or more."""
_ENOUGH_RESULTS = 32
_ENOUGH_ROWS = 4
"""A kernel that goes on to write whole rows, as a norm does, is cut only for very few: its rows stay in cache."""


def with_partial_reductions(kernel: Loops, new_buffer: NewBuffer) -> list[Loops]:
    """Kernels that, run in turn, do the work of this one."""
    before, store = list[Loops](), kernel.store
    if not any(isinstance(term, Reduced) for term in store.walk()):
        return [kernel]
    tried = set[Reduced]()
    while term := next((x for x in _reductions(store.value) if x not in tried), None):
        tried.add(term)
        only_reduces = term.variables == set(kernel.nest) and len(dims.symbols_of([kernel.units])) <= 1
        has_few_units = likeliest(kernel.units) < _ENOUGH_RESULTS if only_reduces else _has_few_long_rows(kernel, term)
        if not has_few_units or not term.variables <= set(kernel.nest) or term.can_fail:
            continue
        free = tuple(var for var in kernel.nest if var in term.variables)
        # Every use must get the same number, so one under a condition, which cannot move, keeps them all in place.
        if term in _replaced(store.value, term, Load(term.dtype, 0, ZERO)).walk():
            continue
        if stages := _stages(term, free, new_buffer):
            before += stages
            total = Load(term.dtype, stages[-1].store.slot, flat_index(free))
            store = Store(store.slot, store.index, _replaced(store.value, term, total))
    return [*before, loop_kernel(kernel.nest, store)] if before else [kernel]


def _has_few_long_rows(kernel: Loops, term: Reduced) -> bool:
    return dims.high(kernel.units) < _ENOUGH_ROWS and all(isinstance(var.extent, int) for var in term.over)


def _reductions(root: Scalar) -> list[Reduced]:
    """Those that no condition guards, each after any that it uses."""
    found: list[Reduced] = []

    @functools.cache
    def visit(term: Scalar) -> None:
        for operand in term.operands if isinstance(term, Apply) else [term.body] if isinstance(term, Reduced) else []:
            visit(operand)
        if isinstance(term, Reduced):
            found.append(term)

    visit(root)
    return found


def _replaced(root: Scalar, old: Reduced, new: Scalar) -> Scalar:
    @functools.cache
    def visit(term: Scalar) -> Scalar:
        if term is old:
            return new
        if isinstance(term, Apply):
            return Apply(term.dtype, term.op, tuple(map(visit, term.operands)))
        return Reduced(term.dtype, term.kind, term.over, visit(term.body)) if isinstance(term, Reduced) else term

    return visit(root)


def _stages(term: Reduced, free: tuple[Var, ...], new_buffer: NewBuffer) -> list[Loops]:
    """The two kernels that store a reduction's results, or none if it is short."""
    down_columns = bool(free) and is_streaming(term, free[-1])
    size = _BLOCK_ROWS if down_columns else _BLOCK_ELEMENTS
    if dims.high(dims.product(var.extent for var in term.over)) <= 2 * size:
        return []
    # The innermost loops that fit in a block stay whole, the next is cut, and those round it number blocks too.
    at = len(term.over) - 1
    while (extent := dims.high(term.over[at].extent)) <= size and at > 0:
        at, size = at - 1, size // max(extent, 1)
    outer, cut, inner = term.over[:at], term.over[at], term.over[at + 1 :]
    unused = 1 + max(var.number for var in term.walk() if isinstance(var, Var))
    block = Var(unused, dims.ceildiv(cut.extent, size))
    within = Clipped(unused + 1, size, block.index * -size + cut.extent)
    body = substitute(term.body, {cut: block.index * size + within.index}, lambda loops: loops)
    if block not in body.variables:
        return []

    blocks = (*outer, block)
    nest, results = (*blocks, *free), dims.product(var.extent for var in free)
    partials = new_buffer(term.dtype, dims.product(var.extent for var in blocks) * results)
    store = Store(partials, flat_index(nest), Reduced(term.dtype, term.kind, (within, *inner), body))
    first = Loops(nest[:-1], nest[-1:], store) if down_columns else Loops(nest, (), store)
    total = Reduced(term.dtype, term.kind, blocks, Load(term.dtype, partials, flat_index(nest)))
    return [first, loop_kernel(free, Store(new_buffer(term.dtype, results), flat_index(free), total))]
