"""The short ways through a stateful run, which do nothing in Python for each part of the state.

A streaming model often computes for a few microseconds, and a language model has dozens of caches. Checking and
allocating each part would take as long as the run, or a good share of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln.errors import Error
from netkiln.runtime.arrays import Array, storage_type
from netkiln.runtime.builds import Variant
from netkiln.runtime.executable import Executable
from netkiln.runtime.growth import roomy_length
from netkiln.runtime.model import Model
from netkiln.runtime.workspace import Sizes

_FIRST = Variant()


def _only_build(model: Model) -> Executable | None:
    executable = model._variants.get(_FIRST)
    if type(executable) is not Executable or len(model._variants) > 1 or model._interface.conventions:
        return None
    return executable


class Stream:
    """For when every array is laid out as in the run before.

    The state lives in two sets of arrays: a run reads one and writes the other, and then they change places.
    """

    def __init__(self, model: Model, sizes: Sizes, given: Mapping[str, Array], state: dict[str, Array]) -> None:
        """The stream takes `state` over. It holds no executable, so that closing the model frees that."""
        executable = model._variants[_FIRST]
        assert isinstance(executable, Executable)
        program, layout = executable.program, model._interface.state
        self._variants, self._sizes = model._variants, sizes
        inputs = {name: at for at, name in enumerate(program.inputs)}
        outputs = {name: at for at, name in enumerate(program.provided, len(inputs))}
        self._inputs = [(name, inputs[name], (np.ndarray, x.dtype, x.shape, x.strides)) for name, x in given.items()]
        presents = {each.output for each in layout.values()}
        types = dict(zip(program.provided, sizes.outputs, strict=True))
        self._outputs = [(name, outputs[name], *types[name]) for name in program.outputs if name not in presents]

        def buffers(past: Mapping[str, Array], present: Mapping[str, Array]) -> list[Any]:
            placed = {inputs[name]: x for name, x in past.items()}
            placed |= {outputs[layout[name].output]: x for name, x in present.items()}
            return [placed.get(at) for at in range(len(inputs) + len(outputs))]

        self.state, self._spare = state, {name: np.empty_like(x) for name, x in state.items()}
        self._buffers, self._swapped = buffers(self.state, self._spare), buffers(self._spare, self.state)

    @classmethod
    def of(cls, model: Model, given: Mapping[str, Any], state: dict[str, Array]) -> Stream | None:
        """None unless the model's first build has just run on arrays like these, and left the state's shapes alone."""
        executable = _only_build(model)
        if executable is None or (sizes := executable.sizes_for({**given, **state})) is None:
            return None
        shapes = {name: shape for name, (shape, _) in zip(executable.program.provided, sizes.outputs, strict=True)}
        if any(shapes[each.output] != state[name].shape for name, each in model._interface.state.items()):
            return None
        return cls(model, sizes, given, state)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The outputs that are not state. None leaves the run, or the report of its failure, to the general way."""
        buffers, outputs = self._buffers.copy(), {}
        try:
            for name, at, expected in self._inputs:
                buffers[at] = x = inputs[name]
                if (type(x), x.dtype, x.shape, x.strides) != expected:
                    return None
            if len(inputs) != len(self._inputs):
                return None
            executable: Any = self._variants[_FIRST]
            for name, at, shape, dtype in self._outputs:
                buffers[at] = outputs[name] = np.empty(shape, dtype)
            executable.run_on(tuple(buffers), self._sizes)
        except (LookupError, AttributeError, TypeError, MemoryError, Error):
            return None
        self.state, self._spare, self._buffers, self._swapped = self._spare, self.state, self._swapped, self._buffers
        return outputs


class GrowingStream:
    """For a state whose parts all grow in step, where they lie. Their addresses stay, and only one length changes."""

    def __init__(
        self, model: Model, executable: Executable, arrays: Mapping[str, Array], storages: dict[str, Array], length: int
    ) -> None:
        """`arrays` has all the inputs of a run."""
        program, interface = executable.program, model._interface
        self._variants, self._storages, self._length = model._variants, storages, length
        self._longest = min(map(roomy_length, storages.values()))
        pasts = {each.output: name for name, each in interface.state.items()}

        self._buffers: list[Any] = []
        self._sizes: list[int] = []
        """Those of all the inputs, end to end."""
        self._length_places: list[int] = []
        self._inputs: list[tuple[str, int, slice, np.dtype[Any], int]] = []
        for at, (name, buffer) in enumerate(program.inputs.items()):
            x, first = arrays[name], len(self._sizes)
            is_kept = name in storages or name in interface.held
            self._buffers.append(x if is_kept else None)
            self._sizes += x.shape
            if name in storages:
                self._length_places.append(first)
            elif not is_kept:
                self._inputs.append((name, at, slice(first, first + x.ndim), storage_type(buffer.dtype), x.ndim))

        # The registers to read are the distinct ones with new lengths, and then those with the outputs' sizes.
        self._registers = list({program.outputs[present].shape[0] for present in pasts})
        self._length_count = len(self._registers)
        self._buffers += [storages[pasts[name]] if name in pasts else None for name in program.provided]
        self._outputs: list[tuple[str, int, slice, np.dtype[Any]]] = []
        for name, y in program.outputs.items():
            if name not in pasts:
                at, first = len(program.inputs) + list(program.provided).index(name), len(self._registers)
                self._outputs.append((name, at, slice(first, first + len(y.shape)), storage_type(y.dtype)))
                self._registers += y.shape

    @classmethod
    def of(cls, model: Model, others: Mapping[str, Any], state: Mapping[str, Array]) -> GrowingStream | None:
        """None unless the model's first build has just given this state, for these other inputs."""
        executable, arrays = _only_build(model), {**others, **state}
        if executable is None or not executable.is_native or executable.compiled.appended.keys() != state.keys():
            return None
        storages = {name: x.base for name, x in state.items() if isinstance(x.base, np.ndarray)}
        lengths = {len(x) for x in state.values()}
        if len(storages) != len(state) or len(lengths) != 1 or arrays.keys() != executable.program.inputs.keys():
            return None
        return cls(model, executable, arrays, storages, lengths.pop())

    @property
    def state(self) -> dict[str, Array]:
        return {name: storage[: self._length] for name, storage in self._storages.items()}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """As `Stream.run`."""
        buffers, input_sizes, outputs = self._buffers.copy(), self._sizes, {}
        try:
            if len(inputs) != len(self._inputs):
                return None
            for name, at, own_sizes, dtype, rank in self._inputs:
                buffers[at] = x = inputs[name]
                if (type(x), x.dtype, x.ndim) != (np.ndarray, dtype, rank) or not x.flags.carray:
                    return None
                input_sizes[own_sizes] = x.shape
            for place in self._length_places:
                input_sizes[place] = self._length

            executable: Any = self._variants[_FIRST]
            sizes, found = executable.foresee(input_sizes, self._registers)
            lengths = set(found[: self._length_count])
            if len(lengths) != 1 or (length := lengths.pop()) > self._longest:
                return None
            for name, at, own_sizes, dtype in self._outputs:
                buffers[at] = outputs[name] = np.empty(found[own_sizes], dtype)
            executable.run_on(tuple(buffers), sizes)
        except (LookupError, AttributeError, TypeError, ValueError, MemoryError, Error):
            return None
        self._length = length
        return outputs
