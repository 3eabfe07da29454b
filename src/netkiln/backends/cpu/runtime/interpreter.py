"""The native code that every model shares: it walks a program's table. It keeps no state outside the frame."""

import operator

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.values import ADDRESS, BIT, F32, I32, I64, U8, Int, Ptr, Ty, Val, least, most, select
from netkiln.backends.cpu.runtime.arena import emit_arena
from netkiln.backends.cpu.runtime.pool import emit_pool
from netkiln.backends.cpu.runtime.program import INSTRUCTION_WORDS, Code, Mode, Slot, Status
from netkiln.backends.cpu.runtime.system import System, Threaded, system_of
from netkiln.backends.cpu.schedule import Job, emit_scheduler


def emit_interpreter(module: Module, system: System | None = None) -> None:
    """Exports `netkiln_start(frame)` and `netkiln_resume(frame)`, and the pool's functions."""
    system = system or system_of(module.target)
    emit_pool(module, system)
    emit_scheduler(module, has_threads=isinstance(system, Threaded))
    emit_arena(module)
    _Interpreter(module.function("interpret", I32, ADDRESS), system).emit()

    k = module.function("netkiln_resume", I32, ADDRESS, exported=True)
    status = k.call("interpret", I32, *k.parameters)
    k.call_void("pool_leave", *k.parameters)  # on every way out, since the host may never come back
    k.ret(status)

    k = module.function("netkiln_start", I32, ADDRESS, exported=True)
    frame = Ptr(k.parameters[0], I64)
    for slot in (Slot.POSITION, Slot.PEAK, Slot.LIVE_BLOCKS, Slot.DEADLINE):
        frame[slot] = 0
    k.ret(k.call("netkiln_resume", I32, frame.address))


def emit_array_entry(module: Module) -> None:
    """Exports `netkiln_start_arrays(frame, items, count)`, which takes the buffers from a tuple of NumPy arrays.

    Asking Python for one array's address costs more than a small model's whole run.
    """
    k = module.function("netkiln_start_arrays", I32, ADDRESS, ADDRESS, I64, exported=True)
    frame, items, count = Ptr(k.parameters[0], I64), Ptr(k.parameters[1], ADDRESS), k.parameters[2]
    with k.loop(count) as at:
        frame[at + Slot.BUFFERS] = Ptr(items[at], I64)[object.__basicsize__ // 8]
    k.ret(k.call("netkiln_start", I32, frame.address))


class _Interpreter:
    def __init__(self, k: Function, system: System) -> None:
        self.k, self.system, self.frame = k, system, Ptr(k.parameters[0], I64)
        self.table, self.mode = self._pointer(Slot.TABLE, I64), self.frame[Slot.MODE]
        self.position = k.var(self.frame[Slot.POSITION])

    def emit(self) -> None:
        with self.k.forever():
            instruction = self.table + self.position.get()
            code, a, b, c = (instruction[at] for at in range(INSTRUCTION_WORDS))
            self._advance(INSTRUCTION_WORDS)
            for case in self.k.switch(code, [int(code) for code in Code]):
                self._step(Code(case), a, b, c)

    def _step(self, code: Code, a: Val, b: Val, c: Val) -> None:
        k, frame = self.k, self.frame
        if code in (Code.WEIGHT, Code.ALLOCATE, Code.RETAIN, Code.RELEASE):
            self._stop_if(self.mode == Mode.GUARDED, Status.HOST_MEMORY)
        if code in (Code.LOAD, Code.LOAD_BYTE, Code.CALL):
            self._stop_if(self.mode == Mode.DRY, Status.DEPENDS_ON_DATA)
        match code:
            case Code.STOP:
                self._stop(Status.DONE)
            case Code.SET_UP:
                self._set_up(a, b, c)
            case Code.SET:
                frame[a] = b
            case Code.MOVE:
                frame[a] = frame[b]
            case Code.ADD | Code.MULTIPLY | Code.DIVIDE | Code.MINIMUM | Code.MAXIMUM | Code.BROADCAST:
                frame[a] = self._arithmetic(code, frame[b], frame[c])
            case Code.CHECK_EQUAL | Code.CHECK_AT_MOST | Code.CHECK_BROADCAST:
                x, y = frame[a], frame[b]
                fails = x > y if code is Code.CHECK_AT_MOST else x != y
                fails = fails & (x != 1) & (y != 1) if code is Code.CHECK_BROADCAST else fails
                self._stop_if(fails, Status.FAULT, c, x, y)
            case Code.REQUIRE:
                with k.when(self.mode != Mode.DRY):
                    self._stop_if(self._pointer(a, U8)[0] == 0, Status.FAULT, c)
            case Code.SKIP_UNLESS_LESS:
                self._advance(select(frame[a] < frame[b], 0, c))
            case Code.POLL:
                self._poll()
            case Code.CLOCK:
                frame[a] = self.system.nanoseconds(k)
            case Code.LOAD | Code.LOAD_BYTE:
                frame[a] = self._pointer(b, I64 if code is Code.LOAD else U8)[0].to(I64)
            case Code.LOCATE:
                frame[a] = (frame + b).address.to(I64)
            case Code.WEIGHT:
                frame[a] = frame[Slot.WEIGHTS] + b
            case Code.FUNCTION:
                with k.when(frame[Slot.KERNELS] != 0):  # a host that only measures sizes need link no kernels
                    frame[a] = k.call(frame[Slot.KERNELS].to(ADDRESS), ADDRESS, b).to(I64)
            case Code.ALLOCATE:
                frame[a] = k.call("arena_allocate", I64, frame.address, frame[b])
                self._stop_if(frame[a] == 0, Status.EXHAUSTED)
            case Code.RETAIN | Code.RELEASE:
                k.call_void("arena_own", frame.address, frame[a], k.int(1 if code is Code.RETAIN else -1))
            case Code.COPY:
                with k.when((self.mode != Mode.DRY) & (frame[a] != frame[b]) & (frame[c] > 0)):
                    ends = (frame[a].to(ADDRESS), frame[b].to(ADDRESS))
                    k.call_void("llvm.memcpy.p0.p0.i64", *ends, frame[c], k.const(False, BIT))
            case Code.LAUNCH:
                self._launch(frame + a, b, c)
            case Code.CALL:
                self._stop(Status.HOST_CALL, a)
            case Code.IS_WANTED:
                frame[a] = 1
                with k.when(frame[Slot.WANTED] != 0):
                    frame[a] = self._pointer(Slot.WANTED, U8)[b].to(I64)

    def _arithmetic(self, code: Code, x: Val, y: Val) -> Int:
        match code:
            case Code.ADD | Code.MULTIPLY:
                # A wrapped result is 2^64 or more from the true one, far beyond the rounding of a float.
                combine = operator.add if code is Code.ADD else operator.mul
                result: Val = combine(x, y)
                self._stop_if(abs(combine(x.to(F32), y.to(F32)) - result.to(F32)) > 2.0**62, Status.OVERFLOW)
                return result
            case Code.DIVIDE:
                self._stop_if((x == -(2**63)) & (y == -1), Status.OVERFLOW)
                divisor = select(y == 0, 1, y)
                rounded_up = (x % divisor != 0) & ((x ^ y) < 0)
                return select(y == 0, 0, x // divisor - rounded_up.to(I64))
            case Code.BROADCAST:
                return select(x == 1, y, x)
        return least(x, y) if code is Code.MINIMUM else most(x, y)

    def _poll(self) -> None:
        k, frame = self.k, self.frame
        with k.when(frame[Slot.STOP_FLAG] != 0):
            self._stop_if(self._pointer(Slot.STOP_FLAG, U8)[0] != 0, Status.STOPPED)
        with k.when(frame[Slot.PATIENCE] != 0):
            now, deadline = self.system.rough_nanoseconds(k), frame[Slot.DEADLINE]
            with k.when(now >= deadline):
                frame[Slot.DEADLINE] = now + frame[Slot.PATIENCE]
                self._stop_if(deadline != 0, Status.PAUSED)

    def _set_up(self, first: Val, count: Val, skipped: Val) -> None:
        k, frame = self.k, self.frame
        values = self.table + self.position.get()
        self._advance(count)
        with k.when(frame[Slot.IS_SET_UP] != 0) as otherwise:
            self._advance(skipped)
            otherwise()
            with k.loop(count) as at:
                frame[first + at] = values[at]

    def _launch(self, job: Ptr, first_fault: Val, words: Val) -> None:
        k, frame = self.k, self.frame
        moves = self.table + self.position.get()
        self._advance(words)
        with k.when(self.mode != Mode.DRY):
            with k.loop(0, words, 2) as at:
                frame[moves[at]] = frame[moves[at + 1]]
            k.call_void("schedule", frame.address, job.address)
            with k.when(job[Job.STATUS] != 0):
                self._stop(
                    Status.FAULT, first_fault + job[Job.STATUS] - 1, job[Job.FAILED_INDEX], job[Job.FAILED_LIMIT]
                )

    def _pointer(self, register: Int, element: Ty) -> Ptr:
        return Ptr(self.frame[register].to(ADDRESS), element)

    def _advance(self, words: Int) -> None:
        self.position.set(self.position.get() + words)

    def _stop(self, status: Status, *details: Val) -> None:
        self.frame[Slot.POSITION] = self.position.get()
        for slot, detail in zip((Slot.SUBJECT, Slot.LEFT, Slot.RIGHT), details, strict=False):
            self.frame[slot] = detail
        self.k.ret(status)

    def _stop_if(self, condition: Val, status: Status, *details: Val) -> None:
        with self.k.when(condition):
            self._stop(status, *details)
