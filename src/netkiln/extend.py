"""What a user's operators and rewrite rules are made from. Defining a subclass of `Op` registers it."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from netkiln import plugins
from netkiln import rewrite as engine
from netkiln.errors import Error, UnsupportedError
from netkiln.formats.table import REQUIRED, Attr, Row
from netkiln.ir import Call, Elementwise, Graph, Op, TensorType, Value, fresh_symbol
from netkiln.rewrite import both, either, readers
from netkiln.rewrite.engine import Firing

__all__ = [
    "Call", "Elementwise", "Op", "TensorType", "Value", "bind", "both", "either", "firings", "fresh_symbol", "readers",
    "rewrite", "rule",
]  # fmt: skip

_Function = TypeVar("_Function", bound=Callable[..., Value | None])


def rule(pattern: Callable[..., Value]) -> Callable[[_Function], _Function]:
    """Register a function that builds a replacement for what the pattern matches, or declines with None."""
    return engine.rule(pattern)


def rewrite(graph: Graph, *, disable: Collection[str] = (), limit: int | None = None) -> Graph:
    """The graph after the rules that `compile` applies, but for those named. `limit` stops after so many firings."""
    return engine.rewrite(graph, disabled=disable, limit=limit, compiling=True)


def firings(graph: Graph, *, disable: Collection[str] = ()) -> list[Firing]:
    """What `rewrite` does to the graph, in the order in which `limit` counts."""
    return engine.firings(graph, disabled=disable, compiling=True)


def bind(
    op: type[Op], format: str, name: str, *, domain: str = "", attributes: Mapping[str, str] | None = None
) -> None:
    """Read a format's operator as `op`, input for input.

    Each field comes from the attribute of its own name, or from the one that `attributes` gives for it.
    """
    renamed = dict(attributes or {})
    if unknown := sorted(renamed.keys() - op.field_names()):
        raise Error(f"{op.__name__} has no field {', '.join(unknown)}")
    if format not in _BINDERS:
        raise UnsupportedError(f'operators can be bound in {", ".join(_BINDERS)}, not in "{format}"')
    row = Row(name, op, domain=domain)
    for field in dataclasses.fields(op):  # type: ignore[arg-type]
        default = REQUIRED if field.default is dataclasses.MISSING else field.default
        row.attrs[renamed.get(field.name, field.name)] = Attr(field.name, default)
    _BINDERS[format](row)
    plugins.BINDINGS.append((op, format, name, domain, renamed))


def _apply(row: Row, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in attributes.items()}
    outputs = row.read(fields).apply(*inputs)
    return outputs[0] if len(outputs) == 1 else outputs


def _bind_onnx(row: Row) -> None:
    from netkiln.formats.onnx.table import TABLE, rows

    TABLE.complete()  # so that netkiln's own rows always come first
    rows(row, strict=False)  # only the user knows which attributes matter


def _bind_nnef(row: Row) -> None:
    from netkiln.formats.nnef.table import READERS, Operator

    _, *inputs = inspect.signature(row.op.expand or row.op.infer).parameters.values()  # type: ignore[arg-type]
    parameters: dict[str, Any] = {x.name: (Value, REQUIRED if x.default is x.empty else x.default) for x in inputs}
    parameters |= {name: (object, attr.default) for name, attr in row.attrs.items()}

    def read(*given: Any) -> Any:
        return _apply(row, given[: len(inputs)], dict(zip(row.attrs, given[len(inputs) :], strict=True)))

    READERS[row.name] = Operator(read, parameters)


def _bind_tensorflow(row: Row) -> None:
    from netkiln.formats.tensorflow_ops.registry import operator

    def read(*inputs: Any, **attributes: Any) -> Any:
        return _apply(row, inputs, attributes)

    # The reader passes the attributes that a function's signature names.
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in row.attrs]
    read.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    operator(row.name)(read)


def _bind_torch(row: Row) -> None:
    from netkiln.formats.torch.table import reads

    @reads(row.name)
    def read(*given: Any, **keywords: Any) -> Any:
        settings = dict(zip(row.attrs, (x for x in given if not isinstance(x, Value | None)), strict=False))
        return _apply(row, [x for x in given if isinstance(x, Value | None)], settings | keywords)


_BINDERS = {"onnx": _bind_onnx, "nnef": _bind_nnef, "tensorflow": _bind_tensorflow, "torch": _bind_torch}
