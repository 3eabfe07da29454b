"""Sampling, regions of interest, and rearranging images."""

from typing import Any

import numpy as np

from netkiln import ir
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.rows.convolution import stated_geometry
from netkiln.formats.onnx.rows.shapes import flat_pads
from netkiln.formats.onnx.table import Attr, Row, Source, flag, one_of, reads, rows, writes
from netkiln.ir import Value
from netkiln.ops.detection import MaxRoiPool, NonMaxSuppression, RoiAlign
from netkiln.ops.sampling import AffineGrid, DeformConv, GridSample
from netkiln.ops.shapes import sizes_in
from netkiln.ops.spatial import Col2Im, DepthToSpace, MaxUnpool, ReverseSequence, SpaceToDepth

_BLOCKS: dict[str, Any] = {"blocksize": Attr("block"), "mode": one_of("mode", "DCR", "CRD")}
_GRID: dict[str, Any] = {
    "padding_mode": one_of("padding", "zeros", "border", "reflection"),
    "align_corners": flag("align_corners"),
}
_REGIONS: dict[str, Any] = {
    "mode": one_of("mode", "avg", "max"),
    "output_height": Attr("height", 1),
    "output_width": Attr("width", 1),
    "sampling_ratio": Attr("sampling_ratio", 0),
    "spatial_scale": Attr("spatial_scale", 1.0),
}

rows(
    Row("DepthToSpace", DepthToSpace, **_BLOCKS),
    Row("SpaceToDepth", SpaceToDepth, until=27, blocksize=Attr("block")),
    Row("SpaceToDepth", SpaceToDepth, since=28, **_BLOCKS),
    Row(
        "ReverseSequence",
        ReverseSequence,
        since=10,
        time_axis=one_of("time_axis", 0, 1),
        batch_axis=one_of("batch_axis", 1, 0),
    ),
    Row("GridSample", GridSample, since=20, mode=one_of("mode", "linear", "nearest", "cubic"), **_GRID),
    Row("RoiAlign", RoiAlign, since=10, until=15, fixed={"half_pixel": False}, **_REGIONS),
    Row(
        "RoiAlign",
        RoiAlign,
        since=16,
        coordinate_transformation_mode=Attr(
            "half_pixel", "half_pixel", {"half_pixel": True, "output_half_pixel": False}
        ),
        **_REGIONS,
    ),
)

_PLANAR_GRID = Row(
    "GridSample",
    GridSample,
    mode=Attr("mode", "bilinear", {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}),
    **_GRID,
)


@reads("GridSample", since=16, until=19)
def _read_planar_grid_sample(node: Source, x: Value, grid: Value) -> Value:
    return _PLANAR_GRID.read(node.attributes)(x, grid)


@writes(GridSample, since=16, until=19, when=lambda node: node.output.rank == 4)
def _write_planar_grid_sample(out: Emitter, op: GridSample, x: Value, grid: Value) -> str:
    return out.op("GridSample", x, grid, **_PLANAR_GRID.write(op) or {})


@reads("AffineGrid", since=20)
def _read_affine_grid(node: Source, theta: Value, size: Value) -> Value:
    return AffineGrid(sizes_in(size)[2:], bool(node.attr("align_corners", 0)))(theta)


@reads("MaxRoiPool")
def _read_max_roi_pool(node: Source, x: Value, regions: Value) -> Value:
    height, width = node.attr("pooled_shape")
    return MaxRoiPool(height, width, node.attr("spatial_scale", 1.0))(x, regions)


@writes(MaxRoiPool)
def _write_max_roi_pool(out: Emitter, op: MaxRoiPool, x: Value, regions: Value) -> str:
    return out.op("MaxRoiPool", x, regions, pooled_shape=[op.height, op.width], spatial_scale=op.spatial_scale)


@reads("NonMaxSuppression", since=10)
def _read_non_max_suppression(
    node: Source,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
) -> Value:
    most, threshold, least = (None if x is None else x.reshape() for x in (limit, overlap, least_score))
    op = NonMaxSuppression(bool(node.choice("center_point_box", 0, 1)))
    return op(boxes, scores, np.int64(0) if most is None else most, 0.0 if threshold is None else threshold, least)


@writes(NonMaxSuppression)
def _write_non_max_suppression(out: Emitter, op: NonMaxSuppression, *inputs: Value | None) -> str:
    return out.op("NonMaxSuppression", *inputs, center_point_box=int(op.centred))


def _geometry_attributes(op: DeformConv | Col2Im) -> dict[str, Any]:
    return {"strides": op.strides, "dilations": op.dilations, "pads": flat_pads(op.pads)}


@reads("DeformConv", since=19)
def _read_deform_conv(
    node: Source, x: Value, w: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    op = DeformConv(*stated_geometry(node, x.rank - 2), node.attr("group", 1), node.attr("offset_group", 1))
    return op(x, w, offsets, bias, mask)


@writes(DeformConv, since=19, when=lambda node: not node.op.symbols)
def _write_deform_conv(out: Emitter, op: DeformConv, *inputs: Value | None) -> str:
    return out.op("DeformConv", *inputs, group=op.groups, offset_group=op.offset_groups, **_geometry_attributes(op))


@reads("Col2Im", since=18)
def _read_col2im(node: Source, x: Value, sizes: Value, window: Value) -> Value:
    return Col2Im(sizes_in(sizes), sizes_in(window), *stated_geometry(node, int(sizes.size)))(x)


@writes(Col2Im, since=18, when=lambda node: not ir.symbols_of(sum(node.op.attributes()["pads"], ())))
def _write_col2im(out: Emitter, op: Col2Im, x: Value) -> str:
    return out.op("Col2Im", x, out.dims(op.sizes), out.dims(op.window), **_geometry_attributes(op))


@reads("MaxUnpool", since=9)
def _read_max_unpool(node: Source, x: Value, indices: Value, shape: Value | None = None) -> Value:
    if shape is not None:
        return MaxUnpool(sizes_in(shape))(x, indices)
    strides, _, pads = stated_geometry(node, x.rank - 2)
    settings = zip(x.shape[2:], strides, node.attr("kernel_shape"), pads, strict=True)
    sizes = ((size - 1) * stride + window - sum(pair) for size, stride, window, pair in settings)
    return MaxUnpool((*x.shape[:2], *sizes))(x, indices)
