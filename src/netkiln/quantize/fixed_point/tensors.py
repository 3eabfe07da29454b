"""Lists the float tensors that the simulated machine holds, those in branches and loops too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from netkiln import ir
from netkiln.ir import Graph, Origin, Value
from netkiln.quantize.fixed_point.steps import Control, Kind, Step, is_float


@dataclass(frozen=True)
class Tensor:
    value: Value
    operator: str
    sources: Sequence[Value] = ()
    """The tensors that it is computed from."""
    origin: Origin | None = None
    has_own_format: bool = True
    """A move has its source's."""
    following: Value | None = None
    """For a value that a loop carries: what it becomes in the next iteration."""
    in_body: bool = False
    in_loop: bool = False


def list_tensors(graph: Graph, steps: Sequence[Step | Control]) -> dict[Value, Tensor]:
    """In the order in which they are computed."""
    inputs = [Tensor(x, "input") for x in graph.inputs.values()]
    captured: dict[Value, Value] = {}
    tensors = [*inputs, *_of_steps(steps, captured)]
    return {each.value: _with_outer_sources(each, captured) for each in tensors if is_float(each.value)}


def _with_outer_sources(tensor: Tensor, captured: Mapping[Value, Value]) -> Tensor:
    return replace(tensor, sources=[captured.get(x, x) for x in tensor.sources if not x.is_constant])


def _of_steps(steps: Sequence[Step | Control], captured: dict[Value, Value]) -> Iterator[Tensor]:
    """`captured` learns which tensor each body's stand-in for an outer one is."""
    for step in steps:
        node = step.node
        if isinstance(step, Step):
            yield Tensor(step.result, node.op.name, node.operands, node.origin, step.kind is not Kind.MOVE)
            continue
        for body in node.op.bodies():
            # A body's last inputs and the node's last operands are the captured values.
            own = 1 + node.op.carried if isinstance(node.op, ir.Loop) else 0
            for inner, outer in zip(list(body.inputs.values())[own:][::-1], node.operands[::-1], strict=False):
                captured[inner] = captured.get(outer, outer)
        yield from (_of_loop if isinstance(node.op, ir.Loop) else _of_branches)(step, captured)


def _of_branches(step: Control, captured: dict[Value, Value]) -> Iterator[Tensor]:
    for steps in step.bodies:
        yield from (replace(tensor, in_body=True) for tensor in _of_steps(steps, captured))
    results = (branch.outputs.values() for branch in step.node.op.bodies())
    for y, *sources in zip(step.node.outputs, *results, strict=True):
        yield Tensor(y, "if", sources, step.node.origin)


def _of_loop(step: Control, captured: dict[Value, Value]) -> Iterator[Tensor]:
    node, op = step.node, step.node.op
    assert isinstance(op, ir.Loop)
    carried, results = list(op.body.inputs.values())[1 : 1 + op.carried], list(op.body.outputs.values())[1:]
    for x, first, following in zip(carried, node.operands[2:], results, strict=False):
        yield Tensor(x, "carried", [first, following], node.origin, following=following, in_body=True, in_loop=True)
    yield from (replace(tensor, in_body=True, in_loop=True) for tensor in _of_steps(step.bodies[0], captured))
    for y, source in zip(node.outputs, [*carried, *results[op.carried :]], strict=True):
        yield Tensor(y, "loop", [source], node.origin, has_own_format=source.is_constant)
