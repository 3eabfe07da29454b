"""Lays out state that grows from run to run, such as a key/value cache, so that it can grow where it lies.

Such state is stored with its growing axis first. Joining new rows to it then leaves the old ones in their places.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from netkiln import ir
from netkiln.ir import Graph, Node, TensorType, Value
from netkiln.ops.attention import Attention
from netkiln.ops.shapes import Tile


class Append(ir.Call, abstract=True):
    """Concat on the first axis. The driver does it itself, and leaves the first input be if the output starts there."""

    def infer(self, old: Value, new: Value) -> TensorType:
        return ir.Concat(0).infer(old, new)

    def evaluate(self, old: ir.Array, new: ir.Array) -> ir.Array:
        return np.concatenate([old, new])


def growing_axis(past: Value, present: Value) -> int | None:
    """The axis along which `present` is `past` and then more, if it is."""
    node = present.node
    if node is None or not isinstance(node.op, ir.Concat) or node.inputs[0] is not past:
        return None
    return present.axis(node.op.axis)


def keys_and_values(graph: Graph) -> set[Value]:
    """What attention reads as keys or values, whether it is one operator or spelled out, and what those are made from.

    Between a cache and its product, a model only moves elements, repeats heads and scales.
    """
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Attention):
            found.update(node.operands[1:3])
        elif isinstance(node.op, ir.MatMul) and not any(x.is_constant for x in node.operands):
            found.add(node.operands[1])
        elif found.isdisjoint(node.outputs):
            continue
        elif isinstance(node.op, ir.Reindex | ir.Gather | ir.Div | Tile):
            found.add(node.operands[0])
        elif isinstance(node.op, ir.Mul):
            found.update(node.operands)
    return found


def with_halved_inputs(graph: Graph, names: Collection[str]) -> Graph:
    """The graph with these float32 inputs given as float16."""
    with ir.Builder() as builder:
        arguments = [
            builder.input(name, TensorType(ir.F16, tuple(type.dims()))).astype(ir.F32)
            if name in names
            else builder.input(name, type)
            for name, type in graph.declared.items()
        ]
        outputs = ir.Replay().inline(graph, arguments)
        return builder.finish(dict(zip(graph.outputs, outputs, strict=True)), name=graph.name)


def with_growing_axes_first(
    graph: Graph, state: Mapping[str, tuple[str, int]], halved: Collection[str] = ()
) -> tuple[Graph, dict[str, str]]:
    """`state` gives each input's output and axis. The result also has the pairs that may share their memory.

    The `halved` parts are stored as float16.
    """
    joined = {
        past: present
        for past, (present, axis) in state.items()
        if growing_axis(graph.inputs[past], graph.outputs[present]) == axis
    }
    replay = _Appending()
    with ir.Builder() as builder:
        arguments = []
        for name, type in graph.declared.items():
            if name not in state or not isinstance(type, TensorType):
                arguments.append(builder.input(name, type))
                continue
            axis, dtype = state[name][1], ir.F16 if name in halved else type.dtype
            stored = builder.input(name, TensorType(dtype, (type.shape[axis], *ir.with_size(type.shape, axis))))
            arguments.append(stored.moveaxis(0, axis).astype(type.dtype))
            if name in joined:
                replay.stored[graph.outputs[joined[name]]] = stored
        outputs = dict(zip(graph.outputs, replay.inline(graph, arguments), strict=True))
        for past, (present, axis) in state.items():
            if past in joined:
                outputs[present] = replay.stored[graph.outputs[present]]
            else:
                outputs[present] = outputs[present].moveaxis(axis, 0).astype(builder.inputs[past].dtype)
        return builder.finish(outputs, name=graph.name), joined


@dataclass
class _Appending(ir.Replay):
    stored: dict[Value, Value] = field(default_factory=dict)
    """For each joined output of the old graph, the state as it is stored: before the join, and then after it."""

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if not isinstance(node.op, ir.Concat) or node.output not in self.stored:
            return super().emit(node, inputs)
        axis = node.output.axis(node.op.axis)
        new = ir.concat([x for x in inputs[1:] if x is not None], axis)
        old = self.stored[node.output]
        self.stored[node.output] = grown = Append()(old, new.moveaxis(axis, 0).astype(old.dtype))
        return [grown.moveaxis(0, axis).astype(new.dtype)]
