"""Reads a PNG or JPEG file as a model's input."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from netkiln.errors import InputError
from netkiln.media.config import Config
from netkiln.media.geometry import Extent, Geometry, configured, fitted
from netkiln.media.preprocessing import Layout, Numbers, Preprocessing, Target, listed, normalised

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_PIXELS = 2**28


def read_picture(path: Path, target: Target, options: Preprocessing, config: Config) -> NDArray[Any]:
    if len(target.shape) < 2:
        raise InputError(f"{target} has too few axes for a picture")
    layout = options.layout or _layout_of(target)
    channels, height, width = _sizes(target, layout)
    picture = _decoded(path, _MODES[channels])
    geometry = _geometry(Extent(picture.height, picture.width), height, width, options, config)
    if (height or geometry.frame.height, width or geometry.frame.width) != geometry.frame:
        raise InputError(f"a picture of {geometry.frame.height} by {geometry.frame.width} does not fit {target}")
    pixels = np.atleast_3d(np.asarray(_framed(picture, geometry, Image.Resampling(config.resample))))
    if channels > 1 and (options.channel_order or ("bgr" if config.do_flip_channel_order else "rgb")) == "bgr":
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    numbers = normalised(pixels, *_mean_and_scale(target, options, config))
    if len(target.shape) == 2:
        return target.filled(numbers[..., 0])
    return target.filled(numbers.transpose(2, 0, 1) if layout == "nchw" else numbers)


def _layout_of(target: Target) -> Layout:
    """The channels are on the axis whose size suits them best."""
    if len(target.shape) == 2:
        return "nchw"
    first, last = target.shape[-3], target.shape[-1]
    for channels in (3, 1, 4):
        if channels in (first, last):
            return "nchw" if first == channels else "nhwc"
    if first is None and last is None:
        raise InputError(f"{target} does not show where its channels are; give the layout")
    return "nchw" if first is None else "nhwc"


def _sizes(target: Target, layout: Layout) -> tuple[int, int | None, int | None]:
    """The channels, the height and the width."""
    if len(target.shape) == 2:
        return 1, target.shape[0], target.shape[1]
    if layout == "nchw":
        channels, height, width = target.shape[-3:]
    else:
        height, width, channels = target.shape[-3:]
    if channels is None:  # of three axes, a free first one is a batch of grey pictures
        channels = 1 if len(target.shape) == 3 and layout == "nchw" else 3
    if channels not in _MODES:
        raise InputError(f"as {layout}, {target} has {channels} channels, but a picture has 1, 3 or 4")
    return channels, height, width


def _decoded(path: Path, mode: str) -> Image.Image:
    """The picture the right way up."""
    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to 255, and not scale it
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            # Pillow warns if a palette with transparent entries goes straight to a mode without alpha.
            return (picture.convert("RGBA") if picture.mode == "P" else picture).convert(mode)
    except Image.DecompressionBombError:
        raise InputError("the picture has too many pixels to be read safely") from None
    except (OSError, SyntaxError, ValueError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"cannot be read: {reason}") from None
        raise InputError("this is not a PNG or JPEG picture, or it is damaged") from None


def _geometry(own: Extent, height: int | None, width: int | None, options: Preprocessing, config: Config) -> Geometry:
    """Options come before the config, and that before the sizes which the model fixes."""
    if options.sizes:
        return fitted(own, options.sizes[0], options.sizes[-1], options.resize or "stretch")
    if geometry := configured(own, config):
        return fitted(own, *geometry.frame, options.resize) if options.resize else geometry
    return fitted(own, height, width, options.resize or "stretch")


def _framed(picture: Image.Image, geometry: Geometry, filter: Image.Resampling) -> Image.Image:
    resized, frame = geometry
    for height, width in geometry:
        if height * width > _MOST_PIXELS:
            raise InputError(f"a picture of {height} by {width} is too large to make")
    top, left = (resized.height - frame.height) // 2, (resized.width - frame.width) // 2
    picture = picture.resize((resized.width, resized.height), filter)
    return picture.crop((left, top, left + frame.width, top + frame.height))


def _mean_and_scale(target: Target, options: Preprocessing, config: Config) -> tuple[Numbers, Numbers]:
    """In the units of a pixel, from 0 to 255."""
    if any(abs(scale) < 1 for scale in listed(options.scale)):
        warnings.warn("pixels from 0 to 255 are divided by the scale, so one below 1 is rarely meant", stacklevel=2)
    mean: Numbers
    scale: Numbers
    if target.is_integer:  # such a model does its own scaling
        mean, scale = 128 if target.dtype == np.int8 else 0, 1
    elif options.config is None:
        mean, scale = 0, 255 if options.mean is None else 1
    else:
        mean, scale = _configured_mean_and_scale(config)
    return mean if options.mean is None else options.mean, scale if options.scale is None else options.scale


def _configured_mean_and_scale(config: Config) -> tuple[Numbers, Numbers]:
    white = 1 if config.do_rescale is False else 1 / config.rescale_factor
    # A processor that can flip channels has no step that normalises, though its file may hold a mean.
    if config.do_normalize is False or (config.do_normalize is None and config.do_flip_channel_order is not None):
        return 0, white
    means, deviations = listed(config.image_mean) or [0], listed(config.image_std) or [1]
    return [white * mean for mean in means], [white * deviation for deviation in deviations]
