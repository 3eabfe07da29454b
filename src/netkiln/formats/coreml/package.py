"""The folder of an .mlpackage."""

import json
import uuid
from pathlib import Path

from google.protobuf.message import DecodeError

from netkiln.errors import ModelError
from netkiln.files import beside, mapped
from netkiln.formats.coreml.schema import MODEL, Message

_MANIFEST, _AUTHOR = "Manifest.json", "com.apple.CoreML"
_ITEMS = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}


def read_model(path: Path) -> tuple[Message, Path]:
    """The model in a package or an .mlmodel file, and the file that holds it."""
    if path.is_dir():
        try:
            manifest = json.loads(bytes(mapped(path / _MANIFEST)))
            entry = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]
            path = beside(path / _MANIFEST, str(Path("Data", entry["path"])))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ModelError(f"{_MANIFEST} is damaged: it names no model") from None
    try:
        return MODEL.Model.FromString(mapped(path)), path
    except DecodeError:
        raise ModelError("this is not a Core ML model, or it is cut short, or it nests too deep") from None


def start_package(path: Path) -> tuple[Path, Path]:
    """Make the folders and the manifest, and give the places of the model and of its weights."""
    entries = {
        str(uuid.uuid5(uuid.NAMESPACE_OID, name)): {
            "author": _AUTHOR,
            "description": description,
            "name": name,
            "path": f"{_AUTHOR}/{name}",
        }
        for name, description in _ITEMS.items()
    }
    model, weights = (path / "Data" / entry["path"] for entry in entries.values())
    weights.mkdir(parents=True)
    manifest = {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": next(iter(entries))}
    (path / _MANIFEST).write_text(json.dumps(manifest, indent=4))
    return model, weights / "weight.bin"
