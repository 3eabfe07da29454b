import functools
import operator
import random

import pytest

from netkiln.errors import UnsupportedError
from netkiln.ir import dims, symbol

a, b = symbol("a"), symbol("b")


def test_equal_formulas_are_one_object():
    assert (a + 1) * (a - 1) is a * a - 1
    assert (a * b * 768) // (b * 64) is 12 * a
    assert (a // 2) // 3 is a // 6
    assert dims.minimum(a, a + b) is a
    assert dims.maximum(a - dims.minimum(a, 3), 0) is a - dims.minimum(a, 3)
    assert str((a - 1) // 2 + 1) == "(a + 1) // 2"


def formula(rng, depth):
    """A random dim, and the same arithmetic on plain integers."""
    if depth == 0:
        number = rng.randint(-4, 6)
        return rng.choice([(a, lambda x, y: x), (b, lambda x, y: y), (number, lambda x, y: number)])
    (left, f), (right, g) = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    if rng.random() < 0.3:
        divisor = rng.choice([-3, 2, 3, 4, 6])
        return dims.floordiv(left, divisor), lambda x, y: f(x, y) // divisor
    arithmetic = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
    ours, plain = rng.choice([*arithmetic, (dims.minimum, min), (dims.maximum, max), (dims.is_equal, operator.eq)])
    return ours(left, right), lambda x, y: plain(f(x, y), g(x, y))


@pytest.mark.parametrize("seed", range(4))
def test_normal_forms_keep_their_values(seed):
    rng = random.Random(seed)
    for _ in range(100):
        dim, plain = formula(rng, 3)
        for x, y in [(0, 0), (1, 0), (1, 1), (2, 7), (13, 4)]:
            assert dims.substitute(dim, {a: x, b: y}) == plain(x, y), dim
            assert dims.low(dim) <= plain(x, y) <= dims.high(dim)


@pytest.mark.parametrize(
    "grow",
    [
        lambda dim, at: dim * (symbol(f"c{at}") + 1),
        lambda dim, at: dim * dim,
        lambda dim, at: dim - dims.minimum(dim, b),
        lambda dim, at: 2 * (dim // b),
    ],
    ids=["terms", "degree", "length", "depth"],
)
def test_a_formula_cannot_grow_without_end(grow):
    with pytest.raises(UnsupportedError, match="too long"):
        functools.reduce(grow, range(200), a)
