"""`netkiln quantize` and `netkiln simulate`."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.commands import command
from support.onnx_cases import ENGINES

import netkiln
from netkiln.build import trace

MATRIX = np.random.default_rng(0).standard_normal((40, 6), np.float32)
SAMPLES = np.random.default_rng(1).standard_normal((3, 8, 40), np.float32)
STORED_MANIFEST = Path(__file__).with_name("manifest_v1.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    netkiln.save(trace(lambda x: {"dense": x @ MATRIX}, x="f32[n, 40]"), "model.onnx")
    (tmp_path / "données").mkdir()
    np.save("données/0.npy", SAMPLES[0])
    np.save("données/1.npy", SAMPLES[1].astype(np.float64))
    np.savez("données/2.npz", x=SAMPLES[2])


def test_an_edited_parameter_file_is_fed_back(tmp_path):
    def error():
        got = ENGINES["onnxruntime"]("int8.onnx", {"x": SAMPLES[0]})["dense"]
        return np.abs(got - SAMPLES[0] @ MATRIX).max()

    assert "the SNR is" in command("quantize", "model.onnx", "int8.onnx", "--data", "données")
    assert 1e-3 < error() < 0.3
    content = json.loads((path := tmp_path / "int8.quantization.json").read_text())
    content["layers"]["dense"] = {"weights": "float"}
    path.write_text(json.dumps(content))
    report = command("quantize", "model.onnx", "int8.onnx", "--parameters", path, "--json")
    assert report["snr"] is None
    assert error() < 1e-4


def test_simulate_reports_and_dumps_each_layer(tmp_path):
    line = "simulate model.onnx --data données --input données/2.npz --layer dense=16,4 --dump vectors"
    assert command(*line.split()).splitlines()[2].split()[:3] == ["dense", "mat_mul", "16"]
    vectors = np.load(tmp_path / "vectors" / "0001_dense.npz")
    assert np.abs(vectors["weights"]).max() == 7
    np.testing.assert_allclose(vectors["reference"], SAMPLES[2] @ MATRIX, atol=1e-4)


def test_a_manifest_keeps_all_that_the_stored_one_has():
    """Its numbers follow from docs/fixed-point.md: the peaks are 1 and 1.5, and 1.25 saturates on entry."""
    netkiln.save(trace(lambda x: {"dense": x @ np.float32([[1], [0.5]])}, x="f32[1, 2]"), "sum.json")
    np.save("calibration.npy", np.float32([[1, 1]]))
    np.save("test.npy", np.float32([[1.25, 0]]))
    command("simulate", "sum.json", "--data", "calibration.npy", "--input", "test.npy", "--dump", "vectors")
    written, stored = (json.loads(path.read_text()) for path in (Path("vectors/manifest.json"), STORED_MANIFEST))
    assert written["version"] == stored["version"]
    assert written["settings"].items() >= stored["settings"].items()
    for layer, wanted in zip(written["layers"], stored["layers"], strict=True):
        assert layer.items() >= wanted.items()


def test_a_classifier_reaches_a_target_on_its_probabilities(tmp_path):
    from support.coreml import Builder, converted, ct

    def network(x):
        return Builder.softmax(x=Builder.linear(x=x, weight=MATRIX.T / 4))

    config = ct.ClassifierConfig(list("abcdef"))
    model = converted(tmp_path / "classifier", network, SAMPLES[0, :1], classifier_config=config)
    np.save("one.npy", SAMPLES[0, :1])
    arguments = ["quantize", model, "int8.onnx", "--data", "one.npy", "--json"]
    report = command(*arguments, "--min-snr", 20)
    _, shares = netkiln.compile("int8.onnx").run({"x": SAMPLES[0, :1]}).values()
    wanted = np.exp(SAMPLES[0, 0].astype(float) @ MATRIX / 4)
    wanted /= wanted.sum()
    measured = 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(list(shares.values()) - wanted))
    assert (report["snr"], report["widened"]) == (pytest.approx(measured, abs=0.1), [])
    assert len(command(*arguments, "--min-snr", measured + 10)["widened"]) == 1


def test_samples_of_a_type_that_numpy_stores_as_bytes_are_read():
    netkiln.save(trace(lambda x: x.astype(np.float32) @ MATRIX, x="bf16[n, 40]"), "narrow.onnx")
    np.save("narrow.npy", SAMPLES[0].astype(ml_dtypes.bfloat16))
    assert command("quantize", "narrow.onnx", "int8.onnx", "--data", "narrow.npy", "--json")["snr"] > 30


@pytest.mark.parametrize("line", ["quantize model.onnx out.onnx --data données", "simulate model.onnx --data données"])
def test_a_bad_sample_stops_the_command_and_is_named(tmp_path, line):
    np.save("données/3.npy", np.full((8, 40), np.nan))
    assert 'données/3.npy: the input "x" holds NaN' in command(*line.split(), status=1)
    assert not (tmp_path / "out.onnx").exists()
