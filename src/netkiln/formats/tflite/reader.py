"""Reads a TFLite model. An operator on quantised tensors is read as Dequantize, the float operator, and Quantize."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netkiln import files, ir
from netkiln.errors import ModelError, NotStaticError, UnsupportedError
from netkiln.formats.tensorflow_ops.calls import call_limits
from netkiln.formats.tensorflow_ops.control import while_loop
from netkiln.formats.tensorflow_ops.registry import Operator
from netkiln.formats.tflite import tensors
from netkiln.formats.tflite.builtins import ACTIVATIONS, BUILTIN_NAMES, BUILTINS, attributes_of
from netkiln.formats.tflite.tensors import listed, name_of
from netkiln.ir import Value

_ON_INTEGERS = ("BITCAST", "CAST", "DENSIFY", "IF", "WHILE")
"""The operators that take and give quantised tensors as they are stored."""


def read(path: Path) -> ir.Graph:
    with ir.Builder() as builder:
        reader = _Reader(content := files.mapped(path))
        reader.refuse_unknown_operators()
        main = reader.model.subgraphs[0]
        given, wanted = (_named(main, indices) for indices in (main.inputs, main.outputs))
        inputs = [builder.input(name, tensors.input_type(tensor)) for name, tensor in given.items()]
        try:
            outputs = reader.run(0, inputs)
        except NotStaticError:
            dtypes = tuple(tensors.dtype_of(tensor.type) for tensor in wanted.values())
            outputs = TfliteModel("TFLite model", dtypes, (), bytes(content)).apply(*inputs)
        return builder.finish(dict(zip(wanted, outputs, strict=True)))


class TfliteModel(ir.Deferred):
    """A whole model in which some rank waits for the inputs."""

    source: bytes

    def translate(self, inputs: Sequence[Value | None]) -> Sequence[Value]:
        return _Reader(memoryview(self.source)).run(0, [x for x in inputs if x is not None])


def _item(items: Sequence[Any] | None, index: int, kind: str) -> Any:
    if not items or not 0 <= index < len(items):
        raise ModelError(f"there is no {kind} {index}")
    return items[index]


def _named(graph: Any, indices: Any) -> dict[str, Any]:
    """Tensors by name. One that is nameless, or whose name is taken, gets its position too."""
    named: dict[str, Any] = {}
    for at, index in enumerate(listed(indices)):
        name = name_of(tensor := _item(graph.tensors, index, "tensor"))
        named[name if name and name not in named else f"{name}:{at}"] = tensor
    return named


class _Reader:
    def __init__(self, content: memoryview) -> None:
        self.content, self.model = content, tensors.parse(content)
        self.calls = call_limits(sum(len(listed(graph.operators)) for graph in self.model.subgraphs))
        self.builtins = {**BUILTINS, "IF": Operator(self._if), "WHILE": Operator(self._while)}

    def _name(self, operator: Any) -> str:
        code = _item(self.model.operatorCodes, operator.opcodeIndex, "operator code")
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        name = BUILTIN_NAMES.get(number, f"builtin {number}")
        return f"{name} {str(code.customCode or b'', errors='replace')}" if name == "CUSTOM" else name

    def refuse_unknown_operators(self) -> None:
        used = {self._name(operator) for graph in self.model.subgraphs for operator in listed(graph.operators)}
        if unknown := sorted(used - self.builtins.keys()):
            raise UnsupportedError(f"these operators are not supported: {', '.join(unknown)}")

    def run(self, index: int, inputs: Sequence[Value]) -> Sequence[Value]:
        graph = _item(self.model.subgraphs, index, "subgraph")
        if len(inputs) != len(listed(graph.inputs)):
            raise ModelError(f"subgraph {index} cannot take {len(inputs)} inputs")
        values = dict(zip(listed(graph.inputs), inputs, strict=True))

        def lookup(at: int) -> Value:
            if at not in values:
                tensor = _item(graph.tensors, at, "tensor")
                buffer = _item(self.model.buffers, tensor.buffer, "buffer")
                bind(at, tensors.stored_value(tensor, buffer, self.content))
            return values[at]

        def bind(at: int, value: Value) -> None:
            values[at], value.name = value, value.name or name_of(graph.tensors[at])

        def real(at: int) -> Value:
            value, tensor = lookup(at), _item(graph.tensors, at, "tensor")
            return tensors.dequantised(value, tensor) if tensors.is_quantised(tensor) else value

        with self.calls.inside(len(listed(graph.operators))):
            for operator in listed(graph.operators):
                name, targets = self._name(operator), listed(operator.outputs)
                results = [_item(graph.tensors, at, "tensor") for at in targets]
                with ir.current_builder().at(ir.Origin(name_of(_item(results, 0, "output")), name)):
                    fetch = lookup if name in _ON_INTEGERS else real
                    operands = [None if at == -1 else fetch(at) for at in listed(operator.inputs)]
                    for at, value in zip(targets, self._apply(name, operator, operands, results), strict=True):
                        bind(at, value)
        return [lookup(at) for at in listed(graph.outputs)]

    def _apply(self, name: str, operator: Any, inputs: Sequence[Value | None], results: Sequence[Any]) -> list[Value]:
        builtin = self.builtins[name]
        attributes = attributes_of(operator.builtinOptions, tensors.dtype_of(results[-1].type))
        outputs = builtin.apply(inputs, attributes)[: len(results)]
        if len(outputs) < len(results):
            raise ModelError(f"it gives {len(outputs)} outputs, not {len(results)}")
        if (fused := "fused_activation_function") not in builtin.attributes:
            if (activation := attributes.get(fused, "NONE")) not in ACTIVATIONS:
                raise UnsupportedError(f"the fused activation {activation} is not supported")
            outputs = [ACTIVATIONS[activation](y) for y in outputs]
        if name in _ON_INTEGERS:
            return outputs
        return [
            tensors.quantised(y, tensor)
            if y.dtype in ir.FLOATS and tensors.is_quantised(tensor)
            else y.astype(tensors.dtype_of(tensor.type))
            for y, tensor in zip(outputs, results, strict=True)
        ]

    def _if(
        self, condition: Value, *inputs: Value, then_subgraph_index: int, else_subgraph_index: int
    ) -> Sequence[Value]:
        return ir.cond(
            condition, lambda: self.run(then_subgraph_index, inputs), lambda: self.run(else_subgraph_index, inputs)
        )

    def _while(self, *inputs: Value, cond_subgraph_index: int, body_subgraph_index: int) -> Sequence[Any]:
        condition, body = (functools.partial(self.run, index) for index in (cond_subgraph_index, body_subgraph_index))
        return while_loop(condition, body, inputs)
