"""Subroutines in generated code. Each is generated once for a module, however many kernels call it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.values import BIT, Ptr, Val

_Arguments = ParamSpec("_Arguments")
_Form = TypeVar("_Form", bound=Hashable)


def subroutine(
    body: Callable[Concatenate[Function, _Form, _Arguments], None],
) -> Callable[Concatenate[Function, _Form, _Arguments], None]:
    """Makes `body(k, form, *arguments)` emit a call, to a function whose code the body generates.

    The form is compiled in, so each form has a function of its own. The arguments are passed at run time, Python's
    numbers too. They may be values, pointers, None, and tuples of those.
    """

    @functools.wraps(body)
    def call(k: Function, form: _Form, /, *arguments: Any) -> None:
        words = list(_words_of(k, arguments))
        pointees = _mapped(arguments, lambda leaf: leaf.element if isinstance(leaf, Ptr) else 0)
        key = body, form, pointees, tuple(word.ty for word in words)
        if key not in k.module.written:
            function = k.module.draft(None, *(word.ty for word in words))
            parameters = iter(function.parameters)

            def receive(leaf: object) -> object:
                return Ptr(next(parameters), leaf.element) if isinstance(leaf, Ptr) else next(parameters)

            body(function, form, *_mapped(arguments, receive))  # type: ignore[call-arg]
            k.module.written[key] = k.module.add(function, body.__name__.strip("_"))
        k.call_void(k.module.written[key], *words)

    return call  # type: ignore[return-value]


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
