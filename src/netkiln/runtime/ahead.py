"""Fills the cache ahead of time, so that a later process compiles nothing."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from netkiln.contents import cache_folder
from netkiln.errors import Error, UnsupportedError, in_file
from netkiln.runtime.builds import Build, Options, Variant
from netkiln.runtime.families import FAMILIES, HOST
from netkiln.runtime.model import Model
from netkiln.runtime.sources import FileSource, digest_of_extensions
from netkiln.runtime.stateful import keeping_state

_GENERAL = Variant(number=1)


class Filled(NamedTuple):
    target: str
    variant: Variant
    is_new: bool


class Filler:
    """A source of builds that puts each one into the cache for all the targets."""

    def __init__(self, path: Path, options: Options, targets: Sequence[str]) -> None:
        for target in targets:
            if target != HOST and target not in FAMILIES:
                raise UnsupportedError(f'the target "{target}" is not one of {", ".join([HOST, *FAMILIES])}')
        self.name, self._path, self._options = str(path), path, options
        self._sources = {target: FileSource(path, options, target) for target in targets}
        self.filled: dict[tuple[str, Variant], Filled] = {}

    def fill(self, general: bool) -> Build:
        """Make the builds that need no inputs, and give the first. `general` adds the one that assumes nothing."""
        with in_file(self.name):
            first = self._fill(Variant(), {})
            if general and first.compiled and any(fault.assumed for fault in first.compiled.program.faults):
                try:
                    self._fill(_GENERAL, {})
                except _NotKeptError:
                    raise
                except Error as error:  # the model still serves every run that keeps to the assumptions
                    warnings.warn(f"{self.name}: the general build cannot be made ahead: {error.cause}", stacklevel=1)
        return first

    def fill_for(self, inputs: Mapping[str, Any]) -> None:
        """Make whichever builds a run on these inputs needs. Only a run can tell which those are."""
        with keeping_state(Model(self, threads=1)) as model:
            model.run(inputs)

    def require_kept(self) -> None:
        """An entry may have been evicted to make room for a later one."""
        if any(self._sources[target].cached(variant) is None for target, variant in self.filled):
            raise _NotKeptError(self.name)

    def cached(self, variant: Variant) -> Build | None:
        if any(source.cached(variant) is None for source in self._sources.values()):
            return None
        self._fill(variant, {})  # which only notes them
        return FileSource(self._path, self._options).cached(variant)

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        self._fill(variant, inputs)
        runnable = FileSource(self._path, self._options)  # this CPU may be in none of the families
        return runnable.cached(variant) or runnable.compile(variant, inputs)

    def _fill(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        for target, source in self._sources.items():
            if is_new := source.cached(variant) is None:
                source.compile(variant, inputs)
            if (build := source.cached(variant)) is None:
                raise _NotKeptError(self.name)
            self.filled.setdefault((target, variant), Filled(target, variant, is_new))
        assert build is not None
        return build


class _NotKeptError(Error):
    """A compile takes this in its stride, but here the entry is the whole purpose."""

    def __init__(self, file: str) -> None:
        cause = f"the cache did not keep it: {cache_folder()} must be writable, with room under NETKILN_CACHE_MB"
        if digest_of_extensions() is None:
            cause = "it cannot be cached, since an installed extension refers to something that no key can cover"
        super().__init__(cause, file=file)
