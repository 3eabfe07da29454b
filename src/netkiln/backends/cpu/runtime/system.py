"""All that generated code asks of an operating system: threads, sleeping and a clock."""

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.values import ADDRESS, I32, I64, Ptr, Val
from netkiln.backends.cpu.target import Target


class System:
    """No system at all: one thread, and a clock that stands still."""

    def nanoseconds(self, k: Function) -> Val:
        return k.int(0)

    def rough_nanoseconds(self, k: Function) -> Val:
        """A clock that may lag by some milliseconds, and is cheap enough to read before every kernel."""
        return self.nanoseconds(k)


class Threaded(System):
    """A mutex or a condition is 128 bytes that start as zeros."""

    def prepare(self, k: Function, mutex: Val, *conditions: Val) -> None:
        pass

    def lock(self, k: Function, mutex: Val) -> None:
        raise NotImplementedError

    def unlock(self, k: Function, mutex: Val) -> None:
        raise NotImplementedError

    def wait(self, k: Function, condition: Val, mutex: Val) -> None:
        raise NotImplementedError

    def wake_all(self, k: Function, condition: Val) -> None:
        raise NotImplementedError

    def start(self, k: Function, handle: Ptr, function: Val, argument: Val) -> None:
        """Leaves the handle 0 if no thread is to be had."""
        raise NotImplementedError

    def join(self, k: Function, handle: Val) -> None:
        raise NotImplementedError

    def give_way(self, k: Function) -> None:
        raise NotImplementedError

    def pause(self, k: Function) -> None:
        """One turn of a spin loop."""
        if k.target.triple.startswith("x86_64"):
            k.call_void("llvm.x86.sse2.pause")
        elif k.target.triple.startswith(("aarch64", "arm64")):
            k.call_void("llvm.aarch64.isb", k.const(15, I32))


class Posix(Threaded):
    def __init__(self, monotonic_clock: int, coarse_clock: int) -> None:
        self._monotonic_clock, self._coarse_clock = monotonic_clock, coarse_clock

    def nanoseconds(self, k: Function) -> Val:
        return self._read_clock(k, self._monotonic_clock)

    def rough_nanoseconds(self, k: Function) -> Val:
        return self._read_clock(k, self._coarse_clock)

    def _read_clock(self, k: Function, clock: int) -> Val:
        time = k.stack(I64, 2)
        k.call("clock_gettime", I32, k.const(clock, I32), time.address)
        return time[0] * 10**9 + time[1]

    def prepare(self, k: Function, mutex: Val, *conditions: Val) -> None:
        k.call("pthread_mutex_init", I32, mutex, _null(k))
        for condition in conditions:
            k.call("pthread_cond_init", I32, condition, _null(k))

    def lock(self, k: Function, mutex: Val) -> None:
        k.call("pthread_mutex_lock", I32, mutex)

    def unlock(self, k: Function, mutex: Val) -> None:
        k.call("pthread_mutex_unlock", I32, mutex)

    def wait(self, k: Function, condition: Val, mutex: Val) -> None:
        k.call("pthread_cond_wait", I32, condition, mutex)

    def wake_all(self, k: Function, condition: Val) -> None:
        k.call("pthread_cond_broadcast", I32, condition)

    def start(self, k: Function, handle: Ptr, function: Val, argument: Val) -> None:
        with k.when(k.call("pthread_create", I32, handle.address, _null(k), function, argument) != 0):
            handle[0] = 0

    def join(self, k: Function, handle: Val) -> None:
        k.call("pthread_join", I32, handle, _null(k))

    def give_way(self, k: Function) -> None:
        k.call("sched_yield", I32)


class Windows(Threaded):
    def nanoseconds(self, k: Function) -> Val:
        words = k.stack(I64, 2)
        k.call("QueryPerformanceCounter", I32, words.address)
        k.call("QueryPerformanceFrequency", I32, (words + 1).address)
        ticks, per_second = words[0], words[1]
        # Whole seconds are taken apart, since ticks * 10^9 would overflow after a quarter of an hour.
        return ticks // per_second * 10**9 + ticks % per_second * 10**9 // per_second

    def rough_nanoseconds(self, k: Function) -> Val:
        ticks = k.stack(I64, 1)
        k.call_void("QueryUnbiasedInterruptTime", ticks.address)
        return ticks[0] * 100

    def lock(self, k: Function, mutex: Val) -> None:
        k.call_void("AcquireSRWLockExclusive", mutex)

    def unlock(self, k: Function, mutex: Val) -> None:
        k.call_void("ReleaseSRWLockExclusive", mutex)

    def wait(self, k: Function, condition: Val, mutex: Val) -> None:
        k.call("SleepConditionVariableSRW", I32, condition, mutex, k.const(-1, I32), k.const(0, I32))

    def wake_all(self, k: Function, condition: Val) -> None:
        k.call_void("WakeAllConditionVariable", condition)

    def start(self, k: Function, handle: Ptr, function: Val, argument: Val) -> None:
        handle[0] = k.call("CreateThread", I64, _null(k), k.int(0), function, argument, k.const(0, I32), _null(k))

    def join(self, k: Function, handle: Val) -> None:
        k.call("WaitForSingleObject", I32, handle, k.const(-1, I32))
        k.call("CloseHandle", I32, handle)

    def give_way(self, k: Function) -> None:
        k.call("SwitchToThread", I32)


def system_of(target: Target) -> System:
    if "windows" in target.triple:
        return Windows()
    if "apple" in target.triple:
        return Posix(monotonic_clock=6, coarse_clock=6)
    return Posix(monotonic_clock=1, coarse_clock=6) if "linux" in target.triple else System()


def _null(k: Function) -> Val:
    return k.int(0).to(ADDRESS)
