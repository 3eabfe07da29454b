"""Runs a model on the rows of an Arrow table. Each row is one sample, without the model's batch axis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from netkiln.errors import Error, InputError, UnsupportedError
from netkiln.runtime.arrays import STRING, Array, storage_type
from netkiln.runtime.builds import Port
from netkiln.runtime.model import Model

ERROR_COLUMN = "error"
Sample = dict[str, Array]


def _in_arrow(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Arrow lacks the narrow types that are not NumPy's own."""
    return dtype if dtype.isbuiltin == 1 else np.dtype(np.float32)


def _arrow_type(name: str, port: Port) -> Any:
    if port.sequence or port.optional or port.dtype is None or not port.shape:
        raise UnsupportedError(f'"{name}" is {port.text}, but a batch job needs tensors whose first axis is the batch')
    type = pa.string() if port.dtype == STRING else pa.from_numpy_dtype(_in_arrow(storage_type(port.dtype)))
    for _ in port.shape[1:]:
        type = pa.large_list(type)
    return type


def result_schema(model: Model, source: Any, keep: Sequence[str] | None) -> Any:
    """The kept columns, by default all that are not inputs, then the outputs and the error."""
    for name, port in model.inputs.items():
        _arrow_type(name, port)
    if missing := [name for name in (*model.inputs, *(keep or ())) if name not in source.names]:
        raise InputError(f"it lacks the columns {missing}; it has {source.names}")
    kept = [name for name in source.names if name not in model.inputs] if keep is None else list(keep)
    made = [(name, _arrow_type(name, port)) for name, port in model.outputs.items()] + [(ERROR_COLUMN, pa.string())]
    if len({*kept, *dict(made)}) < len(kept) + len(made):
        raise InputError(f"the columns {kept} and the results {list(dict(made))} share a name; choose with --keep")
    return pa.schema([*map(source.field, kept), *made])


def _sample(name: str, port: Port, cell: Any) -> Array:
    sizes = (port.shape or ())[1:]
    try:
        given = np.array(cell, object if port.dtype == STRING else None)
        if given.dtype == object and not all(isinstance(x, str) for x in given.flat):
            raise ValueError
        with np.errstate(all="ignore"):
            array = given.astype(given.dtype if port.dtype == STRING else storage_type(str(port.dtype)))
    except (ValueError, TypeError):
        raise InputError(f'"{name}" is null, ragged or of the wrong kind; the model takes {port.text}') from None
    if given.dtype.kind in "US" or (array.dtype.kind in "biu" and (array != given).any()):
        raise InputError(f'"{name}" has values that {port.dtype} cannot hold')
    fixed = [size for size in sizes if isinstance(size, int)]
    is_flat = array.ndim == 1 and len(fixed) == len(sizes) and array.size == np.prod(fixed)
    return array.reshape(fixed) if is_flat else array


def _nested(array: Array, type: Any) -> Any:
    """One Arrow element for each index of the first axis."""
    if array.ndim == 1:
        return pa.array(array.astype(_in_arrow(array.dtype), copy=False), type)
    inner = _nested(array.reshape(len(array) * array.shape[1], *array.shape[2:]), type.value_type)
    return pa.LargeListArray.from_arrays(np.arange(len(array) + 1) * array.shape[1], inner)


class _Results:
    def __init__(self, model: Model, schema: Any) -> None:
        self.model, self.schema = model, schema
        self.rows: list[int] = []
        self.chunks: dict[str, list[Any]] = {name: [] for name in (*model.outputs, ERROR_COLUMN)}

    def fail(self, row: int, error: Error) -> None:
        self.rows.append(row)
        message = ": ".join(filter(None, (error.node, error.cause)))
        for name, chunks in self.chunks.items():
            chunks.append(pa.array([message if name == ERROR_COLUMN else None], self.schema.field(name).type))

    def run(self, samples: Mapping[int, Sample]) -> None:
        """Rows of one shape together; if that fails, one by one, to find those at fault."""
        try:
            outputs = self.model.run(
                {name: np.stack([x[name] for x in samples.values()]) for name in self.model.inputs}
            )
            if any(len(y) != len(samples) for y in outputs.values()):
                raise InputError("an output's first axis is not the batch")
        except Error as error:
            for row, sample in samples.items():
                if len(samples) > 1:
                    self.run({row: sample})
                else:
                    self.fail(row, error)
            return
        self.rows += samples
        self.chunks[ERROR_COLUMN].append(pa.nulls(len(samples), pa.string()))
        for name, y in outputs.items():
            self.chunks[name].append(_nested(y, self.schema.field(name).type))


def map_table(model: Model, table: Any, schema: Any, batch_size: int) -> Any:
    """A row of results for each row of the table, in its order."""
    results, ports = _Results(model, schema), model.inputs
    if any(port.shape and port.shape[0] == 1 for port in ports.values()):
        batch_size = 1
    waiting: defaultdict[object, dict[int, Sample]] = defaultdict(dict)
    for row in range(len(table)):
        try:
            sample = {name: _sample(name, port, table[name][row].as_py()) for name, port in ports.items()}
        except Error as error:
            results.fail(row, error)
            continue
        waiting[shapes := tuple(x.shape for x in sample.values())][row] = sample
        if len(waiting[shapes]) == batch_size:
            results.run(waiting.pop(shapes))
    for samples in waiting.values():
        results.run(samples)
    order = np.argsort(np.array(results.rows, np.int64))
    made = {
        name: pa.chunked_array(chunks, schema.field(name).type).take(order) for name, chunks in results.chunks.items()
    }
    return pa.table([made[name] if name in made else table[name] for name in schema.names], schema=schema)
