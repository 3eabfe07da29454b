"""MIL's operator table: `rows` for regular operators; `reads`, `writes` and `lowers` for the others."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.coreml.schema import Message
from netkiln.formats.table import NEWEST, Entry, Results, Row, Table

if TYPE_CHECKING:
    from netkiln.formats.coreml.emitter import Emitter, Var
    from netkiln.formats.coreml.program import Scope

MAX_RANK = 5

WIDE = ir.FLOATS | {ir.I32, ir.I64, ir.U32, ir.U64}
"""The types whose arithmetic is written as it stands. Narrower integers must be wrapped afterwards."""

Ints: TypeAlias = tuple[int, ...]
Values: TypeAlias = Sequence[ir.Value]
Write: TypeAlias = Callable[..., "Var | Sequence[Var]"]
_Reader = TypeVar("_Reader", bound=Callable[..., Results])
_Writer = TypeVar("_Writer", bound=Write)


@dataclass(slots=True)
class Source:
    """The operation being read."""

    proto: Message
    arguments: dict[str, list[ir.Value]]
    scope: Scope


TABLE: Table[Callable[[Source], Results], Write] = Table("Core ML")
lowers = TABLE.lowers


def ints(value: ir.Value) -> Ints:
    return tuple(map(int, value.constant().flat))


def _scalar(values: Values) -> Any:
    return values[0].constant().item()


_PARAMETER_KINDS: dict[str, Callable[[Values], Any]] = {
    "Value": lambda values: values[0],
    "Values": list,
    "Array": lambda values: values[0].constant(),
    "Ints": lambda values: sum(map(ints, values), ()),
    "int": lambda values: int(_scalar(values)),
    "float": lambda values: float(_scalar(values)),
    "bool": lambda values: bool(_scalar(values)),
    "str": lambda values: str(_scalar(values)).lower(),
}


def reads(*names: str, since: int = 1, until: int = NEWEST) -> Callable[[_Reader], _Reader]:
    """Registers a function whose parameters are the operator's, by name, each converted as its annotation says.

    Text arrives in lower case. A parameter called `node` gets the Source.
    """

    def register(function: _Reader) -> _Reader:
        parameters = inspect.signature(function).parameters
        kinds = {name: p.annotation.removesuffix(" | None") for name, p in parameters.items()}
        required = {name for name, p in parameters.items() if p.default is p.empty} - {"node"}

        def read(node: Source) -> Results:
            _check_parameters(node, required, set(kinds))
            given = {name: _PARAMETER_KINDS[kinds[name]](values) for name, values in node.arguments.items()}
            return function(**given, **{"node": node} if "node" in kinds else {})

        for name in names:
            TABLE.readers["", name].append(Entry(read, since, until))
        return function

    return register


def _check_parameters(node: Source, required: set[str], known: set[str]) -> None:
    if missing := required - node.arguments.keys():
        raise ModelError(f'the parameter "{min(missing)}" is missing')
    if unknown := node.arguments.keys() - known:
        raise UnsupportedError(f'the parameter "{min(unknown)}" is not supported')


def fits(node: ir.Node) -> bool:
    """Whether MIL has tensors like the node's."""
    types = [x.type for x in (*node.operands, *node.outputs)]
    return all(isinstance(t, ir.TensorType) and len(t.shape) <= MAX_RANK and t.dtype != ir.STRING for t in types)


def must_round(op: ir.Op, result: ir.Type) -> bool:
    """Whether it is arithmetic in floats of 8 bits or fewer, which Core ML holds as wider ones and would not round."""
    is_arithmetic = op.widens or isinstance(op, ir.Map | ir.Reduce | ir.Prefix | ir.MatMul)
    is_tiny = isinstance(result, ir.TensorType) and result.dtype in ir.dtypes.TINY_FLOATS
    return is_tiny and is_arithmetic and not isinstance(op, ir.Cast | ir.Where)


def writes(*ops: type[ir.Op], when: Callable[[ir.Node], object] = bool) -> Callable[[_Writer], _Writer]:
    """Registers `f(out: Emitter, op, *inputs)`, which gives the outputs, for the nodes that `when` accepts."""

    def is_accepted(node: ir.Node) -> object:
        return fits(node) and not any(must_round(node.op, y.type) for y in node.outputs) and when(node)

    def register(function: _Writer) -> _Writer:
        for op in ops:
            TABLE.writers[op].append(Entry(function, when=is_accepted))
        return function

    return register


def takes(dtypes: Set[ir.DType]) -> Callable[[ir.Node], bool]:
    return lambda node: node.operands[0].dtype in dtypes


def rows(*regular: Row, written: Set[ir.DType] = ir.FLOATS) -> None:
    """Registers rows whose inputs are x and perhaps y. They write nodes on the element types `written`."""
    for row in regular:
        _add_row(row, written)


def _add_row(row: Row, written: Set[ir.DType]) -> None:
    def read(node: Source) -> Results:
        _check_parameters(node, {"x"}, {"x", "y", *row.attrs})
        settings = {name: _scalar(values) for name, values in node.arguments.items() if name in row.attrs}
        return row.read(settings)(*(node.arguments[name][0] for name in "xy" if name in node.arguments))

    def write(out: Emitter, op: ir.Op, *inputs: ir.Value) -> Var:
        return out.result(row.name, **dict(zip("xy", inputs, strict=False)), **row.write(op) or {})

    TABLE.readers["", row.name].append(Entry(read))
    writes(row.op, when=lambda node: takes(written)(node) and row.write(node.op) is not None)(write)


@contextmanager
def reading(origin: ir.Origin | None) -> Iterator[None]:
    """Settings of the wrong kind, length or value, in whatever is read inside, are the model's fault."""
    with ir.current_builder().at(origin):
        try:
            yield
        except KeyError as error:
            raise ModelError(f"{error} is not a valid setting") from error
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise ModelError(f"malformed: {error}") from error
