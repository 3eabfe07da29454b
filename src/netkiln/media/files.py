"""Finds the files of data in a folder, and hands each picture or sound to its reader."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from netkiln.errors import InputError, UnsupportedError, in_file
from netkiln.media.preprocessing import CONFIG_NAME, Preprocessing, Target
from netkiln.numpy_files import SUFFIXES

_PICTURES = (".png", ".jpg", ".jpeg")
_SOUNDS = (".wav",)
MEDIA_SUFFIXES = _PICTURES + _SOUNDS


def is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def data_files(folder: Path, suits: Callable[[Path], bool] = lambda arrays: False) -> list[Path]:
    """The files of one kind, in order, with a warning that counts the rest.

    The kind is the commonest of arrays, pictures and sounds, or arrays if the first of those `suits` the model.
    Pictures and sounds may lie in folders within this one, as the classes of a data set do.
    """
    files = sorted(path for path in folder.rglob("*") if not path.is_dir())
    # macOS leaves a hidden "._cat.jpg" beside each file that it copies, and that is no picture.
    visible = [path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    arrays = [path for path in visible if path.parent == folder and path.suffix.lower() in SUFFIXES]
    pictures, sounds = ([path for path in visible if path.suffix.lower() in kind] for kind in (_PICTURES, _SOUNDS))
    chosen = max(arrays, pictures, sounds, key=len)
    if arrays and chosen is not arrays and suits(arrays[0]):
        chosen = arrays
    if not chosen:
        raise InputError("the folder holds no .npy or .npz file, and no PNG, JPEG or WAV file", file=str(folder))
    if skipped := sorted(set(files) - {*chosen, folder / CONFIG_NAME}):
        kind = "arrays" if chosen is arrays else "pictures" if chosen is pictures else "sounds"
        count = "1 other file:" if len(skipped) == 1 else f"{len(skipped)} other files, such as"
        warnings.warn(f"{folder}: took the {kind}, and skipped {count} {skipped[0].name}", stacklevel=2)
    return chosen


def with_config_from(folders: Iterable[Path], options: Preprocessing) -> Preprocessing:
    """Unless the options name a config, they get the first that one of these folders holds."""
    found = (folder / CONFIG_NAME for folder in folders if (folder / CONFIG_NAME).is_file())
    return options if options.config is not None else replace(options, config=next(found, None))


def read_media(path: Path, target: Target, options: Preprocessing) -> Iterator[tuple[str, NDArray[Any]]]:
    """One array for a picture, and one for each piece of a sound. The ending tells the pieces' names apart."""
    from netkiln.media.config import Config

    config = Config() if options.config is None else Config.load(options.config)
    with in_file(path):
        if target.dtype.kind in "bO":
            raise InputError(f"{target} takes neither pictures nor sounds")
        if path.suffix.lower() in _PICTURES:
            _require("images", "PIL")
            from netkiln.media.pictures import read_picture

            yield "", read_picture(path, target, options, config)
        else:
            _require("sounds", "soundfile", "soxr")
            from netkiln.media.sounds import read_sound

            pieces = list(read_sound(path, target, options, config))
            for number, piece in enumerate(pieces):
                yield f"#{number}" if len(pieces) > 1 else "", piece


def _require(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise UnsupportedError(f"reading {extra} needs an extra: pip install 'netkiln[{extra}]'")
