"""ONNX's operator table: `rows` for regular operators; `reads`, `writes` and `lowers` for the others."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.tensors import dtype_of
from netkiln.formats.table import NEWEST, REQUIRED, Attr, Entry, Results, Row, Table, flag, one_of

if TYPE_CHECKING:
    from netkiln.formats.onnx.emitter import Emitter
    from netkiln.formats.onnx.reader import Scope

__all__ = ["TABLE", "Attr", "Row", "Source", "flag", "lowers", "one_of", "reads", "rows", "writes"]

Outputs = Results | Sequence[ir.Value | None]
Write = Callable[..., str | Sequence[str]]
_Reader = TypeVar("_Reader", bound=Callable[..., Outputs])
_Writer = TypeVar("_Writer", bound=Write)


@dataclass(slots=True)
class Source:
    """The ONNX node being read. Its attributes are numbers, text, arrays, graphs, or tuples of those."""

    proto: onnx.NodeProto
    opset: int
    inputs: list[ir.Value | None]
    attributes: Mapping[str, Any]
    scope: Scope

    def attr(self, name: str, default: Any = REQUIRED) -> Any:
        return Attr(name, default).read(name, self.attributes)

    def choice(self, name: str, *options: Any) -> Any:
        """An attribute that is one of the options. The first is its default."""
        return one_of(name, *options).read(name, self.attributes)

    def dtype(self, name: str, default: ir.DType = REQUIRED) -> ir.DType:
        """An attribute that names an element type."""
        return dtype_of(self.attr(name)) if default is REQUIRED or self.attributes.get(name) else default

    def ints(self, name: str, given: ir.Value | None = None) -> tuple[int, ...] | None:
        """Integers that older opsets give as an attribute, and newer ones as an input that must be constant."""
        if given is None:
            return self.attributes.get(name)
        return () if given.size == 0 else tuple(map(int, given.constant().flat))

    def read_in_opset(self, opset: int, *inputs: ir.Value | None) -> Outputs:
        """The node's outputs if it were of another opset, and had these inputs."""
        return self.scope.build(replace(self, opset=opset, inputs=list(inputs)))

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def wants(self, output: int) -> bool:
        return output < self.output_count and bool(self.proto.output[output])


TABLE: Table[Callable[[Source], Outputs], Write] = Table("ONNX")
lowers = TABLE.lowers


@functools.cache
def _inputs_of(reader: Callable[..., Outputs]) -> tuple[list[str], int | None]:
    """The names of those that it requires, and how many it takes at most, if there is a limit."""
    _, *parameters = inspect.signature(reader).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    return required, None if any(p.kind == p.VAR_POSITIONAL for p in parameters) else len(parameters)


def reads(*names: str, since: int = 1, until: int = NEWEST, domain: str = "") -> Callable[[_Reader], _Reader]:
    """Registers `f(node, *inputs)`, which builds the outputs. An input is optional if its parameter has a default."""

    def register(function: _Reader) -> _Reader:
        def read(node: Source) -> Outputs:
            required, most = _inputs_of(function)
            for at, name in enumerate(required):
                if at >= len(node.inputs) or node.inputs[at] is None:
                    raise ModelError(f"input {at} ({name}) is missing")
            if most is not None and len(node.inputs) > most:
                raise ModelError(f"it has {len(node.inputs)} inputs, but takes at most {most}")
            return function(node, *node.inputs)

        for name in names:
            TABLE.readers[domain, name].append(Entry(read, since, until))
        return function

    return register


def writes(
    *ops: type[ir.Op], since: int = 1, until: int = NEWEST, when: Callable[[ir.Node], object] | None = None
) -> Callable[[_Writer], _Writer]:
    """Registers `f(out: Emitter, op, *inputs)`, which gives the outputs' names, for the nodes that `when` accepts.

    It is passed over for a node with an element type that an ONNX operator it emits does not take.
    """

    def register(function: _Writer) -> _Writer:
        for op in ops:
            TABLE.writers[op].append(Entry(function, since, until, when))
        return function

    return register


def rows(*regular: Row, when: Callable[[ir.Node], object] = lambda node: True, strict: bool = True) -> None:
    """Registers rows for reading and, in the default domain, for writing the nodes that `when` accepts.

    Unless they are `strict`, they accept attributes that they do not name.
    """
    for row in regular:
        _add_row(row, when, strict)


def _add_row(row: Row, when: Callable[[ir.Node], object], strict: bool) -> None:
    def read(node: Source) -> Outputs:
        attributes = node.attributes if strict else dict(node.attributes)  # copying looks each one up
        return row.read(attributes).apply(*node.inputs)

    def write(out: Emitter, op: ir.Op, *inputs: ir.Value | None) -> Sequence[str]:
        stated = {name: value for name, value in (row.write(op) or {}).items() if value != ()}
        return out.ops(row.name, len(out.node.outputs), *inputs, **stated)

    def suits(node: ir.Node) -> bool:
        return row.write(node.op) is not None and bool(when(node))

    TABLE.readers[row.domain, row.name].append(Entry(read, row.since, row.until))
    if not row.domain:
        writes(row.op, since=row.since, until=row.until, when=suits)(write)
