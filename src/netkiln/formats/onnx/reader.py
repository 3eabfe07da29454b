"""Reads an ONNX model into a graph, node by node."""

from __future__ import annotations

import functools
import graphlib
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from netkiln import ir
from netkiln.errors import ModelError, NotStaticError, UnsupportedError, in_file
from netkiln.files import mapped
from netkiln.formats.onnx import deferred
from netkiln.formats.onnx.attributes import Attributes, refuse_unread
from netkiln.formats.onnx.functions import (
    all_nodes,
    definition_of,
    domain_of,
    has_definition,
    inline_functions,
    schema_of,
)
from netkiln.formats.onnx.library import AttributeProto, attribute_value, onnx
from netkiln.formats.onnx.maps import flatten_maps
from netkiln.formats.onnx.parsing import parse
from netkiln.formats.onnx.table import TABLE, Source
from netkiln.formats.onnx.tensors import Tensors
from netkiln.formats.onnx.types import read_type

REFUSED_DOMAINS = ("ai.onnx.training", "ai.onnx.preview.training")

_OPSETS_SINCE = 3
"""The IR version before which there was only one opset, so that a model did not name it."""

_DEFAULTS_SINCE = 4
"""The IR version before which every initializer had to be listed as an input, so that being listed meant nothing."""

_SURELY_KNOWN_OPSET = 26
"""Every version of the onnx package that netkiln accepts knows this opset, so it need not be imported to ask."""

Initializer = onnx.TensorProto | onnx.SparseTensorProto


def read(
    path: Path | bytes,
    *,
    distinct_dims: bool = False,
    overridden: Collection[str] = (),
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    supplied: Callable[[onnx.ModelProto, Tensors], None] | None = None,
) -> ir.Graph:
    """The model in a file, or in bytes. An input with an initializer is a constant unless it is `overridden`.

    `shapes` replace those that the file gives its inputs, and `supplied` puts in the weights that the caller holds.
    """
    file = None if isinstance(path, bytes) else path
    with in_file(file):
        content = memoryview(path) if isinstance(path, bytes) else mapped(path)
        model = inline_functions(parse(content))
        if 0 < model.ir_version < _DEFAULTS_SINCE:
            _drop_initialized_inputs(model.graph)
        flatten_maps(model)
        _set_shapes(model.graph, shapes or {})
        scope = Scope(Tensors(content, file), _opsets_of_model(model))
        _refuse_other_domains(scope.unknown_operators(model.graph.node))
        symbols = _InputSymbols(distinct_dims)
        if supplied is not None:
            supplied(model, scope.tensors)
        graph = _read_graph(model.graph, scope, symbols, overridden)
    graph.metadata = {entry.key: entry.value for entry in model.metadata_props}
    if not distinct_dims and (symbols.reused or graph.defaults):
        graph.reread = functools.partial(
            read, path, distinct_dims=True, overridden=overridden, shapes=shapes, supplied=supplied
        )
    return graph


def _drop_initialized_inputs(graph: onnx.GraphProto) -> None:
    constants = initializers_of(graph)
    for at in reversed(range(len(graph.input))):
        if graph.input[at].name in constants:
            del graph.input[at]


def _set_shapes(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int | str]]) -> None:
    for info in graph.input:
        if info.name in shapes and info.type.HasField("tensor_type"):
            shape = info.type.tensor_type.shape
            shape.Clear()
            shape.SetInParent()  # even for a scalar
            for size in shapes[info.name]:
                shape.dim.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})
    if shapes:  # the annotations describe the old ones
        graph.ClearField("value_info")
        for info in graph.output:
            info.ClearField("type")


def _read_graph(proto: onnx.GraphProto, scope: Scope, symbols: _InputSymbols, overridden: Collection[str]) -> ir.Graph:
    scope.initializers = initializers_of(proto)
    scope.annotations = {info.name: info for info in (*proto.value_info, *proto.output)}
    optional = [info.name for info in proto.input if info.name in scope.initializers]
    defaults = {name: scope.tensors.array(scope.initializers[name]) for name in optional}
    with ir.Builder() as builder:
        for info in proto.input:
            if info.name not in defaults or info.name in overridden:
                scope.values[info.name] = builder.input(info.name, read_type(info.type, symbols.dim))
        outputs = scope.run(proto)
        _warn_of_false_annotations([*proto.value_info, *proto.output], scope.values)
        named = {info.name: value for info, value in zip(proto.output, outputs, strict=True)}
        return builder.finish(named, name=proto.name or "graph", defaults=defaults)


@dataclass
class Scope:
    """The values of one ONNX graph by name. A subgraph's scope also sees its parent's."""

    tensors: Tensors
    opsets: Mapping[str, int]
    parent: Scope | None = None
    values: dict[str, ir.Value] = field(default_factory=dict)
    initializers: Mapping[str, Initializer] = field(default_factory=dict)
    annotations: Mapping[str, onnx.ValueInfoProto] = field(default_factory=dict)
    defers: bool = True
    """Whether a node that cannot be translated yet is kept as it is."""

    def lookup(self, name: str) -> ir.Value:
        if name in self.values:
            return self.values[name]
        if name in self.initializers:
            self.bind(name, ir.constant(self.tensors.array(self.initializers[name])))
            return self.values[name]
        if self.parent is None:
            raise ModelError(f'"{name}" is used, but no input, initializer or earlier node gives it')
        return self.parent.lookup(name)

    def bind(self, name: str, value: ir.Value) -> None:
        value.name = value.name or name
        self.values[name] = value

    def run(self, graph: onnx.GraphProto) -> list[ir.Value]:
        """Add a graph's nodes to the current builder, and give its outputs. Its inputs must be bound."""
        for node in _in_order(graph.node):
            self.step(node)
        return [self.lookup(info.name) for info in graph.output]

    def call(self, graph: onnx.GraphProto, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Run a subgraph on these inputs."""
        inner = replace(self, parent=self, values={}, initializers=initializers_of(graph), defers=False)
        names = [info.name for info in graph.input]
        if len(arguments) > len(names) or not inner.initializers.keys() >= set(names[len(arguments) :]):
            raise ModelError(f"a subgraph takes {len(names)} inputs, but is given {len(arguments)}")
        inner.values.update(zip(names, arguments, strict=False))
        return inner.run(graph)

    def unknown_operators(self, nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, str]]:
        """The domain and name of each operator, here or in a subgraph, with neither a row nor a definition."""
        samples = {(domain_of(node), _operator_of(node)): node for node in all_nodes(nodes)}
        return sorted(
            (domain, name)
            for (domain, name), node in samples.items()
            if not TABLE.reader(name, opset := self.opsets.get(domain, 1), domain) and not has_definition(node, opset)
        )

    def step(self, proto: onnx.NodeProto) -> None:
        """Add one node to the current builder, and bind its outputs."""
        with ir.current_builder().at(ir.Origin(proto.name or next(iter(proto.output), ""), proto.op_type)):
            inputs = [self.lookup(name) if name else None for name in proto.input]
            while inputs and inputs[-1] is None:
                inputs.pop()
            attributes = Attributes({attribute.name: self.attribute(attribute, proto) for attribute in proto.attribute})
            try:
                deferred.require_ranked(inputs)
                outputs = self.build(Source(proto, self.opsets.get(domain_of(proto), 1), inputs, attributes, self))
                refuse_unread(proto, attributes)
            except NotStaticError:
                if not self.defers:  # inside a branch or a body, it is the whole If or Loop that waits
                    raise
                outputs = deferred.defer(proto, self)
            for at, name in enumerate(proto.output):
                if name:
                    if at >= len(outputs) or (value := outputs[at]) is None:
                        raise ModelError(f'it cannot give output {at}, "{name}"')
                    self.bind(name, ir.with_short_sizes(value))

    def build(self, node: Source) -> Sequence[ir.Value | None]:
        reader = TABLE.reader(_operator_of(node.proto), node.opset, domain_of(node.proto))
        if reader is None:
            return self._build_definition(node)
        try:
            outputs = reader(node)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            types = ", ".join("none" if x is None else str(x.type) for x in node.inputs)
            raise ModelError(f"its attributes and its inputs ({types}) do not fit together: {error}") from error
        return [outputs] if isinstance(outputs, ir.Value) else outputs

    def _build_definition(self, node: Source) -> Sequence[ir.Value | None]:
        if not has_definition(node.proto, node.opset):
            raise NotStaticError(f"the operator is not supported in opset {node.opset}, so its types are not known")
        inputs = [self.lookup(name) if name else None for name in node.proto.input]
        function = definition_of(node.proto, node.opset, inputs)
        for attribute in function.attribute:  # the definition has been given them all
            node.attr(attribute, None)
        inner = Scope(self.tensors, {**self.opsets, **opsets_of(function.opset_import)}, self, defers=False)
        for step in function.node:
            inner.step(step)
        return [inner.values.get(name) for name in node.proto.output]

    def attribute(self, attribute: AttributeProto, node: onnx.NodeProto) -> Any:
        if attribute.type == AttributeProto.UNDEFINED:  # with no value either: an empty list, or a zero left unwritten
            schema: Any = schema_of(node, self.opsets.get(domain_of(node), 1))
            if schema is not None and attribute.name in schema.attributes:
                attribute.type = schema.attributes[attribute.name].type.value
        try:
            value = attribute_value(attribute)
        except ValueError:
            raise ModelError(f'the attribute "{attribute.name}" has no value') from None
        if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):  # a forest has millions
            return tuple(value)
        return tuple(map(self._decoded, value)) if isinstance(value, list) else self._decoded(value)

    def _decoded(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return self.tensors.array(value) if isinstance(value, Initializer) else value


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """ONNX asks for each node to follow those that it uses, but some tools that edit graphs neglect that."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output}
    needs = {at: [makers[x] for x in deferred.names_used(node) if x in makers] for at, node in enumerate(nodes)}
    if all(earlier < at for at, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[at] for at in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(f'"{nodes[error.args[1][0]].output[0]}" depends on itself') from None


def _operator_of(node: onnx.NodeProto) -> str:
    """Kneron's toolchain wraps a user's operator in a Mystery node, whose attribute names it."""
    names = (attribute.s.decode(errors="replace") for attribute in node.attribute if attribute.name == "op_type")
    return next(names, node.op_type) if node.op_type == "Mystery" else node.op_type


def initializers_of(graph: onnx.GraphProto) -> dict[str, Initializer]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in imports}
    if not 1 <= (opset := opsets.get("", 1)) <= _SURELY_KNOWN_OPSET:
        newest = onnx.defs.onnx_opset_version()
        if not 1 <= opset <= newest:
            raise UnsupportedError(f"the model uses opset {opset}; netkiln reads 1 to {newest}")
    return opsets


def _refuse_other_domains(unknown: Sequence[tuple[str, str]]) -> None:
    if refused := [(domain, name) for domain, name in unknown if domain in REFUSED_DOMAINS]:
        domains, names = " or ".join(dict(refused)), ", ".join(map(".".join, refused))
        raise UnsupportedError(f"netkiln does inference only, not the domain {domains}: {names}")


def _opsets_of_model(model: onnx.ModelProto) -> dict[str, int]:
    opsets = opsets_of(model.opset_import)
    if 0 < model.ir_version < _OPSETS_SINCE:
        opsets.setdefault("", 1)
    if "" not in opsets and not all(map(domain_of, all_nodes(model.graph.node))):
        raise ModelError("the model does not say which opset it uses")
    return opsets


def changed_between(names: Iterable[str], *opsets: int) -> list[str]:
    """The operators of the default domain that are not the same in all these opsets."""

    def version(name: str, opset: int) -> int | None:
        return onnx.defs.get_schema(name, opset).since_version if onnx.defs.has(name, opset) else None

    return sorted(name for name in names if len({version(name, opset) for opset in opsets}) > 1)


@dataclass
class _InputSymbols:
    """Gives the inputs one symbol for each name of a dim, unless they are to be distinct."""

    distinct: bool
    seen: set[str] = field(default_factory=set)
    reused: bool = False

    def dim(self, name: str) -> ir.Dim:
        repeated = name in self.seen
        if not name or (repeated and self.distinct):
            return ir.fresh_symbol(name)
        self.reused |= repeated
        self.seen.add(name)
        return ir.symbol(name)


def _warn_of_false_annotations(infos: Iterable[onnx.ValueInfoProto], values: Mapping[str, ir.Value]) -> None:
    false = {}
    for info in infos:
        value, claimed = values.get(info.name), info.type.tensor_type
        if value is not None and isinstance(value.type, ir.TensorType) and claimed.HasField("shape"):
            sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in claimed.shape.dim]
            pairs = zip(sizes, value.shape, strict=False)
            if len(sizes) != value.rank or any(type(a) is int and type(b) is int and a != b for a, b in pairs):
                false[info.name] = f'"{info.name}" is annotated [{", ".join(map(str, sizes))}], but is {value.type}'
    if false:
        first, *others = false.values()
        more = f" (and {len(others)} more)" if others else ""
        warnings.warn(f"ignoring a false shape annotation: {first}{more}", stacklevel=4)
