"""Weights that a caller supplies from memory, in place of those that a model holds or names."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.onnx.functions import all_nodes
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.tensors import OWN_FILE, Tensors, dtype_of


class Supplied(NamedTuple):
    files: Mapping[str, bytes]
    """The content of external data files, by the names that the model uses."""
    initializers: Mapping[str, ir.Array]

    def apply(self, model: onnx.ModelProto, tensors: Tensors) -> None:
        tensors.contents.update({name: memoryview(content) for name, content in self.files.items()})
        for tensor in all_initializers(model):
            if (array := self.initializers.get(tensor.name)) is not None:
                if array.dtype != dtype_of(tensor.data_type) or list(array.shape) != list(tensor.dims):
                    old, new = (
                        ir.TensorType(dtype_of(tensor.data_type), tuple(tensor.dims)),
                        f"{array.dtype}{list(array.shape)}",
                    )
                    raise ModelError(f'the initializer "{tensor.name}" is {old}, so {new} cannot take its place')
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def all_initializers(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Those of branches and bodies too."""
    yield from model.graph.initializer
    for attribute in _attributes(model):
        for graph in (attribute.g, *attribute.graphs):
            yield from graph.initializer


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from all_initializers(model)
    for sparse in model.graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for attribute in _attributes(model):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def external_locations(model: onnx.ModelProto) -> tuple[str, ...]:
    """The files in which the model keeps tensors."""
    external = (tensor for tensor in all_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL)
    locations = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    return tuple(sorted(locations - {OWN_FILE}))


def _attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            yield from node.attribute
