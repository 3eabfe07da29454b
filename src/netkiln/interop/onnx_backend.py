"""The classes and functions of `onnx.backend`, which `netkiln.backend` makes public."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from netkiln import api
from netkiln.errors import InputError
from netkiln.formats.onnx import read
from netkiln.runtime.model import Model


class BackendRep(base.BackendRep):
    def __init__(self, model: Model, input_names: Sequence[str]) -> None:
        self.model, self._input_names = model, input_names

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. The inputs are a mapping, a list in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = list(self.model.inputs) if len(values) <= len(self.model.inputs) else self._input_names
            if len(values) > len(names):
                raise InputError(f"the model has {len(names)} inputs, but is given {len(values)}")
            inputs = dict(zip(names, values, strict=False))
        outputs = self.model.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Compile the model. Of `netkiln.compile`'s options, this takes `threads`."""
        graph, kind = read(model.SerializeToString()), device.partition(":")[0].lower()
        compiled = api.compile(graph, device=kind, threads=kwargs.get("threads"))
        return BackendRep(compiled, [info.name for info in model.graph.input])

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on tensors, in the opset `opset_version` or else the newest."""
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(filter(None, node.input), inputs, strict=True)
        arrays = {name: np.asarray(x) for name, x in pairs}
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        wanted = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        graph = helper.make_graph([node], "node", given, wanted)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*item) for item in opsets.items()])
        return cls.prepare(model, device, **kwargs).run(arrays)


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
