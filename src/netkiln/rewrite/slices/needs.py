"""Finds, from the outputs backwards, the values of which only one cut is ever read."""

from __future__ import annotations

from collections.abc import Mapping

from netkiln import ir
from netkiln.ir import Graph, Node, Value, dims
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.ops.quantization import BlockMatMul, IntegerMatMul
from netkiln.rewrite.slices.cuts import Cut, operand_cuts

_PRODUCTS = (ir.MatMul, IntegerMatMul, BlockMatMul, Attention, GatedAttention)


def narrow_slices(graph: Graph) -> dict[Node, Cut]:
    """The nodes that keep at most three quarters of a computed value, between bounds that are known on entry."""
    known = ir.symbols_of(dim for x in graph.inputs.values() for dim in x.type.dims())
    found = {}
    for node in graph.walk():
        if not isinstance(node.op, ir.Slice | ir.Gather) or node.operands[0].is_constant:
            continue
        if (cut := _cut_made_by(node)) is None:
            continue
        bounds = [bound for bound in (cut.start, cut.stop) if bound is not None]
        if ir.symbols_of(bounds) <= known and 0 < 4 * _most_kept(cut) <= 3 * dims.high(cut.size):
            found[node] = cut
    return found


def _most_kept(cut: Cut) -> float:
    most = dims.high(cut.span[1])
    if isinstance(cut.start, int) and isinstance(cut.stop, int) and (cut.start < 0) == (cut.stop < 0):
        return min(most, cut.stop - cut.start)
    return most


def _cut_made_by(node: Node) -> Cut | None:
    assert isinstance(node.op, ir.Slice | ir.Gather)
    x = node.operands[0]
    axis = x.axis(node.op.axis)
    size = x.shape[axis]
    if isinstance(node.op, ir.Slice):
        return Cut(axis, size, node.op.start, node.op.stop) if node.op.step == 1 else None
    if node.operands[1].size != 1 or not (indices := node.operands[1].known_dims()):
        return None
    # The cut is empty if the index is out of range, so a Gather from it fails as it did before.
    if indices[0] in (-1, size - 1):
        return Cut(axis, size, -1, None)
    if indices[0] == 0 or (isinstance(indices[0], int) and -dims.low(size) <= indices[0] < dims.low(size)):
        return Cut(axis, size, indices[0], indices[0] + 1)
    return None


class Needs:
    """What a graph needs of its values, if these slices move."""

    def __init__(self, graph: Graph, slices: Mapping[Node, Cut]) -> None:
        self.narrowed: dict[Value, Cut] = {}
        """The values that are computed only in part."""
        self.operands: dict[Node, dict[int, Cut]] = {}
        """For the nodes that compute those, the cuts of their operands by position."""
        self.results: dict[Graph, dict[int, Cut]] = {}
        """The same for the results of branches."""
        self.slices: dict[Node, Cut] = {}
        """The slices that move, since no later one passes through them."""
        self.saves_work: set[Value] = set()
        """The narrowed values that follow from a narrowed product."""
        self._graph, self._candidates = graph, slices
        self._wanted: dict[Value, Cut | None] = {}  # None stands for the whole
        self._read_by_narrowed: set[Value] = set()
        self._visit(graph, {})
        self._note_savings(graph)

    def _want(self, value: Value, cut: Cut | None) -> None:
        if self._wanted.setdefault(value, cut) != cut:
            self._wanted[value] = None

    def _visit(self, graph: Graph, result_cuts: dict[int, Cut]) -> None:
        self.results[graph] = result_cuts
        for position, y in enumerate(graph.outputs.values()):
            self._want(y, result_cuts.get(position))
        for node in reversed(graph.nodes):
            if isinstance(node.op, ir.If):
                self._visit_branches(node)
            elif isinstance(node.op, ir.Loop):
                self._visit(node.op.body, {})
            cuts = self._cuts_read_by(node)
            for position, x in enumerate(node.inputs):
                if x is not None:
                    self._want(x, cuts.get(position))

    def _cuts_read_by(self, node: Node) -> dict[int, Cut]:
        wanted = self._wanted.get(node.outputs[0]) if node.outputs else None
        if wanted is not None and (cuts := operand_cuts(node, wanted)) is not None:
            self.narrowed[node.output], self.operands[node] = wanted, cuts
            self._read_by_narrowed.update(node.operands)
            return cuts
        if node in self._candidates:
            self.slices[node] = self._candidates[node]
            return {0: self.slices[node]}
        return {}

    def _visit_branches(self, node: Node) -> None:
        cuts = {}
        for position, y in enumerate(node.outputs):
            cut = self._wanted.get(y)
            if cut is not None and not cut.is_merged and (cut.size not in node.defines or self._is_only_sliced(y, cut)):
                self.narrowed[y] = cuts[position] = cut
        for branch in node.op.bodies():
            results = list(branch.outputs.values())
            self._visit(branch, {at: cut._replace(size=results[at].shape[cut.axis]) for at, cut in cuts.items()})

    def _is_only_sliced(self, value: Value, cut: Cut) -> bool:
        """Where branches differ in a size, only the whole value tells it. So nothing else may ask for it."""
        is_asked_for = any(cut.size in node.op.symbols for node in self._graph.walk())
        return not is_asked_for and value not in self._read_by_narrowed

    def _note_savings(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.op, ir.If | ir.Loop):
                for body in node.op.bodies():
                    self._note_savings(body)
                    results = list(body.outputs.values())
                    saving = (at for at in self.results[body] if results[at] in self.saves_work)
                    self.saves_work.update(node.outputs[at] for at in saving)
            elif node in self.operands and (
                isinstance(node.op, _PRODUCTS) or not self.saves_work.isdisjoint(node.operands)
            ):
                self.saves_work.add(node.output)
