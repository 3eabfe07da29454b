"""What planning yields: a graph in which all arithmetic is done by Launch nodes.

Its other nodes are Reshape (the same memory under another shape), Empty, Batches, Check, Require (of a scalar), Size,
If, Loop and Call. A value with `is_constant` has no node there: its `constant()` is stored with the model. Every value
is dense and row-major, and strings are int64 handles.

No element is written twice by different nodes, except that a Scatter first copies and then updates. Several launches
may each fill a part of one value, as those of a Concat do. Each of them then lists that value as an output.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from netkiln import ir
from netkiln.errors import Fault
from netkiln.ir import Dim, Node, Value
from netkiln.plan.regions import Need, Work

THREADS = ir.fresh_symbol("threads")
"""How many threads the run may use. It may decide how work is divided, but never an answer."""


class Kernel:
    """Plain, hashable data from which a back end makes one function.

    The function works on some buffers, which it knows by their numbers, or *slots*.
    """

    @property
    def result_size(self) -> Dim:
        """How many elements it computes. If there are none, it is not called at all."""
        raise NotImplementedError

    @property
    def symbols(self) -> frozenset[ir.Symbol]:
        """All that its sizes depend on."""
        raise NotImplementedError

    @property
    def work(self) -> Work:
        raise NotImplementedError

    @property
    def needs(self) -> Sequence[Need]:
        """One for each way in which it touches a buffer. Any row may touch all of a buffer that has none."""
        return ()

    @property
    def may_overlap(self) -> bool:
        """Whether two threads may compute the same rows at once, since it writes nothing but final results."""
        return True

    @property
    def scratch_bytes(self) -> Dim:
        """The memory that each thread needs for itself."""
        return 0

    @property
    def flops(self) -> Dim:
        return 0

    @property
    def kind(self) -> str:
        """A word for listings and profiles."""
        return type(self).__name__.lower()


class Launch(ir.Op, abstract=True, eq=False):
    """Runs one kernel."""

    kernel: Kernel
    positions: tuple[int, ...]
    """For each of the kernel's slots, the buffer's position among the node's inputs followed by its outputs."""
    origins: tuple[ir.Origin, ...]
    """Every node of the source model whose work is done here."""
    checks: tuple[ir.Origin | None, ...] = ()
    """For each index that the kernel checks, the node of the source model to blame."""
    members: tuple[Node, ...] = ()
    """If the kernel runs others, the launches that would do the same work one after another."""


class Empty(ir.Op, abstract=True):
    """Gives a value that has no elements."""


class Batches(ir.Op, abstract=True, eq=False):
    """Runs some launches for a few samples, then again for the next few, and so on to the end of the batch.

    The rows of every launch, and every value that passes between them, divide into one equal part for each sample.
    """

    members: tuple[Node, ...]
    samples: Dim
    samples_at_once: Dim


def launch_of(node: Node) -> Launch:
    assert isinstance(node.op, Launch)
    return node.op


def buffers_of(node: Node) -> list[Value]:
    """The value in each of the slots of a launch's kernel."""
    values = [*node.operands, *node.outputs]
    return [values[position] for position in launch_of(node).positions]


def faults_of(node: Node) -> list[Fault]:
    """What to report when each of a launch's checks fails."""
    message = "index {0} is out of range for an axis of size {1}"
    return [Fault.at(origin or node.origin, message) for origin in launch_of(node).checks]


def launch_node(
    kernel: Kernel,
    buffers: Sequence[Value],
    written: Collection[Value],
    origins: Iterable[ir.Origin],
    checks: Iterable[ir.Origin | None] = (),
    members: Iterable[Node] = (),
) -> Node:
    """The node that runs a kernel with these values in its slots."""
    inputs = dict.fromkeys(value for value in buffers if value not in written)
    outputs = dict.fromkeys(value for value in buffers if value in written)
    position_of = {value: position for position, value in enumerate([*inputs, *outputs])}
    positions = tuple(position_of[value] for value in buffers)
    op = Launch(kernel, positions, tuple(dict.fromkeys(origins)), tuple(checks), tuple(members))
    return Node(op, tuple(inputs), tuple(outputs), op.origins[0] if op.origins else None)


def members_of(node: Node) -> tuple[Node, ...]:
    return node.op.members if isinstance(node.op, Launch | Batches) else ()


def with_members(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by all its members and theirs."""
    for node in nodes:
        yield node
        yield from with_members(members_of(node))


def single_launches(graph: ir.Graph) -> list[Node]:
    """The launches whose kernels do arithmetic themselves, wherever they stand."""
    return [node for node in with_members(graph.walk()) if isinstance(node.op, Launch) and not node.op.members]
