"""Turns a session's arguments into a compiled model."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import NamedTuple

from netkiln import api
from netkiln.backends.cpu.runtime.program import MOST_THREADS
from netkiln.errors import in_file
from netkiln.files import beside, mapped
from netkiln.interop.onnxruntime.descriptions import Description, Size
from netkiln.interop.onnxruntime.environment import settings
from netkiln.interop.onnxruntime.errors import BadModel, Unsupported
from netkiln.interop.onnxruntime.options import GraphOptimizationLevel, SessionOptions
from netkiln.interop.onnxruntime.sources import Content, ContentSource, LastingSource
from netkiln.runtime.builds import Options
from netkiln.runtime.model import Model

_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


class Opened(NamedTuple):
    model: Model
    description: Description
    dims: dict[str, int]
    """The named dims that the options fix."""


def open_model(path_or_bytes: str | bytes, options: SessionOptions) -> Opened:
    path = None if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
    # The compile's options depend on the description, so they are set once it is known.
    source: LastingSource | ContentSource
    if isinstance(path_or_bytes, bytes):
        source = ContentSource(Content(path_or_bytes), Options())
    else:
        source = LastingSource(Path(path_or_bytes), Options())
    with in_file(path):
        description = source.description()
        is_onnx = isinstance(source, ContentSource) or source.is_onnx
        supplies = bool(options._initializers or options._external_initializers or options._files)
        supplies = supplies or (path is None and options._is_on(_FOLDER_ENTRY))
        if not is_onnx and (supplies or options._denoted_dims or options.optimized_model_filepath):
            raise Unsupported("initializers, denotations and optimized_model_filepath are only for ONNX models")
        dims, shapes = _overrides(description, options) if is_onnx else (options._dims, {})

        if supplies or options.optimized_model_filepath:
            content = _content(path_or_bytes, description, options)
        if supplies:
            source = ContentSource(content, Options(), source.name)
        elif isinstance(source, LastingSource):
            source.hold_open(description)
        rewrites = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        source.options = api.make_options(dims=dims, shapes=shapes, rewrites=rewrites)
        source.options = source.options._replace(profile=bool(options.enable_profiling))
        # Random operators draw from the count of runs, so a seed picks where that starts.
        first_run = settings.seed and zlib.crc32(str(settings.seed).encode())
        model = Model(source, _threads(options), first_run)
        if model._interface.state:
            raise Unsupported("this model changes its own variables, so it needs `netkiln.compile`, not a session")

    if options.optimized_model_filepath:
        from netkiln.interop.onnxruntime.saving import save_model

        save_model(content, options)
    return Opened(model, description, dims)


def _threads(options: SessionOptions) -> int:
    asked = options.intra_op_num_threads if options.use_per_session_threads else settings.threads
    return api.thread_count(min(asked, MOST_THREADS) if asked > 0 else None)


def _overrides(description: Description, options: SessionOptions) -> tuple[dict[str, int], dict[str, list[int | str]]]:
    """The named dims to fix, and new shapes for the inputs with denoted dims. An override that fits none is dropped."""
    shapes: dict[str, list[int | str]] = {}
    names: set[Size] = set()
    for name, declared in description.inputs.items():
        if declared.has_default:
            continue
        sizes = list(declared.shape or ())
        for axis, denotation in enumerate(declared.denotations):
            if (size := options._denoted_dims.get(denotation)) is not None:
                if isinstance(sizes[axis], int) and sizes[axis] != size:
                    raise BadModel(f'axis {axis} of the input "{name}" is {sizes[axis]}, so it cannot be made {size}')
                sizes[axis] = size
        if sizes != list(declared.shape or ()):
            shapes[name] = [f"?{name}.{axis}" if size is None else size for axis, size in enumerate(sizes)]
        names.update(sizes)
    return {name: size for name, size in options._dims.items() if name in names}, shapes


def _content(path_or_bytes: str | bytes, description: Description, options: SessionOptions) -> Content:
    """The model with all its weights. The caller's buffers are copied, since they may be freed or changed later."""
    for name in options._external_initializers.keys() - description.initializers:
        raise BadModel(f'there is no initializer "{name}" for the external one to replace')
    if isinstance(path_or_bytes, bytes):
        folder = options._entries.get(_FOLDER_ENTRY)
        model, main_file = path_or_bytes, Path(folder, "model.onnx") if folder else None
    else:
        model, main_file = bytes(mapped(Path(path_or_bytes))), Path(path_or_bytes)
    files = {}
    for name in description.external_files:
        if (buffer := options._files.get(os.path.normpath(name))) is not None:
            files[name] = bytes(buffer)
        elif main_file is not None and (path := beside(main_file, name)).exists():  # else it may not be needed
            files[name] = bytes(mapped(path))
    initializers = options._external_initializers | options._initializers
    return Content(
        model, files, {name: x.copy() for name, x in initializers.items() if name in description.initializers}
    )
