"""Given the quantiser's parameters, the simulated machine and the CPU's int8 model agree."""

import numpy as np
import pytest
from support.commands import command

import netkiln
from netkiln import ir
from netkiln.build import Conv, Relu, named, trace
from netkiln.quantize import quantize, simulate

POINT = Conv((1,), (1,), ((0, 0),))
SIZES = np.geomspace(1, 100, 8, dtype=np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def decibels(got, want):
    return 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want))


def network(x):
    """Channels of very unlike sizes, after a root that a coarse table would spoil."""
    x = ir.sqrt(x * x)
    x = named("first", Relu()(POINT(x, normal(1, 8, 6, 1) * SIZES[:, None, None])))
    return {"y": POINT(x, normal(2, 5, 8, 1) / SIZES[:, None], normal(3, 5))}


@pytest.fixture(scope="module")
def case():
    graph, data = trace(network, x="f32[1, 6, 40]"), [normal(seed, 1, 6, 40) for seed in range(10, 18)]
    return graph, data, quantize(graph, data)


def test_the_two_agree_and_without_the_parameters_they_do_not(case):
    graph, data, quantized = case
    on_the_cpu = netkiln.compile(quantized.graph).run({"x": data[0]})["y"]
    tuned = simulate(graph, data, parameters=quantized.parameters)
    assert decibels(tuned.layers["y"].real, on_the_cpu) > 30
    assert decibels(simulate(graph, data).layers["y"].real, on_the_cpu) < 20


def test_the_command_widens_only_the_settings_that_are_not_given(case, tmp_path):
    graph, data, _ = case
    netkiln.save(graph, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", data[0])
    quantize(tmp_path / "model.onnx", data).parameters.save(tmp_path / "parameters.json")
    files = tmp_path / "model.onnx", "--data", tmp_path / "x.npy", "--parameters", tmp_path / "parameters.json"
    settings = command("simulate", *files, "--accumulator-bits", 32, "--json")["settings"]
    assert (settings["accumulator_bits"], settings["table_bits"]) == (32, 16)
