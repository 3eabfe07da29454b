"""Rounds weights to signed integers, symmetrically about 0."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netkiln.errors import InputError, ModelError
from netkiln.ir import F32, Array, Value, constant
from netkiln.ir.dtypes import BY_NAME, I8, convert
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import Dequantize
from netkiln.quantize.layers import Layer
from netkiln.quantize.parameters import LEAST_SCALE, LayerParameters, unpack_offsets

_STRETCHES = (1.0, 0.88, 0.94, 1.06, 1.12, 1.2)
"""Where a group's extreme weight is tried, as a share of the most negative integer."""
_HALF_TOLERANCE = 2**-7
"""A scale that is smaller by this share clips the largest 8-bit weight by one step."""


@dataclass(frozen=True)
class RoundedWeights:
    q: Array
    scales: Array
    layout: Dequantize
    bias_shift: Array | None
    """What rounding takes from each output channel's mean."""

    def dequantized(self) -> Value:
        # Some engines fuse a layer only if its zero points are spelled out.
        zeros = None if self.layout.block_size else np.zeros(self.scales.shape, self.q.dtype)
        return self.layout(constant(self.q), self.scales, zeros)


def largest_code(parameters: LayerParameters) -> int:
    return {"i8": 127, "i7": 63, "i4": 7}[parameters.weights]


def round_weights(layer: Layer, parameters: LayerParameters) -> RoundedWeights:
    weights, size = layer.weights.constant(), parameters.group_size
    dtype = I8 if parameters.weights == "i7" else BY_NAME[parameters.weights]
    if not np.isfinite(weights).all():
        raise ModelError(f'the weights of "{layer.name}" are not all finite')
    grouped, axes = _grouped(weights, layer, parameters)
    most = largest_code(parameters)
    least = -most - 1
    shape = tuple(1 if axis in axes else count for axis, count in enumerate(grouped.shape))
    if parameters.scales is not None:
        scales = _numbers(layer, "scales", parameters.scales, int(np.prod(shape))).reshape(shape)
    elif dtype == I8:
        scales = _usable(np.abs(grouped).max(axes, keepdims=True) / most)
    else:
        scales = _searched_scales(grouped, axes, least, most, _importance(layer, parameters, grouped))
    if parameters.short_scales and parameters.scales is None:
        scales = _in_half_precision(scales)
    q = np.clip(np.rint(grouped / scales), least, most)
    if parameters.offsets is not None:
        offsets = unpack_offsets(parameters.offsets, weights.size, layer.name).reshape(weights.shape)
        q = np.clip(q + _grouped(offsets, layer, parameters)[0], least, most)

    def ungrouped(array: Array) -> Array:
        return array.reshape(-1, *weights.shape[1:])[: len(weights)]

    means = parameters.input_means
    shift = None if means is None else _mean_output(layer, ungrouped(grouped - q * scales), means)
    if parameters.bias_shifts is not None:
        shifts = _numbers(layer, "bias_shifts", parameters.bias_shifts, _output_channels(layer))
        shift = shifts if shift is None else shift + shifts
    if size:
        layout, scales = Dequantize(0, size), scales[:, 0]
    elif scales.size > 1:
        layout, scales = Dequantize(layer.channel_axis), scales.reshape(-1)
    else:
        layout, scales = Dequantize(), scales.reshape(())
    return RoundedWeights(convert(np.ascontiguousarray(ungrouped(q), I8), dtype), scales, layout, shift)


def _output_channels(layer: Layer) -> int:
    if layer.input is None:
        raise InputError(f'"{layer.name}" has no bias to shift')
    return int(layer.node.output.shape[-1 if layer.is_matrix else 1])


def _grouped(weights: Array, layer: Layer, parameters: LayerParameters) -> tuple[Array, tuple[int, ...]]:
    """The weights, and the axes along which they share a scale."""
    if not parameters.group_size:
        own = layer.channel_axis if parameters.per_channel else None
        return weights, tuple(axis for axis in range(weights.ndim) if axis != own)
    if not layer.is_matrix:
        raise InputError(f'"{layer.name}" is not a matrix product, so it cannot have a group size')
    return _in_groups(weights, parameters.group_size), (1,)


def _in_groups(matrix: Array, size: int) -> Array:
    return np.pad(matrix, ((0, -len(matrix) % size), (0, 0))).reshape(-1, size, matrix.shape[1])


def _importance(layer: Layer, parameters: LayerParameters, grouped: Array) -> Array:
    """How much each weight's error counts. Without data, the large weights are the ones that a network leans on."""
    if parameters.input_squares is None and parameters.evened:
        # Even rows have lost what their sizes said, so it leans less on them.
        sizes = np.abs(grouped) / (np.abs(grouped).max() or 1)
        return np.asarray(sizes + np.sqrt(np.square(sizes).mean(tuple(range(grouped.ndim - 1)))))
    if parameters.input_squares is None or not layer.is_matrix:
        return np.asarray(np.square(grouped / (np.abs(grouped).max() or 1)))
    squares = _numbers(layer, "input_squares", parameters.input_squares, int(layer.weights.shape[0]))[:, None]
    squares = squares / (squares.mean() or 1) + np.float32(0.01)  # a channel that was quiet may not stay so
    return _in_groups(squares, parameters.group_size) if parameters.group_size else squares


def _searched_scales(weights: Array, axes: tuple[int, ...], least: int, most: int, importance: Array) -> Array:
    """The scales with the least weighted squared error. They take the sign that uses the extra negative integer."""
    low, high = weights.min(axes, keepdims=True), weights.max(axes, keepdims=True)
    extreme = np.where(high > -low, high, low)
    best, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for stretch in _STRETCHES:
        q = np.clip(np.rint(weights / _usable(extreme / (least * stretch))), least, most)
        weighted = q * importance
        agreement = (weighted * weights).sum(axes, keepdims=True)
        fitted = agreement / _usable((weighted * q).sum(axes, keepdims=True))
        gain = fitted * agreement
        best, best_gain = np.where(gain > best_gain, fitted, best), np.maximum(gain, best_gain)
    return _usable(best)


def _in_half_precision(scales: Array) -> Array:
    """A scale that is too large or too small for float16 to come near it stays as it is."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16).astype(F32)
    return np.where(np.abs(halves - scales) <= np.abs(scales) * _HALF_TOLERANCE, halves, scales)


def _usable(scales: Array) -> Array:
    return np.where(np.abs(scales) < LEAST_SCALE, 1, scales).astype(F32)


def _mean_output(layer: Layer, weights: Array, input_means: list[float]) -> Array | None:
    op = layer.node.op
    if layer.is_matrix:
        return np.asarray(_numbers(layer, "input_means", input_means, len(weights)) @ weights)
    if not isinstance(op, Conv):
        return None
    taps = weights.reshape(op.groups, len(weights) // op.groups, weights.shape[1], -1).sum(-1)
    means = _numbers(layer, "input_means", input_means, op.groups * weights.shape[1])
    return np.asarray(taps @ means.reshape(op.groups, -1, 1)).reshape(-1)


def _numbers(layer: Layer, field: str, numbers: list[float], count: int) -> Array:
    if len(numbers) != count:
        raise InputError(f'"{layer.name}" needs {count} {field}, but the parameters have {len(numbers)}')
    return np.array(numbers, F32)
