"""Moves that draw maps, reindexings, reductions, indexing by data and control flow."""

import numpy as np

from netkiln import ir
from netkiln.ir import dims
from netkiln.ir.dtypes import bit_width
from netkiln.ops import activations, arithmetic, indexing, ranking, reductions, sequences, shapes, spatial
from random_graphs.drawing import MOVES, move

_UNARY = [
    *(ir.Neg, ir.Abs, ir.Not, ir.Tanh, activations.Relu) * 4,
    *(kind for kind in ir.OPERATORS.values() if issubclass(kind, ir.maps.Unary)),
    *(kind for kind in ir.OPERATORS.values() if issubclass(kind, arithmetic.FloatFunction | arithmetic.Sign)),
    *(x for x in ir.OPERATORS.values() if x.__module__ == activations.__name__ and x is not activations.PRelu),
]
_BINARY = [
    *(ir.Add, ir.Sub, ir.Mul) * 6,
    *(kind for kind in ir.OPERATORS.values() if issubclass(kind, ir.maps.Binary)),
    *(ir.FloorDiv, ir.FloorMod),
]
_COMBINERS = ["sum", "sum", "sum", "max", "min", "prod"]


@move(12)
def unary(d):
    kind = d.choice(_UNARY)
    return kind()(d.value(kind.dtypes or ir.FLOATS))


@move(16)
def binary(d):
    kind = d.choice(_BINARY)
    x = d.value(kind.dtypes)
    return kind()(*d.sample([x, d.partner(x)], 2))


@move(3)
def choose(d):
    x = d.value(ir.ANY)
    return ir.where(d.partner(x, ir.BOOL), *d.sample([x, d.partner(x)], 2))


@move(3)
def cast(d):
    x = d.value()
    if x.dtype in ir.INTEGERS and d.chance(0.3):
        return ir.Bitcast(d.dtype({to for to in ir.NUMBERS if bit_width(to) == bit_width(x.dtype)}))(x)
    if d.chance(0.1):
        saturating = arithmetic.SaturatingCast(d.dtype(ir.dtypes.TINY_FLOATS))
        return d.choice([saturating, d.configured(arithmetic.RoundToPowerOfTwo)])(x)
    return x.astype(d.dtype()).astype(d.dtype()) if d.chance() else x.astype(d.dtype())


@move(8)
def transpose(d):
    x = d.tensor(ir.ANY, 2)
    return x.transpose(*d.order(x.rank))


def _factors(size):
    if isinstance(size, int):
        prime = next((p for p in (2, 3, 5, 7) if size > p and size % p == 0), None)
        return [size] if prime is None else [prime, *_factors(size // prime)]
    (monomial, factor), *others = dims.terms(size).items()
    return [size] if others or factor < 0 else [*monomial, *_factors(factor)]


@move(9)
def reshape(d):
    x = d.value(ir.ANY)
    factors = [factor for size in x.shape for factor in (_factors(size) if d.chance() else [size]) if factor != 1]
    if d.chance(0.3):
        d.shuffle(factors)
    shape = []
    for factor in factors:
        shape += [shape.pop() * factor if shape and d.chance(0.4) else factor]
    for _ in range(d.choice([0, 0, 1, 2])):
        shape.insert(d.randint(0, len(shape)), 1)
    return x.reshape(*shape)


@move(7)
def cut(d):
    x = d.tensor(ir.ANY)
    axis = d.axis(x)
    size = x.shape[axis]
    start = d.choice([None, None, 0, 1, 2, -1, -2, -5, size // 2, d.size()])
    stop = d.choice([None, None, None, None, -1, 3, 100, (size + 1) // 2, d.size()])
    step = d.choice([1, 1, 1, 2, 3, -1, -2])
    return ir.Slice(axis, *((start, stop) if step > 0 else (stop, start)), step)(x)


@move(5)
def pad(d):
    x = d.tensor(ir.ANY)
    amounts = [0, 0, 0, 0, 1, 1, 2, 3, *d.symbols[:1]]
    pads = tuple((d.choice(amounts), d.choice(amounts)) for _ in x.shape)
    if d.chance(0.2):
        return d.configured(shapes.PadFromInside, pads)(x)
    return ir.pad(x, pads, d.shaped((), x.dtype, constant=0.7))


@move(3)
def broadcast(d):
    x = d.value(ir.ANY)
    if d.chance(0.3):
        return shapes.Tile(tuple(d.choice([1, 1, 2, 3, *d.symbols[:1]]) for _ in x.shape))(x)
    x = x.unsqueeze(d.randint(0, x.rank))
    return x.broadcast_to([d.size() if size == 1 else size for size in x.shape])


@move(3)
def window(d):
    x = d.tensor()
    return ir.Window(d.axis(x), d.randint(1, 3), d.randint(1, 3), d.choice([1, 1, 2]))(x)


@move(6)
def concat(d):
    x = d.tensor(ir.ANY)
    axis = d.axis(x)
    others = range(d.choice([1, 1, 1, 2, 3, 5]))
    parts = [x, *(x if d.chance(0.3) else d.shaped(ir.with_size(x.shape, axis, d.size()), x.dtype) for _ in others)]
    return ir.concat(d.sample(parts, len(parts)), axis)


@move(10)
def reduce(d):
    x, kind = d.tensor(), d.choice(_COMBINERS)
    terms = ir.tanh(x) if kind == "prod" and x.dtype in ir.FLOATS else x  # whether a product overflows depends on order
    y = ir.Reduce(kind, d.axes(x), keeps := d.chance())(terms)
    return [y, d.choice([ir.Max, ir.Sub, ir.Mul])()(x, y)] if keeps and x.dtype != ir.BOOL and d.chance() else y


@move(3)
def statistic(d):
    x = d.tensor(ir.FLOATS)
    if d.chance(0.3):
        return d.choice([reductions.ArgMax, reductions.ArgMin])(d.axis(x), d.chance(), d.chance())(x)
    name = d.choice(["Mean", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"])
    return getattr(reductions, f"Reduce{name}")(d.axes(x), d.chance())(x)


@move(2)
def along_a_line(d):
    x = d.tensor(ir.NUMBERS)
    axis = d.axis(x)
    kinds = ["sum", "max", "min", *["prod"] * (x.dtype in ir.INTEGERS or dims.high(x.shape[axis]) < 10)]
    running = reductions.Cumulative(d.choice(kinds), axis, d.chance(), d.chance())
    top = ranking.TopK(dims.minimum(x.shape[axis], d.choice([1, 2, 5])), axis, d.chance(0.7))
    others = [ir.Sort(axis, d.chance()), top, spatial.Roll(axis, d.choice([2, -1, *d.symbols]))]
    return d.choice([running, running, *others]).apply(x)


@move(5)
def gather(d):
    x = d.tensor(ir.ANY)
    axis = d.axis(x)
    if d.chance(0.1):
        return indexing.GatherND()(
            x, ir.stack([d.indices([3], size).astype(ir.I64) for size in x.shape[: axis + 1]], 1)
        )
    if d.chance(0.25):
        return indexing.GatherElements(axis)(x, d.indices(ir.with_size(x.shape, axis, d.size()), x.shape[axis]))
    return ir.take(x, d.indices(d.shape(d.choice([0, 1, 1, 2])), x.shape[axis]), axis)


@move(2)
def scatter(d):
    x, count, combiner = d.tensor(), d.size(), d.choice(["set", *_COMBINERS])
    if d.chance():
        return ir.Scatter(combiner)(x, d.indices([count], x.shape[0]), d.shaped([count, *x.shape[1:]], x.dtype))
    shape = ir.with_size(x.shape, axis := d.axis(x), count)
    if d.chance(0.3):
        places = ir.stack([d.indices([count], size).astype(ir.I64) for size in x.shape[: axis + 1]], 1)
        return indexing.ScatterND(combiner)(x, places, d.shaped([count, *x.shape[axis + 1 :]], x.dtype))
    combiner = "mean" if d.chance(0.1) else combiner
    return indexing.ScatterElements(axis, combiner)(x, d.indices(shape, x.shape[axis]), d.shaped(shape, x.dtype))


@move(2)
def count(d):
    x = d.tensor(ir.NUMBERS)
    axis = d.axis(x)
    match d.randrange(4):
        case 0:
            return x + shapes.along(axis, x.rank, ir.iota(x.shape[axis])).astype(x.dtype)
        case 1:
            return x * ir.dims_value([x.shape[axis] - 2]).astype(x.dtype)
        case 2:
            return shapes.Trilu(d.chance())(x, d.shaped((), ir.I64))
    return ir.dims_value(x.shape) * 2 // d.choice([1, 3, -2])


@move(1)
def size_from_data(d):
    x = d.tensor()
    axis = d.axis(x)
    if d.chance(0.3):
        unique = ranking.Unique(d.choice([None, 0, 1]), d.chance())
        return d.choice([indexing.NonZero(), unique]).apply(d.input(d.shape(2), d.dtype(ir.ANY)))
    if d.chance():
        return indexing.Compress(axis)(x, d.input([x.shape[axis]], ir.BOOL))
    return ir.Slice(axis, None, ir.size_of(d.input((), ir.I64) % 7))(x)


@move(1)
def sequence(d):
    x = d.tensor()
    axis = d.axis(x)
    other = d.shaped(ir.with_size(x.shape, axis, d.choice([x.shape[axis], d.size()])), x.dtype)
    if d.chance():
        held = ir.SequenceOf(x.dtype)(x, other)
    else:
        sizes = d.choice([None, np.int64(2), d.input((), ir.I64) % 3 + 1, ir.dims_value([1, x.shape[axis] - 1])])
        held = sequences.SplitToSequence(axis)(x, sizes)

    def position():
        return d.input((), ir.I64) % ir.maximum(sequences.SequenceLength()(held), 1)

    for _ in range(d.randint(0, 2)):
        held = sequences.SequenceInsert()(held, other, position() if d.chance() else None)
        if d.chance(0.3):
            held = sequences.SequenceErase()(held, -1 - position() if d.chance() else None)
        elif d.chance(0.3):
            held = sequences.SequenceReplace()(held, x, position())
    return sequences.SequenceConcat(axis)(held) if d.chance() else sequences.SequenceAt()(held, position())


@move(0.3)
def optional(d):
    x = d.tensor()
    (held,) = ir.cond(d.input((), ir.BOOL), lambda: [ir.Present()(x)], lambda: [ir.Absent(x.type)()])
    return ir.cond(sequences.OptionalHas()(held), lambda: [sequences.OptionalGet()(held)], lambda: [_body(d, x)])


def _body(d, x):
    """A value of x's type, from a few steps that see the outer values but whose own stay inside."""
    outer, d.pool = d.pool, [*d.pool, x]
    try:
        for _ in range(d.randint(0, 3)):
            d.step({kind: MOVES[kind] for kind in (unary, binary, choose, reduce, transpose, cut, concat)})
        last = next(y for y in reversed(d.pool) if y.dtype != ir.STRING).astype(x.dtype)
        return last if last.shape == x.shape else ir.maximum(x, last.max())
    finally:
        d.pool = outer


@move(1.5)
def branch(d):
    x = d.tensor()
    return ir.cond(d.input((), ir.BOOL), lambda: [_body(d, x), x], lambda: [_body(d, x), x[1:] if d.chance() else x])


@move(1.5)
def repeat(d):
    x, grows = d.tensor(), d.chance(0.3)
    other = d.shaped(x.shape, x.dtype)

    def body(iteration, first, second, history):
        y = _body(d, first)
        return ir.Step([second, y, ir.concat([history, y]) if grows else history], [y, iteration])

    return d.sample(ir.loop(d.choice([2, d.input((), ir.I64) % 4]), [x, other, x], body), 3)
