"""The scheduler: native code that cuts each launch's work into regions, and has the pool's threads compute them.

It knows nothing of any kernel but the numbers of its `Work`, which `plan/regions.py` explains: a *tick* is a
unit of estimated time, a *grain* is the count of rows that are never parted, and an *overhead* is what each region pays
however thin it is. It cuts twice.

1. Into *shares*, one for each thread: so many down the rows by so many across the columns. Of all such grids it takes
   the one that should finish first. Equal launches on as many threads get equal grids, so a thread meets the rows that
   it wrote in the last kernel, or the weights that it read in the last step of a loop, still in its own cache.
2. Each share into a few *tasks*, along one axis. A thread that finishes early takes tasks from the others, which makes
   up for slow cores and for bad estimates.
"""

from __future__ import annotations

from enum import IntEnum, auto

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.spans import Span, digits
from netkiln.backends.cpu.llvm.values import ADDRESS, F32, I64, U8, Int, Ptr, Val, least, most, parts, quotient, select
from netkiln.backends.cpu.runtime.program import Slot
from netkiln.backends.cpu.templates.calls import call_kernel

TICKS_WORTH_A_THREAD = 12_000
"""About 2 µs, which is what a hand-over costs. A launch gets one more thread for each such amount of work."""
_TICKS_WORTH_A_TASK = 4 * TICKS_WORTH_A_THREAD
"""A task is this long at least, so that taking and starting it costs little."""
_MOST_TASKS_IN_SHARE = 8


class Job(IntEnum):
    """The words of one launch's record. The program fills in the first group, and the kernel's arguments at the end."""

    FUNCTION = 0
    RESULT_SIZE = auto()
    TICKS = auto()
    ROWS = auto()
    FIRST_ROW = auto()
    STOP_ROW = auto()
    """A launch may cover only some of the rows, as it does for a few samples of a batch."""
    ROW_GRAIN = auto()
    LEAST_ROWS = auto()
    ROW_OVERHEAD = auto()
    COLUMNS = auto()
    LEAST_COLUMNS = auto()
    COLUMN_OVERHEAD = auto()
    MOST_THREADS = auto()
    OWN_SCRATCH = auto()
    """0 if the run's scratch is enough. Otherwise the address of one area for each thread,"""
    OWN_SCRATCH_BYTES = auto()
    """and the size of each."""

    # The scheduler fills in these.
    SCRATCH = auto()
    SCRATCH_STRIDE = auto()
    SHARES_DOWN = auto()
    SHARES_ACROSS = auto()
    TASKS_DOWN = auto()
    TASKS_ACROSS = auto()
    """In each share. One of the two is 1."""
    STATUS = auto()
    """That of the first region to fail, or 0. It is followed by the two numbers that the kernel reported."""
    FAILED_INDEX = auto()
    FAILED_LIMIT = auto()

    ARGUMENTS = auto()


def emit_scheduler(module: Module, has_threads: bool) -> None:
    """Adds `schedule(frame, job)`, which returns when the job is done, and the `run_task` that the pool calls.

    `frame` is the run's own table of words, which `Slot` names.
    """
    _emit_schedule(module.function("schedule", None, ADDRESS, ADDRESS))
    _emit_run_task(module.function("run_task", None, ADDRESS, I64, I64, I64), has_threads)


def _emit_schedule(k: Function) -> None:
    frame, job = (Ptr(address, I64) for address in k.parameters)
    job[Job.STATUS] = 0
    rows = Span(job[Job.FIRST_ROW], job[Job.STOP_ROW])
    with k.when((job[Job.RESULT_SIZE] == 0) | (k.int(rows.size) == 0)):
        k.ret()
    has_own_scratch = job[Job.OWN_SCRATCH] != 0
    job[Job.SCRATCH] = select(has_own_scratch, job[Job.OWN_SCRATCH], frame[Slot.SCRATCH])
    job[Job.SCRATCH_STRIDE] = select(has_own_scratch, job[Job.OWN_SCRATCH_BYTES], frame[Slot.SCRATCH_STRIDE])

    allowed = least(frame[Slot.THREADS], job[Job.MOST_THREADS])
    with k.when((job[Job.TICKS] >= TICKS_WORTH_A_THREAD) & (k.int(allowed) > 1)):  # tiny kernels skip all the rest
        estimates = _Estimates(job, rows)
        worthwhile = (estimates.ticks / TICKS_WORTH_A_THREAD).to(I64) + 1
        with k.when((worthwhile > 1) & (estimates.row_grains * estimates.columns > 1)):
            # Other runs may be using some of the pool.
            threads = least(least(allowed, worthwhile), k.call("pool_grant", I64, frame.address))
            with k.when(k.int(threads) > 1):
                down, across = _best_grid(k, estimates, threads)
                tasks = _choose_tasks(job, estimates, down, across)
                job[Job.SHARES_DOWN], job[Job.SHARES_ACROSS] = down, across
                k.call_void("pool_run", frame.address, job.address, down * across, tasks)
                k.ret()
    _run_region(k, job, rows, Span(0, job[Job.COLUMNS]), seat=0, resumes=0, may_race=False)


class _Estimates:
    """A job's costs, as floats, for the rows that this launch covers."""

    def __init__(self, job: Ptr, rows: Span) -> None:
        k = job.address.k
        self.rows, self.columns = k.int(rows.size), job[Job.COLUMNS]
        self.row_grains = k.int(parts(self.rows, job[Job.ROW_GRAIN]))
        covered = self.rows.to(F32) / job[Job.ROWS].to(F32)
        self.ticks = job[Job.TICKS].to(F32) * covered
        self.row_overhead = job[Job.ROW_OVERHEAD].to(F32)
        self.column_overhead = job[Job.COLUMN_OVERHEAD].to(F32) * covered

    def slowest_share(self, down: Val, across: Val) -> Val:
        """The time of the largest share of such a grid."""
        k = down.k
        height = k.int(parts(self.row_grains, down)).to(F32) / self.row_grains.to(F32)
        width = k.int(parts(self.columns, across)).to(F32) / self.columns.to(F32)
        # However few rows it has, it pays the rows' overhead for its columns, such as their weights. And the reverse.
        return self.ticks * height * width + self.row_overhead * width + self.column_overhead * height


def _best_grid(k: Function, estimates: _Estimates, threads: Int) -> tuple[Val, Val]:
    """How many shares to make down the rows, and how many across the columns."""
    best_time, best_down, best_across = k.var(k.const(float("inf"), F32)), k.var(1), k.var(1)
    with k.loop(1, least(threads, estimates.row_grains) + 1) as down:
        across = k.int(least(quotient(threads, down), estimates.columns))
        time = estimates.slowest_share(down, across)
        with k.when(time <= best_time.get()):  # a tie goes to the rows, which is how most kernels are cut
            best_time.set(time)
            best_down.set(down)
            best_across.set(across)
    return best_down.get(), best_across.get()


def _choose_tasks(job: Ptr, estimates: _Estimates, down: Val, across: Val) -> Val:
    """Settles how each share is cut into tasks, and gives their number."""
    k = down.k
    share_ticks = estimates.ticks / (down * across).to(F32)
    worthwhile = (share_ticks / _TICKS_WORTH_A_TASK).to(I64)
    wanted = least(most(worthwhile, 1), _MOST_TASKS_IN_SHARE)

    # How many tasks each axis has room for, if none is to be much smaller than the kernel likes.
    by_rows = parts(quotient(estimates.rows, down), most(job[Job.LEAST_ROWS], job[Job.ROW_GRAIN]))
    # No task may be empty, or the next one would resume from scratch memory that nothing has filled.
    by_rows = least(by_rows, quotient(estimates.row_grains, down))
    by_columns = parts(quotient(estimates.columns, across), most(job[Job.LEAST_COLUMNS], 1))
    by_rows, by_columns = k.int(least(by_rows, wanted)), k.int(least(by_columns, wanted))
    cuts_rows = by_rows >= by_columns
    job[Job.TASKS_DOWN], job[Job.TASKS_ACROSS] = select(cuts_rows, by_rows, 1), select(cuts_rows, 1, by_columns)
    return select(cuts_rows, by_rows, by_columns)


def _emit_run_task(k: Function, has_threads: bool) -> None:
    """Computes one task. Tasks are numbered share by share, and shares row by row of the grid.

    `seat` is the thread's number in this launch. `follows` is 1 if the last task that it ran was the one before.
    The kernel then *resumes*: its scratch memory still holds what it worked out for the rows just above.
    """
    address, task, seat, follows = k.parameters
    job = Ptr(address, I64)
    shares_across, tasks_down, tasks_across = job[Job.SHARES_ACROSS], job[Job.TASKS_DOWN], job[Job.TASKS_ACROSS]
    share_down, share_across, task_down, task_across = digits(task, [0, shares_across, tasks_down, tasks_across])

    first_row, stop_row, grain = job[Job.FIRST_ROW], job[Job.STOP_ROW], job[Job.ROW_GRAIN]
    row_count = stop_row - first_row
    grains = _piece(parts(row_count, grain), job[Job.SHARES_DOWN] * tasks_down, share_down * tasks_down + task_down)
    rows = grains.times(grain, row_count)
    columns = _piece(job[Job.COLUMNS], shares_across * tasks_across, share_across * tasks_across + task_across)
    with k.when((k.int(rows.size) > 0) & (k.int(columns.size) > 0)):
        resumes = (follows != 0) & (k.int(columns.size) == job[Job.COLUMNS])
        rows = Span(first_row + rows.start, first_row + rows.stop)
        _run_region(k, job, rows, columns, seat, resumes.to(I64), may_race=has_threads)


def _piece(total: Int, count: Int, number: Int) -> Span:
    """One of so many nearly equal pieces."""
    return Span(quotient(total * number, count), quotient(total * (number + 1), count))


def _run_region(k: Function, job: Ptr, rows: Span, columns: Span, seat: Int, resumes: Int, may_race: bool) -> None:
    scratch = Ptr(job[Job.SCRATCH].to(ADDRESS), U8) + seat * job[Job.SCRATCH_STRIDE]
    status = call_kernel(job[Job.FUNCTION], job + int(Job.ARGUMENTS), rows, columns, scratch, resumes)
    with k.when(status != 0):
        if may_race:
            with k.when(~(job + int(Job.STATUS)).compare_exchange(0, status.to(I64))):
                k.ret()  # another region failed first
        else:  # a microcontroller has no 64-bit atomics
            job[Job.STATUS] = status.to(I64)
        (job + int(Job.FAILED_INDEX)).store(scratch.of(I64).load(2))
