"""Writes the interpreter's instructions, and the arithmetic that turns dims into registers."""

import functools
import math
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.runtime.program import BLOCK_WORDS, INSTRUCTION_WORDS, Code, Slot
from netkiln.errors import Fault
from netkiln.ir.dims import MAX_SYMBOL, Applied, terms
from netkiln.plan.launch import THREADS

_FUNCTIONS = {"floordiv": Code.DIVIDE, "min": Code.MINIMUM, "max": Code.MAXIMUM, "broadcast": Code.BROADCAST}
_CHECKS = {"==": Code.CHECK_EQUAL, "<=": Code.CHECK_AT_MOST, "broadcast": Code.CHECK_BROADCAST}
_LARGEST = 2**63 - 1
_WORK_BETWEEN_POLLS = 1 << 14  # ticks: some microseconds, beside which a poll costs nothing


class Held(NamedTuple):
    """A word of a launch's record that a register holds."""

    register: int


class Table:
    """A table has three parts: what sets up a new frame, what starts each run, and the run itself."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.most_blocks = 0
        """A bound on how many buffers are live at once."""
        self.counts_runs = False
        self.output_sets: dict[int, int] = {}
        """For each set of outputs that something is conditional on, the register that says whether one is wanted."""
        self._unpolled_work = 0
        self._setup: list[int] = []
        self._prologue: list[int] = []
        self._words: list[int] = []
        self._first_values = [0] * Slot.BUFFERS
        """Of each register in a new frame."""
        self._host_registers = int(Slot.BUFFERS)
        self._unchanging: dict[tuple[Code, int, int], int] = {}
        """The registers that setting up fills, by the instruction that does so."""
        self._unchanging_registers: set[int] = set()
        self._literals: dict[int, int] = {}
        self._known: dict[Hashable, int] = {THREADS: Slot.THREADS, ir.RUN_COUNT: Slot.RUN_COUNT}
        """The registers of the dims that every path to this point has computed."""

    def register(self, first_value: int = 0) -> int:
        self._first_values.append(first_value)
        return len(self._first_values) - 1

    def host_register(self) -> int:
        """One that the host fills before a run. These come before all others."""
        assert self._host_registers == len(self._first_values)
        self._host_registers += 1
        return self.register()

    def emit(self, code: Code, a: int = 0, b: int = 0, c: int = 0) -> None:
        self.most_blocks += code is Code.ALLOCATE
        self._words += (code, a, b, c)

    def result(self, code: Code, b: int = 0, c: int = 0) -> int:
        """A new register, which the instruction sets."""
        self.emit(code, register := self.register(), b, c)
        return register

    def on_entry(self, code: Code, b: int = 0, c: int = 0) -> int:
        """A new register, which the instruction sets at the start of each run."""
        self._prologue += (code, register := self.register(), b, c)
        return register

    def unchanging(self, code: Code, b: int = 0, c: int = 0) -> int:
        """A register that the instruction sets once for a frame."""
        if (code, b, c) not in self._unchanging:
            self._unchanging[code, b, c] = register = self.register()
            self._unchanging_registers.add(register)
            self._setup += (code, register, b, c)
        return self._unchanging[code, b, c]

    def literal(self, number: int) -> int:
        if not -_LARGEST - 1 <= number <= _LARGEST:
            return self.result(Code.ADD, self.literal(_LARGEST), self.literal(1))  # overflows, if it is reached
        if number not in self._literals:
            self._literals[number] = self.register(number)
        return self._literals[number]

    def knows(self, dim: ir.Dim) -> bool:
        return all(symbol in self._known for symbol in ir.symbols_of([dim]))

    def bind(self, symbol: ir.Dim, register: int) -> None:
        self._known[symbol] = register

    def define(self, symbol: ir.Dim, register: int, origin: ir.Origin | None) -> None:
        """Binds a symbol to a size that has just arrived, which must be in range."""
        self.check(self.dim(0), "<=", register, Fault.at(origin, "a size of {1} is negative"))
        self.check(register, "<=", self.dim(MAX_SYMBOL), Fault.at(origin, "a size of {0} is beyond the limit of {1}"))
        self.bind(symbol, register)

    def dim(self, dim: ir.Dim) -> int:
        if not isinstance(dim, ir.Expr):
            return self.literal(int(dim))
        self.counts_runs |= dim is ir.RUN_COUNT
        if dim not in self._known and not isinstance(dim, ir.Symbol):
            self._known[dim] = self._compute(dim)
        return self._known[dim]

    def _compute(self, dim: ir.Expr) -> int:
        if isinstance(dim, Applied):
            return self.combine(_FUNCTIONS[dim.function], *map(self.dim, dim.args))
        factors = terms(dim)
        # Most sizes are a constant times one of a few polynomials, such as the pixels of an image.
        if len(factors) > 1 and (common := math.gcd(*factors.values())) > 1:
            return self.combine(Code.MULTIPLY, self.dim(dim // common), self.literal(common))
        return self.combine(Code.ADD, *(self.product(*monomial, factor) for monomial, factor in factors.items()))

    def product(self, *dims: ir.Dim) -> int:
        factors: list[ir.Dim] = [dim for dim in dims if isinstance(dim, ir.Expr)]
        fixed = ir.dims.product(dim for dim in dims if not isinstance(dim, ir.Expr))
        if fixed == 0 or not factors:
            return self.dim(fixed)
        return self.combine(Code.MULTIPLY, *map(self.dim, factors if fixed == 1 else [*factors, fixed]))

    def combine(self, code: Code, *registers: int) -> int:
        """The registers folded by an instruction. They must not change while the result may be asked for again."""

        def combine_two(b: int, c: int) -> int:
            if (code, b, c) not in self._known:
                self._known[code, b, c] = self.result(code, b, c)
            return self._known[code, b, c]

        return functools.reduce(combine_two, registers)

    def fault(self, fault: Fault) -> int:
        self.faults.append(fault)
        return len(self.faults) - 1

    def check(self, a: int, relation: str, b: int, fault: Fault) -> None:
        self.emit(_CHECKS[relation], a, b, self.fault(fault))

    def word(self, dim: ir.Dim) -> int | Held:
        """A dim as a word of a record."""
        return dim if isinstance(dim, int) and abs(dim) <= _LARGEST else Held(self.dim(dim))

    def launch(self, record: Sequence[int | Held], faults: Sequence[Fault]) -> None:
        """The record stays in the frame, so each launch only copies into it those words that may have changed."""
        start, changing = len(self._first_values), list[int]()
        self._first_values += [0 if isinstance(word, Held) else word for word in record]
        for register, word in enumerate(record, start):
            if not isinstance(word, Held):
                continue
            if word.register in self._unchanging_registers:
                self._setup += (Code.MOVE, register, word.register, 0)
            else:
                changing += (register, word.register)
        self.emit(Code.LAUNCH, start, len(self.faults), len(changing))
        self._words += changing
        self.faults += faults

    def poll_before(self, work: ir.Dim) -> None:
        """Let the host stop the run before a kernel, unless it and those since the last chance are known to be tiny."""
        self._unpolled_work += _WORK_BETWEEN_POLLS if isinstance(work, ir.Expr) else work
        if self._unpolled_work >= _WORK_BETWEEN_POLLS:
            self.emit(Code.POLL)
            self._unpolled_work = 0

    def is_wanted(self, output_sets: Iterable[int]) -> int:
        """A register that holds 1 if the host wants an output from each of these sets, and else 0."""
        registers = []
        for outputs in output_sets:
            if outputs not in self.output_sets:
                self.output_sets[outputs] = self.on_entry(Code.IS_WANTED, len(self.output_sets))
            registers.append(self.output_sets[outputs])
        return self.combine(Code.MINIMUM, *registers)

    def when_wanted(self, output_sets: Sequence[int]) -> AbstractContextManager[None]:
        """Instructions that run only if the host wants an output from each of these sets."""
        return self.when_less(self.literal(0), self.is_wanted(output_sets)) if output_sets else nullcontext()

    def assign(self, moves: Iterable[tuple[int, int]]) -> None:
        """Move each second register to the first, all at once."""
        for destination, held in [(a, self.result(Code.MOVE, b)) for a, b in moves if a != b]:
            self.emit(Code.MOVE, destination, held)

    @contextmanager
    def when_less(self, a: int, b: int, *, repeat: bool = False) -> Iterator[None]:
        """Instructions that run if a < b or, with `repeat`, for as long as that holds."""
        start, known = len(self._words), len(self._known)
        self.emit(Code.SKIP_UNLESS_LESS, a, b)
        yield
        if repeat:
            self.emit(Code.POLL)
            self.emit(Code.SKIP_UNLESS_LESS, a, a, start - len(self._words) - INSTRUCTION_WORDS)
        self._words[start + INSTRUCTION_WORDS - 1] = len(self._words) - start - INSTRUCTION_WORDS
        while len(self._known) > known:
            self._known.popitem()

    def finish(self) -> tuple[bytes, int]:
        """The instructions, and the words in a frame. The list of live blocks follows the registers."""
        registers, first_values = len(self._first_values), self._first_values[self._host_registers :]
        setup = [*self._setup, Code.SET, Slot.BLOCKS, registers, 0, Code.SET, Slot.IS_SET_UP, 1, 0]
        fill = [Code.SET_UP, self._host_registers, len(first_values), len(setup), *first_values]
        words = [*fill, *setup, *self._prologue, *self._words, Code.STOP, 0, 0, 0]
        return array("q", words).tobytes(), registers + BLOCK_WORDS * self.most_blocks
