"""The text files of an export. A model's names reach them only as escaped string literals."""

import json
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from string import Template

from netkiln.backends.cpu.runtime.c_interface import MESSAGE_BYTES, Result, context_bytes, max_rank
from netkiln.backends.cpu.runtime.program import Program
from netkiln.runtime.arrays import storage_type
from netkiln.runtime.builds import Interface, Port


def _filled(file: str, name: str, **fields: object) -> str:
    text = resources.files(__package__).joinpath("templates", file).read_text("utf-8")
    return Template(text).substitute(fields, name=name, NAME=name.upper())


def _c_string(text: str) -> str:
    escaped = re.sub(rb"[^\w .,\[\]()+:-]", lambda found: b"\\%03o" % ord(found[0]), text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _sizes(port: Port) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in port.shape or ()]


def _element_bytes(port: Port) -> int:
    return storage_type(str(port.dtype)).itemsize


def _c_ports(ports: Mapping[str, Port]) -> str:
    rows = [
        f"{{{_c_string(name)}, {_c_string(port.text)}, {_element_bytes(port)}, {len(_sizes(port))}, "
        f"{{{', '.join(map(str, _sizes(port) or [0]))}}}}}"
        for name, port in ports.items()
    ]
    return "".join(f"    {row},\n" for row in [*rows, "{0, 0, 0, 0, {0}}"])


def _defines(name: str, values: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"#define {name.upper()}_{key} {value}" for key, value in values if value is not None)


def header(name: str, interface: Interface, program: Program, weights_bytes: int, workspace_bytes: int | None) -> str:
    once, each = context_bytes(program)
    sizes = {
        "INPUTS": len(program.inputs),
        "OUTPUTS": len(program.outputs),
        "MAX_RANK": max_rank(program),
        "WEIGHTS_BYTES": weights_bytes,
        "CONTEXT_BYTES(threads)": f"({once} + {each} * (int64_t)(threads))",
        "WORKSPACE_BYTES": workspace_bytes,
    }
    return _filled(
        "model.h",
        name,
        sizes=_defines(name, sizes.items()),
        results=_defines(name, ((result.name, result.value) for result in Result)),
        inputs=_c_ports(interface.inputs),
        outputs=_c_ports(interface.outputs),
    )


def example(name: str) -> str:
    return _filled("example.c", name)


def loader(name: str, interface: Interface, program: Program) -> str:
    def described(ports: Mapping[str, Port]) -> list[dict[str, object]]:
        return [{"name": key, "dtype": port.dtype, "rank": len(_sizes(port))} for key, port in ports.items()]

    model = {
        "inputs": described(interface.inputs),
        "outputs": described(interface.outputs),
        "maxRank": max_rank(program),
        "contextBytes": sum(context_bytes(program)),
        "messageBytes": MESSAGE_BYTES,
        "workspaceTooSmall": Result.WORKSPACE_TOO_SMALL.value,
    }
    return _filled("loader.mjs", name, model=json.dumps(model))
