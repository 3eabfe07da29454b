"""The template whose vectors run along the pixels, forced on every layer that it can take."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, random_array, trace

from netkiln import ir
from netkiln.backends.cpu.llvm import machine
from netkiln.backends.cpu.templates.pixelwise.plan import Pixelwise
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool, SumPool

SEEDS = range(int(os.environ.get("NETKILN_TEST_SEEDS", 12)))


@pytest.fixture
def forced(monkeypatch, seed):
    """Every other case has a cache so small that it needs several bands and slabs."""
    monkeypatch.setattr(Pixelwise, "cost", 0)
    host = replace(machine._host(), l2_bytes=[512 << 10, 24 << 10][seed // 4 % 2])
    monkeypatch.setattr(machine, "_host", lambda: host)


def geometry(rng):
    rank = int(rng.choice([1, 2, 2, 2, 3]))

    def each(*choices):
        return tuple(map(int, rng.choice(choices, rank)))

    pads = tuple(zip(each(0, 1, 2, 5), each(0, 1, 3), strict=True))
    return each(1, 2, 3, 3, 5), (each(1, 1, 2, 3, 5), each(1, 1, 2), pads)


def in_any_layout(rng, channels, rank, function):
    """A graph whose input and output each have either layout, and sizes to try it at."""
    fixed = {1: [700], 2: [23, 37], 3: [9, 10, 12]}[rank]
    spatial = ["d", "h", "w"][-rank:] if rng.random() < 0.5 else fixed
    sizes = [{"n": 1, "d": 9, "h": 9, "w": 9}, {"n": 2, "d": 10, "h": 14, "w": 40 if rank == 3 else 301}]
    reads_last, writes_last = rng.random(2) < 0.5

    def layer(x):
        y = function(x.moveaxis(-1, 1) if reads_last else x)
        return y.moveaxis(1, -1) if writes_last else y

    return trace(layer, x=("n", *spatial, channels) if reads_last else ("n", channels, *spatial)), sizes


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(rng, forced):
    window, settings = geometry(rng)
    choices = [(1, 3, 20), (1, 1, 1), (1, 19, 5), (1, 12, 12), (1, 2, 70), (5, 4, 4), (21, 1, 1), (3, 2, 17), (9, 1, 2)]
    groups, depth, columns = choices[rng.integers(len(choices))]
    w, bias = random_array(rng, (groups * columns, depth, *window)), random_array(rng, groups * columns)
    op = Conv(*settings, groups)
    graph, sizes = in_any_layout(rng, groups * depth, len(window), lambda x: ir.maximum(op(x, w, bias), -1))
    assert_agrees(graph, *sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_pool(rng, forced):
    window, settings = geometry(rng)
    op = [MaxPool, SumPool][rng.integers(2)](window, *settings)
    graph, sizes = in_any_layout(rng, int(rng.choice([1, 3, 21])), len(window), op)
    assert "pixelwise" in kernel_kinds(graph)
    assert_agrees(graph, *sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_transposed_convolution(rng):
    rank = int(rng.choice([1, 2]))
    window, strides, dilations = (
        tuple(map(int, rng.choice(x, rank))) for x in ([1, 2, 3, 4], [1, 2, 2, 3], [1, 1, 2, 3])
    )
    pads = tuple(map(tuple, rng.integers(-3, 4, (rank, 2)).tolist()))
    groups, depth, columns = [(1, 5, 3), (19, 1, 1), (2, 3, 8)][rng.integers(3)]
    w, bias = random_array(rng, (groups * depth, columns, *window)), random_array(rng, groups * columns)
    op = ConvTranspose(strides, dilations, pads, groups)
    graph, sizes = in_any_layout(rng, groups * depth, rank, lambda x: op(x, w, bias))
    assert_agrees(graph, *sizes)


@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("is_last", [False, True])
def test_a_first_convolution_reads_the_callers_layout_and_pads_in_place(is_last):
    rng = np.random.default_rng(0)
    first, second = Conv((2, 2), (1, 1), ((1, 1), (1, 1))), Conv((1, 1), (1, 1), ((0, 0), (0, 0)))

    def function(x):
        y = first(x.moveaxis(-1, 1) if is_last else x, random_array(rng, (32, 3, 3, 3)))
        return second(y, random_array(rng, (64, 32, 1, 1))).moveaxis(1, -1)

    assert "loops" not in kernel_kinds(trace(function, x=(1, 96, 96, 3) if is_last else (1, 3, 96, 96)))


@pytest.mark.parametrize("kind", [MaxPool, SumPool])
def test_a_pool_reads_a_slice_and_its_padding_in_place(kind):
    pool = kind((3, 3), (2, 2), (1, 1), ((0, 0), (0, 0)))
    graph = trace(lambda x: pool(ir.pad(x[:, 2:, 1:, :-3], [(1, 1), (2, 0)])), x=(1, 8, 30, 41))
    assert kernel_kinds(graph) == ["pixelwise"]
    assert_agrees(graph)
