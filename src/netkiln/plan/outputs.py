"""Which of a graph's outputs each node serves, so that a run which wants only some of them can skip the other nodes."""

from collections import defaultdict
from collections.abc import Iterator

from netkiln import ir
from netkiln.plan.inputs import entry_symbols
from netkiln.plan.launch import Launch, with_members

OutputSet = int
"""Some of a graph's outputs, as one bit for each, by their positions."""


def conditions_of(graph: ir.Graph) -> dict[ir.Node, list[OutputSet]]:
    """For each node that a run may skip, sets of outputs: it must run if every set holds one that is wanted."""
    everything = (1 << len(graph.outputs)) - 1
    if len(graph.outputs) < 2:
        return {}
    definers = _definers(graph)
    defined_by: defaultdict[ir.Node, list[ir.Symbol]] = defaultdict(list)
    for symbol, node in definers.items():
        defined_by[node].append(symbol)
    wanted_by: defaultdict[object, OutputSet] = defaultdict(int)  # for each value and symbol
    for position, y in enumerate(graph.outputs.values()):
        for part in (y, *ir.symbols_of(y.shape)):
            wanted_by[part] |= 1 << position

    served: dict[ir.Node, OutputSet] = {}
    size_checks = []
    for node in reversed(graph.nodes):
        if isinstance(node.op, ir.Check) and not node.op.assumed:
            size_checks.append(node)
            continue
        outputs = 0
        for part in (*node.outputs, *defined_by[node]):
            outputs |= wanted_by[part]
        # What only checks data or an assumption may guard anything that follows it, so it always runs.
        served[node] = outputs or everything
        for part in _used_by(node):
            wanted_by[part] |= served[node]

    conditions = {node: {outputs} for node, outputs in served.items()}
    # A check of sizes guards only nodes that use all of those sizes, so it runs whenever they are all computed.
    for node in size_checks:
        conditions[node] = {served[definers[symbol]] for symbol in node.op.symbols if symbol in definers}
    return {node: sorted(sets - {everything}) for node, sets in conditions.items() if sets - {everything}}


def _definers(graph: ir.Graph) -> dict[ir.Symbol, ir.Node]:
    """The node that gives each size that depends on data."""
    on_entry = entry_symbols(graph)
    definers: dict[ir.Symbol, ir.Node] = {}
    for node in graph.nodes:
        for symbol in ir.symbols_of(dim for y in node.outputs for dim in y.shape) - on_entry:
            definers.setdefault(symbol, node)
    return definers


def _used_by(node: ir.Node) -> Iterator[ir.Value | ir.Symbol]:
    yield from node.operands
    if isinstance(node.op, Launch):
        yield from node.outputs  # it may read the parts that earlier launches have put there
    for part in with_members([node, *(inner for body in node.op.bodies() for inner in body.walk())]):
        yield from part.op.kernel.symbols if isinstance(part.op, Launch) else part.op.symbols
        yield from ir.symbols_of(dim for value in (*part.operands, *part.outputs) for dim in value.shape)
