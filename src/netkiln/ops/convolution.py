"""Convolutions, on data laid out as batch, channels, then the spatial axes."""

from collections.abc import Sequence

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import NUMBERS, Dim, Op, Operand, Shape, TensorType, Value, dims
from netkiln.ops.shapes import Pads, along, flip, pad_or_crop


def spans(window: Sequence[Dim], dilations: Sequence[int]) -> Shape:
    """How far a dilated window reaches on each axis."""
    return tuple(dilation * (size - 1) + 1 for size, dilation in zip(window, dilations, strict=True))


def same_pads(
    sizes: Sequence[Dim], window: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int], lower: bool = False
) -> Pads:
    """The pads that give ceil(size / stride) windows. An odd one out goes after, or before if `lower`."""
    totals = (
        dims.maximum((dims.ceildiv(size, stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans(window, dilations), strides, strict=True)
    )
    return tuple(halves(total, lower) for total in totals)


def halves(total: Dim, lower: bool = False) -> tuple[Dim, Dim]:
    return (total - total // 2, total // 2) if lower else (total // 2, total - total // 2)


def _check_geometry(x: Value, window: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Pads) -> None:
    if {len(window), len(strides), len(dilations), len(pads)} != {x.rank - 2}:
        raise ModelError(f"the window, strides, dilations and pads must each cover the spatial axes of {x.type}")
    for setting in (*window, *strides, *dilations):
        ir.require_at_most(1, setting, "a window's sizes, strides and dilations must be positive, but one is {1}")


def window_counts(x: Value, window: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Pads) -> Shape:
    """How many windows fit on each spatial axis."""
    _check_geometry(x, window, strides, dilations, pads)
    counts = []
    for size, span, stride, (before, after) in zip(x.shape[2:], spans(window, dilations), strides, pads, strict=True):
        ir.require_at_most(0, dims.minimum(before, after), "a pad of {1} is negative")
        counts.append((before + size + after - span) // stride + 1)
        if dims.low(counts[-1]) < 0:
            ir.require_at_most(0, counts[-1], f"a window of {span} does not fit {x.type}")
    return tuple(counts)


def windows(
    x: Value, window: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Pads, fill: Operand = 0
) -> Value:
    """Every window of the padded data, as [batch, channels, *counts, *window]."""
    x = ir.pad(x, pads, fill)
    for axis, settings in enumerate(zip(window, strides, dilations, strict=True), 2):
        x = ir.Window(axis, *settings)(x)
    return x


class Convolution(Op, abstract=True):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads
    groups: int = 1

    dtypes = NUMBERS
    widens = True

    def _channels(self, x: Value, w: Value, bias: Value | None, transposed: bool) -> Dim:
        """The number of output channels, once the operands are known to agree."""
        ir.require_same_dtype(self.name, x, w, bias)
        message = f"the weights {w.type} do not suit {x.type} in {self.groups} groups"
        if x.rank < 3 or w.rank != x.rank or self.groups < 1:
            raise ModelError(message)
        whole, grouped = w.shape[0], w.shape[1] * self.groups
        inputs, outputs = (whole, grouped) if transposed else (grouped, whole)
        ir.require_equal(x.shape[1], inputs, message)
        ir.require_equal(whole % self.groups, 0, message)
        if bias is not None:
            message = f"the bias {bias.type} does not suit {outputs} channels"
            if bias.rank != 1:
                raise ModelError(message)
            ir.require_equal(bias.size, outputs, message)
        return outputs


class Conv(Convolution):
    """The weights are [out, in / groups, *window]."""

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> TensorType:
        channels = self._channels(x, w, bias, transposed=False)
        counts = window_counts(x, w.shape[2:], self.strides, self.dilations, self.pads)
        return TensorType(x.dtype, (x.shape[0], channels, *counts))

    def expand(self, x: Value, w: Value, bias: Value | None = None) -> Value:
        shape, groups, rank = self.infer(x, w, bias).shape, self.groups, x.rank - 2
        patches = windows(x, w.shape[2:], self.strides, self.dilations, self.pads)
        patches = patches.reshape(shape[0], groups, w.shape[1], *patches.shape[2:])
        batch, group, inner, outer, *spatial = range(4 + 2 * rank)
        places, taps = spatial[:rank], spatial[rank:]
        product = ir.Contract(
            (batch, group, inner, *spatial), (group, outer, inner, *taps), (batch, group, outer, *places)
        )
        y = product(patches, w.reshape(groups, shape[1] // groups, *w.shape[1:])).reshape(*shape)
        return y if bias is None else y + along(1, y.rank, bias)


class ConvTranspose(Convolution):
    """The weights are [in, out / groups, *window]. The pads crop the full output, and a negative one extends it."""

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> TensorType:
        channels = self._channels(x, w, bias, transposed=True)
        _check_geometry(x, w.shape[2:], self.strides, self.dilations, self.pads)
        axes = zip(x.shape[2:], self.strides, spans(w.shape[2:], self.dilations), self.pads, strict=True)
        sizes = [(size - 1) * stride + span - before - after for size, stride, span, (before, after) in axes]
        ir.checks.require_sizes(tuple(sizes))
        return TensorType(x.dtype, (x.shape[0], channels, *sizes))

    def expand(self, x: Value, w: Value, bias: Value | None = None) -> Value:
        channels, groups, rank = self.infer(x, w, bias).shape[1], self.groups, x.rank - 2
        gaps = [pad for stride in self.strides for pad in ((0, 0), (0, stride - 1))]
        spread = ir.pad(x.unsqueeze(*range(3, 2 + 2 * rank, 2)), gaps)
        spread = spread.reshape(
            *x.shape[:2], *(n * stride for n, stride in zip(x.shape[2:], self.strides, strict=True))
        )
        axes = zip(spans(w.shape[2:], self.dilations), self.strides, self.pads, strict=True)
        pads = tuple((span - 1 - before, span - stride - after) for span, stride, (before, after) in axes)
        members = w.shape[0] // groups
        turned = w.reshape(groups, members, *w.shape[1:]).swapaxes(1, 2).reshape(channels, members, *w.shape[2:])
        plain = Conv((1,) * rank, self.dilations, ((0, 0),) * rank, groups)
        return plain(pad_or_crop(spread, pads), flip(turned, *range(2, w.rank)), bias)
