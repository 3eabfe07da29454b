"""Holds the fields that a file or a text gives an operator against their annotations."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError

_T = TypeVar("_T")


@functools.cache
def field_types(kind: type) -> dict[str, Any]:
    """The annotation of each of a dataclass's fields."""
    names = {field.name for field in dataclasses.fields(kind)}
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        own = {name: hint for name, hint in getattr(base, "__annotations__", {}).items() if name in names}
        scope = vars(ir) | vars(sys.modules.get(base.__module__, ir))
        found |= typing.get_type_hints(types.SimpleNamespace(__annotations__=own), scope)
    return found


def conforms(content: object, hint: Any) -> bool:
    """Whether a stored field has its annotated type, so that no text can reach a kernel in place of a number."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(conforms(content, part) for part in parts)
    if origin is typing.Literal:
        return content in parts
    if origin is tuple and isinstance(content, tuple):
        wanted = parts[:1] * len(content) if parts[-1] is ... else parts
        return len(wanted) == len(content) and all(map(conforms, content, wanted))
    kind = {float: int | float, bool: int}.get(hint, origin or hint)
    return hint is Any or not isinstance(kind, type | types.UnionType) or isinstance(content, kind)


def checked(content: _T, hint: Any, what: str) -> _T:
    if not conforms(content, hint):
        raise ModelError(f"{what} cannot be {content!r:.80}")
    return content


def instance_of(kind: Any, fields: Mapping[str, object]) -> Any:
    hints = field_types(kind)
    if unknown := sorted(fields.keys() - hints.keys()):
        raise UnsupportedError(f"{kind.__name__} has no field {', '.join(unknown)}; a newer netkiln may read it")
    return kind(**{key: checked(content, hints[key], f"{kind.__name__}.{key}") for key, content in fields.items()})
