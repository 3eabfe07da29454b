"""Finds what a new node gives: its types or, where its inputs are literals, its values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from netkiln.errors import InputError, NotStaticError, UnsupportedError
from netkiln.ir import dims, maps
from netkiln.ir.builder import Builder
from netkiln.ir.checks import Check
from netkiln.ir.dims import Dim, Expr, Symbol, symbols_of
from netkiln.ir.dtypes import BITS, BOOL, Array, DType
from netkiln.ir.graph import Node, recipe_of
from netkiln.ir.limits import require_within_limits
from netkiln.ir.literals import DIM_DTYPES, DIMS_LIMIT, FOLD_LIMIT, Constant, Dims, dims_value, literal_dims
from netkiln.ir.op import Op, Primitive
from netkiln.ir.records import record
from netkiln.ir.types import TensorType, Type
from netkiln.ir.value import Value

Summary: TypeAlias = Type | Constant | Dims
"""All that typing may know of a value: its type, or the literal itself if that is small."""

_LITERALS = (Constant, Dims)
_FLOAT_SETTINGS_LIMIT = 8  # float inputs this small, such as a resize's scales, may decide a shape
_MOST_MADE_UP = 2**28  # the elements that a recipe may have, beyond a multiple of those that the model stores
_MOST_GROWTH = 64


def can_evaluate(op: Op) -> bool:
    return op.expand is not None or isinstance(op, Constant) or (isinstance(op, Primitive) and op.evaluate is not None)


def results_of(node: Node, builder: Builder) -> Sequence[Type | Value]:
    """A type for each output of the node, or a value for each that makes the node needless."""
    op, inputs = node.op, node.inputs
    if op.expand is not None and builder.eager:
        return op.lower(inputs, node.compute)
    folds = op.folds and _are_small_literals(inputs)
    if op.expand is not None and (op.infer is None or folds):
        return _by_expansion(node, builder, folds)
    if op.infer is None:
        raise UnsupportedError(f"{op.name} has no type rule and no expansion")
    inferred = op.infer(*inputs)
    types = [inferred] if isinstance(inferred, TensorType) or not isinstance(inferred, Sequence) else list(inferred)
    for type in types:
        require_within_limits(type)
    if not isinstance(op, Primitive) or op.evaluate is None:
        return types
    if builder.eager:
        return _evaluate(op, node)
    if not folds or not types or not all(map(_is_small, types)):
        return types
    try:
        if all(isinstance(x.op, Constant) for x in node.operands) and not op.symbols:
            return _evaluate(op, node)
        return _evaluate_dims(op, node, types) or types
    except InputError:
        return types  # the node may sit in a branch that never runs


def _are_small_literals(inputs: Sequence[Value | None]) -> bool:
    for x in inputs:  # noqa: SIM110  # a generator would take longer to start than this takes
        if x is not None and not (isinstance(x.op, _LITERALS) and _is_small(x.type)):
            return False
    return True


def _is_small(type: Type, limit: int = FOLD_LIMIT) -> bool:
    return isinstance(type, TensorType) and isinstance(type.size, int) and type.size <= limit


def _evaluate(op: Primitive, node: Node) -> Sequence[Value]:
    assert op.evaluate is not None
    if op.changes_type(node.inputs, node.compute):
        return op.lower(node.inputs, node.compute)
    with np.errstate(all="ignore"):
        results = op.evaluate(*(None if x is None else x.constant() for x in node.inputs))
    return [Constant(np.asarray(y))() for y in (results if isinstance(results, tuple | list) else [results])]


def _evaluate_dims(op: Primitive, node: Node, types: Sequence[Type]) -> list[Value] | None:
    type, arrays = types[0], [literal_dims(x) for x in node.operands]
    if not isinstance(type, TensorType) or type.dtype not in DIM_DTYPES or not _is_small(type, DIMS_LIMIT):
        return None
    # The dim forms of these are logical, not bitwise.
    if any(array is None for array in arrays) or (isinstance(op, maps.Not | maps.And | maps.Or) and type.dtype != BOOL):
        return None
    known = [array for array in arrays if array is not None]
    if isinstance(op, maps.Map) and any(dims.is_long(dim) for array in known for dim in array.flat):
        return None
    result = op.evaluate_dims(*known)
    return None if result is None else [dims_value(result, type.dtype)]


@record
class _Expansion:
    results: tuple[Summary, ...]
    checks: tuple[Check, ...]
    defines: tuple[Symbol, ...]


def _by_expansion(node: Node, builder: Builder, folds: bool) -> Sequence[Type | Value]:
    summaries = tuple(None if x is None else _summary(x, folds) for x in node.inputs)
    try:
        found = _trial_expansion(node.op, summaries, node.compute)
    except NotStaticError as error:
        if isinstance(error.subject, int):
            error.subject = node.inputs[error.subject]
        raise
    for check in found.checks:
        builder.add(check, ())
    literals = [result for result in found.results if isinstance(result, Op)]
    if node.op.folds and len(literals) == len(found.results):
        return [literal() for literal in literals]
    renamed: dict[Expr, Dim] = {old: dims.fresh_symbol() for old in found.defines}
    return [(result.infer() if isinstance(result, Op) else result).substitute(renamed) for result in found.results]


def _summary(value: Value, folds: bool) -> Summary:
    op = value.op
    if isinstance(op, Constant | Dims):
        limit = DIMS_LIMIT if value.dtype in BITS else _FLOAT_SETTINGS_LIMIT
        if folds or _is_small(value.type, limit):
            return op
    return value.type


@functools.lru_cache(maxsize=8192)
def _trial_expansion(op: Op, summaries: tuple[Summary | None, ...], compute: DType | None) -> _Expansion:
    """Expand in a builder that is thrown away. Failures about input i of the node have i as their subject."""
    with Builder() as trial:
        trial.symbols |= op.symbols.union(*(x.symbols for x in summaries if isinstance(x, Dims)))
        inputs = [x if x is None else x() if isinstance(x, Op) else trial.parameter(x) for x in summaries]
        outer = frozenset(trial.symbols)
        try:
            outputs = op.lower(inputs, compute)
        except NotStaticError as error:
            if isinstance(error.subject, Value):
                error.subject = _source_of(error.subject, inputs)
            raise
    # A size found inside becomes one new symbol, so that it can be matched up with the real expansion's.
    inner = {dim for y in outputs for dim in y.type.dims() if isinstance(dim, Expr) and not dim.symbols <= outer}
    hidden: dict[Expr, Dim] = {dim: dims.fresh_symbol() for dim in sorted(inner, key=dims.sort_key)}
    results = tuple(
        y.op
        if isinstance(y.op, Constant | Dims) and y.op.symbols <= outer and _is_small(y.type)
        else y.type.substitute(hidden)
        for y in outputs
    )
    checks = tuple(n.op for n in trial.nodes if isinstance(n.op, Check) and n.op.symbols <= outer)
    return _Expansion(results, checks, tuple(sorted(symbols_of(hidden.values()), key=dims.sort_key)))


def _source_of(value: Value, inputs: Sequence[Value | None]) -> int | None:
    """The position of an input that keeps the value from being constant."""
    pending, seen = [value], set[Value]()
    while pending:
        if (value := pending.pop()) in inputs:
            return inputs.index(value)
        if value.node is not None and value not in seen:
            seen.add(value)
            pending += [x for x in value.node.operands if not x.is_constant]
    return None


def evaluate_constant(value: Value) -> Array:
    """Run a constant's recipe. Nothing is kept, so derived weights take memory only while they are used."""
    if isinstance(value.op, Constant):
        return value.op.array
    nodes, done, limit = recipe_of(value), dict[Value, Array](), _MOST_MADE_UP
    last_user = {x: node for node in nodes for x in node.inputs}
    with Builder(eager=True) as eager, np.errstate(all="ignore"):
        for node in nodes:
            if isinstance(node.op, Constant):
                done[node.output] = node.op.array
                limit += _MOST_GROWTH * node.op.array.size
                continue
            with eager.at(node.origin):
                for y in node.outputs:
                    if isinstance(y.type, TensorType) and not _is_small(y.type, limit):
                        raise UnsupportedError(f"a constant of {y.type} is too large to compute at compile time")
                results = _arrays_of(node, [None if x is None else done[x] for x in node.inputs], eager)
            done.update(zip(node.outputs, results, strict=True))
            for x in node.operands:
                if last_user[x] is node:
                    done.pop(x, None)
    return done[value]


def _arrays_of(node: Node, arrays: Sequence[Array | None], eager: Builder) -> list[Array]:
    op = node.op
    if isinstance(op, Primitive) and op.evaluate and not op.expand and not op.changes_type(node.inputs, node.compute):
        results = op.evaluate(*arrays)  # it was typed when it was built, so the builder has nothing to add
        return [np.asarray(y) for y in (results if isinstance(results, tuple | list) else [results])]
    inputs = [None if array is None else Constant(array)() for array in arrays]
    return [y.constant() for y in eager.add(op, inputs, node.compute)]
