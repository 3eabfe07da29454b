"""Convolutions and pools. A convolution's settings cover the spatial axes, and a pool's cover them all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.lowerings import convolution_with_pads_apart
from netkiln.formats.nnef.emitter import Call, Emitter, Spelling
from netkiln.formats.nnef.rows.shapes import bordered
from netkiln.formats.nnef.table import BOTH, READERS, Operator, Site, chosen, lowers, writes
from netkiln.ir import F32, Dim, Shape, Value, dims
from netkiln.ops import shapes
from netkiln.ops.convolution import Conv, Convolution, ConvTranspose, same_pads, spans, windows
from netkiln.ops.indexing import GatherElements
from netkiln.ops.pooling import AveragePool, MaxPool, MaxPoolIndices, Pool, SumPool
from netkiln.ops.reductions import ArgMax

Steps = Sequence[int]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_SPATIAL_RANK = 3  # the most that Khronos' interpreter runs


class Geometry(NamedTuple):
    window: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: shapes.Pads


@dataclass(frozen=True)
class Sliding:
    """The arguments that all these operators share. Empty ones mean steps of 1, and ceil(size / stride) windows."""

    border: str = "constant"
    padding: Sequence[tuple[Dim, Dim]] = ()
    stride: Steps = ()
    dilation: Steps = ()

    def over(self, sizes: Sequence[Dim], window: Sequence[Dim]) -> Geometry:
        strides, dilations = (tuple(steps or [1] * len(sizes)) for steps in (self.stride, self.dilation))
        if {len(window), len(strides), len(dilations), len(self.padding or sizes)} != {len(sizes)}:
            raise ModelError(f"the window, padding, stride and dilation must each cover {len(sizes)} axes")
        if min((*strides, *dilations), default=1) < 1:
            raise ModelError("a stride or a dilation is not positive")
        pads = self.padding or same_pads(sizes, window, strides, dilations)
        return Geometry(tuple(window), strides, dilations, tuple(pads))

    def reversed(self, sizes: Shape, window: Sequence[Dim], wanted: Sequence[Dim]) -> Geometry:
        """For the operators that spread `sizes` out to `wanted`. The pads crop, as ConvTranspose's do."""
        chosen("border", self.border, {"constant": None, "ignore": None})
        if not self.padding and not wanted:
            wanted = [size * step for size, step in zip(sizes, self.stride or [1] * len(sizes), strict=True)]
        found = self.over(wanted or sizes, window)
        if not wanted:
            return found
        axes = zip(sizes, found.strides, spans(window, found.dilations), found.pads, wanted, strict=True)
        pads = tuple((before, (size - 1) * step + span - before - goal) for size, step, span, (before, _), goal in axes)
        return found._replace(pads=pads)

    def applied(self, x: Value, window: Sequence[Dim], first: int = 0) -> tuple[Value, Geometry]:
        """The data with any border that our operators cannot imply, and what remains to do from the axis `first`."""
        found = self.over(x.shape[first:], window)
        if self.border in ("constant", "ignore"):
            return shapes.crop(x, found.pads), found._replace(pads=shapes.outward(found.pads))
        return bordered(x, found.pads, self.border), found._replace(pads=((0, 0),) * len(window))


_PLAIN = Sliding()


def _slides(function: _Function) -> _Function:
    """Registers an operator whose parameter `sliding` stands for the four of Sliding."""
    plain, shared = Operator.of(function), Operator.of(Sliding).parameters
    items, at = list(plain.parameters.items()), list(plain.parameters).index("sliding")
    start, stop = at + plain.takes_site, at + plain.takes_site + len(shared)
    READERS[function.__name__] = Operator(
        lambda *given: function(*given[:start], Sliding(*given[start:stop]), *given[stop:]),
        dict([*items[:at], *shared.items(), *items[at + 1 :]]),
        plain.takes_site,
    )
    return function


def _negated(pads: shapes.Pads) -> shapes.Pads:
    return tuple((-before, -after) for before, after in pads)


def _biased(op: Conv | ConvTranspose, x: Value, w: Value, bias: Value | None) -> Value:
    x = x if x.dtype in ir.FLOATS else x.astype(ir.I32)
    w = w.astype(x.dtype)
    if bias is None or ir.scalar_of(bias) == 0:
        return op(x, w)
    if x.dtype in ir.FLOATS and bias.dtype not in ir.FLOATS:
        raise ModelError("the bias holds integers, but graph.quant does not say what they stand for")
    return op(x, w, bias.astype(x.dtype).reshape(bias.size).broadcast_to(op.infer(x, w).shape[1:2]))


@_slides
def conv(input: Value, filter: Value, bias: Value | None = None, sliding: Sliding = _PLAIN, groups: int = 1) -> Value:
    x, geometry = sliding.applied(input, filter.shape[2:], first=2)
    return _biased(Conv(*geometry[1:], groups or int(input.shape[1])), x, filter, bias)


def _swapped_channels(w: Value, groups: int) -> Value:
    """Turns [a, b / groups, ...] into [b, a / groups, ...]: from one dialect's deconv filter to the other's."""
    members, rest = w.shape[0] // groups, w.shape[2:]
    return w.reshape(groups, members, *w.shape[1:]).swapaxes(1, 2).reshape(groups * w.shape[1], members, *rest)


@_slides
def deconv(
    site: Site,
    input: Value,
    filter: Value,
    bias: Value | None = None,
    sliding: Sliding = _PLAIN,
    output_shape: Sequence[Dim] = (),
    groups: int = 1,
) -> Value:
    spatial = len(output_shape) == input.rank - 2
    groups = groups or int(output_shape[1] if output_shape and not spatial else input.shape[1])
    geometry = sliding.reversed(input.shape[2:], filter.shape[2:], output_shape if spatial else output_shape[2:])
    w = _swapped_channels(filter, groups) if site.tract else filter
    return _biased(ConvTranspose(*geometry[1:], groups), input, w, bias)


@_slides
def separable_conv(
    input: Value,
    plane_filter: Value,
    point_filter: Value,
    bias: Value | None = None,
    sliding: Sliding = _PLAIN,
    groups: int = 1,
) -> Value:
    return conv(conv(input, plane_filter, None, sliding, 0), point_filter, bias, groups=groups)


@_slides
def separable_deconv(
    site: Site,
    input: Value,
    plane_filter: Value,
    point_filter: Value,
    bias: Value | None = None,
    sliding: Sliding = _PLAIN,
    output_shape: Sequence[Dim] = (),
    groups: int = 1,
) -> Value:
    return deconv(site, deconv(site, input, point_filter, groups=groups), plane_filter, bias, sliding, output_shape, 0)


def _is_plain(node: ir.Node) -> bool:
    """Whether both engines take the node's type, rank and pads."""
    x, pads = node.operands[0], node.op.attributes()["pads"]
    fixed = not ir.symbols_of([x.shape[1], *sum(pads, ()), *(size for w in node.operands[1:] for size in w.shape)])
    return x.dtype == F32 and x.rank <= 2 + _MAX_SPATIAL_RANK and fixed and min(sum(pads, ())) >= 0


def _write_convolution(out: Emitter, name: str, op: Convolution, x: Value, w: object, bias: Value | None) -> Call:
    tensors = [x, w] if bias is None else [x, w, out.lifted(bias, 1 if out.tract else 2)]
    return out.call(
        name, *tensors, padding=[*op.pads], stride=[*op.strides], dilation=[*op.dilations], groups=op.groups
    )


@writes(BOTH, Conv, when=_is_plain)
def _write_conv(out: Emitter, op: Conv, x: Value, w: Value, bias: Value | None = None) -> Spelling:
    return _write_convolution(out, "conv", op, x, w, bias)


@writes(BOTH, ConvTranspose, when=lambda node: _is_plain(node) and node.op.groups == 1)
def _write_deconv(out: Emitter, op: ConvTranspose, x: Value, w: Value, bias: Value | None = None) -> Spelling:
    return _write_convolution(out, "deconv", op, x, out.call("transpose", w, axes=[1, 0]) if out.tract else w, bias)


@lowers(BOTH, Conv, ConvTranspose)
def _with_pads_apart(op: Conv | ConvTranspose, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    spelled = all(isinstance(pad, int) and pad >= 0 for pad in sum(op.pads, ()))
    return None if spelled else convolution_with_pads_apart(op, x, w, bias)


def _pooled(make: Callable[..., Pool], x: Value, size: Steps, sliding: Sliding) -> Value:
    """A pool that also slides over the first two axes gets two more before them."""
    x, geometry = sliding.applied(x, size)
    if x.rank > 2 and geometry.window[:2] == geometry.strides[:2] == (1, 1) and geometry.pads[:2] == ((0, 0), (0, 0)):
        return make(*(setting[2:] for setting in geometry))(x)
    return make(*geometry)(x.unsqueeze(0, 1)).squeeze(0, 1)


@_slides
def box(input: Value, size: Steps, sliding: Sliding = _PLAIN, normalize: bool = False) -> Value:
    return avg_pool(input, size, sliding) if normalize else _pooled(SumPool, input, size, sliding)


@_slides
def avg_pool(input: Value, size: Steps, sliding: Sliding = _PLAIN) -> Value:
    def average(*geometry: Any) -> Pool:
        pool = AveragePool(*geometry)
        return pool if sliding.border == "ignore" else pool.replace(counted_pads=pool.pads)

    return _pooled(average, input, size, sliding)


@_slides
def rms_pool(input: Value, size: Steps, sliding: Sliding) -> Value:
    return ir.sqrt(avg_pool(input * input, size, sliding))


@_slides
def max_pool(site: Site, input: Value, size: Steps, sliding: Sliding) -> Value:
    if sliding.border == "constant" and not site.tract:  # tract ignores a constant border
        input = bordered(input, sliding.over(input.shape, size).pads, sliding.border)
        sliding = replace(sliding, padding=[(0, 0)] * input.rank)
    return _pooled(MaxPool, input, size, sliding)


def _taps(x: Value, size: Steps, sliding: Sliding, fill: float = 0.0) -> Value:
    """The elements of each window, on one new last axis."""
    geometry = sliding.over(x.shape, size)
    spread = windows(bordered(x, geometry.pads, sliding.border, fill).unsqueeze(0, 1), *geometry[:3], ())
    return spread.reshape(*spread.shape[2 : 2 + x.rank], math.prod(size))


@_slides
def argmax_pool(input: Value, size: Steps, sliding: Sliding) -> Value:
    return ArgMax(input.rank)(_taps(input, size, sliding, -math.inf if sliding.border == "ignore" else 0.0))


@_slides
def max_pool_with_index(site: Site, input: Value, size: Steps, sliding: Sliding) -> tuple[Value, Value]:
    """Khronos' index counts within its window, and tract's within its channel."""
    greatest = max_pool(site, input, size, sliding)
    if site.tract:
        return greatest, _pooled(MaxPoolIndices, input, size, sliding) % dims.product(input.shape[2:])
    return greatest, argmax_pool(input, size, sliding)


@_slides
def sample(input: Value, index: Value, size: Steps, sliding: Sliding) -> Value:
    return GatherElements(input.rank)(_taps(input, size, sliding), index.unsqueeze(-1)).squeeze(-1)


@_slides
def debox(
    input: Value, size: Steps, sliding: Sliding, output_shape: Sequence[Dim] = (), normalize: bool = False
) -> Value:
    if normalize:
        chosen("border", sliding.border, {"constant": None})
    spread = ConvTranspose(*sliding.reversed(input.shape, size, output_shape)[1:])
    total = spread(input.unsqueeze(0, 1), ir.full((1, 1, *size), 1, input.dtype)).squeeze(0, 1)
    return total / math.prod(size) if normalize else total


@_slides
def desample(input: Value, index: Value, size: Steps, sliding: Sliding, output_shape: Sequence[Dim] = ()) -> Value:
    geometry = sliding.reversed(input.shape, size, output_shape)
    axes = zip(input.shape, geometry.strides, spans(size, geometry.dilations), strict=True)
    whole = [(count - 1) * step + span for count, step, span in axes]
    places = ir.iota(dims.product(whole)).reshape(*whole)
    targets = sample(places, index, size, replace(sliding, padding=[(0, 0)] * input.rank)).reshape(input.size)
    sums = ir.Scatter("sum")(ir.full([places.size], 0, input.dtype), targets, input.reshape(input.size))
    return shapes.pad_or_crop(sums.reshape(*whole), _negated(geometry.pads))


@writes(BOTH, MaxPool, SumPool, when=_is_plain)
@writes(BOTH, AveragePool, when=lambda node: _is_plain(node) and node.op.counted_pads in ((), node.op.pads))
def _write_pool(out: Emitter, op: Pool, x: Value) -> Spelling:
    counted = isinstance(op, SumPool) or (isinstance(op, AveragePool) and bool(op.counted_pads))
    return out.call(
        {MaxPool: "max_pool", SumPool: "box", AveragePool: "avg_pool"}[type(op)],
        x,
        size=[1, 1, *op.window],
        border="constant" if counted else "ignore",
        padding=[(0, 0), (0, 0), *op.pads],
        stride=[1, 1, *op.strides],
        dilation=[1, 1, *op.dilations],
    )
