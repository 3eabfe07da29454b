"""The memory of one run at a time, and the host's part in that run."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from netkiln.backends.cpu.runtime.program import Buffer, HostCall, Program, Slot, Status
from netkiln.errors import Error, InputError, ModelError, StoppedError
from netkiln.runtime.arrays import STRING, Array, Strings, storage_type
from netkiln.runtime.memory import Region, address_of
from netkiln.runtime.requests import STOPPED, Selection, StopFlag

_SMALLEST_ARENA = 64 << 20  # of address space, which spares most models whose sizes depend on data a second try
_WANTED, _STOP_FLAG = int(Slot.WANTED), int(Slot.STOP_FLAG)  # looking up an enum's member is slow


class Sizes(NamedTuple):
    """All that follows from the inputs' shapes."""

    inputs: memoryview
    """The content of the registers that hold them."""
    outputs: list[tuple[tuple[int, ...], np.dtype[np.generic]]]
    arena_bytes: int


class Workspace:
    def __init__(self, program: Program, settings: Mapping[Slot, int]) -> None:
        self.program = program
        self.frame = memoryview(bytearray(8 * program.frame_words)).cast("q")
        self.address = address_of(self.frame)
        self.sizes: Sizes | None = None
        self.selection: Selection | None = None
        self.is_restricted = False
        """Whether the frame may still name an earlier run's selection or stop flag."""
        self._stop: StopFlag | None = None
        self._region: Region | None = None
        self._call_results: list[Array] = []
        for slot, value in settings.items():
            self.frame[slot] = value

    def set_input_sizes(self, sizes: memoryview) -> None:
        first = Slot.BUFFERS + len(self.program.inputs) + len(self.program.provided)
        self.frame[first : first + len(sizes)] = sizes
        self.sizes = None

    def restrict(self, selection: Selection | None, stop: StopFlag | None) -> None:
        """From now on, runs compute only the selection, and end once the flag is set."""
        self.is_restricted = True  # first, in case a Ctrl-C comes in between
        self.selection, self._stop = selection, stop
        self.frame[_WANTED] = 0 if selection is None else selection.address
        self.frame[_STOP_FLAG] = 0 if stop is None else stop.address
        self.is_restricted = selection is not None or stop is not None

    def prepare(self, sizes: Sizes) -> None:
        self.set_input_sizes(sizes.inputs)
        self.reserve(sizes.arena_bytes)
        self.sizes = sizes

    def reserve(self, arena_bytes: int) -> None:
        """The arena's content is lost."""
        scratch_bytes = self.frame[Slot.THREADS] * self.program.scratch_bytes
        if self._region is None or self._region.size < scratch_bytes + arena_bytes:
            self._region = self.sizes = None
            self._region = Region(scratch_bytes + max(arena_bytes + arena_bytes // 2, _SMALLEST_ARENA))
            self.frame[Slot.SCRATCH], self.frame[Slot.SCRATCH_STRIDE] = self._region.address, self.program.scratch_bytes
            self.frame[Slot.ARENA] = self._region.address + scratch_bytes
            self.frame[Slot.ARENA_BYTES] = self._region.size - scratch_bytes
        self._region.expect(scratch_bytes + arena_bytes)

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return tuple([self.frame[register] for register in buffer.shape])

    def read(self, buffer: Buffer) -> Array:
        """A copy of a tensor, as it is stored."""
        array = np.empty(self.shape(buffer), storage_type(buffer.dtype))
        ctypes.memmove(array.ctypes.data, self.frame[buffer.address], array.nbytes)
        return array

    def call_host(self, strings: Strings) -> None:
        call = self.program.calls[self.frame[Slot.SUBJECT]]
        try:
            self._call_results = [strings.encode(array) for array in self._evaluate(call, strings)]
        except Error as error:
            error.node = error.node or call.node
            raise
        for buffer, array in zip(call.results, self._call_results, strict=True):
            for register, value in zip((buffer.address, *buffer.shape), (array.ctypes.data, *array.shape), strict=True):
                self.frame[register] = value

    def _evaluate(self, call: HostCall, strings: Strings) -> list[Array]:
        op = call.op.substitute({symbol: self.frame[register] for symbol, register in call.symbols.items()})
        results = op.evaluate(*(x and strings.decode(self.read(x), x.dtype) for x in call.inputs))
        arrays = [np.asarray(y) for y in (results if isinstance(results, tuple | list) else [results])]
        arrays = [y.astype(STRING) if y.dtype.kind in "UT" else y for y in arrays]
        if [(y.dtype.name, y.ndim) for y in arrays] != [(y.dtype, len(y.shape)) for y in call.results]:
            wanted, got = (y.text for y in call.results), (f"{y.dtype}{list(y.shape)}" for y in arrays)
            raise ModelError(f"{op.name} must give {', '.join(wanted)}, but gave {', '.join(got)}")
        return arrays

    def error(self, status: int) -> Error:
        if status == Status.STOPPED:
            return StoppedError(STOPPED)
        if status == Status.OVERFLOW:
            return InputError("these inputs lead to a size that does not fit in 64 bits")
        return self.program.faults[self.frame[Slot.SUBJECT]].error(self.frame[Slot.LEFT], self.frame[Slot.RIGHT])
