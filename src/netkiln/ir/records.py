"""Makes a class behave as a frozen dataclass, at a tenth of the cost.

`dataclass(frozen=True)` compiles six methods for each class, which for hundreds of operators is half of the time that
importing the compiler takes. Here five of them are shared, and `__init__` is compiled when it is first needed.
"""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar, dataclass_transform, overload

_Class = TypeVar("_Class", bound=type)
_Result = TypeVar("_Result")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(cls: _Class) -> _Class:
    """A decorator in place of `dataclass(frozen=True)`."""
    make_record(cls, eq=True, at_once=False)
    return cls


class computed_once(Generic[_Result]):
    """`functools.cached_property`, without the lock that makes it three times as slow in Python 3.11."""

    def __init__(self, function: Callable[[Any], _Result]) -> None:
        self._function, self._name, self.__doc__ = function, function.__name__, function.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> _Result: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        instance.__dict__[self._name] = result = self._function(instance)
        return result


def make_record(cls: Any, *, eq: bool, at_once: bool) -> None:
    """`at_once` compiles `__init__` now, so that the class never changes, and a fault in its fields shows here."""
    if not at_once and _inherits_all(cls, eq):
        return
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


def _inherits_all(cls: Any, eq: bool) -> bool:
    """Whether it only adds methods to a record, as most operators do, so that its base's fields and methods serve."""
    base, *other_bases = cls.__bases__
    if other_bases or not dataclasses.is_dataclass(base) or inspect.get_annotations(cls):
        return False
    return eq == (base.__eq__ is _equals) and not {"__post_init__", "__eq__"} & vars(cls).keys()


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


def _compile_plain_init(cls: Any) -> Any:
    """The same where each field is an ordinary parameter. It is quicker both to compile and to call."""
    fields = dataclasses.fields(cls)
    if any(x.kw_only or not x.init or x.default_factory is not dataclasses.MISSING for x in fields):
        return _compile_init(cls)
    lines = [f"def __init__(self, {', '.join(x.name for x in fields)}):", " __fields = self.__dict__"]
    lines += [f" __fields['{x.name}'] = {x.name}" for x in fields]
    if hasattr(cls, "__post_init__"):
        lines.append(" self.__post_init__()")
    exec("\n".join(lines), names := {"__name__": cls.__module__})
    init: Any = names["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    init.__defaults__ = tuple(x.default for x in fields if x.default is not dataclasses.MISSING)
    init.__annotations__ = {x.name: x.type for x in fields}
    return init


class _PendingInit:
    """Stands in for `__init__`, and gives way to the real one when it is looked up."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._cls.__init__ = init = _compile_plain_init(self._cls)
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
