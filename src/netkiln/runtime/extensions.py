"""A digest of users' operators, rules and bindings, for the cache's key.

It is taken from the live objects, since a notebook has no source files and a file may have changed since its import.
It follows all that they refer to: helpers, base classes, closures and globals. Installed libraries count by their
files' times. Whatever cannot be described turns the cache off, since a stale entry would be a wrong answer.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from netkiln.runtime.fingerprint import digest

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
_BOOKKEEPING = {
    *("__annotate_func__", "__annotations__", "__annotations_cache__", "__builtins__", "__cached__", "__dict__"),
    *("__dataclass_fields__", "__dataclass_params__", "__doc__", "__file__", "__firstlineno__", "__loader__"),
    *("__path__", "__repr__", "__slotnames__", "__spec__", "__warningregistry__", "__weakref__", "_abc_impl"),
}
"""Members of classes and modules that have no effect on what they compute."""
_REACHES_OUTSIDE = {
    *("__import__", "argv", "eval", "exec", "fromfile", "genfromtxt", "globals", "import_module", "load", "loadtxt"),
    *("memmap", "modules", "read", "read_bytes", "read_text", "readline", "readlines"),
}
"""Names by which code gets at files, or at values that its text does not name."""


class _UndescribableError(Exception):
    pass


def extensions_digest(extensions: Sequence[object], packages: set[str]) -> str | None:
    """None if they cannot be described. The packages that define them are followed even if they are installed."""
    try:
        return digest(_Describer(packages).describe(list(extensions)))
    except (_UndescribableError, RecursionError):
        return None


class _Describer:
    """Turns objects into nested lists of plain values, which are the same in any process with the same code."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._met: dict[int, tuple[int, object]] = {}  # it holds each object, so that no other takes its id

    def describe(self, x: Any) -> object:
        if type(x) in _PLAIN:
            return x
        if type(x) in (tuple, list):
            return [type(x).__name__, *map(self.describe, x)]
        if type(x) in (set, frozenset):
            return ["set", *sorted(ascii(self.describe(item)) for item in x)]
        if type(x) in (dict, MappingProxyType):
            return ["dict", *map(self.describe, x.items())]
        if type(x) is np.ndarray and not x.dtype.hasobject:
            return ["array", str(x.dtype), x.shape, hashlib.sha256(x.ravel().view(np.uint8).data).hexdigest()]
        if isinstance(x, np.dtype):
            return ["dtype", str(x)]
        if id(x) in self._met:
            return ["again", self._met[id(x)][0]]
        self._met[id(x)] = len(self._met), x
        return self._object(x)

    def _object(self, x: Any) -> object:
        if isinstance(x, ModuleType):
            return ["module", x.__name__, self._library(x.__name__) or self._members(x)]
        if isinstance(x, type):
            content = self._library(x.__module__) or [self.describe(x.__bases__), self._members(x)]
            return ["class", x.__module__, x.__qualname__, content]
        if isinstance(x, FunctionType):
            return self._function(x)
        if isinstance(x, CodeType):
            shape = x.co_argcount, x.co_posonlyargcount, x.co_kwonlyargcount, x.co_varnames, x.co_freevars
            return ["code", x.co_code, x.co_exceptiontable, x.co_names, shape, self.describe(x.co_consts)]
        if isinstance(x, property):
            return ["property", self.describe(x.fget)]
        if isinstance(x, functools.cached_property):
            return ["property", self.describe(x.func)]
        if hasattr(x, "__wrapped__") and (isinstance(x, staticmethod | classmethod) or hasattr(x, "cache_info")):
            return [type(x).__name__, self.describe(x.__wrapped__)]
        return self._pickled(x)

    def _pickled(self, x: Any) -> object:
        """Any other object is what pickle would make it from."""
        try:
            reduce: Any = copyreg.dispatch_table.get(type(x))
            recipe = reduce(x) if reduce else x.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:
            raise _UndescribableError from None
        if isinstance(recipe, str):  # the name of a native function, or of some other constant of a library
            module = getattr(x, "__module__", None) or type(x).__module__
            return [module, recipe, self._required_library(module)]
        return self.describe([list(part) if isinstance(part, Iterator) else part for part in recipe])

    def _members(self, owner: type | ModuleType) -> object:
        return self.describe({name: x for name, x in vars(owner).items() if name not in _BOOKKEEPING})

    def _function(self, function: FunctionType) -> object:
        module = str(function.__globals__.get("__name__"))
        try:
            enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            raise _UndescribableError from None
        if library := self._library(module):
            # A library's decorator may enclose a user's function.
            return [module, function.__code__.co_qualname, library, self.describe(enclosed)]
        own = function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), enclosed
        return ["function", self.describe(own), list(self._uses(function.__code__, function.__globals__))]

    def _uses(self, code: CodeType, scope: dict[str, Any]) -> Iterator[object]:
        """The globals, imports and environment variables that the code names, with those of functions inside it."""
        if _REACHES_OUTSIDE.intersection(code.co_names):
            raise _UndescribableError
        if "environ" in code.co_names or "getenv" in code.co_names:
            named = (*code.co_consts, *map(scope.get, code.co_names))
            yield [os.environ.get(name) for name in named if isinstance(name, str) and name.isidentifier()]
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in scope:
                yield instruction.argval, self.describe(scope[instruction.argval])
            elif instruction.opname == "IMPORT_NAME":
                yield self._required_library(instruction.argval.partition(".")[0])
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._uses(constant, scope)

    def _required_library(self, module: str) -> object:
        if library := self._library(module):
            return library
        raise _UndescribableError

    def _library(self, module: str) -> object:
        """What tells one installation of a library's module from another. None for a module of the user's."""
        package = module.partition(".")[0]
        if package in self._packages or package in ("", "__main__"):
            return None
        if package == "netkiln":
            return package  # the key covers it already
        if module in sys.builtin_module_names:
            return sys.version
        file = _file_of(module)
        if file is None or not file.startswith(_library_folders()):
            return None
        try:
            status = os.stat(file)
            text = _text_digest(file, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            raise _UndescribableError from None
        # An image keeps only the whole seconds of a time, so the text has to tell two writes within one apart.
        return file, status.st_size, status.st_mtime_ns // 10**9, text


@functools.cache
def _text_digest(file: str, *times: int) -> str | None:
    """None for a native module, which may be huge. The times only keep the memo fresh."""
    if not file.endswith(".py"):
        return None
    with open(file, "rb") as opened:
        return hashlib.sha256(opened.read()).hexdigest()


def _file_of(module: str) -> str | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    found = None if "." in module else importlib.util.find_spec(module)
    return found.origin if found and found.has_location else None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = os.path.dirname(os.__file__), sysconfig.get_path("platstdlib"), site.getusersitepackages()
    return tuple(os.path.join(folder, "") for folder in (*folders, *site.getsitepackages()))
