"""Resizing, and sampling at points."""

from collections.abc import Sequence
from typing import Any, get_args

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.nnef.rows.shapes import bordered
from netkiln.formats.nnef.rows.windows import Sliding, box
from netkiln.formats.nnef.table import chosen, reads
from netkiln.formats.nnef.values import convert
from netkiln.ir import Dim, Value
from netkiln.ops import shapes
from netkiln.ops.resize import Coordinates, Interpolation, Resize, scaled_size
from netkiln.ops.sampling import GridSample

_METHODS: dict[str, Coordinates] = {"symmetric": "half_pixel", "asymmetric": "asymmetric", "aligned": "align_corners"}
_MODES: dict[str, Interpolation] = {"bilinear": "linear", "bicubic": "cubic"}
_MODES |= {mode: mode for mode in get_args(Interpolation)}
_COORDINATES = {name: name for name in get_args(Coordinates)}
_ROUNDINGS: dict[str, Any] = {name: name for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")}
_PADDINGS: dict[str, Any] = {name: name for name in ("zeros", "border", "reflection")}


def _upsampled(x: Value, factor: Sequence[int]) -> tuple[tuple[int, ...], tuple[Dim, ...]]:
    if min(factor, default=1) < 1:
        raise ModelError("a factor is not positive")
    return tuple(range(2, x.rank)), tuple(size * times for size, times in zip(x.shape[2:], factor, strict=True))


@reads()
def nearest_downsample(input: Value, factor: list[int]) -> Value:
    return box(input, [1] * input.rank, Sliding(padding=[(0, 0)] * input.rank, stride=[1, 1, *factor]))


@reads()
def area_downsample(input: Value, factor: list[int]) -> Value:
    return box(input, [1, 1, *factor], Sliding(padding=[(0, 0)] * input.rank, stride=[1, 1, *factor]), normalize=True)


@reads()
def nearest_upsample(input: Value, factor: list[int]) -> Value:
    return Resize(*_upsampled(input, factor), "nearest", "asymmetric", "floor")(input)


@reads()
def multilinear_upsample(
    input: Value, factor: list[int], method: str = "symmetric", border: str = "replicate"
) -> Value:
    coordinates = chosen("method", method, _METHODS)
    margin = int(border != "replicate" and method != "aligned")
    x = bordered(input, ((margin, margin),) * len(factor), border) if margin else input
    y = Resize(*_upsampled(x, factor), "linear", coordinates)(x)
    return shapes.crop(y, tuple((-margin * times, -margin * times) for times in factor))


def _resize(x: Value, sizes: Sequence[Dim], coordinates: str, mode: str, rounding: str) -> Resize:
    axes = tuple(axis for axis, (old, new) in enumerate(zip(x.shape, sizes, strict=True)) if old != new or axis > 1)
    return Resize(
        axes,
        tuple(sizes[axis] for axis in axes),
        chosen("interpolator", mode, _MODES),
        chosen("transformer", coordinates, _COORDINATES),
        chosen("rounding", rounding, _ROUNDINGS),
    )


def _scaled(x: Value, scales: Value) -> list[Dim]:
    return [scaled_size(size, scales[axis]) for axis, size in enumerate(x.shape)]


@reads()
def tract_core_resize(
    input: Value,
    scales: object = False,
    sizes: object = False,
    coord_transformer: str = "half_pixel",
    interpolator: str = "nearest",
    nearest_mode: str = "floor",
) -> Value:
    if scales is False:
        return _resize(input, convert(sizes, list[Dim]), coord_transformer, interpolator, nearest_mode)(input)
    return tract_onnx_resize(input, convert(scales, Value), False, coord_transformer, interpolator, nearest_mode)


@reads()
def tract_onnx_resize(
    input: Value,
    scales: Value,
    roi: object = False,
    coord_transformer: str = "half_pixel",
    interpolator: str = "nearest",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    extrapolation_value: float = 0.0,
) -> Value:
    op = _resize(input, _scaled(input, scales), coord_transformer, interpolator, nearest_mode).replace(
        cubic_a=cubic_coeff_a, exclude_outside=exclude_outside, antialias=antialias, extrapolation=extrapolation_value
    )
    axes = ir.constant(op.axes, ir.I64)
    region = None if roi is False else ir.take(convert(roi, Value).reshape(2, input.rank), axes, 1).reshape(-1)
    return op(input, ir.take(scales, axes), region)


@reads("tract_core_grid_sample", "tract_onnx_grid_sample")
def _grid_sample(
    input: Value, grid: Value, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Value:
    padding = chosen("padding", padding_mode, _PADDINGS)
    return GridSample(chosen("mode", mode, _MODES), padding, align_corners)(input, grid)
