"""What docs/api.md makes public never breaks. Running this file stores the surface again: a line may only gain."""

import functools
import importlib
import inspect
import re
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest
import typer

import netkiln
import netkiln.backend
import netkiln.generate
import netkiln.litert
import netkiln.onnxruntime
from netkiln import build, formats, ir, plugins
from netkiln.backends.cpu.runtime.c_interface import Result
from netkiln.cli import COMMANDS, app
from netkiln.quantize import quantize, simulate

STORED = Path(__file__).with_name("public_surface.txt")
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text("utf-8")
DIGITS = ROOT / "examples/digits.onnx"


def listed(heading):
    """The rows of a table on the page: a name, and those that follow it. One that can be called ends in `()`."""
    table = PAGE.partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    rows = (re.findall(r"`([\w.]+(?:\(\))?)`", row) for row in table.splitlines()[2:])
    return {owner: names for owner, *names in rows}


def signature(function):
    """Without the annotations, and without the number that tells a symbol from others of its name."""
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return re.sub(r"\?\d+", "", str(inspect.Signature(parameters)))


def described(title, owner, names):
    for name in names:
        member = getattr(owner, bare := name.removesuffix("()"))
        yield f"{title}.{bare}{'' if name == bare else signature(member)}"


def objects():
    """One of each class that has public members, or the class where that has them all."""
    graph, x = build.trace(lambda x: x @ np.eye(2, dtype=np.float32), x="f32[1, 2]"), np.ones((1, 2), np.float32)
    model, quantized, simulation = netkiln.compile(graph), quantize(graph, mode="weights"), simulate(graph, x)
    session = netkiln.onnxruntime.InferenceSession(DIGITS)
    instances = [
        *(graph, graph.inputs["x"], graph.inputs["x"].type, netkiln.Error("")),
        *(model, model.inputs["x"], netkiln.StatefulModel(model)),
        *(quantized, quantized.parameters, simulation, simulation.layers["x"]),
        *(session, session.get_session_options(), session.get_inputs()[0], session.get_modelmeta()),
    ]
    classes = [ir.Op, ir.Call, netkiln.backend.BackendRep, netkiln.generate.Generator]
    classes += [netkiln.onnxruntime.ExecutionMode, netkiln.onnxruntime.GraphOptimizationLevel]
    classes += [netkiln.litert.Interpreter, netkiln.litert.SignatureRunner, netkiln.litert.OpResolverType]
    return {type(x).__name__: x for x in instances} | {kind.__name__: kind for kind in classes}


def python_surface():
    for module, names in listed("module").items():
        yield from described(module, importlib.import_module(module), names)
    owners = objects()
    for kind, names in listed("class").items():
        yield from described(kind, owners[kind], names)
    for kind in sorted(ir.OPERATORS.values(), key=lambda kind: kind.__name__):
        if getattr(build, kind.__name__, None) is kind:
            yield f"netkiln.build.{kind.__name__}{signature(kind)}"
    for format in formats.FORMATS:
        if format.written:
            with formats.package_of(format) as package:
                yield f"netkiln.save to {' '.join(format.written)}: {package.write.__kwdefaults__ or {}}"
        yield f"netkiln.load from {' '.join(format.suffixes)}"
    yield f"entry points: {plugins.GROUP}"


def command_line():
    functions = {function.__name__: function for function in COMMANDS}
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        arguments = [x for x in command.params if x.param_type_name == "argument"]
        yield " ".join(["netkiln", name, *(x.name.upper() if x.required else f"[{x.name.upper()}]" for x in arguments)])
        for option in sorted((x for x in command.params if x not in arguments), key=lambda x: x.name):
            choices = re.findall(
                r"'([\w-]+)'", str(get_type_hints(functions[name])[option.name]).partition("Literal")[2]
            )
            takes = "" if option.is_flag else "|".join(choices) or "VALUE"
            default = "required" if option.required else f"default {option.default}"
            words = [*option.opts, *option.secondary_opts, takes, "..." * option.multiple, f"({default})"]
            yield " ".join(["netkiln", name, *filter(None, words)])


def c_interface():
    header = (ROOT / "src/netkiln/runtime/export/templates/model.h").read_text("utf-8")
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    for declaration in re.findall(
        r"^(?:typedef struct \{.*?\n\}|int |const |void ).*?;", code, re.DOTALL | re.MULTILINE
    ):
        yield "C: " + " ".join(declaration.split()).replace("${name}", "NAME").replace("${NAME}", "NAME")
    yield from (f"C: NAME_{result.name} = {result.value}" for result in Result)


def environment():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    return sorted(set(re.findall(r'environ\.get\("(NETKILN_\w+)"', source)))


@functools.cache
def surface():
    return [*python_surface(), *command_line(), *c_interface(), *environment()]


def test_nothing_public_has_changed_or_gone():
    assert [line for line in STORED.read_text().splitlines() if line not in surface()] == []


def test_all_that_is_public_is_stored():
    assert set(surface()) - set(STORED.read_text().splitlines()) == set(), f"run python {__file__}"


@pytest.mark.parametrize(("module", "names"), listed("module").items(), ids=listed("module"))
def test_the_page_lists_what_a_module_exports(module, names):
    assert sorted(name.removesuffix("()") for name in names) == sorted(importlib.import_module(module).__all__)


def test_the_pages_list_the_commands_and_the_variables():
    commands = (ROOT / "docs/cli.md").read_text("utf-8").partition("\n## ")[0]
    assert [name for name in typer.main.get_command(app).commands if f"`{name}`" not in commands] == []
    assert sorted(listed("variable")) == environment()


if __name__ == "__main__":
    STORED.write_text("\n".join(surface()) + "\n")
