"""The names, element types and ranks that a graph's inputs and outputs had before Core ML's limits changed them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.coreml.table import MAX_RANK
from netkiln.ir.dtypes import BY_NAME, NAMES, limits

KEY = "netkiln.interface"
"""Where the package's metadata keeps them."""

_VERSION = 1


class Port(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str | None]
    """A named size is its name; any other that varies is None."""

    @classmethod
    def of(cls, name: str, type: ir.TensorType) -> Port:
        def spelled(size: ir.Dim) -> int | str | None:
            if isinstance(size, ir.Symbol) and not size.serial:
                return size.name
            return size if isinstance(size, int) else None

        return cls(name, NAMES[type.dtype], list(map(spelled, type.shape)))


def carried_shape(shape: ir.Shape) -> ir.Shape:
    """A scalar travels as a vector of one, and too many axes with the leading ones merged."""
    merged = max(len(shape) - MAX_RANK + 1, 1)
    return (ir.dims.product(shape[:merged]), *shape[merged:])


@dataclass
class Original:
    """Ports by their names in the package. Any that is not listed is as the package describes it."""

    name: str = ""
    ports: Mapping[str, Port] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Original:
        try:
            stored = json.loads(text)
            if stored.get("version", _VERSION) != _VERSION:
                raise UnsupportedError(f"the metadata {KEY} is of version {stored['version']}; upgrade netkiln")
            ports = {name: Port(**port) for name, port in stored.get("ports", {}).items()}
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"the metadata {KEY} is damaged: {error}") from None
        return cls(str(stored.get("name", "")), ports)

    def __str__(self) -> str:
        ports = {name: port._asdict() for name, port in self.ports.items()}
        return json.dumps({"version": _VERSION, "name": self.name, "ports": ports})

    def add_input(self, name: str, type: ir.TensorType) -> ir.Value:
        """Give the graph its original input, and return that as the package takes it."""
        if name not in self.ports:
            return ir.current_builder().input(name, type)
        port = self.ports[name]
        shape = tuple(
            ir.symbol(size) if isinstance(size, str) else ir.fresh_symbol() if size is None else int(size)
            for size in port.shape
        )
        ir.checks.require_sizes(shape)
        value = ir.current_builder().input(str(port.name), ir.TensorType(BY_NAME[port.dtype], shape))
        least, most = limits(ir.I32)
        if value.dtype in ir.INTEGERS and limits(value.dtype)[1] > most:
            fits = value <= most if value.dtype in ir.UNSIGNED else (value >= least) & (value <= most)
            ir.require(fits, f'the input "{port.name}" has a value beyond int32, which Core ML models compute in')
        return value.reshape(*carried_shape(shape)).astype(type.dtype)

    def restore_output(self, name: str, value: ir.Value) -> tuple[str, ir.Value]:
        if name not in self.ports:
            return name, value
        port = self.ports[name]
        if len(port.shape) > MAX_RANK:
            merged = port.shape[: 1 - MAX_RANK]
            fixed = ir.dims.product(size for size in merged if isinstance(size, int))
            free = value.shape[0] // fixed if fixed else 0  # -1 would be ambiguous if another axis were empty
            leading = (size if isinstance(size, int) else free for size in merged)
            value = value.reshape(*leading, *value.shape[1:])
        return str(port.name), (value if port.shape else value.reshape()).astype(BY_NAME[port.dtype])
