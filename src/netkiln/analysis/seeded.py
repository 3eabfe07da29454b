"""Makes seeded inputs for a model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import Error, InputError
from netkiln.runtime.variants import check_dim_names, check_sizes, optimistically

_SIZES = (16, 32, 64, 224, 256, 512, 8, 4, 3, 2, 1)
"""Tried in turn for the dims that nothing fixes."""


def seeded_inputs(
    graph: ir.Graph, dims: Mapping[str, int], *, given: Mapping[str, Any] | None = None, seed: int = 0, batch: int = 1
) -> dict[str, Any]:
    """The given inputs, and made-up ones for the rest. `batch` is the size for a free first axis."""
    check_dim_names(graph, dims)
    given = given or {}
    sizes, random = choose_sizes(graph, dims, given, batch), np.random.default_rng(seed)
    missing = [name for name in graph.declared if name not in given and name not in graph.defaults]
    return {name: _content(name, graph.declared[name].substitute(sizes), random) for name in missing} | dict(given)


def choose_sizes(
    graph: ir.Graph, dims: Mapping[str, int], given: Mapping[str, Any], batch: int = 1
) -> dict[ir.Expr, ir.Dim]:
    """A size for each of the inputs' symbols, such that the model's checks pass if any of the guesses allows that."""
    symbols = ir.symbols_of(dim for type in graph.declared.values() for dim in type.dims())
    fixed: dict[ir.Expr, ir.Dim] = {symbol: dims[symbol.name] for symbol in symbols if symbol.name in dims}
    for name in given.keys() & graph.declared.keys():
        pairs = zip(graph.declared[name].dims(), np.shape(given[name]), strict=False)
        fixed |= {dim: size for dim, size in pairs if isinstance(dim, ir.Expr)}
    with suppress(Error):  # the run will say what is wrong with them
        graph = ir.rebuild(graph, replay=ir.Replay(dict(fixed))) if fixed else graph
    graph = optimistically(graph)
    # The inputs' own types give some symbols as formulas of the others.
    matched = (
        pair
        for name, x in graph.inputs.items()
        for pair in zip(graph.declared[name].dims(), x.type.dims(), strict=True)
    )
    formulas = {symbol: formula for symbol, formula in matched if isinstance(symbol, ir.Expr)}
    leading = {next(type.dims(), None) for type in graph.declared.values()}
    guesses = []
    for first, size in [(batch, size) for size in _SIZES] + [(size, size) for size in _SIZES]:
        free: dict[ir.Expr, ir.Dim] = {symbol: first if symbol in leading else size for symbol in symbols}
        guesses.append(free | {symbol: ir.dims.substitute(x, free) for symbol, x in formulas.items()} | fixed)
        with suppress(InputError):
            check_sizes(graph, guesses[-1])
            return guesses[-1]
    return guesses[0]


def _content(name: str, type: ir.Type, random: np.random.Generator) -> Any:
    if isinstance(type, ir.OptionalType):
        return _content(name, type.content, random)
    if isinstance(type, ir.UnknownType) or type.shape is None:
        raise InputError(f'the input "{name}" is {type}, whose rank is not known; give it in a file')
    shape = [2 if size is None else max(int(size), 0) for size in type.shape]
    try:
        if isinstance(type, ir.SequenceType):
            return [_array(type.dtype, shape, random) for _ in range(2)]
        return _array(type.dtype, shape, random)
    except (MemoryError, ValueError):
        raise InputError(f'the input "{name}" would be {type}, which is too large for this machine') from None


def _array(dtype: ir.DType, shape: list[int], random: np.random.Generator) -> ir.Array:
    if dtype in ir.FLOATS:
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
    if dtype == ir.STRING:
        return np.asarray(random.choice(["a", "b", "c"], shape)).astype(object)
    if dtype.itemsize == 1:
        return np.asarray(random.integers(*ir.dtypes.limits(dtype), shape, endpoint=True)).astype(dtype)
    return np.ones(shape, dtype)  # wider integers are mostly indices, masks and lengths, for all of which 1 is valid
