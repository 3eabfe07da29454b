"""Convolutions, pools and resampling. Most of them also take an input without a batch axis."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.torch.table import Row, reads, rows
from netkiln.ir import Dim, Value, dims
from netkiln.ops.convolution import Conv, ConvTranspose, same_pads
from netkiln.ops.pooling import AveragePool, MaxPool, MaxPoolIndices, SumPool, ceil_pads
from netkiln.ops.reductions import ReduceMean
from netkiln.ops.resize import Resize, as_float
from netkiln.ops.sampling import AffineGrid, GridSample
from netkiln.ops.spatial import Col2Im, DepthToSpace, SpaceToDepth

Ints = int | Sequence[int]


def _each(setting: Ints, count: int) -> tuple[int, ...]:
    """One number stands for every axis."""
    numbers = (setting,) if isinstance(setting, int) else tuple(setting)
    if not all(isinstance(number, Dim) for number in numbers):
        raise ModelError("a window's sizes must be integers")
    return numbers * count if len(numbers) == 1 else numbers


def _both_ends(padding: Ints, count: int) -> tuple[tuple[int, int], ...]:
    return tuple((pad, pad) for pad in _each(padding, count))


def _batched(count: int, function: Row) -> Row:
    """The function, of an input with exactly one axis before its channels and `count` after them."""

    def row(x: Value, *args: Any, **kwargs: Any) -> list[Value]:
        front = x.shape[: -count - 1]
        results = function(x.reshape(dims.product(front), *x.shape[-count - 1 :]), *args, **kwargs)
        return [y.reshape(*front, *y.shape[1:]) for y in ([results] if isinstance(results, Value) else results)]

    return row


def _conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Value:
    count = w.rank - 2
    strides, dilations = _each(stride, count), _each(dilation, count)
    if padding == "same":
        return Conv(strides, dilations, same_pads(x.shape[2:], w.shape[2:], strides, dilations), groups)(x, w, bias)
    return Conv(strides, dilations, _both_ends(0 if isinstance(padding, str) else padding, count), groups)(x, w, bias)


def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Value:
    count = w.rank - 2
    pads = tuple(
        (pad, pad - extra) for pad, extra in zip(_each(padding, count), _each(output_padding, count), strict=True)
    )
    return ConvTranspose(_each(stride, count), _each(dilation, count), pads, groups)(x, w, bias)


@reads("convolution")
def _convolution(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    if transposed:
        return _conv_transpose(x, w, bias, stride, padding, output_padding, groups, dilation)
    return _conv(x, w, bias, stride, padding, dilation, groups)


def _pool(
    x: Value, kernel_size: Ints, stride: Ints = (), padding: Ints = 0, dilation: Ints = 1, ceil_mode: bool = False
) -> MaxPool:
    count = x.rank - 2
    geometry = _each(kernel_size, count), _each(stride or kernel_size, count), _each(dilation, count)
    pads = _both_ends(padding, count)
    return MaxPool(*geometry, ceil_pads(x.shape[2:], *geometry, pads) if ceil_mode else pads)


def _max_pool(x: Value, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    """PyTorch's indices count within one channel."""
    pool = _pool(x, *args, **kwargs)
    return pool(x), MaxPoolIndices(*pool.geometry)(x) % dims.product(x.shape[2:])


def _average_pool(
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    geometry = _pool(x, kernel_size, stride, padding, 1, ceil_mode).geometry
    if divisor_override:
        return SumPool(*geometry)(x) / divisor_override
    return AveragePool(*geometry, _both_ends(padding, x.rank - 2) if count_include_pad else ())(x)


def _adaptive_bins(x: Value, axis: int, count: Dim) -> tuple[Value, Value, Value]:
    """The indices [count, longest] of each bin, a short one repeating its last; which are not repeats; their number."""
    size, index = x.shape[axis], ir.iota(count)[:, None]
    start, stop = index * size // count, ((index + 1) * size + (count - 1)) // count
    members = start + ir.iota(dims.ceildiv(size, count) + 1)
    return ir.minimum(members, stop - 1), members < stop, stop - start


@reads("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(x: Value, output_size: Sequence[Dim]) -> Value:
    wanted = dict(enumerate(output_size, x.rank - len(output_size)))
    y = ReduceMean(whole, keep_dims=True)(x) if (whole := tuple(a for a, size in wanted.items() if size == 1)) else x
    for axis, count in wanted.items():
        if count != y.shape[axis]:
            members, counted, sizes = _adaptive_bins(y, axis, count)
            gathered = ir.take(as_float(y).moveaxis(axis, -1), members, y.rank - 1)
            y = (ir.where(counted, gathered, 0).sum(-1) / sizes[:, 0].astype(gathered.dtype)).moveaxis(-1, axis)
    return y


@reads("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Value, output_size: Sequence[Dim]) -> tuple[Value, Value]:
    first = x.rank - len(output_size)
    area = dims.product(x.shape[first:])
    values, places = x, ir.iota(area).reshape(*x.shape[first:]).broadcast_to(x.shape)
    for axis, count in reversed(list(enumerate(output_size, first))):
        members, places = (ir.take(y, _adaptive_bins(x, axis, count)[0], axis) for y in (values, places))
        found = ir.equal(members, members.max(axis + 1, keep_dims=True)) | ~ir.equal(members, members)
        values, places = members.max(axis + 1), ir.where(found, places, area).min(axis + 1)
    return values, places


for _count in (1, 2, 3):
    rows(
        {
            f"conv{_count}d conv{_count}d.padding": _batched(_count, _conv),
            f"conv_transpose{_count}d" + ".input" * (_count > 1): _batched(_count, _conv_transpose),
            f"max_pool{_count}d max_pool{_count}d_with_indices": _batched(_count, _max_pool),
            f"avg_pool{_count}d": _batched(_count, _average_pool),
        }
    )


def _scaled(size: Dim, factor: float) -> Dim:
    fraction = Fraction(factor)
    if fraction.denominator <= 1024:
        return size * fraction.numerator // fraction.denominator
    return ir.size_of(ir.constant(size, ir.F64) * factor)


def _new_sizes(x: Value, output_size: Sequence[Dim] | None, factors: Sequence[float] | None) -> tuple[Dim, ...]:
    return tuple(output_size or map(_scaled, x.shape[2:], factors or ()))


def _nearest(offset: float, x: Value, output_size: Sequence[Dim] | None, factors: Sequence[float] | None) -> Value:
    """Which pixel is nearest turns on PyTorch's float32 arithmetic, unless the factor is whole."""
    sizes = _new_sizes(x, output_size, factors)
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if all(isinstance(dims.divide_exactly(new, old), int) for old, new in pairs) and all(
        f % 1 == 0 for f in factors or ()
    ):
        return Resize(tuple(range(2, x.rank)), sizes, "nearest", "asymmetric", "floor")(x)
    for at, (old, new) in enumerate(pairs):
        step = ir.constant(1 / factors[at], ir.F32) if factors else ir.constant(old, ir.F32) / new
        x = ir.take(x, ir.minimum(((ir.iota(new).astype(ir.F32) + offset) * step).astype(ir.I64), old - 1), at + 2)
    return x


def _interpolate(
    op: Resize, x: Value, output_size: Sequence[Dim] | None, align_corners: bool, factors: Sequence[float] | None
) -> Value:
    op = op.replace(axes=tuple(range(2, x.rank)), sizes=_new_sizes(x, output_size, factors))
    if align_corners and op.antialias:
        raise UnsupportedError("antialiasing with align_corners is not supported")
    if align_corners:
        return op.replace(coordinates="align_corners")(x)
    if not factors:
        return op(x)

    def scale(factor: float, old: Dim, new: Dim) -> Value:
        """All but plain cubic resizing copy an axis whose factor is too small to change its size."""
        given, may_copy = ir.constant(factor, ir.F32), 1 < factor < 2 and (op.mode == "linear" or op.antialias)
        return ir.where(ir.equal(ir.constant(old), new), 1, given) if may_copy else given

    return op(x, ir.stack(list(map(scale, factors, x.shape[2:], op.sizes))))


@reads("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Value:
    mode: Any = ("linear", "nearest", "cubic")[interpolation_mode]
    padding: Any = ("zeros", "border", "reflection")[padding_mode]
    return GridSample(mode, padding, align_corners)(x, grid)


def _fold(
    x: Value, output_size: Sequence[Dim], kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    return Col2Im(
        tuple(output_size), _each(kernel_size, 2), _each(stride, 2), _each(dilation, 2), _both_ends(padding, 2)
    )(x)


_LINEAR, _CUBIC = Resize((), (), "linear"), Resize((), (), "cubic")
_SMOOTH = {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}

_RESIZES: dict[str, Row] = {
    **{f"upsample_nearest{count}d": functools.partial(_nearest, 0) for count in "123"},
    **{f"_upsample_nearest_exact{count}d": functools.partial(_nearest, 0.5) for count in "123"},
    **dict.fromkeys(
        ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), functools.partial(_interpolate, _LINEAR)
    ),
    "upsample_bicubic2d": functools.partial(_interpolate, _CUBIC),
    "_upsample_bilinear2d_aa": functools.partial(_interpolate, _LINEAR.replace(**_SMOOTH)),
    "_upsample_bicubic2d_aa": functools.partial(_interpolate, _CUBIC.replace(**_SMOOTH)),
}


def _with_loose_factors(resize: Row, settings: int) -> Row:
    """The overload that takes each factor as an argument of its own."""
    return lambda *args: resize(*args[:settings], args[settings:] if all(args[settings:]) else None)


rows({f"{name}.vec": resize for name, resize in _RESIZES.items()})
rows({name: _with_loose_factors(resize, 2 if "nearest" in name else 3) for name, resize in _RESIZES.items()})
rows(
    {
        "affine_grid_generator": lambda theta, size, align_corners: AffineGrid(tuple(size[2:]), align_corners)(theta),
        "pixel_shuffle": _batched(2, lambda x, upscale_factor: DepthToSpace(upscale_factor, "CRD")(x)),
        "pixel_unshuffle": _batched(2, lambda x, downscale_factor: SpaceToDepth(downscale_factor, "CRD")(x)),
        "col2im": _batched(1, _fold),
    }
)
