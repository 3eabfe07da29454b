"""The state of a graph that is being drawn, and the ways to get an operand for its next node."""

import math
import random
import typing

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError, NotStaticError
from netkiln.ir import dims

MOVES = {}
"""Each function that adds nodes to a drawing and returns their results, with how often it is chosen."""

MAIN_FLOATS = {ir.F32, ir.F64, ir.F16, ir.BF16}
WORDS = ["", "a", "A", "b", "a b", " a  b ", "b,a,", "12", "-3.5", "naïve", "日本", 'a "b"\n']
_COMMON_DTYPES = [ir.F32] * 14 + [ir.F64, ir.F16, ir.BF16, ir.I64, ir.I32, ir.I32, ir.I8, ir.U8, ir.BOOL]
_SIZES = [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33, 70]
_MOST_ELEMENTS = 12_000
_ASSUMED_SIZE = 16


def move(weight):
    return lambda function: MOVES.setdefault(function, weight) and function


def random_array(rng, shape, dtype, wild=False):
    """Wild arrays hold a few extreme values."""
    if dtype == ir.BOOL:
        return np.asarray(rng.random(shape) < 0.6)
    if dtype == ir.STRING:
        return np.asarray(np.array(WORDS, dtype)[rng.integers(len(WORDS), size=shape)], dtype)
    least, most = ir.dtypes.limits(dtype)
    if dtype in ir.FLOATS:
        array, extremes = np.asarray(rng.standard_normal(shape)), [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]
    else:
        reach = 128 if dtype.itemsize == 1 else 9
        array = np.asarray(rng.integers(max(least, -reach), min(most, 2 * reach) + 1, shape))
        array, extremes = array.astype(ir.dtypes.working_type(dtype)), [least, most, 0]
    if wild and array.size:
        for at in rng.integers(array.size, size=2):
            array.flat[at] = extremes[rng.integers(len(extremes))]
    return ir.dtypes.convert(array, dtype)


def finite(x):
    return ir.where(abs(x) < 4, x, 0)


def _can_become(x, among):
    return x.dtype in among or (x.dtype != ir.STRING and not ir.ORDERED.isdisjoint(among))


class Drawing(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.arrays, self.builder = np.random.default_rng(seed), ir.Builder()
        self.symbols = [ir.symbol(name) for name in "nmk"[: self.choice([0, 1, 2, 3])]]
        self.runs = [
            {symbol: self.choice(choices) for symbol in self.symbols}
            for choices in ([3, 4, 5, 8, 17, 19], [1, 1, 2, 6, 16], [0, 1, 1, 2, 3, 35])
        ]
        self.pool = []

    def chance(self, probability=0.5):
        return self.random() < probability

    def near(self, right, *wrong):
        """Mostly what a pattern needs, and now and then a near miss."""
        return self.choice(wrong) if self.chance(0.12) else right

    def leaked(self, x):
        """Now and then an inner value of a pattern has another reader."""
        if self.chance(0.1):
            self.pool.append(x)
        return x

    def configured(self, kind, *given, **settings):
        """An operator whose other attributes are drawn, as far as they are flags or have a few values."""
        annotations = typing.get_type_hints(kind, localns=vars(ir))
        for name in kind.field_names()[len(given) :]:
            if annotations[name] is bool:
                settings.setdefault(name, self.chance())
            elif typing.get_origin(annotations[name]) is typing.Literal:
                settings.setdefault(name, self.choice(typing.get_args(annotations[name])))
        return kind(*given, **settings)

    def dtype(self, among=ir.ORDERED):
        common = [dtype for dtype in _COMMON_DTYPES if dtype in among]
        return self.choice(common if common and self.chance(0.85) else [x for x in ir.dtypes.NAMES if x in among])

    def size(self):
        if self.symbols and self.chance(0.35):
            return self.choice(self.symbols)
        return 0 if self.chance(0.015) else self.choice(_SIZES)

    def fits(self, shape):
        def largest(size):
            found = dict.fromkeys(ir.symbols_of([size]), _ASSUMED_SIZE)
            return max(1, *(dims.substitute(size, found | run) for run in self.runs))

        return len(shape) <= 6 and math.prod(map(largest, shape)) <= _MOST_ELEMENTS

    def shape(self, rank):
        while not self.fits(shape := [self.size() for _ in range(rank)]):
            pass
        return shape

    def axis(self, x):
        return self.randrange(x.rank)

    def axes(self, x):
        if self.chance():
            return tuple(range(self.axis(x), x.rank))
        return tuple(sorted(self.sample(range(x.rank), self.randint(1, x.rank))))

    def order(self, rank):
        return self.sample(range(rank), rank)

    def value(self, among=ir.ORDERED, ranks=range(7)):
        """An earlier value, most often a recent one, or else a new input."""
        found = [x for x in self.pool if x.rank in ranks and _can_become(x, among)]
        if not found or self.chance(0.05):
            rank = self.choice([rank for rank in (0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if rank in ranks])
            self.pool.append(self.input(self.shape(rank), self.dtype(among)))
            return self.pool[-1]
        x = found[-1] if self.chance(0.6) else self.choice(found)
        return x if x.dtype in among else x.astype(self.dtype(ir.ORDERED & set(among)))

    def tensor(self, among=ir.ORDERED, least_rank=1):
        return self.value(among, range(least_rank, 7))

    def image(self, among):
        """A value with a fixed number of channels."""
        x = self.value(among, range(3, 6))
        if isinstance(x.shape[1], int) and self.chance(0.7):
            return x
        channels = self.choice([1, 2, 3, 4, 6, 8, 16, 17, 20])
        return self.shaped(
            [self.choice([1, 2, *self.symbols]), channels, *self.shape(self.choice([1, 2, 2]))], x.dtype, 0
        )

    def optional(self, shape, dtype, constant=0.7):
        return self.shaped(shape, dtype, constant) if self.chance() else None

    def constant(self, shape, dtype):
        return ir.constant(random_array(self.arrays, shape, dtype))

    def input(self, shape, dtype):
        """An input's sizes are numbers or symbols, so any other size is reached by cycling through five slices."""
        if not self.fits(shape):
            raise ModelError("too large")
        plain = [size if isinstance(size, int) or size in self.symbols else 5 for size in shape]
        with self.builder:
            x = self.builder.input(f"x{len(self.builder.inputs)}", ir.TensorType(dtype, tuple(plain)))
        for axis, size in enumerate(shape):
            x = x if size == plain[axis] else ir.take(x, ir.iota(size) % 5, axis)
        return x

    def shaped(self, shape, dtype, constant=0.25):
        """A value of exactly this type: an earlier one, a constant, an input, or a view of one of those."""
        shape = tuple(shape)
        if (found := [x for x in self.pool if x.shape == shape and _can_become(x, {dtype})]) and self.chance(0.6):
            return x if (x := self.choice(found)).dtype == dtype else x.astype(dtype)
        if shape and self.chance(0.3):
            axis, order = self.randrange(len(shape)), self.order(len(shape))
            match self.randrange(4):
                case 0:
                    source = self.shaped([shape[at] for at in order], dtype, constant)
                    return source.transpose(*map(order.index, range(len(shape))))
                case 1 if isinstance(shape[axis], int):
                    source = self.shaped(ir.with_size(shape, axis, 2 * shape[axis] + 1), dtype, constant)
                    return self.choice([ir.Slice(axis, 1, 1 + shape[axis]), ir.Slice(axis, 1, None, 2)])(source)
                case 2:
                    return self.shaped(ir.with_size(shape, axis, 1), dtype, constant).broadcast_to(shape)
                case 3:
                    return ir.Slice(axis, None, None, -1)(self.shaped(shape, dtype, constant))
        if self.chance(constant) and not ir.symbols_of(shape) and self.fits(shape):
            return self.constant(shape, dtype)
        return self.input(shape, dtype)

    def partner(self, x, dtype=None):
        """A value that broadcasts with x."""
        dtype = x.dtype if dtype is None else dtype
        if dtype != ir.STRING and self.chance(0.15):
            return ir.constant(np.array(self.choice([0, 1, 2, -1, 0.5, 3, -0.0]))).astype(dtype)
        if self.chance(0.4):
            return self.shaped(x.shape, dtype)
        shape = [
            1 if self.chance(0.35) else self.size() if size == 1 and self.chance(0.3) else size for size in x.shape
        ]
        if self.symbols and shape and self.chance(0.1):  # sizes that agree or broadcast in some runs only
            axis = self.axis(x)
            shape[axis] = self.choice(self.symbols)
        return self.shaped(shape[self.randint(0, x.rank) if self.chance(0.4) else 0 :], dtype)

    def indices(self, shape, size):
        """Positions along an axis: mostly valid, some negative."""
        if self.chance(0.1):
            return ir.full(shape, self.choice([0, -1]))
        raw = self.shaped(shape, self.choice([ir.I64, ir.I32]))
        return raw if self.chance(0.03) else raw % dims.maximum(size, 1) - (size if self.chance(0.3) else 0)

    def step(self, moves):
        (chosen,) = self.choices(list(moves), list(moves.values()))
        try:
            results = chosen(self)
        except (ModelError, NotStaticError):  # the operands drawn do not suit the operator
            return
        self.pool += [y for y in (results if isinstance(results, tuple | list) else [results]) if self.fits(y.shape)]
