"""Operators that read or write at positions given by data, and those that sort."""

import numpy as np

from netkiln import ir
from netkiln.formats import lowerings
from netkiln.formats.nnef.emitter import Code, Emitter, Spelling
from netkiln.formats.nnef.rows.elementwise import EXACT_IN_FLOAT
from netkiln.formats.nnef.table import BOTH, KHRONOS, TRACT, Site, add_row, lowers, on, reads, writes
from netkiln.formats.nnef.values import one_type
from netkiln.formats.table import Attr, Row
from netkiln.ir import F32, I32, I64, Dim, Value
from netkiln.ops import indexing, ranking, shapes
from netkiln.ops.detection import NonMaxSuppression

_COMBINERS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}
_REDUCTION = Attr("combiner", "none", _COMBINERS)

add_row(Row("gather", ir.Gather, axis=Attr("axis", 0)), "input indices")
add_row(Row("tract_core_gather_elements", indexing.GatherElements, axis=Attr("axis")), "input indices")
add_row(Row("tract_core_gather_nd", indexing.GatherND, batch_dims=Attr("batch_dims")), "input indices")
add_row(Row("tract_core_scatter_nd", indexing.ScatterND, reduction=_REDUCTION), "input indices updates")
add_row(
    Row("tract_core_scatter_elements", indexing.ScatterElements, axis=Attr("axis"), reduction=_REDUCTION),
    "input indices updates",
)
add_row(Row("tract_core_trilu", shapes.Trilu, upper=Attr("upper")), "input k")


@reads()
def tract_core_gather(input: Value, indices: Value, axis: int, datum_type: str = "") -> Value:
    return ir.take(input, indices if indices.dtype in ir.INTEGERS else indices.astype(I64), input.axis(axis))


@writes(TRACT, ir.Gather)
def _write_gather(out: Emitter, op: ir.Gather, x: Value, indices: Value) -> Spelling:
    return out.call("tract_core_gather", x, indices, axis=x.axis(op.axis))


@writes(KHRONOS, ir.Gather, when=lambda node: int(node.operands[0].shape[node.op.axis]) <= EXACT_IN_FLOAT)
def _write_standard_gather(out: Emitter, op: ir.Gather, x: Value, indices: Value) -> Spelling:
    """The standard has no negative indices, and no arithmetic on integers."""
    rows: Spelling = indices
    if not indices.is_constant or (indices.constant() < 0).any():
        signed = out.assign(out.cast(indices, F32))
        wrapped = out.call("add", signed, float(x.shape[op.axis]))
        rows = out.cast(out.call("select", out.call("lt", signed, 0.0), wrapped, signed), I32)
    return out.call("gather", x, rows, axis=x.axis(op.axis))


lowers(BOTH, ir.Window)(lowerings.window_by_gathering)


@writes(TRACT, ir.Scatter)
def _write_scatter(out: Emitter, op: ir.Scatter, x: Value, indices: Value, updates: Value) -> Spelling:
    rows = out.call("unsqueeze", indices, axes=[1])
    return out.call("tract_core_scatter_nd", x, rows, updates, reduction=_REDUCTION.write(op))


@reads()
def tract_core_one_hot(input: Value, axis: int, dim: Dim, value_off: object = 0.0, value_on: object = 1.0) -> Value:
    return indexing.OneHot(dim, axis)(input.astype(I64), *one_type(value_off, value_on))


@reads()
def tract_onnx_non_zero(site: Site, input: Value, count_symbol: str = "") -> Value:
    coordinates = indexing.NonZero()(input)
    site.symbols[count_symbol] = coordinates.shape[1]
    return coordinates


@reads()
def tract_onnx_non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value,
    iou_threshold: Value,
    score_threshold: Value | None = None,
    center_point_box: bool = False,
) -> Value:
    """Unlike ONNX, tract takes a limit of 0 for none."""
    limit = max_output_boxes_per_class.reshape().astype(I64)
    thresholds = (x.reshape().astype(boxes.dtype) for x in (iou_threshold, score_threshold) if x is not None)
    limit = ir.where(ir.equal(limit, 0), boxes.shape[1], limit)
    return NonMaxSuppression(center_point_box)(boxes, scores, limit, *thresholds)


@reads()
def tract_core_topk(input: Value, k: Dim, axis: int, largest: bool) -> tuple[Value, ...]:
    return ranking.TopK(k, input.axis(axis), largest).apply(input)


@writes(TRACT, ir.Sort, when=on(ir.NUMBERS))
def _write_sort(out: Emitter, op: ir.Sort, x: Value) -> Spelling:
    ranks = out.call("tract_core_topk", x, k=x.shape[op.axis], axis=x.axis(op.axis), largest=op.descending)
    out.assign(ranks, out.fresh("sorted"), order := out.fresh("order"))
    return Code(order)


@lowers(TRACT, ir.Sort)
def _sort_bools(op: ir.Sort, x: Value) -> Value | None:
    return op(x.astype(I32)) if x.dtype == ir.BOOL else None


@lowers(BOTH, ir.Primitive)
def _evaluated(op: ir.Primitive, *inputs: Value) -> Value | None:
    """What NNEF cannot compute may still be stored, if it is constant."""
    if op.evaluate is None or op.symbols or op.has_effect or not all(x.is_constant for x in inputs):
        return None
    with np.errstate(all="ignore"):
        result = op.evaluate(*(x.constant() for x in inputs))
    return ir.constant(result) if isinstance(result, np.ndarray) else None
