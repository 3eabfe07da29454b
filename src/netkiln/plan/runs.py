"""What the passes that group launches know of a planned graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from netkiln import ir
from netkiln.ir import Node, Value
from netkiln.ir.records import computed_once
from netkiln.plan.estimates import Caches, Estimates
from netkiln.plan.launch import Launch
from netkiln.plan.liveness import Liveness
from netkiln.plan.outputs import conditions_of

_EVERY_OUTPUT = -1


class Block:
    """A planned graph, or the body of a branch or a loop."""

    def __init__(self, graph: ir.Graph, caches: Caches, estimates: Estimates, is_outermost: bool) -> None:
        self.graph, self.nodes, self.caches, self.estimates = graph, graph.nodes, caches, estimates
        self.is_outermost = is_outermost

    @computed_once
    def conditions(self) -> dict[Node, list[int]]:
        """Launches that serve different outputs stay apart, so that a run can skip those that it does not need."""
        return conditions_of(self.graph) if self.is_outermost else {}

    def share_an_output(self, first: Node, second: Node) -> bool:
        (own,), (other,) = (self.conditions.get(node, [_EVERY_OUTPUT]) for node in (first, second))
        return bool(own & other)

    @computed_once
    def lifetimes(self) -> dict[Value, tuple[int, int]]:
        return Liveness(self.nodes).lifetimes(self.nodes, self.graph.outputs.values())

    def is_private(self, value: Value, positions: range) -> bool:
        """Whether only the nodes at these positions touch the value."""
        first, last = self.lifetimes[value]
        return first >= positions.start and last < positions.stop

    def runs(self, may_join: Callable[[Node], bool]) -> Iterator[range]:
        """The positions of each run of two or more neighbouring launches that could be grouped."""

        def key(position: int) -> object:
            node = self.nodes[position]
            return self.conditions.get(node, []) if isinstance(node.op, Launch) and may_join(node) else None

        for shared, group in itertools.groupby(range(len(self.nodes)), key):
            positions = list(group)
            if shared is not None and len(positions) > 1:
                yield range(positions[0], positions[-1] + 1)

    def replaced(self, groups: Sequence[tuple[range, Node]]) -> list[Node]:
        """The nodes, with one in place of each of these runs, which are in order."""
        nodes, done = [], 0
        for positions, node in groups:
            nodes += [*self.nodes[done : positions.start], node]
            done = positions.stop
        return nodes + self.nodes[done:]
