"""Makes products that share their input into one launch: Q, K and V, or a feed-forward layer's gate and up.

Their rows are the same, and their columns are laid end to end. The threads then meet once, and have more to share.

A launch that needs only what one of those has just computed, in the same rows and columns, joins them too. It runs on
each region straight after, while that is in cache. That is how the product `up` applies the gate in its epilogue, and
how rotary positions, which mix the columns of one head, are applied to Q and K.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Node, Value, dims
from netkiln.ir.records import computed_once, record
from netkiln.plan.launch import Kernel, Launch, buffers_of, launch_node, launch_of
from netkiln.plan.loops import Loops
from netkiln.plan.regions import Cut, Need, Work, equal_parts
from netkiln.plan.runs import Block
from netkiln.plan.template import Scheduled
from netkiln.plan.terms import Load, flat_index
from netkiln.rewrite.state import Append

_MOST_SKIPPED = 6
"""A launch moves up past no more nodes than this, since its result then takes memory for longer."""
_MOST_MEMBERS = 64
_WIDEST_HEAD = 256


class Sibling(NamedTuple):
    """One kernel of a `Together`."""

    kernel: Kernel
    slots: tuple[int, ...]
    """For each of its own slots, that of the whole."""
    first_column: int
    columns: int
    """It works on so many of the product's columns, from the first. Here all of them count single elements."""
    head_size: int = 0
    """If not 0, it is a generic kernel, each of whose rows is so many columns of one of the product's rows."""


@record
class Together(Kernel):
    siblings: tuple[Sibling, ...]
    width: int
    """How many of the products' columns each column of the work covers: whole panels, and whole heads."""

    @property
    def result_size(self) -> Dim:
        return self.siblings[0].kernel.result_size

    @property
    def symbols(self) -> frozenset[ir.Symbol]:
        return frozenset[ir.Symbol]().union(*(sibling.kernel.symbols for sibling in self.siblings))

    @computed_once
    def work(self) -> Work:
        works = [sibling.kernel.work for sibling in self.siblings]
        leader = self.siblings[0].kernel
        assert isinstance(leader, Scheduled)
        rows = works[0].rows._replace(overhead=sum(work.rows.overhead for work in works))
        end = max(sibling.first_column + sibling.columns for sibling in self.siblings)
        least = dims.ceildiv(works[0].columns.least * leader.template.column_width, self.width)
        columns = Cut(math.ceil(end / self.width), least=least, overhead=works[0].columns.overhead)
        return Work(sum(work.ticks for work in works), rows, columns)

    @computed_once
    def needs(self) -> Sequence[Need]:
        return [
            need._replace(slot=sibling.slots[need.slot]) for sibling in self.siblings for need in sibling.kernel.needs
        ]

    @property
    def scratch_bytes(self) -> Dim:
        return dims.maximum(*(sibling.kernel.scratch_bytes for sibling in self.siblings))

    @property
    def flops(self) -> Dim:
        return sum(sibling.kernel.flops for sibling in self.siblings)

    @property
    def kind(self) -> str:
        return self.siblings[0].kernel.kind


class _Member(NamedTuple):
    node: Node
    kernel: Kernel
    leader: Node
    """The product whose columns it works on: itself, or the one whose result it reads."""
    head_size: int = 0


def with_siblings_together(block: Block) -> list[Node]:
    nodes, moved = [], set[Node]()
    for position, node in enumerate(block.nodes):
        if node in moved:
            continue
        members = _gather(block, position, moved) if _product_of(node) else []
        if len(members) > 1:
            moved.update(member.node for member in members)
            node = _launch_together(members)
        nodes.append(node)
    return nodes


def _product_of(node: Node) -> Scheduled | None:
    """The node's kernel, if it may have siblings."""
    if not isinstance(node.op, Launch) or node.op.checks or not isinstance(kernel := node.op.kernel, Scheduled):
        return None
    return kernel if kernel.template.sibling_key is not None else None


def _gather(block: Block, position: int, moved: set[Node]) -> list[_Member]:
    """The product at this position, and the later launches that can run with it."""
    first = block.nodes[position]
    members = [_Member(first, launch_of(first).kernel, first)]
    not_ready: set[Value] = set()
    """What the nodes that are passed over write. Nothing that reads it can move up."""
    skipped = 0
    for later in range(position + 1, len(block.nodes)):
        node = block.nodes[later]
        if node in moved:
            continue
        if skipped > _MOST_SKIPPED or len(members) == _MOST_MEMBERS:
            break
        # Other kinds of node may define or check the sizes that later launches rely on.
        if not isinstance(node.op, Launch | ir.Reshape | Append):
            break
        member = None
        if isinstance(node.op, Launch) and not node.op.checks and not_ready.isdisjoint(_reads(node)):
            member = _as_member(node, members)
        if member is None or not block.share_an_output(first, node):
            not_ready.update(node.outputs)
            skipped += 1
        else:
            members.append(member)
    return members


def _reads(node: Node) -> set[Value]:
    buffers, kernel = buffers_of(node), launch_of(node).kernel
    if not isinstance(kernel, Scheduled | Loops):
        return set(buffers)
    return {buffers[need.slot] for need in kernel.needs if not need.writes}


def _as_member(node: Node, members: Sequence[_Member]) -> _Member | None:
    reads = _reads(node)
    sources = [member for member in members if not reads.isdisjoint(member.node.outputs)]
    if len(sources) > 1 or (sources and sources[0].head_size):
        return None
    first, product = _product_of(members[0].node), _product_of(node)
    assert first is not None
    if product is None:
        return _as_follower(node, sources[0]) if sources else None

    same_input = buffers_of(node)[0] is buffers_of(members[0].node)[0]
    if not same_input or product.template.sibling_key != first.template.sibling_key:
        return None
    if not sources:
        return _Member(node, product, node)
    return _Member(node, product, sources[0].leader) if _reads_same_elements(node, sources[0].node) else None


def _reads_same_elements(reader: Node, writer: Node) -> bool:
    """Whether one product's epilogue reads another's result only at its own coordinates."""
    own, other, (written,) = _product_of(reader), _product_of(writer), writer.outputs
    assert own is not None and other is not None
    buffers = buffers_of(reader)
    if own.coordinates != other.coordinates or written in buffers[: own.store.slot]:
        return False
    loads = [term for term in own.store.walk() if isinstance(term, Load) and buffers[term.slot] is written]
    return all(load.index is other.store.index for load in loads)


def _as_follower(node: Node, source: _Member) -> _Member | None:
    """A generic kernel, if each of its rows reads just one head of one row of a product's result."""
    kernel, product, (written,) = launch_of(node).kernel, _product_of(source.node), source.node.outputs
    assert product is not None
    if not isinstance(kernel, Loops) or not kernel.outer or kernel.counted != kernel.outer:
        return None
    if product.store.index is not flat_index(product.coordinates) or product.result_size != written.size:
        return None  # it is placed in a Concat
    buffers = buffers_of(node)
    load = next(term for term in kernel.store.walk() if isinstance(term, Load) and buffers[term.slot] is written)
    strides = {var: load.index.stride(var) for var in kernel.outer}
    # Its outer loops may run in any order, and must take the product's: a cache has its heads before its tokens.
    outer = sorted(kernel.outer, key=lambda var: -dims.high(strides[var] or 0))
    kernel = Loops(tuple(outer), kernel.inner, kernel.store)
    head_size, columns = strides[outer[-1]], product.template.extents[-1]
    if (
        not isinstance(head_size, int)
        or not 0 < head_size <= _WIDEST_HEAD
        or columns % head_size
        or columns == head_size
    ):
        return None
    heads = kernel.work.rows.extent
    needs = [need for need in kernel.needs if buffers[need.slot] is written]
    if kernel.counted != kernel.outer or any(equal_parts(need.axes, written.size) != (heads, None) for need in needs):
        return None
    return _Member(node, kernel, source.leader, head_size)


def _launch_together(members: Sequence[_Member]) -> Node:
    templates = {x.leader: product.template for x in members if (product := _product_of(x.leader))}
    panel_width = templates[members[0].leader].column_width
    width = math.lcm(panel_width, *(member.head_size for member in members if member.head_size))
    first_columns, end = {}, 0
    for leader, template in templates.items():
        first_columns[leader] = end
        end += math.ceil(int(template.extents[-1]) / width) * width

    slots: dict[Value, int] = {}
    siblings = []
    for node, kernel, leader, head_size in members:
        own_slots = tuple(slots.setdefault(value, len(slots)) for value in buffers_of(node))
        siblings.append(
            Sibling(kernel, own_slots, first_columns[leader], int(templates[leader].extents[-1]), head_size)
        )
    nodes = [member.node for member in members]
    written = {value for node in nodes for value in node.outputs}
    origins = [origin for node in nodes for origin in launch_of(node).origins]
    return launch_node(Together(tuple(siblings), width), list(slots), written, origins, members=nodes)
