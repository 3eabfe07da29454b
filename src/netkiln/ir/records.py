"""Makes a class behave as a frozen dataclass, at a tenth of the cost.

`dataclass(frozen=True)` compiles six methods for each class, which for hundreds of operators is half of the time that
importing the compiler takes. Here five of them are shared, and `__init__` is compiled when it is first needed.
"""

import copy
import dataclasses
import operator
from typing import Any, NoReturn


def make_record(cls: Any, *, eq: bool, at_once: bool) -> None:
    """`at_once` compiles `__init__` now, so that the class never changes, and a fault in its fields shows here."""
    doc, cls.__doc__ = cls.__doc__, "-"  # or else `dataclass` works out a signature to serve as one
    dataclasses.dataclass(init=False, repr=False, eq=False)(cls)
    cls.__doc__ = doc
    methods: dict[str, Any] = {"__repr__": _show, "__setattr__": _refuse_change, "__delattr__": _refuse_change}
    methods["__init__"] = _compile_init(cls) if at_once else _PendingInit(cls)
    if eq:
        # The class is there twice so that the result is a tuple even with no fields.
        compared = (field.name for field in dataclasses.fields(cls) if field.compare)
        cls._compared = operator.attrgetter("__class__", "__class__", *compared)
        methods |= {"__eq__": _equals, "__hash__": _hash}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)


def _compile_init(cls: Any) -> Any:
    """The `__init__` of a real frozen dataclass with the same fields."""
    fields = dataclasses.fields(cls)
    members: dict[str, Any] = {field.name: copy.copy(field) for field in fields}
    members["__annotations__"] = {field.name: field.type for field in fields}
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": "-"}
    if hasattr(cls, "__post_init__"):
        members["__post_init__"] = cls.__post_init__
    twin: Any = dataclasses.dataclass(frozen=True, repr=False, eq=False)(type(cls.__name__, (), members))
    return twin.__init__


class _PendingInit:
    """Stands in for `__init__`, and gives way to the real one when it is looked up."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._cls.__init__ = init = _compile_init(self._cls)
        return init.__get__(instance, owner)


def _equals(self: Any, other: Any) -> Any:
    if other.__class__ is not self.__class__:
        return NotImplemented
    return self._compared(self) == self._compared(other)


def _hash(self: Any) -> int:
    return hash(self._compared(self))


def _show(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse_change(self: object, name: str, value: object = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")
