"""Chooses the gains and shifts that let a family's channels share one scale with the least noise."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from netkiln import ir
from netkiln.ir import F64, Array, Value
from netkiln.ops.convolution import Conv
from netkiln.quantize.calibration import STEPS, short
from netkiln.quantize.layers import Layer, Wiring
from netkiln.quantize.moves import Moves
from netkiln.quantize.parameters import Balance, LayerParameters
from netkiln.quantize.rounding import as_matrices
from netkiln.quantize.sketches import Channels
from netkiln.quantize.weights import largest_code

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
"""Powers of the gains that would make all channels equally wide."""
_HEADROOM = 1.5
"""A raised channel stays so far below the widest, since other data will reach further than the calibration's."""
_CAUTION = 2
"""The headroom grows by this power of a channel's greatest peak over its usual one."""
_QUIETEST = 0.25
"""No channel is taken to be narrower than this share of the median one: it may only have been asleep."""
_WORTHWHILE = 0.8
"""Gains must bring the noise down to this share."""
_WORTH_SHIFTING = 0.5
"""And shifts must bring it down to this share of that."""
_COMPENSATED = 0.25
"""About this share of the weights' noise is left after `rounding.py` has done its work."""
_GREATEST_GAIN = 1024
_FLOOR = 1e-3
"""This share of the usual power is added to each channel's, so that a dead one does not decide the matter."""


@dataclass(frozen=True)
class _Reader:
    """A layer, as the estimate of noise sees it. Both arrays are [groups, outputs, inputs]."""

    channels: Array
    """The family's number for each input channel, as [groups, 1, inputs]."""
    peaks: Array
    """The largest weight over the taps."""
    powers: Array
    """The sum of the squared weights over the taps."""
    taps: int
    choice: LayerParameters

    def noise(self, gains: Array, step: float, variances: Array) -> float:
        """The mean over the output channels of their noise over their signal."""
        gains, variances = gains[self.channels], variances[self.channels]
        signal = (self.powers * variances).sum(2)
        signal += _FLOOR * signal.mean()
        of_inputs = (self.powers * np.square(step / gains)).sum(2)
        peaks = (self.peaks / gains).max(2 if self.choice.per_channel else None)
        of_weights = np.square(peaks / largest_code(self.choice)) * self.taps * (variances * gains**2).sum(2)
        return float(((of_inputs + _COMPENSATED * of_weights) / signal).mean())


def choose_balance(
    family: Sequence[Value],
    sketches: Mapping[Value, Channels],
    choices: Mapping[Layer, LayerParameters],
    moves: Moves,
    wiring: Wiring,
    is_bold: bool,
) -> dict[Value, Balance]:
    """The balance of the family's sources, or nothing if it would not help. `choices` has the layers that round it."""
    if not all(moves.keeps_channels(y) for y in family if y in moves.parts):
        return {}
    if any(layer.input is None or moves.axes[layer.input] != layer.input_axis for layer in choices):
        return {}
    sources = [x for x in family if x not in moves.parts]
    numbers = _numbered_channels(family, moves)
    least, most, variances, usual_peaks = np.concatenate([sketches[x].summary() for x in sources], axis=1)
    if not variances.any():
        return {}
    variances = variances + _FLOOR * np.median(variances[variances > 0])
    headroom = np.full_like(most, _HEADROOM) if is_bold else _headroom(np.maximum(most, -least), usual_peaks)
    readers = [
        _reader(layer, choice, numbers[layer.input])
        for layer, choice in choices.items()
        if layer.input is not None and (layer.is_matrix or isinstance(layer.node.op, Conv))
    ]
    # A residual sum or a pool reads the rounded tensor too, and cares for all channels alike.
    known = {layer.node for layer in choices} | {y.node for y in family if y in moves.parts}
    passed_on = [numbers[x] for x in family if x in moves.shared and not known.issuperset(wiring.readers[x])]

    def noise(gains: Array, centres: Array) -> float:
        step = (max(((most - centres) * gains).max(), 0) - min(((least - centres) * gains).min(), 0)) / STEPS
        others = sum(np.square(step / gains[own]).sum() / variances[own].sum() for own in passed_on)
        return float(others + sum(reader.noise(gains, step, variances) for reader in readers))

    gains, centres = np.ones_like(most), np.zeros_like(most)
    options = [(centres, _WORTHWHILE)]
    # After a Relu many elements are 0, which only an unshifted scale holds exactly.
    if (least < 0).any() and _can_shift(family, choices):
        options.append(((least + most) / 2, _WORTH_SHIFTING))
    with np.errstate(all="ignore"):  # weights that are all 0 give NaN, and then no gains
        for middles, worthwhile in options:
            widths = np.maximum(most - middles, middles - least)
            best = min(_candidates(widths, headroom, readers), key=partial(noise, centres=middles))
            if noise(best, middles) < worthwhile * noise(gains, centres):
                gains, centres = best, middles
    if (gains == 1).all() and not centres.any():
        return {}
    return {
        x: Balance(
            gains=short(gains[numbers[x]]), shifts=short(-(centres * gains)[numbers[x]]) if centres.any() else None
        )
        for x in sources
    }


def _can_shift(family: Sequence[Value], readers: Collection[Layer]) -> bool:
    """A depthwise reader that cannot take shifts is no obstacle: it loses little time by reading floats."""
    dense = [layer for layer in readers if not layer.is_depthwise]
    is_padded = any(isinstance(y.op, ir.Pad) for y in family)
    return bool(dense) and all(layer.takes_shifts for layer in dense) and not is_padded


def _headroom(peaks: Array, usual_peaks: Array) -> Array:
    """A channel whose peak varies from sample to sample detects something, and may be far louder on other data."""
    with np.errstate(divide="ignore", invalid="ignore"):
        swings = peaks / usual_peaks
    # A channel that never woke is judged by the others.
    return np.asarray(_HEADROOM * np.fmax(swings, np.nanmedian(swings)) ** _CAUTION)


def _candidates(widths: Array, headroom: Array, readers: Sequence[_Reader]) -> Iterator[Array]:
    """Gains that raise the narrow channels, or those that have outsize weights, as far as there is room."""
    room = np.clip(np.nan_to_num(widths.max() / (headroom * widths), nan=1), 1, _GREATEST_GAIN)
    quietest = _QUIETEST * np.median(widths[widths > 0])
    levelling = np.clip(widths.max() / (headroom * quietest), 1, room)
    outsize = np.ones_like(widths)
    for reader in readers:
        peaks = reader.peaks.max(1).reshape(-1)
        np.fmax.at(outsize, reader.channels.reshape(-1), peaks / np.median(peaks))
    for strength in _STRENGTHS:
        yield levelling**strength
        yield np.minimum(room, np.maximum(levelling**strength, outsize))


def _numbered_channels(family: Sequence[Value], moves: Moves) -> dict[Value, Array]:
    """Numbers the channels of the sources in turn, and tells which of those each member has."""
    numbers, count = dict[Value, Array](), 0
    for x in family:
        if x in moves.parts:
            numbers[x] = moves.per_channel(x, [numbers[part] for part in moves.parts[x]])
        else:
            numbers[x] = count + np.arange(int(x.shape[moves.axes[x]]))
            count += len(numbers[x])
    return numbers


def _reader(layer: Layer, choice: LayerParameters, channels: Array) -> _Reader:
    matrices = as_matrices(layer, layer.weights.constant())
    groups, outputs, _ = matrices.shape
    by_tap = matrices.reshape(groups, outputs, len(channels) // groups, -1)
    peaks, powers = np.abs(by_tap).max(3), np.square(by_tap, dtype=F64).sum(3)
    return _Reader(channels.reshape(groups, 1, -1), peaks, powers, by_tap.shape[3], choice)
