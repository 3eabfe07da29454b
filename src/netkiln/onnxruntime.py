"""ONNX Runtime's common Python surface, so that a script only changes to `import netkiln.onnxruntime as ort`."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from netkiln import api
from netkiln.errors import InputError
from netkiln.files import PathLike, mapped
from netkiln.runtime.builds import Port

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = [
    "ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "ModelMetadata", "NodeArg", "RunOptions",
    "SessionOptions", "disable_telemetry_events", "get_available_providers", "get_device",
    "set_default_logger_severity",
]  # fmt: skip

_CPU = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string", "float8_e8m0fnu": "float8e8m0"}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """The thread count, fixed dims and ORT_DISABLE_ALL take effect. Any other setting is kept, and changes nothing."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = 2
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    _dims: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass
class RunOptions:
    log_severity_level: int = -1
    logid: str = ""


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        self.set_providers(providers, provider_options)
        self._model = api.compile(
            _graph_in(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes,
            threads=self._options.intra_op_num_threads or None,
            dims=self._options._dims,
            rewrites=self._options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        outputs = self._model.run(input_feed)
        if unknown := [name for name in output_names or () if name not in outputs]:
            raise InputError(f'there is no output "{unknown[0]}"; the outputs are: {", ".join(outputs)}')
        return [outputs[name] for name in output_names or outputs]

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(name, port) for name, port in self._model.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(name, port) for name, port in self._model.outputs.items()]

    def get_modelmeta(self) -> ModelMetadata:
        model = _proto_in(self._source)
        names = model.producer_name, model.graph.name, model.graph.doc_string, model.domain, model.doc_string
        return ModelMetadata(*names, model.model_version, {entry.key: entry.value for entry in model.metadata_props})

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
        if others := [name for name in names if name != _CPU]:
            warnings.warn(f"netkiln has no {' or '.join(others)}, so the model runs on the CPU", stacklevel=3)


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """netkiln keeps no log."""


def disable_telemetry_events() -> None:
    """netkiln sends none."""


def _node_arg(name: str, port: Port) -> NodeArg:
    element = port.dtype or "undefined"
    type = f"tensor({_TYPE_NAMES.get(element, element.replace('_', ''))})"
    type = f"seq({type})" if port.sequence else type
    sizes = () if port.sequence else port.shape or ()
    shape = [None if "?" in str(size) else size for size in sizes]  # "?" marks a size that has no name
    return NodeArg(name, f"optional({type})" if port.optional else type, shape)


# A warm start from a path imports no format library, so these import theirs late.


def _graph_in(content: bytes) -> object:
    from netkiln.formats.onnx import read

    return read(content)


def _proto_in(source: PathLike | bytes) -> ModelProto:
    from netkiln.formats.onnx.parsing import parse

    return parse(memoryview(source) if isinstance(source, bytes) else mapped(Path(source)))
