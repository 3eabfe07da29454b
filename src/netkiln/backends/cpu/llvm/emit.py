"""Writes LLVM IR as text. Python's `for` and `if` run now and unroll; `with` blocks run in the generated code."""

from __future__ import annotations

import builtins
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from netkiln.backends.cpu.llvm.values import (
    ADDRESS,
    BIT,
    I32,
    I64,
    FirstLanes,
    Int,
    Number,
    Ptr,
    Truth,
    Ty,
    Val,
    least,
    literal,
    most,
)
from netkiln.backends.cpu.target import Target


class Module:
    """Functions that compile together. Their names are generated, never a model's strings."""

    def __init__(self, target: Target, on_added: Callable[[Function], None] = lambda function: None) -> None:
        """`on_added` is told of each new function that `add` names."""
        self.target, self._on_added = target, on_added
        self.functions: dict[str, Function] = {}
        self.constants: dict[str, bytes] = {}
        self.written: dict[Hashable, str] = {}
        """The names of shared functions, by what they were generated from, so that none is generated twice."""
        self.signatures: dict[Hashable, dict[int, Any]] = {}
        """By the same keys, how each calls the subroutines that it is passed, by their places in its arguments."""

    def function(self, name: str, result: Ty | None, *parameters: Ty, exported: bool = False) -> Function:
        self.functions[name] = function = Function(self, name, result, parameters, exported)
        return function

    def draft(self, result: Ty | None, *parameters: Ty) -> Function:
        """A function that has no name, and is not part of the module, until it is given to `add`."""
        return Function(self, "", result, parameters, exported=False)

    def add(self, draft: Function, label: str) -> str:
        """Names a finished draft after its text, so that equal ones are one function. Gives the name."""
        draft.name = f"{label}_{_digest(str(draft).encode())}"
        if self.functions.setdefault(draft.name, draft) is draft:
            self._on_added(draft)
        return draft.name

    def data(self, content: bytes) -> str:
        """The name of read-only bytes; `Function.address_of` gives their address."""
        self.constants[name := f"data_{_digest(content)}"] = content
        return name

    def alone(self, function: Function) -> str:
        """The text of a module with only that function, to be linked with those of the functions that it uses."""
        data = [name for name in function.addressed if name in self.constants]
        others = {name: self.functions[name].declaration for name in function.addressed if name in self.functions}
        return self._text(data, (others | function.declarations).values(), [function.definition(exported=True)])

    def __str__(self) -> str:
        called = {name: text for function in self.functions.values() for name, text in function.declarations.items()}
        declarations = [text for name, text in called.items() if name not in self.functions]
        return self._text(self.constants, declarations, map(str, self.functions.values()))

    def _text(self, data: Iterable[str], declarations: Iterable[str], definitions: Iterable[str]) -> str:
        constants = [
            f'@{name} = private constant [{len(content)} x i8] c"{_escaped(content)}", align 8'
            for name, content in ((name, self.constants[name]) for name in data)
        ]
        bits = 512 if "avx512f" in self.target.features else 32 * self.target.lanes
        vectors = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes = f'attributes #0 = {{ nounwind noinline "no-builtins" {vectors} }}'
        return "\n".join([*constants, *declarations, *definitions, attributes, ""])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _escaped(content: bytes) -> str:
    return "\\" + content.hex("\\") if content else ""


class Variable:
    """A slot in the entry block, which LLVM turns into a register."""

    def __init__(self, slot: Val, ty: Ty, in_memory: bool = False) -> None:
        self._slot, self.ty, self._access = slot, ty, " volatile" if in_memory else ""

    def get(self) -> Val:
        return self._slot.k.op(self.ty, f"load{self._access} {self.ty}, {self._slot}")

    def set(self, value: Number) -> None:
        k = self._slot.k
        k.do(f"store{self._access} {k.const(value, self.ty)}, {self._slot}")


class Function:
    """A function being written, by convention called `k`."""

    def __init__(self, module: Module, name: str, result: Ty | None, parameters: Sequence[Ty], exported: bool) -> None:
        self.module, self.target, self.name, self.result, self.exported = module, module.target, name, result, exported
        self.parameters = [Val(self, ty, f"%p{at}") for at, ty in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        """Of the functions that it calls by name."""
        self.addressed: dict[str, None] = {}
        """The names of the data and the functions whose addresses it takes, in order."""
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._exits: list[str] = []
        self._count = 0

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def op(self, ty: Ty, instruction: str) -> Val:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {instruction}")
        return Val(self, ty, name)

    def const(self, number: Number, ty: Ty) -> Val:
        """A Python number as a value of the type; a value is only spread over the type's lanes."""
        return number.splat(ty.lanes) if isinstance(number, Val) else Val(self, ty, literal(number, ty))

    def int(self, number: Int) -> Val:
        return number if isinstance(number, Val) else Val(self, I64, literal(number, I64))

    def vector(self, numbers: Sequence[float], element: Ty) -> Val:
        spelling = str(element)
        items = ", ".join([f"{spelling} {literal(number, element)}" for number in numbers])
        return Val(self, element.times(len(numbers)), f"<{items}>")

    def opaque(self, x: Val) -> Val:
        """The same integer or x86 vector, at no cost, but hidden from LLVM's rewrites."""
        return self.op(x.ty, f'call {x.ty} asm "", "={"r" if x.ty.lanes == 1 else "v"},0"({x}) nounwind memory(none)')

    def in_order(self, x: Val) -> Val:
        """The same x86 or Arm vector, at no cost. It is computed before any later load, and after earlier such vectors.

        Left alone, LLVM moves the loads of a long run to its start, and then spills them.
        """
        register = "v" if self.target.triple.startswith("x86") else "w"
        return self.op(x.ty, f'call {x.ty} asm sideeffect "", "={register},0,~{{memory}}"({x}) nounwind')

    def first_lanes(self, count: Int, lanes: builtins.int) -> Val:
        """A mask of so many lanes, or of all."""
        count = self.int(most(least(count, lanes), 0))
        live = count.to(I32)
        if "avx512f" in self.target.features:
            # If LLVM sees that a narrowing store has one live lane, it stores that lane at its old width.
            live = self.opaque(live)
        return FirstLanes(self.vector(range(lanes), I32) < live, count)

    def address_of(self, name: str) -> Val:
        self.addressed[name] = None
        return Val(self, ADDRESS, f"@{name}")

    def var(self, initial: Val | builtins.int, in_memory: bool = False) -> Variable:
        """A variable, set at this point. A Python integer makes an int64. One in memory leaves registers to others."""
        value = self.int(initial)
        variable = Variable(self.stack(value.ty, 1).address, value.ty, in_memory)
        variable.set(value)
        return variable

    def stack(self, element: Ty, count: builtins.int) -> Ptr:
        name = self._name("%s")
        self._slots.append(f"{name} = alloca {element}" + (f", i32 {count}, align 64" if count > 1 else ""))
        return Ptr(Val(self, ADDRESS, name), element)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Straight-line code that runs before all else, so that its values can be used anywhere."""
        body, self._lines = self._lines, self._slots
        yield
        self._lines = body

    def _callee(self, function: str | Val, result: Ty | None, arguments: Sequence[Val]) -> str:
        if isinstance(function, str):
            types = ", ".join(str(x.ty) for x in arguments)
            self.declarations[function] = f"declare {result or 'void'} @{function}({types})"
        name = f"@{function}" if isinstance(function, str) else function.ref
        return f"call {result or 'void'} {name}({', '.join(map(str, arguments))})"

    def call(self, function: str | Val, result: Ty, *arguments: Val) -> Val:
        """Call an address, or a function by name; one that the module lacks is declared."""
        return self.op(result, self._callee(function, result, arguments))

    def call_void(self, function: str | Val, *arguments: Val) -> None:
        self.do(self._callee(function, None, arguments))

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def _end(self, terminator: str) -> None:
        self.do(terminator)
        self._start(self._name("dead"))

    def ret(self, value: Number | None = None) -> None:
        self._end("ret void" if value is None or self.result is None else f"ret {self.const(value, self.result)}")

    @contextmanager
    def when(self, condition: Truth) -> Iterator[Callable[[], None]]:
        """Code that runs if the condition holds. Calling what this yields starts the code that runs otherwise."""
        then, otherwise, done = self._name("then"), self._name("else"), self._name("done")
        self.do(f"br {self.const(condition, BIT)}, label %{then}, label %{otherwise}")
        self._start(then)
        pending = [otherwise]

        def start_otherwise() -> None:
            self.do(f"br label %{done}")
            self._start(pending.pop())

        yield start_otherwise
        if pending:
            start_otherwise()
        self.do(f"br label %{done}")
        self._start(done)

    def either(self, condition: Truth) -> Iterator[bool]:
        """Yields each value that the condition can have, while the code for that case is written."""
        if isinstance(condition, bool):
            yield condition
            return
        with self.when(condition) as otherwise:
            yield True
            otherwise()
            yield False

    def switch(self, value: Val, cases: Sequence[builtins.int]) -> Iterator[builtins.int]:
        """Yields each case in turn, while its code is written. Any other value runs none."""
        labels, done = [self._name("case") for _ in cases], self._name("done")
        table = " ".join(f"{value.ty} {case}, label %{label}" for case, label in zip(cases, labels, strict=True))
        self.do(f"switch {value}, label %{done} [{table}]")
        for case, label in zip(cases, labels, strict=True):
            self._start(label)
            yield case
            self.do(f"br label %{done}")
        self._start(done)

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that only `leave` or `ret` ends."""
        head, done = self._name("loop"), self._name("done")
        self.do(f"br label %{head}")
        self._start(head)
        self._exits.append(done)
        yield
        self._exits.pop()
        self.do(f"br label %{head}")
        self._start(done)

    def leave(self, condition: Truth = True) -> None:
        """Break out of the innermost loop if the condition holds."""
        onward = self._name("on")
        self.do(f"br {self.const(condition, BIT)}, label %{self._exits[-1]}, label %{onward}")
        self._start(onward)

    @contextmanager
    def loop(self, start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Val]:
        """A loop over `range(start, stop, step)`, or over `range(start)`, with a positive step."""
        if stop is None:
            start, stop = 0, start
        counter = self.var(start)
        with self.when(start < stop), self.forever():
            at = counter.get()
            yield at
            following = self.op(at.ty, f"add nsw {at}, {self.const(step, at.ty).ref}")
            counter.set(following)
            self.leave(following >= stop)

    @property
    def declaration(self) -> str:
        return f"declare {self.result or 'void'} @{self.name}({', '.join(str(x.ty) for x in self.parameters)})"

    def __str__(self) -> str:
        return self.definition(self.exported)

    def definition(self, exported: bool) -> str:
        linkage = "dso_local" if exported else "internal"
        head = f"define {linkage} {self.result or 'void'} @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        last = "ret void" if self.result is None else "unreachable"
        return "\n".join([head, "entry:", *self._slots, *self._lines, last, "}"])
