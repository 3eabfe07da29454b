"""A model that keeps some of its outputs, and takes them as inputs on its next run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from netkiln import forks
from netkiln.errors import InputError, ModelError
from netkiln.runtime.arrays import STRING, Array, accept, as_array, storage_type
from netkiln.runtime.builds import Interface, Port, State
from netkiln.runtime.growth import make_room
from netkiln.runtime.model import Model
from netkiln.runtime.streaming import GrowingStream, Stream


class StatefulModel:
    """One sequence of runs. `clone` gives another, which shares the code and the weights."""

    def __init__(self, model: Model, state: Mapping[str, Any] | None = None, opening: Model | None = None) -> None:
        """`opening` takes no state, and makes the first run of a sequence. Its outputs start the state."""
        self._model, self._layout, self._running = model, model._interface.state, forks.Lock()
        self._opening, self._halved = opening, model._interface.halved
        self._growing = [name for name, each in self._layout.items() if each.axis is not None]
        self._sources = {name: each.output for name, each in self._layout.items()} | dict(model._interface.held)
        """Every part of the state, with the output that gives it."""
        self.threads, presents = model.threads, set(self._sources.values())
        inputs = model.inputs | (opening.inputs if opening else {})
        self.inputs: dict[str, Port] = {name: x for name, x in inputs.items() if name not in self._sources}
        self.outputs: dict[str, Port] = {name: y for name, y in model.outputs.items() if name not in presents}
        self._interface = Interface(self.inputs, self.outputs, model._interface.overridable)
        self._stored: dict[str, Array] = {}
        self._held: dict[str, Array] = {}
        """The parts that no run changes."""
        self._emptied: dict[str, Array] = {}
        """The growing parts of the last sequence, cut to nothing. Their memory is quicker to fill than a new one."""
        self._stream: Stream | GrowingStream | None = None
        """Holds the state instead, while there is one."""
        self._shapes: object = None
        """Those of the inputs of the last run that went the general way."""
        self.reset(state)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs that are not state. A run that fails leaves the state as it was."""
        with self._running:
            if (stream := self._stream) is not None and (outputs := stream.run(inputs)) is not None:
                return outputs
            given = accept(self._interface, inputs)
            if self._opening is not None:
                if stream is None and not (self._stored or self._held):
                    return self._open(self._opening, given)
                given = _taken_by(self._model, given)
            if stream is not None and (outputs := stream.run(given)) is not None:  # they were lists or tensors
                return outputs
            stored = self._current()
            for name in self._model._interface.held.keys() - self._held.keys():
                raise InputError(f'no run of this model gives the state "{name}"; give its value to reset()')
            blank = {name: self._blank(name, given) for name in self._layout if name not in stored}
            outputs = self._model.run({**given, **blank, **stored, **self._held})
            stored = {name: outputs.pop(each.output) for name, each in self._layout.items()}
            # Nothing may keep the old arrays, or the state would be held twice while it moves.
            self._stream, self._stored, self._emptied, stream = None, stored, {}, None
            make_room(stored, self._growing)
            self._stream = self._stream_after(given)
            if self._stream is not None:
                self._stored = {}
        return outputs

    def _stream_after(self, given: Mapping[str, Any]) -> Stream | GrowingStream | None:
        if self._growing:
            return GrowingStream.of(self._model, {**given, **self._held}, self._stored)
        # Making a stream costs more than a run, so wait until two in a row have had the same shapes.
        earlier, self._shapes = self._shapes, [getattr(x, "shape", None) for x in given.values()]
        return Stream.of(self._model, given, self._stored) if earlier == self._shapes else None

    def _open(self, opening: Model, given: Mapping[str, Any]) -> dict[str, Any]:
        outputs = opening.run(_taken_by(opening, given))
        for output in {*self._sources.values(), *self.outputs} - outputs.keys():
            raise ModelError(f'the first run of a sequence does not give "{output}"', file=opening._source.name)
        self._start_from({name: outputs[output] for name, output in self._sources.items()})
        return {name: outputs[name] for name in self.outputs}

    def _current(self) -> dict[str, Array]:
        return self._stored if self._stream is None else self._stream.state

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by the inputs' names."""
        with self._running:
            changing = {name: _moved(x, 0, self._layout[name].axis) for name, x in self._current().items()}
            return {
                name: x.astype(np.float32 if name in self._halved else x.dtype, order="C")
                for name, x in (changing | self._held).items()
            }

    @property
    def length(self) -> int | None:
        """How far the state has grown. None if a part of it does not grow, or if the parts differ."""
        with self._running:
            return self._length()

    def _length(self) -> int | None:
        stored, lengths = self._current(), set()
        for name, each in self._layout.items():
            if (axis := _stored_length_axis(each)) is None:
                return None
            lengths.add(stored[name].shape[axis] if name in stored else 0)
        return lengths.pop() if len(lengths) == 1 else None

    def truncate(self, length: int) -> None:
        """Cut the state back to this length, so that the next run goes on from there."""
        with self._running:
            if (now := self._length()) is None:
                raise InputError("this state cannot be cut back: its parts do not all grow, or differ in length")
            if not isinstance(length, int | np.integer) or not 0 <= length <= now:
                raise InputError(f"a state of length {now} cannot be cut back to {length!r}")
            if length == 0:
                held = self._held if self._opening is None else {}
                self._start_from({})
                self._held = held
                return
            cut = {}
            for name, x in self._current().items():
                # A view keeps its storage, which the next run grows into again.
                earlier_axes = (slice(None),) * (_stored_length_axis(self._layout[name]) or 0)
                cut[name] = x[*earlier_axes, :length]
            self._stream, self._stored, self._shapes = None, cut, None

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Start again from this state.

        A part that is left out starts as the model says if it is a variable, empty if it grows, and else as zeros.
        """
        with self._running:
            self._start_from(state or {})

    def _start_from(self, state: Mapping[str, Any]) -> None:
        stored, held = {}, {}
        for name, content in state.items():
            if name not in self._sources:
                raise InputError(f'"{name}" is not part of the state: {", ".join(self._sources)}')
            port = self._model.inputs[name]
            array = as_array(name, content, port.dtype)
            if array.ndim != len(port.shape or ()) or (name in self._halved and array.dtype != np.float32):
                raise InputError(f'the input "{name}" must be {port}, not {array.dtype}{list(array.shape)}')
            if name in self._layout:
                stored[name] = self._as_stored(name, _moved(array, self._layout[name].axis, 0))
            else:
                held[name] = self._as_stored(name, array)
        for name, each in self._layout.items():
            if each.is_own and name not in stored:
                stored[name] = self._blank(name, {})
        earlier = self._emptied | self._current()
        self._emptied = {name: earlier[name][:0] for name in self._growing if name in earlier and name not in stored}
        self._stream, self._stored, self._held, self._shapes = None, stored, held, None

    def _as_stored(self, name: str, array: Array) -> Array:
        """A copy, in the type that compiled code takes."""
        return array.astype(np.float16 if name in self._halved else array.dtype, order="C")

    def _blank(self, name: str, given: Mapping[str, Any]) -> Array:
        if (first := self._layout[name].first) is not None:
            return np.array(first)
        port, sizes = self._model.inputs[name], self._named_sizes(given)
        empty_axes = self._layout[name].axis, self._layout[name].length_axis
        shape = [0 if at in empty_axes else sizes.get(x, x) for at, x in enumerate(port.shape or ())]
        known = [size for size in shape if isinstance(size, int)]
        if known != shape or port.dtype is None:
            raise InputError(f'no input tells the shape of the state "{name}", {port}; give its first value to reset()')
        blank = np.full(known, "", object) if port.dtype == STRING else np.zeros(known, storage_type(port.dtype))
        blank = self._as_stored(name, _moved(blank, self._layout[name].axis, 0))
        emptied = self._emptied.get(name, blank)
        return emptied if (emptied.shape, emptied.dtype) == (blank.shape, blank.dtype) else blank

    def _named_sizes(self, given: Mapping[str, Any]) -> dict[object, int]:
        arrays = ((port, given.get(name)) for name, port in self.inputs.items())
        pairs = (zip(port.shape or (), x.shape, strict=False) for port, x in arrays if isinstance(x, np.ndarray))
        return {dim: size for pair in pairs for dim, size in pair if isinstance(dim, str)}

    def clone(self) -> StatefulModel:
        return StatefulModel(self._model, self.state, self._opening)

    def close(self) -> None:
        """Closes every clone too."""
        self._model.close()
        if self._opening is not None:
            self._opening.close()
        self.reset()
        self._emptied = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[StatefulModel], tuple[Model, dict[str, Array], Model | None]]:
        return StatefulModel, (self._model, self.state, self._opening)


def keeping_state(model: Model) -> Model | StatefulModel:
    """The model as its caller gets it."""
    return StatefulModel(model) if model._interface.state else model


def _taken_by(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    interface = model._interface
    return {name: x for name, x in given.items() if name in interface.inputs or name in interface.overridable}


def _stored_length_axis(state: State) -> int | None:
    return state.length_axis if state.axis is None else 0


def _moved(array: Array, source: int | None, destination: int | None) -> Array:
    return array if source is None or destination is None else np.moveaxis(array, source, destination)
