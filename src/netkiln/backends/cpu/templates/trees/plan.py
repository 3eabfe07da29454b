"""The template for forests of decision trees.

A forest is data, not code, so its size does not change the kernel. Every test is brought into one form that needs no
jump: floats become integer keys in the same order, with NaN above infinity, and a row passes if
`key - low < span` in unsigned arithmetic. That wraps round, so NaN can join either end of the number line.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Dim, DType, Value, dims
from netkiln.ops.trees import Forest, node_heights
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import Template

WALKERS = 8
"""How many walks are interleaved. Each step waits for two loads in a row, and the other walks fill that time."""

UNCHECKED_STEPS = 8
"""Up to this depth, going on costs less than asking whether every walker has reached its leaf."""

_BLOCK_BYTES = 64 << 10
_MOST_BLOCK_ROWS = 1024
_CYCLES_PER_STEP = 2


class TreeWalk(Template, abstract=True):
    """Its inputs are the rows' keys, the records, each tree's root and depth, and the leaves' values and starts.

    A node's record has four fields: `feature`, `onward`, `low` and `span`. The records of a branch's two children
    take turns, a 64-bit word at a time, so the next position is `onward` plus 0 or 1. A leaf has a span of 0 and leads
    to itself. Its `low` is its number or, if there is only one target, the bits of its value.
    """

    dtype: DType
    rows: Dim
    columns: Dim
    trees: int
    depth: int
    targets: int
    width: int
    combine: Literal["sum", "min", "max"]

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.rows, self.targets

    @property
    def total_dtype(self) -> DType:
        return self.dtype

    @property
    def block_rows(self) -> int:
        """How many rows go down one tree before the next is read. Their keys and totals stay in L2."""
        row_bytes = (dims.high(self.columns) + self.targets) * self.dtype.itemsize
        return int(np.clip(_BLOCK_BYTES // row_bytes, 8 * WALKERS, _MOST_BLOCK_ROWS)) // WALKERS * WALKERS

    @property
    def work(self) -> Work:
        """Each of its rows is as many of the table's as there are walkers."""
        ticks = self.rows * self.trees * (self.depth * _CYCLES_PER_STEP + self.width)
        return Work(ticks, Cut(dims.ceildiv(self.rows, WALKERS), least=self.block_rows // WALKERS))


class _Trees(NamedTuple):
    """The tables of a `Forest`."""

    roots: Array
    features: Array
    bounds: Array
    nan_passes: Array
    children: Array
    values: Array
    starts: Array


def claim_forest(op: Forest, x: Value, *tables: Value) -> Value | None:
    if not all(table.is_constant for table in tables):
        return None
    trees = _Trees(*(table.constant() for table in tables))
    if not _is_sound(trees, op):
        return None
    needed = int(trees.features.max()) + 1
    ir.require_at_most(needed, x.shape[1], "the trees test {0} features, but the rows have {1}")
    used, renumbered = np.unique(trees.features, return_inverse=True)
    if 2 * len(used) < needed:  # keys are made only for the columns that matter
        x, trees = ir.take(x, used, 1), trees._replace(features=renumbered)
    else:
        x = x[:, :needed]

    count = len(trees.roots)
    trees = _with_whole_groups(_with_separate_nan_tests(trees), op)
    depths = node_heights(trees.children, len(trees.values))[trees.roots]
    records, positions = _records(trees, op.targets)
    width = trees.values.shape[1]
    walk = TreeWalk(x.dtype, x.shape[0], x.shape[1], count, int(depths.max()), op.targets, width, op.combine)
    leaves = (trees.values, trees.starts) if op.targets > 1 else ()
    return walk(_keys(x), records, positions, depths, *leaves)


def _is_sound(trees: _Trees, op: Forest) -> bool:
    """The kernel checks no index, so any doubtful table is left to the expansion, which does."""
    leaves, width = trees.values.shape
    nodes = np.concatenate([trees.roots, trees.children.ravel()])
    if min(nodes.min(), trees.features.min(), trees.starts.min()) < 0 or nodes.max() >= len(trees.children) + leaves:
        return False
    fits_targets = int(trees.starts.max()) + width <= op.targets
    return fits_targets and int(node_heights(trees.children, leaves)[trees.roots].max()) <= op.depth


def _keys(x: Value) -> Value:
    """Integers that are ordered as the floats are. Both zeros give 0, and every NaN lies above infinity."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    magnitude = ir.Bitcast(signed)(x) & int(np.iinfo(signed).max)
    return ir.where(x < 0, -magnitude, magnitude)


def _with_separate_nan_tests(trees: _Trees) -> _Trees:
    """One range of keys cannot hold NaN and an interval that is closed at both ends, so a second branch tests NaN."""
    low, high = trees.bounds.T
    (split,) = np.nonzero(trees.nan_passes & (-np.inf < low) & (low <= high) & (high < np.inf))
    branches, added = len(trees.children), len(split)
    roots, children = (np.where(nodes < branches, nodes, nodes + added) for nodes in (trees.roots, trees.children))
    children = np.concatenate([children, children[split]])
    children[split, 0] = branches + np.arange(added)
    nan_passes = np.concatenate([trees.nan_passes, np.ones(added, bool)])
    nan_passes[split] = False
    no_number = np.full((added, 2), np.nan, trees.bounds.dtype)
    features, bounds = (
        np.concatenate([trees.features, trees.features[split]]),
        np.concatenate([trees.bounds, no_number]),
    )
    return trees._replace(roots=roots, features=features, bounds=bounds, nan_passes=nan_passes, children=children)


def _with_whole_groups(trees: _Trees, op: Forest) -> _Trees:
    """Adds trees of one leaf that changes nothing, until there is a tree for each walker."""
    neutral = np.full_like(trees.values[:1], ir.identity_of(op.combine, trees.values.dtype))
    roots = np.pad(
        trees.roots, (0, -len(trees.roots) % WALKERS), constant_values=len(trees.children) + len(trees.values)
    )
    return trees._replace(
        roots=roots, values=np.concatenate([trees.values, neutral]), starts=np.pad(trees.starts, (0, 1))
    )


def _key_ranges(bounds: Array, nan_passes: Array) -> tuple[Array, Array]:
    """Each branch's `low` and `span`."""
    signed = np.dtype(f"i{bounds.itemsize}")
    last_nan, no_float = np.iinfo(signed).max, np.iinfo(signed).min
    first_nan = np.array(np.inf, bounds.dtype).view(signed) + 1
    magnitudes = bounds.view(signed) & last_nan
    low, high = np.where(bounds < 0, -magnitudes, magnitudes).T

    is_empty, has_no_top = ~(bounds[:, 0] <= bounds[:, 1]), bounds[:, 1] == np.inf
    # A range that holds no number still needs a span, since a span of 0 marks a leaf.
    low[is_empty] = high[is_empty] = no_float
    high[nan_passes & has_no_top & ~is_empty] = last_nan
    low[nan_passes & (~has_no_top | is_empty)] = first_nan
    return low, high - low + 1


def _records(trees: _Trees, targets: int) -> tuple[Array, Array]:
    """The records as 64-bit words, and the position of each root's."""
    branches, leaves = len(trees.children), len(trees.values)
    low, span = _key_ranges(trees.bounds, trees.nan_passes)
    contents = trees.values[:, 0].view(low.dtype) if targets == 1 else np.arange(leaves, dtype=low.dtype)
    tests = np.stack([np.concatenate([low, contents]), np.pad(span, (0, leaves))], 1).view(np.int64)

    # A record is copied to wherever its node is a child or a root, so shared subtrees need no special case.
    nodes = np.concatenate([trees.children.ravel(), trees.roots])
    words = 1 + tests.shape[1]
    pair, side = np.divmod(np.arange(len(nodes)), 2)
    positions = 2 * words * pair + side
    onward = np.where(nodes < branches, 2 * words * nodes.astype(np.int64), positions)
    links = np.stack([np.pad(trees.features, (0, leaves))[nodes], onward], 1).astype(np.uint32).view(np.int64)
    records = np.concatenate([links, tests[nodes]], 1).reshape(-1, 2, words).swapaxes(1, 2)
    return records.ravel(), positions[2 * branches :].astype(np.uint32)
