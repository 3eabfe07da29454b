"""How a kernel's function is called: `status = f(arguments, region, scratch)`.

The arguments are int64 words. Whatever does not shape the inner loops is one of them: addresses, sizes, strides, even
an epilogue's constants. Layers that differ only in those then have the same text, and so are compiled once.

The region holds the words of a `RegionWord`. A status of n > 0 means that the kernel's check n - 1 met an index out of
range. The first two words of scratch then hold that index and the size of its axis.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import Signature, flattened, identity_of, subroutine
from netkiln.backends.cpu.llvm.spans import Span
from netkiln.backends.cpu.llvm.values import ADDRESS, I32, I64, U8, Int, Ptr, Ty, Val
from netkiln.ir import Dim

_Layer = TypeVar("_Layer")
_Form = TypeVar("_Form", bound=Hashable)
_LARGEST_COMPILED_IN = 4
"""Such small numbers are strides and counts that decide which instructions are best."""


class RegionWord(IntEnum):
    FIRST_ROW = 0
    STOP_ROW = auto()
    FIRST_COLUMN = auto()
    STOP_COLUMN = auto()
    RESUMES = auto()


class Address(NamedTuple):
    """Stands for the address of the buffer in one of the kernel's slots."""

    slot: int


class Entry(NamedTuple):
    """Stands for the address of a function."""

    name: str


Argument: TypeAlias = Dim | Address | Entry


class Routine(NamedTuple):
    """A kernel as the interpreter launches it."""

    function: Entry
    arguments: tuple[Argument, ...]
    scratch_bytes: Dim
    usual_scratch_bytes: int = 0
    """If the scratch depends on the run, what it seldom exceeds."""


class Passed(NamedTuple):
    """Some forms of one subroutine, whose addresses are arguments."""

    position: int
    """That of the first among the arguments."""


def in_slots(routine: Routine, slots: Sequence[int]) -> list[Argument]:
    """The arguments of a kernel that another runs, which has its buffers in these slots."""
    return [Address(slots[x.slot]) if isinstance(x, Address) else x for x in routine.arguments]


def call_kernel(function: Val, arguments: Ptr, rows: Span, columns: Span, scratch: Ptr, resumes: Int = 0) -> Val:
    """Calls the kernel at an address on one region, and gives its status."""
    k = function.k
    region = k.stack(I64, len(RegionWord))
    for word, value in zip(RegionWord, (*rows, *columns, resumes), strict=True):
        region[word] = value
    return k.call(function.to(ADDRESS), I32, arguments.address, region.address, scratch.address)


class Call:
    """A function that is being written, whose first parameter is the address of its arguments."""

    def __init__(self, k: Function, arguments: list[Argument] | None = None) -> None:
        self.k = k
        self.arguments = [] if arguments is None else arguments
        """Grows as the code asks for them."""
        self.addresses: dict[int, Val] = {}
        """Of the buffers that have been asked for, by their slots."""
        self._dims: dict[Dim, Val] = {}
        self._passed: dict[int, tuple[subroutine[Any, ...], Sequence[Any]]] = {}
        self._tables: dict[int, Sequence[Argument]] = {}
        self._signatures: dict[int, Signature] = {}
        self._key: object = None
        self.known_name: str | None = None
        """That of an earlier function, if this one has turned out to be the same."""

    def word(self, argument: Argument) -> Val:
        """A new argument. Its value can be used anywhere in the function."""
        self.arguments.append(argument)
        with self.k.at_entry():
            return Ptr(self.k.parameters[0], I64)[len(self.arguments) - 1]

    def later_arguments(self) -> Ptr:
        """The address of whatever is added to the arguments from now on."""
        with self.k.at_entry():
            return Ptr(self.k.parameters[0], I64) + len(self.arguments)

    def pass_table(self, words: Sequence[Argument]) -> Ptr:
        """The address of some new arguments. They go after all others, so their number does not change the code."""
        self._tables[len(self.arguments)] = words
        start = self.word(0)  # until `finish`
        with self.k.at_entry():
            return Ptr(self.k.parameters[0], I64) + start

    def pass_subroutine(self, routine: subroutine[_Form, ...], *forms: _Form | None) -> Passed:
        """New arguments, for the addresses of these forms. Layers that differ only in those then share this function.

        None stands for a form that this layer never calls.
        """
        position = len(self.arguments)
        self._passed[position] = routine, forms
        self.arguments += [0] * len(forms)  # until `finish`, when the signature is known
        return Passed(position)

    def run(self, passed: Passed, *arguments: Any, nth: Int = 0) -> None:
        """Calls one form of a subroutine that was passed."""
        words, signature = flattened(self.k, arguments)
        known = self._signatures.setdefault(passed.position, signature)
        assert known == signature
        self.k.call_void(Ptr(self.k.parameters[0], I64)[nth + passed.position].to(ADDRESS), *words)

    def dim(self, dim: Dim) -> Int:
        if isinstance(dim, int) and abs(dim) <= _LARGEST_COMPILED_IN:
            return dim
        if dim not in self._dims:
            self._dims[dim] = self.word(dim)
        return self._dims[dim]

    def address(self, argument: Address | Entry) -> Val:
        word = self.word(argument)
        with self.k.at_entry():
            return word.to(ADDRESS)

    def buffer(self, slot: int, element: Ty) -> Ptr:
        if slot not in self.addresses:
            self.addresses[slot] = self.address(Address(slot))
        return Ptr(self.addresses[slot], element)

    @property
    def rows(self) -> Span:
        return Span(self._region(RegionWord.FIRST_ROW), self._region(RegionWord.STOP_ROW))

    @property
    def columns(self) -> Span:
        return Span(self._region(RegionWord.FIRST_COLUMN), self._region(RegionWord.STOP_COLUMN))

    @property
    def resumes(self) -> Val:
        """Whether this thread has just computed the rows before these, and its scratch is as it left it."""
        return self._region(RegionWord.RESUMES) != 0

    @property
    def scratch(self) -> Ptr:
        return Ptr(self.k.parameters[2], U8)

    def _region(self, word: RegionWord) -> Val:
        return Ptr(self.k.parameters[1], I64)[int(word)]

    def continue_with(self, body: Callable[[Self, _Layer], None], layer: _Layer) -> None:
        """Ends the function with `body(self, layer)`, which must ask for no more arguments.

        The layer is nested tuples of this function's values and of Python's. If an earlier kernel has come this far in
        the same way, its function is used, which spares generating a long one again only to find it equal.
        """
        self._key = body, str(self.k), identity_of(layer)
        self.known_name = self.k.module.written.get(self._key)
        if self.known_name is None:
            count = len(self.arguments)
            body(self, layer)
            assert len(self.arguments) == count

    def finish(self, label: str) -> Entry:
        """Adds the function to its module."""
        module = self.k.module
        name = self.known_name or module.add(self.k, label)
        if self._key is not None:
            module.written[self._key] = name
            self._signatures = module.signatures.setdefault(self._key, self._signatures)
        for position, signature in self._signatures.items():
            routine, forms = self._passed[position]
            for at, form in enumerate(forms, position):
                if form is not None:
                    self.arguments[at] = Entry(routine.name_in(module, form, signature))
        for position, words in self._tables.items():
            self.arguments[position] = len(self.arguments)
            self.arguments += words
        return Entry(name)
