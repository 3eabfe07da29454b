"""Einsum, determinants, sorting and losses."""

from collections.abc import Sequence

from netkiln import ir
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.table import Attr, Row, Source, flag, one_of, reads, rows, writes
from netkiln.ir import Value
from netkiln.ops.linalg import Det, Einsum
from netkiln.ops.losses import NegativeLogLikelihood
from netkiln.ops.normalization import LogSoftmax
from netkiln.ops.ranking import TopK, Unique

_LIKELIHOOD = Row(
    "NegativeLogLikelihoodLoss",
    NegativeLogLikelihood,
    since=12,
    reduction=one_of("reduction", "mean", "none", "sum"),
    ignore_index=Attr("ignored", None),
)

rows(
    Row("Einsum", Einsum, since=12, equation=Attr("equation")),
    Row("Det", Det, since=11),
    Row("Unique", Unique, since=11, axis=Attr("axis", None), sorted=flag("sorted", 1)),
    _LIKELIHOOD,
)


@reads("SoftmaxCrossEntropyLoss", since=12)
def _read_cross_entropy(node: Source, scores: Value, targets: Value, weights: Value | None = None) -> Sequence[Value]:
    log_probabilities = LogSoftmax((1,))(scores)
    return _LIKELIHOOD.read(node.attributes)(log_probabilities, targets, weights), log_probabilities


@reads("TopK")
def _read_top_k(node: Source, x: Value, k: Value | None = None) -> Sequence[Value]:
    count = node.attr("k") if k is None else ir.size_of(k)
    return TopK(count, x.axis(node.attr("axis", -1)), bool(node.attr("largest", 1))).apply(x)


@writes(TopK)
def _write_top_k(out: Emitter, op: TopK, x: Value) -> Sequence[str]:
    return out.ops("TopK", 2, x, out.dims([op.k]), axis=op.axis, largest=int(op.largest))
