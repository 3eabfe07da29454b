import warnings
from pathlib import Path
from typing import Annotated

import typer

from netkiln.api import make_options, with_state
from netkiln.cli import options as shared
from netkiln.cli.arrays import read_inputs
from netkiln.cli.terminal import print_json, print_table, say
from netkiln.contents import cache_folder
from netkiln.errors import in_file
from netkiln.runtime.builds import Options
from netkiln.runtime.entries import name_of
from netkiln.runtime.families import FAMILIES, HOST

_Models = Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Models in any format.", show_default=False)]
_Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="NAME", help=f"{HOST}, the default, or any of {', '.join(FAMILIES)}."),
]
_Samples = Annotated[
    list[str] | None, typer.Option("--inputs", metavar="FILE.npz", help="Also build what a run on these needs.")
]
_State = Annotated[
    list[str] | None, typer.Option(metavar="INPUT=OUTPUT", help="An input that an output feeds; or auto.")
]
_General = Annotated[bool, typer.Option(help="Also build for runs that break the first build's assumptions.")]


def compile(
    models: _Models,
    targets: _Targets = None,
    samples: _Samples = None,
    general: _General = True,
    dim: shared.Dims = None,
    shape: shared.Shapes = None,
    state: _State = None,
    signature: shared.Signature = None,
    precision: shared.PrecisionChoice = "fp32",
    rewrites: shared.Rewrites = True,
    disable: shared.Disable = None,
    templates: shared.Templates = True,
    json: shared.Json = False,
) -> None:
    """Fill the cache ahead of time, for this CPU or for families of CPUs."""
    from netkiln.runtime.ahead import Filler

    settings = shared.compile_settings(precision, shape, rewrites, disable, templates)
    options = make_options(dims=shared.parse_dims(dim), signature=signature, **settings)
    options = with_state(options, "auto" if state == ["auto"] else _parse_state(state))
    fillers = []
    for model in dict.fromkeys(models):
        fillers.append(filler := Filler(model, options, targets or [HOST]))
        interface = filler.fill(general).interface
        if interface.is_merged:  # a sample is the first run of a sequence, which has builds of its own
            fillers.append(filler := Filler(model, options._replace(opening=True), targets or [HOST]))
            interface = filler.fill(general).interface
        for sample in samples or ():
            filler.fill_for(read_inputs([sample], interface.inputs))
        if interface.generic and not samples:
            warnings.warn(f"{model}: its ranks depend on its inputs, so it needs --inputs to be built", stacklevel=1)
        _describe_for_sessions(model)
    for filler in fillers:
        filler.require_kept()

    rows = [(each.name, x.target, name_of(x.variant), x.is_new) for each in fillers for x in each.filled.values()]
    folder = str(cache_folder().absolute())
    if json:
        entries = [dict(zip(("model", "target", "build", "is_new"), row, strict=True)) for row in rows]
        print_json({"folder": folder, "entries": entries})
        return
    say(folder)
    print_table(["~model", "target", "build", ""], ((*row, "compiled" if new else "found") for *row, new in rows))


def _parse_state(settings: list[str] | None) -> dict[str, str]:
    pairs = {}
    for setting in settings or ():
        name, _, output = setting.partition("=")
        if not name or not output:
            raise typer.BadParameter(f"{setting!r} is not of the form past=present", param_hint="--state")
        pairs[name] = output
    return pairs


def _describe_for_sessions(model: Path) -> None:
    """An `InferenceSession` also wants the file's own declarations, and would otherwise parse it at each start."""
    from netkiln.interop.onnxruntime.sources import LastingSource

    with in_file(model):
        LastingSource(model, Options()).description()
