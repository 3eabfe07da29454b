"""Graphs whose plans and code must not grow faster than their operands."""

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, planned, trace

from netkiln import ir
from netkiln.backends.cpu.kernels import Kernels
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.planning import plan
from netkiln.backends.cpu.previews import WORTH_PREVIEWS
from netkiln.ops.convolution import Conv
from netkiln.plan.launch import single_launches

BATCHES = [{"n": 0}, {"n": 1}, {"n": 7}, {"n": 1500}]


def functions_of(graph):
    """The distinct functions that the graph's launches start in."""
    kernels = Kernels(host_target())
    return {kernels.routine(node.op.kernel).function for node in single_launches(planned(graph))}


def test_kernels_that_differ_in_a_constant_index_are_one():
    graph = trace(lambda x: [ir.exp(x[:, at]) for at in range(12)], x=("n", 13, 11))
    assert len(functions_of(graph)) == 1
    assert_agrees(graph, {"n": 3})


def test_kernels_that_differ_in_an_integer_factor_are_one():
    graph = trace(lambda x: [x * factor for factor in (3, -61, 85, 1000)], x=(ir.I32, ("n", 11)))
    assert len(functions_of(graph)) == 1
    assert_agrees(graph, {"n": 3})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_many_narrow_parts_are_one_launch(axis):
    def function(x):
        parts = [x[:, at : at + 1 + at % 3] * (at + 2) if at % 4 else x[:, :2] for at in range(20)]
        return ir.concat([part.moveaxis(1, axis) for part in parts], axis)

    graph = trace(function, x=("n", 23, 3) if axis else (5, 23, 3))
    assert kernel_kinds(graph).count("parts") == 1
    assert len(kernel_kinds(graph)) <= 2
    assert_agrees(graph, *BATCHES)


def test_wide_and_checked_parts_stay_out_of_the_table():
    def function(x, wide, at):
        return ir.concat([*(x[:, nth : nth + 1] + nth for nth in range(12)), wide, ir.take(x, at % 12, 1)], 1)

    graph = trace(function, x=("n", 12), wide=("n", 5000), at=(ir.I64, (3,)))
    assert sorted(kernel_kinds(graph)) == ["loops", "loops", "loops", "parts"]  # the first finds the indices
    assert_agrees(graph, {"n": 0}, {"n": 70})


@pytest.mark.parametrize(("seed", "channels", "appends"), [(0, 8, True), (1, 16, False), (2, 3, True)])
def test_a_dense_block_has_a_few_launches_for_each_layer(rng, channels, appends):
    layers = 14

    def function(x):
        maps = [x]
        for _ in range(layers):
            w = rng.standard_normal((channels, channels * len(maps), 3, 3), ir.F32) / 16
            y = Conv((1, 1), (1, 1), ((1, 1), (1, 1)))(ir.maximum(ir.concat(maps, 1), 0), ir.constant(w))
            maps = [*maps, y] if appends else [y, *maps]
        return ir.concat(maps, 1)

    graph = trace(function, x=("n", channels, 9, 7))
    assert len(kernel_kinds(graph)) <= 4 * layers + 4
    assert_agrees(graph, {"n": 1}, {"n": 3})


def test_pixelwise_layers_share_one_function():
    rng = np.random.default_rng(0)

    def function(x):
        for taps, stride, outputs in (3, 1, 5), (5, 2, 3), (1, 1, 2):
            w = rng.standard_normal((outputs, x.shape[1], taps, taps), ir.F32)
            x = ir.tanh(Conv((stride, stride), (1, 1), ((taps // 2, taps // 2),) * 2)(x, ir.constant(w)))
        return x

    graph = trace(function, x=("n", 3, 45, 67))
    assert kernel_kinds(graph) == ["pixelwise"] * 3
    assert len(functions_of(graph)) == 1
    assert_agrees(graph, {"n": 1}, {"n": 3})


def test_a_preview_has_the_function_of_the_real_product():
    rng = np.random.default_rng(0)

    def function(x):
        for _ in range(WORTH_PREVIEWS // 3 + 1):
            x = ir.tanh(x @ (rng.standard_normal((24, 24), ir.F32) / 5))
        return x

    graph, kernels, told = trace(function, x=("n", 24)), Kernels(host_target()), []
    launched = [node.op.kernel for node in single_launches(plan(graph, host_target(), on_kernel=told.append))]
    assert told[0] not in launched
    assert kernels.routine(told[0]).function == kernels.routine(launched[0]).function
