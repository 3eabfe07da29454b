"""Products, norms, attention and recurrent layers, which stay whole for the compiler's own kernels."""

import math
import operator
from collections.abc import Sequence

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.torch.table import Row, reads, rows
from netkiln.ir import Dim, Value, dims
from netkiln.ops.arithmetic import Rsqrt
from netkiln.ops.attention import Attention
from netkiln.ops.linalg import Det, Einsum
from netkiln.ops.normalization import BatchNorm, GroupNorm, LayerNorm, RmsNorm, moments
from netkiln.ops.recurrent import Gru, Lstm, Recurrent, Rnn


@reads("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = x @ weight.transpose()
    return y if bias is None else y + bias


@reads("addmm baddbmm addmv")
def _add_product(bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    y = a @ b if alpha == 1 else (a @ b) * alpha
    return y if beta == 0 else y + (bias if beta == 1 else bias * beta)


@reads("einsum", view=True)
def _einsum(equation: str, tensors: Sequence[Value], path: Sequence[int] | None = None) -> Value:
    return Einsum(equation)(*tensors)


rows({"mm bmm matmul mv dot": operator.matmul, "linalg_det": Det()})


def _like(x: Value, *parameters: Value | None) -> list[Value | None]:
    return [None if parameter is None else parameter.astype(x.dtype) for parameter in parameters]


def _last_axes(x: Value, normalized_shape: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(range(x.rank - len(normalized_shape), x.rank))


def _statistics(x: Value, axes: tuple[int, ...], eps: float) -> tuple[Value, Value]:
    mean, variance = moments(x.astype(ir.dtypes.working_type(x.dtype)), axes)
    return mean, Rsqrt()(variance + eps)


@reads("layer_norm")
def _layer_norm(
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return LayerNorm(_last_axes(x, normalized_shape), eps)(x, *_like(x, weight, bias))


@reads("native_layer_norm")
def _native_layer_norm(
    x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> Sequence[Value]:
    return _layer_norm(x, shape, weight, bias, eps), *_statistics(x, _last_axes(x, shape), eps)


@reads("rms_norm")
def _rms_norm(
    x: Value, normalized_shape: Sequence[Dim], weight: Value | None = None, eps: float | None = None
) -> Value:
    eps = float(ir.dtypes.facts_of(ir.dtypes.working_type(x.dtype)).eps) if eps is None else eps
    return RmsNorm(_last_axes(x, normalized_shape), eps)(x, *_like(x, weight))


@reads("group_norm")
def _group_norm(
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    return GroupNorm(num_groups, eps)(x, *_like(x, weight, bias))


@reads("native_group_norm")
def _native_group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: Dim, channels: Dim, area: Dim, group: int, eps: float
) -> Sequence[Value]:
    statistics = _statistics(x.reshape(batch, group, channels // group * area), (2,), eps)
    return _group_norm(x, group, weight, bias, eps), *(y.squeeze(2) for y in statistics)


@reads("batch_norm native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Value:
    """Only the first result; the others serve the gradient."""
    if training and mean is not None:
        raise UnsupportedError("it updates its statistics; export the model after eval()")
    if training:
        mean, variance = moments(x.astype(ir.dtypes.working_type(x.dtype)), (0, *range(2, x.rank)))
    affine = (
        ir.full(x.shape[1:2], fill, x.dtype) if given is None else given for given, fill in ((weight, 1), (bias, 0))
    )
    return BatchNorm(eps)(x, *affine, mean, variance)


@reads("instance_norm")
def _instance_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    own: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Value:
    if own:
        return _group_norm(x, int(x.shape[1]), weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@reads("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, momentum: float, eps: float
) -> Value:
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@reads("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> Value:
    return _batch_norm(x, weight, bias, None, None, training, momentum, eps)


@reads("scaled_dot_product_attention")
def _attention(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise UnsupportedError("attention with dropout is not supported; export the model after eval()")
    rank = max(q.rank, k.rank, v.rank)
    q, k, v = (x.unsqueeze(*range(max(rank, 4) - x.rank)) for x in (q, k, v))
    *batch, heads = ir.broadcast_shapes(
        q.shape[:-2], *((*x.shape[:-3], 1 if enable_gqa else x.shape[-3]) for x in (k, v))
    )

    def flat(x: Value, *tail: Dim) -> Value:
        return x.broadcast_to((*batch, *tail)).reshape(dims.product(batch), *tail)

    mask = None if attn_mask is None else attn_mask.unsqueeze(*range(q.rank - attn_mask.rank))
    if mask is not None:
        mask = (mask if mask.rank == 4 else flat(mask, *mask.shape[-3:])).astype(
            ir.BOOL if mask.dtype == ir.BOOL else q.dtype
        )
    scale = 1 / math.sqrt(int(q.shape[-1])) if scale is None else scale
    op = Attention(scale, 0 if is_causal else None, masked_rows="nan" if mask is None else "zero")
    (shared,) = ir.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
    y = op(flat(q, heads, *q.shape[-2:]), flat(k, shared, *k.shape[-2:]), flat(v, shared, *v.shape[-2:]), mask)
    return y.reshape(*(*batch, *y.shape[1:])[-rank:])


def _direction(op: Recurrent, x: Value, parameters: Sequence[Value], states: Sequence[Value]) -> Sequence[Value]:
    """One direction of one layer, whose gates PyTorch keeps in another order."""
    order = {Lstm: [0, 3, 1, 2], Gru: [1, 0, 2]}.get(type(op), [0])
    size = parameters[1].shape[1]
    w, r, *biases = (ir.concat([p[gate * size : (gate + 1) * size] for gate in order]) for p in parameters)
    if not biases:
        return op.apply(x, w, r, None, None, *states)
    if isinstance(op, Gru):
        return op.apply(
            x, w, r, biases[0] + ir.pad(biases[1][: 2 * size], [(0, size)]), None, *states, biases[1][2 * size :]
        )
    return op.apply(x, w, r, biases[0] + biases[1], None, *states)


def _recurrent(op: Recurrent) -> Row:
    def row(
        x: Value,
        hx: Value | Sequence[Value],
        params: Sequence[Value],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Sequence[Value]:
        directions, count = 1 + bidirectional, 4 if has_biases else 2
        if len(params) != layers * directions * count or (train and dropout):
            raise UnsupportedError("projections and dropout in a recurrent layer are not supported")
        x, first, last = x.swapaxes(0, 1) if batch_first else x, [hx] if isinstance(hx, Value) else hx, []
        for layer in range(layers):
            results = [
                _direction(
                    op.replace(reverse=at % directions == 1),
                    x,
                    params[at * count : (at + 1) * count],
                    [state[at] for state in first],
                )
                for at in range(layer * directions, (layer + 1) * directions)
            ]
            x = ir.concat([steps for steps, *_ in results], 2)
            last += [states for _, *states in results]
        return x.swapaxes(0, 1) if batch_first else x, *map(ir.stack, zip(*last, strict=True))

    return row


rows(
    {
        "lstm.input": _recurrent(Lstm()),
        "gru.input": _recurrent(Gru(reset_after=True)),
        "rnn_tanh.input": _recurrent(Rnn()),
        "rnn_relu.input": _recurrent(Rnn(activations=(("relu", 0.0, 0.0),))),
    }
)
