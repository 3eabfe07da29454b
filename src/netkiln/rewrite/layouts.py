"""Rules that merge and cancel reshapes, transposes, broadcasts and other moves."""

from netkiln.ir import Broadcast, Concat, Iota, Reshape, Shape, Transpose, Value, dims
from netkiln.ops.indexing import ScatterND
from netkiln.ops.shapes import Tile
from netkiln.rewrite.engine import rule
from netkiln.rewrite.patterns import both


@rule(lambda x, first, second: second(first(x)))
def merge_reshapes(x: Value, first: Reshape, second: Reshape, matched: Value) -> Value:
    return x.reshape(*matched.shape)


@rule(lambda x, first, second: second(first(x)))
def merge_transposes(x: Value, first: Transpose, second: Transpose) -> Value:
    return x.transpose(*(first.order[axis] for axis in second.order))


@rule(lambda x, first, second: second(first(x)))
def merge_broadcasts(x: Value, first: Broadcast, second: Broadcast) -> Value:
    return second(x)


def _splits(coarse: Shape, fine: Shape) -> list[range] | None:
    """For each coarse axis, the fine axes that it splits into; None unless the reshape only splits."""
    groups, at = [], 0
    for size in coarse:
        start = at
        while dims.product(fine[start:at]) != size:
            if at == len(fine):
                return None
            at += 1
        groups.append(range(start, at))
    if not groups or any(size != 1 for size in fine[at:]):
        return None
    return [*groups[:-1], range(groups[-1].start, len(fine))]


@rule(lambda x, first, transpose, last, moved: last(both(moved, transpose(first(x)))))
def reshape_before_transposing(
    x: Value, first: Reshape, transpose: Transpose, last: Reshape, moved: Value, matched: Value
) -> Value | None:
    """A reshape that only splits axes moves above the transpose, where it merges with the other."""
    groups = _splits(moved.shape, matched.shape)
    if groups is None:
        return None
    before = [axis for _, group in sorted(zip(transpose.order, groups, strict=True)) for axis in group]
    shape = [matched.shape[axis] for axis in before]
    return x.reshape(*shape).transpose(*map(before.index, range(matched.rank)))


@rule(lambda x, transpose: transpose(x))
def reshape_for_transposed_ones(x: Value, transpose: Transpose, matched: Value) -> Value | None:
    moved = [axis for axis in transpose.order if x.shape[axis] != 1]
    return x.reshape(*matched.shape) if moved == sorted(moved) else None


@rule(lambda x, tile: tile(x))
def broadcast_for_tile(x: Value, tile: Tile, matched: Value) -> Value | None:
    only_ones = all(1 in pair for pair in zip(x.shape, tile.repeats, strict=True))
    return x.broadcast_to(matched.shape) if only_ones else None


def _counts_along(part: Value, axis: int) -> bool:
    """Whether each element is its own index on the axis. The part has one more axis, of size 1, at its end."""
    if part.node is None or not isinstance(part.op, Reshape) or part.node.operands[0].shape != part.shape[:-1]:
        indices, shape = part, part.shape
    else:
        indices, shape = part.node.operands[0], part.shape[:-1]
    while indices.node is not None and isinstance(indices.op, Broadcast):
        indices = indices.node.operands[0]
    aligned = (1,) * (len(shape) - indices.rank) + indices.shape
    if aligned[axis] != shape[axis] or indices.size != shape[axis]:
        return False
    while indices.node is not None and isinstance(indices.op, Reshape):
        indices = indices.node.operands[0]
    known = indices.known_dims()
    return isinstance(indices.op, Iota) if known is None else known == list(range(len(known)))


@rule(lambda x, indices, updates, scatter: scatter(x, indices, updates))
def replace_by_scatter(x: Value, indices: Value, updates: Value, scatter: ScatterND) -> Value | None:
    """PyTorch spells `x[:, :n] = updates` as a scatter, also where that is all of x, as it is in attention's masks."""
    if scatter.combiner != "set" or indices.node is None or not isinstance(indices.op, Concat):
        return None
    parts = indices.node.operands
    if updates.shape != x.shape or any(part.shape != (*x.shape[: len(parts)], 1) for part in parts):
        return None
    is_by_axis = indices.shape[-1] == len(parts) <= x.rank
    return updates if is_by_axis and all(_counts_along(part, axis) for axis, part in enumerate(parts)) else None
