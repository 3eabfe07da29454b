"""A compiled model as plain data, and the terms on which a host runs it. A warm start imports this, so it is light.

The native interpreter walks a table of int64 instructions over a *frame* of int64 registers, which holds all the
state of one run. The host fills the frame's first `Slot`s and the inputs' registers, calls `netkiln_start(frame)`,
and after a `Status` that asks for its help calls `netkiln_resume(frame)`.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from netkiln import ir
    from netkiln.errors import Fault

ALIGNMENT = 64
INSTRUCTION_WORDS = 4
BLOCK_WORDS = 3
"""The frame's record of a live buffer: its start, its end, and how many registers own it."""

MOST_THREADS = 1024
POOL_LINE_WORDS = 16
"""Two lines of cache, since CPUs fetch them in pairs."""
POOL_HEADER_LINES = 2
TEAM_LINES = 4
WORKER_LINES = 3


def pool_bytes(teams: int, threads: int) -> int:
    """The size of the record of a pool that so many runs can use at once. pool.py has its layout."""
    return 8 * POOL_LINE_WORDS * (POOL_HEADER_LINES + teams * TEAM_LINES + threads * (teams + WORKER_LINES))


class PoolSlot(IntEnum):
    """The host fills these in. Workers start when they are first needed, and `netkiln_retire` ends them."""

    CAPACITY = 0
    """The most threads that all the runs together should use, their own too."""
    TEAMS = auto()
    WORKER_ENTRY = auto()
    """The address of a `netkiln_worker` that outlives the workers."""


class Slot(IntEnum):
    MODE = 0
    TABLE = auto()
    KERNELS = auto()
    """The address of the kernel object's `netkiln_kernel`."""
    WEIGHTS = auto()
    POOL = auto()
    THREADS = auto()
    RUN_COUNT = auto()
    SCRATCH = auto()
    """The address of an area for each thread,"""
    SCRATCH_STRIDE = auto()
    """and the bytes from one to the next."""
    ARENA = auto()
    ARENA_BYTES = auto()
    PATIENCE = auto()
    """The nanoseconds after which a run pauses at its next POLL; 0 for never."""
    STOP_FLAG = auto()
    """The address of a byte that ends the run at its next POLL, once it is set; 0 for none."""
    WANTED = auto()
    """The address of a byte for each of the `output_sets`, set if the host wants one of its outputs; 0 for all."""

    # The interpreter sets the rest.
    PEAK = auto()
    """The most that the arena has had to hold."""
    SUBJECT = auto()
    """Which fault or host call a status is about."""
    LEFT = auto()
    RIGHT = auto()
    POSITION = auto()
    DEADLINE = auto()
    IS_SET_UP = auto()
    """Whether the registers that never change have their values."""
    TEAM = auto()
    """1 more than the number of the run's team in the pool; 0 while it has none."""
    BLOCKS = auto()
    LIVE_BLOCKS = auto()
    BUFFERS = auto()
    """From here on come the addresses of the inputs and of the `provided` outputs, then the inputs' sizes."""


class Mode(IntEnum):
    RUN = 0
    DRY = auto()
    """Touches no buffer. It checks the inputs' sizes, and finds those of the provided outputs and the peak."""
    GUARDED = auto()
    """The host carries out the instructions that deal in memory."""


class Status(IntEnum):
    DONE = 0
    FAULT = auto()
    OVERFLOW = auto()
    EXHAUSTED = auto()
    """The arena is too small: it needs at least the peak."""
    DEPENDS_ON_DATA = auto()
    """A dry run can go no further, so its peak may be too low."""
    PAUSED = auto()
    HOST_CALL = auto()
    HOST_MEMORY = auto()
    STOPPED = auto()


class Code(IntEnum):
    """An instruction is a code and three operands, a, b and c, which are registers unless they are in brackets."""

    STOP = 0
    SET_UP = auto()  # fill [b] registers from a with the words that follow; if that was done before, skip [c] more
    SET = auto()  # a = [b]
    MOVE = auto()  # a = b
    ADD = auto()  # a = b + c, and likewise down to BROADCAST
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    BROADCAST = auto()
    CHECK_EQUAL = auto()  # fault [c] unless a == b, and likewise for the next two
    CHECK_AT_MOST = auto()
    CHECK_BROADCAST = auto()
    REQUIRE = auto()  # fault [c] unless the byte at a is true
    SKIP_UNLESS_LESS = auto()  # move on [c] words unless a < b
    POLL = auto()  # the host may pause or stop the run here
    CLOCK = auto()  # a = nanoseconds
    LOAD = auto()  # a = the int64 at b
    LOAD_BYTE = auto()
    LOCATE = auto()  # a = the address of b
    WEIGHT = auto()  # a = the address of [c] bytes at offset [b] in the weights
    FUNCTION = auto()  # a = the address of the kernels' function [b]
    ALLOCATE = auto()  # a = the address of b bytes
    RETAIN = auto()  # a gains an owner; an address outside the arena is ignored
    RELEASE = auto()
    COPY = auto()  # c bytes to a from b
    LAUNCH = auto()  # the job whose record starts at a, with faults from [b]; [c] words follow, pairs to move first
    CALL = auto()  # host call [a]
    IS_WANTED = auto()  # a = 1 if the host wants an output of set [b], and else 0


class Buffer(NamedTuple):
    """A tensor, by the registers that hold its address and its sizes."""

    dtype: str
    """NumPy's name. Strings are "object", and are held as int64 handles."""
    address: int
    shape: tuple[int, ...]
    text: str
    """Its type, for messages."""


class HostCall(NamedTuple):
    """The host evaluates the operator, and fills the registers of its results."""

    op: ir.Call
    symbols: dict[ir.Symbol, int]
    inputs: list[Buffer | None]
    results: list[Buffer]
    node: str | None


class Site(NamedTuple):
    """One launch in a program that is profiled, with the registers that hold its totals after a run."""

    kind: str
    nodes: tuple[str, ...]
    calls: int
    nanoseconds: int
    flops: int
    bytes: int
    operators: tuple[str, ...] = ()
    """Those of the nodes, as the source model names them."""


class Program(NamedTuple):
    table: bytes
    frame_words: int
    scratch_bytes: int
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    provided: list[str]
    """The outputs whose shapes follow from the inputs': the host provides their memory. Others end in the arena."""
    faults: list[Fault]
    calls: list[HostCall]
    strings: list[str]
    """What the handles in the weights stand for."""
    sites: list[Site]
    counts_runs: bool
    output_sets: tuple[int, ...] = ()
    """The sets of outputs on which parts of the table are conditional, with a bit for each output's position."""
