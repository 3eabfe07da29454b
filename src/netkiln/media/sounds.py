"""Reads a WAV file as a model's input."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from netkiln.errors import InputError, UnsupportedError
from netkiln.media.config import Config
from netkiln.media.preprocessing import Preprocessing, Target, normalised

_STEREO = 2
_LEAST_VARIANCE = 1e-7  # what wav2vec 2.0 adds, so that silence can be normalised
_MOST_SAMPLES = 2**31 - 1


def read_sound(path: Path, target: Target, options: Preprocessing, config: Config) -> Iterator[NDArray[Any]]:
    """The whole sound, or its pieces in order if the input has a length. Silence fills up the last piece."""
    if config.feature_size > 1:
        cause = "the model takes a spectrogram, which netkiln does not compute; give its features as .npy files"
        raise UnsupportedError(cause, file=str(options.config))
    time_axis, channel_axis = _axes(target)
    fixed = target.shape[time_axis]
    if len(options.sizes) > 1 or (options.sizes and fixed not in (None, options.sizes[0])):
        raise InputError(f"a sound of the size {options.size} does not fit {target}")
    sound = _decoded(path, options.sample_rate or config.sampling_rate)
    if channel_axis is None or sound.shape[1] != _STEREO:
        sound = sound.mean(axis=1, keepdims=True).repeat(1 if channel_axis is None else _STEREO, axis=1)
    if config.do_normalize and options.mean is None and options.scale is None:
        sound = (sound - sound.mean()) / np.sqrt(sound.var() + _LEAST_VARIANCE)
    if target.dtype == np.int16:
        sound = np.clip(sound * 2**15, -(2**15), 2**15 - 1)
    elif target.is_integer and options.scale is None:
        raise InputError(f"a sound from -1 to 1 needs a scale to suit {target}")

    length = options.sizes[0] if options.sizes else fixed or len(sound)
    if length > _MOST_SAMPLES:
        raise InputError(f"a sound of {length} samples is too long to make")
    shape = [length if axis == time_axis else size or 1 for axis, size in enumerate(target.shape)]
    mean, scale = 0 if options.mean is None else options.mean, 1 if options.scale is None else options.scale
    for start in range(0, len(sound), length):
        piece = sound[start : start + length]
        piece = normalised(np.pad(piece, [(0, length - len(piece)), (0, 0)]), mean, scale)
        if channel_axis is not None and channel_axis < time_axis:
            piece = piece.T
        own_shape = [size if axis in (time_axis, channel_axis) else 1 for axis, size in enumerate(shape)]
        yield target.filled(np.broadcast_to(piece.reshape(own_shape), shape))


def _axes(target: Target) -> tuple[int, int | None]:
    """That of time, and that of a stereo input's two channels. Of several axes, the first is the batch."""
    axes = range(len(target.shape) > 1, len(target.shape))
    long = [axis for axis in axes if (target.shape[axis] or 0) > _STEREO]
    free = [axis for axis in axes if target.shape[axis] is None]
    if len(long) > 1 or not (long or free) or (long and free):
        raise InputError(f"{target} does not take a waveform, which has one long axis")
    return (long or free)[-1], next((axis for axis in axes if target.shape[axis] == _STEREO), None)


def _decoded(path: Path, rate: int | None) -> NDArray[Any]:
    """A column for each channel, from -1 to 1."""
    try:
        with path.open("rb") as file:
            sound, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except (soundfile.SoundFileError, ValueError, MemoryError):
        raise InputError("this is not a WAV file, or it is damaged") from None
    if rate not in (None, own_rate):
        if len(sound) * rate // own_rate > _MOST_SAMPLES:
            raise InputError(f"at {rate} samples a second, the sound is too long to make")
        sound = soxr.resample(sound, own_rate, rate)
    if not sound.size:
        raise InputError("it holds no sound")
    return np.asarray(sound)
