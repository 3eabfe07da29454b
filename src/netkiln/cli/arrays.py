"""A command's inputs and outputs, as .npy and .npz files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.errors import InputError, in_file
from netkiln.numpy_files import read_arrays, restored
from netkiln.runtime.arrays import Array, storage_type
from netkiln.runtime.builds import Options, Port


def gather_inputs(
    model: Path,
    ports: Mapping[str, Port],
    arguments: list[str] | None,
    dims: Mapping[str, int],
    seed: int,
    options: Options,
) -> tuple[dict[str, Any], list[str]]:
    """All the model's inputs, and the names of those that had to be made up."""
    given = read_inputs(arguments or [], ports)
    missing = [name for name, port in ports.items() if name not in given and not port.optional]
    if not missing or given.keys() - ports.keys():  # a misspelt name must not be covered up
        return given, []

    from netkiln.analysis.seeded import seeded_inputs
    from netkiln.runtime.variants import read_narrowed

    with in_file(model):
        inputs = seeded_inputs(read_narrowed(model, options), dims, given=given, seed=seed)
    return inputs, [name for name in inputs if name not in given]


def read_inputs(arguments: list[str], ports: Mapping[str, Port]) -> dict[str, Any]:
    """The inputs that files give. An argument is FILE.npz, FILE.npy or NAME=FILE.npy."""
    given: dict[str, Any] = {}
    for argument in arguments:
        name, _, file = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        content = read_arrays(Path(file))
        if isinstance(content, np.ndarray):
            name = name or next((name for name in ports if name not in given), "")
            if not name:
                raise InputError(f"the model has only {len(ports)} inputs", file=file)
            content = {name: content}
        given |= {name: _typed(array, ports.get(name)) for name, array in content.items()}
    return given


def _typed(array: Array, port: Port | None) -> Array:
    return restored(array, storage_type(port.dtype)) if port and port.dtype else array


def flattened(values: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence's elements are numbered, and an absent optional is left out."""
    arrays: dict[str, Array] = {}
    for name, content in values.items():
        if isinstance(content, list):
            arrays |= {f"{name}.{at}": array for at, array in enumerate(content)}
        elif content is not None:
            arrays[name] = content
    return arrays
