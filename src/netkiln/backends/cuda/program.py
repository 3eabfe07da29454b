"""Plans a graph for a GPU, chooses how each value is stored, and writes its kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cuda import loops, products
from netkiln.backends.cuda.source import Routine, Source, require_supported
from netkiln.backends.cuda.templates import FACTOR_TYPES, Multiplying, OnlineAttention, Precision, TensorProduct, claim
from netkiln.errors import Fault, UnsupportedError
from netkiln.ir import DType, Node, Value
from netkiln.plan.launch import Empty, Kernel, Launch, buffers_of, faults_of
from netkiln.plan.liveness import Liveness
from netkiln.plan.loops import Loops
from netkiln.plan.lowering import lower
from netkiln.plan.planner import plan_launches
from netkiln.plan.serial import LineKernel, Updates
from netkiln.plan.template import Scheduled


class Step(NamedTuple):
    """One launch, of whichever of the routines suits the sizes."""

    routines: list[Routine]
    buffers: list[Value]
    first_check: int


@contextmanager
def at_node(node: Node) -> Iterator[None]:
    with ir.Builder().at(node.origin):
        yield


class Program:
    def __init__(self, graph: ir.Graph, precision: Precision, templates: bool = True) -> None:
        self.graph = plan_launches(lower(graph, lambda node: claim(node, precision) if templates else None))
        nodes = list(self.graph.walk())
        self.liveness = Liveness(nodes)
        self.root = self.liveness.root
        self._results = [
            y for body in (self.graph, *(x for node in nodes for x in node.op.bodies())) for y in body.outputs.values()
        ]
        self._narrowed = self._narrow(nodes)
        self.weights = list(
            dict.fromkeys(x for x in (*(x for node in nodes for x in node.operands), *self._results) if x.is_constant)
        )
        self.faults: list[Fault] = []
        """Check n reports fault n - 1."""
        self._write = functools.cache(_write_kernel)
        self.steps = {node: self._steps(node) for node in nodes}
        for value in (*self.graph.inputs.values(), *self._results):
            require_supported(value.dtype)
        routines = [x for steps in self.steps.values() for step in steps for x in step.routines]
        self.sources: list[Source] = list(dict.fromkeys(routine.source for routine in routines))
        self.is_fixed = ir.RUN_COUNT not in ir.symbols_of(x for routine in routines for x in routine.sizes) and not any(
            node.defines or node.op.bodies() for node in nodes
        )
        """Whether the inputs' sizes decide every launch."""

    def stored_type(self, value: Value) -> DType:
        return self._narrowed.get(self.root(value), value.dtype)

    def _narrow(self, nodes: Iterable[Node]) -> dict[Value, DType]:
        """A factor that will be rounded anyway is stored so, if only kernels touch it."""
        wanted: dict[Value, DType] = {}
        written, exposed = set[Value](), set(self._results)
        for node in nodes:
            if isinstance(node.op, Launch):
                written.update(node.outputs)
                if isinstance(kernel := node.op.kernel, Scheduled) and isinstance(kernel.template, Multiplying):
                    factors = buffers_of(node)[: kernel.template.factors]
                    wanted |= dict.fromkeys(factors, FACTOR_TYPES[kernel.template.precision])
            elif not isinstance(node.op, ir.Reshape):
                exposed.update(node.operands)
        private = written - set(map(self.root, exposed))
        return {x: dtype for x, dtype in wanted.items() if x in private and x.dtype == ir.F32}

    def _steps(self, node: Node) -> list[Step]:
        with at_node(node):
            for value in (*node.operands, *node.outputs):
                require_supported(value.dtype)
            match node.op:
                case Launch(kernel):
                    return [self._step(node, kernel)]
                case ir.Require(message, assumed):
                    self.faults.append(Fault.at(node.origin, message, assumed))
                    return [Step([loops.write_requirement()], node.operands, len(self.faults))]
                case ir.Reshape() | Empty() | ir.Check() | ir.Size() | ir.If() | ir.Loop():
                    return []
            raise UnsupportedError(f"{node.op.name} runs only on the CPU")

    def _step(self, node: Node, kernel: Kernel) -> Step:
        buffers, first = buffers_of(node), len(self.faults) + 1
        self.faults += faults_of(node)
        return Step(self._write(kernel, tuple(map(self.stored_type, buffers))), buffers, first)


def _write_kernel(kernel: Kernel, buffers: tuple[DType, ...]) -> list[Routine]:
    match kernel:
        case Loops():
            return [loops.write_loops(kernel, buffers)]
        case Updates():
            return [loops.write_updates(kernel, buffers)]
        case LineKernel():
            return [loops.write_lines(kernel, buffers)]
        case Scheduled(TensorProduct() as product):
            return products.write_products(kernel, product, buffers)
        case Scheduled(OnlineAttention() as attention):
            return [products.write_attention(kernel, attention, buffers)]
    raise UnsupportedError(f"a {kernel.kind} kernel runs only on the CPU")
