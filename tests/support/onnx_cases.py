"""Runs ONNX's node tests, or a folder of cases, in this process.

python -m support.onnx_cases PATTERN [--engine reference|compile|onnxruntime] [--via onnx|json] [--folder DIR] [--trace]
"""

import argparse
import collections
import functools
import os
import pickle
import re
import sys
import tempfile
import traceback
from pathlib import Path

import filelock
import onnx
import platformdirs
from check import Case, compare, folder_cases, onnx_cases

import netkiln


@functools.cache
def node_folder():
    """Making the node tests takes a while, so they are kept in the user's cache. An emulator is given its host's."""
    if given := os.environ.get("NETKILN_NODE_TESTS"):
        return Path(given)
    folder = platformdirs.user_cache_path("netkiln-tests") / f"onnx-{onnx.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "complete").exists():
            _store_node_tests(folder)
            (folder / "complete").touch()
    return folder


def _store_node_tests(folder):
    for case in onnx_cases(folder):
        (folder / f"{case.name}.pickle").write_bytes(pickle.dumps((case.inputs, case.outputs, case.rtol, case.atol)))


def node_names(pattern=""):
    return sorted(path.stem for path in node_folder().glob("*.onnx") if re.search(pattern, path.stem))


def node_case(name):
    return Case(name, node_folder() / f"{name}.onnx", *pickle.loads((node_folder() / f"{name}.pickle").read_bytes()))


def folder_case(folder):
    (case,) = folder_cases(folder)
    return case


def check_outputs(outputs, case):
    assert list(outputs) == list(case.outputs), f"the outputs are {list(outputs)}"
    compare(list(outputs.values()), list(case.outputs.values()), case)


def _load(path):
    from netkiln.formats.onnx import read

    return read(path) if path.suffix == ".onnx" else netkiln.load(path)


def _reference(path, inputs):
    from netkiln.reference import evaluate

    return evaluate(_load(path), inputs)


def _onnxruntime(path, inputs):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(path, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


ENGINES = {
    "reference": _reference,
    "compile": lambda path, inputs: netkiln.compile(path).run(inputs),
    "onnxruntime": _onnxruntime,
}


def run(case, engine="reference", via=None):
    """The engine's outputs, after saving the model in the format `via` if one is given."""
    with tempfile.TemporaryDirectory() as scratch:
        path = case.path
        if via:
            netkiln.save(_load(case.path), path := Path(scratch, f"model.{via}"))
        if via == "onnx":
            onnx.checker.check_model(path, full_check=True)
        return ENGINES[engine](path, case.inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--engine", default="reference", choices=list(ENGINES))
    parser.add_argument("--via")
    parser.add_argument("--folder", type=Path, help="a folder of cases, in place of the node tests")
    parser.add_argument("--trace", action="store_true", help="print each failure's traceback")
    args = parser.parse_args()
    if args.folder:
        cases = (case for case in folder_cases(args.folder) if re.search(args.pattern, case.name))
    else:
        cases = map(node_case, node_names(args.pattern))
    counts = collections.Counter()
    for case in cases:
        outcome = "refused"
        try:
            outputs = run(case, args.engine, args.via)
            outcome = "wrong"
            check_outputs(outputs, case)
            outcome = "right"
        except Exception as error:
            detail = " ".join(str(error).replace(f"{case.path}: ", "").split())[:200]
            print(f"{outcome:8} {case.name}  {type(error).__name__}: {detail}", flush=True)
            if args.trace:
                traceback.print_exc()
        counts[outcome] += 1
    print(*(f"{name} {counts[name]}" for name in ("right", "wrong", "refused")), "of", counts.total())
    return 0 if 0 < counts["right"] == counts.total() else 1


if __name__ == "__main__":
    sys.exit(main())
