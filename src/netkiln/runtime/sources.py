"""Where a model's builds come from. The compiler is imported only when the cache lacks one."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from netkiln import formats, plugins
from netkiln.background import meanwhile
from netkiln.errors import Error, ModelError
from netkiln.files import mapped, pinned, recording_sources, temporary_folder
from netkiln.runtime import cache
from netkiln.runtime.builds import Build, Options, Variant
from netkiln.runtime.families import HOST, identity, runnable_targets
from netkiln.runtime.fingerprint import compiler_digest, content_digest, digest, survey

if TYPE_CHECKING:
    from netkiln.ir import Graph

_STORED_GRAPH = "graph.json"


class Source(Protocol):
    @property
    def name(self) -> str | None:
        """The file to name in errors."""

    def cached(self, variant: Variant) -> Build | None: ...

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build: ...


class GraphSource:
    def __init__(self, graph: Graph, options: Options, name: str | None = None) -> None:
        self.graph, self.options, self.name = graph, options, name

    def cached(self, variant: Variant) -> None:
        return None

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        from netkiln.runtime.compiler import Compiler

        with Compiler(self.options, self.graph.name) as compiler:
            return compiler.build(self.graph, variant, inputs)

    def __getstate__(self) -> tuple[dict[str, bytes], Options, str | None]:
        """A graph travels in netkiln's own format, since pickle would recurse along it."""
        with temporary_folder() as folder:
            formats.write(self.graph, folder / _STORED_GRAPH)
            return {file.name: file.read_bytes() for file in folder.iterdir()}, self.options, self.name

    def __setstate__(self, state: tuple[dict[str, bytes], Options, str | None]) -> None:
        files, self.options, self.name = state
        with temporary_folder() as folder:
            for name, content in files.items():
                (folder / name).write_bytes(content)
            self.graph = formats.read(folder / _STORED_GRAPH)


class FileSource:
    """Holds no graph, so that a model's weights are resident only once."""

    def __init__(self, path: Path, options: Options, target: str | None = None) -> None:
        """With no target it finds the best build that this CPU can run, and compiles for this CPU."""
        self.name, self.options, self._path, self._target = str(path), options, pinned(path), target
        self._files = cache.load_survey(digest(str(self._path)))
        is_known = bool(self._files)
        self._survey(())
        # The model may have been compiled at another path, and only a reader can tell which files it uses.
        if not is_known and (key := self._companions_key()) and (companions := cache.load_survey(key)):
            self._survey(companions)

    def _companions_key(self) -> str | None:
        return digest("companions", self._files[os.curdir].digest) if os.curdir in self._files else None

    def _survey(self, companions: Collection[str]) -> None:
        earlier, self._files = self._files, survey(self._path, companions or self._files, self._files)
        self.content = content_digest(self._path, self._files)
        """Covers external weights too, once the model has been compiled."""
        if self._files != earlier:
            cache.store_record(digest(str(self._path)), self._files)

    def _key(self, variant: Variant, extensions: str | None) -> str | None:
        return build_key(self.content, self.options, variant, extensions, self._target or HOST) if self._files else None

    def _find(self, variant: Variant, extensions: str | None) -> Build | None:
        return find_build(self.content, self.options, variant, extensions, self._target) if self._files else None

    def cached(self, variant: Variant) -> Build | None:
        if plugins.seem_installed():
            plugins.load()
        return self._find(variant, digest_of_extensions())

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        with _snapshot_meanwhile(self._path) as snapshots:  # the system copies a large file while Python imports
            from netkiln.runtime.compiler import Compiler
            from netkiln.runtime.export.targets import target_named

        plugins.load()
        extensions = digest_of_extensions()  # before their code runs, as a later process will find them
        target = None if self._target is None else target_named(self._target)
        with Compiler(self.options, str(self._path), target) as compiler:
            with recording_sources() as noted:
                try:
                    graph = compiler.read(self._path, snapshots)
                except Error as error:
                    error.file = self.name if error.file == str(self._path) else error.file
                    raise
            if variant != Variant():
                self._require_unchanged()
            elif noted - {self._path} or len(self._files) > 1:
                # Only now is it known which files the model uses.
                self._survey([os.path.relpath(path, self._path) for path in noted])
                if key := self._companions_key():
                    cache.store_record(key, self._files)
                if build := self._find(variant, extensions):
                    return build
            graph, compiler.options = self.derive(graph)
            return compiler.build(graph, variant, inputs, self._key(variant, extensions), self._require_unchanged)

    def derive(self, graph: Graph) -> tuple[Graph, Options]:
        """What to compile for the file's graph. A subclass that changes either must say so in `Options.derivation`."""
        return graph, self.options

    def _require_unchanged(self) -> None:
        if content_digest(self._path, survey(self._path, self._files, self._files)) != self.content:
            raise ModelError("the model has changed on disk while it was in use; compile it again")


@contextmanager
def _snapshot_meanwhile(path: Path) -> Iterator[dict[Path, memoryview]]:
    """Once the block has ended, the mapping holds the file's snapshot, if its reader takes one."""
    snapshots: dict[Path, memoryview] = {}

    def take(file: Path) -> None:
        with suppress(Error):  # the reader meets it again
            if formats.detect(file) in (formats.ONNX, formats.TFLITE):
                snapshots[file] = mapped(file)

    with meanwhile(take, [path] if os.path.isfile(path) else []):
        yield snapshots


def build_key(
    content: str, options: Options, variant: Variant, extensions: str | None, target: str = HOST
) -> str | None:
    """The cache's key for a build, from the digests of the model and of the extensions. None if there can be none."""
    if extensions is None:
        return None
    return digest(content, options, variant, compiler_digest(), extensions, identity(target))


def find_build(
    content: str, options: Options, variant: Variant, extensions: str | None, target: str | None = None
) -> Build | None:
    """The cache's build for the target, or with none the best that this CPU can run."""
    for each in runnable_targets() if target is None else [target]:
        if (key := build_key(content, options, variant, extensions, each)) and (build := cache.load(key)):
            return build
    return None


def is_extended() -> bool:
    """Whether this process has operators, rules or bindings of its own."""
    return bool(_extensions() or plugins.BINDINGS)


def _extensions() -> list[tuple[str, object]]:
    """Users' operators and rules, each with its module. A registry that has not been imported holds none."""
    operators = list(getattr(sys.modules.get("netkiln.ir.op"), "OPERATORS", {}).values())
    rules = list(getattr(sys.modules.get("netkiln.rewrite.engine"), "RULES", {}).values())
    found = [*((op.__module__, op) for op in operators), *((rule.build.__module__, rule) for rule in rules)]
    return [(str(module), part) for module, part in found if not str(module).startswith("netkiln.")]


def digest_of_extensions() -> str | None:
    """None if no key can cover them."""
    if not is_extended():
        return ""
    from netkiln.runtime.extensions import extensions_digest

    found = _extensions()
    return extensions_digest([*found, *plugins.BINDINGS], {module.partition(".")[0] for module, _ in found})
