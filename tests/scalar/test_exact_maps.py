"""The Maps that have one right answer give NumPy's and ml_dtypes', on every type."""

import re

import numpy as np
import pytest
from support.lanes import SETUPS, Job, all_pairs, corners, map_job, module_of, random_bits, run, run_map

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.machine import assembly, compile_module
from netkiln.backends.cpu.target import Target
from netkiln.ir.dtypes import BY_NAME, NAMES, bit_width

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = [dtype for dtype in BY_NAME.values() if dtype != ir.STRING]
MAPS = [op() for op in ir.OPERATORS.values() if issubclass(op, ir.Map) and op not in (ir.Cast, ir.Bitcast, ir.Where)]
APPROXIMATE = ir.Exp | ir.Expm1 | ir.Log | ir.Log1p | ir.Sin | ir.Cos | ir.Atan | ir.Tanh | ir.Erf | ir.Pow
ALL_SETUPS = [pytest.param(name, marks=[] if name == "host" else pytest.mark.slow) for name in SETUPS]


def samples(dtype, seed=0):
    if dtype == ir.BOOL:
        return corners(dtype)
    if dtype.itemsize == 1:
        return np.random.default_rng(seed).permutation(1 << bit_width(dtype)).astype(np.uint8).view(dtype)
    return random_bits(dtype, 2000, seed)


def operands(dtype, arity):
    edges = all_pairs(corners(dtype)) if arity == 2 else [corners(dtype)]
    return [np.concatenate([edge, samples(dtype, seed)]) for seed, edge in enumerate(edges)]


def assert_same(actual, expected, label, signed_zeros=True):
    assert actual.dtype == expected.dtype
    same = actual.view(f"u{actual.itemsize}") == expected.view(f"u{actual.itemsize}")
    same |= (actual != actual) & (expected != expected)
    wrong = np.flatnonzero(~(same if signed_zeros else same | (actual == expected)))[:5]
    assert not wrong.size, f"{label} at {wrong}: {actual[wrong]}, not {expected[wrong]}"


def check(cases, setup):
    for (op, arrays), actual in zip(cases, run([map_job(op, *arrays) for op, arrays in cases], setup), strict=True):
        # A type without NaN makes it a zero whose sign follows the NaN's, which nothing defines.
        signed_zeros = not isinstance(op, ir.Max | ir.Min) and bit_width(actual.dtype) >= 8
        assert_same(actual, op.evaluate(*arrays), f"{op} of {NAMES[arrays[-1].dtype]}", signed_zeros)


@pytest.mark.parametrize("setup", ALL_SETUPS)
@pytest.mark.parametrize("dtype", TYPES, ids=NAMES.get)
def test_operations(dtype, setup):
    exact = [op for op in MAPS if dtype in op.dtypes and not (dtype in ir.FLOATS and isinstance(op, APPROXIMATE))]
    a, b = operands(dtype, 2)
    choice = (ir.Where(), [np.arange(len(a)) % 3 == 0, a, b])
    check([choice, *((op, operands(dtype, op.arity)) for op in exact)], setup)


@pytest.mark.parametrize("setup", ALL_SETUPS)
@pytest.mark.parametrize("dtype", TYPES, ids=NAMES.get)
def test_casts(dtype, setup):
    casts = [ir.Cast(other) for other in TYPES]
    casts += [ir.Bitcast(other) for other in TYPES if bit_width(other) == bit_width(dtype) and other != dtype]
    (x,) = operands(dtype, 1)
    check([(op, [x[x == x] if isinstance(op, ir.Bitcast) else x]) for op in casts], setup)


@pytest.mark.parametrize("setup", SETUPS)
def test_narrow_floats_round_to_even_around_every_tie(setup):
    cases = []
    for dtype in sorted(ir.NARROW_FLOATS, key=NAMES.get):
        codes = np.arange(1 << bit_width(dtype), dtype=f"u{dtype.itemsize}").view(dtype)
        values = np.unique(codes.astype(np.float64))
        values = values[np.isfinite(values)]
        values = np.append(values, 2 * values[-1] - values[-2])
        cases.append((ir.Cast(ir.F32), [codes]))
        for wide in (ir.F32, ir.F64):
            ties = ((values[1:] + values[:-1]) / 2).astype(wide)
            cases.append(
                (ir.Cast(dtype), [np.concatenate([ties, *np.nextafter(ties, wide.type([[-np.inf], [np.inf]]))])])
            )
    check(cases, setup)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("dtype", [ir.F32, ir.F64], ids=NAMES.get)
def test_remainders_and_roundings_are_exact(dtype, setup):
    rng = np.random.default_rng(1)
    b = np.concatenate([random_bits(dtype, 5000), (random_bits(np.dtype(f"u{dtype.itemsize}"), 500) >> 12).view(dtype)])
    multiples = b * rng.integers(1, 1 << rng.integers(1, 40, len(b))).astype(dtype)
    near = np.concatenate([multiples, np.nextafter(multiples, dtype.type(0)), random_bits(dtype, len(b), 1)])
    halves = np.concatenate([np.arange(-50, 50, 0.25, dtype), corners(dtype)])
    check([(ir.Rem(), [near, np.tile(b, 3)]), *((op, [halves]) for op in (ir.Floor(), ir.Ceil(), ir.Round()))], setup)


def test_the_documented_corner_cases():
    least = -(2**31)
    a, b = np.int32([7, -7, 7, least]), np.int32([0, 2, -2, -1])
    assert run_map(ir.Div(), a, b).tolist() == [0, -3, -3, least]
    assert run_map(ir.Rem(), a, b).tolist() == [0, -1, 1, 0]
    assert run_map(ir.ShiftLeft(), a, np.int32([32, -1, 1, 1])).tolist() == [0, 0, 14, 0]
    assert run_map(ir.ShiftRight(), a, np.int32([32, -1, 1, 99])).tolist() == [0, -1, 3, -1]
    assert run_map(ir.Pow(), np.int32([2, -1, 0, 2]), np.int32([-1, -3, 0, 31])).tolist() == [0, -1, 1, least]
    x = np.float32([np.nan, 1e30, -1e30, -1.9, 300.5])
    assert run_map(ir.Cast(ir.I32), x).tolist() == [0, -least - 1, least, -1, 300]
    assert run_map(ir.Cast(ir.U32), x).tolist() == [0, 2**32 - 1, 0, 0, 300]
    assert run_map(ir.Cast(ir.U8), x).tolist() == [0, 255, 0, 255, 44]
    assert run_map(ir.Cast(ir.BOOL), x).all()


def with_constant(op, x, number, first=False):
    def body(value):
        pair = [value, value.k.const(number, value.ty.times(1))]
        return scalar.apply_map(op, [x.dtype] * 2, pair[::-1] if first else pair)

    return Job(body, (x,), op.result_dtype(x.dtype))


@pytest.mark.parametrize("setup", SETUPS)
def test_a_scalar_constant_may_be_either_operand(setup):
    floats, integers = corners(ir.F32), corners(ir.I32)
    cases = [(op, floats, number) for op in (ir.Max(), ir.Min(), ir.Rem()) for number in (0.0, 6.0, np.nan)]
    cases += [(op, integers, n) for op in (ir.Div(), ir.Rem(), ir.ShiftLeft(), ir.Pow()) for n in (0, -1, 7, 40)]
    for first in (False, True):
        results = run([with_constant(*case, first) for case in cases], setup)
        for (op, x, number), actual in zip(cases, results, strict=True):
            pair = [x, np.full_like(x, number)]
            assert_same(actual, op.evaluate(*pair[:: -1 if first else 1]), f"{op} with {number}", signed_zeros=False)


@pytest.mark.parametrize("exponent", [2, 3, 0.5])
def test_constant_exponents_keep_pow_s_special_cases(exponent):
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 4, -4, 0.25])
    (actual,) = run([with_constant(ir.Pow(), x, exponent)])
    assert_same(actual, np.power(x.astype(np.float64), np.full(len(x), exponent)).astype(np.float32), "pow")


X86 = Target("x86_64-unknown-linux-gnu", "x86-64", frozenset())
ARM = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
AVX512 = Target(X86.triple, "x86-64", frozenset({"avx512f", "avx512vl", "avx512bw", "avx512dq", "f16c"}), lanes=16)


@pytest.mark.parametrize("first", [False, True])
def test_relu_costs_one_instruction_and_a_constant_divisor_no_division(first):
    relu = assembly(module_of([with_constant(ir.Max(), corners(ir.F32), 0.0, first)], AVX512, 16))
    assert re.findall(r"vmaxps|vcmp|vblend", relu) == ["vmaxps"]
    assert "div" not in assembly(module_of([with_constant(ir.Div(), corners(ir.I32), 7)], AVX512, 16))


@pytest.mark.parametrize(
    "target", [X86, ARM, pytest.param(AVX512, marks=pytest.mark.slow)], ids=["sse2", "neon", "avx512"]
)
@pytest.mark.parametrize("vector", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_no_code_needs_a_library(target, vector):
    types = [ir.F64, ir.F32, ir.F16, ir.BF16, ir.I64, ir.U64, ir.I8]
    jobs = [map_job(ir.Cast(a), corners(b)) for a in types for b in types]
    jobs += [map_job(op, *[corners(t)] * op.arity) for op in MAPS for t in (ir.F64, ir.F32, ir.I64) if t in op.dtypes]
    assert undefined_symbols(compile_module(module_of(jobs, target, target.lanes if vector else 1))) == []


def undefined_symbols(elf):
    start, count = np.frombuffer(elf, "<u8", 1, 40)[0], np.frombuffer(elf, "<u2", 1, 60)[0]
    sections = np.frombuffer(elf, "<u4,<u4,<u8,<u8,<u8,<u8,<u4,<u4,<u8,<u8", count, start).tolist()
    (*_, offset, size, names, _, _, _), *_ = (section for section in sections if section[1] == 2)
    symbols = np.frombuffer(elf, "<u4,u1,u1,<u2,<u8,<u8", size // 24, offset).tolist()
    assert len(symbols) > 100
    return [elf[sections[names][4] + name :].split(b"\0")[0] for name, _, _, home, *_ in symbols if name and not home]
