"""LiteRT's `Interpreter` and `SignatureRunner`."""

from __future__ import annotations

import enum
import functools
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from netkiln import files
from netkiln.api import thread_count
from netkiln.backends.cpu.runtime.program import MOST_THREADS
from netkiln.formats.tflite.file import File
from netkiln.formats.tflite.tensors import listed
from netkiln.interop.litert import details
from netkiln.interop.litert.builds import Builds
from netkiln.interop.litert.errors import ArgumentError, raising
from netkiln.interop.litert.subgraphs import Subgraph
from netkiln.runtime.arrays import Array

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    """LiteRT's sets of kernels. netkiln has one, whichever is asked for."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Any = None) -> NoReturn:
    """Fails as LiteRT's does for a missing library, so that a program falls back on the CPU."""
    raise ArgumentError(f"Failed to load delegate from {library}: netkiln runs a model with its own code")


class Interpreter:
    """Runs a TFLite model. As in LiteRT, one thread at a time may use an interpreter."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        """The options about delegates and resolvers choose among LiteRT's kernels, so they have no effect here."""
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise ArgumentError(f"Unrecognized passed in op resolver type: {experimental_op_resolver_type}")
        if num_threads is not None and not isinstance(num_threads, int):
            raise ArgumentError("type of num_threads should be int")
        if num_threads is not None and num_threads < 1:
            raise ArgumentError("num_threads should >= 1")
        if experimental_delegates:
            warnings.warn("netkiln runs the whole model on the CPU, so the delegates are not used", stacklevel=2)
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        self._preserves_all = experimental_preserve_all_tensors
        self._name = os.fsdecode(model_path) if model_path else None
        with raising(ArgumentError, self._name):
            self._file = File(_content(self._name, model_content))
            self._builds = Builds(self._file, self._name, thread_count(num_threads and min(num_threads, MOST_THREADS)))
        self._subgraphs: dict[int, Subgraph] = {}
        self._main = self._subgraph(0)

    def _subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            with raising(ArgumentError, self._name):
                self._subgraphs[index] = Subgraph(self._builds, index, self._preserves_all)
        return self._subgraphs[index]

    def allocate_tensors(self) -> None:
        """Compiles the model for the inputs' present shapes, or finds it in the cache."""
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """With `strict`, only the sizes that are -1 in the shape signature may change."""
        sizes = np.array(tensor_size, np.int32)
        if sizes.ndim != 1:
            raise ArgumentError(f"Shape should be 1D instead of {sizes.ndim}.")
        self._main.resize(operator.index(input_index), sizes.tolist(), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of a tensor."""
        return (self._subgraph(subgraph_index) if subgraph_index else self._main).get(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own array, to fill or to read without a copy."""
        return functools.partial(self._main.view, tensor_index)

    def reset_all_variables(self) -> None:
        """Zeroes the recurrent operators' states. As in LiteRT, resource variables keep their values."""
        self._main.reset_states()

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self._subgraph(subgraph_index)
        return [subgraph.details(index) for index in range(len(subgraph.tensors))]

    def num_subgraphs(self) -> int:
        return len(self._file.model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        """For each signature, the names of its inputs and of its outputs."""
        signatures = self._get_full_signature_list().items()
        return {key: {side: list(names) for side, names in sides.items()} for key, sides in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has just one signature."""
        if signature_key is None:
            if len(keys := list(details.signatures(self._file))) != 1:
                count = f"SignatureDef signature_key is None and model has {len(keys)} Signatures"
                raise ArgumentError(f"{count}. None is only allowed when the model has 1 SignatureDef")
            signature_key = keys[0]
        return SignatureRunner(self, signature_key)

    # LiteRT marks the rest as private, but tools that inspect models call them.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": details.indices_by_name(each.inputs), "outputs": details.indices_by_name(each.outputs)}
            for key, each in details.signatures(self._file).items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self._subgraph(int(subgraph_index)).details(int(tensor_index))

    def _get_ops_details(self) -> list[Details]:
        operators = enumerate(listed(self._file.subgraph(0).operators))
        with raising(ArgumentError, self._name):
            return [details.operator_details(self._file, index, each) for index, each in operators]


def _content(path: str | None, content: bytes | None) -> memoryview:
    if path and content:
        raise ArgumentError("Can't both provide `model_path` and `model_content`")
    if path:
        return files.mapped(Path(path))
    if not content:
        raise ArgumentError("`model_path` or `model_content` must be specified.")
    if not isinstance(content, bytes | bytearray | memoryview):
        raise ArgumentError(f"`model_content` must be bytes, not {type(content).__name__}")
    return memoryview(bytes(content))


class SignatureRunner:
    """One of a model's functions. It takes and gives arrays by name, and shares the model's variables."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        if (signature := details.signatures(interpreter._file).get(signature_key)) is None:
            raise ArgumentError(f'Invalid signature_key provided: "{signature_key}".')
        self._subgraph = interpreter._subgraph(signature.subgraphIndex)
        self._inputs, self._outputs = map(details.indices_by_name, (signature.inputs, signature.outputs))

    def __call__(self, /, **kwargs: Any) -> dict[str, Any]:
        """The inputs are resized to suit the arrays."""
        if len(kwargs) != len(self._inputs):
            counts = f"expected {len(self._inputs)} vs provided {len(kwargs)}"
            raise ArgumentError(f"Invalid number of inputs provided for running a SignatureDef, {counts}")
        for name, value in kwargs.items():
            if name not in self._inputs:
                raise ArgumentError(f"Invalid Input name ({name}) for SignatureDef")
            self._subgraph.resize(self._inputs[name], np.shape(value), strict=False)
        self._subgraph.allocate()
        for name, value in kwargs.items():
            self._subgraph.set(self._inputs[name], value)
        self._subgraph.invoke()
        return {name: self._subgraph.get(index) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}
