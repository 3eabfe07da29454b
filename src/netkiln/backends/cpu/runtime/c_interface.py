"""The functions that an exported model offers to C, written round the interpreter. They keep no global state.

A caller's *context* holds, from its first aligned address: the message, the frame, the pool, and each thread's scratch.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.values import ADDRESS, I32, I64, U8, U64, Int, Ptr, Truth, Ty, Val, select
from netkiln.backends.cpu.runtime.program import (
    ALIGNMENT,
    MOST_THREADS,
    Buffer,
    Mode,
    PoolSlot,
    Program,
    Slot,
    Status,
    pool_bytes,
)

FUNCTIONS = ("open", "query", "run", "message", "close")
MESSAGE_BYTES = 512
_DIGITS = 21


class Result(IntEnum):
    OK = 0
    BAD_ARGUMENT = auto()
    BAD_INPUT = auto()
    WORKSPACE_TOO_SMALL = auto()


def max_rank(program: Program) -> int:
    return max([1, *(len(x.shape) for x in (*program.inputs.values(), *program.outputs.values()))])


def _frame_bytes(program: Program) -> int:
    return 8 * program.frame_words + -8 * program.frame_words % ALIGNMENT


def context_bytes(program: Program) -> tuple[int, int]:
    """What a context needs once, and what it needs for each thread."""
    once = ALIGNMENT + MESSAGE_BYTES + _frame_bytes(program) + pool_bytes(1, 0)
    return once, pool_bytes(1, 1) - pool_bytes(1, 0) + program.scratch_bytes


def emit_c_interface(module: Module, name: str, program: Program, weights_bytes: int) -> None:
    """Make the `FUNCTIONS`, with the name as their prefix, all that a module with kernels and interpreter exports."""
    for function in module.functions.values():
        function.exported = False
    _emit_format(module.function("format_message", None, ADDRESS, ADDRESS, I64, I64))

    def entry(function: str, *parameters: Ty) -> _Entry:
        result = {"message": ADDRESS, "close": None}.get(function, I32)
        k = module.function(f"{name}_{function}", result, ADDRESS, *parameters, exported=True)
        return _Entry(k, program)

    entry("open", I64, ADDRESS, I64, I32).emit_open(weights_bytes)
    entry("query", ADDRESS, ADDRESS, ADDRESS).emit_query()
    entry("run", ADDRESS, ADDRESS, ADDRESS, ADDRESS).emit_run()
    reading, closing = entry("message"), entry("close")
    reading.k.ret(reading.message.address)
    closing.k.call_void("netkiln_retire", closing.pool.address, closing.k.int(0), closing.pool[PoolSlot.CAPACITY])


def _aligned(address: Val) -> Val:
    return (address.to(I64) + (ALIGNMENT - 1) & -ALIGNMENT).to(ADDRESS)


def _text(message: str) -> bytes:
    """With the bytes 1 and 2 for the two numbers."""
    printable = "".join(character if character.isprintable() else "?" for character in message)
    return printable.replace("{0}", "\1").replace("{1}", "\2").encode() + b"\0"


def _emit_format(k: Function) -> None:
    message, text, length = Ptr(k.parameters[0], U8), Ptr(k.parameters[1], U8), k.var(0)

    def put(character: Int) -> None:
        message[length.get()] = character
        length.set(length.get() + 1)

    with k.loop(MESSAGE_BYTES) as at:
        k.leave((text[at] == 0) | (length.get() >= MESSAGE_BYTES - _DIGITS))
        with k.when(text[at] > 2) as otherwise:
            put(text[at])
            otherwise()
            number = select(text[at] == 1, *k.parameters[2:])
            with k.when(number < 0):
                put(ord("-"))
            size, power = abs(number).to(U64), k.var(k.const(10**18, U64))
            with k.loop(_DIGITS - 2):
                with k.when((size >= power.get()) | (power.get() == 1)):
                    put((size // power.get() % 10).to(U8) + ord("0"))
                power.set(power.get() // 10)
    put(0)


class _Entry:
    """One exported function, whose first parameter is the context."""

    def __init__(self, k: Function, program: Program) -> None:
        self.k, self.program = k, program
        self.message = Ptr(_aligned(k.parameters[0]), U8)
        self.frame = (self.message + MESSAGE_BYTES).of(I64)
        self.pool = self.frame + _frame_bytes(program) // 8

    def _fail(self, result: Result, text: Val, first: Int = 0, second: Int = 0) -> None:
        self.k.call_void("format_message", self.message.address, text, self.k.int(first), self.k.int(second))
        self.k.ret(result)

    def _fail_if(self, condition: Truth, result: Result, message: str, *numbers: Int) -> None:
        with self.k.when(condition):
            self._fail(result, self.k.address_of(self.k.module.data(_text(message))), *numbers)

    def emit_open(self, weights_bytes: int) -> None:
        k, frame, program = self.k, self.frame, self.program
        _, room, weights, given_bytes, count = k.parameters
        threads, (once, each) = count.to(I64), context_bytes(program)
        with k.when(room < once):  # there is no room even for a message
            k.ret(Result.BAD_ARGUMENT)
        with k.loop((once - ALIGNMENT) // 8) as at:
            self.message.of(I64)[at] = 0
        bad = Result.BAD_ARGUMENT
        self._fail_if((threads < 1) | (threads > MOST_THREADS), bad, f"threads must be from 1 to {MOST_THREADS}")
        needed = threads * each + once
        self._fail_if(room < needed, bad, "the context has {0} bytes, but needs {1}", room, needed)
        mismatch = "the weights have {0} bytes, but this model's have {1}"
        self._fail_if(given_bytes != weights_bytes, bad, mismatch, given_bytes, weights_bytes)
        self._fail_if(weights.to(I64) & 7 != 0, bad, "the weights must be aligned to 8 bytes")
        pool_words = (threads * (each - program.scratch_bytes) + pool_bytes(1, 0)) // 8
        with k.loop(pool_words) as at:
            self.pool[at] = 0
        scratch = (self.pool + pool_words).address.to(I64)
        self.pool[PoolSlot.CAPACITY], self.pool[PoolSlot.TEAMS] = threads, 1
        self.pool[PoolSlot.WORKER_ENTRY] = k.address_of("netkiln_worker").to(I64)
        frame[Slot.SCRATCH], frame[Slot.SCRATCH_STRIDE] = scratch, program.scratch_bytes
        frame[Slot.TABLE] = k.address_of(k.module.data(program.table)).to(I64)
        frame[Slot.KERNELS], frame[Slot.WEIGHTS] = k.address_of("netkiln_kernel").to(I64), weights.to(I64)
        frame[Slot.POOL], frame[Slot.THREADS] = self.pool.address.to(I64), threads
        k.ret(Result.OK)

    def _tensors(self, array: Val, buffers: dict[str, Buffer]) -> Iterator[tuple[str, Buffer, Ptr, Ptr]]:
        """Each buffer with the sizes and the data pointer of its C struct."""
        rank = max_rank(self.program)
        for at, (name, buffer) in enumerate(buffers.items()):
            sizes = Ptr(array, I64) + at * (rank + 1)
            yield name, buffer, sizes, (sizes + rank).of(ADDRESS)

    def _start(self, mode: Mode) -> Val:
        """Run the interpreter, and return from the entry if the inputs are at fault."""
        k, frame, faults = self.k, self.frame, self.program.faults
        frame[Slot.MODE] = mode
        status = k.call("netkiln_start", I32, frame.address)
        self._fail_if(status == Status.OVERFLOW, Result.BAD_INPUT, "a size does not fit in 64 bits")
        with k.when(status == Status.FAULT):
            texts = [_text(": ".join(filter(None, (fault.node, fault.message)))) for fault in faults]
            table = Ptr(k.address_of(k.module.data(_indexed(texts))), U8)
            text = table + table.of(I64)[frame[Slot.SUBJECT]]
            self._fail(Result.BAD_INPUT, text.address, frame[Slot.LEFT], frame[Slot.RIGHT])
        return status

    def _measure(self) -> None:
        self._fail_if(self.frame[Slot.TABLE] == 0, Result.BAD_ARGUMENT, "the context is not open")
        self.message[0] = 0
        for _, buffer, sizes, _ in self._tensors(self.k.parameters[1], self.program.inputs):
            for axis, register in enumerate(buffer.shape):
                self.frame[register] = sizes[axis]
        self._start(Mode.DRY)

    def emit_query(self) -> None:
        _, _, outputs, workspace_bytes = self.k.parameters
        self._measure()
        for name, buffer, sizes, _ in self._tensors(outputs, self.program.outputs):
            for axis, register in enumerate(buffer.shape):
                sizes[axis] = self.frame[register] if name in self.program.provided else -1
        Ptr(workspace_bytes, I64)[0] = self.frame[Slot.PEAK] + ALIGNMENT
        self.k.ret(Result.OK)

    def emit_run(self) -> None:
        k, frame, program = self.k, self.frame, self.program
        _, inputs, outputs, workspace, workspace_bytes = k.parameters
        self._measure()
        for _, buffer, _, data in self._tensors(inputs, program.inputs):
            frame[buffer.address] = data.load().to(I64)
        for name, buffer, sizes, data in self._tensors(outputs, program.outputs):
            if name in program.provided:
                frame[buffer.address] = data.load().to(I64)
                differs = sum((sizes[axis] != frame[size]).to(I64) for axis, size in enumerate(buffer.shape)) != 0
                self._fail_if(differs, Result.BAD_ARGUMENT, "an output lacks the shape that the query gives")
        room = Ptr(workspace_bytes, I64)
        frame[Slot.ARENA], frame[Slot.ARENA_BYTES] = _aligned(workspace).to(I64), room[0] - ALIGNMENT
        given, is_short = room[0], k.var(frame[Slot.PEAK] > frame[Slot.ARENA_BYTES])
        with k.when(~is_short.get()):
            is_short.set(self._start(Mode.RUN) == Status.EXHAUSTED)
        with k.when(is_short.get()):
            room[0] = frame[Slot.PEAK] + ALIGNMENT
        message = "the workspace has {0} bytes, but needs at least {1}"
        self._fail_if(is_short.get(), Result.WORKSPACE_TOO_SMALL, message, given, room[0])
        frame[Slot.RUN_COUNT] = frame[Slot.RUN_COUNT] + 1 & 2**31 - 1
        for name, buffer, sizes, data in self._tensors(outputs, program.outputs):
            if name not in program.provided:
                data.store(frame[buffer.address].to(ADDRESS))
                for axis, register in enumerate(buffer.shape):
                    sizes[axis] = frame[register]
        k.ret(Result.OK)


def _indexed(texts: Sequence[bytes]) -> bytes:
    """An int64 offset for each text, followed by the distinct ones."""
    distinct = list(dict.fromkeys(texts))
    offsets = dict(zip(distinct, itertools.accumulate(map(len, distinct), initial=8 * len(texts)), strict=False))
    return struct.pack(f"<{len(texts)}q", *map(offsets.__getitem__, texts)) + b"".join(distinct)
