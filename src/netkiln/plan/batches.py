"""Runs stretches of a network on a few samples at a time, so that a large batch stays in cache as a small one does."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from netkiln.ir import Dim, Node, Value, dims
from netkiln.plan.chain import Chain
from netkiln.plan.launch import THREADS, Batches, launch_of
from netkiln.plan.lines import accesses_of, keeps_to_samples, mixed_values
from netkiln.plan.runs import Block

_SHARE_OF_OWN_CACHE, _SHARE_OF_SHARED_CACHE = 0.5, 0.25
"""How much of the caches the values of the samples may fill. Weights stream through the rest."""
_TRAFFIC_PER_WEIGHT_BYTE = 0.5
"""The weights are read again for every few samples, so those must move this many bytes for each of theirs."""


def with_batches(block: Block) -> list[Node]:
    samples = block.estimates.batch
    if samples == 1 or not block.is_outermost:
        return block.nodes
    groups = []
    for run in block.runs(lambda node: _divides(node, samples)):
        for positions in _independent_stretches(block.nodes, run, samples):
            positions = _worthwhile_part(block, positions)
            if len(positions) > 1 and (node := _batches(block, positions, samples)):
                groups.append((positions, node))
    return block.replaced(groups)


def _divides(node: Node, samples: Dim) -> bool:
    """Whether each sample has its own rows of the launch, which write that sample's part of the results."""
    kernel = launch_of(node).kernel
    rows = kernel.samples if isinstance(kernel, Chain) else kernel.work.rows.extent
    writes = (access.parts for access in accesses_of(node) if access.writes)
    return keeps_to_samples(rows, samples) and all(keeps_to_samples(parts, samples) for parts in writes)


def _independent_stretches(nodes: Sequence[Node], run: range, samples: Dim) -> Iterator[range]:
    """The run, cut before each launch in which a sample reads what an earlier launch wrote for another."""
    start, written = run.start, set[Value]()
    for position in run:
        node = nodes[position]
        mixed = mixed_values(node, samples)
        if not mixed.isdisjoint(node.outputs):  # it reads all of a value that it writes a part of, so it stands alone
            yield range(start, position)
            start, written = position + 1, set()
            continue
        if not mixed.isdisjoint(written):
            yield range(start, position)
            start, written = position, set()
        written.update(node.outputs)
    yield range(start, run.stop)


def _traffic(block: Block, node: Node) -> tuple[float, int]:
    """The bytes of values that a launch touches for each sample, and the bytes of its weights."""
    estimates, touched = block.estimates, (*node.operands, *node.outputs)
    values = sum(estimates.bytes(x) for x in touched if not x.is_constant)
    # A table that is looked up in is not read whole.
    weights = 0 if launch_of(node).checks else sum(estimates.bytes(x) for x in touched if x.is_constant)
    return values / max(estimates.size(estimates.batch), 1), weights


def _worthwhile_part(block: Block, positions: range) -> range:
    """Without the launches at its end that are mostly weights, as the last layers of an image network are."""
    balances = (
        values - weights * _TRAFFIC_PER_WEIGHT_BYTE
        for values, weights in (_traffic(block, block.nodes[at]) for at in positions)
    )
    totals = list(itertools.accumulate(balances, initial=0.0))
    return positions[: totals.index(max(totals))]


def _batches(block: Block, positions: range, samples: Dim) -> Node | None:
    members = block.nodes[positions.start : positions.stop]
    written = dict.fromkeys(value for node in members for value in node.outputs)
    private = [value for value in written if block.is_private(value, positions)]
    if not private:
        return None

    # As many samples as fit the cache at the launch that touches the most.
    busiest = max(members, key=lambda node: _traffic(block, node)[0])
    touched = (x for x in (*busiest.operands, *busiest.outputs) if not x.is_constant)
    sample_bytes = dims.floordiv(sum(x.size * x.dtype.itemsize for x in touched), samples)
    room = int(_SHARE_OF_SHARED_CACHE * block.caches.shared) + THREADS * int(_SHARE_OF_OWN_CACHE * block.caches.own)
    at_once = dims.floordiv(room, sample_bytes) + 1
    if isinstance(samples, int) and dims.low(dims.substitute(at_once, {THREADS: 1})) >= samples:
        return None

    inputs = dict.fromkeys(value for node in members for value in node.operands if value not in written)
    outputs = (value for value in written if not block.is_private(value, positions))
    return Node(Batches(tuple(members), samples, at_once), tuple(inputs), tuple(outputs), members[0].origin)
