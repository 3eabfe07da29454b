"""Where a model's files may lie. NNEF's and Core ML's folders are tested with those formats."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.downloads import as_download
from support.onnx_text import model_bytes

import netkiln

TESTS = Path(__file__).parents[1]
STORED = {
    ".pb": "tensorflow_formats/cases/tensorflow/keras_cnn/model.pb",
    ".pbtxt": "tensorflow_formats/cases/tensorflow/attention_pbtxt/model.pbtxt",
    ".tflite": "tensorflow_formats/cases/tflite/int8_dense/model.tflite",
    ".pt2": "torch_format/sample.pt2",
}


def model_in(folder, suffix):
    """A model whose path is not ASCII. An .onnx or a .json one has its weights in a second file."""
    folder.mkdir(parents=True)
    path = folder / f"größe 模型{suffix}"
    if suffix in STORED:
        return shutil.copyfile(TESTS / STORED[suffix], path)
    if suffix == ".json":
        netkiln.save(netkiln.load(TESTS / STORED[".pt2"]), path)
        return path
    model = onnx.load_from_string(model_bytes("g (float[n] x) => (float[?] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2000, np.float32), "w"))
    onnx.save(model, path, save_as_external_data=True, location="größe.bin")
    return path


@pytest.mark.parametrize("suffix", [*STORED, ".json", ".onnx"])
def test_a_download_cache_whose_files_are_links_loads(suffix, tmp_path):
    path = model_in(tmp_path / "é", suffix)
    outputs = list(netkiln.load(path).outputs)
    assert list(netkiln.load(as_download(path.parent, tmp_path) / path.name).outputs) == outputs


@pytest.mark.parametrize("suffix", [".json", ".onnx"])
def test_a_link_that_leaves_the_folder_is_refused(suffix, tmp_path):
    path = model_in(tmp_path / "model", suffix)
    (weights,) = set(path.parent.iterdir()) - {path}
    (tmp_path / "private").mkdir()
    weights.symlink_to(weights.rename(tmp_path / "private/weights"))
    with pytest.raises(netkiln.Error, match="outside the folder"):
        netkiln.load(path)
