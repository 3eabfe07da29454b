"""Makes the launches that put each stored value in memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from netkiln import ir
from netkiln.ir import Dim, Node, Value
from netkiln.plan import terms, views
from netkiln.plan.fusion import Fusion
from netkiln.plan.joins import Joins, reading_from_places
from netkiln.plan.launch import Empty, Kernel, launch_node
from netkiln.plan.loops import Loops, loop_kernel
from netkiln.plan.partials import with_partial_reductions
from netkiln.plan.parts import with_parts_in_table
from netkiln.plan.serial import LineKernel, Updates
from netkiln.plan.template import Scheduled, StoringKernel, Template
from netkiln.plan.terms import Store, flat_index, flatten, unflatten
from netkiln.plan.tracing import Tracer, element_type


class LaunchMaker:
    def __init__(self, fusion: Fusion, joins: Joins, has_regions: bool) -> None:
        """`has_regions` says whether the device's kernels compute regions, as `regions.py` describes them."""
        self._fusion, self._joins, self._has_regions = fusion, joins, has_regions
        self._kernels: dict[Kernel, Kernel] = {}
        """Equal kernels are one object, which then works out its `work` and `needs` only once."""

    def nodes_for(self, node: Node) -> list[Node]:
        """The nodes of the planned graph that give this node's output, which is a stored one."""
        value = node.output
        if value in self._fusion.aliases:
            return [Node(ir.Reshape(value.shape), node.inputs, node.outputs, node.origin)]
        if value.size == 0:
            return [Node(Empty(), (), node.outputs, node.origin), *self._checks_of_empty(node)]
        if value in self._fusion.templates:
            return [self._template(self._fusion.templates[value], node)]
        match node.op:
            case ir.Prefix() | ir.Sort() as op:
                return [self._lines(node, op)]
            case ir.Scatter() as op:
                return [*self._copy(node, node.operands[0]), *self._scatter(node, op)]
            case ir.Concat(axis):
                return self._concat(node, value.axis(axis))
        return self._generic(node)

    def _checks_of_empty(self, node: Node) -> list[Node]:
        """A Scatter's indices must be in range even if there is nothing to update."""
        return self._scatter(node, node.op) if isinstance(node.op, ir.Scatter) else []

    def _tracer(self, first_slots: Sequence[Value]) -> Tracer:
        return Tracer(self._fusion, first_slots, self._joins)

    def _template(self, template_node: Node, last: Node) -> Node:
        """`last` is the end of the epilogue, or the template's own node."""
        template, operands, output = template_node.op, template_node.operands, last.output
        assert isinstance(template, Template)
        moved = reading_from_places(template, self._joins.nested_places(self._fusion.root(operands[0])))
        assert moved is not None

        tracer = self._tracer([*operands, output])
        tracer.nodes[template_node] = None
        coordinates = tracer.variables(template.extents)
        element: terms.Scalar = terms.Total(template.total_dtype, coordinates)
        if last is not template_node:
            tracer.given[template_node.output] = element
            element = tracer.compute(output, unflatten(flat_index(coordinates), output.shape))
        buffer, index = tracer.locate(output, flat_index(coordinates))
        return self._launch(Scheduled(moved, coordinates, Store(len(operands), index, element)), tracer, [buffer], last)

    def _generic(self, node: Node) -> list[Node]:
        value, tracer = node.output, self._tracer([node.output])
        variables = tracer.variables(value.shape)
        element = tracer.compute(value, tuple(var.index for var in variables))
        buffer, index = tracer.locate(value, flat_index(variables))
        kernel = loop_kernel(variables, Store(0, index, element))
        if not self._has_regions:
            return [self._launch(kernel, tracer, [buffer], node)]

        def new_buffer(dtype: ir.DType, size: Dim) -> int:
            return tracer.slot(Value(ir.TensorType(dtype, (size,)), value.builder))

        stages = with_partial_reductions(kernel, new_buffer)
        # Every stage has the final result in its first slot, so every stage lists that among its outputs.
        return [self._launch(stage, tracer, [buffer, tracer.buffers[stage.store.slot]], node) for stage in stages]

    def _concat(self, node: Node, axis: int) -> list[Node]:
        """A copy of each part that its own kernel has not put there."""
        starts = itertools.accumulate((part.shape[axis] for part in node.operands), initial=0)
        parts = zip(node.operands, starts, strict=False)
        copied = [(part, start) for part, start in parts if (node, part) not in self._joins.filled]
        copies = [launch for part, start in copied for launch in self._copy(node, part, axis, start)]
        return with_parts_in_table(copies, ir.dims.product(node.output.shape[:axis])) if self._has_regions else copies

    def _copy(self, node: Node, source: Value, axis: int = 0, start: Dim = 0) -> list[Node]:
        """Writes the source's elements to the node's output, from `start` along one axis."""
        if source.size == 0:
            return []
        tracer = self._tracer([node.output])
        variables = tracer.variables(source.shape)
        indices = tuple(var.index for var in variables)
        shifted = views.replaced(indices, axis, indices[axis] + start) if indices else ()
        element = tracer.read(source, indices)
        buffer, index = tracer.locate(node.output, flatten(shifted, node.output.shape))
        kernel: Loops = loop_kernel(variables, Store(0, index, element))
        return [self._launch(kernel, tracer, [buffer], node)]

    def _scatter(self, node: Node, op: ir.Scatter) -> list[Node]:
        _, positions, updates = node.operands
        if updates.shape[0] == 0:
            return []
        output, dtype, tracer = node.output, element_type(updates), self._tracer([node.output])
        row, column = tracer.variables([updates.shape[0], ir.dims.product(output.shape[1:])])
        updated_row = tracer.lookup(node, tracer.read(positions, (row.index,)), output.shape[0])
        index = updated_row * column.extent + column.index
        element = tracer.read(updates, unflatten(flat_index((row, column)), updates.shape))
        if op.combiner != "set":
            element = terms.Apply(dtype, ir.combining_map(op.combiner, dtype), (terms.Load(dtype, 0, index), element))
        return [self._launch(Updates(row, column, Store(0, index, element)), tracer, [output], node)]

    def _lines(self, node: Node, op: ir.Prefix | ir.Sort) -> Node:
        source, outputs = node.operands[0], [node.output]
        if isinstance(op, ir.Sort):
            outputs.append(Value(node.output.type, node.output.builder))  # a merge sort needs as much room again
        kernel = LineKernel(op, source.dtype, ir.dims.product(source.shape[:-1]), source.shape[-1])
        return self._launch(kernel, self._tracer([source, *outputs]), outputs, node)

    def _launch(self, kernel: Kernel, tracer: Tracer, written: Collection[Value], last: Node) -> Node:
        kernel = self._kernels.setdefault(kernel, kernel)
        buffers = tracer.buffers[: kernel.slot_count] if isinstance(kernel, StoringKernel) else tracer.buffers
        origins = [node.origin for node in (*tracer.nodes, last) if node.origin]
        return launch_node(kernel, buffers, written, origins, (node.origin for node in tracer.checks))
