"""Turns a planned graph into the interpreter's program."""

from collections.abc import Collection, Sequence

from netkiln import ir
from netkiln.backends.cpu.kernels import Kernels
from netkiln.backends.cpu.runtime.control import write_branch, write_loop
from netkiln.backends.cpu.runtime.launching import Launcher
from netkiln.backends.cpu.runtime.places import Constants, ElementsOf, Places, StoreWeight
from netkiln.backends.cpu.runtime.program import Buffer, Code, HostCall, Program, Slot
from netkiln.backends.cpu.runtime.table import Table
from netkiln.errors import Fault, UnsupportedError
from netkiln.ir import Node, Value
from netkiln.plan.inputs import entry_symbols, input_sizes
from netkiln.plan.launch import Batches, Empty, Launch
from netkiln.plan.outputs import OutputSet, conditions_of
from netkiln.rewrite.state import Append

_FILLS_ITS_OUTPUTS = (Launch, Batches, Append)
"""These write wherever they are told to. Other nodes choose where their outputs are."""


def build_program(
    graph: ir.Graph,
    kernels: Kernels,
    store: StoreWeight,
    *,
    profile: bool = False,
    elements_of: ElementsOf = Value.constant,
) -> Program:
    """Weights are stored as they are first used."""
    return _Driver(kernels, store, elements_of, profile).program(graph)


def _name(node: Node) -> str | None:
    return None if node.origin is None else str(node.origin)


class _Driver:
    def __init__(self, kernels: Kernels, store: StoreWeight, elements_of: ElementsOf, profile: bool) -> None:
        self.table = Table()
        self.constants = Constants(self.table, store, elements_of)
        self.launcher = Launcher(self.table, kernels, profile)
        self.calls: list[HostCall] = []
        self.conditions: dict[Node, list[OutputSet]] = {}

    def program(self, graph: ir.Graph) -> Program:
        table, self.conditions, on_entry = self.table, conditions_of(graph), entry_symbols(graph)
        provided = [name for name, y in graph.outputs.items() if ir.symbols_of(y.shape) <= on_entry]
        arguments = {name: table.host_register() for name in graph.inputs}
        destinations = {name: table.host_register() for name in provided}
        inputs = {
            name: Buffer(x.dtype.name, arguments[name], tuple(table.host_register() for _ in x.shape), str(type))
            for (name, x), type in zip(graph.inputs.items(), graph.declared.values(), strict=True)
        }
        for name, axis, dim, mismatch in input_sizes(graph):
            if mismatch is None:
                table.define(dim, inputs[name].shape[axis], None)
            else:
                table.check(inputs[name].shape[axis], "==", table.dim(dim), mismatch)

        # Checks of the inputs' sizes come first, so that a dry run makes them all before it meets any data.
        places, nodes = Places(table, self.constants, graph, list(arguments.values())), []
        for node in graph.nodes:
            if isinstance(node.op, ir.Check) and node.op.symbols <= on_entry:
                self._node(places, node)
            else:
                nodes.append(node)
        outputs = {name: self._buffer(graph.outputs[name], address) for name, address in destinations.items()}
        filled = {y for node in nodes if isinstance(node.op, _FILLS_ITS_OUTPUTS) for y in node.outputs}
        for name, address in destinations.items():
            if (root := places.liveness.root(graph.outputs[name])) in filled and not root.is_constant:
                places.addresses.setdefault(root, address)
        self._nodes(places, nodes, graph.outputs.values())

        for position, (name, y) in enumerate(graph.outputs.items()):
            address = places.address(y)
            if name not in destinations:
                outputs[name] = self._buffer(y, address)
            elif address != destinations[name]:
                with table.when_wanted([1 << position] if self.conditions else []):
                    table.emit(Code.COPY, destinations[name], address, places.bytes(y))

        words, frame_words = table.finish()
        return Program(
            table=words,
            frame_words=frame_words,
            scratch_bytes=self.launcher.scratch_bytes,
            inputs=inputs,
            outputs={name: outputs[name] for name in graph.outputs},
            provided=provided,
            faults=table.faults,
            calls=self.calls,
            strings=list(self.constants.strings),
            sites=self.launcher.sites,
            counts_runs=table.counts_runs,
            output_sets=tuple(table.output_sets),
        )

    def _buffer(self, value: Value, address: int) -> Buffer:
        return Buffer(value.dtype.name, address, tuple(map(self.table.dim, value.shape)), str(value.type))

    def _body(self, places: Places, graph: ir.Graph) -> None:
        self._nodes(places, graph.nodes, graph.outputs.values())

    def _nodes(self, places: Places, nodes: Sequence[Node], results: Collection[Value]) -> None:
        """Writes the nodes, releasing each buffer but the results' after its last use."""
        for node, dead in zip(nodes, places.liveness.deaths(nodes, results), strict=True):
            if isinstance(node.op, Launch | Batches):
                places.allocate(node.outputs)
                self.launcher.write(places, node, self.conditions.get(node, []))
            elif node in self.conditions and not isinstance(node.op, ir.Reshape | Empty):
                self._skippable_node(places, node)
            else:
                self._node(places, node)
            places.release(dead)

    def _skippable_node(self, places: Places, node: Node) -> None:
        """A node that only some outputs need. If it is skipped, the sizes and the addresses that it would set are 0."""
        table, conditions = self.table, self.conditions[node]
        new = [dim for dim in dict.fromkeys(dim for y in node.outputs for dim in y.shape) if not table.knows(dim)]
        with table.when_wanted(conditions):
            self._node(places, node)
            sizes = {symbol: table.dim(symbol) for symbol in new if isinstance(symbol, ir.Symbol)}
        ran = table.is_wanted(conditions)
        for symbol, register in sizes.items():
            table.bind(symbol, table.result(Code.MULTIPLY, register, ran))
        for address in (places.owned[y] for y in node.outputs if y in places.owned):
            table.emit(Code.MULTIPLY, address, address, ran)

    def _node(self, places: Places, node: Node) -> None:
        table = self.table
        match node.op:
            case ir.Reshape():
                pass
            case Empty():
                places.allocate(node.outputs)
            case ir.Check(left, relation, right, message, assumed):
                table.check(table.dim(left), relation, table.dim(right), Fault.at(node.origin, message, assumed))
            case ir.Require(message, assumed):
                fault = table.fault(Fault.at(node.origin, message, assumed))
                table.emit(Code.REQUIRE, places.address(node.operands[0]), 0, fault)
            case ir.Size():
                if not table.knows(size := node.output.shape[0]):
                    table.define(size, places.scalar(node.operands[0]), node.origin)
                places.addresses[node.output] = Slot.SCRATCH  # it is empty, so any address serves
            case ir.If() as op:
                write_branch(places, node, op, self._body)
            case ir.Loop() as op:
                write_loop(places, node, op, self._body)
            case Append():
                places.allocate(node.outputs)
                (old, new), start = node.operands, places.address(node.output)
                table.emit(Code.COPY, start, places.address(old), places.bytes(old))
                end = table.result(Code.ADD, start, places.bytes(old))
                table.emit(Code.COPY, end, places.address(new), places.bytes(new))
            case ir.Call() as op:
                self._host_call(places, node, op)
            case op:
                raise UnsupportedError(f"{op.name} cannot be compiled", node=_name(node))

    def _host_call(self, places: Places, node: Node, op: ir.Call) -> None:
        table = self.table
        inputs = [None if x is None else self._buffer(x, places.address(x)) for x in node.inputs]
        results = [
            Buffer(y.dtype.name, table.register(), tuple(table.register() for _ in y.shape), str(y.type))
            for y in node.outputs
        ]
        symbols = {symbol: table.dim(symbol) for symbol in op.symbols}
        self.calls.append(HostCall(op, symbols, inputs, results, _name(node)))
        table.emit(Code.CALL, len(self.calls) - 1)
        for y, result in zip(node.outputs, results, strict=True):
            for wanted, got in zip(y.shape, result.shape, strict=True):
                if table.knows(wanted):
                    message = f"{op.name} must give {y.type}, but gave a size of {{0}} in place of {{1}}"
                    table.check(got, "==", table.dim(wanted), Fault.at(node.origin, message))
                else:
                    table.define(wanted, got, node.origin)
            places.own(y, table.result(Code.ALLOCATE, places.bytes(y)))
            table.emit(Code.COPY, places.address(y), result.address, places.bytes(y))
