"""ONNX's functions: a model's own, and the bodies that define standard operators."""

import copy
import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.onnx.library import AttributeProto, onnx
from netkiln.formats.onnx.types import type_proto

NESTING_LIMIT = 64
NODE_LIMIT = 1 << 20
_BYTES_A_NODE = 256  # so much of attributes and names counts as one more node

_Key = tuple[str, str, str]
"""A function's domain, name and overload."""

_PLAIN_KINDS = frozenset([AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.TENSOR])
"""The commonest kinds of attribute. To look for graphs in one would make protobuf build an empty list."""


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    graphs: list[onnx.GraphProto] = []
    for attribute in node.attribute:
        if (kind := attribute.type) == AttributeProto.GRAPH:
            graphs.append(attribute.g)
        elif kind not in _PLAIN_KINDS:
            graphs += attribute.graphs
    return graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from all_nodes(graph.node)


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def schema_of(node: onnx.NodeProto, opset: int) -> "onnx.defs.OpSchema | None":
    try:
        return onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    except (onnx.defs.SchemaError, TypeError):
        return None


def means_the_same(node: onnx.NodeProto, opset: int, other: int) -> bool:
    """Whether ONNX has not redefined the node's operator between two opsets."""
    first, second = (schema and schema.since_version for schema in (schema_of(node, opset), schema_of(node, other)))
    return first == second


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with each call of its own functions replaced by the function's nodes."""
    if not model.functions:
        return model
    functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
    room, serials = NODE_LIMIT + sum(_bulk(f.node) for f in model.functions), itertools.count()
    _check_calls(functions, model.graph, room)
    _merge_opsets(model)

    def inlined(nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[onnx.NodeProto]:
        # The limits are checked here too, since a graph that is passed as an attribute can hold calls.
        nonlocal room
        for node in nodes:
            if function := functions.get(_callee(node)):
                room -= _bulk(function.node) + _bulk_of_references(function, node)
                _require_room(room, depth + 1)
                prefix = f"{node.name or node.op_type}#{next(serials)}/"
                yield from inlined(_called(function, node, prefix), depth + 1)
                continue
            for graph in subgraphs_of(node):
                _refill(graph.node, inlined(graph.node, depth + 1))
            yield node

    try:
        _refill(model.graph.node, inlined(model.graph.node, 0))
    except DecodeError:  # how protobuf refuses to copy a deep message
        raise UnsupportedError(f"branches and loops nest more than {ir.limits.MAX_BODY_DEPTH} deep") from None
    return model


def _callee(node: onnx.NodeProto) -> _Key:
    return domain_of(node), node.op_type, node.overload


def _bulk(nodes: Sequence[onnx.NodeProto]) -> int:
    return sum(1 for _ in all_nodes(nodes)) + sum(node.ByteSize() for node in nodes) // _BYTES_A_NODE


def _bulk_of_references(function: onnx.FunctionProto, call: onnx.NodeProto) -> int:
    """What the attributes that a call passes add to the function's nodes."""
    given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    bulks = {name: a.ByteSize() // _BYTES_A_NODE + _bulk(a.g.node) for name, a in given.items()}
    return sum(bulks.get(a.ref_attr_name, 0) for node in all_nodes(function.node) for a in node.attribute)


def _require_room(room: int, depth: int) -> None:
    if depth > NESTING_LIMIT:
        raise UnsupportedError(f"functions nest more than {NESTING_LIMIT} deep")
    if room < 0:
        raise UnsupportedError(f"functions expand to more than {NODE_LIMIT} nodes")


def _refill(field: Any, items: Iterable[Any]) -> None:
    kept = [copy.deepcopy(item) for item in items]
    del field[:]
    field.extend(kept)


def _called(function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str) -> list[onnx.NodeProto]:
    """The function's nodes for one call. ONNX's own inliner drops the defaults of attributes."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(f'a call of "{function.name}" has too many inputs or outputs')
    names: dict[str, str] = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}

    def renamed(name: str) -> str:
        return names.get(name, prefix + name)

    def resolved(attribute: AttributeProto) -> AttributeProto:
        result = copy.deepcopy(given[attribute.ref_attr_name] if attribute.ref_attr_name else attribute)
        result.name = attribute.name
        return result

    nodes = [copy.deepcopy(node) for node in function.node]
    for node in reversed(list(all_nodes(nodes))):  # inner nodes first, since a node's attributes are then copied
        node.name = prefix + (node.name or node.op_type)
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        for graph in subgraphs_of(node):
            sparse = [tensor.values for tensor in graph.sparse_initializer]
            for item in (*graph.input, *graph.output, *graph.initializer, *sparse):
                item.name = renamed(item.name)
        _refill(
            node.attribute, (resolved(a) for a in node.attribute if not a.ref_attr_name or a.ref_attr_name in given)
        )
    pairs = zip(function.output, call.output, strict=False)
    return nodes + [onnx.helper.make_node("Identity", [renamed(inner)], [outer]) for inner, outer in pairs if outer]


def _merge_opsets(model: onnx.ModelProto) -> None:
    versions = {domain_of(entry): entry.version for entry in model.opset_import}
    for function in model.functions:
        for entry in function.opset_import:
            if (domain := domain_of(entry)) not in versions:
                model.opset_import.append(entry)
            version = versions.setdefault(domain, entry.version)
            for node in all_nodes(function.node) if version != entry.version else ():
                if domain_of(node) == domain and not means_the_same(node, version, entry.version):
                    cause = f"uses {node.op_type} of opset {entry.version}, which the model's opset {version} redefines"
                    raise ModelError(f'the function "{function.name}" {cause}')


def _check_calls(functions: Mapping[_Key, onnx.FunctionProto], graph: onnx.GraphProto, room: int) -> None:
    """Refuse, before any is inlined, functions that call themselves or that would nest or grow beyond the limits."""

    def calls(nodes: Iterable[onnx.NodeProto]) -> list[_Key]:
        return [key for key in map(_callee, all_nodes(nodes)) if key in functions]

    callees = {key: calls(function.node) for key, function in functions.items()}
    depths, bulks = dict[_Key, int](), dict[_Key, int]()
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=0)
            bulks[key] = 1 + _bulk(functions[key].node) + sum(bulks[callee] for callee in callees[key])
    except graphlib.CycleError as error:
        raise ModelError(f"functions call themselves: {' -> '.join(key[1] for key in error.args[1])}") from None
    _require_room(room - sum(bulks[callee] for callee in calls(graph.node)), max(depths.values()))


def has_definition(node: onnx.NodeProto, opset: int) -> bool:
    schema: Any = schema_of(node, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def definition_of(node: onnx.NodeProto, opset: int, inputs: Sequence[ir.Value | None]) -> onnx.FunctionProto:
    """The nodes that spell out a standard operator, by its schema's function body, and the opsets that they use."""
    schema: Any = schema_of(node, opset)
    plain, contextual = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    version = max((v for v in plain + contextual if v <= opset), default=min(plain + contextual))
    if version in plain:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [b"" if x is None else type_proto(x.type).SerializeToString() for x in inputs]
        body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedError("ONNX does not define the operator for these inputs and attributes")
    function.attribute[:] = list(schema.attributes)
    function.attribute_proto.extend(attribute.default_value for attribute in schema.attributes.values())
    _refill(function.node, _called(function, node, f"{node.name or node.op_type}#/"))
    return function
