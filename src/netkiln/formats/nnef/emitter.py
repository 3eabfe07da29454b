"""Collects the statements and the variables of a model that is being written."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from netkiln import ir
from netkiln.errors import Error, UnsupportedError
from netkiln.formats.nnef.lexer import KEYWORDS
from netkiln.ir import BOOL, F32, I32, I64, Array, Dim, DType, Value, dims
from netkiln.ir.dtypes import NAMES

KHRONOS_TYPES = frozenset([F32, I32, I64, BOOL])
TRACT_TYPES = KHRONOS_TYPES | {ir.F16, ir.F64, ir.I8, ir.I16, ir.U8, ir.U16, ir.U32, ir.U64}

_LITERAL_PREFIXES = ("inf", "true", "false", "NaN")  # tract's parser takes these off the front of a name
_MAX_NAME = 80
_MAX_INLINE = 8
_MAX_FORMULA = 2000  # characters; tract takes minutes to simplify longer ones


@dataclass(frozen=True)
class Code:
    """Text that is NNEF already. A plain `str` is a string literal."""

    text: str


@dataclass(frozen=True)
class Call:
    """An invocation. As an argument it gets a statement of its own, since flat NNEF nests none."""

    name: str
    text: str


Spelling = Code | Call | Value | None


def type_name(dtype: DType) -> str:
    return "logical" if dtype == BOOL else "scalar" if dtype in ir.FLOATS else "integer"


class Emitter:
    def __init__(self, tract: bool, writer: Callable[[ir.Node], Callable[..., Spelling] | None]) -> None:
        self.tract, self.writer = tract, writer
        self.lines: list[str] = []
        self.fragments: list[str] = []
        self.variables: dict[str, Array] = {}
        self.names: dict[Value | ir.Symbol, str] = {}
        self.rulers: dict[ir.Symbol, Code] = {}
        """For each size that depends on data, a range of that length."""
        self.results: tuple[Value, ...] = ()
        """The outputs of the node that is being written."""
        self._taken = {*KEYWORDS}
        self._uses: Counter[str] = Counter()
        self._hint = ""

    def fresh(self, hint: str) -> str:
        """A new identifier. Names that differ only in case are kept apart too, since they also name files."""
        name = stem = re.sub(r"[^A-Za-z0-9_]+", "_", hint).strip("_")[-_MAX_NAME:]
        if not stem[:1].isalpha() or stem.startswith((*_LITERAL_PREFIXES, "tract_")):
            name = stem = f"t_{stem}"
        while name.lower() in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name.lower())
        return name

    def block(self, heading: str) -> str:
        """The statements so far, as the body of a graph or a fragment."""
        return "\n".join([heading, "{", *(f"    {line}" for line in self.lines), "}"])

    def assign(self, spelling: Spelling, *targets: str) -> Code:
        """Add a statement. Without a target, its result gets a new name."""
        if not targets and isinstance(spelling, Call):
            targets = (self.fresh(f"{self._hint}_{spelling.name.removeprefix('tract_core_').partition('<')[0]}"),)
        text = spelling.text if isinstance(spelling, Call) else self.spell(spelling)
        if targets:
            self.lines.append(f"{targets[0] if len(targets) == 1 else self.spell(tuple(map(Code, targets)))} = {text};")
        return Code(targets[0] if targets else text)

    def call(self, name: str, /, *arguments: object, **named: object) -> Call:
        parts = [*map(self.spell, arguments), *(f"{key} = {self.spell(value)}" for key, value in named.items())]
        return Call(name, f"{name}({', '.join(parts)})")

    def spell(self, item: object) -> str:
        match item:
            case Code(text):
                return text
            case Call():
                return self.assign(item).text
            case Value():
                return self.names.get(item) or self.names.setdefault(item, self._constant(item))
            case bool():
                return str(item).lower()
            case float():
                return str(np.float32(item))
            case str():
                return f"'{item}'"
            case list() | tuple():
                return ("[{}]" if isinstance(item, list) else "({})").format(", ".join(map(self.spell, item)))
        return self._dim(dims.plain(item))

    def _dim(self, dim: Dim) -> str:
        text = self._formula(dim)
        if len(text) > _MAX_FORMULA:
            raise UnsupportedError(
                "a size's formula is too intricate for NNEF; make the inputs that decide it constant"
            )
        return text

    def _formula(self, dim: Dim) -> str:
        if isinstance(dim, ir.Symbol):
            if dim not in self.names:
                raise UnsupportedError(
                    "NNEF has no random numbers" if dim is ir.RUN_COUNT else f"NNEF cannot find {dim}"
                )
            return self.names[dim]
        if isinstance(dim, dims.Polynomial):
            terms: list[ir.Shape] = [atoms if n == 1 and atoms else (n, *atoms) for atoms, n in dim.items]
            return f"({' + '.join(' * '.join(map(self._dim, term)) for term in terms)})"
        if not isinstance(dim, dims.Applied):
            return str(dim)
        a, b, *others = map(self._dim, dim.args)
        if dim.function == "floordiv":
            return f"({a} / {b})"
        for other in (b, *others):
            if dim.function == "broadcast":  # the greater size, or 0 if either is
                a = f"(max({a}, {other}) * min(1, min({a}, {other})))"
            else:
                a = f"{dim.function}({a}, {other})"
        return a

    def _constant(self, value: Value) -> str:
        array, hint = value.constant(), value.name or f"{self._hint}_constant"
        self.require_type(value.type)
        if array.dtype == F32 and not array.ndim and np.isfinite(array):
            return self.spell(float(array))
        if array.dtype == I64:
            narrow = array.astype(I32)
            fits = np.array_equal(array, narrow)
            if self.tract and fits and array.ndim < 2 and 0 < array.size <= _MAX_INLINE:
                return self.assign(self.cast(array.tolist(), I64), self.fresh(hint)).text
            if not (self.tract or fits):
                raise UnsupportedError("Khronos' NNEF has no integers beyond 32 bits")
            array = array if self.tract else narrow
        name = self.fresh(hint)
        self.variables[name] = array
        variable = self.call(f"variable<{type_name(array.dtype)}>", shape=[*array.shape], label=name)
        return self.assign(variable, name).text

    def require_type(self, type: ir.Type) -> None:
        if isinstance(type, ir.UnknownType):
            raise UnsupportedError("NNEF needs every rank in advance, but here one depends on the inputs' values")
        if not isinstance(type, ir.TensorType) or type.dtype not in (TRACT_TYPES if self.tract else KHRONOS_TYPES):
            raise UnsupportedError(f"{'NNEF' if self.tract else 'strict NNEF'} has no type for {type}")
        if not self.tract and not all(isinstance(size, int) and size for size in type.shape):
            raise UnsupportedError(f"strict NNEF needs fixed sizes above 0, not {type}")

    def cast(self, x: object, dtype: DType) -> Call:
        if self.tract:
            return self.call("tract_core_cast", x, to=NAMES[dtype])
        return self.call(f"cast<{type_name(dtype)}>", x)

    def after(self, earlier: Iterable[tuple[object, int]], item: object) -> object:
        """The item, made to depend on these tensors, each given with its rank. Our reader sees through it."""
        for x, rank in earlier:
            total = self.call("sum_reduce", self.cast(self.cast(x, BOOL), I64), axes=[*range(rank)])
            always = self.call("ge", self.call("squeeze", total, axes=[*range(rank)]), self.cast(0, I64))
            item = Code(self.spell(item))
            item = self.call("select", always, item, item)
        return item

    def measured(self, item: object, symbols: Iterable[ir.Symbol]) -> object:
        """tract learns a size when it computes a tensor that has it, so whatever uses the size must come after one."""
        return self.after([(self.rulers[x], 1) for x in sorted(symbols, key=dims.sort_key) if x in self.rulers], item)

    def lifted(self, x: Value, rank: int) -> Call | Value:
        """The tensor with ones before its shape."""
        return x if x.rank == rank else self.call("unsqueeze", x, axes=[*range(rank - x.rank)])

    def aligned(self, *operands: Value) -> list[Call | Value]:
        """Operands that broadcast as NumPy's do, made to broadcast from the left."""
        rank = max(x.rank for x in operands)
        return [self.lifted(x, rank) if x.rank else x for x in operands]

    def emit(self, nodes: Sequence[ir.Node]) -> None:
        """Write each node but the constants, which are written where they are first used."""
        for node in nodes:
            if (writer := self.writer(node)) is None:
                continue
            try:
                self._emit(node, writer)
            except Error as error:
                error.node = error.node or (str(node.origin) if node.origin else None)
                raise

    def _emit(self, node: ir.Node, writer: Callable[..., Spelling]) -> None:
        for y in node.outputs:
            self.require_type(y.type)
        source = node.origin.name if node.origin else node.op.name
        self._hint, self.results = source, node.outputs
        unseen = node.op.symbols - ir.symbols_of(size for x in node.operands for size in x.shape)
        if node.operands and not unseen.isdisjoint(self.rulers) and not node.op.bodies():
            self.names[node.operands[0]] = self.spell(self.measured(node.operands[0], unseen))
        spelling = writer(self, node.op, *node.inputs)
        if isinstance(spelling, Call):
            targets = [self.fresh(y.name or source) for y in node.outputs]
            self.names.update(zip(node.outputs, targets, strict=True))
            self.assign(spelling, *targets)
        elif spelling is not None:
            self.names[node.output] = self.spell(spelling)
