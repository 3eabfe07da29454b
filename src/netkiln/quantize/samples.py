"""Reads calibration data one sample at a time, and checks each against the model's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
from rich.console import Console
from rich.progress import Progress

from netkiln.errors import InputError, in_file
from netkiln.ir import FLOATS, INTEGERS, Array, Graph, TensorType, Type, show_shape
from netkiln.numpy_files import SUFFIXES, read_arrays, restored

Item: TypeAlias = str | PathLike[str] | Array | Mapping[str, Array]
Data: TypeAlias = Item | Iterable[Item]
"""A folder of .npy and .npz files, one such file, one array or mapping of input names to arrays, or an iterable."""


@dataclass(frozen=True)
class Sample:
    label: str
    """The file, or the place in the iterable, for messages."""
    inputs: dict[str, Array]


def read_samples(data: Data, graph: Graph, progress: bool = False) -> Iterator[Sample]:
    items, count, console = _items(data), 0, Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (progress and console.is_terminal)) as bar:
        for count, item in enumerate(bar.track(items, description="Calibrating"), 1):
            label = str(item) if isinstance(item, str | PathLike) else f"sample {count}"
            with in_file(label):
                inputs = _checked(read_arrays(Path(item)) if isinstance(item, str | PathLike) else item, graph)
            yield Sample(label, inputs)
    if not count:
        raise InputError("the calibration data is empty")


def _items(data: Data) -> Iterable[Item]:
    if isinstance(data, str | PathLike) and Path(data).is_dir():
        files = sorted(path for path in Path(data).iterdir() if path.suffix.lower() in SUFFIXES)
        if not files:
            raise InputError("the folder holds no .npy or .npz file", file=str(data))
        return files
    return [data] if isinstance(data, str | PathLike | np.ndarray | Mapping) else data


def _checked(item: Array | Mapping[str, Array], graph: Graph) -> dict[str, Array]:
    needed = [name for name in graph.declared if name not in graph.defaults]
    if not isinstance(item, Mapping):
        if len(needed) != 1:
            raise InputError(f"one array cannot feed the inputs {needed}; use a .npz file or a mapping of those names")
        item = {needed[0]: item}
    if not set(needed) <= set(item) <= set(graph.declared):
        raise InputError(f"it holds {list(item)}, but the model's inputs are {needed}")
    if item and not any(np.size(array) for array in item.values()):
        raise InputError("it holds no numbers")
    return {name: _conformed(name, np.asarray(array), graph.declared[name]) for name, array in item.items()}


def _conformed(name: str, array: Array, type: Type) -> Array:
    if not isinstance(type, TensorType):
        return array
    array = restored(array, type.dtype)
    sizes = zip(type.shape, array.shape, strict=False)
    fits = array.ndim == len(type.shape) and all(wanted == got for wanted, got in sizes if isinstance(wanted, int))
    same_kind = array.dtype == type.dtype or any({array.dtype, type.dtype} <= kind for kind in (FLOATS, INTEGERS))
    if not fits or not same_kind:
        raise InputError(f'the input "{name}" must be {type}, not {array.dtype}{show_shape(array.shape)}')
    if array.dtype in FLOATS and (nans := np.argwhere(np.isnan(array))).shape[0]:
        raise InputError(f'the input "{name}" holds NaN, first at {nans[0].tolist()}')
    with np.errstate(over="ignore"):  # calibration names the tensor that is infinite
        converted = array.astype(type.dtype, copy=False)
    if type.dtype in INTEGERS and not np.array_equal(converted, array):
        raise InputError(f'the input "{name}" holds numbers that do not fit {type}')
    return converted
