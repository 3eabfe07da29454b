"""Reads the JSON files that come with an exported model. They are untrusted, so each value's type is checked."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netkiln.errors import ModelError, in_file
from netkiln.files import beside, skimming


def read_text(path: Path) -> str:
    with in_file(path), skimming(path) as content:
        try:
            return bytes(content[:]).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError("this is not text in UTF-8") from None


class Settings:
    """Some JSON objects, each with the path of its file. A setting comes from the first that gives it a value."""

    def __init__(self, *objects: tuple[Path, dict[str, Any]]) -> None:
        self._objects = objects

    @classmethod
    def read(cls, path: Path) -> Settings:
        """Empty if there is no such file."""
        if not path.exists():
            return cls()
        try:
            content = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"this is not valid JSON: {error}", file=str(path)) from None
        if not isinstance(content, dict):
            raise ModelError("this is not a JSON object", file=str(path))
        return cls((path, content))

    def __bool__(self) -> bool:
        return bool(self._objects)

    def __add__(self, other: Settings) -> Settings:
        return Settings(*self._objects, *other._objects)

    def _values(self, name: str) -> Iterator[tuple[Path, Any]]:
        return ((path, content[name]) for path, content in self._objects if content.get(name) is not None)

    def section(self, name: str) -> Settings:
        return Settings(*((path, value) for path, value in self._values(name) if isinstance(value, dict)))

    def error(self, name: str, needed: str) -> ModelError:
        path, value = next(self._values(name))
        return ModelError(f'"{name}" must be {needed}, not {value!r:.60}', file=str(path))

    def get(self, name: str, default: Any = None) -> Any:
        return next((value for _, value in self._values(name)), default)

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.get(name, False), bool):
            raise self.error(name, "true or false")
        return value

    def number(self, name: str, default: float, least: float = 0, most: float = 1e6) -> float:
        if not isinstance(value := self.get(name, default), int | float) or not least <= value <= most:
            raise self.error(name, f"a number from {least:g} to {most:g}")
        return value

    def count(self, name: str) -> int | None:
        if (value := self.get(name)) is not None and not _is_count(value):
            raise self.error(name, "a whole number, 0 or more")
        return None if value is None else int(value)

    def tokens(self, name: str) -> list[int]:
        """One token's number, or a list of them."""
        value = self.get(name, [])
        tokens = value if isinstance(value, list) else [value]
        if not all(map(_is_count, tokens)):
            raise self.error(name, "a token's number or a list of them")
        return tokens

    def sequences(self, name: str) -> list[list[int]]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(isinstance(x, list) and x and all(map(_is_count, x)) for x in value):
            raise self.error(name, "a list of lists of tokens' numbers")
        return value

    def file(self, name: str) -> Path | None:
        """The file that a setting names, which must lie in the same folder."""
        for path, value in self._values(name):
            if not isinstance(value, str):
                raise self.error(name, "a file's name")
            with in_file(path):
                return beside(path, value)
        return None


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63
