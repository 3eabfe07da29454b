"""Reads the settings and the formats back from the manifest of stored test vectors."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from netkiln.errors import InputError, in_file
from netkiln.quantize.fixed_point.arithmetic import FixedPoint, Format

MANIFEST_NAME = "manifest.json"


class StoredLayer(BaseModel):
    name: str
    bits: Literal[8, 16]
    scale: Annotated[float, Field(ge=1, lt=2)]
    radix: Annotated[int, Field(ge=-500, le=500)]  # so that a product of two factors is finite

    @property
    def format(self) -> Format:
        return Format(self.bits, np.asarray(self.scale), np.asarray(self.radix))


class Manifest(BaseModel):
    version: Literal[1]
    settings: FixedPoint
    layers: list[StoredLayer]

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """From the folder of test vectors, or from its manifest."""
        path = Path(folder, MANIFEST_NAME) if Path(folder).is_dir() else Path(folder)
        with in_file(path):
            try:
                return cls.model_validate_json(path.read_text("utf-8-sig", "replace"))
            except OSError as error:
                raise InputError(f"cannot be read: {error.strerror}") from None
            except ValidationError as error:
                first = error.errors()[0]
                raise InputError(": ".join(map(str, (*first["loc"], first["msg"])))) from None
