"""Writes a graph as an ONNX model."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from netkiln import files, ir
from netkiln.errors import Error, UnsupportedError
from netkiln.formats.onnx.deferred import OnnxNode
from netkiln.formats.onnx.emitter import Draft, Emitter, writer_of
from netkiln.formats.onnx.functions import all_nodes
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.maps import restore_maps
from netkiln.formats.onnx.reader import opsets_of
from netkiln.formats.onnx.table import TABLE
from netkiln.formats.onnx.tensors import CODES
from netkiln.formats.onnx.types import type_proto

OLDEST_OPSET = 13
DEFAULT_OPSET = 21

_INLINE_LIMIT = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_SMALL = 1024  # bytes; shape inference reads such tensors, so they stay in the model
_ALIGNMENT = 4096


def write(graph: ir.Graph, path: Path, *, opset: int | None = None, external_data: bool = False) -> None:
    """With no `opset`, this takes 21, or a later one if it must. Weights go in NAME.data if asked, or beyond 2 GB."""
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(f"netkiln writes opsets {OLDEST_OPSET} to {newest}, not {opset}")
    graph = _with_defaults_as_inputs(graph)
    model, arrays = _first_model(graph, range(_least_opset(graph), newest + 1) if opset is None else [opset])
    with files.replacing(path) as staged:
        if external_data or sum(array.nbytes for array in arrays.values()) > _INLINE_LIMIT:
            arrays = _store_beside(model, arrays, staged.with_name(f"{path.name}.data"))
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
        staged.write_bytes(model.SerializeToString())


def _first_model(graph: ir.Graph, opsets: Sequence[int]) -> tuple[onnx.ModelProto, dict[str, ir.Array]]:
    for opset in opsets:
        try:
            return _model(graph, opset)
        except UnsupportedError as error:
            cause = error.cause
    raise UnsupportedError(f"in opset {opsets[-1]}, {cause}")


def _least_opset(graph: ir.Graph) -> int:
    """Nodes that were kept untranslated are best written in the opset that they came from."""
    kept = (opsets_of(node.op.model.opset_import) for node in graph.walk() if isinstance(node.op, OnnxNode))
    return max(OLDEST_OPSET, max((opsets[""] for opsets in kept if "" in opsets), default=DEFAULT_OPSET))


def _with_defaults_as_inputs(graph: ir.Graph) -> ir.Graph:
    """The graph with its folded defaults as inputs again: all, or else the floats, if its shapes stay as well known."""

    def unknowns(graph: ir.Graph) -> int:
        return sum(len(node.defines) + isinstance(node.op, ir.Deferred) for node in graph.walk())

    floats = {name for name, array in graph.defaults.items() if array.dtype in ir.FLOATS or name in graph.inputs}
    for names in (set(graph.defaults), floats):
        if graph.reread is not None and names - set(graph.inputs):
            try:
                other = graph.reread(distinct_dims=False, overridden=names)
            except Error:
                continue
            if unknowns(other) <= unknowns(graph):
                other.name, other.metadata = graph.name, graph.metadata
                return other
    return graph


def _model(source: ir.Graph, opset: int) -> tuple[onnx.ModelProto, dict[str, ir.Array]]:
    """The model without its initializers, and their arrays."""
    graph = TABLE.lower(source, opset, writer_of)
    out = Emitter(draft := Draft({"": opset}))
    draft.taken.update(dict.fromkeys([*graph.inputs, *graph.outputs], 0))
    for name, value in graph.inputs.items():
        if graph.outputs.get(name, value) is not value:
            raise UnsupportedError(f'in ONNX, an input and another output cannot both be called "{name}"')
        out.bind(value, name, graph.declared[name])
    out.write(graph, list(graph.outputs))
    nodes, used = _needed(out.nodes, graph.outputs)
    info = functools.partial(_value_info, given=ir.symbols_of(d for x in graph.declared.values() for d in x.dims()))
    inputs = [info(name, type, None) for name, type in graph.declared.items()]
    outputs = [info(name, y.type, draft.annotations.get(y)) for name, y in graph.outputs.items()]
    opsets = [onnx.helper.make_opsetid(*item) for item in draft.opsets.items()]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, graph.name or "graph", inputs, outputs),
        opset_imports=opsets,
        ir_version=onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True),
        producer_name="netkiln",
        producer_version=_own_version(),
    )
    onnx.helper.set_model_props(model, graph.metadata)
    restore_maps(model)
    defaults = {name: array for name, array in graph.defaults.items() if name in graph.inputs}
    return model, defaults | {name: array for name, array in draft.initializers.items() if name in used}


def _value_info(
    name: str, type: ir.Type, annotation: onnx.TypeProto | None, given: frozenset[ir.Symbol]
) -> onnx.ValueInfoProto:
    def name_of(dim: ir.Expr) -> str | None:
        return str(dim) if dim.symbols <= given and not any(symbol.serial for symbol in dim.symbols) else None

    return onnx.helper.make_value_info(name, type_proto(type, name_of) if annotation is None else annotation)


def _needed(nodes: list[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs need, and the names that those use."""
    used, kept = set(outputs), []
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            kept.append(node)
            used.update(name for inner in all_nodes([node]) for name in inner.input if name)
    return kept[::-1], used


def _store_beside(model: onnx.ModelProto, arrays: Mapping[str, ir.Array], path: Path) -> dict[str, ir.Array]:
    """Write the large arrays into a file, add initializers that refer to them, and give the other arrays."""
    small = {name: array for name, array in arrays.items() if array.nbytes <= _SMALL or array.dtype == ir.STRING}
    with path.open("wb") as file:
        for name, array in arrays.items():
            if name not in small:
                packed = ir.dtypes.bit_width(array.dtype) % 8
                data = onnx.numpy_helper.from_array(array).raw_data if packed else np.ravel(array).view(np.uint8).data
                offset = file.seek(-file.tell() % _ALIGNMENT, 1)
                tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=CODES[array.dtype])
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in {"location": path.name, "offset": offset, "length": file.write(data)}.items():
                    tensor.external_data.add(key=key, value=str(value))
    return small


def _own_version() -> str:
    from importlib.metadata import version  # slow to import, and reading a model does not need it

    return version("netkiln")
