"""Builds graphs from Python. Every operator class is here too, by name: `from netkiln.build import Conv, Gelu`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netkiln import ir, plugins
from netkiln.errors import ModelError
from netkiln.ir import (
    Graph,
    Step,
    Value,
    concat,
    cond,
    constant,
    equal,
    erf,
    exp,
    log,
    loop,
    maximum,
    minimum,
    parse,
    sqrt,
    stack,
    take,
    tanh,
    where,
)
from netkiln.ir.dtypes import BY_NAME
from netkiln.ir.parsing import parse_type

__all__ = [
    "Graph", "Step", "Value", "concat", "cond", "configure", "constant", "equal", "erf", "exp", "log", "loop",
    "maximum", "minimum", "named", "parse", "sqrt", "stack", "take", "tanh", "trace", "where",
]  # fmt: skip


plugins.import_all("ops")


def __getattr__(name: str) -> Any:
    for kind in ir.OPERATORS.values():
        if kind.__name__ == name and kind.__module__.startswith(("netkiln.ir.", "netkiln.ops.")):
            return kind
    raise AttributeError(f"netkiln.build has no function or operator called {name}")


def trace(function: Callable[..., Value | Mapping[str, Value]], /, **inputs: str) -> Graph:
    """The graph of what a function does to inputs of these types, such as `x="f32[batch, 3]"`.

    The function returns its outputs by name, or one value, which is then called "output".
    """
    plugins.load()
    with ir.Builder() as builder:
        results = function(**{name: builder.input(name, parse_type(type)) for name, type in inputs.items()})
        outputs = {"output": results} if isinstance(results, Value) else results
        if not isinstance(outputs, Mapping) or not all(isinstance(y, Value) for y in outputs.values()):
            raise ModelError(f"the function must return a value or a dict of values, not {results!r}")
        for name, value in outputs.items():
            named(name, value)
        return builder.finish(outputs)


def named(name: str, value: Value) -> Value:
    """The value, which errors, profiles and `configure` now know by this name."""
    value.name = value.name or name
    if (node := value.node) is not None:
        node.origin = node.origin or ir.Origin(name, type(node.op).__name__)
    return value


def _float_type(spelled: DTypeLike) -> ir.DType:
    """By netkiln's name or by NumPy's, which takes "f16" for a long double."""
    with suppress(TypeError):
        if (dtype := np.dtype(BY_NAME.get(str(spelled), spelled))) in ir.FLOATS:
            return dtype
    raise ModelError(f"a compute type must be a float type, not {spelled}")


def configure(graph: Graph, node: str, *, compute: DTypeLike | None = None, implementation: str | None = None) -> Graph:
    """A copy in which the node of this name, or with this output, has a compute type or an implementation."""
    dtype = None if compute is None else _float_type(compute)
    chosen = {
        candidate
        for candidate in graph.walk()
        if node in (candidate.origin and candidate.origin.name, *(y.name for y in candidate.outputs))
        and not all(y.is_constant for y in candidate.outputs)
    }
    if not chosen:
        raise ModelError(f'no node that computes anything is called "{node}"')

    class Tagging(ir.Replay):
        def emit(self, node: ir.Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
            if node in chosen:
                tags = node.compute if dtype is None else dtype, implementation or node.implementation
                node = ir.Node(node.op, node.inputs, node.outputs, node.origin, node.defines, *tags)
            return super().emit(node, inputs)

    result = ir.rebuild(graph, replay=Tagging())
    if (reread := graph.reread) is not None:
        result.reread = lambda **options: configure(
            reread(**options), node, compute=compute, implementation=implementation
        )
    return result
