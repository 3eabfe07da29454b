"""The error bounds of docs/numerics.md, against float64 for float32 and mpmath for float64."""

import math
import re
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest
from support.lanes import HOST, SETUPS, Job, all_pairs, corners, map_job, random_bits, run, run_map

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.ir.dtypes import NAMES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FUNCTIONS = {
    "exp": ir.Exp(),
    "expm1": ir.Expm1(),
    "log": ir.Log(),
    "log1p": ir.Log1p(),
    "sin": ir.Sin(),
    "cos": ir.Cos(),
    "atan": ir.Atan(),
    "tanh": ir.Tanh(),
    "erf": ir.Erf(),
    "pow": ir.Pow(),
}
MANUAL = (Path(__file__).parents[2] / "docs/numerics.md").read_text()
BOUNDS = {
    name: {ir.F32: float(single), ir.F64: float(double)}
    for name, single, double in re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", MANUAL, re.MULTILINE)
}
WIDE = pytest.mark.parametrize("dtype", [ir.F32, ir.F64], ids=NAMES.get)


def arguments(name, dtype, count):
    rng, facts = np.random.default_rng(0), np.finfo(dtype)
    if name == "pow":
        x = np.concatenate([abs(random_bits(dtype, count)), rng.uniform(0.5, 2, count), rng.uniform(0, 99, count)])
        y = rng.uniform(-1.05, 1.05, len(x)) * facts.maxexp / np.log2(x)
        x, y = np.append(x, rng.uniform(-9, 9, count)), np.append(y, rng.integers(-30, 30, count))
        return tuple(np.concatenate(both).astype(dtype) for both in zip(all_pairs(corners(dtype)), (x, y), strict=True))
    spans = [rng.uniform(-size, size, count) for size in (1, 3, 10, 1.2 * math.log(facts.max))]
    # The last is the float64 nearest to a multiple of pi / 2.
    turns = np.append(rng.integers(1, 1 << rng.integers(1, 24, count)) * (np.pi / 2), 6381956970095103 * 2.0**797)
    parts = [corners(dtype), random_bits(dtype, count), *spans, turns, 1 + spans[0] ** 9, spans[0] ** 9]
    return (np.concatenate([part.astype(dtype) for part in parts]),)


def in_float64(name, arrays):
    return FUNCTIONS[name].evaluate(*(x.astype(np.float64) for x in arrays))


@cache
def expectation(name, dtype):
    """The arguments, the float64 nearest to each true result, and what that lacks, in its own last places."""
    arrays = arguments(name, dtype, 20_000 if dtype == ir.F32 else 400)
    nearest = in_float64(name, arrays)
    lacking = np.zeros_like(nearest)
    if dtype == ir.F64:
        function = getattr(mpmath, "power" if name == "pow" else name)
        with mpmath.workprec(120):
            for at in np.flatnonzero(np.isfinite([nearest, *arrays]).all(0) & (nearest != 0)):
                exact = function(*(mpmath.mpf(float(x[at])) for x in arrays))
                lacking[at] = (exact - float(nearest[at])) / math.ulp(nearest[at])
    return arrays, nearest, lacking


def worst_error(actual, nearest, lacking=0.0):
    """In last places. NaN, infinities and zeros must be met exactly, signs included."""
    rounded = nearest.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (nearest == 0)
    np.testing.assert_array_equal(actual[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(actual[nearest == 0]), np.signbit(nearest[nearest == 0]))
    place = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 1.5))
    return abs((actual - nearest) / place - lacking)[~special].max(initial=0)


@WIDE
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_errors_are_within_the_documented_bounds(name, setup, dtype):
    arrays, nearest, lacking = expectation(name, dtype)
    assert worst_error(run_map(FUNCTIONS[name], *arrays, setup=setup), nearest, lacking) <= BOUNDS[name][dtype]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "pow"])
def test_a_sweep_of_float32(name):
    x = np.arange(0, 1 << 32, 499, np.uint32).view(np.float32)
    nearest = in_float64(name, [x])
    for setup in SETUPS:
        assert worst_error(run_map(FUNCTIONS[name], x, setup=setup), nearest) <= BOUNDS[name][ir.F32]


@WIDE
def test_results_do_not_depend_on_the_lane_count(dtype):
    jobs = [map_job(op, *expectation(name, dtype)[0]) for name, op in FUNCTIONS.items()]
    if dtype == ir.F32:
        jobs.append(Job(scalar.exp_nonpositive, (-abs(jobs[0].arrays[0]),), dtype))
    expected = run(jobs)
    for lanes in (1, 2):
        for actual, wanted in zip(run(jobs, (HOST, lanes)), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("dtype", sorted(ir.NARROW_FLOATS, key=NAMES.get), ids=NAMES.get)
def test_narrow_floats_are_computed_in_float32_and_rounded(dtype):
    x = corners(dtype)
    np.testing.assert_array_equal(run_map(ir.Tanh(), x).astype(np.float64), np.tanh(x.astype(np.float64)).astype(dtype))


@pytest.mark.parametrize("setup", SETUPS)
def test_softmax_s_exp(setup):
    x = np.concatenate([np.linspace(-87, 0, 100_000), -np.logspace(-40, 0, 5000)]).astype(np.float32)
    special = np.float32([0, -0.0, -88, -1e4, -3e38, -np.inf, np.nan])
    actual, edges = run([Job(scalar.exp_nonpositive, (array,), ir.F32) for array in (x, special)], setup)
    expected = np.exp(x.astype(np.float64))
    assert abs(actual - expected).max() < 2e-7
    assert (abs(actual / expected - 1) < 2.5e-7 + 8e-8 * -x).all()
    np.testing.assert_array_equal(edges, [1, 1, 0, 0, 0, 0, np.nan])


@WIDE
@pytest.mark.parametrize("setup", SETUPS)
def test_tanh_and_erf_reach_one_and_stay_there(dtype, setup):
    x = np.concatenate([np.linspace(0, 30, 100_000), np.logspace(1.5, 38, 100)]).astype(dtype)
    for actual in run([map_job(ir.Tanh(), x), map_job(ir.Erf(), x)], setup):
        assert actual.max() == 1
        assert (actual[x > 20] == 1).all()


@WIDE
@pytest.mark.parametrize("setup", SETUPS)
def test_powers_that_a_float_can_hold_are_exact(dtype, setup):
    limit = 2 << np.finfo(dtype).nmant
    x, y, expected = np.array(
        [(a, b, a**b) for a in range(-200, 200) for b in range(53) if abs(a**b) <= limit], dtype
    ).T
    np.testing.assert_array_equal(run_map(ir.Pow(), x, y, setup=setup), expected)
