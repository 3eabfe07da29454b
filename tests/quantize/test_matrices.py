"""The mode "weights" evens out a matrix's rows, and stores a tied embedding once."""

import numpy as np
import onnxruntime
import pytest
from support.compiled import random_array, trace

import netkiln
from netkiln import ir
from netkiln.quantize import Parameters, quantize

RNG = np.random.default_rng(0)
SIZES = np.exp(RNG.standard_normal(96)).astype(np.float32)
INNER = random_array(RNG, (96, 96)) * SIZES[:, None] / 16
TABLE = random_array(RNG, (2000, 96))
IDS = np.array([[5, 1999, 0, 77]])


def language_model():
    def logits(ids):
        rows = ir.take(ir.constant(TABLE), ids)
        return rows, ir.tanh(rows / SIZES @ INNER) @ TABLE.T.copy()

    return trace(logits, ids=(ir.I64, (1, "n")))


def error(graph):
    expected = np.tanh(TABLE[IDS].astype(np.float64) / SIZES @ INNER) @ TABLE.T
    return np.linalg.norm(netkiln.compile(graph).run({"ids": IDS})["y1"] - expected) / np.linalg.norm(expected)


def test_even_rows_lose_less():
    tuned, plain = (quantize(language_model(), mode="weights", weight_bits=4, tune=tune) for tune in (True, False))
    assert [bool(layer.evened) for layer in tuned.parameters.layers.values()] == [False, True, False]
    assert error(tuned.graph) < 0.12 < 0.24 < error(plain.graph)


def test_a_file_holds_a_tied_embedding_once(tmp_path):
    quantized = quantize(language_model(), mode="weights", weight_bits=4)
    netkiln.save(quantized.graph, path := tmp_path / "model.onnx")
    assert path.stat().st_size < 1.25 * TABLE.size
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    rows, logits = onnxruntime.InferenceSession(path, options).run(None, {"ids": IDS})
    np.testing.assert_allclose(rows, TABLE[IDS], 0, np.abs(TABLE).max() / 250)

    quantized.parameters.save(tmp_path / "parameters.json")
    again = quantize(language_model(), parameters=tmp_path / "parameters.json").graph
    found = netkiln.compile(again).run({"ids": IDS})
    np.testing.assert_array_equal(found["y0"], rows)
    np.testing.assert_allclose(found["y1"], logits, 0, 1e-5 * np.abs(logits).max())


@pytest.mark.parametrize(("field", "layer", "message"), [("tied_to", 1, "no look-up"), ("evened", 0, "evened")])
def test_a_choice_that_does_not_suit_its_layer_is_refused(field, layer, message):
    layers = quantize(language_model(), mode="weights", tune=False).parameters.layers
    names = list(layers)
    setattr(layers[names[layer]], field, names[2] if field == "tied_to" else True)
    with pytest.raises(netkiln.Error, match=message):
        quantize(language_model(), parameters=Parameters(layers=layers))
