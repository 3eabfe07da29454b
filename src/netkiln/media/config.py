"""Reads the preprocessor_config.json that comes with a Hugging Face model."""

from __future__ import annotations

import warnings
from os import PathLike
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from netkiln.errors import InputError
from netkiln.json_files import read_record

_BILINEAR = 2
_HARMLESS_STEPS = {"do_convert_rgb", "do_convert_annotations", "do_reduce_labels"}
_UNAPPLIED_SETTINGS = {"keep_aspect_ratio", "rescale_offset", "include_top", "pad_size"}


class Size(BaseModel):
    model_config = ConfigDict(extra="forbid")

    height: PositiveInt | None = None
    width: PositiveInt | None = None
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class Config(BaseModel):
    """The fields that netkiln applies. With no file, the defaults leave every choice open."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    do_resize: bool | None = None
    size: Size | PositiveInt | None = None
    max_size: PositiveInt | None = None
    size_divisor: PositiveInt | None = None
    resample: Annotated[int, Field(ge=0, le=5)] = _BILINEAR
    """Pillow's number for a filter."""
    do_center_crop: bool | None = None
    crop_size: Size | PositiveInt | None = None
    crop_pct: Annotated[float, Field(gt=0.01, le=1)] | None = None
    do_rescale: bool | None = None
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool | None = None
    image_mean: float | list[float] | None = None
    image_std: PositiveFloat | list[PositiveFloat] | None = None
    do_flip_channel_order: bool | None = None
    do_pad: bool | None = None
    sampling_rate: PositiveInt | None = None
    feature_size: int = 1
    """Above 1, the model takes a spectrogram."""

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        config = read_record(cls, path, named_levels=1)
        if not config.model_fields_set & cls.model_fields.keys():
            raise InputError("it says nothing about pictures or sounds", file=str(path))
        if ignored := config.unapplied():
            warnings.warn(f"{path}: netkiln does not apply {', '.join(ignored)}", stacklevel=2)
        return config

    def unapplied(self) -> list[str]:
        """The steps that the file asks for and that would change the numbers."""
        asked = [key for key, value in (self.model_extra or {}).items() if value and key not in _HARMLESS_STEPS]
        ignored = [key for key in asked if key.startswith("do_") or key in _UNAPPLIED_SETTINGS]
        # A detector's do_pad only evens out a batch, which leaves one picture as it is.
        pads_a_batch = self.max_size or (isinstance(self.size, Size) and self.size.shortest_edge)
        return ignored + ["do_pad"] * bool(self.do_pad and not pads_a_batch)
