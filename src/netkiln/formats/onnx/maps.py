"""A model's maps, which callers see as dicts. Inside the graph, a map is a row of its values.

The keys are kept in the graph's metadata, where `netkiln.maps` finds them.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.onnx.functions import all_nodes
from netkiln.formats.onnx.library import TensorProto, onnx
from netkiln.formats.onnx.ml import ML
from netkiln.maps import METADATA_KEY, MapInput, parse_maps

_KEY_TYPES: dict[int, str] = {TensorProto.INT64: "int64", TensorProto.STRING: "string"}
_VALUE_TYPES = {**_KEY_TYPES, TensorProto.FLOAT: "float", TensorProto.DOUBLE: "double"}
_CODES = {name: code for code, name in _VALUE_TYPES.items()}


def flatten_maps(model: onnx.ModelProto) -> None:
    """Make the model's inputs and outputs that are maps into tensors, and describe the maps in its metadata."""
    graph = model.graph
    inputs = {info.name: _flatten_input(info, graph) for info in graph.input if info.type.HasField("map_type")}
    outputs: dict[str, list[int | str]] = {}
    for node in all_nodes(graph.node):
        if _is(node, "ZipMap") and node.output:
            outputs |= dict.fromkeys(_flatten_output(node, graph), _keys(node))
    if inputs or outputs:
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"inputs": inputs, "outputs": outputs}))


def _is(node: onnx.NodeProto, operator: str) -> bool:
    return node.op_type == operator and node.domain == ML


def _keys(node: onnx.NodeProto) -> list[int | str]:
    """The labels of a ZipMap, or the vocabulary of a DictVectorizer."""
    strings = (text.decode(errors="surrogateescape") for attribute in node.attribute for text in attribute.strings)
    return [*strings, *(number for attribute in node.attribute for number in attribute.ints)]


def _uses(name: str, graph: onnx.GraphProto) -> tuple[set[str], list[onnx.NodeProto]]:
    """All the names that Identity nodes give a value, and the other nodes that use it."""
    names, nodes = {name}, list(all_nodes(graph.node))
    copies = [node for node in nodes if node.op_type == "Identity"]
    while more := {y for node in copies if not names.isdisjoint(node.input) for y in node.output} - names:
        names |= more
    return names, [node for node in nodes if node.op_type != "Identity" and not names.isdisjoint(node.input)]


def _flatten_output(zip_map: onnx.NodeProto, graph: onnx.GraphProto) -> list[str]:
    """The names of the outputs that are this node's maps."""
    names, users = _uses(zip_map.output[0], graph)
    if users or not any(node is zip_map for node in graph.node):
        raise UnsupportedError(f'the maps "{zip_map.output[0]}" can only be an output of the model')
    for info in (*graph.output, *graph.value_info):
        if info.name in names:
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    return [info.name for info in graph.output if info.name in names]


def _flatten_input(info: onnx.ValueInfoProto, graph: onnx.GraphProto) -> MapInput:
    kinds = info.type.map_type
    key_type, value_type = _KEY_TYPES.get(kinds.key_type), _VALUE_TYPES.get(kinds.value_type.tensor_type.elem_type)
    if key_type is None or value_type is None:
        raise UnsupportedError(f'the input "{info.name}" is not a map from int64 or strings to single values')
    names, users = _uses(info.name, graph)
    is_output = any(output.name in names for output in graph.output)
    if all(_is(node, "DictVectorizer") for node in users) and not is_output:
        form = MapInput(key_type, value_type, _shared_vocabulary(users, graph))
    elif len(users) == 1 and _is(users[0], "CastMap") and not is_output:
        form = _cast_form(users[0], MapInput(key_type, value_type, None))
    else:
        raise UnsupportedError(f'the map "{info.name}" must go only to DictVectorizers, or to one CastMap')
    element = TensorProto.STRING if form.as_text else _CODES[value_type]
    info.type.CopyFrom(
        onnx.helper.make_tensor_type_proto(element, [1, form.size if form.keys is None else len(form.keys)])
    )
    return form


def _shared_vocabulary(vectorizers: list[onnx.NodeProto], graph: onnx.GraphProto) -> list[int | str]:
    """All their vocabularies, end to end. If there are several, each node is made to pick out its own part."""
    keys: list[int | str] = []
    for node in vectorizers:
        start = len(keys)
        keys += _keys(node)
        if len(vectorizers) > 1 and node.output:
            columns = onnx.numpy_helper.from_array(np.arange(start, len(keys)), f"{node.output[0]}/columns")
            graph.initializer.append(columns)
            node.op_type = "ArrayFeatureExtractor"
            node.input.append(columns.name)
            node.ClearField("attribute")
    return keys


def _cast_form(node: onnx.NodeProto, form: MapInput) -> MapInput:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if "map_form" in attributes and attributes["map_form"].s == b"SPARSE":
        form = form._replace(size=attributes["max_map"].i if "max_map" in attributes else 1)
        if not 0 < (form.size or 0) < 2**31:
            raise ModelError(f"the max_map of a CastMap cannot be {form.size}")
    return form._replace(as_text="cast_to" in attributes and attributes["cast_to"].s == b"TO_STRING")


def restore_maps(model: onnx.ModelProto) -> None:
    """The reverse of `flatten_maps`, so that a written model has the interface that it was read with."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if METADATA_KEY not in metadata:
        return
    inputs, outputs = parse_maps(metadata[METADATA_KEY])
    onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if key != METADATA_KEY})
    if all(entry.domain != ML for entry in model.opset_import):
        model.opset_import.add(domain=ML, version=1)
    graph = model.graph
    for info in _named(graph.input, inputs):
        form = inputs[info.name]
        operator, attributes = _vectorizer(form)
        graph.node.insert(
            0, onnx.helper.make_node(operator, [info.name], [_inner_name(info, graph)], None, None, ML, **attributes)
        )
        info.type.CopyFrom(_map_type(form.key_type, form.value_type))
    for info in _named(graph.output, outputs):
        keys = outputs[info.name]
        key_type = "string" if isinstance(keys[0], str) else "int64"
        labels: dict[str, Any] = {f"classlabels_{key_type}s": keys}
        graph.node.append(onnx.helper.make_node("ZipMap", [_inner_name(info, graph)], [info.name], domain=ML, **labels))
        info.type.CopyFrom(onnx.helper.make_sequence_type_proto(_map_type(key_type, "float")))


def _named(infos: Iterable[onnx.ValueInfoProto], maps: Mapping[str, object]) -> list[onnx.ValueInfoProto]:
    return [info for info in infos if info.name in maps]


def _map_type(key_type: str, value_type: str) -> onnx.TypeProto:
    return onnx.helper.make_map_type_proto(
        _CODES[key_type], onnx.helper.make_tensor_type_proto(_CODES[value_type], None)
    )


def _vectorizer(form: MapInput) -> tuple[str, dict[str, Any]]:
    """The operator that makes the map into the row that the graph takes, and its attributes."""
    if form.keys is not None:
        return "DictVectorizer", {f"{form.key_type}_vocabulary": form.keys}
    cast = {"cast_to": "TO_STRING" if form.as_text or form.value_type == "string" else "TO_FLOAT"}
    return "CastMap", cast if form.size is None else {**cast, "map_form": "SPARSE", "max_map": form.size}


def _inner_name(info: onnx.ValueInfoProto, graph: onnx.GraphProto) -> str:
    """Give the graph's nodes another name for an input or an output."""
    inner = f"{info.name}/values"
    for node in all_nodes(graph.node):
        for names in (node.input, node.output):
            names[:] = [inner if name == info.name else name for name in names]
    return inner
