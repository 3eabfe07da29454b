"""A model's folder as Hugging Face's cache holds it."""

import os
import shutil


def as_download(folder, cache):
    """A snapshot in which each of the folder's files is a relative link to a blob of another name."""
    blobs, snapshot = cache / "blobs", cache / "snapshots" / "0123abcd" / folder.name
    blobs.mkdir()
    for at, file in enumerate(path for path in folder.rglob("*") if path.is_file()):
        link = snapshot / file.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(shutil.copy(file, blobs / f"{at:040x}"), link.parent))
    return snapshot
