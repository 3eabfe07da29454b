from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import netkiln
from netkiln.api import make_options
from netkiln.cli import options as shared
from netkiln.cli.arrays import completed, each_run, flattened
from netkiln.cli.media import takes_media
from netkiln.cli.terminal import print_json, print_table, say
from netkiln.errors import in_file
from netkiln.media import Preprocessing
from netkiln.numpy_files import write_npz
from netkiln.runtime.arrays import Array
from netkiln.runtime.conventions import as_tensor

_SHOWN = 6


@takes_media
def run(
    model: shared.ModelPath,
    inputs: shared.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .npz file for the outputs.")] = None,
    dim: shared.Dims = None,
    shape: shared.Shapes = None,
    signature: shared.Signature = None,
    seed: shared.Seed = 0,
    threads: shared.Threads = None,
    precision: shared.PrecisionChoice = "fp32",
    device: shared.Device = "cpu",
    rewrites: shared.Rewrites = True,
    disable: shared.Disable = None,
    templates: shared.Templates = True,
    json: shared.Json = False,
    *,
    preprocessing: Preprocessing,
) -> None:
    """Run a model on arrays, pictures or sounds, on a folder of those, or on seeded inputs."""
    dims = shared.parse_dims(dim)
    settings = shared.compile_settings(precision, shape, rewrites, disable, templates)
    settings["signature"] = signature
    compiled = netkiln.compile(model, threads=threads, device=device, **settings)
    outputs, report, made_up = {}, {}, {}
    last_shapes = None
    for label, given in each_run(model, inputs or [], compiled.inputs, preprocessing):
        # Making inputs up reads the model again, so it is done only when the given sizes change.
        if (shapes := [np.shape(array) for array in given.values()]) != last_shapes:
            last_shapes = shapes
            arrays = completed(model, compiled.inputs, given, dims, seed, make_options(**settings))
            made_up = {name: array for name, array in arrays.items() if name not in given}
        with in_file(label or None):
            results = compiled.run(given | made_up)
        for name, array in flattened({name: as_tensor(y) for name, y in results.items()}).items():
            key = f"{label}/{name}" if label else name
            report[key] = _describe(array)
            if output is not None:
                outputs[key] = array
    if output is not None:
        write_npz(output, outputs)
    if json:
        print_json({"outputs": report, "made_up_inputs": list(made_up)})
        return
    if made_up:
        seeded = flattened(made_up)
        shown = (f"{name} {list(array.shape)}" for name, array in seeded.items())
        say(f"made up with seed {seed}: {', '.join(shown)}")
    print_table(["~output", "type", "first values"], ((name, *_cells(**row)) for name, row in report.items()))


def _describe(array: Array) -> dict[str, Any]:
    first = array.flat[:_SHOWN]
    plain = first if first.dtype.kind in "biuO" else first.astype(np.float64)
    return {"dtype": array.dtype.name, "shape": array.shape, "first": plain.tolist()}


def _cells(dtype: str, shape: tuple[int, ...], first: list[Any]) -> tuple[str, str]:
    words = [f"{x:.4g}" if isinstance(x, float) else repr(x) for x in first] + ["..."] * (int(np.prod(shape)) > _SHOWN)
    return f"{dtype}{list(shape)}", " ".join(words)
