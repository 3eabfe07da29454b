"""Finds the operators, bindings and rules that register themselves when their module is imported."""

import contextlib
import functools
import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from netkiln.errors import Error

GROUP = "netkiln.plugins"

BINDINGS: list[tuple[object, ...]] = []
"""The arguments of each call of `extend.bind`, for the cache's key."""


@functools.cache
def seem_installed() -> bool:
    """Whether a package on the path mentions the group. A warm start can afford this, but not `load`."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder or os.curdir):
                if name.endswith((".dist-info", ".egg-info")) and _mentions_group(os.path.join(folder, name)):
                    return True
    return False


def _mentions_group(metadata: str) -> bool:
    with contextlib.suppress(OSError), open(os.path.join(metadata, "entry_points.txt"), "rb", buffering=0) as file:
        return GROUP.encode() in file.readall()
    return False


def _only_folders_are_searched() -> bool:
    """Whether `seem_installed` has seen every package: none is in an archive or an egg, or has a finder of its own."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    archives = [entry for entry in sys.path if os.path.isfile(entry) or str(entry).endswith(".egg")]
    return finders == [PathFinder] and not archives


@functools.cache
def load() -> None:
    """Import every installed package's entry point in the group."""
    if not seem_installed.__wrapped__() and _only_folders_are_searched():  # not cached: the path may have grown
        return
    from importlib.metadata import entry_points  # slow to import

    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except Exception as error:
            raise Error(f'the plug-in "{entry.name}" ({entry.value}) failed to load: {error!r}') from error


@functools.cache
def import_all(package: str) -> None:
    """Import each module of one of netkiln's own packages."""
    import pkgutil

    for module in pkgutil.iter_modules([str(Path(__file__).with_name(package))], f"netkiln.{package}."):
        with contextlib.suppress(ModuleNotFoundError):  # a format whose extra is not installed
            importlib.import_module(module.name)
