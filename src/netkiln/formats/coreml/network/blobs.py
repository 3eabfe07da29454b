"""Runs layers in order. Unlike MIL's values, a blob may be written again, which is how loops carry state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NoReturn, TypeAlias

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.coreml.network.table import LAYERS
from netkiln.formats.coreml.schema import Message
from netkiln.formats.coreml.table import reading
from netkiln.formats.nesting import Nesting
from netkiln.ir import Value


class _Flag(Enum):
    """The bools that the innermost loop keeps among the blobs."""

    SKIPPING = auto()
    STOPPING = auto()


_Key: TypeAlias = str | _Flag
_Layers: TypeAlias = Sequence[Message]

_JUMPS = {"loopContinue": [_Flag.SKIPPING], "loopBreak": [_Flag.SKIPPING, _Flag.STOPPING]}
"""The flags that each sets."""

CONTROL = {"branch", "loop", *_JUMPS}


def kind_of(layer: Message) -> str:
    return str(layer.WhichOneof("layer"))


def within(layers: Iterable[Message], *, loops: bool = True) -> Iterator[Message]:
    """The layers and all that their branches hold, and perhaps their loops."""
    for layer in layers:
        yield layer
        if layer.HasField("branch"):
            yield from within([*layer.branch.ifBranch.layers, *layer.branch.elseBranch.layers], loops=loops)
        if layer.HasField("loop") and loops:
            yield from within([*layer.loop.conditionNetwork.layers, *layer.loop.bodyNetwork.layers])


def _flags(layers: _Layers) -> list[_Flag]:
    return [flag for layer in within(layers, loops=False) for flag in _JUMPS.get(kind_of(layer), ())]


def _written(layers: _Layers) -> dict[_Key, None]:
    return dict.fromkeys([*(name for layer in within(layers) for name in layer.output), *_flags(layers)])


class Blobs(dict[_Key, Value]):
    def __init__(self, nesting: Nesting, values: Mapping[_Key, Value]) -> None:
        super().__init__(values)
        self._nesting = nesting

    def __missing__(self, key: _Key) -> NoReturn:
        raise ModelError(f'"{key}" is not defined')

    def run(self, layers: _Layers) -> Blobs:
        with self._nesting.inside(len(layers)):
            for done, layer in enumerate(layers, 1):
                with reading(ir.Origin(layer.name, kind_of(layer))):
                    self._read(layer)
                if _flags([layer]):
                    self._choose(self[_Flag.SKIPPING], [], layers[done:])
                    break
        return self

    def _read(self, layer: Message) -> None:
        kind, inputs = kind_of(layer), self._select(layer.input)
        if kind == "branch":
            (condition,) = inputs
            self._choose(condition, layer.branch.ifBranch.layers, layer.branch.elseBranch.layers)
        elif kind == "loop":
            self._loop(layer.loop, *inputs)
        elif kind not in _JUMPS:
            found = LAYERS[kind](getattr(layer, kind), *inputs)
            self._write(layer.output, [found] if isinstance(found, Value) else found)
        elif _Flag.SKIPPING in self:
            self.update(dict.fromkeys(_JUMPS[kind], ir.constant(True)))
        else:
            raise ModelError("it is not in the body of a loop")

    def _write(self, names: Sequence[str], results: Sequence[Value]) -> None:
        if len(results) < len(names):
            raise ModelError(f"it gives {len(results)} outputs, not {len(names)}")
        for name, result in zip(names, results, strict=False):
            self[name] = value = (result if result.rank else result[None]).astype(ir.F32)
            value.name = value.name or name

    def _select(self, keys: Iterable[_Key]) -> list[Value]:
        return [self[key] for key in keys]

    def _choose(self, condition: Value, then: _Layers, otherwise: _Layers) -> None:
        """A new blob outlives the branches only if both write it."""
        first, second = _written(then), _written(otherwise)
        keys = [key for key in first | second if key in self or (key in first and key in second)]
        results = ir.cond(
            condition,
            lambda: Blobs(self._nesting, self).run(then)._select(keys),
            lambda: Blobs(self._nesting, self).run(otherwise)._select(keys),
        )
        self.update(zip(keys, results, strict=True))

    def _loop(self, p: Message, limit: Value | None = None) -> None:
        test, body = p.conditionNetwork.layers, p.bodyNetwork.layers
        self.run(test)
        names = [key for key in _written([*test, *body]) if isinstance(key, str) and key in self]

        def step(_: Value, *carried: Value) -> ir.Step:
            inner = Blobs(self._nesting, self | dict.fromkeys(_Flag, ir.constant(False)))
            inner.update(zip(names, carried, strict=True))
            stopping = inner.run(body)[_Flag.STOPPING]
            inner._choose(stopping, [], test)
            goes_on = inner[p.conditionVar].astype(ir.BOOL) & ~stopping if p.conditionVar else ~stopping
            return ir.Step(inner._select(names), goes_on=goes_on)

        starts = self[p.conditionVar] if p.conditionVar else None
        most = p.maxLoopIterations or (None if p.conditionVar else 0)
        results = ir.loop(most if limit is None else limit, self._select(names), step, starts)
        self.update(zip(names, results, strict=True))
