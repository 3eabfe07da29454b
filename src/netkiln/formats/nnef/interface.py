"""What NNEF cannot say of a model's inputs and outputs. It is kept as JSON in a comment, which other engines skip."""

import json
import re
from dataclasses import asdict, dataclass, field

from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir import dims, dtypes

VERSION = 1

_OPENING = "# netkiln "


def _is_size(size: object) -> bool:
    return isinstance(size, str | None) or (type(size) is int and 0 <= size <= dims.MAX_SYMBOL)


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    sizes: list[int | str | None] = field(default_factory=list)
    """An input's declared sizes: a number, a symbol's name, or None for a nameless symbol."""
    default: str | None = None
    """The label of the tensor that stands for an input which is left out."""

    def __post_init__(self) -> None:
        texts = isinstance(self.name, str) and isinstance(self.default, str | None) and self.type in dtypes.BY_NAME
        if not texts or not all(map(_is_size, self.sizes)):
            raise ValueError(f"{self} is not an input or an output")


@dataclass(frozen=True)
class Interface:
    name: str
    ports: dict[str, Port]
    """By identifier."""
    metadata: dict[str, str]

    def comment(self) -> str:
        return _OPENING + json.dumps({"version": VERSION, **asdict(self)})


def find_interface(text: str) -> Interface | None:
    found = re.search(rf"^{_OPENING}(\{{.*)", text, re.MULTILINE)
    if found is None:
        return None
    try:
        record = json.loads(found[1])
        if record["version"] != VERSION:
            raise UnsupportedError(f"the netkiln comment has version {record['version']}; this release reads {VERSION}")
        ports = {identifier: Port(**port) for identifier, port in record["ports"].items()}
        return Interface(str(record["name"]), ports, {key: str(value) for key, value in record["metadata"].items()})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(f"the netkiln comment is damaged: {error}") from None
