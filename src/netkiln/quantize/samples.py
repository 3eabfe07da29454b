"""Reads calibration data one sample at a time, and checks each against the model's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np

from netkiln.errors import InputError, in_file
from netkiln.ir import FLOATS, INTEGERS, Array, Graph, TensorType, Type, show_shape
from netkiln.media import Preprocessing, Target, data_files, is_media, read_media, with_config_from
from netkiln.numpy_files import read_arrays, restored
from netkiln.runtime.progress import counted

Item: TypeAlias = str | PathLike[str] | Array | Mapping[str, Array]


@dataclass(frozen=True)
class Media:
    """Pictures or sounds, and how they become inputs. They feed the first input that `others` does not."""

    source: str | PathLike[str] | Iterable[str | PathLike[str]]
    """A folder, a file, or several files."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    others: Mapping[str, Array | float] = field(default_factory=dict)
    """The model's other inputs, which are the same in every sample. A number fills its whole input."""


Data: TypeAlias = Item | Media | Iterable[Item]
"""A folder of arrays, pictures or sounds, one such file, an array, a mapping of inputs to arrays, or an iterable."""


@dataclass(frozen=True)
class Sample:
    label: str
    """The file, or the place in the iterable, for messages."""
    inputs: dict[str, Array]


def read_samples(data: Data, graph: Graph, progress: bool = False) -> Iterator[Sample]:
    media, source = _media_of(data), data.source if isinstance(data, Media) else data
    items: Iterable[Item] = [source] if isinstance(source, str | PathLike | np.ndarray | Mapping) else source
    if isinstance(source, str | PathLike) and Path(source).is_dir():
        items = data_files(Path(source), lambda path: _suits(path, graph))
    count = 0
    for count, item in enumerate(counted(items, "Calibrating", progress), 1):
        for label, content in _contents(item, count, media, graph):
            with in_file(label):
                inputs = _checked(content, graph)
            yield Sample(label, inputs)
    if not count:
        raise InputError("the calibration data is empty")


def prepared_like(data: Data, item: Item) -> Data:
    """One more item, which if it is a picture or a sound is treated as those of the data are."""
    return replace(_media_of(data), source=item) if isinstance(item, str | PathLike) else item


def _media_of(data: Data) -> Media:
    """The data's settings, with the config that its folder may hold."""
    media = data if isinstance(data, Media) else Media(data if isinstance(data, str | PathLike) else ())
    folders = [Path(media.source)] if isinstance(media.source, str | PathLike) else []
    return replace(media, preprocessing=with_config_from(folders, media.preprocessing))


def _suits(path: Path, graph: Graph) -> bool:
    try:
        _checked(read_arrays(path), graph)
    except InputError:
        return False
    return True


def _contents(item: Item, number: int, media: Media, graph: Graph) -> Iterator[tuple[str, Array | Mapping[str, Array]]]:
    """The samples in an item, each with its label. Only a sound holds more than one."""
    if not isinstance(item, str | PathLike):
        yield f"sample {number}", item
    elif not is_media(Path(item)):
        yield str(item), read_arrays(Path(item))
    else:
        with in_file(item):
            others = {name: _filled(_target(name, graph), value) for name, value in media.others.items()}
            left = [name for name in graph.declared if name not in graph.defaults and name not in others]
            if len(left) != 1:
                raise InputError(f"it feeds one input, but {left} are left; fill the others, as with --fill NAME=0")
            target = _target(left[0], graph)
        for ending, array in read_media(Path(item), target, media.preprocessing):
            yield f"{item}{ending}", {target.name: array, **others}


def _target(name: str, graph: Graph) -> Target:
    type = graph.declared.get(name)
    if not isinstance(type, TensorType):
        tensors = [name for name, type in graph.declared.items() if isinstance(type, TensorType)]
        raise InputError(f'"{name}" is not among the inputs that are tensors of a known rank: {tensors}')
    return Target(name, type.dtype, tuple(size if isinstance(size, int) else None for size in type.shape))


def _filled(target: Target, value: Array | float) -> Array:
    if not isinstance(value, int | float):
        return np.asarray(value)
    if target.is_integer and not float(value).is_integer():
        raise InputError(f"{value} does not fit {target}")
    return target.filled(np.array(value))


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
