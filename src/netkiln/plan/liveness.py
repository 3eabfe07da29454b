"""When the memory of each value in a planned graph is in use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from netkiln import ir
from netkiln.ir import Node, Value


class Liveness:
    """A Reshape's output is its input's memory under another shape. The value that owns the memory is its *root*."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._roots: dict[Value, Value] = {}
        for node in nodes:
            if isinstance(node.op, ir.Reshape):
                self._roots[node.output] = self.root(node.operands[0])

    def root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def lifetimes(self, nodes: Sequence[Node], results: Iterable[Value]) -> dict[Value, tuple[int, int]]:
        """For each root, the positions of the first and the last node to touch it. A result outlives the last node.

        A root that no node writes, such as an input, lives from position -1.
        """
        lifetimes: dict[Value, tuple[int, int]] = {}
        for position, node in enumerate(nodes):
            for values, start in ((node.operands, -1), (node.outputs, position)):
                for root in map(self.root, values):
                    lifetimes[root] = (lifetimes[root][0] if root in lifetimes else start), position
        for root in map(self.root, results):
            lifetimes[root] = (lifetimes[root][0] if root in lifetimes else -1), len(nodes)
        return lifetimes

    def deaths(self, nodes: Sequence[Node], results: Iterable[Value]) -> list[list[Value]]:
        """For each node, the roots that are of no more use once it has run."""
        dying: defaultdict[int, list[Value]] = defaultdict(list)
        for root, (_, last) in self.lifetimes(nodes, results).items():
            dying[last].append(root)
        return [dying[position] for position in range(len(nodes))]
