"""Subroutines in generated code. Each is generated once for a module, however many kernels call it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.values import BIT, Ptr, Ty, Val

_Arguments = ParamSpec("_Arguments")
_Form = TypeVar("_Form", bound=Hashable)


class Signature(NamedTuple):
    """What a subroutine's code needs to know of its arguments."""

    pointees: Any
    """The arguments' nested tuples, with a `_Pointee` for each."""
    types: tuple[Ty, ...]


@dataclass(frozen=True)
class _Pointee:
    element: Ty | None
    """None if the argument is no pointer."""


def flattened(k: Function, arguments: tuple[Any, ...]) -> tuple[list[Val], Signature]:
    """A subroutine's arguments as the values that are passed, and their signature."""
    words = list(_words_of(k, arguments))
    pointees = _mapped(arguments, lambda leaf: _Pointee(leaf.element if isinstance(leaf, Ptr) else None))
    return words, Signature(pointees, tuple(word.ty for word in words))


class subroutine(Generic[_Form, _Arguments]):
    """A decorator, which makes `body(k, form, *arguments)` emit a call, to a function whose code the body generates.

    The form is compiled in, so each form has a function of its own. The arguments are passed at run time, Python's
    numbers too. They may be values, pointers, None, and tuples of those.
    """

    def __init__(self, body: Callable[Concatenate[Function, _Form, _Arguments], None]) -> None:
        self._body: Callable[..., None] = body

    def __call__(self, k: Function, form: _Form, /, *arguments: _Arguments.args, **_: _Arguments.kwargs) -> None:
        words, signature = flattened(k, arguments)
        k.call_void(self.name_in(k.module, form, signature), *words)

    def name_in(self, module: Module, form: _Form, signature: Signature) -> str:
        """The function for one form, which is generated if the module lacks it."""
        key = self._body, form, signature
        if key not in module.written:
            function = module.draft(None, *signature.types)
            parameters = iter(function.parameters)

            def receive(leaf: _Pointee) -> object:
                return next(parameters) if leaf.element is None else Ptr(next(parameters), leaf.element)

            self._body(function, form, *_mapped(signature.pointees, receive))
            module.written[key] = module.add(function, self._body.__name__.strip("_"))
        return module.written[key]


def identity_of(description: object) -> Hashable:
    """A key that is equal for descriptions whose Python values are equal and whose run-time values have one name."""

    def name(leaf: object) -> object:
        if isinstance(leaf, Ptr):
            return leaf.address.ref, leaf.element
        return (leaf.ref, leaf.ty) if isinstance(leaf, Val) else leaf

    key: Hashable = _mapped(description, name)
    return key


def _mapped(tree: object, function: Callable[[Any], object]) -> Any:
    """Nested tuples with the function applied to all that is in them, apart from None."""
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_mapped(item, function) for item in tree])  # keeps a named tuple's class
    return None if tree is None else function(tree)


def _words_of(k: Function, tree: Any) -> Iterator[Val]:
    if isinstance(tree, tuple):
        for item in tree:
            yield from _words_of(k, item)
    elif isinstance(tree, Ptr):
        yield tree.address
    elif tree is not None:
        yield k.const(tree, BIT) if isinstance(tree, bool) else k.int(tree)
