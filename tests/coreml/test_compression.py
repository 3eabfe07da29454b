"""Weights that coremltools has compressed stay so, and act as the floats that it expands them to."""

import warnings
from copy import deepcopy

import numpy as np
import pytest
from support.compiled import stored_bits
from support.coreml import Builder as mb
from support.coreml import converted, ct, random

import netkiln

X = random(1, 128, 5, 6)
KERNEL, MATRIX = random(64, 128, 3, 1), random(64, 384)
KERNEL[5] = 0.25  # a channel whose range is empty
LINEAR, PALETTE = "_linear_quantization", "_lookup_table_quantization_linear"
optimize = ct.optimize.coreml


def network(x):
    y = mb.conv(x=x, weight=KERNEL, bias=random(64))
    return mb.linear(x=mb.reshape(x=y, shape=[3, 384]), weight=MATRIX)


def assert_stays_compressed(folder, compressed, expanded, suffix, bits):
    compressed.save(str(folder / f"compressed{suffix}"))
    expanded.save(str(folder / f"expanded{suffix}"))
    graph = netkiln.load(folder / f"compressed{suffix}")
    assert stored_bits(graph, KERNEL.size + MATRIX.size) < bits
    (got,), (want,) = (netkiln.compile(g).run({"x": X}).values() for g in (graph, folder / f"expanded{suffix}"))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


def palettes(**options):
    config = optimize.OptimizationConfig(optimize.OpPalettizerConfig("uniform", **options))
    return lambda model: optimize.palettize_weights(model, config)


def integers(**options):
    config = optimize.OptimizationConfig(optimize.OpLinearQuantizerConfig(**options))
    return lambda model: optimize.linear_quantize_weights(model, config)


@pytest.mark.parametrize(
    ("target", "compress", "bits"),
    [
        (ct.target.iOS16, palettes(nbits=4), 5.5),
        (ct.target.iOS16, palettes(nbits=6), 9.5),
        (ct.target.iOS18, palettes(nbits=4, granularity="per_grouped_channel", group_size=8), 5.5),
        (ct.target.iOS18, palettes(nbits=4, enable_per_channel_scale=True), 14),  # it makes a palette for each input
        (ct.target.iOS16, integers(mode="linear"), 9),
        (ct.target.iOS18, integers(dtype="int4", granularity="per_block", block_size=32), 5.5),
    ],
)
def test_compressed_programs(tmp_path, target, compress, bits):
    with warnings.catch_warnings(action="ignore"):
        model = compress(ct.models.MLModel(str(converted(tmp_path, network, X, target=target)), skip_model_load=True))
        assert_stays_compressed(tmp_path, model, optimize.decompress_weights(model), ".mlpackage", bits)


@pytest.mark.parametrize(("nbits", "mode"), [(8, LINEAR), (4, LINEAR), (4, PALETTE)])
def test_compressed_networks(tmp_path, nbits, mode):
    tools = ct.models.neural_network.quantization_utils
    with warnings.catch_warnings(action="ignore"):
        spec = ct.utils.load_spec(str(converted(tmp_path, network, X, flavour="neuralnetwork")))
        compressed = ct.models.MLModel(deepcopy(tools._quantize_spec_weights(spec, nbits, mode)), skip_model_load=True)
        tools._dequantize_nn_spec(spec.neuralNetwork)
        expanded = ct.models.MLModel(spec, skip_model_load=True)
    assert_stays_compressed(tmp_path, compressed, expanded, ".mlmodel", nbits + 1.5)
