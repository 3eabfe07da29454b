from pathlib import Path
from typing import Annotated

import typer

import netkiln
from netkiln.cli import options as shared
from netkiln.cli.terminal import print_table

_TARGETS = "host, x86-64-avx2, x86-64-avx512, aarch64, aarch64-dotprod, aarch64-i8mm, wasm or cortex-m."


def export(
    model: shared.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    target: Annotated[str, typer.Option(help=_TARGETS)] = "host",
    name: Annotated[str, typer.Option(help="The prefix of the files and of the C functions.")] = "model",
    dim: shared.Dims = None,
    shape: shared.Shapes = None,
    signature: shared.Signature = None,
    precision: shared.PrecisionChoice = "fp32",
    program: Annotated[bool, typer.Option("--program", help="Also link the example program.")] = False,
) -> None:
    """Write a model as a C library that needs neither Python nor netkiln."""
    dims, shapes = shared.parse_dims(dim), shared.parse_shapes(shape)
    netkiln.export(
        model,
        output,
        target=target,
        name=name,
        precision=precision,
        dims=dims,
        shapes=shapes,
        program=program,
        signature=signature,
    )
    print_table(["file", "bytes"], ((file.name, f"{file.stat().st_size:,}") for file in sorted(output.iterdir())))
