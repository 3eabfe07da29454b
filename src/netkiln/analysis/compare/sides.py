"""One side of a comparison: a model, and a way to run it."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from netkiln import api, formats, ir, reference
from netkiln.analysis.compare.layouts import with_channels_as_in
from netkiln.analysis.compare.probing import activations, probed, unused_names
from netkiln.analysis.compare.unrolling import unrolled
from netkiln.analysis.race import run_lap
from netkiln.errors import InputError, in_file
from netkiln.formats.onnx.tensors import CODES
from netkiln.ir import Array, Graph, Value
from netkiln.rewrite import rewrite
from netkiln.rewrite.specialise import is_generic, specialise
from netkiln.runtime.threads import default_threads
from netkiln.runtime.variants import check_sizes, optimistically

Way = Literal["compiled", "reference", "bf16", "onnxruntime"]


@dataclass
class Side:
    path: Path
    way: Way
    source: Graph
    inputs: dict[str, Any]
    graph: Graph
    """The source as far as its tensors can be watched: a compiled side's is rewritten, so that the rules are tested."""
    iterations: Mapping[Value, tuple[int, ...]] = field(default_factory=dict, kw_only=True)
    """For a value in a loop that is written out: the iteration of each loop round it."""

    def opened(self, iterations: int) -> Side:
        """With the branches that these inputs take written out, and so many iterations of each loop."""
        with in_file(self.path):
            graph, numbers = unrolled(self.graph, self.inputs, iterations)
        return replace(self, graph=graph, iterations=numbers)

    def outputs(self) -> dict[str, Any]:
        """From the model as it is, with nothing watched."""
        return self._run(self.source, self.inputs)

    def watch(self, values: Collection[Value], fed: Mapping[Value, Array]) -> dict[Value, Array]:
        """The values' contents, when every reader of a value in `fed` is given that array in its place."""
        if not values:
            return {}
        outputs = {name: value for value, name in unused_names("watched", values, self.graph.inputs).items()}
        feeds = unused_names("fed", fed, self.graph.inputs)
        got = self._run(probed(self.graph, outputs, feeds), self.inputs | {feeds[x]: fed[x] for x in fed})
        return {value: got[name] for name, value in outputs.items()}

    def watchable(self) -> list[Value]:
        return activations(self.graph)

    def _run(self, graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with in_file(self.path):
            if self.way == "reference":
                return reference.evaluate(graph, inputs)
            with api.compile(graph, precision="bf16" if self.way == "bf16" else "fp32") as model:
                return model.run(inputs)


@dataclass
class _PeerSide(Side):
    """Edits the ONNX model itself, so that netkiln's reader has no part in the peer's answers."""

    model: onnx.ModelProto

    def outputs(self) -> dict[str, Any]:
        return dict(zip(self.source.outputs, self._run_peer(self.model, self.inputs), strict=True))

    def watch(self, values: Collection[Value], fed: Mapping[Value, Array]) -> dict[Value, Array]:
        if not values:
            return {}
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        feeds = unused_names("fed", fed, [*self._tensors(), *self.graph.inputs])
        renamed = {x.name: name for x, name in feeds.items()}
        for node in model.graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        describe = onnx.helper.make_tensor_value_info
        model.graph.input.extend(describe(name, CODES[x.dtype], fed[x].shape) for x, name in feeds.items())
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=y.name) for y in values)
        return dict(zip(values, self._run_peer(model, self.inputs | {feeds[x]: fed[x] for x in fed}), strict=True))

    def watchable(self) -> list[Value]:
        names = self._tensors()
        # Its Python binding lacks the types that NumPy does.
        return list({y.name: y for y in activations(self.graph) if y.name in names and y.dtype.isbuiltin == 1}.values())

    def _tensors(self) -> set[str]:
        return {name for node in self.model.graph.node for name in node.output}

    def _run_peer(self, model: onnx.ModelProto, inputs: Mapping[str, Any]) -> list[Any]:
        with in_file(self.path), tempfile.TemporaryDirectory() as folder:
            stored = onnx.ModelProto()
            stored.CopyFrom(model)  # saving moves the weights out of the model that it is given
            onnx.save(stored, path := Path(folder, "model.onnx"), save_as_external_data=True)
            return run_lap(self.way, path, inputs, seconds=0, threads=default_threads(), optimise=False).outputs


def open_side(path: Path, source: Graph, way: Way, inputs: Mapping[str, Any]) -> Side:
    """`source` is the model at `path`, or one made from it. Inputs whose names it lacks go by their order."""
    with in_file(path):
        wanted = [name for name in source.declared if name not in source.defaults]
        if inputs.keys() - {*source.declared, *source.defaults} and len(wanted) == len(inputs):
            inputs = dict(zip(wanted, inputs.values(), strict=True))
        shapes = {name: type.shape for name, type in _tensor_types(source).items()}
        inputs = {name: with_channels_as_in(shapes[name], x) if name in shapes else x for name, x in inputs.items()}
        graph = _settled(source, inputs)
        if way == "onnxruntime":
            return _PeerSide(path, way, source, dict(inputs), graph, _as_onnx(path, source))
        return Side(path, way, source, dict(inputs), graph if way == "reference" else rewrite(graph))


def _settled(graph: Graph, inputs: Mapping[str, Any]) -> Graph:
    """The graph with known ranks, and with the sizes equal that the compiler would assume so for these inputs."""
    ir.require_known(node.op for node in graph.walk())
    if graph.reread is not None and (overridden := inputs.keys() & graph.defaults.keys()):
        graph = graph.reread(overridden=overridden)
    if is_generic(graph):
        return specialise(graph, inputs)
    with suppress(InputError):
        reference.accept(graph, inputs)
        tensors = [(x.shape, np.shape(inputs[name])) for name, x in _tensor_types(graph).items() if name in inputs]
        sizes = {dim: size for shapes in tensors for dim, size in zip(*shapes, strict=True) if isinstance(dim, ir.Expr)}
        check_sizes(hopeful := optimistically(graph), sizes)
        return hopeful
    return graph if graph.reread is None else graph.reread()


def _tensor_types(graph: Graph) -> dict[str, ir.TensorType]:
    return {name: type for name, type in graph.declared.items() if isinstance(type, ir.TensorType)}


def _as_onnx(path: Path, graph: Graph) -> onnx.ModelProto:
    if formats.detect(path) is formats.ONNX:
        return onnx.load(path, "protobuf")
    with tempfile.TemporaryDirectory() as folder:
        api.save(graph, converted := Path(folder, "model.onnx"))
        return onnx.load(converted)
