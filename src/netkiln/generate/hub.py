"""Fetches a model from Hugging Face. Nothing else in netkiln uses the network."""

from __future__ import annotations

import os
import re
from pathlib import Path

from netkiln.errors import InputError, ModelError, in_file
from netkiln.generate.folder import choose_graphs

PREFIX = "hf:"
_ADDRESS = re.compile(r"([\w.-]+/[\w.-]+)((?:/[\w-][\w.-]*)*)/?")
_SMALL_FILES = (
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def download(source: str, variant: str | None) -> Path:
    """The folder in Hugging Face's cache for `hf:OWNER/NAME`, or for `hf:OWNER/NAME/FOLDER`."""
    if not (address := _ADDRESS.fullmatch(source.removeprefix(PREFIX))):
        raise InputError(f'"{source}" is not of the form hf:OWNER/NAME')
    repository, inner = address[1], address[2].lstrip("/")
    place = f"{inner}/" if inner else ""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub as hub
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # in case it was imported before
    with in_file(source):
        try:
            listed = hub.list_repo_files(repository)
        except Exception as error:  # its HTTP client's errors, among others
            # With no patterns, the library would want every file of the repository in its cache.
            small = [place + name for name in _SMALL_FILES]
            try:
                return Path(hub.snapshot_download(repository, allow_patterns=small, local_files_only=True), inner)
            except (OSError, ValueError):
                raise _not_fetched(error) from None
        wanted = _wanted(listed, place, variant)
        try:
            return Path(hub.snapshot_download(repository, allow_patterns=wanted), inner)
        except Exception as error:
            raise _not_fetched(error) from None


def _wanted(listed: list[str], place: str, variant: str | None) -> list[str]:
    """A repository may hold a model many times over, in other formats and at other widths."""
    names = [name.removeprefix(place) for name in listed if name.startswith(place)]
    graphs = tuple(filter(None, choose_graphs(names, variant)))
    # The names of a graph's weights start with its own: model.onnx_data, model.onnx.data.
    return [place + name for name in names if name in _SMALL_FILES or name.startswith(graphs)]


def _not_fetched(error: Exception) -> ModelError:
    return ModelError(f"it cannot be downloaded: {' '.join(str(error).split()) or type(error).__name__}")
