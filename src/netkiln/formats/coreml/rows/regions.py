"""Cropping by boxes, and choosing among them."""

from __future__ import annotations

import math

import numpy as np

from netkiln import ir
from netkiln.formats.coreml.schema import IOS16, IOS17
from netkiln.formats.coreml.table import Values, reads
from netkiln.ir import Value
from netkiln.ops.detection import NonMaxSuppression
from netkiln.ops.indexing import GatherND, ScatterND
from netkiln.ops.sampling import Sample


def _box_positions(start: Value, end: Value, count: int, sampling_mode: str) -> Value:
    """Where each box is sampled along one axis: [boxes, count]."""
    index, extent = ir.iota(count).astype(ir.F32), end - start
    offsets = {
        "strict_align_corners": index / max(count - 1, 1) * extent,
        "align_corners": (index / (count - 1) if count > 1 else index + 0.5) * extent,
        "default": index * (extent + 1) / count,
        "offset_corners": (index + 0.5) * ir.maximum(extent, 1) / count,
        "unalign_corners": (index + 0.5) * (extent + 1) / count - 0.5,
    }
    return ir.minimum(ir.maximum(start + offsets[sampling_mode], ir.minimum(start, end)), ir.maximum(start, end))


@reads("crop_resize", since=IOS17)
def _crop_resize(
    x: Value,
    boxes: Value,
    box_indices: Value | None = None,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "corners_height_first",
    sampling_mode: str = "default",
    pad_value: float = 0.0,
) -> Value:
    form, first_axis, _ = box_coordinate_mode.rsplit("_", 2)
    boxes = boxes.astype(ir.F32).reshape(boxes.shape[0], 2, 2)[..., :: {"height": 1, "width": -1}[first_axis]]
    first, second, last = boxes[:, 0], boxes[:, 1], (ir.dims_value(x.shape[2:]) - 1).astype(ir.F32)
    corners = {"corners": (first, second), "center_size": (first - second / 2, first + second / 2)}[form]
    start, end = (corner * spatial_scale * (last if normalized_coordinates else 1) for corner in corners)
    rows = _box_positions(start[:, :1], end[:, :1], target_height, sampling_mode)[:, :, None]
    columns = _box_positions(start[:, 1:], end[:, 1:], target_width, sampling_mode)[:, None]
    points = ir.stack([y.broadcast_to((boxes.shape[0], target_height, target_width)) for y in (rows, columns)], -1)
    images = ir.take(x, ir.iota(boxes.shape[0]) if box_indices is None else box_indices)
    inside = ((points >= 0) & (points <= last)).min(-1)
    return ir.where(inside[:, None], Sample("linear", "edge")(images, points), pad_value)


@reads("crop_resize", until=IOS16)
def crop_resize_regions(
    x: Value,
    roi: Value,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "corners_height_first",
    sampling_mode: str = "default",
    pad_value: float = 0.0,
) -> Value:
    """A box of five numbers starts with its image's index; one of four crops every image."""
    count, regions = roi.shape[0], roi.reshape(roi.shape[0], roi.shape[2])
    images = regions[:, :1].astype(ir.I64) if roi.shape[2] == 5 else ir.iota(x.shape[0])[None]
    each = images.shape[1]
    boxes = regions[:, None, -4:].broadcast_to((count, each, 4)).reshape(count * each, 4)
    settings = target_height, target_width, normalized_coordinates, spatial_scale, box_coordinate_mode, sampling_mode
    crops = _crop_resize(x, boxes, images.broadcast_to((count, each)).reshape(count * each), *settings, pad_value)
    return crops.reshape(count, each, *crops.shape[1:])


@reads("non_maximum_suppression", until=IOS16)
def non_maximum_suppression(
    boxes: Value,
    scores: Value,
    iou_threshold: float,
    score_threshold: float,
    max_boxes: int,
    per_class_suppression: bool = False,
) -> Values:
    """Boxes rank by their best class. If none passes, the best stays. The results are padded to `max_boxes`."""
    best = scores.max(-1)
    rivals = best[:, None]
    if per_class_suppression:
        classes = ir.Sort(2, descending=True)(scores)[:, None, :, 0]
        rivals = ir.where(ir.equal(classes, ir.iota(scores.shape[2])[:, None]), rivals, -math.inf)
    picks = NonMaxSuppression(centred=True)(boxes, rivals, np.int64(max_boxes), iou_threshold, score_threshold)
    kept = ScatterND()(ir.full(best.shape, 0, ir.I32), picks[:, ::2], ir.full(picks.shape[:1], 1, ir.I32))
    found = kept.sum(1, keep_dims=True)
    ranked = ir.Sort(1, descending=True)(ir.where((kept > 0) | ir.equal(found, 0), best, -math.inf))
    order = ir.take(ranked, ir.minimum(ir.iota(max_boxes), best.shape[1] - 1), 1)
    count = ir.minimum(ir.maximum(found, 1), max_boxes)
    filled = ir.iota(max_boxes) < count
    chosen = (ir.where(filled[..., None], GatherND(1)(y, order[..., None]), 0) for y in (boxes, scores))
    return [*chosen, ir.where(filled, order, -1), count[:, 0]]


@reads("non_maximum_suppression", since=IOS17)
def _suppression_with_boxes_last(
    boxes: Value, scores: Value, iou_threshold: float, max_boxes: int, per_class_suppression: bool = False
) -> Values:
    turned = boxes.swapaxes(1, 2), scores.swapaxes(1, 2)
    boxes, scores, order, _ = non_maximum_suppression(
        *turned, iou_threshold, -math.inf, max_boxes, per_class_suppression
    )
    return boxes.swapaxes(1, 2), scores.swapaxes(1, 2), order
