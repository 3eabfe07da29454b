"""Kernels that change a layout, at sizes that fill no vector exactly, and between guard pages."""

import pytest
from support.compiled import assert_agrees, launches, trace

from netkiln import ir

SIZES = [{"m": 1, "n": 1}, {"m": 16, "n": 32}, {"m": 37, "n": 1043}, {"m": 0, "n": 5}]


@pytest.fixture(autouse=True)
def guarded(seed, rng, monkeypatch):
    monkeypatch.setenv("NETKILN_GUARD", "start" if seed % 3 == 2 else "end")


def only_kernel(graph):
    (launch,) = launches(graph)
    return launch.op.kernel


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate([ir.F32, ir.F32, ir.F16, ir.I64, ir.U8, ir.I8])))
def test_transposed_operands_are_loaded_in_squares(dtype):
    def function(a, b, c):
        return ir.maximum(a.transpose(0, 2, 1), b) - c.transpose()

    graph = trace(function, a=(dtype, (2, "m", "n")), b=(dtype, ("n", "m")), c=(dtype, ("m", "n")))
    assert only_kernel(graph).across is not None
    assert_agrees(graph, *SIZES, tolerance=0)


@pytest.mark.parametrize(
    ("seed", "dtype", "count"), [(0, ir.F32, 2), (1, ir.F32, 3), (2, ir.F32, 4), (3, ir.F64, 2), (4, ir.U8, 3)]
)
def test_a_short_last_axis_is_interleaved(dtype, count):
    def function(planes, pixels):
        return (planes.transpose(0, 2, 1) - pixels[..., ::-1])[:, 1:]

    graph = trace(function, planes=(dtype, ("m", count, "n")), pixels=(dtype, ("m", "n", count)))
    assert only_kernel(graph).interleaved
    assert_agrees(graph, *SIZES, tolerance=0)


@pytest.mark.parametrize("seed", range(2))
def test_two_short_axes_are_interleaved_together():
    graph = trace(lambda x: x.transpose(0, 3, 2, 1), x=("m", 2, 2, "n"))
    assert len(only_kernel(graph).interleaved) == 2
    assert_agrees(graph, *SIZES, tolerance=0)


@pytest.mark.parametrize(
    ("seed", "dtype", "step"), [(0, ir.F32, 2), (1, ir.F32, 3), (2, ir.I64, 4), (4, ir.U8, 3), (8, ir.F16, 4)]
)
def test_short_strides_read_no_further_than_their_elements(dtype, step):
    graph = trace(lambda x: (x[:, ::step], ir.pad(x[:, ::step], [(3, 2)])), x=(dtype, ("m", "n")))
    assert_agrees(graph, *SIZES, {"m": 1, "n": 31 * step + 1}, tolerance=0)
