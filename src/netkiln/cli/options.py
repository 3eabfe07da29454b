"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from netkiln.runtime.builds import Precision

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model in any format.", show_default=False)]
OutputPath = Annotated[Path, typer.Argument(metavar="OUT", help="Its suffix names the format.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]...", help="FILE or NAME=FILE: .npz, .npy, PNG, JPEG or WAV. The rest are made up."),
]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="The size of a named dim.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="INPUT=SIZES", help="A new shape, such as x=batch,3,224,224.")
]
Signature = Annotated[str | None, typer.Option(metavar="NAME", help="SavedModel: the signature to read.")]
Seed = Annotated[int, typer.Option(min=0, help="For inputs that are made up.")]
Threads = Annotated[int | None, typer.Option(min=1, help="By default, one for each CPU that may be used.")]
PrecisionChoice = Annotated[
    Precision, typer.Option("--precision", help="Rounds factors, for speed; tf32 and fp16 need a GPU.")
]
Device = Annotated[str, typer.Option(help="Where to run: cpu, cuda or cuda:N.")]
Rewrites = Annotated[bool, typer.Option(help="Apply the rewrite rules.")]
Disable = Annotated[list[str] | None, typer.Option(metavar="RULE", help="A rewrite rule to leave out.")]
Templates = Annotated[bool, typer.Option(help="Use the hand-scheduled kernels.")]
Opset = Annotated[int | None, typer.Option(help="ONNX: the opset to write.")]
Html = Annotated[Path | None, typer.Option(help="Also write the report as one self-contained page.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


def parse_dims(settings: list[str] | None) -> dict[str, int]:
    dims = {}
    for setting in settings or ():
        name, _, size = setting.rpartition("=")
        if not name or not size.isdecimal():
            raise typer.BadParameter(f"{setting!r} is not of the form batch=4", param_hint="--dim")
        dims[name] = int(size)
    return dims


def parse_shapes(settings: list[str] | None) -> dict[str, list[int | str]]:
    shapes: dict[str, list[int | str]] = {}
    for setting in settings or ():
        name, _, sizes = setting.rpartition("=")
        words = [word.strip() for word in sizes.split(",")] if sizes else []
        if not name or not all(word.isdecimal() or word.isidentifier() for word in words):
            raise typer.BadParameter(f"{setting!r} is not of the form x=batch,3,224,224", param_hint="--shape")
        shapes[name] = [int(word) if word.isdecimal() else word for word in words]
    return shapes


def compile_settings(
    precision: Precision, shape: list[str] | None, rewrites: bool, disable: list[str] | None, templates: bool
) -> dict[str, Any]:
    """The options as `netkiln.compile` takes them."""
    shapes = parse_shapes(shape)
    return {
        "precision": precision,
        "shapes": shapes,
        "rewrites": rewrites,
        "disable": disable or (),
        "templates": templates,
    }


def given(**options: object) -> dict[str, object]:
    """The options that were set, so that a format meets only those meant for it."""
    return {name: value for name, value in options.items() if value is not None and value is not False}
