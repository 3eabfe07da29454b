"""Writes back the nodes that the reader kept as they were."""

from collections import defaultdict

from netkiln.errors import UnsupportedError
from netkiln.formats.onnx.deferred import OnnxNode
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.functions import all_nodes, domain_of, subgraphs_of
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.reader import changed_between, opsets_of
from netkiln.formats.onnx.table import writes
from netkiln.formats.onnx.types import type_proto
from netkiln.ir import Value


@writes(OnnxNode)
def write_untranslated(out: Emitter, op: OnnxNode, *inputs: Value) -> list[str]:
    model = _at_opset(op, inputs, out.opset)
    graph = model.graph
    out.draft.opsets |= opsets_of(model.opset_import) | {"": out.opset}
    names = defaultdict(lambda: out.draft.unique(op.operator), {"": ""})
    names.update(zip((info.name for info in graph.input), map(out.name, inputs), strict=False))
    names.update((tensor.name, out.name(onnx.numpy_helper.to_array(tensor))) for tensor in graph.initializer)
    for node in all_nodes(graph.node):
        node.input[:], node.output[:] = [names[x] for x in node.input], [names[y] for y in node.output]
        for body in subgraphs_of(node):
            for named in (*body.input, *body.output, *body.value_info, *body.initializer):
                named.name = names[named.name]
    out.nodes += graph.node
    results = zip(out.node.outputs, op.model.graph.output, strict=True)
    out.draft.annotations.update((value, info.type) for value, info in results if info.HasField("type"))
    return [names[info.name] for info in graph.output]


def _at_opset(op: OnnxNode, inputs: tuple[Value, ...], opset: int) -> onnx.ModelProto:
    """A copy of the node's model that means the same in this opset."""
    model = onnx.load_from_string(op.source)
    own = opsets_of(model.opset_import).get("", opset)
    names = {node.op_type for node in all_nodes(model.graph.node) if not domain_of(node)}
    if not changed_between(names, own, opset):
        return model
    for info, value in zip(model.graph.input, inputs, strict=True):
        info.type.CopyFrom(type_proto(value.type))
    try:
        return onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"{op.operator} of opset {own} cannot be converted: {error}") from None
