"""One build of a model, linked and ready to run from any number of threads."""

from __future__ import annotations

import array
import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from netkiln.backends.cpu.llvm.link import link
from netkiln.backends.cpu.runtime.program import Buffer, Mode, Slot, Status
from netkiln.errors import AssumptionError, InputError
from netkiln.runtime.arrays import STRING, Array, Strings, accept, storage_type
from netkiln.runtime.builds import Build
from netkiln.runtime.growth import grown
from netkiln.runtime.memory import address_of, too_large
from netkiln.runtime.requests import Launched, Request, Selection
from netkiln.runtime.threads import shared_pool
from netkiln.runtime.workspace import Sizes, Workspace

_PATIENCE = 100_000_000  # the nanoseconds after which a run lets Python see a Ctrl-C
_MOST_SIGNATURES = 256
_TUPLE_ITEMS = tuple.__basicsize__
_MAX_SYMBOL = 2**31 - 1

_Step = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_StartArrays = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Executable:
    def __init__(self, build: Build, threads: int, runs: Iterator[int]) -> None:
        """`runs` counts the model's runs, for operators that draw anew each time."""
        assert build.compiled is not None and build.weights is not None
        self.interface, self.compiled, self.program = build.interface, build.compiled, build.compiled.program
        program, self._weights, self._runs = self.program, build.weights, runs
        self._interpreter, self._kernels = link(self.compiled.interpreter), link(self.compiled.kernels)
        self._start, self._resume = (_Step(self._interpreter[name]) for name in ("netkiln_start", "netkiln_resume"))
        self._start_arrays = _StartArrays(self._interpreter["netkiln_start_arrays"])
        self._table = np.frombuffer(program.table, np.int64).copy()
        self._pool = shared_pool(self._interpreter)
        self._pool.serve(self, threads)
        self._settings = {
            Slot.TABLE: self._table.ctypes.data,
            Slot.KERNELS: self._kernels["netkiln_kernel"],
            Slot.WEIGHTS: address_of(self._weights),
            Slot.POOL: self._pool.address,
            Slot.THREADS: threads,
            Slot.PATIENCE: _PATIENCE,
        }
        self._idle: list[Workspace] = []
        self._signatures: dict[object, Sizes] = {}
        self._selections: dict[frozenset[str], Selection] = {}
        packed = self.compiled.input_packings or self.compiled.output_packings
        has_strings = any(x.dtype == STRING for x in (*program.inputs.values(), *program.outputs.values()))
        self._is_plain = not (packed or has_strings)
        """Whether a caller's arrays may go to native code as they are."""
        self._provides_all = len(program.provided) == len(program.outputs)
        sources = {output: list(program.inputs).index(name) for name, output in self.compiled.appended.items()}
        self._appends = [sources.get(name, -1) for name in program.provided] if sources else []
        """For each provided output, the position of the state input that it extends, or -1."""
        self.last_frame: Sequence[int] = ()
        """The registers after the latest run, if the program is profiled."""

    def run(self, inputs: Mapping[str, Any], request: Request | None = None) -> dict[str, Any]:
        sizes = None
        try:
            if self._is_plain and len(inputs) == len(self.program.inputs):
                arrays = [inputs[name] for name in self.program.inputs]
                sizes = self._signatures[_signature(arrays)]
        except (LookupError, AttributeError, TypeError):
            pass
        return self._run_checked(inputs, request) if sizes is None else self._execute(arrays, sizes, None, request)

    @property
    def is_native(self) -> bool:
        """Whether nothing but native code has a part in a run."""
        return self._is_plain and self._provides_all and not (self.program.sites or self.program.calls)

    def sizes_for(self, inputs: Mapping[str, Any]) -> Sizes | None:
        """What `run_on` needs, if the build `is_native` and arrays like these have been run."""
        program = self.program
        if not self.is_native or self._appends or inputs.keys() != program.inputs.keys():
            return None
        return self._signatures.get(_signature([inputs[name] for name in program.inputs]))

    def run_on(self, buffers: tuple[Array, ...], sizes: Sizes) -> None:
        """Runs with no check at all, on the inputs and then room for the provided outputs."""
        workspace = self._take_workspace()
        try:
            if workspace.sizes is not sizes:
                workspace.prepare(sizes)
            if self.program.counts_runs:
                self._count_run(workspace)
            status = self._start_arrays(workspace.address, id(buffers) + _TUPLE_ITEMS, len(buffers))
            if status:
                self._finish(workspace, status, buffers[len(self.program.inputs) :], None, None)
        finally:
            self._idle.append(workspace)

    def _run_checked(self, inputs: Mapping[str, Any], request: Request | None) -> dict[str, Any]:
        accepted, strings = accept(self.interface, inputs), Strings(self.program.strings)
        if packed := self.compiled.input_packings or self.compiled.output_packings:
            from netkiln import packing

            accepted = packing.pack_inputs(self.compiled.input_packings, accepted)
        if accepted.keys() != self.program.inputs.keys():
            raise AssumptionError("this build takes other inputs")
        arrays = [strings.encode(self._typed(name, x, accepted[name])) for name, x in self.program.inputs.items()]
        sizes = self._signatures.get(signature := _signature(arrays))
        if sizes is None:
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            sizes = self._signatures[signature] = self._measure(arrays)
        outputs = self._execute(arrays, sizes, strings, request)
        outputs = {name: strings.decode(y, self.program.outputs[name].dtype) for name, y in outputs.items()}
        return packing.unpack_outputs(self.compiled.output_packings, outputs) if packed else outputs

    def _typed(self, name: str, buffer: Buffer, x: Array) -> Array:
        if x.dtype != (STRING if buffer.dtype == STRING else storage_type(buffer.dtype)) or x.ndim != len(buffer.shape):
            kind = AssumptionError if self.interface.generic else InputError
            raise kind(f'the input "{name}" must be {buffer.text}, not {x.dtype}{list(x.shape)}')
        return x

    def _take_workspace(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self.program, self._settings)

    @contextmanager
    def _workspace(self, mode: Mode) -> Iterator[Workspace]:
        workspace = self._take_workspace()
        workspace.frame[Slot.MODE] = mode
        try:
            yield workspace
        finally:
            workspace.frame[Slot.MODE] = Mode.RUN
            self._idle.append(workspace)

    @contextmanager
    def _dry_run(self, input_sizes: memoryview) -> Iterator[Workspace]:
        """A workspace whose frame has all that follows from the inputs' sizes."""
        with self._workspace(Mode.DRY) as workspace:
            workspace.set_input_sizes(input_sizes)
            workspace.restrict(None, None)  # these sizes will serve any request
            status = self._start(workspace.address)
            while status == Status.PAUSED:
                status = self._resume(workspace.address)
            if status in (Status.FAULT, Status.OVERFLOW):
                raise workspace.error(status)
            yield workspace

    def _measure(self, arrays: Sequence[Array]) -> Sizes:
        inputs = memoryview(array.array("q", [size for x in arrays for size in x.shape]))
        with self._dry_run(inputs) as workspace:
            outputs = [self.program.outputs[name] for name in self.program.provided]
            shapes = [(workspace.shape(y), storage_type(y.dtype)) for y in outputs]
            return Sizes(inputs, shapes, workspace.frame[Slot.PEAK])

    def foresee(self, input_sizes: Sequence[int], registers: Sequence[int]) -> tuple[Sizes, list[int]]:
        """What `run_on` needs for inputs whose sizes these are, end to end, and what some registers will then hold."""
        inputs = memoryview(array.array("q", input_sizes))
        with self._dry_run(inputs) as workspace:
            frame = workspace.frame
            return Sizes(inputs, [], frame[Slot.PEAK]), [frame[register] for register in registers]

    def _execute(
        self, arrays: Sequence[Array], sizes: Sizes, strings: Strings | None, request: Request | None
    ) -> dict[str, Array]:
        """Every line here is paid on every call."""
        try:
            if self._appends:
                outputs = [
                    grown(arrays[at], *y) if at >= 0 else np.empty(*y)
                    for at, y in zip(self._appends, sizes.outputs, strict=True)
                ]
            elif request is not None and request.destinations:
                places = map(request.destinations.get, self.program.provided)
                outputs = [_suited(place, *y) for place, y in zip(places, sizes.outputs, strict=True)]
            else:
                outputs = [np.empty(shape, dtype) for shape, dtype in sizes.outputs]
        except (MemoryError, ValueError):
            raise too_large(sum(math.prod(shape) * dtype.itemsize for shape, dtype in sizes.outputs)) from None
        buffers, workspace = (*arrays, *outputs), self._take_workspace()
        try:
            if workspace.sizes is not sizes:
                workspace.prepare(sizes)
            if self.program.counts_runs:
                self._count_run(workspace)
            if request is not None or workspace.is_restricted:
                self._submit(workspace, request)
            status = self._start_arrays(workspace.address, id(buffers) + _TUPLE_ITEMS, len(buffers))
            if status or not self._provides_all or self.program.sites or workspace.selection is not None:
                return self._finish(workspace, status, outputs, strings, request)
            return dict(zip(self.program.provided, outputs))  # noqa: B905 (the keyword is slow)
        finally:
            self._idle.append(workspace)

    def _count_run(self, workspace: Workspace) -> None:
        workspace.frame[Slot.RUN_COUNT] = next(self._runs) & _MAX_SYMBOL

    def _selection(self, wanted: frozenset[str]) -> Selection:
        if (selection := self._selections.get(wanted)) is None:
            if len(self._selections) >= _MOST_SIGNATURES:
                self._selections.clear()
            selection = self._selections[wanted] = Selection(self.program, self.compiled.output_packings, wanted)
        return selection

    def _submit(self, workspace: Workspace, request: Request | None) -> None:
        """Tell native code of the request, in place of any earlier one."""
        if request is None:
            workspace.restrict(None, None)
        else:
            workspace.restrict(None if request.outputs is None else self._selection(request.outputs), request.stop)

    def _finish(
        self,
        workspace: Workspace,
        status: int,
        provided: Sequence[Array],
        strings: Strings | None,
        request: Request | None,
    ) -> dict[str, Array]:
        """Serve a run until it ends, and collect its outputs."""
        while status:  # until it is DONE
            strings = strings or Strings(self.program.strings)
            status = self._serve(workspace, status, strings)
        if self.program.sites:
            self.last_frame = frame = workspace.frame.tolist()
            if request is not None and request.launched is not None:
                ran = (site for site in self.program.sites if frame[site.calls])
                request.launched.extend(Launched(site, frame[site.calls], frame[site.nanoseconds]) for site in ran)
        outputs = dict(zip(self.program.provided, provided))  # noqa: B905 (the keyword is slow)
        wanted = self.program.outputs if workspace.selection is None else workspace.selection.outputs
        return {name: outputs[name] if name in outputs else workspace.read(y) for name, y in wanted.items()}

    def _serve(self, workspace: Workspace, status: int, strings: Strings) -> int:
        if status == Status.EXHAUSTED:
            workspace.reserve(workspace.frame[Slot.PEAK])
            return int(self._start(workspace.address))
        if status == Status.HOST_CALL:
            workspace.call_host(strings)
        elif status != Status.PAUSED:
            raise workspace.error(status)
        return int(self._resume(workspace.address))


def _suited(place: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The caller's array for an output if native code can fill it, and else a new one."""
    if place is not None and place.shape == shape and place.dtype == dtype and place.flags.carray:
        return place
    return np.empty(shape, dtype)


def _signature(arrays: Sequence[Array]) -> object:
    return tuple([(type(x), x.dtype, x.shape, x.strides) for x in arrays])
