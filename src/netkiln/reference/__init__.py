"""Runs a graph with NumPy: each operator expands, and each primitive evaluates itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import AssumptionError, InputError, UnsupportedError

Sizes = dict[ir.Expr, ir.Dim]


def evaluate(graph: ir.Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The graph's outputs, by name. A sequence is a list, and an absent optional is None."""
    ir.require_known(node.op for node in graph.walk())
    if graph.reread is not None and any(name in graph.defaults and name not in graph.inputs for name in inputs):
        return evaluate(graph.reread(overridden=graph.defaults.keys() & {*inputs, *graph.inputs}), inputs)
    sizes: Sizes = {ir.RUN_COUNT: 0}
    try:
        with ir.Builder(eager=True) as builder:
            builder.equalities.update(sizes)  # for the random operators that deferred nodes turn into
            outputs = ir.Replay(sizes).inline(graph, list(_bind_all(graph, inputs, sizes).values()))
        return {name: _result(value) for name, value in zip(graph.outputs, outputs, strict=True)}
    except MemoryError as error:
        raise InputError(f"these inputs need more memory than this machine can give: {error}") from None
    except AssumptionError:
        if graph.reread is None:
            raise
        return evaluate(graph.reread(), inputs)


def accept(graph: ir.Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All the graph's inputs, checked against its types, with defaults for those left out."""
    with ir.Builder(eager=True):
        return {name: _result(value) for name, value in _bind_all(graph, inputs, {}).items()}


def _bind_all(graph: ir.Graph, inputs: Mapping[str, Any], sizes: Sizes) -> dict[str, ir.Value]:
    absent = {name: None for name, type in graph.declared.items() if isinstance(type, ir.OptionalType)}
    defaults = {name: array for name, array in graph.defaults.items() if name in graph.inputs}
    given = {**absent, **defaults, **inputs}
    if set(given) != set(graph.inputs):
        raise InputError(f"the inputs are {list(graph.inputs)}, not {list(inputs)}")
    values = {name: _bind(name, type, given[name], sizes) for name, type in graph.declared.items()}
    for unmet in ir.symbols_of(dim for type in graph.declared.values() for dim in type.dims()):
        sizes.setdefault(unmet, 0)
    return values


def _bind(name: str, type: ir.Type, content: Any, sizes: Sizes) -> ir.Value:
    if isinstance(type, ir.OptionalType):
        return ir.Absent(type.content)() if content is None else ir.Present()(_bind(name, type.content, content, sizes))
    if not isinstance(type, ir.SequenceType):
        return _bind_tensor(name, type, content, sizes)
    if not isinstance(content, list | tuple):
        raise InputError(f'the input "{name}" is a sequence, so it must be a list of arrays')
    if content and type.empty:
        raise AssumptionError(f'the input "{name}" was empty when the model was built')
    return ir.SequenceOf(type.dtype)(*(_bind_tensor(name, type, element, sizes) for element in content))


def _bind_tensor(
    name: str, type: ir.TensorType | ir.SequenceType | ir.UnknownType, content: Any, sizes: Sizes
) -> ir.Value:
    value = ir.constant(np.asarray(content))
    message = f'the input "{name}" must be {type}, not {value.type}'
    if content is None or (type.dtype is not None and value.dtype != type.dtype):
        raise InputError(message)
    if isinstance(type, ir.UnknownType) or type.shape is None:
        return value
    if value.rank != len(type.shape):
        raise AssumptionError(message)
    for wanted, got in zip(type.shape, value.shape, strict=True):
        if isinstance(wanted, int) and wanted != got:
            raise InputError(message)
        if isinstance(wanted, ir.Expr) and sizes.setdefault(wanted, got) != got:
            raise AssumptionError(f"{message}: {wanted} is {sizes[wanted]} elsewhere")
    return value


def _result(value: ir.Value) -> Any:
    if value.node is not None and isinstance(value.op, ir.SequenceOf | ir.Present | ir.Absent):
        held = [_result(x) for x in value.node.operands]
        return held if isinstance(value.op, ir.SequenceOf) else next(iter(held), None)
    if not value.is_constant:
        raise UnsupportedError(f"{value!r} has no meaning that netkiln knows")
    return np.array(value.constant())
