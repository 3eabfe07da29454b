"""File formats. Each is a package with `read` and perhaps `write`, imported only when a file needs it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from netkiln import files, plugins
from netkiln.errors import InputError, ModelError, UnsupportedError, in_file

if TYPE_CHECKING:
    from netkiln.ir import Graph

MISFITS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
"""What Python raises where a file's data has the wrong form. A reader turns these into a ModelError."""


class Format(NamedTuple):
    package: str
    """Its folder here, and the extra that installs what it needs."""
    title: str
    suffixes: tuple[str, ...]
    written: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    """A folder in this format holds one of these files."""


_NNEF_SUFFIXES = (".nnef", ".tar", ".tgz", ".tar.gz")

ONNX = Format("onnx", "ONNX", (".onnx",), (".onnx",))
CORE_ML = Format("coreml", "Core ML", (".mlpackage", ".mlmodel"), (".mlpackage",), ("Manifest.json",))
NNEF = Format("nnef", "NNEF", _NNEF_SUFFIXES, _NNEF_SUFFIXES, ("graph.nnef",))
TENSORFLOW = Format("tensorflow", "TensorFlow", (".pb", ".pbtxt"), (), ("saved_model.pb", "saved_model.pbtxt"))
TFLITE = Format("tflite", "TFLite", (".tflite",))
TORCH = Format("torch", "PyTorch", (".pt2", ".pt", ".pth"))
NATIVE = Format("native", "netkiln", (".json",), (".json",))
FORMATS = (ONNX, CORE_ML, NNEF, TENSORFLOW, TFLITE, TORCH, NATIVE)

_SIGNATURES = (
    (4, b"TFL3", TFLITE),
    (4, b"ORTM", ONNX),  # whose reader says which file to use instead
    (0, b"PK\x03\x04", TORCH),
    (0, b"\x1f\x8b", NNEF),
    (257, b"ustar", NNEF),
)
_OPENINGS = ((b"\x08", ONNX), (b"version", NNEF), (b"{", NATIVE), (b"\n", TENSORFLOW))
"""Weaker signs, which count only when the suffix says nothing."""

_IMPOSTORS = {
    (b"version https://git-lfs",): "this is a Git LFS pointer, not the model; `git lfs pull` fetches the real file",
    (b"<!doctype html", b"<html", b"<?xml"): "this is a web page, not a model; download the raw file",
}


def detect(path: Path) -> Format:
    """The format of a file or a folder, by its content or else its suffix."""
    if path.is_dir():
        for format in FORMATS:
            if any((path / marker).exists() for marker in format.markers):
                return format
        markers = ", ".join(format.markers[0] for format in FORMATS if format.markers)
        raise ModelError(f"this folder is not a model: it has none of {markers}")
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}") from None
    if not head:
        raise ModelError("the file is empty")
    text = head.removeprefix(b"\xef\xbb\xbf")
    for openings, cause in _IMPOSTORS.items():
        if text.lstrip().lower().startswith(openings):
            raise ModelError(cause)
    candidates = [
        *(format for offset, signature, format in _SIGNATURES if head.startswith(signature, offset)),
        *([ONNX] if _opens_as_onnx(head, path) else []),
        *(format for format in FORMATS if path.name.lower().endswith(format.suffixes)),
        *(format for opening, format in _OPENINGS if text.startswith(opening)),
    ]
    if not candidates:
        raise ModelError(f"this is not a model in a known format ({', '.join(format.title for format in FORMATS)})")
    return candidates[0]


def _opens_as_onnx(head: bytes, path: Path) -> bool:
    """ONNX is often saved as .pb, and begins with its IR version. So does Core ML, and a SavedModel with version 1."""
    return head[0] == 0x08 and head[1:2] > b"\x01" and not path.name.lower().endswith(CORE_ML.suffixes)


def read(
    path: Path,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    signature: str | None = None,
    snapshots: dict[Path, memoryview] | None = None,
) -> Graph:
    """`shapes` replace the inputs' own, in a format that allows that. `signature` picks one of a SavedModel's.

    `snapshots` are those that the caller has already taken of the model's files.
    """
    plugins.load()
    with in_file(path), package_of(format := detect(path)) as package:
        options: dict[str, Any] = {"shapes": shapes} if format is ONNX else {}
        if signature is not None:
            if format is not TENSORFLOW:
                raise InputError("`signature` is only for a SavedModel")
            options["signature"] = signature
        return _read_holding(snapshots or {}, functools.partial(package.read, path), **options)


def _read_holding(snapshots: dict[Path, memoryview], read: Callable[..., Graph], **options: Any) -> Graph:
    """A graph that has to be read again is read from the same snapshots, as its files may have changed or gone."""
    try:
        with files.holding(snapshots):
            graph = read(**options)
    except MemoryError:
        raise UnsupportedError("there is not enough memory to read it") from None
    if graph.reread is not None:
        graph.reread = functools.partial(_read_holding, snapshots, graph.reread)
    return graph


def read_exported_program(program: object) -> Graph:
    plugins.load()
    with package_of(TORCH) as package:
        graph: Graph = package.read(program)
        return graph


def format_to_write(path: Path) -> Format:
    for format in FORMATS:
        if path.name.lower().endswith(format.written):
            return format
    suffixes = ", ".join(suffix for format in FORMATS for suffix in format.written)
    raise UnsupportedError(f"the name must end in one of {suffixes}", file=str(path))


def write(graph: Graph, path: Path, **options: Any) -> None:
    with in_file(path), package_of(format := format_to_write(path)) as package:
        known = list(package.write.__kwdefaults__ or ())
        for name in options.keys() - known:
            raise UnsupportedError(f'{format.title} has no option "{name}"; it has: {", ".join(known) or "none"}')
        package.write(graph, path, **options)


@contextmanager
def package_of(format: Format) -> Iterator[Any]:
    try:
        yield importlib.import_module(f"{__name__}.{format.package}")
    except ModuleNotFoundError as error:
        if not error.name or error.name.startswith("netkiln"):
            raise
        command = f"pip install 'netkiln[{format.package}]'"
        raise UnsupportedError(f"{format.title} models need the module {error.name}; run {command}") from None
