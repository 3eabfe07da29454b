"""`load`, `save`, `compile` and `export`."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from netkiln import formats
from netkiln.backends.cpu.runtime.program import MOST_THREADS
from netkiln.errors import InputError, UnsupportedError, in_file
from netkiln.files import PathLike
from netkiln.runtime.builds import Options, Precision
from netkiln.runtime.model import Model
from netkiln.runtime.sources import FileSource, GraphSource
from netkiln.runtime.stateful import StatefulModel, keeping_state
from netkiln.runtime.threads import default_threads

if TYPE_CHECKING:
    from netkiln.ir import Graph


def load(source: PathLike | Any, *, signature: str | None = None) -> Graph:
    """Read a model from a file or a folder in any format, or from a `torch.export.ExportedProgram`.

    `signature` picks one of a SavedModel's signatures.
    """
    if isinstance(source, str | os.PathLike):
        return formats.read(Path(source), signature=signature)
    if signature is not None:
        raise InputError("`signature` is only for a SavedModel")
    if not hasattr(source, "graph_signature"):
        raise InputError(f"a model is a path or a torch.export.ExportedProgram, not {type(source).__name__}")
    return formats.read_exported_program(source)


def save(graph: Graph, path: PathLike, **options: Any) -> None:
    """Write a graph in the format that the path's suffix names. The options are that format's."""
    from netkiln.ir import Graph

    if not isinstance(graph, Graph):
        raise InputError(f"`save` takes a graph, such as `load` gives, not {type(graph).__name__}")
    formats.write(graph, Path(path), **options)


@overload
def compile(
    source: PathLike | Graph | Any,
    *,
    threads: int | None = None,
    precision: Precision = "fp32",
    device: str = "cpu",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    rewrites: bool = True,
    disable: Collection[str] = (),
    templates: bool = True,
    state: None = None,
    signature: str | None = None,
) -> Model: ...
@overload
def compile(
    source: PathLike | Graph | Any,
    *,
    threads: int | None = None,
    precision: Precision = "fp32",
    device: str = "cpu",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    rewrites: bool = True,
    disable: Collection[str] = (),
    templates: bool = True,
    state: Mapping[str, str] | Literal["auto"],
    signature: str | None = None,
) -> StatefulModel: ...
def compile(
    source: PathLike | Graph | Any,
    *,
    threads: int | None = None,
    precision: Precision = "fp32",
    device: str = "cpu",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    rewrites: bool = True,
    disable: Collection[str] = (),
    templates: bool = True,
    state: Mapping[str, str] | Literal["auto"] | None = None,
    signature: str | None = None,
) -> Model | StatefulModel:
    """Compile a graph, or anything that `load` takes. A model in a file goes through the cache.

    `dims` fixes named dims. `shapes` gives inputs new shapes, in which a name is a free size. `rewrites=False` turns
    off all the rewrite rules and `disable` those named; `templates=False` turns off the hand-scheduled kernels.
    `state` names, for some inputs, the output that feeds each on the next run; the result is then a `StatefulModel`.
    So is that of a model which changes its own variables or buffers. "auto" finds the pairs by exporters' names.
    """
    options = make_options(precision, dims, shapes, rewrites, disable, templates, signature)
    if device != "cpu":
        return _open_on_gpu(source, options, threads, device, state)
    options = with_state(options, state)
    model = open_model(source, options, threads)
    if model._interface.is_merged:
        return StatefulModel(model, opening=open_model(source, options._replace(opening=True), threads))
    return keeping_state(model) if state is None else StatefulModel(model)


def with_state(options: Options, state: Mapping[str, str] | Literal["auto"] | None) -> Options:
    if state == "auto":
        return options._replace(auto_state=True)
    if not isinstance(state, Mapping | None):
        raise InputError(f'`state` is "auto" or a dict from inputs to outputs, not {state!r}')
    return options._replace(state=tuple((state or {}).items()))


def make_options(
    precision: Precision = "fp32",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    rewrites: bool = True,
    disable: Collection[str] = (),
    templates: bool = True,
    signature: str | None = None,
) -> Options:
    if precision not in get_args(Precision):
        raise UnsupportedError(f'the precision "{precision}" is not one of {", ".join(get_args(Precision))}')
    fixed = {name: _size(size) for name, size in (dims or {}).items()}
    sized = {name: _shape(shape) for name, shape in (shapes or {}).items()}
    rules = (disable,) if isinstance(disable, str) else tuple(sorted(disable))
    sizes = tuple(sorted(fixed.items())), tuple(sorted(sized.items()))
    return Options(precision, *sizes, rewrites, rules, templates, signature=signature)


def open_model(source: PathLike | Graph | Any, options: Options, threads: int | None) -> Model:
    path, count = _path(source), thread_count(threads)
    if path is None:
        return Model(GraphSource(_graph(source, options), options), count)
    return Model(FileSource(Path(path), options), count)


def _open_on_gpu(source: Any, options: Options, threads: int | None, device: str, state: object) -> Model:
    kind, _, number = str(device).partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise UnsupportedError(f'the device "{device}" is not supported; the devices are: cpu, cuda, cuda:N')
    if state is not None:
        raise UnsupportedError("`state` needs the CPU; on a GPU, give a run's device arrays to the next run")
    from netkiln.formats.variables import variables_of
    from netkiln.runtime.cuda import CudaModel

    graph = GraphSource(_graph(source, options), options, _path(source))
    if variables_of(graph.graph):
        raise UnsupportedError("a model that changes its own variables needs the CPU", file=graph.name)
    return CudaModel(graph, thread_count(threads), int(number or "0"))


def export(
    source: PathLike | Graph | Any,
    folder: PathLike,
    *,
    target: str = "host",
    name: str = "model",
    precision: Precision = "fp32",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    program: bool = False,
    signature: str | None = None,
) -> None:
    """Write a model as a C library whose files and functions start with `name`. `program` links the example too."""
    from netkiln.runtime.export import exporter, targets

    options, machine = make_options(precision, dims, shapes, signature=signature), targets.target_named(target)
    with in_file(_path(source)):
        exporter.export(_graph(source, options), Path(folder), machine, name, options, program)


def open_export(folder: PathLike, *, threads: int | None = None) -> Model | StatefulModel:
    """Open what `export` wrote, without compiling. The folder holds code, so trust it as you would a library."""
    from netkiln.runtime.export.opened import ExportedModel, ExportedSource

    return keeping_state(ExportedModel(ExportedSource(Path(folder)), thread_count(threads)))


def thread_count(threads: int | None) -> int:
    threads = default_threads() if threads is None else threads
    if threads not in range(1, MOST_THREADS + 1):
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return int(threads)


def _path(source: object) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _graph(source: PathLike | Graph | Any, options: Options) -> Graph:
    from netkiln.ir import Graph

    if (path := _path(source)) is not None:
        return formats.read(Path(path), dict(options.shapes), options.signature)
    return source if isinstance(source, Graph) and not options.signature else load(source, signature=options.signature)


def _shape(shape: Sequence[int | str]) -> tuple[int | str, ...]:
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise InputError(f'a shape is a list of sizes and names, such as ["batch", 3], not {shape!r}')
    return tuple(size if isinstance(size, str) else _size(size) for size in shape)


def _size(size: Any) -> int:
    if not hasattr(size, "__index__") or not 0 <= size < 2**31:
        raise InputError(f"a size must be a whole number from 0 to {2**31 - 1}, not {size!r}")
    return int(size)
