"""Where a session's model comes from: a file, or bytes and buffers that the caller holds."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from netkiln import formats, plugins
from netkiln.contents import Slices
from netkiln.errors import ModelError, in_file
from netkiln.files import beside, skimming
from netkiln.interop.onnxruntime.descriptions import Description, describe
from netkiln.interop.onnxruntime.errors import InvalidProtobuf, NoSuchFile, recast
from netkiln.runtime import cache
from netkiln.runtime.arrays import Array
from netkiln.runtime.builds import Build, Options, Variant
from netkiln.runtime.fingerprint import compiler_digest, content_digest_in_memory, digest
from netkiln.runtime.sources import FileSource, build_key, digest_of_extensions, find_build


class Content(NamedTuple):
    """An ONNX model that is wholly in memory. Nothing here may change."""

    model: bytes
    files: Mapping[str, bytes] = {}
    """Its external data, by the names that it uses."""
    initializers: Mapping[str, Array] = {}
    """These take the places of the model's own."""

    def digest(self) -> str:
        if not self.files and not self.initializers:
            return content_digest_in_memory(self.model, ".onnx")
        arrays = {name: (x.dtype.name, x.shape, _hash(_bytes_of(x))) for name, x in self.initializers.items()}
        files = {name: _hash(content) for name, content in self.files.items()}
        return digest(_hash(self.model), sorted(files.items()), sorted(arrays.items()))


class ContentSource:
    """Its builds go through the cache, by a hash of the content."""

    def __init__(self, content: Content, options: Options, name: str | None = None) -> None:
        self.content, self.options, self.name = content, options, name
        self._digest = content.digest()

    def description(self) -> Description:
        return _kept_description(self._digest, lambda: description_of(memoryview(self.content.model)))

    def _key(self, variant: Variant) -> str | None:
        return build_key(self._digest, self.options, variant, digest_of_extensions())

    def cached(self, variant: Variant) -> Build | None:
        if plugins.seem_installed():
            plugins.load()
        return find_build(self._digest, self.options, variant, digest_of_extensions())

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        from netkiln.formats.onnx import read
        from netkiln.formats.onnx.supplied import Supplied
        from netkiln.runtime.compiler import Compiler

        plugins.load()
        key = self._key(variant)
        with Compiler(self.options, Path(self.name or "model").name) as compiler:
            supplied = Supplied(self.content.files, self.content.initializers)
            graph = read(self.content.model, shapes=dict(self.options.shapes), supplied=supplied.apply)
            return compiler.build(graph, variant, inputs, key)


class LastingSource(FileSource):
    """A file that may be deleted or replaced once the session exists, as a temporary file soon is.

    Some inputs need a second build, and so a second reading. The files are held open for that.
    """

    def __init__(self, path: Path, options: Options) -> None:
        with in_file(path):
            if not path.exists():
                raise NoSuchFile("there is no such file")
            try:
                self.is_onnx = formats.detect(path) is formats.ONNX
            except ModelError as error:
                raise recast(error, InvalidProtobuf) from None
        super().__init__(path, options)
        self._held: dict[str, _OpenFile] = {}

    def description(self) -> Description:
        def read() -> Description:
            with skimming(self._path) as content:
                description = description_of(content)
            self._require_unchanged()
            return description

        return _kept_description(self.content, read) if self.is_onnx else Description()

    def hold_open(self, description: Description) -> None:
        if self.is_onnx and os.name == "posix":  # Windows would refuse to delete them
            with suppress(OSError, ModelError):  # the reader says what is wrong with them
                others = {name: _OpenFile(beside(self._path, name)) for name in description.external_files}
                self._held = {"": _OpenFile(self._path), **others}

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        held = self._held.values()
        if variant == Variant() or all(file.is_in_place for file in held) or any(file.has_changed for file in held):
            return super().compile(variant, inputs)
        files = {name: file.read() for name, file in self._held.items()}
        source = ContentSource(Content(files.pop(""), files), self.options, self.name)
        return source.cached(variant) or source.compile(variant, inputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        self._first = os.fstat(self._descriptor)

    @property
    def is_in_place(self) -> bool:
        return self._path.exists() and os.path.samestat(self._path.stat(), self._first)

    @property
    def has_changed(self) -> bool:
        now = os.fstat(self._descriptor)
        return (now.st_size, now.st_mtime_ns) != (self._first.st_size, self._first.st_mtime_ns)

    def read(self) -> bytes:
        # A forked child shares the descriptor's position, so this does not use it.
        starts = range(0, self._first.st_size, 1 << 30)
        return b"".join(os.pread(self._descriptor, min(self._first.st_size - at, 1 << 30), at) for at in starts)


def description_of(content: memoryview | Slices) -> Description:
    from netkiln.formats.onnx.parsing import parse

    try:
        return describe(parse(content))
    except ModelError as error:
        raise recast(error, InvalidProtobuf) from None


def _kept_description(content_digest: str, make: Callable[[], Description]) -> Description:
    key = digest("description", content_digest, compiler_digest())
    description = cache.load_record(key)
    if not isinstance(description, Description):
        cache.store_record(key, description := make())
    return description


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _bytes_of(array: Array) -> bytes:
    return ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
