"""Turns a lowered graph into launches of kernels, as `launch.py` describes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.ir import Node, Value
from netkiln.plan.batches import with_batches
from netkiln.plan.chains import with_chains
from netkiln.plan.estimates import Caches, Estimates
from netkiln.plan.fusion import FUSIBLE, fuse, is_weight
from netkiln.plan.joins import Joins, choose_places
from netkiln.plan.launch import Kernel, Launch
from netkiln.plan.launches import LaunchMaker
from netkiln.plan.runs import Block
from netkiln.plan.siblings import with_siblings_together
from netkiln.plan.template import Template

_GIVEN_BY_KERNELS = (*FUSIBLE, Template, ir.Prefix, ir.Sort, ir.Scatter)

OnKernel = Callable[[Kernel], object]
"""Is told of each kernel as soon as it is settled, so that its code can be made while planning goes on."""


def plan_launches(graph: ir.Graph, caches: Caches | None = None, on_kernel: OnKernel | None = None) -> ir.Graph:
    """`caches` are those of a device whose kernels compute regions. For any other, each launch stands alone."""
    return _plan_block(graph, caches, Estimates(graph), on_kernel or (lambda kernel: None), is_outermost=True)


def _plan_block(
    graph: ir.Graph, caches: Caches | None, estimates: Estimates, on_kernel: OnKernel, is_outermost: bool = False
) -> ir.Graph:
    """For the graph itself, or for the body of a branch or a loop."""
    fusion = fuse(graph)
    joins = Joins() if caches is None else choose_places(graph, fusion)
    maker = LaunchMaker(fusion, joins, has_regions=caches is not None)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.outputs and all(map(is_weight, node.outputs)):
            continue
        if isinstance(node.op, _GIVEN_BY_KERNELS):
            for made in maker.nodes_for(node) if node.output in fusion.stored else []:
                nodes.append(made)
                if isinstance(made.op, Launch):
                    on_kernel(made.op.kernel)
        elif isinstance(node.op, ir.Primitive):
            graphs = {name: x for name, x in node.op.attributes().items() if isinstance(x, ir.Graph)}
            bodies = {name: _plan_block(body, caches, estimates, on_kernel) for name, body in graphs.items()}
            nodes.append(dataclasses.replace(node, op=node.op.replace(**bodies)) if bodies else node)
        else:
            raise UnsupportedError(f"{node.op.name} has no meaning that netkiln knows", node=str(node.origin or ""))
    for node in nodes:
        for output in node.outputs:
            output.is_constant = False  # a fill, say, that a kernel makes after all

    graph = dataclasses.replace(graph, nodes=_with_reshapes_last(nodes, graph.outputs.values()))
    if caches is None:
        return graph
    for grouping in (with_siblings_together, with_chains, with_batches):
        graph = dataclasses.replace(graph, nodes=grouping(Block(graph, caches, estimates, is_outermost)))
    return graph


def _with_reshapes_last(nodes: list[Node], results: Iterable[Value]) -> list[Node]:
    """Kernels need no shapes. So a Reshape stays only for another kind of node, and moves down to that."""
    waiting: dict[Value, Node] = {}
    ordered: list[Node] = []

    def bring(value: Value) -> None:
        reshapes = []
        while value in waiting:
            reshapes.append(waiting.pop(value))
            value = reshapes[-1].operands[0]
        ordered.extend(reversed(reshapes))

    for node in nodes:
        if isinstance(node.op, ir.Reshape):
            waiting[node.output] = node
            continue
        for operand in () if isinstance(node.op, Launch) else node.operands:
            bring(operand)
        ordered.append(node)
    for result in results:
        bring(result)
    return ordered
