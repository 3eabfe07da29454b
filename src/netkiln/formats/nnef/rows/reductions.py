"""Reductions, softmax and the norms."""

from collections.abc import Callable, Sequence
from functools import partial

from netkiln import ir
from netkiln.formats import lowerings
from netkiln.formats.nnef.emitter import Call, Emitter, Spelling
from netkiln.formats.nnef.rows.windows import box
from netkiln.formats.nnef.table import BOTH, KHRONOS, TRACT, add_row, lowers, on, reads, writes
from netkiln.formats.nnef.values import aligned, one_type
from netkiln.formats.table import Attr, Row
from netkiln.ir import BOOL, F32, Value, dims
from netkiln.ops import normalization
from netkiln.ops.reductions import ArgExtreme, ArgMax, ArgMin, Cumulative, ReduceMean

_REDUCTIONS = {"sum": "sum_reduce", "max": "max_reduce", "min": "min_reduce", "prod": "tract_core_product_reduce"}
_BOOL_REDUCTIONS = {"max": "any_reduce", "min": "all_reduce"}


def _reads_reduction(name: str, reduce: Callable[[Value, tuple[int, ...]], Value]) -> None:
    @reads(name)
    def read(input: Value, axes: list[int]) -> Value:
        return reduce(input, input.axes(axes))


def _extreme_index(op: type[ArgExtreme], last: bool, x: Value, axes: tuple[int, ...]) -> Value:
    """Several axes count as one, in row-major order."""
    if len(axes) == 1:
        return op(axes[0], True, last)(x)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = x.transpose(*kept, *axes).reshape(*(x.shape[at] for at in kept), dims.product(x.shape[at] for at in axes))
    return op(len(kept), False, last)(rows).unsqueeze(*axes)


for _kind, _name in (*_REDUCTIONS.items(), *_BOOL_REDUCTIONS.items()):
    _reads_reduction(_name, partial(lambda kind, x, axes: ir.Reduce(kind, axes, True)(x), _kind))
for _name, _op in (("argmax_reduce", ArgMax), ("argmin_reduce", ArgMin)):
    _reads_reduction(_name, partial(_extreme_index, _op, False))
    _reads_reduction(f"tract_core_{_name}_last", partial(_extreme_index, _op, True))
_reads_reduction("mean_reduce", lambda x, axes: ReduceMean(axes, True)(x))


@reads()
def sum_reduce(input: Value, axes: list[int], normalize: bool = False) -> Value:
    return ReduceMean(input.axes(axes), True)(input) if normalize else input.sum(axes, True)


@reads()
def moments(input: Value, axes: list[int]) -> tuple[Value, Value]:
    return normalization.moments(input, input.axes(axes))


def _reduced(out: Emitter, name: str, x: Value, axes: Sequence[int], keep_dims: bool) -> Call:
    reduced = out.call(name, x, axes=[*x.axes(axes)])
    return reduced if keep_dims else out.call("squeeze", reduced, axes=[*x.axes(axes)])


@writes(TRACT, ir.Reduce, when=on(ir.NUMBERS - {ir.U32}))
@writes(KHRONOS, ir.Reduce, when=lambda node: node.output.dtype == F32 and node.op.kind != "prod")
@writes(KHRONOS, ir.Reduce, when=lambda node: node.output.dtype == BOOL and node.op.kind in _BOOL_REDUCTIONS)
def _write_reduce(out: Emitter, op: ir.Reduce, x: Value) -> Spelling:
    return _reduced(out, (_BOOL_REDUCTIONS if x.dtype == BOOL else _REDUCTIONS)[op.kind], x, op.axes, op.keep_dims)


@lowers(TRACT, ir.Reduce)
def _in_64_bits(op: ir.Reduce, x: Value) -> Value | None:
    """tract does not reduce uint32."""
    return op(x.astype(ir.I64)).astype(x.dtype) if x.dtype == ir.U32 else None


@lowers(TRACT, ir.Reduce, ir.Prefix)
def _on_bools(op: ir.Reduce | ir.Prefix, x: Value) -> Value | None:
    if x.dtype != BOOL:
        return None
    return op.replace(kind="max" if op.kind in ("sum", "max") else "min")(x.astype(ir.I32)) > 0


@writes(BOTH, ReduceMean, when=lambda node: node.output.dtype == F32 and node.op.axes)
def _write_mean(out: Emitter, op: ReduceMean, x: Value) -> Spelling:
    return _reduced(out, "mean_reduce", x, op.axes, op.keep_dims)


@writes(TRACT, ArgMax, ArgMin, when=on(ir.NUMBERS))
@writes(KHRONOS, ArgMax, ArgMin, when=lambda node: node.operands[0].dtype == F32 and not node.op.last)
def _write_extreme_index(out: Emitter, op: ArgExtreme, x: Value) -> Spelling:
    name = f"{op.name.replace('_', '')}_reduce"
    return _reduced(out, f"tract_core_{name}_last" if op.last else name, x, [op.axis], op.keep_dims)


@reads()
def tract_core_cumsum(input: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return Cumulative("sum", input.axis(axis), exclusive, reverse)(input)


@writes(TRACT, ir.Prefix, when=lambda node: node.op.kind == "sum" and node.output.dtype != BOOL)
def _write_cumsum(out: Emitter, op: ir.Prefix, x: Value) -> Spelling:
    return out.call("tract_core_cumsum", x, axis=x.axis(op.axis), exclusive=False, reverse=False)


lowers(TRACT, ir.Prefix)(lowerings.prefix_by_looping)


@reads("softmax", "tract_core_softmax")
def softmax(x: Value, axes: Sequence[int] = (1,), exp: str = "") -> Value:
    return normalization.Softmax(x.axes(axes))(x)


@writes(BOTH, normalization.Softmax, when=lambda node: node.output.dtype == F32 and len(node.op.axes) == 1)
def _write_softmax(out: Emitter, op: normalization.Softmax, x: Value) -> Spelling:
    return out.call("softmax", x, axes=[*x.axes(op.axes)])


@reads()
def tract_core_log_softmax(x: Value, axes: list[int]) -> Value:
    return normalization.LogSoftmax(x.axes(axes))(x)


add_row(
    Row(
        "tract_onnx_lrn",
        normalization.LocalResponseNorm,
        alpha=Attr("alpha", 0.0001),
        beta=Attr("beta", 0.75),
        bias=Attr("bias", 1.0),
        size=Attr("size"),
    ),
    "input",
    TRACT,
    on(frozenset([F32])),
)


@reads("tract_core_rms_norm", "tract_transformers_rms_norm")
def _rms_norm(input: Value, axis: int, eps: float = 1e-6) -> Value:
    return normalization.RmsNorm(input.axes(axis), eps)(input)


@reads()
def batch_normalization(
    input: Value, mean: Value, variance: Value, offset: Value, scale: Value, epsilon: float
) -> Value:
    x, *parameters = one_type(input, scale, offset, mean, variance)
    if x.rank > 1 and all(y.shape[:2] == (1, x.shape[1]) and y.size == x.shape[1] for y in parameters):
        return normalization.BatchNorm(epsilon)(x, *(y.reshape(y.size) for y in parameters))
    x, scale, offset, mean, variance = aligned(x, *parameters)
    return offset + scale * (x - mean) / ir.sqrt(variance + epsilon)


@writes(
    TRACT,
    normalization.BatchNorm,
    when=lambda node: all((x.dtype, x.rank) == (F32, 1) for x in node.operands[1:]) and node.output.dtype == F32,
)
def _write_batch_norm(out: Emitter, op: normalization.BatchNorm, x: Value, *parameters: Value) -> Spelling:
    scale, offset, mean, variance = (out.lifted(y, 2) for y in parameters)
    return out.call("batch_normalization", x, mean, variance, offset, scale, epsilon=op.epsilon)


@reads()
def l1_normalization(input: Value, axes: list[int], bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return input / ir.maximum(abs(input).sum(axes, True) + bias, epsilon)


@reads()
def l2_normalization(input: Value, axes: list[int], bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return input / ir.maximum(ir.sqrt((input * input).sum(axes, True)) + bias, epsilon)


@reads()
def local_response_normalization(
    input: Value, size: list[int], alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0
) -> Value:
    return input / (bias + alpha * box(input * input, size, normalize=True)) ** beta


@reads()
def local_mean_normalization(input: Value, size: list[int]) -> Value:
    return input - box(input, size, normalize=True)


@reads()
def local_variance_normalization(input: Value, size: list[int], bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return input / ir.maximum(ir.sqrt(box(input * input, size, normalize=True)) + bias, epsilon)


@reads()
def local_contrast_normalization(input: Value, size: list[int], bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return local_variance_normalization(local_mean_normalization(input, size), size, bias, epsilon)
