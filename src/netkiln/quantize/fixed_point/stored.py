"""Reads the settings and the formats back from the manifest of stored test vectors."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from netkiln.errors import in_file
from netkiln.json_files import read_record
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
            return read_record(cls, path)
