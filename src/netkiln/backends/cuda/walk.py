"""Walks a planned graph at known sizes, turning it into commands. The host decides branches, loops and sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.backends.cuda.arena import Arena, Memory
from netkiln.backends.cuda.device import Command, Copy, Device, Dispatch
from netkiln.backends.cuda.products import ENOUGH_PROGRAMS
from netkiln.backends.cuda.program import Program, Step, at_node
from netkiln.errors import AssumptionError, InputError, UnsupportedError
from netkiln.ir import Array, Node, Value, dims

MOST_ELEMENTS = 2**31 - 2**16
"""Kernels count in 32 bits, and run on to the end of a block."""

Sizes = dict[ir.Expr, ir.Dim]


class Tensor(NamedTuple):
    memory: Memory
    shape: tuple[int, ...]
    dtype: ir.DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def upload(device: Device, arena: Arena, array: Array) -> Tensor:
    tensor = Tensor(arena.take(array.nbytes), array.shape, array.dtype)
    device.upload(tensor.memory.address, array)
    return tensor


def download(device: Device, tensor: Tensor) -> Array:
    device.download(tensor.memory.address, array := np.empty(tensor.shape, tensor.dtype))
    return array


class Resident:
    """A program whose kernels and weights are on a device."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device, self.scratch, lasting = program, device, Arena(device), Arena(device)
        self.kernels = dict(zip(program.sources, device.load(program.sources), strict=True))
        self.weights = {x: upload(device, lasting, x.constant()).memory for x in program.weights}
        self.status = upload(device, lasting, np.zeros(3, np.int64))
        device.wait()

    def raise_fault(self) -> None:
        """Report the first check that has failed on the device, if one has."""
        number, index, size = download(self.device, self.status).tolist() if self.program.faults else (0, 0, 0)
        if number:
            self.device.upload(self.status.memory.address, np.zeros(3, np.int64))
            self.device.wait()
            raise self.program.faults[number - 1].error(index, size)


class Walk:
    def __init__(self, resident: Resident, sizes: Sizes, emit: Callable[[Command], None]) -> None:
        self.resident, self.program, self.sizes, self.emit = resident, resident.program, sizes, emit

    def size(self, dim: ir.Dim) -> int:
        return int(dims.substitute(dim, self.sizes))

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.size, value.shape))

    def check(self, node: Node) -> None:
        if isinstance(node.op, ir.Check) and not (check := node.op.substitute(self.sizes)).verdict():
            with at_node(node):
                raise (AssumptionError if check.assumed else InputError)(check.describe())

    def copy(self, address: int, tensor: Tensor) -> None:
        if tensor.nbytes and address != tensor.memory.address:
            self.emit(Copy(address, tensor.memory.address, tensor.nbytes))

    def run(self, graph: ir.Graph, arguments: Sequence[Tensor], places: Mapping[Value, Memory] = {}) -> list[Tensor]:
        """The graph's outputs. A kernel writes a value that has a place there."""
        held = {x: tensor.memory for x, tensor in zip(graph.inputs.values(), arguments, strict=True)}
        for node, dead in zip(
            graph.nodes, self.program.liveness.deaths(graph.nodes, graph.outputs.values()), strict=True
        ):
            with at_node(node):
                self._node(node, held, places)
            for root in dead:
                held.pop(root, None)
        return [self._tensor(y, held) for y in graph.outputs.values()]

    def _tensor(self, value: Value, held: Mapping[Value, Memory]) -> Tensor:
        root = self.program.root(value)
        memory = held.get(root) or self.resident.weights[root]
        return Tensor(memory, self.shape(value), self.program.stored_type(value))

    def _allocate(self, value: Value) -> Memory:
        return self.resident.scratch.take(self.size(value.size) * self.program.stored_type(value).itemsize)

    def _node(self, node: Node, held: dict[Value, Memory], places: Mapping[Value, Memory]) -> None:
        match node.op:
            case ir.Check():
                self.check(node)
            case ir.Reshape():
                pass
            case ir.Size() | ir.If() | ir.Loop():
                results = self._decide(node, [self._tensor(x, held) for x in node.operands])
                self._bind(node.outputs, results, node.defines)
                held.update(zip(node.outputs, (y.memory for y in results), strict=True))
            case _:
                held.update((y, places.get(y) or self._allocate(y)) for y in node.outputs if y not in held)
                for step in self.program.steps[node]:
                    self._launch(step, [self._tensor(x, held) for x in step.buffers])

    def _launch(self, step: Step, buffers: Sequence[Tensor]) -> None:
        routine = next((x for x in step.routines if self.size(x.programs) >= ENOUGH_PROGRAMS), step.routines[-1])
        if (programs := self.size(routine.programs)) > 0:
            largest = max(*(abs(self.size(x)) for x in routine.counted), *(math.prod(x.shape) for x in buffers))
            if largest > MOST_ELEMENTS:
                raise UnsupportedError(f"a GPU kernel can count {MOST_ELEMENTS} elements, but this needs {largest}")
            addresses = [x.memory.address for x in (*buffers, self.resident.status)]
            arguments = [*addresses, step.first_check, *map(self.size, routine.sizes)]
            self.emit(Dispatch(self.resident.kernels[routine.source], programs, arguments))

    def _bind(self, values: Sequence[Value], tensors: Sequence[Tensor], symbols: Container[ir.Dim]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            for dim, size in zip(value.shape, tensor.shape, strict=True):
                if isinstance(dim, ir.Expr) and dim in symbols:
                    self.sizes[dim] = size

    def _scalar(self, value: Value, tensor: Tensor) -> int:
        if value.is_constant:
            return int(value.constant().item())
        self.resident.raise_fault()  # what a failed kernel left behind must not steer the run
        return int(download(self.resident.device, tensor).item())

    def _decide(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(node.op, ir.Loop):
            return self._loop(node, node.op, inputs)
        if isinstance(node.op, ir.If):
            return self.run(
                node.op.then if self._scalar(node.operands[0], inputs[0]) else node.op.otherwise, inputs[1:]
            )
        size = self._scalar(node.operands[0], inputs[0]) if node.defines else self.size(node.output.shape[0])
        if not 0 <= size <= dims.MAX_SYMBOL:
            fault = "negative" if size < 0 else f"beyond the limit of {dims.MAX_SYMBOL}"
            raise InputError(f"a size of {size} is {fault}")
        return [Tensor(inputs[0].memory, (size, 0), ir.BOOL)]

    def _loop(self, node: Node, op: ir.Loop, inputs: Sequence[Tensor]) -> list[Tensor]:
        limit, goes_on = map(self._scalar, node.operands[:2], inputs)
        carried, captured = inputs[2 : 2 + op.carried], inputs[2 + op.carried :]
        parameters, rows = list(op.body.inputs.values())[1 : 1 + op.carried], list[list[Tensor]]()
        while goes_on and len(rows) < limit:
            self._bind(parameters, carried, op.varying)
            iteration = upload(self.resident.device, self.resident.scratch, np.array(len(rows), np.int64))
            condition, *results = self.run(op.body, [iteration, *carried, *captured])
            carried, goes_on = results[: op.carried], self._scalar(next(iter(op.body.outputs.values())), condition)
            rows.append(results[op.carried :])
        stacks = node.outputs[op.carried :]
        return [*carried, *(self._stack(node, y, [row[at] for row in rows]) for at, y in enumerate(stacks))]

    def _stack(self, node: Node, value: Value, rows: Sequence[Tensor]) -> Tensor:
        shape = rows[0].shape if rows else tuple(0 if x in node.defines else self.size(x) for x in value.shape[1:])
        stack = Tensor(self.resident.scratch.take(sum(x.nbytes for x in rows)), (len(rows), *shape), value.dtype)
        for at, row in enumerate(rows):
            if row.shape != shape:
                raise InputError(f"a value that the loop collects changes from {list(shape)} to {list(row.shape)}")
            self.copy(stack.memory.address + at * row.nbytes, row)
        return stack
