"""Cuts a float graph into the layers that the simulated machine runs."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.ir import FLOATS, Graph, Node, Value
from netkiln.ir.maps import Comparison, Unary
from netkiln.ops.activations import Clip, Relu
from netkiln.ops.arithmetic import Reciprocal
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.quantize.layers import Wiring


class Kind(enum.Enum):
    EXACT = enum.auto()
    """Touches no float."""
    ENTRY = enum.auto()
    MOVE = enum.auto()
    PRODUCT = enum.auto()
    SUM = enum.auto()
    MULTIPLY = enum.auto()
    ALIGNED = enum.auto()
    CLAMP = enum.auto()
    TABLE = enum.auto()


@dataclass
class Step:
    """A node, and those after it that act on its wide result before that is narrowed."""

    kind: Kind
    node: Node
    result: Value
    gain: float = 1.0
    bias: Value | None = None
    clamp: Node | None = None


@dataclass
class Control:
    """A branch or a loop, with the steps of each of its bodies."""

    node: Node
    bodies: list[list[Step | Control]]


def is_float(value: Value) -> bool:
    return value.dtype in FLOATS


def kind_of(node: Node) -> Kind | None:
    if not any(map(is_float, (*node.operands, *node.outputs))):
        return Kind.EXACT
    settings_are_constant = all(x.is_constant and x.size == 1 for x in node.operands[1:])
    match node.op:
        case ir.Cast() if is_float(node.output):
            return Kind.MOVE if is_float(node.operands[0]) else Kind.ENTRY
        case ir.Pad() if not settings_are_constant:
            return None
        case ir.Reindex() | ir.Gather() | ir.Sort() | MaxPool() | ir.Reduce(kind="max" | "min"):
            return Kind.MOVE
        case ir.MatMul() | ir.Contract() | Conv() | ConvTranspose():
            return Kind.PRODUCT if all(bias.is_constant for bias in node.operands[2:]) else None
        case SumPool() | ir.Reduce(kind="sum") | ir.Prefix(kind="sum"):
            return Kind.SUM
        case ir.Mul():
            return Kind.MULTIPLY
        case ir.Add() | ir.Sub() | ir.Max() | ir.Min() | ir.Where() | ir.Concat() | Comparison():
            return Kind.ALIGNED
        case ir.Scatter(combiner="set" | "sum" | "max" | "min"):
            return Kind.ALIGNED
        case Relu() | Clip() if settings_are_constant:
            return Kind.CLAMP
        case ir.Elementwise() | Unary() | ir.Pow() if settings_are_constant and all(map(is_float, node.outputs)):
            return Kind.TABLE
    return None


def in_simple_operators(graph: Graph) -> Graph:
    """The graph with every operator expanded until the machine has a layer for it."""

    def transform(node: Node) -> Sequence[Value] | None:
        if all(y.is_constant for y in node.outputs) or kind_of(node):
            return None
        if isinstance(node.op, ir.Div):
            return [node.operands[0] * Reciprocal()(node.operands[1])]
        return None if node.op.expand is None else node.op.lower(node.inputs)

    return ir.rebuild(graph, transform)


def find_steps(graph: Graph, wiring: Wiring) -> Iterator[Step | Control]:
    absorbed: set[Node | None] = set()
    for node in graph.nodes:
        if node in absorbed or all(y.is_constant for y in node.outputs):
            continue
        if isinstance(node.op, ir.If | ir.Loop):
            yield Control(node, [list(find_steps(body, wiring)) for body in node.op.bodies()])
            continue
        kind = kind_of(node)
        if kind is None or len(node.outputs) != 1:
            cause = f"the fixed-point simulator has no layer for {node.op.name}"
            raise UnsupportedError(cause, node=str(node.origin) if node.origin else None)
        step = Step(kind, node, node.output, clamp=node if kind is Kind.CLAMP else None)
        if kind in (Kind.PRODUCT, Kind.SUM):
            reader, gain = _constant_operand(wiring, step.result, ir.Mul)
            if reader and gain is not None and gain.size == 1 and gain.constant() > 0 and len(node.operands) < 3:
                step.gain, step.result = float(gain.constant().item()), reader.output
                absorbed.add(reader)
            reader, bias = _constant_operand(wiring, step.result, ir.Add)
            if reader and len(node.operands) < 3:
                step.bias, step.result = bias, reader.output
                absorbed.add(reader)
        if kind in (Kind.PRODUCT, Kind.SUM, Kind.MULTIPLY, Kind.ALIGNED) and (clamp := wiring.clamp_after(step.result)):
            step.clamp, step.result = clamp, clamp.output
            absorbed.add(clamp)
        yield step


def _constant_operand(wiring: Wiring, x: Value, op: type[ir.Op]) -> tuple[Node, Value] | tuple[None, None]:
    """The node that is x's only reader, if it applies `op` with a constant, and that constant."""
    reader = wiring.only_reader(x)
    if reader is not None and isinstance(reader.op, op) and reader.output.type == x.type:
        (other,) = (operand for operand in reader.operands if operand is not x)
        if other.is_constant:
            return reader, other
    return None, None
