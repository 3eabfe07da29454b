"""Matrix products, attention, Fourier transforms and the recurrent cells."""

import math

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.lowerings import contraction_by_matrices
from netkiln.formats.nnef.emitter import Emitter, Spelling
from netkiln.formats.nnef.rows.elementwise import tract_type
from netkiln.formats.nnef.table import BOTH, KHRONOS, TRACT, lowers, reads, writes
from netkiln.formats.nnef.values import aligned, one_type, trimmed
from netkiln.ir import BOOL, F32, Value
from netkiln.ops import shapes
from netkiln.ops.activations import Sigmoid
from netkiln.ops.attention import Attention
from netkiln.ops.linalg import Einsum
from netkiln.ops.normalization import Softmax
from netkiln.ops.signal import Dft, Stft


@reads()
def matmul(A: Value, B: Value, transposeA: bool = False, transposeB: bool = False) -> Value:
    if A.rank != B.rank or A.rank < 2:
        raise ModelError(f"{A.type} and {B.type} need one rank, of 2 or more")
    a, b = trimmed(one_type(A, B), least=2)
    return (a.swapaxes(-1, -2) if transposeA else a) @ (b.swapaxes(-1, -2) if transposeB else b)


@reads()
def linear(input: Value, filter: Value, bias: object = 0.0) -> Value:
    return ir.Add()(*aligned(*one_type(matmul(input, filter, transposeB=True), bias)))


@writes(TRACT, ir.MatMul, when=lambda node: min(x.rank for x in node.operands) > 1 and node.output.dtype != ir.F16)
# Khronos' interpreter does not broadcast the batch.
@writes(KHRONOS, ir.MatMul, when=lambda node: node.output.dtype == F32 and _has_one_batch(*node.operands))
def _write_matmul(out: Emitter, op: ir.MatMul, a: Value, b: Value) -> Spelling:
    rank = max(a.rank, b.rank)
    return out.call("matmul", out.lifted(a, rank), out.lifted(b, rank))


def _has_one_batch(a: Value, b: Value) -> bool:
    return a.rank == b.rank > 1 and a.shape[:-2] == b.shape[:-2]


@lowers(BOTH, ir.MatMul)
def _sum_in_single_precision(op: ir.MatMul, a: Value, b: Value) -> Value | None:
    return op(a.astype(F32), b.astype(F32)).astype(a.dtype) if a.dtype in ir.NARROW_FLOATS else None


lowers(TRACT, ir.Contract)(lambda op, a, b: contraction_by_matrices(op, a, b) if a.dtype in TRACT.types else None)
lowers(KHRONOS, ir.Contract)(lambda op, a, b: contraction_by_matrices(op, a, b) if a.dtype == F32 else None)


@reads("tract_core_einsum")
def einsum(inputs: list[Value], expr: str, acc: str, output: str = "") -> Value:
    """A result's letter that no input has is a new axis of size 1."""
    terms, arrow, result = expr.partition("->")
    equation = terms + arrow + "".join(letter for letter in result if letter in terms)
    product = Einsum(equation)(*(x.astype(tract_type(acc)) for x in inputs))
    return product.unsqueeze(*(axis for axis, letter in enumerate(result) if letter not in terms))


@reads()
def tract_transformers_sdpa(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    scale: float | None = None,
    datum_type: str = "",
    acc_datum_type: str = "",
    is_causal: bool = False,
) -> Value:
    """A causal mask replaces the given one, and lines the last query up with the last key."""
    if mask is not None:
        mask = (mask if mask.dtype == BOOL else mask.astype(q.dtype)).unsqueeze(*range(q.rank - mask.rank))
    op = Attention(
        int(k.shape[-1]) ** -0.5 if scale is None else scale, k.shape[-2] - q.shape[-2] if is_causal else None
    )
    heads = [] if q.rank == 4 else [1]
    return op(*(x.unsqueeze(*heads) for x in (q, k, v, None if is_causal else mask) if x is not None)).squeeze(*heads)


@reads()
def tract_transformers_scaled_masked_softmax(
    input: Value, mask: Value, scale: float, post_softmax_mask: bool = False
) -> Value:
    scores = (
        ir.where(mask, input * scale, -math.inf) if mask.dtype == BOOL else input * scale + mask.astype(input.dtype)
    )
    weights = Softmax(scores.axes(-1))(scores)
    return ir.where(mask, weights, 0) if post_softmax_mask else weights


@reads()
def tract_transformers_apply_rope(input: Value, cos: Value, sin: Value) -> Value:
    half = input.shape[-1] // 2
    return input * cos + ir.concat([-input[..., half:], input[..., :half]], input.rank - 1) * sin


@reads()
def tract_core_fft(input: Value, axis: int, inverse: bool) -> Value:
    """The inverse is not divided by the length."""
    length = input.shape[input.axis(axis)]
    return Dft(input.axis(axis), length, inverse)(input) * (length if inverse else 1)


@reads()
def tract_core_stft(input: Value, axis: int, frame: int, stride: int, window: Value | None = None) -> Value:
    """The frames and their bins take the place of the axis. A short window lies in the middle of a frame."""
    axis = input.axis(axis)
    if window is not None:
        spare = frame - window.size
        window = ir.pad(window.astype(input.dtype), [(spare // 2, spare - spare // 2)])
    return (
        Stft(frame, stride, onesided=False)(input.moveaxis(axis, -2), window).moveaxis(-3, axis).moveaxis(-2, axis + 1)
    )


def _gates(x: Value, count: int, state: Value, hidden: int) -> list[Value]:
    return shapes.split(x.reshape(*state.shape[:-1], count * hidden), [hidden] * count, -1)


@reads()
def tract_core_lstm_epilogue(preact: Value, c_prev: Value, hidden: int) -> tuple[Value, Value]:
    enter, leave, forget, candidate = _gates(preact, 4, c_prev, hidden)
    cell = Sigmoid()(forget) * c_prev + Sigmoid()(enter) * ir.tanh(candidate)
    return Sigmoid()(leave) * ir.tanh(cell), cell


@reads()
def tract_core_gru_epilogue(xh: Value, rh: Value, h_prev: Value, hidden: int) -> Value:
    update, reset, new = zip(_gates(xh, 3, h_prev, hidden), _gates(rh, 3, h_prev, hidden), strict=True)
    candidate = ir.tanh(new[0] + Sigmoid()(ir.Add()(*reset)) * new[1])
    return candidate + Sigmoid()(ir.Add()(*update)) * (h_prev - candidate)
