"""Reads and writes .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netkiln.errors import InputError
from netkiln.files import replacing

SUFFIXES = (".npy", ".npz")

_SIGNS_OF_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(path: Path) -> NDArray[Any] | dict[str, NDArray[Any]]:
    """A .npy file's array, or a .npz file's by name."""
    try:
        with path.open("rb") as file:
            content = np.load(file)
            if isinstance(content, np.ndarray):
                return content
            arrays = dict(content)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}", file=str(path)) from None
    except _SIGNS_OF_DAMAGE:
        raise InputError("this is not a .npy or .npz file of numbers, or it is damaged", file=str(path)) from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f'its member "{name}" is not an array', file=str(path))
    return arrays


def restored(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array in this type if it was stored from it: narrow types become plain bytes, and strings get a width."""
    if array.dtype == np.dtype((np.void, dtype.itemsize)) and not dtype.hasobject:
        return array.view(dtype)
    return array.astype(dtype) if array.dtype.kind == "U" and dtype.hasobject else array


def write_npz(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    # numpy.savez takes names as keywords, so it cannot store an array called "file".
    with replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
