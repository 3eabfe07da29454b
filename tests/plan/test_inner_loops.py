"""The microkernels of CPUs that cannot be timed here keep their sums in registers, and do little but multiply."""

from dataclasses import replace

import pytest
from support.inner_loops import GRAPHS, loops_of

from netkiln.backends.cpu.micro.integers import NeonQuads, for_bytes
from netkiln.runtime.export.targets import TARGETS

slow = pytest.mark.slow
WIDTHS = [16, pytest.param(12, marks=slow)]
"""The columns of the two usual tiles, which are 6 and 8 rows tall."""


@pytest.mark.parametrize("columns", WIDTHS)
@pytest.mark.parametrize(
    ("graph", "target", "precision", "instruction", "least_share"),
    [
        ("floats", "aarch64", "fp32", "fmla", 0.55),
        ("halves", "aarch64", "fp32", "fmla", 0.5),
        ("floats", "aarch64", "bf16", "fmla", 0.5),
        ("signed", "aarch64", "fp32", "smlal2?", 0.65),
        ("signed", "aarch64-dotprod", "fp32", "sdot", 0.55),
        ("signed", "aarch64-i8mm", "fp32", "smmla", 0.5),
        ("unsigned", "aarch64-i8mm", "fp32", "usmmla", 0.5),
        ("floats", "aarch64-i8mm", "bf16", "bfmmla", 0.5),
        pytest.param("4-bit", "aarch64", "fp32", "fmla", 0.4, marks=slow),
        pytest.param("8-bit", "aarch64", "fp32", "fmla", 0.4, marks=slow),
    ],
)
def test_a_product_spills_nothing(graph, target, precision, instruction, least_share, columns):
    check(loops_of(GRAPHS[graph](columns), target, precision, instruction), instruction, least_share)


@slow
@pytest.mark.parametrize(("precision", "instruction"), [("fp32", "fmla"), ("bf16", "bfdot")])
def test_attention_spills_nothing(precision, instruction):
    check(loops_of(GRAPHS["attention"](64), "aarch64-i8mm", precision, instruction), instruction, 0.55)


def check(loops, instruction, least_share):
    assert loops[0].count(instruction) >= least_share * len(loops[0].lines)
    assert [loop.stack_accesses for loop in loops] == [0] * len(loops)
    assert not loops[0].count("dup|ld1r"), "a row's word is broadcast, where the multiplication could take its lane"


@pytest.mark.parametrize("graph", ["4-bit", pytest.param("8-bit", marks=slow)])
@pytest.mark.parametrize(
    ("target", "instruction"), [("aarch64-dotprod", "sdot"), ("aarch64-i8mm", "smmla"), ("vnni", "vpdpbusd")]
)
def test_a_block_of_rounded_rows_touches_the_stack_only_for_its_totals(graph, target, instruction):
    loops = loops_of(GRAPHS[graph](64), target, "int8", instruction)
    assert len(loops) == 4  # for 1, 2, 4 and 6 rows
    for loop in loops:
        # Each vector of sums becomes floats once, and its total is then loaded and stored.
        assert loop.stack_accesses == 2 * loop.count("scvtf|vcvtdq2ps")


def test_a_cpu_whose_matrix_instructions_are_slow_keeps_the_dot_product():
    slow_one, quick_one = (replace(TARGETS["aarch64-i8mm"], cpu=cpu) for cpu in ("apple-m2", "neoverse-v1"))
    assert isinstance(for_bytes(slow_one), NeonQuads) and not slow_one.has_fast_bf16
    assert for_bytes(quick_one).group == 8 and quick_one.has_fast_bf16
