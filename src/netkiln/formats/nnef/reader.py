"""Reads an NNEF model into a graph."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import Error, ModelError, UnsupportedError
from netkiln.formats.nnef import syntax
from netkiln.formats.nnef.evaluator import Evaluator, Scope, results_of, unpack
from netkiln.formats.nnef.interface import Interface, find_interface
from netkiln.formats.nnef.parser import parse_document, parse_quantization
from netkiln.formats.nnef.quantization import SCHEMES, Linear
from netkiln.formats.nnef.rows.elementwise import GENERIC_TYPES, tract_type
from netkiln.formats.nnef.storage import GRAPH, QUANTIZATION, Store, open_store
from netkiln.formats.nnef.table import Operator, Site, chosen
from netkiln.formats.nnef.tensors import decode_tensor
from netkiln.formats.nnef.values import as_tensor
from netkiln.ir import Array, Dim, Expr, TensorType, Value, dims

_CACHE = "tract_transformers_dyn_kv_cache"


def read(path: Path) -> ir.Graph:
    store = open_store(path)
    if (content := store(GRAPH)) is None:
        raise ModelError(f"there is no {GRAPH}")
    with ir.Builder() as builder:
        return _Reader(store, _decoded(content), builder).graph()


def _decoded(content: memoryview) -> str:
    return str(content, "utf-8-sig", "replace")


def _external(site: Site, shape: list[Dim]) -> TensorType:
    return TensorType(chosen("type", site.generic or "scalar", GENERIC_TYPES), tuple(shape))


def _typed_external(datum_type: str, shape: list[Dim]) -> TensorType:
    return TensorType(tract_type(datum_type), tuple(shape))


_EXTERNALS = {"external": Operator.of(_external), "tract_core_external": Operator.of(_typed_external)}


def _invoked(assignment: syntax.Assignment) -> str:
    return assignment.value.name if isinstance(assignment.value, syntax.Invocation) else "expression"


def _first_name(target: syntax.Expression) -> str:
    while isinstance(target, syntax.Group) and target.items:
        target = target.items[0]
    return target.text if isinstance(target, syntax.Name) else ""


def _origin(line: syntax.Assignment) -> ir.Origin:
    return ir.Origin(_first_name(line.target), _invoked(line))


class _Reader:
    def __init__(self, store: Store, text: str, builder: ir.Builder) -> None:
        self.store, self.builder, self.document = store, builder, parse_document(text)
        self.interface = find_interface(text) or Interface(self.document.graph.name, {}, {})
        own = {"variable": Operator.of(self.variable), _CACHE: Operator.of(self.cache)}
        self.evaluator = Evaluator(self.document, own)
        quantization = store(QUANTIZATION)
        self.quantizers = {} if quantization is None else parse_quantization(_decoded(quantization))
        self.codes: dict[Value, Value] = {}
        """The integers behind each quantised tensor."""
        self.tensors: dict[str, Array] = {}
        self.defaults: dict[str, Array] = {}
        self.caches: dict[str, Value] = {}

    def graph(self) -> ir.Graph:
        if lacking := [name for name in self.evaluator.lacking() if name not in _EXTERNALS]:
            raise UnsupportedError(f"these operators are not supported: {', '.join(lacking)}")
        body = self.document.graph.body or ()
        scope = self.inputs([line for line in body if _invoked(line) in (*_EXTERNALS, _CACHE)])
        for line in body:
            if _invoked(line) not in _EXTERNALS:
                with self.builder.at(_origin(line)):
                    self.assign(line, scope)
        outputs = {}
        for identifier, result in results_of(self.document.graph, scope).items():
            y, port = as_tensor(result), self.interface.ports.get(identifier)
            y = self.codes.get(y, y) if self.document.tract else y
            outputs[port.name if port else identifier] = y.astype(ir.dtypes.BY_NAME[port.type]) if port else y
        details = {"name": self.interface.name, "metadata": self.interface.metadata, "defaults": self.defaults}
        return self.builder.finish(outputs | self.caches, **details)

    def inputs(self, lines: list[syntax.Assignment]) -> Scope:
        """Inputs come first and together, since a size in one may be a formula over symbols that others give."""
        symbols = {name: ir.fresh_symbol(name) for line in lines for name in _symbols_in(line.value)}
        found = dict(pair for line in lines for pair in self.declaration(line, symbols))
        listed, caches = self.document.graph.parameters, sum(_invoked(line) == _CACHE for line in lines)
        if not set(listed) <= set(found) or len(found) != len(listed) + caches:
            raise ModelError("the graph's inputs are not the tensors that it declares external")
        scope = {name: self.input(name, found[name]) for name in listed | dict.fromkeys(found)}
        pairs = [pair for name, type in found.items() for pair in zip(type.shape, self.declared(name), strict=True)]
        values = _solved(pairs)
        self.evaluator.symbols.update({name: values[symbol] for name, symbol in symbols.items() if symbol in values})
        return {name: self.quantized(name, scope[name]) if self.document.tract else scope[name] for name in listed}

    def declaration(self, line: syntax.Assignment, symbols: Scope) -> list[tuple[str, TensorType]]:
        call = line.value
        assert isinstance(call, syntax.Invocation)
        with self.builder.at(_origin(line)):
            if call.name == _CACHE:
                settings = dataclasses.replace(call, positional=())
                return [self.evaluator.evaluate_as(Operator.of(self.past), settings, symbols)]
            return list(unpack(line.target, self.evaluator.evaluate_as(_EXTERNALS[call.name], call, symbols)))

    def declared(self, identifier: str) -> list[Dim]:
        port = self.interface.ports.get(identifier)
        return list(self.builder.declared[port.name if port else identifier].dims())

    def input(self, identifier: str, type: TensorType) -> Value:
        if any(isinstance(size, int) and not 0 <= size <= dims.MAX_SYMBOL for size in type.shape):
            raise ModelError(f'the input "{identifier}" cannot be {type}')
        name, dtype = identifier, type.dtype
        sizes = [
            size.name if isinstance(size, ir.Symbol) else None if isinstance(size, Expr) else size
            for size in type.shape
        ]
        if port := self.interface.ports.get(identifier):
            if len(port.sizes) != len(sizes):
                raise ModelError(f'the netkiln comment does not suit the input "{identifier}"')
            name, dtype, sizes = port.name, ir.dtypes.BY_NAME[port.type], port.sizes
            if port.default is not None:
                self.defaults[name] = self.tensor(port.default)
        elif self.document.tract and identifier in self.quantizers:
            dtype = self.quantizer(identifier).dtype
        shape = (
            ir.fresh_symbol() if size is None else ir.symbol(size) if isinstance(size, str) else size for size in sizes
        )
        x = self.builder.input(name, TensorType(dtype, tuple(shape)))
        return x.astype(type.dtype) if port else x

    def assign(self, line: syntax.Assignment, scope: Scope) -> None:
        expression = line.value
        is_quantized = _first_name(line.target) in self.quantizers
        if is_quantized and isinstance(expression, syntax.Invocation) and expression.name == "tract_core_cast":
            expression = dataclasses.replace(expression, name="copy", named=())  # the quantiser does the casting
        for name, value in unpack(line.target, self.evaluator.evaluate(expression, scope)):
            # To Khronos, the entry of a tensor that is computed is only advice.
            holds_codes = _invoked(line) == "variable" and isinstance(value, Value) and value.dtype in ir.INTEGERS
            if self.document.tract or holds_codes:
                value = self.quantized(name, value)
            if isinstance(value, Value):
                value.name = value.name or name
            scope[name] = value

    def quantizer(self, name: str) -> Linear:
        entry = self.quantizers[name]
        if not isinstance(entry, syntax.Invocation) or entry.name not in SCHEMES:
            raise UnsupportedError(f'{QUANTIZATION} must give "{name}" one of {", ".join(SCHEMES)}')
        scheme: Linear = self.evaluator.evaluate_as(SCHEMES[entry.name], entry, {})
        return scheme

    def quantized(self, name: str, value: Any) -> Any:
        """The real numbers that a tensor holds, once it has the integer type that graph.quant gives it."""
        if name not in self.quantizers:
            return value
        scheme, x = self.quantizer(name), as_tensor(value)
        codes = x if x.dtype in ir.INTEGERS else scheme.codes(x)
        self.codes[real := scheme.real(codes)] = codes
        return real

    def tensor(self, label: str) -> Array:
        if label not in self.tensors:
            name = f"{label.lstrip('/')}.dat"
            if (content := self.store(name)) is None:
                raise ModelError(f'the file "{name}" is missing')
            try:
                self.tensors[label] = decode_tensor(content)
            except Error as error:
                raise type(error)(f'"{name}": {error.cause}') from None
        return self.tensors[label]

    def variable(self, site: Site, shape: list[int], label: str) -> Value:
        """tract declares every variable a scalar one, so there the file gives the type."""
        x = ir.constant(self.tensor(label))
        if list(x.shape) != shape:
            raise ModelError(f"the variable has the shape {shape}, but its file holds {x.type}")
        if site.tract:
            return x
        return x.astype(ir.I64 if site.generic == "integer" else ir.F32 if x.dtype in ir.FLOATS else x.dtype)

    def cache(
        self,
        input: Value,
        name: str,
        axis: int,
        datum_type: str,
        past_sequence_shape: object,
        input_sequence_shape: object,
    ) -> Value:
        """What tract keeps between runs is an optional input here, and an output of the same name."""
        self.caches[name] = ir.concat([self.builder.inputs[name], input], axis)
        return self.caches[name]

    def past(
        self, name: str, axis: int, datum_type: str, past_sequence_shape: list[Dim], input_sequence_shape: object
    ) -> tuple[str, TensorType]:
        """The input that a cache declares, which is empty by default."""
        type = _typed_external(datum_type, past_sequence_shape)
        empty = [size if isinstance(size, int) else 0 for size in type.shape]
        self.defaults[name] = np.broadcast_to(np.zeros((), type.dtype), empty)
        return name, type


def _symbols_in(expression: syntax.Expression) -> list[str]:
    """The names in an input's declaration, which tract takes for symbols even if no extension declares them."""
    match expression:
        case syntax.Name(name):
            return [name]
        case syntax.Invocation(named=pairs):
            parts = [*(() if expression.name == _CACHE else expression.positional), *(part for _, part in pairs)]
        case syntax.Chain(first, rest):
            parts = [first, *(part for _, part in rest)]
        case syntax.Group(_, items):
            parts = list(items)
        case _:
            parts = []
    return [name for part in parts for name in _symbols_in(part)]


def _solved(pairs: list[tuple[Dim, Dim]]) -> dict[Expr, Dim]:
    """The text's symbols in terms of the inputs' sizes, from (formula, size) pairs, which are required to be equal."""
    values: dict[Expr, Dim] = {}
    pairs = sorted(pairs, key=lambda pair: (not isinstance(pair[0], ir.Symbol), len(ir.symbols_of(pair[:1]))))
    for formula, size in pairs:
        for symbol in ir.symbols_of([formula]) - set(values):
            offset = dims.substitute(formula, {symbol: 0})
            factor = dims.divide_exactly(formula - offset, symbol)
            if not isinstance(factor, int) or not ir.symbols_of([offset]) <= set(values):
                raise UnsupportedError(f"{symbol.name} cannot be found from an input's size")
            values[symbol] = (size - dims.substitute(offset, values)) // factor
        ir.require_equal(size, dims.substitute(formula, values), "an input's size is {0}, but must be {1}")
    return values
