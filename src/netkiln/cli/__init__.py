"""The `netkiln` command. Each subcommand is a module here, and imports the compiler only when it runs."""

import io
import sys
import warnings
from typing import Annotated

import typer

from netkiln.cli.batch import batch
from netkiln.cli.bench import bench
from netkiln.cli.cache import cache
from netkiln.cli.compare import compare
from netkiln.cli.compile import compile
from netkiln.cli.convert import convert
from netkiln.cli.export import export
from netkiln.cli.generate import generate
from netkiln.cli.inspect import inspect
from netkiln.cli.ops import ops
from netkiln.cli.quantize import quantize, simulate
from netkiln.cli.run import run
from netkiln.cli.simplify import simplify
from netkiln.cli.terminal import printable
from netkiln.errors import Error

COMMANDS = (
    *(run, generate, compile, cache, inspect, bench, convert, simplify),
    *(compare, quantize, simulate, export, batch, ops),
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    app.command()(command)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """Compile neural networks to native code, and run them."""
    if version:
        from importlib import metadata

        print(f"netkiln {metadata.version('netkiln')}")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has a code page, which lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(printable(f"warning: {message}"), file=sys.stderr)
        try:
            app(arguments, prog_name="netkiln")
        except Error as error:
            print(printable(f"error: {error}"), file=sys.stderr)
            sys.exit(1)
