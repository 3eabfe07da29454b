"""The parameter file: everything that turns a float model into its quantised form."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from netkiln.errors import InputError
from netkiln.files import write_atomically
from netkiln.ir.dtypes import BY_NAME, limits

MAX_GROUP_SIZE = 4096
_FLOAT32 = np.finfo(np.float32)
LEAST_SCALE = float(_FLOAT32.tiny)
Scale = Annotated[float, Field(ge=LEAST_SCALE, le=float(_FLOAT32.max))]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


class TensorParameters(_Record):
    """An activation: `real = (q - zero_point) * scale`."""

    dtype: Literal["u8", "i8", "u16", "i16"] = "u8"
    scale: Scale
    zero_point: int = 0

    @model_validator(mode="after")
    def _zero_point_fits(self) -> Self:
        least, most = limits(BY_NAME[self.dtype])
        if not least <= self.zero_point <= most:
            raise ValueError(f"the zero point {self.zero_point} does not fit {self.dtype}")
        return self


class LayerParameters(_Record):
    """A product by constant weights, or a look-up in them. The defaults leave it as it was."""

    input: Literal["static", "dynamic", "float"] = "float"
    weights: Literal["i8", "i4", "float"] = "float"
    per_channel: bool = True
    group_size: Annotated[int, Field(ge=0, le=MAX_GROUP_SIZE)] = 0
    """How many rows of a matrix share a scale; 0 for all of them."""
    scales: list[Scale] | None = None
    """The weights' scales; without them they are derived from the weights."""
    input_means: list[float] | None = None
    """Each input channel's mean, from which the bias is corrected."""
    input_squares: list[Annotated[float, Field(ge=0)]] | None = None
    """Each input channel's mean square, which weighs its errors when 4-bit scales are derived."""


class Parameters(_Record):
    """The layers' and the activations' parameters, each under the name of the tensor that it gives."""

    version: Literal[1] = 1
    tensors: dict[str, TensorParameters] = {}
    layers: dict[str, LayerParameters] = {}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            parameters = cls.model_validate_json(Path(path).read_text("utf-8-sig", "replace"))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", file=str(path)) from None
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(": ".join(map(str, (*first["loc"], first["msg"]))), file=str(path)) from None
        if "version" not in parameters.model_fields_set:
            raise InputError('this is not a parameter file: it has no "version"', file=str(path))
        return parameters

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), self.model_dump_json(indent=1, exclude_none=True).encode())
