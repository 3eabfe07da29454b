"""What the reader and the writer share. An operator is stored as its name and its fields."""

from __future__ import annotations

from netkiln import ir
from netkiln.plugins import import_all

VERSION = 1

TYPES: dict[str, type[ir.Type]] = {
    "tensor": ir.TensorType,
    "unknown": ir.UnknownType,
    "sequence": ir.SequenceType,
    "optional": ir.OptionalType,
}


class Unregistered(ir.Deferred):
    """A stored node whose operator this process does not know. It is written back as it was read."""

    stored_fields: tuple[tuple[str, object], ...]
    types: tuple[ir.Type, ...]

    def infer(self, *inputs: ir.Value | None) -> list[ir.Type]:
        return list(self.types)


def find_operator(name: str) -> type[ir.Op] | None:
    """The class of that name, importing netkiln's own modules until one defines it."""
    for package in ("ops", "formats", "quantize"):
        if name not in ir.OPERATORS:
            import_all(package)
    return ir.OPERATORS.get(name)
