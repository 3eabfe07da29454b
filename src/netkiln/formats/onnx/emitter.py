"""Collects the nodes of ONNX graphs as write functions emit them."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.table import TABLE, Write
from netkiln.formats.onnx.tensors import CODES
from netkiln.formats.onnx.types import type_proto
from netkiln.ir import dims

Operand = ir.Value | str | ir.Array | np.generic | None
"""An input of an emitted node: a value of the graph, an emitted name, a constant, or absent."""

_IDENTITY_SINCE: dict[type, int] = {ir.SequenceType: 14, ir.OptionalType: 16}


@dataclass
class Draft:
    """What all the graphs of the model being written share."""

    opsets: dict[str, int]
    initializers: dict[str, ir.Array] = field(default_factory=dict)
    constants: dict[Hashable, str] = field(default_factory=dict)
    annotations: dict[ir.Value, onnx.TypeProto] = field(default_factory=dict)
    """What the source model said of values whose rank is not known."""
    taken: Counter[str] = field(default_factory=Counter)

    def unique(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            self.taken[wish] += 1
            name = f"{wish}_{self.taken[wish]}"
        self.taken[name] = 0
        return name

    def initializer(self, array: ir.Array, wish: str | None = None) -> str:
        if (key := ir.Constant(array)) not in self.constants:
            self.constants[key] = name = self.unique(wish or "constant")
            self.initializers[name] = array
        return self.constants[key]


class Emitter:
    """One graph's nodes. A subgraph's emitter can also use what its parent has named and measured."""

    node: ir.Node
    """The node being written."""

    def __init__(self, draft: Draft, parent: Emitter | None = None) -> None:
        self.draft, self.opset = draft, draft.opsets[""]
        self.nodes: list[onnx.NodeProto] = []
        self.names: ChainMap[ir.Value, str] = parent.names.new_child() if parent else ChainMap()
        self.sizes: ChainMap[ir.Dim, str] = parent.sizes.new_child() if parent else ChainMap()
        """A vector of one element for each dim that has been computed."""
        self._axes: ChainMap[ir.Dim, tuple[str, int]] = parent._axes.new_child() if parent else ChainMap()

    def op(self, op_type: str, /, *inputs: Operand, domain: str = "", **attributes: Any) -> str:
        """Emit a node and give its output's name. An attribute may be an array or a dtype; None leaves it out."""
        return self.ops(op_type, 1, *inputs, domain=domain, **attributes)[0]

    def ops(self, op_type: str, count: int, /, *inputs: Operand, domain: str = "", **attributes: Any) -> list[str]:
        """Emit a node with `count` outputs."""
        declared = {} if domain else _checked_schema(op_type, self.opset, inputs, attributes).attributes
        self.draft.opsets.setdefault(domain, 1)
        names, outputs = [self.name(x) for x in inputs], [self.draft.unique(op_type) for _ in range(count)]
        while names and not names[-1]:
            names.pop()
        proto = onnx.helper.make_node(op_type, names, outputs, domain=domain or None)
        given = ((name, value) for name, value in attributes.items() if value is not None)
        proto.attribute.extend(_attribute(name, value, declared.get(name)) for name, value in given)
        self.nodes.append(proto)
        return outputs

    def require(self, op_type: str, *inputs: Operand) -> None:
        """Decline the node unless the opset has an operator that takes these inputs."""
        _checked_schema(op_type, self.opset, inputs, {})

    def name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if not isinstance(operand, ir.Value):
            return self.draft.initializer(np.asarray(operand))
        if operand not in self.names:
            self.names[operand] = self.draft.initializer(operand.constant(), operand.name)
        return self.names[operand]

    def bind(self, value: ir.Value, name: str, type: ir.Type | None = None) -> None:
        """Give a value its name, and note where its sizes can be read."""
        self.names[value] = name
        if isinstance(type := type or value.type, ir.TensorType):
            for axis, size in enumerate(type.shape):
                self._axes.setdefault(size, (name, axis))

    def dims(self, dims: Sequence[ir.Dim]) -> str:
        """An int64 vector of sizes, which may be symbolic."""
        if not ir.symbols_of(dims):
            return self.name(np.array(dims, ir.I64))
        return self._size(dims[0]) if len(dims) == 1 else self.op("Concat", *map(self._size, dims), axis=0)

    def scalar(self, dim: ir.Dim) -> str:
        return self.name(np.int64(dim)) if isinstance(dim, int) else self.op("Reshape", self._size(dim), self.dims([]))

    def _size(self, dim: ir.Dim) -> str:
        if isinstance(dim, int) or dim is ir.RUN_COUNT:
            return self.dims([dim if isinstance(dim, int) else 0])
        if dim not in self.sizes:
            self.sizes[dim] = self._computed(dim)
        return self.sizes[dim]

    def _computed(self, dim: ir.Expr) -> str:
        if dim in self._axes:
            name, axis = self._axes[dim]
            return self.op("Gather", self.op("Shape", name), self.dims([axis]))
        if isinstance(dim, dims.Polynomial):
            factors: list[Sequence[ir.Dim]] = [atoms if k == 1 and atoms else (*atoms, k) for atoms, k in dim.items]
            return self._chain("Add", (self._chain("Mul", map(self._size, term)) for term in factors))
        if not isinstance(dim, dims.Applied):
            raise UnsupportedError(f"no tensor has the size {dim}, so ONNX cannot compute it")
        args, one = [self._size(arg) for arg in dim.args], self._size(1)
        if dim.function == "broadcast":
            return functools.reduce(lambda a, b: self.op("Where", self.op("Equal", a, one), b, a), args)
        if dim.function != "floordiv":
            return self.op(dim.function.title(), *args)
        a, b = args
        b = self.op("Max", b, one) if dims.low(dim.args[1]) == 0 else b
        return self.op("Div", a if min(map(dims.low, dim.args)) >= 0 else self.op("Sub", a, self.op("Mod", a, b)), b)

    def _chain(self, op_type: str, names: Iterable[str]) -> str:
        return functools.reduce(functools.partial(self.op, op_type), names)

    def write(self, graph: ir.Graph, outputs: Sequence[str]) -> None:
        """Emit a lowered graph whose inputs are bound, with these names for its outputs."""
        results = list(zip(graph.outputs.values(), outputs, strict=True))
        wanted, stored = dict(reversed(results)), _stored_constants(graph)
        for node in graph.nodes:
            if node not in stored:
                self._write_node(node, wanted)
        for value, name in results:
            if self.name(value) != name:
                if self.opset < _IDENTITY_SINCE.get(type(value.type), 1):
                    raise UnsupportedError(f"ONNX cannot pass {value.type} through")
                self.op("Identity", value)
                self.nodes[-1].output[0] = name

    def _write_node(self, node: ir.Node, wanted: dict[ir.Value, str]) -> None:
        write, start, self.node = writer_of(node, self.opset), len(self.nodes), node
        assert write is not None
        results = write(self, node.op, *node.inputs)
        new = self.nodes[start:]
        makers = {name: proto for proto in new for name in proto.output}
        used = {name for proto in new for name in proto.input}
        for value, name in zip(node.outputs, [results] if isinstance(results, str) else results, strict=True):
            # A tensor takes its own name unless something already refers to it by the one it was emitted with.
            free = name not in used and not isinstance(node.op, ir.Dims)
            if free and (wish := wanted.get(value) or value.name) and (maker := makers.pop(name, None)):
                at, name = list(maker.output).index(name), wanted.get(value) or self.draft.unique(wish)
                maker.output[at] = name
            self.bind(value, name)
        if new and node.origin:
            own = node.origin.name in new[-1].output
            new[-1].name = node.origin.name if own else self.draft.unique(node.origin.name or "node")

    def subgraph(
        self, graph: ir.Graph, captured: Sequence[ir.Value], condition_at: int | None = None
    ) -> onnx.GraphProto:
        """A branch or a body, whose last inputs are outer values. `condition_at` inserts an unused bool input."""
        inner, values, inputs = Emitter(self.draft, self), list(graph.inputs.values()), []
        own = len(values) - len(captured)
        for value in values[:own]:
            inner.bind(value, self.draft.unique(value.name or "input"))
            inputs.append(onnx.helper.make_value_info(inner.name(value), type_proto(value.type)))
        for value, outer in zip(values[own:], captured, strict=True):
            inner.bind(value, self.name(outer))
        if condition_at is not None:
            flag = type_proto(ir.TensorType(ir.BOOL, ()))
            inputs.insert(condition_at, onnx.helper.make_value_info(self.draft.unique("condition"), flag))
        outputs = [
            onnx.helper.make_value_info(self.draft.unique(n), type_proto(y.type)) for n, y in graph.outputs.items()
        ]
        inner.write(graph, [info.name for info in outputs])
        return onnx.helper.make_graph(inner.nodes, self.draft.unique("body"), inputs, outputs)


class _Rehearsal(Emitter):
    """Emits nothing, and only finds out whether the opset has what a write function needs."""

    def ops(self, op_type: str, count: int, /, *inputs: Operand, domain: str = "", **attributes: Any) -> list[str]:
        if not domain:
            _checked_schema(op_type, self.opset, inputs, attributes)
        return [op_type] * count

    def name(self, operand: Operand) -> str:
        return "operand"

    def _size(self, dim: ir.Dim) -> str:
        return "size"

    def subgraph(
        self, graph: ir.Graph, captured: Sequence[ir.Value], condition_at: int | None = None
    ) -> onnx.GraphProto:
        return onnx.GraphProto()


def writer_of(node: ir.Node, opset: int) -> Write | None:
    """The first write function that suits the node and emits only what the opset allows."""
    rehearsal = _Rehearsal(Draft({"": opset}))
    rehearsal.node = node
    for write in TABLE.writers_of(node, opset):
        try:
            write(rehearsal, node.op, *node.inputs)
        except UnsupportedError:
            continue
        return write
    return None


def _stored_constants(graph: ir.Graph) -> set[ir.Node]:
    """The constant nodes whose results take no more room than what they replace."""
    uses, stored = Counter(x for node in graph.nodes for x in node.operands), set[ir.Node]()

    def room(values: Iterable[ir.Value]) -> int:
        return sum(int(x.size) * x.dtype.itemsize for x in values)

    for node in graph.nodes:
        values = (*node.operands, *node.outputs)
        if node.outputs and all(x.is_constant and isinstance(x.type, ir.TensorType) for x in values):
            freed = (x for x in node.operands if uses[x] == 1)
            folds = node.op.folds and all(x.node in stored for x in node.operands) and room(node.outputs) <= room(freed)
            if folds or isinstance(node.op, ir.Constant):
                stored.add(node)
    return stored


@functools.cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@functools.cache
def _allowed(op_type: str, opset: int) -> list[tuple[bool, set[ir.DType]]]:
    """For each input, whether it is optional, and the element types that it takes."""
    spellings = {f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": dtype for dtype, code in CODES.items()}
    return [
        (
            x.option == onnx.defs.OpSchema.FormalParameterOption.Optional,
            {spellings[t] for t in x.types if t in spellings},
        )
        for x in onnx.defs.get_schema(op_type, opset).inputs
    ]


def _checked_schema(
    op_type: str, opset: int, inputs: Sequence[Operand], attributes: dict[str, Any]
) -> onnx.defs.OpSchema:
    schema = _schema(op_type, opset)
    given = {name for name, value in attributes.items() if value is not None}
    if schema is None or len(inputs) < schema.min_input or not given <= schema.attributes.keys():
        raise UnsupportedError(f"opset {opset} has no such {op_type}")
    allowed = _allowed(op_type, opset)
    for at, x in enumerate(inputs):
        optional, dtypes = allowed[min(at, len(allowed) - 1)]
        if x is None:
            suits = optional or at >= len(allowed)
        elif isinstance(x, str) or (isinstance(x, ir.Value) and not isinstance(x.type, ir.TensorType)):
            suits = True
        else:
            suits = x.dtype in dtypes
        if not suits:
            raise UnsupportedError(f"in opset {opset}, {op_type} cannot take {x!r} as input {at}")
    return schema


def _attribute(name: str, value: Any, declared: Any) -> onnx.AttributeProto:
    kind: Any = None if declared is None else int(declared.type)
    if isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    elif isinstance(value, np.dtype):
        value = CODES[value]
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    return onnx.helper.make_attribute(name, value, attr_type=kind)
