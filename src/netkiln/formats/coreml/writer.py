"""Writes a graph as an .mlpackage that holds an ML Program for iOS 17 and macOS 14."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.files import replacing
from netkiln.formats.coreml import interface, lowerings, ranks, rows  # noqa: F401 (fill the table)
from netkiln.formats.coreml.emitter import Emitter, Names, Var
from netkiln.formats.coreml.interface import Original, Port, carried_shape
from netkiln.formats.coreml.package import start_package
from netkiln.formats.coreml.ranges import range_of, ranges_of
from netkiln.formats.coreml.scales import keep_scaling_wide
from netkiln.formats.coreml.schema import FEATURES, MODEL, Message
from netkiln.formats.coreml.table import MAX_RANK, TABLE
from netkiln.formats.coreml.tensors import WeightsFile
from netkiln.formats.variables import variables_of
from netkiln.ir import TensorType, dims

_IOS17, _IOS18 = 8, 9
_OPSETS = {_IOS17: "CoreML7", _IOS18: "CoreML8"}
"""By the version of the specification."""

_PRECISIONS = {"fp32": ir.F32, "fp16": ir.F16}


def write(graph: ir.Graph, path: Path, *, precision: Literal["fp32", "fp16"] = "fp32", max_size: int = 4096) -> None:
    """`max_size` is the upper bound of every input size that may vary, if the model can run that small."""
    if precision not in _PRECISIONS:
        raise UnsupportedError(f'the precision is "{precision}", but must be one of {", ".join(_PRECISIONS)}')
    if not isinstance(max_size, int) or not 1 < max_size <= dims.MAX_SYMBOL:
        raise UnsupportedError(f"max_size is {max_size}, but must be from 2 to {dims.MAX_SYMBOL}")
    ir.require_known(node.op for node in graph.walk())
    if variables_of(graph):
        raise UnsupportedError("a model that changes its own variables cannot be written in Core ML")
    # A reader may already have made a constant of an input with a default.
    optional = (graph.defaults.keys() & graph.inputs.keys()) - graph.outputs.keys()
    if frozen := {name: graph.defaults[name] for name in optional}:
        graph = ir.rebuild(graph, values=frozen)
    inputs = [Port.of(name, _tensor_type("input", name, type, 0)) for name, type in graph.declared.items()]
    outputs = [Port.of(name, _tensor_type("output", name, y.type, 1)) for name, y in graph.outputs.items()]
    lowered = TABLE.lower(_with_carried_shapes(graph))
    if precision == "fp16":
        lowered = ir.rebuild(lowered, keep_scaling_wide)
    # Before iOS 18, a model must have an input.
    model, names = MODEL.Model(specificationVersion=_IOS17 if inputs else _IOS18), Names()
    ports = {names.new(port.name): port for port in (*inputs, *outputs)}
    kept = {key: text for key, text in graph.metadata.items() if not key.startswith("netkiln.")}
    model.description.metadata.userDefined.update(kept | {interface.KEY: str(Original(graph.name, ports))})
    with replacing(path) as staged:
        model_file, weights_file = start_package(staged)
        with weights_file.open("wb") as file:
            out = Emitter(names, WeightsFile(file), _PRECISIONS[precision])
            _write_program(model, out, lowered, list(ports), max_size)
            out.weights.finish()
        model_file.write_bytes(model.SerializeToString(deterministic=True))


def _tensor_type(side: str, name: str, type: ir.Type, merged_symbols: int) -> TensorType:
    if isinstance(type, TensorType) and type.dtype != ir.STRING:
        merged = type.shape[: 1 - MAX_RANK] if len(type.shape) > MAX_RANK else ()
        if sum(isinstance(size, ir.Expr) for size in merged) <= merged_symbols:
            return type
    if isinstance(type, ir.UnknownType):
        raise UnsupportedError(f'Core ML needs the rank of the {side} "{name}", which is only known at run time')
    raise UnsupportedError(f'Core ML cannot express the {side} "{name}", which is {type}')


class _WithoutRequirements(ir.Replay):
    """MIL has no assertions."""

    def emit(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        return () if isinstance(node.op, ir.Require) else super().emit(node, inputs)


def _with_carried_shapes(graph: ir.Graph) -> ir.Graph:
    with ir.Builder() as builder:
        arguments = []
        for name, type in graph.declared.items():
            assert isinstance(type, TensorType)
            arguments.append(
                builder.input(name, TensorType(type.dtype, carried_shape(type.shape))).reshape(*type.shape)
            )
        results = zip(graph.outputs, _WithoutRequirements().inline(graph, arguments), strict=True)
        return builder.finish({name: y.reshape(*carried_shape(y.shape)) for name, y in results})


def _feature_type(dtype: ir.DType) -> ir.DType:
    return ir.F16 if dtype == ir.F16 else ir.F32 if dtype in ir.FLOATS else ir.I32


def _describe(features: Message, var: Var) -> Message:
    array = features.add(name=var.name).type.multiArrayType
    array.dataType = FEATURES.ArrayFeatureType.ArrayDataType.Value(var.dtype.name.upper())
    return array


def _write_program(model: Message, out: Emitter, graph: ir.Graph, names: Sequence[str], max_size: int) -> None:
    function, ranges, arguments = model.mlProgram.functions["main"], ranges_of(graph, max_size), []
    model.mlProgram.version, function.opset = 1, _OPSETS[model.specificationVersion]
    for name, x in zip(names, graph.inputs.values(), strict=False):
        var = out.define(Var(name, _feature_type(x.dtype), x.shape), function.inputs.add())
        array = _describe(model.description.input, var)
        sizes = [range_of(size, ranges) for size in x.shape]
        array.shape.extend(size.default for size in sizes)
        for least, _, most in sizes if ir.symbols_of(x.shape) else ():
            array.shapeRange.sizeRanges.add(lowerBound=least, upperBound=most)
        arguments.append(out.cast(var, out.held_as(x.dtype)))
    results = zip(names[len(arguments) :], graph.outputs.values(), out.inline(graph, arguments), strict=True)
    for name, y, result in results:
        var = Var(name, _feature_type(y.dtype), y.shape)
        out.emit("identity", [var], x=out.cast(result, var.dtype))
        out.block.outputs.append(name)
        _describe(model.description.output, var).shape.extend(() if ir.symbols_of(y.shape) else y.shape)
    function.block_specializations[function.opset].CopyFrom(out.block)
