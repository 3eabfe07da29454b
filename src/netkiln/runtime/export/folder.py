"""The manifest of an exported folder: all that Python needs to call the library, as JSON."""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from netkiln.errors import Error, ModelError, UnsupportedError
from netkiln.files import mapped
from netkiln.runtime.arrays import storage_type
from netkiln.runtime.builds import Interface, Port, State
from netkiln.runtime.conventions import Conventions

if TYPE_CHECKING:
    from netkiln.backends.cpu.target import Target

MANIFEST = "netkiln-export.json"
MISMATCH = "its files are damaged, or come from different exports"
_FORMAT = 2


class Layout(NamedTuple):
    """What the header tells a C program about the library."""

    name: str
    max_rank: int
    context_bytes: int
    context_bytes_per_thread: int
    weights_bytes: int
    draws: bool
    """Whether a context counts its runs, so as to draw new random numbers in each."""


class Export(NamedTuple):
    interface: Interface
    layout: Layout
    code: bytes


def write_manifest(folder: Path, export: Export, target: Target) -> None:
    """The folder's other files are complete."""
    from importlib import metadata

    def described(ports: dict[str, Port]) -> list[dict[str, object]]:
        return [{"name": name, "dtype": x.dtype, "shape": x.shape, "text": x.text} for name, x in ports.items()]

    interface = export.interface
    manifest = {
        "format": _FORMAT,
        "netkiln": metadata.version("netkiln"),
        "triple": target.triple,
        "features": sorted(target.features),
        "files": sorted(file.name for file in folder.iterdir()),
        "layout": export.layout._asdict(),
        "code_checksum": zlib.crc32(export.code),
        "inputs": described(interface.inputs),
        "outputs": described(interface.outputs),
        "defaults": sorted(interface.overridable),
        "variables": {
            name: {"next": each.output}
            | ({} if each.first is None else {"shape": each.first.shape, "first": each.first.tobytes().hex()})
            for name, each in interface.state.items()
        },
        "conventions": interface.conventions and interface.conventions._asdict(),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1))


def _checksum(manifest: dict[str, Any]) -> int:
    """Covers what native code relies on: a wrong size or type there would be a wild write."""
    return zlib.crc32(json.dumps([manifest[key] for key in ("layout", "inputs", "outputs")], sort_keys=True).encode())


def require_replaceable(folder: Path) -> None:
    """An export replaces its folder whole, so that must hold nothing but an earlier one."""
    if folder.is_file():
        raise Error("this is a file, but an export is a folder", file=str(folder))
    exported = set[str]()
    with suppress(OSError, ValueError, LookupError, TypeError):
        exported = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    if others := sorted({entry.name for entry in folder.glob("*")} - exported):
        raise Error(f'it holds "{others[0]}", which is no part of an export and would be lost', file=str(folder))


def read_export(folder: Path) -> Export:
    """An export of any version, if this machine can run it."""
    try:
        return _read(folder, json.loads(bytes(mapped(folder / MANIFEST))))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"{MANIFEST} is damaged") from None


def _read(folder: Path, manifest: dict[str, Any]) -> Export:
    if manifest["format"] not in (1, _FORMAT):
        raise UnsupportedError(f"it has version {manifest['format']} of the format, which needs a later netkiln")
    _require_runnable(manifest["triple"], manifest["features"])
    if manifest["format"] == 1:
        from netkiln.runtime.export.version1 import upgraded

        manifest = upgraded(folder, manifest)
    elif manifest["checksum"] != _checksum(manifest):
        raise ValueError
    layout = Layout(**manifest["layout"])
    code = bytes(mapped(folder / f"{Path(layout.name).name}.o"))
    if zlib.crc32(code) != manifest["code_checksum"]:
        raise ModelError(MISMATCH)
    conventions = manifest["conventions"] and Conventions(**manifest["conventions"])
    inputs, outputs = _ports(manifest["inputs"]), _ports(manifest["outputs"])
    state = {name: _variable(entry, inputs[name]) for name, entry in manifest.get("variables", {}).items()}
    interface = Interface(inputs, outputs, frozenset(manifest["defaults"]), state=state, conventions=conventions)
    return Export(interface, layout, code)


def _variable(described: dict[str, Any], port: Port) -> State:
    """Its first value is given as hexadecimal bytes, unless it is all zeros."""
    if "first" not in described:
        return State(described["next"], None, is_own=True)
    flat = np.frombuffer(bytes.fromhex(described["first"]), storage_type(str(port.dtype)))
    return State(described["next"], None, is_own=True, first=flat.reshape(described["shape"]))


def _ports(described: list[dict[str, Any]]) -> dict[str, Port]:
    return {
        port["name"]: Port(storage_type(port["dtype"]).name, tuple(port["shape"]), False, False, port["text"])
        for port in described
    }


def _require_runnable(triple: str, features: list[str]) -> None:
    from netkiln.backends.cpu.llvm.host import host_features, host_triple

    if _platform(triple) != _platform(host_triple()):
        raise UnsupportedError(f"it is for {triple}, but this machine is {host_triple()}")
    if lacking := [name for name in features if not host_features().get(name, True)]:
        raise UnsupportedError(f"it needs CPU extensions that this machine lacks: {', '.join(lacking)}")


def _platform(triple: str) -> tuple[str, str]:
    """The architecture and the system, without its version."""
    architecture, _, system, *_ = triple.split("-")
    return architecture, system.rstrip("0123456789.")
