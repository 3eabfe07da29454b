"""Valid models of every format, and how each reader is given a changed copy."""

import shutil
import signal
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

from random_graphs.cases import draw_case
from support.graphs import awkward_graph

import netkiln
from damage.onnx_seeds import classical_models, operator_models, structured_models
from netkiln import ir

_TESTS = Path(__file__).parents[1]
_CASES = {
    "nnef": ("nnef/cases/*/*", "**/graph.nnef"),
    "nnef-tensor": ("nnef/cases/*/*", "**/*.dat"),
    "graphdef": ("tensorflow_formats/cases/tensorflow/*/model.pb", None),
    "graphdef-text": ("tensorflow_formats/cases/tensorflow/*/model.pbtxt", None),
    "tflite": ("tensorflow_formats/cases/tflite/*/model.tflite", None),
    "coreml": ("coreml/cases/*/model.mlpackage", "**/*.mlmodel"),
    "coreml-network": ("coreml/cases/*/model.mlmodel", None),
    "torch": ("torch_format/**/*.pt2", "**/*.json"),
    "torch-zip": ("torch_format/sample.pt2", None),
}
"""A pattern for the models and, if they are folders or archives, one for the files in them to change."""

_MADE = {"onnx-structured": structured_models, "onnx-operators": operator_models, "onnx-classical": classical_models}
"""Functions that write their models into a folder."""

READERS = [*_CASES, *_MADE, "json", "onnx", "text"]
_MOST_BYTES = 3 << 30
_MOST_SECONDS = 10


class Sample(NamedTuple):
    model: Path
    file: Path
    """The model itself, or a file of it, which may be overwritten."""
    unzipped: Path | None = None
    """The folder that holds the file, if the model is a zip file of that folder."""

    def loads(self, content):
        """Whether the model loads with this content in its file. Anything but a netkiln.Error propagates."""
        original = self.file.read_bytes()
        self.file.write_bytes(content)
        if self.unzipped:
            _zip(self.unzipped, self.model)
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
        try:
            ir.parse(content.decode(errors="replace")) if self.model.suffix == ".text" else netkiln.load(self.model)
        except netkiln.Error as error:
            if isinstance(error.__context__, MemoryError) and self.model.suffix != ".text":
                raise  # a limit should have come first, since most processes have no cap
            return False
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            self.file.write_bytes(original)
        return True


def _zip(folder, path):
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            archive.write(file, file.relative_to(folder))


def samples(reader, folder):
    """Copies of the reader's valid models, in the folder."""
    if reader in _MADE:
        return [Sample(path, path) for path in _MADE[reader](folder)]
    if reader not in _CASES:
        graphs = [*[awkward_graph()] * (reader != "onnx"), *(draw_case(seed).graph for seed in range(40))]
        paths = (_saved(graph, folder / f"{at}.{reader}") for at, graph in enumerate(graphs))
        return [Sample(path, path) for path in paths if path]
    models, files = _CASES[reader]
    found = []
    for at, model in enumerate(sorted(_TESTS.glob(models))):
        copy = folder / f"{at}{model.suffix}"
        if files is None:
            found.append(Sample(copy, shutil.copyfile(model, copy)))
        elif model.is_dir():
            found += [Sample(copy, file) for file in sorted(shutil.copytree(model, copy).glob(files))]
        elif zipfile.is_zipfile(model):
            shutil.unpack_archive(model, unzipped := folder / str(at), "zip")
            members = (file for file in sorted(unzipped.glob(files)) if file.stat().st_size > 100)  # not empty tables
            found += [Sample(copy, file, unzipped) for file in members]
    return found


def _saved(graph, path):
    try:
        path.write_text(ir.show(graph, most=None), "utf-8") if path.suffix == ".text" else netkiln.save(graph, path)
    except netkiln.Error:
        return None
    return path


def limit_process():
    import resource  # Windows lacks it

    def give_up(*_):
        raise KeyboardInterrupt(f"loading took over {_MOST_SECONDS} s")  # a reader may catch any Exception

    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGVTALRM, give_up)
    warnings.simplefilter("ignore")
