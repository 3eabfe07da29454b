"""Code for forests of decision trees.

The walks are scalar and interleaved, since vector gathers are no faster than the loads that they replace. Each row's
leaves are combined in the order of the trees, so neither the threads nor the other rows change its answer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.values import I32, I64, U32, Int, Ptr, Ty, Val, least, most
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.trees.plan import UNCHECKED_STEPS, WALKERS, TreeWalk
from netkiln.plan.template import Scheduled


def emit_tree_walk(e: Evaluator, kernel: Scheduled, p: TreeWalk) -> None:
    k, forest, totals = e.k, _Forest(e, p), _Totals(e, kernel, p)
    first_unit, last_unit = e.rows
    start, stop = k.int(first_unit) * WALKERS, k.int(least(last_unit * WALKERS, e.dim(p.rows)))
    whole = stop & -WALKERS
    totals.clear(start, stop)

    with k.loop(start, whole, p.block_rows) as block:  # these rows stay in L2
        block_end = least(block + p.block_rows, whole)
        with k.loop(p.trees) as tree:  # this tree stays in L1
            root, depth = forest.root(tree), forest.depth(tree)
            with k.loop(block, block_end, WALKERS) as row:
                keys = forest.keys_of(row)
                rows = [keys + walker * forest.columns for walker in range(WALKERS)]
                for walker, leaf in enumerate(forest.walk([root] * WALKERS, rows, depth)):
                    totals.add(row + walker, [leaf])

    # Too few rows are left for the walkers, so they share one row and take a tree each.
    with k.loop(whole, stop) as row, k.loop(0, p.trees, WALKERS) as tree:
        group = [tree + walker for walker in range(WALKERS)]
        depths: list[Int] = [forest.depth(each) for each in group]
        roots = [forest.root(each) for each in group]
        totals.add(row, forest.walk(roots, [forest.keys_of(row)] * WALKERS, functools.reduce(most, depths)))


class _Record(NamedTuple):
    """The addresses of a node's fields, as `TreeWalk` describes them."""

    feature: Ptr
    onward: Ptr
    low: Ptr
    span: Ptr


class _Forest:
    def __init__(self, e: Evaluator, p: TreeWalk) -> None:
        # With a known number of columns, the walkers' rows are constant distances from one register.
        self.columns = p.columns if isinstance(p.columns, int) else e.dim(p.columns)
        self.e, self.is_deep = e, p.depth > UNCHECKED_STEPS
        self.key = Ty("u", 8 * p.dtype.itemsize)

    def keys_of(self, row: Val) -> Ptr:
        return self.e.buffer(0, self.key) + row * self.columns

    def root(self, tree: Val) -> Val:
        return self.e.buffer(2, U32)[tree]

    def depth(self, tree: Val) -> Val:
        return self.e.buffer(3, I32)[tree].to(I64)

    def record(self, position: Val) -> _Record:
        word = self.e.buffer(1, I64) + position.to(I64)
        low = (word + 2).of(self.key)  # the words between belong to the node's sibling
        span = low + 1 if self.key == U32 else (word + 4).of(self.key)
        return _Record(word.of(U32), word.of(U32) + 1, low, span)

    def walk(self, roots: Sequence[Val], rows: Sequence[Ptr], depth: Int) -> list[Val]:
        """Takes each row from its root to a leaf, and gives what the leaves hold."""
        k = self.e.k
        walkers = [k.var(root) for root in roots]

        def step() -> None:
            for walker, keys in zip(walkers, rows, strict=True):
                node = self.record(walker.get())
                passes = keys[node.feature.load().to(I64)] - node.low.load() < node.span.load()
                walker.set(node.onward.load() + passes.to(U32))

        with k.loop(least(depth, UNCHECKED_STEPS)):
            step()
        if self.is_deep:
            with k.when(depth > UNCHECKED_STEPS), k.forever():
                step()
                spans = [self.record(walker.get()).span.load() for walker in walkers]
                k.leave(functools.reduce(Val.__or__, spans) == 0)
        return [self.record(walker.get()).low.load() for walker in walkers]


class _Totals:
    """The output, in which each row's leaves are combined."""

    def __init__(self, e: Evaluator, kernel: Scheduled, p: TreeWalk) -> None:
        self.e, self.p, self.element = e, p, scalar.storage_type(p.dtype)
        self.output = e.buffer(kernel.store.slot, self.element)

    def clear(self, start: Val, stop: Val) -> None:
        with self.e.k.loop(start * self.p.targets, stop * self.p.targets) as at:
            self.output[at] = self.e.literal(ir.identity_of(self.p.combine, self.p.dtype), self.p.dtype)

    def add(self, row: Val, leaves: Sequence[Val]) -> None:
        e, p = self.e, self.p
        if p.targets == 1:
            values = [leaf.bits_as(self.element) for leaf in leaves]
            self.output[row] = functools.reduce(self._combined, values, self.output[row])
            return
        for leaf in leaves:
            number = leaf.to(I64)
            first = 0 if p.width == p.targets else e.buffer(5, I32)[number].to(I64)
            self._add_run(self.output + (row * p.targets + first), e.buffer(4, self.element) + number * p.width)

    def _add_run(self, totals: Ptr, values: Ptr) -> None:
        """Whole vectors, then ever shorter ones for the rest. Masked stores are slow on some CPUs."""

        def add_vector(at: Int, lanes: int) -> None:
            (totals + at).store(self._combined((totals + at).load(lanes), (values + at).load(lanes)))

        k, lanes = self.e.k, self.e.k.target.lanes
        done = self.p.width // lanes * lanes
        if done:
            with k.loop(0, done, lanes) as at:
                add_vector(at, lanes)
        while lanes := lanes // 2:
            if done + lanes <= self.p.width:
                add_vector(done, lanes)
                done += lanes

    def _combined(self, total: Val, value: Val) -> Val:
        dtype = self.p.dtype
        return scalar.apply_map(ir.combining_map(self.p.combine, dtype), [dtype, dtype], [total, value])
