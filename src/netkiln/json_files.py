"""Reads a JSON file into a record that pydantic checks."""

from os import PathLike
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from netkiln.errors import InputError

_Record = TypeVar("_Record", bound=BaseModel)


def read_record(kind: type[_Record], path: str | PathLike[str], named_levels: int | None = None) -> _Record:
    """An error names the first wrong field, or only so many levels of the way to it."""
    try:
        return kind.model_validate_json(Path(path).read_text("utf-8-sig", "replace"))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", file=str(path)) from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(": ".join(map(str, (*first["loc"][:named_levels], first["msg"]))), file=str(path)) from None
