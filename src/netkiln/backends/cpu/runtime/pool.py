"""The native pool of threads, which all the runs in a process share.

A run that wants help takes a *team*, and keeps it until the run ends. A team has numbered *seats*. The run's own thread
has seat 0, and the pool's workers are assigned to the others. While several runs hold teams, they divide the workers.

A launch writes one word for each seat: its *share*, a range of tasks. A thread takes tasks from the front of its own
share, and then from the back of a few others'. The run's thread tries all the others, so a launch ends even if no
worker ever comes, and who is assigned to what can only cost time. Each thread thus does the same amount however many
there are.

Workers touch only the pool's own memory until they have taken a task. A launch cannot end while a task is out, so the
job that they then read is alive and does not change.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.values import ADDRESS, BIT, I64, U64, Int, Ptr, Val, least, most, quotient, select
from netkiln.backends.cpu.runtime.program import (
    POOL_HEADER_LINES,
    POOL_LINE_WORDS,
    TEAM_LINES,
    WORKER_LINES,
    PoolSlot,
    Slot,
)
from netkiln.backends.cpu.runtime.system import System, Threaded

_WORKER_SPINS, _WORKER_YIELDS = 2048, 1024  # about a millisecond in all, before a worker sleeps
_CALLER_SPINS = 8192
VICTIMS = 4
"""How many other shares a worker tries."""

# A share's word holds, from its lowest bit: its first task, its end, a flag, and the number of its launch.
_TASK_BITS = 16
_TASK_MASK = (1 << _TASK_BITS) - 1
_UNCLAIMED = 1 << 2 * _TASK_BITS
"""Set until a worker takes the seat. Two may be assigned to it for a moment, and only one can use its scratch."""
_LAUNCH_SHIFT = 2 * _TASK_BITS + 1
"""The number keeps a worker that is late from taking a task of a later launch, to which it was not invited."""


class _State(IntEnum):
    ABSENT = 0
    STARTING = 1
    RUNNING = 2
    STOPPING = 3


class _Pool:
    """The pool's record: a header, the teams, and then a block for each seat number.

    A block holds one worker and that seat's share in every team. Words that different threads write lie in different
    lines of cache. All starts as zeros, apart from the `PoolSlot`s.
    """

    def __init__(self, address: Val) -> None:
        self.words = Ptr(address.to(ADDRESS), I64)
        self.capacity, self.teams, self.worker_entry = (self.words + int(slot) for slot in PoolSlot)
        self.taken_teams = self.line(1)
        """A bit for each."""

    def line(self, number: Int) -> Ptr:
        return self.words + number * POOL_LINE_WORDS

    def block_line(self, number: Int) -> Int:
        teams = self.teams[0]
        return POOL_HEADER_LINES + teams * TEAM_LINES + number * (teams + WORKER_LINES)


class _Team:
    def __init__(self, pool: _Pool, number: Int) -> None:
        self.pool, self.number = pool, number
        launch, progress, mutex, condition = (pool.line(POOL_HEADER_LINES + number * TEAM_LINES + n) for n in range(4))
        self.job, self.seats, self.launches, self.wanted, self.first_worker, self.is_ready = (
            launch + n for n in range(6)
        )
        self.remaining, self.caller_sleeps = progress, progress + 1
        self.mutex, self.has_finished = mutex.address, condition.address

    def share(self, seat: Int) -> Ptr:
        return self.pool.line(self.pool.block_line(seat) + WORKER_LINES + self.number)


class _Worker:
    def __init__(self, words: Ptr) -> None:
        self.words = words
        self.state, self.sleeps, self.handle, self.pool, self.is_ready, self.assignment = (words + n for n in range(6))
        """The assignment is a team's number and then a seat's, in the bits of a share's end and first task."""
        self.mutex, self.has_work = (words + POOL_LINE_WORDS).address, (words + 2 * POOL_LINE_WORDS).address

    @staticmethod
    def numbered(pool: _Pool, number: Int) -> _Worker:
        return _Worker(pool.line(pool.block_line(number)))


@contextmanager
def _locked(k: Function, system: Threaded, mutex: Val) -> Iterator[None]:
    system.lock(k, mutex)
    yield
    system.unlock(k, mutex)


def emit_pool(module: Module, system: System) -> None:
    """Adds these functions, of which the last two are exported.

    `pool_grant(frame)` gives the number of threads that the run may use just now, its own too.
    `pool_run(frame, job, seats, tasks)` runs so many tasks for each seat, through `run_task`.
    `pool_leave(frame)` gives up the run's team.
    `netkiln_worker` is where a worker starts.
    `netkiln_retire(pool, first, stop)` ends these workers. They start again if they are needed.
    """
    grant = module.function("pool_grant", I64, ADDRESS)
    run = module.function("pool_run", None, ADDRESS, ADDRESS, I64, I64)
    leave = module.function("pool_leave", None, ADDRESS)
    worker = module.function("netkiln_worker", I64, ADDRESS, exported=True)
    retire = module.function("netkiln_retire", None, ADDRESS, I64, I64, exported=True)
    if isinstance(system, Threaded):
        _emit_grant(grant)
        _emit_run(run, system)
        _emit_leave(leave)
        _emit_take_tasks(module.function("pool_take_tasks", None, ADDRESS, I64, I64, I64, I64), system)
        _emit_worker(worker, system)
        _emit_retire(retire, system)
    grant.ret(1)
    worker.ret(0)


def _emit_grant(k: Function) -> None:
    frame = Ptr(k.parameters[0], I64)
    pool, wanted = _Pool(frame[Slot.POOL]), frame[Slot.THREADS]
    with k.when(frame[Slot.TEAM] == 0):
        _take_team(k, pool, frame)
    own = _Team(pool, frame[Slot.TEAM] - 1)

    # If the runs want more threads than there are, each gets its proportion. Earlier teams have the earlier workers.
    capacity, taken = pool.capacity.atomic_load("monotonic"), pool.taken_teams.atomic_load("monotonic")
    total, first_worker = k.var(0), k.var(0)

    def portion(threads: Val) -> Int:
        return most(least(threads, quotient(threads * capacity, most(total.get(), 1))), 1)

    with _each_bit(k, taken) as number:
        total.set(total.get() + _Team(pool, number).wanted.atomic_load("monotonic"))
    with _each_bit(k, taken & (k.int(1) << own.number) - 1) as number:
        first_worker.set(first_worker.get() + portion(_Team(pool, number).wanted.atomic_load("monotonic")) - 1)
    own.first_worker[0] = first_worker.get()
    k.ret(least(portion(wanted), capacity - first_worker.get()))


def _take_team(k: Function, pool: _Pool, frame: Ptr) -> None:
    """Takes the first that is free, whose workers are likely to be at their seats still. If none is, returns 1."""
    with k.forever():
        taken = pool.taken_teams.atomic_load("monotonic")
        number = _lowest_bit(~taken)
        with k.when(number >= pool.teams[0]):
            k.ret(1)
        with k.when(pool.taken_teams.compare_exchange(taken, taken | k.int(1) << number)):
            _Team(pool, number).wanted.atomic_store(frame[Slot.THREADS], "monotonic")
            frame[Slot.TEAM] = number + 1
            k.leave()


def _emit_leave(k: Function) -> None:
    frame = Ptr(k.parameters[0], I64)
    with k.when(frame[Slot.TEAM] != 0):
        _Pool(frame[Slot.POOL]).taken_teams.atomic("sub", k.int(1) << frame[Slot.TEAM] - 1, "release")
        frame[Slot.TEAM] = 0


def _lowest_bit(bits: Val) -> Val:
    return bits.k.call("llvm.cttz.i64", I64, bits, bits.k.const(False, BIT))


@contextmanager
def _each_bit(k: Function, bits: Val) -> Iterator[Val]:
    remaining = k.var(bits)
    with k.forever():
        k.leave(remaining.get() == 0)
        yield _lowest_bit(remaining.get())
        remaining.set(remaining.get() & remaining.get() - 1)


def _emit_run(k: Function, system: Threaded) -> None:
    frame, (job, seats, tasks_each) = Ptr(k.parameters[0], I64), k.parameters[1:]
    pool = _Pool(frame[Slot.POOL])
    team = _Team(pool, frame[Slot.TEAM] - 1)
    with k.when(team.is_ready[0] == 0):
        system.prepare(k, team.mutex, team.has_finished)
        team.is_ready[0] = 1

    team.job[0], team.launches[0] = job.to(I64), team.launches[0] + 1
    team.seats.atomic_store(seats, "monotonic")
    team.remaining.atomic_store(seats * tasks_each, "monotonic")
    launch = team.launches[0] << _LAUNCH_SHIFT
    with k.loop(seats) as seat:
        tasks = (seat + 1) * tasks_each << _TASK_BITS | seat * tasks_each
        team.share(seat).atomic_store(launch | _UNCLAIMED | tasks, "release")
    with k.loop(1, seats) as seat:
        _summon(
            k, system, pool, _Worker.numbered(pool, team.first_worker[0] + seat - 1), team.number << _TASK_BITS | seat
        )

    with k.loop(seats) as owner:  # its own share first
        k.call_void("pool_take_tasks", pool.words.address, k.int(team.number), k.int(0), owner, launch)
        k.leave(team.remaining.atomic_load("monotonic") == 0)
    with k.loop(_CALLER_SPINS):
        with k.when(team.remaining.atomic_load("acquire") == 0):
            k.ret()
        system.pause(k)
    with _locked(k, system, team.mutex):
        team.caller_sleeps.atomic_store(1)
        with k.forever():
            k.leave(team.remaining.atomic_load() == 0)
            system.wait(k, team.has_finished, team.mutex)
        team.caller_sleeps.atomic_store(0)


def _summon(k: Function, system: Threaded, pool: _Pool, worker: _Worker, assignment: Val) -> None:
    """Sends a worker to a seat. Mostly it is there and awake, and this only reads."""
    with k.when(worker.assignment.atomic_load("monotonic") != assignment):
        worker.assignment.atomic_store(assignment, "monotonic")
    with (
        k.when(worker.state.atomic_load("monotonic") == _State.ABSENT),
        k.when(worker.state.compare_exchange(_State.ABSENT, _State.STARTING)),
    ):
        with k.when(worker.is_ready[0] == 0):
            system.prepare(k, worker.mutex, worker.has_work)
            worker.is_ready[0], worker.pool[0] = 1, pool.words.address.to(I64)
        system.start(k, worker.handle, pool.worker_entry[0].to(ADDRESS), worker.words.address)
        worker.state.atomic_store(_State.RUNNING)
    # A worker that falls asleep just now is missed, which only means that others take its share this once.
    with k.when(worker.sleeps.atomic_load("acquire") != 0):
        _wake(k, system, worker)


def _wake(k: Function, system: Threaded, worker: _Worker) -> None:
    with _locked(k, system, worker.mutex):
        worker.sleeps.atomic_store(0, "monotonic")
        system.wake_all(k, worker.has_work)


def _emit_take_tasks(k: Function, system: Threaded) -> None:
    """The thread in one seat runs what is left of the owner's share in one launch."""
    address, team_number, seat, owner, launch = k.parameters
    team = _Team(_Pool(address), team_number)
    share, steals = team.share(owner), owner != seat
    done = k.var(0)
    with k.forever():
        word = share.atomic_load("monotonic")
        first, end = word & _TASK_MASK, word >> _TASK_BITS & _TASK_MASK
        k.leave((first >= end) | (word & -(1 << _LAUNCH_SHIFT) != launch))
        with k.when(share.compare_exchange(word, word + select(steals, -(1 << _TASK_BITS), 1))):
            follows = ~steals & (done.get() > 0)
            k.call_void("run_task", team.job[0].to(ADDRESS), select(steals, end - 1, first), seat, follows.to(I64))
            done.set(done.get() + 1)
    with (
        k.when(done.get() != 0),
        k.when(team.remaining.atomic("sub", done.get()) == done.get()),
        k.when(team.caller_sleeps.atomic_load() != 0),
        _locked(k, system, team.mutex),
    ):
        system.wake_all(k, team.has_finished)


def _emit_worker(k: Function, system: Threaded) -> None:
    worker = _Worker(Ptr(k.parameters[0], I64))
    pool, idle = _Pool(worker.pool[0]), k.var(0)

    def seat_taken() -> tuple[_Team, Val]:
        assignment = worker.assignment.atomic_load("monotonic")
        return _Team(pool, assignment >> _TASK_BITS), assignment & _TASK_MASK

    with k.forever():
        team, seat = seat_taken()
        word = team.share(seat).atomic_load("monotonic")
        with k.when(word & _UNCLAIMED != 0), k.when(team.share(seat).compare_exchange(word, word - _UNCLAIMED)):
            _help(k, team, seat, word & -(1 << _LAUNCH_SHIFT))
            idle.set(0)

        idle.set(idle.get() + 1)
        with k.when(idle.get() < _WORKER_SPINS) as otherwise:
            system.pause(k)
            otherwise()
            system.give_way(k)
        k.leave(worker.state.atomic_load("monotonic") == _State.STOPPING)
        with k.when(idle.get() == _WORKER_SPINS + _WORKER_YIELDS), _locked(k, system, worker.mutex):
            worker.sleeps.atomic_store(1)
            team, seat = seat_taken()
            is_invited = team.share(seat).atomic_load() & _UNCLAIMED != 0
            with k.when(~is_invited & (worker.state.atomic_load() != _State.STOPPING)):
                system.wait(k, worker.has_work, worker.mutex)
            worker.sleeps.atomic_store(0)
            idle.set(0)


def _help(k: Function, team: _Team, seat: Val, launch: Val) -> None:
    """A worker's part in one launch: its own share, and then a few others, spread evenly round the team."""
    seats = team.seats.atomic_load("monotonic")
    visits = least(seats, 1 + VICTIMS)
    with k.loop(visits) as visit:
        owner = (seat + quotient(visit * seats, visits)).to(U64) % seats.to(U64)
        k.call_void("pool_take_tasks", team.pool.words.address, k.int(team.number), seat, owner.to(I64), launch)


def _emit_retire(k: Function, system: Threaded) -> None:
    address, first, stop = k.parameters
    with k.loop(first, stop) as number:
        worker = _Worker.numbered(_Pool(address), number)
        with k.when(worker.state.compare_exchange(_State.RUNNING, _State.STOPPING)):
            _wake(k, system, worker)
            with k.when(worker.handle[0] != 0):
                system.join(k, worker.handle[0])
            worker.state.atomic_store(_State.ABSENT)
