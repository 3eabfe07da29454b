"""The part of an exported folder that lets Python open it without compiling."""

from __future__ import annotations

import json
import pickle
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netkiln.errors import Error, InputError, ModelError, UnsupportedError, in_file
from netkiln.files import mapped
from netkiln.runtime.builds import Build, Variant

if TYPE_CHECKING:
    from netkiln.plan.target import Target

MANIFEST, _BUILD = "netkiln-export.json", "netkiln-export.build"
_FORMAT = 1


def _release() -> str:
    from importlib import metadata

    return metadata.version("netkiln")


def _platform(triple: str) -> tuple[str, str]:
    """The architecture and the system, without its version."""
    architecture, _, system, *_ = triple.split("-")
    return architecture, system.rstrip("0123456789.")


def write_manifest(folder: Path, build: Build, target: Target, weights: str) -> None:
    """The folder's other files are complete."""
    content = pickle.dumps((build.interface, build.compiled))
    (folder / _BUILD).write_bytes(content)
    manifest = {
        "format": _FORMAT,
        "netkiln": _release(),
        "triple": target.triple,
        "features": sorted(target.features),
        "weights": weights,
        "weights_bytes": (folder / weights).stat().st_size,
        "checksum": zlib.crc32(content),
        "files": sorted(file.name for file in folder.iterdir()),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def require_replaceable(folder: Path) -> None:
    """An export replaces its folder whole, so that must hold nothing but an earlier one."""
    if folder.is_file():
        raise Error("this is a file, but an export is a folder", file=str(folder))
    exported = set[str]()
    with suppress(OSError, ValueError, LookupError, TypeError):
        exported = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    if others := sorted({entry.name for entry in folder.glob("*")} - exported):
        raise Error(f'it holds "{others[0]}", which is no part of an export and would be lost', file=str(folder))


class ExportedSource:
    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder.absolute()

    def cached(self, variant: Variant) -> Build | None:
        if variant != Variant():
            return None
        with in_file(self.name):
            try:
                return self._read(json.loads(bytes(mapped(self._folder / MANIFEST))))
            except (ValueError, LookupError, TypeError):
                raise ModelError(f"{MANIFEST} is damaged") from None

    def _read(self, manifest: dict[str, Any]) -> Build:
        from llvmlite import binding

        if (manifest["format"], manifest["netkiln"]) != (_FORMAT, _release()):
            raise UnsupportedError(f"netkiln {manifest['netkiln']} exported it, so only that release opens it")
        if _platform(manifest["triple"]) != _platform(here := binding.get_process_triple()):
            raise UnsupportedError(f"it is for {manifest['triple']}, but this machine is {here}")
        present = binding.get_host_cpu_features()
        if lacking := [name for name in manifest["features"] if not present.get(name, True)]:
            raise UnsupportedError(f"it needs CPU extensions that this machine lacks: {', '.join(lacking)}")
        content, weights = mapped(self._folder / _BUILD), mapped(self._folder / Path(manifest["weights"]).name)
        if (zlib.crc32(content), len(weights)) != (manifest["checksum"], manifest["weights_bytes"]):
            raise ModelError("its files are damaged, or come from different exports")
        return Build(*pickle.loads(content))._replace(weights=weights)

    def compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        if variant.overridden:
            raise InputError(f'the input "{variant.overridden[0]}" has a default, which an export keeps as a constant')
        raise InputError("an exported model needs equal sizes wherever its inputs' dims share a name or broadcast")
