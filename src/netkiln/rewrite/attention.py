"""Rules that recognise attention: first softmax(...) @ v as a whole, then its scales and its repeated heads."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from netkiln import ir
from netkiln.ir import F32, F64, MatMul, Node, Shape, Value, dims
from netkiln.ops.arithmetic import IsNan
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.ops.normalization import Softmax
from netkiln.rewrite.engine import readers, rule
from netkiln.rewrite.patterns import maker, scalar_in

_LONGEST_CHAIN = 12


def _unscaled(node: Node) -> tuple[Value, float] | None:
    """The operand and the factor, if the node multiplies or divides by a positive number."""
    if isinstance(node.op, ir.Mul | ir.Div):
        a, b = node.operands
        for x, factor in ((a, b), (b, a)) if isinstance(node.op, ir.Mul) else ((a, b),):
            if isinstance(number := scalar_in(factor, node), float) and 1e-9 < number < 1e9:
                return x, number if isinstance(node.op, ir.Mul) else 1 / number
    return None


def _keeps_matrices(node: Node) -> bool:
    """Whether the node only changes the float type, or regroups the batch axes."""
    if isinstance(node.op, ir.Cast):
        return node.operands[0].dtype in ir.FLOATS
    if not isinstance(node.op, ir.Reshape):
        return False
    matrix = node.output.shape[-2:]
    return node.operands[0].shape[-2:] == matrix and 0 not in matrix  # the number of empty ones could change


@dataclass
class _Spelling:
    """What lies between the two products, gathered from the second back to the first."""

    dtypes: set[ir.DType] = field(default_factory=set)
    guarded: bool = False
    scale: float = 1.0
    softcap: float = 0.0
    masks: list[tuple[Value, float | None]] = field(default_factory=list)
    """Each a bool mask and what replaces the scores that it does not keep, or else a mask to add and None."""
    masked_shape: Shape | None = None

    def product_behind(self, weights: Value, v: Value) -> Node | None:
        """The product of queries and keys that the weights come from, if no step is narrower than the values."""
        scores = self._scores_of(weights)
        product = None if scores is None else self._product_of(scores)
        is_wide = self.dtypes <= {v.dtype, F32 if v.dtype in ir.NARROW_FLOATS else F64}
        is_alike = all(mask.dtype in (v.dtype, ir.BOOL) for mask, _ in self.masks)
        return product if product and is_wide and is_alike and product.output.dtype == v.dtype else None

    def _scores_of(self, weights: Value) -> Value | None:
        """The input of the softmax that gives these weights."""
        expected_readers = 1
        while (node := maker(weights)) is not None and readers(weights) <= expected_readers:
            self.dtypes.add(weights.dtype)
            match node.op, node.operands:
                case Softmax(axes), [scores] if scores.axes(axes) == (scores.rank - 1,):
                    return scores
                case ir.Where(), [test, zero, inner] if scalar_in(zero, node) == 0 and _tests_nan(test, inner):
                    self.guarded, weights, expected_readers = True, inner, 2
                case _, [inner] if _keeps_matrices(node):
                    weights, expected_readers = inner, 1
                case _:
                    break
        return None

    def _product_of(self, scores: Value) -> Node | None:
        """The product that these scores were scaled and masked from."""
        for _ in range(_LONGEST_CHAIN):
            if (node := maker(scores)) is None or readers(scores) > 1:
                break
            self.dtypes.add(scores.dtype)
            if isinstance(node.op, MatMul):
                return node
            if (inner := self._peel(node)) is None:
                break
            scores = inner
        return None

    def _peel(self, node: Node) -> Value | None:
        if scaling := _unscaled(node):
            self.scale *= scaling[1]
            return scaling[0]
        if _keeps_matrices(node):
            return node.operands[0]
        if self.softcap or self.masked_shape not in (None, node.output.shape):
            return None
        if isinstance(node.op, ir.Tanh):
            self.softcap = self.scale
            return node.operands[0]
        if not isinstance(node.op, ir.Add | ir.Where):
            return None
        *condition, scores, other = node.operands
        flipped = _distance_to_product(other) < _distance_to_product(scores)
        scores, other = (other, scores) if flipped else (scores, other)
        if condition and isinstance(fill := _uniform(other), float):
            self.masks.append((~condition[0] if flipped else condition[0], fill * self.scale))
        elif condition:
            return None
        elif _uniform(other) != 0:
            self.masks.append((other * self.scale, None))
        self.masked_shape = node.output.shape
        return scores if scores.shape == node.output.shape else None

    def needs_gate(self) -> bool:
        """Whether no single mask says it all."""
        fills = {fill for _, fill in self.masks}
        return not (fills <= {None} or fills == {-math.inf})

    def attention(self) -> Attention:
        return Attention(self.scale, None, self.softcap, "zero" if self.guarded else "nan")

    def mask(self) -> Value | None:
        """All the bool masks as one, or if there are none, all the added ones."""
        if kept := [mask for mask, fill in self.masks if fill is not None]:
            return functools.reduce(ir.And(), kept)
        return functools.reduce(ir.Add(), (mask for mask, _ in self.masks)) if self.masks else None

    def masked_zeros(self, dtype: ir.DType) -> Value:
        """What the masks make of scores that are all 0."""
        scores = ir.constant(0, dtype)
        for mask, fill in reversed(self.masks):
            scores = scores + mask if fill is None else ir.where(mask, scores, fill)
        return scores


def _tests_nan(test: Value, x: Value) -> bool:
    node = maker(test)
    return node is not None and isinstance(node.op, IsNan) and node.inputs[0] is x


def _uniform(x: Value) -> object:
    """The number that fills a constant, or None."""
    while isinstance(x.op, ir.Broadcast | ir.Reshape) and x.node is not None:
        x = x.node.operands[0]
    if not x.is_constant or not (array := x.constant()).size:
        return None
    return array.item(0) if (array == array.flat[0]).all() else None


def _distance_to_product(x: Value) -> int:
    """Tells the scores from the mask: how many steps back the nearest product of activations lies."""
    level = {x}
    for distance in range(_LONGEST_CHAIN):
        nodes = [y.node for y in level if y.node is not None]
        if any(isinstance(n.op, MatMul) and not any(y.is_constant for y in n.operands) for n in nodes):
            return distance
        level = {y for n in nodes if isinstance(n.op, ir.Map | ir.Reshape) for y in n.operands}
    return _LONGEST_CHAIN


def _batch_and_heads(*shapes: Shape) -> Shape:
    """The two leading sizes of the first shape that has two, or else of the last."""
    batch = next((shape for shape in shapes if len(shape) >= 4), shapes[-1])[:-2]
    return (batch[0], dims.product(batch[1:])) if len(batch) > 1 else (1, dims.product(batch))


def _regrouped(x: Value, batch: Shape, leading: Shape) -> Value:
    """x, which broadcasts over the batch axes, with those regrouped as the two leading ones."""
    return x.broadcast_to((*batch, *x.shape[-2:])).reshape(*leading, *x.shape[-2:])


def _ranked_mask(mask: Value, shape: Shape, leading: Shape) -> Value:
    mask = mask.reshape(*(1,) * (len(shape) - mask.rank), *mask.shape)
    if all(size == 1 for size in mask.shape[1:-2]) and (mask.rank == 2 or mask.shape[0] == 1 or shape[0] == leading[0]):
        return mask.reshape(mask.shape[0] if mask.rank > 2 else 1, 1, *mask.shape[-2:])
    return mask if shape[:-2] == leading else _regrouped(mask, shape[:-2], leading)


def _operands(spelling: _Spelling, weights: Value, v: Value, y: Value) -> list[Value] | None:
    """The queries, keys and values in Attention's layout, if y = weights @ v is attention."""
    if (product := spelling.product_behind(weights, v)) is None:
        return None
    q, keys = product.operands
    if min(q.rank, keys.rank, v.rank) < 2 or y.shape[:-2] != weights.shape[:-2]:
        return None
    first = product.output.shape
    source = q.node.operands[0] if q.node and q.shape[:-2] == first[:-2] and _keeps_matrices(q.node) else None
    leading = _batch_and_heads(spelling.masked_shape or (), first, () if source is None else source.shape, first)
    q, k = (_regrouped(x, first[:-2], leading) for x in (q, keys.swapaxes(-1, -2)))
    return [q, k, _regrouped(v, weights.shape[:-2], leading)]


@rule(lambda weights, v: weights @ v)
def recognise_attention(weights: Value, v: Value, matched: Value) -> Value | None:
    spelling = _Spelling()
    if (operands := _operands(spelling, weights, v, matched)) is None or spelling.needs_gate():
        return None
    if (mask := spelling.mask()) is not None:
        mask = _ranked_mask(mask, spelling.masked_shape or (), operands[0].shape[:2])
    return spelling.attention()(*operands, mask).reshape(*matched.shape)


@rule(lambda weights, v: weights @ v, for_compiling=True)
def recognise_gated_attention(weights: Value, v: Value, matched: Value) -> Value | None:
    """Adding a fill is not replacing a score with it, unless that score is made 0 first."""
    spelling = _Spelling()
    if (operands := _operands(spelling, weights, v, matched)) is None or not spelling.needs_gate():
        return None
    mask, gate = (
        _ranked_mask(x, spelling.masked_shape or (), operands[0].shape[:2])
        for x in (spelling.masked_zeros(v.dtype), spelling.mask())
        if x is not None
    )
    plain = spelling.attention()(*operands, mask).node  # the other rules take its scales and share its heads
    if plain is None or not isinstance(plain.op, Attention):
        return None
    return GatedAttention(plain.op)(*plain.operands, gate).reshape(*matched.shape)


class _StackedSpelling(_Spelling):
    def _peel(self, node: Node) -> Value | None:
        unstacks = isinstance(node.op, ir.Reshape) and isinstance(node.operands[0].op, MatMul)
        return node.operands[0] if unstacks else super()._peel(node)


@rule(lambda weights, stack, v: stack(weights) @ v)
def recognise_stacked_attention(weights: Value, stack: ir.Reshape, v: Value, matched: Value) -> Value | None:
    """The heads that share their keys are stacked as the rows of one product, as in Attention's own expansion."""
    spelling = _StackedSpelling()
    product = spelling.product_behind(weights, v)
    if product is None or spelling.needs_gate():
        return None
    q, keys = product.operands
    if {x.rank for x in (q, keys, v, weights)} != {4} or spelling.masked_shape not in (None, weights.shape):
        return None
    batch, heads, rows, count = weights.shape
    stacked = (batch, v.shape[1], dims.floordiv(heads, v.shape[1]) * rows)
    if {q.shape[:3], matched.shape[:3]} != {stacked} or product.output.shape != (*stacked, count):
        return None
    if {keys.shape[:2], v.shape[:2]} != {stacked[:2]}:
        return None
    mask = None if (mask := spelling.mask()) is None else mask.unsqueeze(*range(4 - mask.rank))
    y = spelling.attention()(q.reshape(batch, heads, rows, q.shape[3]), keys.swapaxes(2, 3), v, mask)
    return y.reshape(*matched.shape)


def _without_scale(x: Value) -> tuple[Value, float]:
    """x with any factor taken out from under its reshapes and transposes, and that factor."""
    moves: list[ir.Op] = []
    inner = x
    while (node := maker(inner)) is not None and len(moves) < _LONGEST_CHAIN:
        if scaling := _unscaled(node):
            return functools.reduce(lambda y, move: move(y), reversed(moves), scaling[0]), scaling[1]
        if not isinstance(node.op, ir.Reshape | ir.Transpose | ir.Broadcast):
            break
        moves.append(node.op)
        inner = node.operands[0]
    return x, 1.0


@rule(lambda attention, q, k, v, mask: attention(q, k, v, mask))
def absorb_attention_scale(attention: Attention, q: Value, k: Value, v: Value, mask: Value | None) -> Value | None:
    (plain_q, q_factor), (plain_k, k_factor) = _without_scale(q), _without_scale(k)
    if plain_q is q and plain_k is k:
        return None
    return attention.replace(scale=attention.scale * q_factor * k_factor)(plain_q, plain_k, v, mask)


def _unrepeated(x: Value, axis: int) -> Value | None:
    """The tensor from which x was made by repeating each slice along the axis in place."""
    if (node := maker(x)) is None:
        return None
    match node.op, node.operands:
        case ir.Transpose(order), [inner]:
            return None if (source := _unrepeated(inner, order[axis])) is None else node.op(source)
        case ir.Gather(along), [source, indices] if source.axis(along) == axis and indices.rank == 1:
            picked, size = indices.known_dims(), source.shape[axis]
            if picked and isinstance(size, int) and 0 < size < len(picked):
                return source if picked == np.arange(size).repeat(len(picked) // size).tolist() else None
        case ir.Broadcast(), _:
            return _unspread(node, x.shape, axis)
        case ir.Reshape(), [inner] if (spread := maker(inner)) is not None and isinstance(spread.op, ir.Broadcast):
            return _unspread(spread, x.shape, axis)
    return None


def _unspread(broadcast: Node, shape: Shape, axis: int) -> Value | None:
    source, wide = broadcast.operands[0], broadcast.output.shape
    narrow = (1,) * (len(wide) - source.rank) + source.shape
    match [at for at in range(len(wide)) if narrow[at] != wide[at]]:
        case [at] if narrow[at] == 1 and dims.product(wide[at + 1 :]) == dims.product(shape[axis + 1 :]):
            if isinstance(wide[at], int) and (heads := dims.divide_exactly(shape[axis], wide[at])) is not None:
                return source.reshape(*ir.with_size(shape, axis, heads))
    return None


@rule(lambda attention, q, k, v, spread, mask: attention(q, k, v, spread(mask)))
def narrow_attention_mask(
    attention: Attention, q: Value, k: Value, v: Value, spread: ir.Broadcast, mask: Value
) -> Value:
    return attention(q, k, v, mask.unsqueeze(*range(4 - mask.rank)))


@rule(lambda attention, q, k, v, mask: attention(q, k, v, mask))
def share_attention_heads(attention: Attention, q: Value, k: Value, v: Value, mask: Value | None) -> Value | None:
    keys, values = _unrepeated(k, 1), _unrepeated(v, 1)
    if keys is None or values is None or keys.shape[1] != values.shape[1]:
        return None
    return attention(q, keys, values, mask)
