"""The back end behind `torch.compile(model, backend="netkiln")`, for inference."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from netkiln import api
from netkiln.errors import InputError
from netkiln.formats.torch.tensors import as_array, as_tensor
from netkiln.runtime.model import Model
from netkiln.runtime.stateful import StatefulModel


def compile_graph(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Sequence[Any]]:
    """`options` are those of `netkiln.compile`."""
    return _Compiled(module, examples, options or {}).run


class _Compiled:
    """Dynamo passes weights and sizes as arguments. Here weights become constants, and sizes come from the tensors."""

    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.module, self.options = module, options
        traced = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        self.inputs = [at for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and not _is_weight(x)]
        self.dynamic = {
            (at, axis): str(size)
            for at in self.inputs
            for axis, size in enumerate(traced[at].shape)
            if isinstance(size, torch.SymInt)
        }
        places = {symbol: place for place, symbol in self.dynamic.items()}
        self.sizes = {
            at: places[str(x)] for at, x in enumerate(traced) if isinstance(x, torch.SymInt) and str(x) in places
        }
        self.fixed = [at for at in range(len(examples)) if at not in self.inputs and at not in self.sizes]
        self.returned = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
        self.builds: dict[Hashable, _Build] = {}

    def run(self, *arguments: Any) -> Sequence[Any]:
        # Dynamo serves every layer of one class with one graph, so each set of weights has its own build.
        key = tuple(id(x) if isinstance(x, torch.Tensor) else x for x in (arguments[at] for at in self.fixed))
        build, arrays = self.builds.get(key), [as_array(arguments[at]) for at in self.inputs]
        if build is None or build.is_stale():
            build = self.builds[key] = _Build({f"fixed{at}": arguments[at] for at in self.fixed})
        for model in build.models:
            try:
                return self._results(build, model, arrays, arguments)
            except InputError:
                continue  # the export may have assumed more about the sizes than Dynamo did
        model = self._compile(arguments)
        results = self._results(build, model, arrays, arguments)
        build.models.append(model)
        return results

    def _results(self, build: "_Build", model: Model, arrays: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        inputs = dict(zip(model.inputs, arrays, strict=True))
        outputs = build.step(model, inputs) if isinstance(model, StatefulModel) else model.run(inputs)
        for name, at in zip(model.inputs, self.inputs, strict=True):
            if name in outputs:
                arguments[at].copy_(as_tensor(outputs.pop(name)))
        pairs = zip(outputs.values(), self.returned, strict=True)
        return [as_tensor(y) if isinstance(like, torch.Tensor) else y.item() for y, like in pairs]

    def _compile(self, arguments: Sequence[Any]) -> Model:
        shapes = tuple({axis: torch.export.Dim.AUTO for of, axis in self.dynamic if of == at} for at in self.inputs)
        tensors = tuple(arguments[at].detach().clone() for at in self.inputs)
        with torch.no_grad():
            program = torch.export.export(
                _Bound(self, arguments), tensors, dynamic_shapes=(shapes,) if shapes else None
            )
        model: Model = api.compile(program, **self.options)
        return model


class _Build:
    """The models made for some weights. It holds the weights, so that no other tensor takes their ids."""

    def __init__(self, fixed: Mapping[str, Any]) -> None:
        self.weights = {name: x for name, x in fixed.items() if isinstance(x, torch.Tensor)}
        self.changing: set[str] = set()
        """The buffers that the models write. They are inputs, so a new value needs no new build."""
        self.stamps = self._stamps()
        self.models: list[Model] = []

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return {name: (x.data_ptr(), 0 if x.is_inference() else x._version) for name, x in self.weights.items()}

    def is_stale(self) -> bool:
        return any(stamp != self.stamps[name] for name, stamp in self._stamps().items() if name not in self.changing)

    def step(self, model: StatefulModel, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run a model on the module's own buffers, and leave them changed."""
        self.changing = self.changing or set(model.state)
        model.reset({name: as_array(self.weights[name]) for name in self.changing})
        outputs = model.run(inputs)
        for name, array in model.state.items():
            self.weights[name].detach().copy_(as_tensor(array))
        return outputs


class _Bound(torch.nn.Module):
    """Dynamo's graph as a module that owns its weights."""

    def __init__(self, compiled: _Compiled, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.compiled, self.count = compiled, len(arguments)
        for at in compiled.fixed:
            x = arguments[at]
            setattr(self, f"fixed{at}", torch.nn.Buffer(x.detach()) if isinstance(x, torch.Tensor) else x)

    def forward(self, *tensors: torch.Tensor) -> Any:
        values: dict[int, Any] = dict(zip(self.compiled.inputs, tensors, strict=True))
        values |= {at: values[of].shape[axis] for at, (of, axis) in self.compiled.sizes.items()}
        values |= {at: getattr(self, f"fixed{at}") for at in self.compiled.fixed}
        return self.compiled.module.forward(*(values[at] for at in range(self.count)))


def _is_weight(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
