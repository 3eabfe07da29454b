"""Writes a graph as JSON, with one node a line."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.files import replacing
from netkiln.formats.native.schema import TYPES, VERSION, Unregistered
from netkiln.ir import dims
from netkiln.ir.dtypes import NAMES

Json = Any

_TYPE_NAMES = {kind: name for name, kind in TYPES.items()}


def write(graph: ir.Graph, path: Path) -> None:
    """Write `NAME.json`, and `NAME.weights.safetensors` beside it."""
    encoder = _Encoder()
    graphs = {"graph": encoder.graph(graph)}
    if graph.reread is not None:
        options = {"overridden": tuple(graph.defaults)} if graph.defaults else {}
        graphs["assuming_nothing"] = encoder.graph(graph.reread(**options))
    weights = f"{path.stem}.weights.safetensors"
    document = {"format": "netkiln", "version": VERSION, "weights": weights, "sizes": encoder.sizes, **graphs}
    with replacing(path) as staged:
        staged.touch()
        try:
            safetensors.numpy.save_file(encoder.tensors, staged.with_name(weights))
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None  # such as a full disk
        staged.with_name(weights).chmod(staged.stat().st_mode)  # the library makes its file private
        staged.write_text(_laid_out(document, 3) + "\n")


def _laid_out(content: Json, levels: int, indent: str = "") -> str:
    """JSON whose outer levels have a line for each item."""
    if not levels or not content or not isinstance(content, dict | list):
        return json.dumps(content, allow_nan=False)
    inner = indent + "  "
    if isinstance(content, list):
        return "[\n" + ",\n".join(inner + _laid_out(item, 0) for item in content) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {_laid_out(item, levels - 1, inner)}" for key, item in content.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


class _Encoder:
    def __init__(self) -> None:
        self.sizes: list[Json] = []
        """Each symbol and formula once, after its parts."""
        self.numbers: dict[ir.Expr, int] = {}
        self.tensors: dict[str, ir.Array] = {}

    def graph(self, graph: ir.Graph) -> Json:
        """Values are numbered in order: the inputs, then each node's outputs."""
        values = (*graph.inputs.values(), *(y for node in graph.nodes for y in node.outputs))
        numbers = {value: number for number, value in enumerate(values)}
        return {
            "name": graph.name,
            "metadata": graph.metadata,
            "inputs": {name: self.field(type) for name, type in graph.declared.items()},
            "defaults": {name: self.field(array) for name, array in graph.defaults.items()},
            "outputs": {name: numbers[value] for name, value in graph.outputs.items()},
            "nodes": [self.node(node, numbers) for node in graph.nodes],
        }

    def node(self, node: ir.Node, numbers: dict[ir.Value, int]) -> Json:
        details = {
            "inputs": [None if x is None else numbers[x] for x in node.inputs],
            "outputs": [{"id": numbers[y], "name": y.name, "type": self.field(y.type)} for y in node.outputs],
            "defines": self.field(node.defines),
            "origin": node.origin and [node.origin.name, node.origin.operator],
            "compute": self.field(node.compute),
            "implementation": node.implementation,
        }
        return self.operator(node.op) | {key: detail for key, detail in details.items() if detail}

    def operator(self, op: ir.Op) -> dict[str, Json]:
        name, fields = (op.operator, op.stored_fields) if isinstance(op, Unregistered) else (op.name, op.attributes())
        return {"op": name, "fields": {key: self.field(content) for key, content in dict(fields).items()}}

    def field(self, content: object) -> Json:
        """What JSON lacks becomes an object whose first key says what it is."""
        match content:
            case float() if not math.isfinite(content):
                return {"float": str(content)}
            case None | int() | float() | str():
                return content
            case np.generic():
                return self.field(content.item())
            case tuple():
                return list(map(self.field, content))
            case bytes():
                return {"bytes": base64.b64encode(content).decode()}
            case np.dtype():
                return {"dtype": NAMES[content]}
            case np.ndarray():
                return self.array(content)
            case ir.Expr():
                if content not in self.numbers:
                    self.sizes.append(self.size(content))
                    self.numbers[content] = len(self.sizes) - 1
                return {"size": self.numbers[content]}
            case ir.Graph():
                return {"graph": self.graph(content)}
            case ir.Op():
                return self.operator(content)
            case ir.TensorType() | ir.UnknownType() | ir.SequenceType() | ir.OptionalType():
                parts = [self.field(getattr(content, field.name)) for field in dataclasses.fields(content)]
                return {_TYPE_NAMES[type(content)]: parts}
        raise UnsupportedError(f"an operator's field cannot hold a {type(content).__name__}")

    def size(self, dim: ir.Expr) -> Json:
        if dim is ir.RUN_COUNT:
            return {"run_count": None}
        if isinstance(dim, ir.Symbol):
            return {"symbol": dim.name, "fresh": bool(dim.serial)}
        if isinstance(dim, dims.Applied):
            return {"function": dim.function, "of": self.field(dim.args)}
        return {"sum": [self.field((factor, *monomial)) for monomial, factor in dims.terms(dim).items()]}

    def array(self, array: ir.Array) -> Json:
        layout = {"element": NAMES[array.dtype], "shape": array.shape}
        if array.dtype == ir.STRING:
            return {"strings": list(map(self.field, array.flat)), **layout}
        # safetensors lacks most narrow types, so their bits are stored as integers.
        stored = np.asarray(array, order="C")
        stored = stored if array.dtype.isbuiltin == 1 else stored.view(f"u{array.itemsize}")
        digest = hashlib.sha256(f"{stored.dtype}{stored.shape}".encode())
        digest.update(stored.reshape(-1).data)
        self.tensors[key := digest.hexdigest()[:32]] = stored
        return {"array": key, **layout}
