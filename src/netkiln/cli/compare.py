from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import netkiln
from netkiln import formats
from netkiln.api import make_options
from netkiln.cli import options as shared
from netkiln.cli.arrays import flattened, gather_inputs
from netkiln.cli.media import takes_media
from netkiln.cli.terminal import print_json, print_table, say
from netkiln.media import MEDIA_SUFFIXES, Preprocessing
from netkiln.numpy_files import SUFFIXES, write_npz

if TYPE_CHECKING:
    from netkiln.analysis.compare import Comparison, Side
    from netkiln.ir import Graph

Way = Literal["compiled", "reference", "bf16", "quantized", "onnxruntime"]
_DIFFERENT = 3  # 1 is an error, and 2 a mistake in the arguments


@takes_media
def compare(
    model: Annotated[Path, typer.Argument(metavar="A", help="The model that is trusted.", show_default=False)],
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[B] [INPUT]...", help="The other model, if any; then inputs, as for `run`."),
    ] = None,
    expected: Annotated[Way | None, typer.Option(help="How A runs: compiled, or reference if it is alone.")] = None,
    actual: Annotated[Way, typer.Option(help="How B runs, or A again.")] = "compiled",
    tolerance: Annotated[float, typer.Option(min=0, help="The relative distance that counts as differing.")] = 1e-3,
    cut: Annotated[Path | None, typer.Option(help="Write the first differing layer as this model.")] = None,
    layer: Annotated[str | None, typer.Option(help="With --cut: the layer to take instead.")] = None,
    dim: shared.Dims = None,
    seed: shared.Seed = 0,
    html: shared.Html = None,
    json: shared.Json = False,
    *,
    preprocessing: Preprocessing,
) -> None:
    """Run two models, or one in two ways, and name the first layer that differs. Exits with 3 if one does."""
    from rich.console import Console

    from netkiln.analysis import compare as analysis
    from netkiln.analysis.compare.comparison import LAYER_HEADINGS
    from netkiln.runtime.variants import describe

    files = list(others or ())
    second = Path(files.pop(0)) if files and not files[0].lower().endswith(SUFFIXES + MEDIA_SUFFIXES) else None
    if cut is not None:
        formats.format_to_write(cut)
    elif layer is not None:
        raise typer.BadParameter("it chooses the layer for --cut, which is missing", param_hint="--layer")
    first = netkiln.load(model)
    dims = shared.parse_dims(dim)
    inputs, _ = gather_inputs(model, describe(first).inputs, files, dims, seed, make_options(), preprocessing)
    inputs = {name: inputs[name] for name in first.declared if name in inputs} | inputs
    expected = expected or ("compiled" if second else "reference")

    def side(path: Path, graph: Graph, way: Way) -> Side:
        if way != "quantized":
            return analysis.open_side(path, graph, way, inputs)
        from netkiln.quantize import quantize

        return analysis.open_side(path, quantize(graph, [inputs]).graph, "compiled", inputs)

    with Console(stderr=True).status("comparing"):
        sides = side(model, first, expected), side(second or model, netkiln.load(second) if second else first, actual)
        result = analysis.compare(*sides, tolerance)
    written = _cut(result, cut, layer) if cut is not None else []
    if html is not None:
        from netkiln.analysis.page.reports import comparison_page

        comparison_page(result, f"{(second or model).name} ({actual}) against {model.name} ({expected})").write(html)
        written.append(html)
    layers = list(result.layers.values())
    if json:
        report = {"agrees": result.agrees, "first": result.first, "outputs": result.outputs, "layers": layers}
        print_json(report | {"written": list(map(str, written))})
    else:
        print_table([f"~{LAYER_HEADINGS[0]}", *LAYER_HEADINGS[1:]], (each.cells() for each in layers))
        say("\n".join(["", result.verdict(), *(f"wrote {path}" for path in written)]))
    raise typer.Exit(0 if result.agrees else _DIFFERENT)


def _cut(result: Comparison, path: Path, name: str | None) -> list[Path]:
    if (layer := result.first if name is None else result.named(name)) is None:
        return []
    graph, inputs, outputs = result.cut(layer)
    written = [path, path.with_suffix(".inputs.npz"), path.with_suffix(".outputs.npz")]
    netkiln.save(graph, path)
    write_npz(written[1], flattened(inputs))
    write_npz(written[2], outputs)
    return written
