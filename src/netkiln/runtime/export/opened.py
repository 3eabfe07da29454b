"""An exported folder as a Model. It calls the object file's C interface, and knows nothing of the engine inside."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from netkiln import forks
from netkiln.backends.cpu.llvm.link import link
from netkiln.errors import InputError, ModelError
from netkiln.files import pinned
from netkiln.runtime.arrays import Array, accept, storage_type
from netkiln.runtime.builds import Variant
from netkiln.runtime.export.folder import MISMATCH, Export, read_export
from netkiln.runtime.export.weights import Weights
from netkiln.runtime.memory import Region, address_of, too_large
from netkiln.runtime.model import Model, Runner

_OK, _WORKSPACE_TOO_SMALL = 0, 3  # as every version's header defines them
_SMALLEST_WORKSPACE = 64 << 20  # of address space, which spares most models whose sizes depend on data a second try

_POINTER, _INT64 = ctypes.c_void_p, ctypes.c_int64


class ExportedSource:
    """A source with nothing to build from."""

    def __init__(self, folder: Path) -> None:
        self.name, self.folder = str(folder), pinned(folder)

    def cached(self, variant: Variant) -> None:
        return None

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> NoReturn:
        raise InputError("an exported model cannot be compiled again")


class ExportedModel(Model):
    _source: ExportedSource

    def _make(self, variant: Variant, inputs: Mapping[str, Any], anew: bool) -> tuple[Runner, bool]:
        return _LibraryRunner(self._source.folder, self.threads), False

    def __reduce__(self) -> tuple[Any, ...]:
        return ExportedModel, (self._source, self.threads)


class _Library:
    """The C functions, and the weights that they read."""

    def __init__(self, folder: Path, export: Export) -> None:
        self.layout, self._code = export.layout, link(export.code)
        self.weights = Weights(folder / f"{Path(self.layout.name).name}.weights")
        if len(self.weights.content) != self.layout.weights_bytes:
            raise ModelError(MISMATCH)
        self.open = self._function("open", ctypes.c_int, _INT64, _POINTER, _INT64, ctypes.c_int)
        self.query = self._function("query", ctypes.c_int, _POINTER, _POINTER, _POINTER)
        self.run = self._function("run", ctypes.c_int, _POINTER, _POINTER, _POINTER, _POINTER)
        self.message = self._function("message", ctypes.c_char_p)
        self.close = self._function("close", None)

    def _function(self, name: str, result: Any, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(result, _POINTER, *parameters)(self._code[f"{self.layout.name}_{name}"])


class _Tensors:
    """A C array of `NAME_tensor`, each of which is `max_rank` sizes and then an address."""

    def __init__(self, count: int, max_rank: int) -> None:
        self._max_rank, self.words = max_rank, (_INT64 * (count * (max_rank + 1)))()

    def describe(self, at: int, array: Array) -> None:
        first = at * (self._max_rank + 1)
        self.words[first : first + array.ndim] = array.shape
        self.words[first + self._max_rank] = array.ctypes.data

    def shape(self, at: int, rank: int) -> list[int]:
        first = at * (self._max_rank + 1)
        return self.words[first : first + rank]

    def address(self, at: int) -> int:
        return int(self.words[at * (self._max_rank + 1) + self._max_rank])


class _Context:
    """An open context with its workspace. It serves one run at a time."""

    def __init__(self, library: _Library, threads: int, inputs: int, outputs: Sequence[tuple[np.dtype[Any], int]]):
        """`outputs` has each one's element type and rank."""
        layout, weights = library.layout, library.weights.content
        self._library, self._output_types = library, outputs
        self._inputs, self._outputs = _Tensors(inputs, layout.max_rank), _Tensors(len(outputs), layout.max_rank)
        self._workspace, self._needed = Region(_SMALLEST_WORKSPACE), (_INT64 * 1)()
        self._expected = 0
        self._memory = Region(layout.context_bytes + threads * layout.context_bytes_per_thread)
        self._address = self._memory.address
        if library.open(self._address, self._memory.size, address_of(weights), len(weights), threads) != _OK:
            raise ModelError(MISMATCH)
        self._opened_by = os.getpid()

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        for at, array in enumerate(arrays):
            self._inputs.describe(at, array)
        tensors = self._inputs.words, self._outputs.words
        self._check(self._library.query(self._address, *tensors, self._needed))
        provided = [self._provide(at) for at in range(len(self._output_types))]
        result = _WORKSPACE_TOO_SMALL
        while result == _WORKSPACE_TOO_SMALL:
            self._reserve(self._needed[0])
            self._needed[0] = self._workspace.size
            result = self._library.run(self._address, *tensors, self._workspace.address, self._needed)
        self._check(result)
        return [self._copy_out(at) if array is None else array for at, array in enumerate(provided)]

    def _reserve(self, size: int) -> None:
        if self._workspace.size < size:
            self._workspace = Region(size + size // 2)
        if self._expected < size:
            self._workspace.expect(size)
            self._expected = size

    def _provide(self, at: int) -> Array | None:
        """Memory for an output, unless its shape depends on data."""
        dtype, rank = self._output_types[at]
        if -1 in (shape := self._outputs.shape(at, rank)):
            return None
        try:
            array = np.empty(shape, dtype)
        except (MemoryError, ValueError):
            raise too_large(math.prod(shape) * dtype.itemsize) from None
        self._outputs.describe(at, array)
        return array

    def _copy_out(self, at: int) -> Array:
        dtype, rank = self._output_types[at]
        array = np.empty(self._outputs.shape(at, rank), dtype)
        ctypes.memmove(array.ctypes.data, self._outputs.address(at), array.nbytes)
        return array

    def _check(self, result: int) -> None:
        if result != _OK:
            raise InputError(self._library.message(self._address).decode(errors="replace"))

    def __del__(self, getpid: Any = os.getpid) -> None:
        if getattr(self, "_opened_by", None) == getpid():  # a forked child has no threads to end
            self._library.close(self._address)


class _LibraryRunner:
    """One context has the model's threads. A caller who finds that one busy works alone, in a context of its own."""

    def __init__(self, folder: Path, threads: int) -> None:
        export = read_export(folder)
        self.interface, self._library, self._threads = export.interface, _Library(folder, export), threads
        self._inputs = [(name, storage_type(str(x.dtype)), x) for name, x in self.interface.inputs.items()]
        self._outputs = [(storage_type(str(y.dtype)), len(y.shape or ())) for y in self.interface.outputs.values()]
        # Each context counts its own runs, so two would draw the same random numbers.
        self._turns: AbstractContextManager[None] = forks.Lock() if export.layout.draws else nullcontext()
        self._alone: list[_Context] = []
        self._with_threads = [self._open(threads)]
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        self._with_threads = [self._open(self._threads)]

    def _open(self, threads: int) -> _Context:
        return _Context(self._library, threads, len(self._inputs), self._outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arrays = self._arrays(accept(self.interface, inputs))
        self._library.weights.require_unchanged()
        with self._turns:
            idle = self._with_threads
            if (context := _taken(idle)) is None:
                idle = self._alone
                context = _taken(idle) or self._open(1)
            try:
                outputs = context.run(arrays)
            finally:
                idle.append(context)
        self._library.weights.require_unchanged()
        return dict(zip(self.interface.outputs, outputs, strict=True))

    def _arrays(self, given: Mapping[str, Array]) -> list[Array]:
        for name in self.interface.overridable & given.keys():
            raise InputError(f'the input "{name}" has a default, which an export keeps as a constant')
        arrays = []
        for name, dtype, port in self._inputs:
            x = given[name]
            if x.dtype != dtype or x.ndim != len(port.shape or ()):
                raise InputError(f'the input "{name}" must be {port.text}, not {x.dtype}{list(x.shape)}')
            arrays.append(x if x.flags.c_contiguous and x.flags.aligned else np.array(x, order="C"))
        return arrays


def _taken(idle: list[_Context]) -> _Context | None:
    try:
        return idle.pop()
    except IndexError:
        return None
