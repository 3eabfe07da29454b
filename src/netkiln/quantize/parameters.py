"""The parameter file: everything that turns a float model into its quantised form."""

from __future__ import annotations

import base64
import zlib
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from netkiln.errors import InputError
from netkiln.files import write_atomically
from netkiln.ir.dtypes import BY_NAME, I8, Array, limits
from netkiln.json_files import read_record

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
    weights: Literal["i8", "i7", "i4", "float"] = "float"
    per_channel: bool = True
    group_size: Annotated[int, Field(ge=0, le=MAX_GROUP_SIZE)] = 0
    """How many rows of a matrix share a scale; 0 for all of them."""
    scales: list[Scale] | None = None
    """The weights' scales; without them they are derived from the weights."""
    input_means: list[float] | None = None
    """Each input channel's mean, from which the bias is corrected."""
    input_squares: list[Annotated[float, Field(ge=0)]] | None = None
    """Each input channel's mean square, which weighs its errors when 4-bit scales are derived."""
    offsets: str | None = None
    """What is added to each weight's nearest integer, as `pack_offsets` writes it."""
    bias_shifts: list[float] | None = None
    """What is added to each output channel's bias."""
    evened: bool | None = None
    """Whether a matrix's rows are divided by their typical sizes, by which its input is then multiplied."""
    short_scales: bool | None = None
    """Whether derived scales are rounded to float16's precision, so that they can be stored in it."""
    tied_to: str | None = None
    """For a look-up, the matrix product whose weights are the table's transpose. It reads their integers."""


def pack_offsets(offsets: Array) -> str:
    """Signed bytes in the weights' order, as zlib data in Base64. Nearly all are -1, 0 or 1, so they shrink well."""
    packer = zlib.compressobj(strategy=zlib.Z_RLE)  # a search for longer matches is slow and finds nothing
    return base64.b64encode(packer.compress(offsets.astype(I8).tobytes()) + packer.flush()).decode()


def unpack_offsets(text: str, count: int, layer: str) -> Array:
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), count + 1)
    except (ValueError, zlib.error):
        raise InputError(f'the offsets of "{layer}" are damaged') from None
    if len(content) != count:
        raise InputError(f'the offsets of "{layer}" are not for {count} weights')
    return np.frombuffer(content, I8)


class Balance(_Record):
    """Each channel of a tensor becomes `real * gain + shift`, and its readers undo that."""

    gains: list[Scale]
    shifts: list[float] | None = None


class Parameters(_Record):
    """The layers' and the activations' parameters, each under the name of the tensor that it gives."""

    version: Literal[1, 2] = 2
    distinct_dims: bool = False
    """Whether the model is read without assuming that input dims of one name are equal."""
    placement: Literal["results", "sources"] = "results"
    """Which tensors all readers see rounded: convolutions' inputs and results, or inputs and their sources."""
    balance: dict[str, Balance] = {}
    """By the name of a source. The tensors and the layers are those of the model that this has balanced."""
    tensors: dict[str, TensorParameters] = {}
    layers: dict[str, LayerParameters] = {}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        parameters = read_record(cls, path)
        if "version" not in parameters.model_fields_set:
            raise InputError('this is not a parameter file: it has no "version"', file=str(path))
        return parameters

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), self.model_dump_json(indent=1, exclude_none=True).encode())
