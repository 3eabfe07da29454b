"""Chooses each template's epilogue: the elementwise work that it does on its results before it stores them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container

from netkiln import ir
from netkiln.ir import Node, Value
from netkiln.plan.template import Template
from netkiln.plan.views import is_alias

MAX_DEPTH = 40
"""The longest run of nodes in one kernel, which bounds both the code's size and the tracer's recursion."""


class Recomputed(ir.Map, abstract=True):
    """A map that costs less to compute again in each of its readers than to store, such as one that widens bytes."""


def choose_epilogues(graph: ir.Graph) -> list[list[Node]]:
    """For each template, its node and then those of its epilogue. Only the last one's output is stored."""
    readers = _Readers(graph)
    taken: set[Node] = set()
    runs = []
    # Where two templates meet in one map, as in a residual sum, the later takes it: the earlier's result is ready then.
    for node in reversed(graph.nodes):
        if isinstance(node.op, Template):
            runs.append(_longest_run(node, graph, readers, taken) if node.op.takes_epilogue else [node])
            taken.update(runs[-1])
    return runs


class _Readers(defaultdict[Value, set[int]]):
    """The positions of the nodes that read each value. The graph's outputs are read at a position past the last."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(set)
        for position, node in enumerate(graph.nodes):
            for operand in node.operands:
                self[operand].add(position)
        for output in graph.outputs.values():
            self[output].add(len(graph.nodes))


def _longest_run(template: Node, graph: ir.Graph, readers: _Readers, taken: Container[Node]) -> list[Node]:
    """Follows the template's result through its readers, in the graph's order, for as long as they are elementwise.

    The run may branch, as `x * sigmoid(x)` does. It can end only where a single one of its values is still wanted.
    """
    run, best_length = [template], 1
    still_to_read = {template.output: set(readers[template.output])}
    queue = sorted(readers[template.output])
    while queue and len(run) < MAX_DEPTH:
        position = heapq.heappop(queue)
        if position == len(graph.nodes):
            break
        node = graph.nodes[position]
        if node is run[-1]:  # it reads two of the run's values, and so was queued twice
            continue
        from_run = [x for x in node.operands if x in still_to_read]
        is_elementwise = isinstance(node.op, ir.Map) and all(x.shape == node.output.shape for x in from_run)
        if node in taken or not (is_elementwise or is_alias(node)):
            break

        run.append(node)
        for operand in from_run:
            still_to_read[operand].discard(position)
        still_to_read[node.output] = set(readers[node.output])
        for reader in readers[node.output]:
            heapq.heappush(queue, reader)
        # Ending on a mere reshape would gain nothing.
        is_worth_storing = is_elementwise and not isinstance(node.op, Recomputed)
        if is_worth_storing and sum(map(bool, still_to_read.values())) == 1:
            best_length = len(run)
    return run[:best_length]
