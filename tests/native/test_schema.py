"""What stored files rely on, which may only grow. Running this file adds what is new to the snapshot."""

import dataclasses
import inspect
import json
import sys
import types
import typing
from pathlib import Path
from typing import Literal

import pytest

from netkiln import ir
from netkiln.formats.native.schema import TYPES, find_operator
from netkiln.ir.fields import conforms, field_types

SNAPSHOT = Path(__file__).with_name("schema.json")
STORED = tuple(f"netkiln.{package}." for package in ("ir", "ops", "formats", "quantize"))


def stored_classes():
    assert find_operator("no such operator, so that every module is searched") is None
    operators = {name: kind for name, kind in ir.OPERATORS.items() if kind.__module__.startswith(STORED)}
    return operators | {f"type {name}": kind for name, kind in TYPES.items()}


def forms(hint):
    """Each kind of content that an annotation allows."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return list(map(repr, parts))
    if origin in (typing.Union, types.UnionType):
        return [form for part in parts for form in forms(part)]
    if origin is tuple:
        return [f"[{form}]" for part in parts if part is not ... for form in forms(part)]
    return [(origin or hint).__name__]


def facts(kind):
    """The fields, what each may hold, their defaults and the inputs in order. A file must give what is "needed"."""
    for field in dataclasses.fields(kind):
        yield from dict.fromkeys(f"{field.name}: {form}" for form in forms(field_types(kind)[field.name]))
        yield f"{field.name} needed" if field.default is dataclasses.MISSING else f"{field.name} = {field.default!r}"
    if not issubclass(kind, ir.Op):
        yield from (f"field {at}: {field.name}" for at, field in enumerate(dataclasses.fields(kind)))
    elif rule := kind.expand or kind.infer:
        for at, given in enumerate(list(inspect.signature(rule).parameters.values())[1:]):
            yield f"input {at}: {given.name}"
            if given.default is given.empty and given.kind != given.VAR_POSITIONAL:
                yield f"input {at} needed"


def schema():
    words = {"element types": list(ir.dtypes.BY_NAME), "size functions": list(ir.dims.FUNCTIONS)}
    return words | {name: list(facts(kind)) for name, kind in stored_classes().items()}


def breaks(old, new):
    """The facts that are lost, and the needs that are new."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        found += [f"{name} loses {x}" for x in old[name] if x not in new[name] and not x.endswith("needed")]
        found += [f"{name} has {x}" for x in new[name] if x not in old[name] and x.endswith("needed")]
    return found


def test_stored_files_keep_their_meaning():
    assert breaks(json.loads(SNAPSHOT.read_text()), schema()) == []


def test_the_snapshot_has_every_operator():
    assert schema().keys() <= json.loads(SNAPSHOT.read_text()).keys(), "run this file"


def example(expand=lambda self, x, y: x, default="a", **fields):
    """The schema of an operator, which is not registered."""
    members = {"__annotations__": fields, "__module__": __name__, "expand": expand, "mode": default}
    return {"example": list(facts(type("Example", (ir.Op,), members, abstract=True)))}


MODE = Literal["a", "b"]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (example(mode=Literal["a", "b", "c"], expand=lambda self, x, y, z=None: x), None),
        ({}, "example is gone"),
        (example(kind=MODE), "example loses mode: 'a'"),
        (example(mode=Literal["a"]), "example loses mode: 'b'"),
        (example(mode=MODE, default="b"), "example loses mode = 'a'"),
        (example(gain=float, mode=MODE), "example has gain needed"),
        (example(mode=MODE, expand=lambda self, y, x: x), "example loses input 0: x"),
        (example(mode=MODE, expand=lambda self, x, y, z: x), "example has input 2 needed"),
    ],
)
def test_only_optional_additions_pass(changed, message):
    assert next(iter(breaks(example(mode=MODE), changed)), None) == message


def test_every_default_passes_the_readers_check():
    for kind in stored_classes().values():
        hints = field_types(kind)
        for field in dataclasses.fields(kind):
            assert field.default is dataclasses.MISSING or conforms(field.default, hints[field.name]), field


if __name__ == "__main__":
    if SNAPSHOT.exists() and (found := breaks(json.loads(SNAPSHOT.read_text()), schema())):
        sys.exit("\n".join(["These changes would break files that were stored under this snapshot:", *found]))
    lines = (f"  {json.dumps(name)}: {json.dumps(known)}" for name, known in sorted(schema().items()))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
