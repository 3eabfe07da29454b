"""A model that runs on an NVIDIA GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln import ir, packing
from netkiln.backends.cuda.arena import Arena
from netkiln.backends.cuda.device import Command, Copy, Device
from netkiln.backends.cuda.dlpack import DeviceArray, borrow, is_on_gpu
from netkiln.backends.cuda.program import Program
from netkiln.backends.cuda.source import ALIGNMENT
from netkiln.backends.cuda.templates import Precision as GpuPrecision
from netkiln.backends.cuda.walk import Resident, Sizes, Tensor, Walk, download, upload
from netkiln.errors import AssumptionError, Error, InputError, UnsupportedError
from netkiln.plan.inputs import input_sizes
from netkiln.runtime.arrays import accept
from netkiln.runtime.builds import Interface, Precision, Variant
from netkiln.runtime.model import Model, Runner, Unbuilt
from netkiln.runtime.sources import GraphSource
from netkiln.runtime.variants import Prepared, prepare

_MOST_RECORDINGS = 64

_Shapes = tuple[tuple[int, ...], ...]


def open_device(ordinal: int, threads: int) -> Device:
    try:
        from netkiln.backends.cuda.driver import Gpu
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'the device "cuda" needs {error.name}: pip install "netkiln[cuda]"') from None
    return Gpu(ordinal, threads)


def _gpu_precision(precision: Precision) -> GpuPrecision:
    if precision == "int8":
        raise UnsupportedError('the precision "int8" needs the device "cpu"; a GPU has fp32, tf32, fp16 and bf16')
    return precision


class CudaModel(Model):
    """Runs of one model take turns on its GPU."""

    def __init__(self, source: GraphSource, threads: int, ordinal: int) -> None:
        self._graph_source, self._ordinal = source, ordinal
        self._precision = _gpu_precision(source.options.precision)
        self._device: Device | None = open_device(ordinal, threads)
        super().__init__(source, threads)

    def _open_device(self) -> Device:
        if self._device is None:
            raise Error("the model is closed")
        return self._device

    def _accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return _accept(self._interface, inputs)

    def _make(self, variant: Variant, inputs: Mapping[str, Any], anew: bool) -> tuple[Runner, bool]:
        device, options = self._open_device(), self._graph_source.options
        borrowed = {name: borrow(name, x, device.ordinal) for name, x in inputs.items() if is_on_gpu(x)}
        copies = {name: np.asarray(DeviceArray(x, device)) for name, x in borrowed.items()}
        prepared = prepare(self._graph_source.graph, options, variant, {**inputs, **copies})
        if prepared.graph is None:
            return Unbuilt(prepared.interface), True
        program = Program(prepared.graph, self._precision, options.templates)
        return CudaExecutable(prepared, program, device, self._runs), True

    def close(self) -> None:
        super().close()
        self._device = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaModel, (self._source, self.threads, self._ordinal)


def _accept(interface: Interface, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """As `accept`, but arrays on a GPU stay as they are."""
    kept = {name: x for name, x in inputs.items() if is_on_gpu(x)} if isinstance(inputs, Mapping) else {}
    return accept(interface, {**inputs, **dict.fromkeys(kept, np.empty(0))} if kept else inputs) | kept


class CudaExecutable:
    def __init__(self, prepared: Prepared, program: Program, device: Device, runs: Iterator[int]) -> None:
        self.interface, self._packings = prepared.interface, (prepared.input_packings, prepared.output_packings)
        self._graph, self._device, self._runs = program.graph, device, runs
        with device.claimed():
            self._resident = Resident(program, device)
        self._boundary = Arena(device)
        """Inputs and outputs, which must lie apart from the scratch memory that recordings share."""
        self._output_shapes: dict[_Shapes, _Shapes] = {}
        self._recordings: dict[object, Callable[[], None]] = {}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs stay on the GPU if any input was there."""
        device, given = self._device, _accept(self.interface, inputs)
        borrowed = {name: borrow(name, x, device.ordinal) for name, x in given.items() if is_on_gpu(x)}
        if borrowed and any(self._packings):
            raise InputError("a model with sequences or optionals among its inputs or outputs takes host arrays")
        given = packing.pack_inputs(self._packings[0], given) | borrowed
        if given.keys() != self._graph.inputs.keys():
            raise AssumptionError("this build takes other inputs")
        with device.claimed():
            try:
                arguments = [self._place(name, given[name]) for name in self._graph.inputs]
                results = self._replay(arguments) if self._resident.program.is_fixed else self._walk(arguments)
            finally:
                device.wait()
                self._resident.raise_fault()
            outputs = [DeviceArray(y, device) if borrowed else download(device, y) for y in results]
        named: dict[str, Any] = dict(zip(self._graph.outputs, outputs, strict=True))
        return packing.unpack_outputs(self._packings[1], named)

    def _place(self, name: str, x: Tensor | ir.Array) -> Tensor:
        wanted = self._graph.inputs[name]
        if x.dtype != wanted.dtype or len(x.shape) != wanted.rank:
            kind = AssumptionError if self.interface.generic else InputError
            raise kind(f'the input "{name}" must be {self._graph.declared[name]}, not {x.dtype}{list(x.shape)}')
        if not isinstance(x, Tensor):
            return upload(self._device, self._boundary, x)
        return self._copied(x) if x.memory.address % ALIGNMENT else x

    def _copied(self, x: Tensor) -> Tensor:
        copy = x._replace(memory=self._boundary.take(x.nbytes))
        if x.nbytes:
            self._device.submit(Copy(copy.memory.address, x.memory.address, x.nbytes))
        return copy

    def _sizes(self, arguments: Sequence[Tensor]) -> Sizes:
        sizes: Sizes = {}
        shapes = {name: x.shape for name, x in zip(self._graph.inputs, arguments, strict=True)}
        for name, axis, dim, mismatch in input_sizes(self._graph):
            size = shapes[name][axis]
            if mismatch is None:
                assert isinstance(dim, ir.Expr)
                sizes[dim] = size
            elif size != (due := int(ir.dims.substitute(dim, sizes))):
                raise mismatch.error(size, due)
        return sizes

    def _walk(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        sizes = self._sizes(arguments) | {ir.RUN_COUNT: next(self._runs) & ir.dims.MAX_SYMBOL}
        return list(map(self._copied, Walk(self._resident, sizes, self._device.submit).run(self._graph, arguments)))

    def _replay(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """A recording holds addresses, so there is one for each placing of the inputs and the outputs."""
        given = tuple(x.shape for x in arguments)
        shapes = _kept(self._output_shapes, given, functools.partial(self._measure, arguments))
        results = [
            Tensor(self._boundary.take(int(ir.dims.product(shape)) * y.dtype.itemsize), shape, y.dtype)
            for y, shape in zip(self._graph.outputs.values(), shapes, strict=True)
        ]
        key = given, tuple(x.memory.address for x in (*arguments, *results))
        _kept(self._recordings, key, functools.partial(self._record, arguments, results))()
        return results

    def _measure(self, arguments: Sequence[Tensor]) -> _Shapes:
        walk = Walk(self._resident, self._sizes(arguments), self._device.submit)
        for node in self._graph.nodes:
            walk.check(node)
        return tuple(map(walk.shape, self._graph.outputs.values()))

    def _record(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Callable[[], None]:
        commands: list[Command] = []
        walk, roots = Walk(self._resident, self._sizes(arguments), commands.append), self._resident.program.root
        places = {roots(y): result.memory for y, result in zip(self._graph.outputs.values(), results, strict=True)}
        for result, found in zip(results, walk.run(self._graph, arguments, places), strict=True):
            walk.copy(result.memory.address, found)
        return self._device.record(commands)


def _kept(store: dict[Any, Any], key: object, make: Callable[[], Any]) -> Any:
    """The key's entry, made if need be in place of the one least lately used."""
    store[key] = entry = store.pop(key) if key in store else make()
    if len(store) > _MOST_RECORDINGS:
        del store[next(iter(store))]
    return entry
