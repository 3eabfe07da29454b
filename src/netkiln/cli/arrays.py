"""A command's inputs, from arrays, pictures and sounds in files, and its outputs as arrays."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from netkiln.errors import InputError, in_file
from netkiln.media import Preprocessing, Target, data_files, is_media, read_media, with_config_from
from netkiln.numpy_files import read_arrays, restored
from netkiln.runtime.arrays import Array, storage_type
from netkiln.runtime.builds import Options, Port
from netkiln.runtime.progress import counted


def gather_inputs(
    model: Path,
    ports: Mapping[str, Port],
    arguments: list[str] | None,
    dims: Mapping[str, int],
    seed: int,
    options: Options,
    preprocessing: Preprocessing | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """All the model's inputs for one run, and the names of those that had to be made up."""
    given = read_inputs(arguments or [], ports, with_config_from([model.parent], preprocessing or Preprocessing()))
    inputs = completed(model, ports, given, dims, seed, options)
    return inputs, [name for name in inputs if name not in given]


def completed(
    model: Path, ports: Mapping[str, Port], given: dict[str, Any], dims: Mapping[str, int], seed: int, options: Options
) -> dict[str, Any]:
    """The given inputs, and seeded ones for those that are missing."""
    missing = [name for name, port in ports.items() if name not in given and not port.optional]
    if not missing or given.keys() - ports.keys():  # a misspelt name must not be covered up
        return given

    from netkiln.analysis.seeded import seeded_inputs
    from netkiln.runtime.variants import read_narrowed

    with in_file(model):
        return seeded_inputs(read_narrowed(model, options), dims, given=given, seed=seed)


def read_inputs(
    arguments: list[str], ports: Mapping[str, Port], preprocessing: Preprocessing | None = None
) -> dict[str, Any]:
    """The inputs that files give. An argument is FILE or NAME=FILE. Of a sound's pieces, the first is taken."""
    given: dict[str, Any] = {}
    for name, file in map(split, arguments):
        given |= next(_contents(name, file, ports, given, preprocessing or Preprocessing()))[1]
    return given


def each_run(
    model: Path, arguments: list[str], ports: Mapping[str, Port], preprocessing: Preprocessing
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The inputs of one run after another, with its name, which is empty if it is the only run.

    One argument may stand for many runs: a folder, or a sound in several pieces. The others serve in each.
    """
    sources = [split(argument) for argument in arguments]
    folders = [file for _, file in sources if file.is_dir()]
    preprocessing = with_config_from([*folders, model.parent], preprocessing)
    given: dict[str, Any] = {}
    series = None
    for name, file in sources:
        read = _folder if file.is_dir() else _contents
        contents = read(name, file, ports, dict(given), preprocessing)
        label, first = next(contents)
        given |= first
        if label and series is not None:
            raise InputError("only one argument can stand for many runs", file=str(file))
        if label:
            series = label, contents
    yield series[0] if series else "", given
    for label, content in series[1] if series else ():
        yield label, given | content


def split(argument: str) -> tuple[str, Path]:
    """The input's name, if the argument gives one, and the file."""
    name, _, file = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
    return name, Path(file)


def _folder(
    name: str, folder: Path, ports: Mapping[str, Port], given: Mapping[str, Any], preprocessing: Preprocessing
) -> Iterator[tuple[str, dict[str, Any]]]:
    names = None
    for file in counted(data_files(folder), "Running"):
        for label, content in _contents(name, file, ports, given, preprocessing):
            names = names or list(content)
            if content.keys() != set(names):  # or an input that it lacks would be another file's
                raise InputError(f"it holds {list(content)}, but the files before it hold {names}", file=str(file))
            yield file.relative_to(folder).with_name(label or file.name).as_posix(), content


def _contents(
    name: str, file: Path, ports: Mapping[str, Port], given: Mapping[str, Any], preprocessing: Preprocessing
) -> Iterator[tuple[str, dict[str, Any]]]:
    """What a file gives for each run. Only the pieces of a sound have labels."""
    content = None if is_media(file) else read_arrays(file)
    if isinstance(content, dict):
        yield "", {name: _typed(array, ports.get(name)) for name, array in content.items()}
        return
    name = name or next((name for name in ports if name not in given), "")
    if not name:
        raise InputError(f"the model has only {len(ports)} inputs", file=str(file))
    if content is not None:
        yield "", {name: _typed(content, ports.get(name))}
        return
    for ending, array in read_media(file, _target(name, ports, file), preprocessing):
        yield ending and file.name + ending, {name: array}


def _target(name: str, ports: Mapping[str, Port], file: Path) -> Target:
    if name not in ports:
        raise InputError(f'the model has no input "{name}"; its inputs are {list(ports)}', file=str(file))
    port = ports[name]
    if port.dtype is None or port.shape is None or port.sequence:
        raise InputError(f'the input "{name}" is not a tensor of a known rank; --shape can give one', file=str(file))
    return Target(name, storage_type(port.dtype), tuple(size if isinstance(size, int) else None for size in port.shape))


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
