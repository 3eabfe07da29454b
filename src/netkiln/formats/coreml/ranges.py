"""Finds the default and the range to describe for each input size that may vary.

Core ML prepares a model for its default shapes when it loads it, so the model must be able to run at those.
"""

from __future__ import annotations

import bisect
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Dim, Expr, dims
from netkiln.ops.convolution import Convolution
from netkiln.ops.pooling import Pool

_Sizes: TypeAlias = Mapping[Expr, Dim]

_SMALL = 64
_LONGEST_SCAN = 4096


class Range(NamedTuple):
    least: int
    default: int
    most: int


class _Demands:
    """What a graph needs of its input sizes."""

    def __init__(self, graph: ir.Graph) -> None:
        self.checks = {check for node in graph.nodes for check in _checks_of(node)}
        self.sizes = {size for node in graph.nodes for y in node.outputs for size in y.shape if isinstance(size, Expr)}
        self.inner = [_Demands(body) for node in graph.nodes for body in node.op.bodies()]
        """Those of branches and loops. A run may avoid them, but Core ML prepares them all for the default sizes."""

    def walk(self) -> Iterator[_Demands]:
        yield self
        for inner in self.inner:
            yield from inner.walk()

    def faults(self, sizes: _Sizes, *, only_bounds: bool = False) -> int:
        """How many demands surely fail, whatever the symbols that have no size here may be."""
        checks = (check for check in self.checks if check.relation == "<=" or not only_bounds)
        try:
            failed = sum(check.substitute(sizes).verdict() is False for check in checks)
            return failed + sum(dims.high(dims.substitute(size, sizes)) < 0 for size in self.sizes)
        except (ZeroDivisionError, ModelError):
            return len(self.checks) + len(self.sizes)

    def badness(self, sizes: _Sizes) -> tuple[int, int, int]:
        """Worst first: faults, those in branches and loops, and empty tensors, which Core ML copes with badly."""
        if faults := self.faults(sizes):
            return faults, 0, 0
        inner_faults = sum(demands.faults(sizes) for demands in self.walk() if demands is not self)
        return 0, inner_faults, sum(dims.high(dims.substitute(size, sizes)) == 0 for size in self.sizes)

    def likely_sizes(self) -> list[int]:
        """Small numbers, powers of two, and those in the demands, such as a window's length or a divisor."""
        checks = {check for demands in self.walk() for check in demands.checks}
        named = {abs(n) for check in checks for side in (check.left, check.right) for n in _numbers_in(side)}
        near = {n + step for n in named for step in (0, 1)}
        common = math.lcm(*(n for check in checks for n in _divisors_in(check.left - check.right)))
        powers = (common << n for n in range(31))
        return sorted(n for n in {*range(1, _SMALL + 1), *near, *powers, *(1 << n for n in range(31))} if 0 < n < 2**31)


def _checks_of(node: ir.Node) -> Iterator[ir.Check]:
    if isinstance(node.op, ir.Check):
        yield node.op
    elif isinstance(node.op, Convolution | Pool):
        # netkiln lets a window find no place in a small input, and Core ML does not.
        yield from (ir.Check(1, "<=", size, "") for size in node.output.shape[2:] if isinstance(size, Expr))
    elif isinstance(node.op, ir.Gather):
        table, indices = node.operands
        reach, length = _reach(indices), table.shape[node.op.axis]
        if ir.symbols_of([reach, length]):
            yield ir.Check(reach, "<=", length, "")


def _reach(indices: ir.Value) -> Dim:
    """How long an axis must be for these indices, if they are constants or positions. Otherwise 0."""
    while indices.node and isinstance(indices.op, ir.Reshape | ir.Broadcast | ir.Cast) and not indices.is_constant:
        indices = indices.node.operands[0]
    if indices.is_constant and indices.size:
        return max(int(indices.constant().max()) + 1, -int(indices.constant().min()))
    return indices.op.size if isinstance(indices.op, ir.Iota) else 0


def _parts(size: Dim) -> Iterator[Dim]:
    yield size
    if isinstance(size, dims.Applied):
        for argument in size.args:
            yield from _parts(argument)
    elif isinstance(size, dims.Polynomial):
        for atoms, factor in size.items:
            yield factor
            for atom in atoms:
                yield from _parts(atom)


def _numbers_in(size: Dim) -> Iterator[int]:
    return (part for part in _parts(size) if isinstance(part, int))


def _divisors_in(size: Dim) -> Iterator[int]:
    divisions = (part for part in _parts(size) if isinstance(part, dims.Applied) and part.function == "floordiv")
    return (divisor for division in divisions if isinstance(divisor := division.args[1], int) and divisor)


def ranges_of(graph: ir.Graph, max_size: int) -> dict[Expr, Range]:
    """A range ends at `max_size`, unless the model needs less, or cannot run at a size that small."""
    symbols = sorted(ir.symbols_of(size for x in graph.inputs.values() for size in x.shape), key=dims.sort_key)
    demands, ranges = _Demands(graph), dict[Expr, Range]()
    defaults = _defaults(demands, list(symbols))
    if demands.faults(defaults):
        warnings.warn("no input sizes were found that the model accepts, so Core ML may not load it", stacklevel=2)
    for symbol, default in defaults.items():
        least = _furthest(demands, symbol, default, 1)
        if least == 1 and _is_cache(graph, demands, symbol):
            least = 0
        limit = max_size if default <= max_size else min(2 * default, dims.MAX_SYMBOL)
        ranges[symbol] = Range(least, default, _furthest(demands, symbol, default, limit))
    return ranges


def range_of(size: Dim, ranges: Mapping[Expr, Range]) -> Range:
    """That of a formula, such as a size that must be twice another."""
    least, default, most = (
        int(dims.substitute(size, {symbol: each[end] for symbol, each in ranges.items()})) for end in range(3)
    )
    return Range(max(min(least, default, most), 0), default, min(max(least, default, most), dims.MAX_SYMBOL))


def _defaults(demands: _Demands, symbols: list[Expr]) -> dict[Expr, int]:
    """Starts with one size for all, and then moves each symbol in turn to its smallest best size."""
    candidates = demands.likely_sizes()

    def best(options: Iterator[dict[Expr, int]]) -> dict[Expr, int]:
        scored = []
        for option in options:
            scored.append((demands.badness(option), option))
            if not any(scored[-1][0]):
                break
        return min(scored, key=lambda pair: pair[0])[1]

    chosen = best(dict.fromkeys(symbols, size) for size in candidates)
    for symbol in symbols:
        chosen = best(chosen | {symbol: size} for size in candidates)
    return chosen


def _furthest(demands: _Demands, symbol: Expr, default: int, limit: int) -> int:
    """The size nearest to the limit, on the way there from the default, that the model may accept."""
    step = 1 if limit >= default else -1
    sizes = range(default, limit + step, step)
    # A bound holds up to some size and no further, so bisection finds that. Divisibility needs a scan back from there.
    end = bisect.bisect(sizes, False, key=lambda size: demands.faults({symbol: size}, only_bounds=True) > 0)
    inward = sizes[:end][::-1][:_LONGEST_SCAN]
    return next((size for size in inward if not demands.faults({symbol: size})), inward[-1] if inward else default)


def _is_cache(graph: ir.Graph, demands: _Demands, symbol: Expr) -> bool:
    """Whether something is appended along this size, and the model still answers when it is 0."""
    joins = (node for node in graph.nodes if isinstance(node.op, ir.Concat))
    if not any(x.shape[node.op.attributes()["axis"]] == symbol for node in joins for x in node.operands):
        return False
    answers = (size for y in graph.outputs.values() for size in y.shape)
    return not demands.faults({symbol: 0}) and all(dims.high(dims.substitute(size, {symbol: 0})) for size in answers)
