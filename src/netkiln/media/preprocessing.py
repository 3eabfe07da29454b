"""The user's choices of how a picture or a sound becomes numbers, and the input that those are for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from netkiln.errors import InputError

Resize: TypeAlias = Literal["stretch", "crop", "pad"]
Layout: TypeAlias = Literal["nchw", "nhwc"]
ChannelOrder: TypeAlias = Literal["rgb", "bgr"]
Numbers: TypeAlias = float | Sequence[float]

CONFIG_NAME = "preprocessor_config.json"


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """What is left as None comes from `config`, or else from the model's input; docs/data.md has the rules."""

    size: int | Sequence[int] | None = None
    """A picture's height and width, or the samples in each piece of a sound."""
    resize: Resize | None = None
    layout: Layout | None = None
    channel_order: ChannelOrder | None = None
    mean: Numbers | None = None
    scale: Numbers | None = None
    """The input is (x - mean) / scale, where a pixel is from 0 to 255 and a sound is from -1 to 1."""
    sample_rate: int | None = None
    config: str | PathLike[str] | None = None
    """A preprocessor_config.json, as Hugging Face's models have."""

    def __post_init__(self) -> None:
        for name, kind in (("resize", Resize), ("layout", Layout), ("channel_order", ChannelOrder)):
            if (chosen := getattr(self, name)) not in (None, *get_args(kind)):
                raise InputError(f"{name} is one of {get_args(kind)}, not {chosen!r}")
        if len(self.sizes) > 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in self.sizes):
            raise InputError(f"the size must be one or two whole numbers above 0, not {self.size}")
        if not all(map(math.isfinite, listed(self.mean) + listed(self.scale))) or 0 in listed(self.scale):
            raise InputError("the mean and the scale must be finite, and the scale cannot be 0")
        if self.sample_rate is not None and self.sample_rate <= 0:
            raise InputError(f"the sample rate must be above 0, not {self.sample_rate}")

    @property
    def sizes(self) -> list[int]:
        return listed(self.size)


def listed(numbers: Any) -> list[Any]:
    """None, one number or several as a list."""
    return [] if numbers is None else list(np.ravel(numbers).tolist())


class Target(NamedTuple):
    """The model's input that a file feeds."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """None stands for a size that is free."""

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f'the input "{self.name}" ({self.dtype}[{sizes}])'

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    def filled(self, numbers: NDArray[Any]) -> NDArray[Any]:
        """The numbers in this input's type and rank. A batch of a fixed size holds copies of them."""
        leading = [size or 1 for size in self.shape[: len(self.shape) - numbers.ndim]]
        if self.is_integer:
            numbers, limits = np.rint(numbers), np.iinfo(self.dtype)
            if not limits.min <= numbers.min() <= numbers.max() <= limits.max:
                span = f"{numbers.min():g} to {numbers.max():g}"
                raise InputError(f"numbers from {span} do not fit {self}")
        return np.broadcast_to(numbers, (*leading, *numbers.shape)).astype(self.dtype, order="C")


def normalised(x: NDArray[Any], mean: Numbers, scale: Numbers) -> NDArray[Any]:
    """`x` has its channels last."""
    for name, numbers in (("mean", mean), ("scale", scale)):
        if np.size(numbers) not in (1, x.shape[-1]):
            raise InputError(f"the {name} has {np.size(numbers)} numbers, but the channels are {x.shape[-1]}")
    return np.asarray((x - np.asarray(mean, np.float64)) / np.asarray(scale, np.float64))
