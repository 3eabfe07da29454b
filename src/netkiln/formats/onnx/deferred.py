"""ONNX nodes that are kept as they are, because their operator or one of their ranks is not known."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from netkiln import ir
from netkiln.errors import NotStaticError
from netkiln.formats.onnx import reader
from netkiln.formats.onnx.advice import advice_on
from netkiln.formats.onnx.functions import all_nodes, domain_of, subgraphs_of
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.parsing import parse
from netkiln.formats.onnx.tensors import DTYPES, Tensors


class OnnxNode(ir.Deferred):
    source: bytes
    """A model of the node alone, whose inputs are the node's and the outer values that its subgraphs use."""

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        return parse(memoryview(self.source))

    def translate(self, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        require_ranked(inputs)
        tensors = Tensors(memoryview(self.source))
        scope = reader.Scope(tensors, reader.opsets_of(self.model.opset_import), defers=False)
        return scope.call(self.model.graph, [x for x in inputs if x is not None])

    def advice(self) -> list[str]:
        parts = (name.rpartition(".") for name in self.lacks)
        return [advice for domain, _, operator in parts if (advice := advice_on(domain, operator))]


def require_ranked(inputs: Sequence[ir.Value | None]) -> None:
    for x in inputs:
        if x is not None and isinstance(x.type, ir.UnknownType):
            raise NotStaticError.about(x, "a rank is not known at compile time")


def defer(node: onnx.NodeProto, scope: reader.Scope) -> list[ir.Value | None]:
    """Add the node untranslated."""
    names = list(dict.fromkeys(names_used(node)))
    inputs = [onnx.helper.make_empty_tensor_value_info(name) for name in names]
    outputs = [scope.annotations.get(name) or onnx.ValueInfoProto(name=name) for name in node.output if name]
    domains = sorted({domain_of(inner) for inner in all_nodes([node])})
    opsets = [onnx.helper.make_opsetid(domain, scope.opsets.get(domain, 1)) for domain in domains]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", inputs, outputs), opset_imports=opsets)
    for tensor in _tensors_in(model.graph.node[0]):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(scope.tensors.array(tensor), tensor.name))
    dtypes = tuple(DTYPES.get(info.type.tensor_type.elem_type) for info in outputs)
    lacks = tuple(f"{domain}.{name}" if domain else name for domain, name in scope.unknown_operators([node]))
    results = iter(OnnxNode(node.op_type, dtypes, lacks, model.SerializeToString()).apply(*map(scope.lookup, names)))
    return [next(results) if name else None for name in node.output]


def names_used(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs_of(node):
        own = {*reader.initializers_of(graph), *(info.name for info in graph.input)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in names_used(inner)), *(info.name for info in graph.output)]
        yield from (name for name in used if name not in own)


def _tensors_in(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for inner in all_nodes([node]):
        for attribute in inner.attribute:
            yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)
