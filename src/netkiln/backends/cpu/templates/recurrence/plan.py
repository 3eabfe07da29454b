"""The template for LSTM, GRU and RNN layers, which runs whole sequences inside one kernel.

A step of a small layer takes less time than threads need to meet. So here they never meet: each takes some sequences
in one direction from their first step to their last, and keeps those weights in its own cache.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.micro.floats import FLOATS
from netkiln.backends.cpu.micro.tile import Tile, widest
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.recurrence.cells import Cell, trace_cell
from netkiln.backends.cpu.templates.recurrence.stacked import run_stacked
from netkiln.ir import Dim, Graph, Node, Value, dims
from netkiln.ops.recurrent import Recurrent
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import Template

SUMS_IN_FLIGHT = 8
"""So many vectors of sums keep the multipliers busy. A tile of few rows takes several panels at once to have them."""
MOST_ROWS = 24
"""The sequences that a thread runs side by side."""
_ROWS_WORTH_A_THREAD = 4
_WEIGHT_BYTES_PER_PART = 640 << 10
"""Sharing out the columns of each step pays for the threads' meeting only beyond this, times the parts there are."""


class Recurrence(Template, abstract=True):
    """Gives [directions, steps + states, batch, size]: the hidden state at each step, and then each last state.

    For each direction in turn the inputs are the inputs' share of the gates, the first states, the packed matrices,
    any extra input of the cell, and any lengths.
    """

    tile: Tile
    cell: Cell
    reverses: tuple[bool, ...]
    steps: Dim
    batch: Dim
    size: int
    gates: int
    columns: tuple[int, ...]
    """Of each matrix, padded to whole bundles."""
    has_extra: bool
    has_lengths: bool

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return len(self.reverses), self.steps + len(self.cell.states), self.batch, self.size

    @property
    def work(self) -> Work:
        """The rows are the sequences, and the columns are the directions."""
        weights_bytes = 4 * self.gates * self.size * self.size
        directions = len(self.reverses)
        sequences = Cut(self.batch, least=MOST_ROWS, overhead=directions * self.steps * costs.streaming(weights_bytes))
        return Work(dims.floordiv(self.flops, 2 * self.tile.lanes), sequences, Cut(directions))

    @property
    def state_floats(self) -> int:
        return self.size + -self.size % 16

    @property
    def row_floats(self) -> int:
        """Each sequence keeps in scratch the next product's operand, its states, and each product's result."""
        floats = (1 + len(self.cell.states)) * self.state_floats + sum(self.columns)
        return floats + 16 * (floats % 32 == 0)  # an odd number of lines spreads the rows over the cache's sets

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.row_floats * min(dims.high(self.batch), MOST_ROWS)

    @property
    def flops(self) -> Dim:
        return 2 * len(self.reverses) * self.steps * self.batch * self.gates * self.size * self.size


def bundle_panels(tile: Tile) -> int:
    """How many panels a single row takes at once."""
    return SUMS_IN_FLIGHT // tile.vectors


class TwoLayers(ir.Op, abstract=True):
    """Two like layers, neither of which needs the other, as the directions of a bidirectional one are."""

    first: Recurrent
    second: Recurrent

    def expand(self, *inputs: Value | None) -> list[Value]:
        half = len(inputs) // 2
        return [*self.first.apply(*inputs[:half]), *self.second.apply(*inputs[half:])]


def with_layers_paired(graph: Graph) -> Graph:
    """The graph with a `TwoLayers` for each such pair of nodes. It is only fit to be replayed."""
    if not any(isinstance(node.op, Recurrent) for node in graph.walk()):
        return graph
    nodes: list[Node] = []
    waiting: Node | None = None
    for node in graph.nodes:
        if bodies := {name: with_layers_paired(x) for name, x in node.op.attributes().items() if isinstance(x, Graph)}:
            node = dataclasses.replace(node, op=node.op.replace(**bodies))
        if isinstance(node.op, Recurrent):
            if waiting is not None and (paired := _paired(nodes, waiting, node)):
                nodes, waiting = paired, None
                continue
            waiting = node
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)


def _paired(nodes: list[Node], first: Node, second: Node) -> list[Node] | None:
    """The nodes so far with the pair in the second's place, and with all that needs the first moved after it."""
    assert isinstance(first.op, Recurrent) and isinstance(second.op, Recurrent)
    types = [[None if x is None else x.type for x in node.inputs] for node in (first, second)]
    is_alike = first.op.replace(reverse=False) == second.op.replace(reverse=False) and types[0] == types[1]
    if not is_alike or any(node.compute is not None or node.outputs[0].dtype != ir.F32 for node in (first, second)):
        return None
    at = nodes.index(first)
    before, after, needs_first = nodes[:at], list[Node](), set(first.outputs)
    for node in nodes[at + 1 :]:
        if needs_first.isdisjoint(node.operands):
            before.append(node)
        else:
            after.append(node)
            needs_first.update(node.outputs)
    if not needs_first.isdisjoint(second.operands) or any(node.defines or node.op.has_effect for node in after):
        return None
    pair = TwoLayers(first.op, second.op)
    return [*before, Node(pair, first.inputs + second.inputs, first.outputs + second.outputs, first.origin), *after]


def claim_recurrence(op: Recurrent | TwoLayers, inputs: Sequence[Value | None], target: Target) -> list[Value] | None:
    layers = (op.first, op.second) if isinstance(op, TwoLayers) else (op,)
    count, layer = len(inputs) // len(layers), layers[0]
    # Each direction's x, w, r, bias, lengths, first states and extra input, with None for those that are absent.
    given = [
        [*inputs[at : at + count], *[None] * (6 + layer.state_count - count)] for at in range(0, len(inputs), count)
    ]
    x, _, r, _, lengths, *_, extra = given[0]
    assert x is not None and r is not None
    (steps, batch, _), size = x.shape, r.shape[1]
    if x.dtype != ir.F32 or not isinstance(size, int):
        return None
    parts = len(layers) * max(dims.low(batch) // _ROWS_WORTH_A_THREAD, 1)
    if 4 * layer.gates * size * size > _WEIGHT_BYTES_PER_PART * parts:
        return run_stacked(layers, given) if len(layers) > 1 else None

    tile = FLOATS.tile(target, widest(target))
    widths = [int(matrix.shape[1]) for matrix in layer.matrices(r)]
    columns = tuple(width + -width % (bundle_panels(tile) * tile.columns) for width in widths)
    cell = trace_cell(layer, size, widths, None if extra is None else layer.extra_gates * size)
    reverses, has = tuple(each.reverse for each in layers), (extra is not None, lengths is not None)
    template = Recurrence(tile, cell, reverses, steps, batch, size, layer.gates, columns, *has)
    result = template(*(operand for own in given for operand in _operands(layer, template, *own)))
    last = range(layer.state_count)
    return [y for at in range(len(layers)) for y in (result[at, :steps], *(result[at, steps + n] for n in last))]


def _operands(layer: Recurrent, template: Recurrence, *inputs: Value | None) -> list[Value]:
    x, w, r, bias, lengths, *first, extra = inputs
    assert x is not None and w is not None and r is not None
    sums, size, width = layer.project(x, w, r, bias), template.size, template.tile.columns
    operands = [sums, *layer.first_states(sums, first)]
    for matrix, columns in zip(layer.matrices(r), template.columns, strict=True):
        padded = ir.pad(matrix, [(0, columns - matrix.shape[1])])
        operands.append(padded.reshape(size, columns // width, width).transpose(1, 0, 2))
    operands += [] if extra is None else [extra.reshape(layer.extra_gates * size)]
    return operands + ([] if lengths is None else [layer.checked_lengths(sums, lengths)])
