"""Stores some of test_operators.py's cases with PyTorch's answers. Run it with tests/ on the path."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import torch
from support.pytorch import exported, normal
from torch.utils._pytree import tree_leaves
from torch_format.test_operators import CASES

STORED = """arithmetic bags control_flow convolutions counting data-dependent_sizes fourier indexing norms pieces pools
    sampling scatters smooth_resizing strided"""


def without_traces(node):
    """Stack traces are most of a file, and name this machine's paths."""
    return node | {"metadata": {}} if "metadata" in node else node


def store(folder, function):
    program, saved = exported(function, (normal(3, 4, 7, 6),), axes=[0]), io.BytesIO()
    torch.export.save(program.run_decompositions(), saved)
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(folder / "model.pt2", "w") as archive:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("models/model.json"):
                content = json.dumps(json.loads(content, object_hook=without_traces), separators=(",", ":"))
            if "sample_inputs" not in name:
                archive.writestr(zipfile.ZipInfo(name), content)
    x = normal(2, 4, 7, 6)
    answers = [torch.as_tensor(y).detach() for y in tree_leaves(function(x))]
    np.savez_compressed(folder / "inputs.npz", args_0=x)
    np.savez_compressed(folder / "outputs.npz", *answers)


if __name__ == "__main__":
    for name in STORED.split():
        store(Path(__file__).parent / "cases" / name, CASES[name.replace("_", " ")])
