"""Runs work on other threads. Unlike `concurrent.futures`, it still works once the main thread has returned."""

import heapq
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from netkiln import forks

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def meanwhile(
    function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = 1
) -> Iterator[list[_Result]]:
    """Yields a list that holds each item's result once the block has ended.

    The caller then does whatever no thread has begun, which is everything where Python will start no more threads.
    """
    pending = list(enumerate(items))[::-1]
    done: dict[int, _Result] = {}
    failures: list[BaseException] = []

    def work() -> None:
        while pending and not failures:
            try:
                at, item = pending.pop()
            except IndexError:  # another thread took the last one
                return
            try:
                done[at] = function(item)
            except BaseException as error:
                failures.append(error)

    workers = []
    with suppress(RuntimeError):
        for _ in range(min(threads, len(items))):
            (worker := threading.Thread(target=work, name="netkiln")).start()
            workers.append(worker)
    results: list[_Result] = []
    try:
        yield results
        work()
    finally:
        pending.clear()
        for worker in workers:
            worker.join()
    if failures:
        raise failures[0]
    results += [done[at] for at in range(len(items))]


def in_parallel(function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    """Each item's result. The caller is one of the threads."""
    with meanwhile(function, items, min(threads, len(items)) - 1) as results:
        return results


class Jobs(Generic[_Result]):
    """Jobs that start as they are submitted. Of those that wait, the largest goes first, so that threads end together.

    One thread submits and collects. It does whatever no other has finished, as where Python starts no more threads, or
    in a forked child.
    """

    def __init__(self, most_threads: int) -> None:
        self._most_threads, self._lock = most_threads, forks.Lock()
        self._jobs: dict[str, Callable[[], _Result]] = {}
        self._waiting: list[tuple[int, str]] = []
        self._done: dict[str, _Result] = {}
        self._threads: list[threading.Thread] = []

    def submit(self, name: str, job: Callable[[], _Result], size: int = 0) -> None:
        """A second job of the same name is ignored."""
        if name in self._jobs:
            return
        self._jobs[name] = job
        with self._lock:
            heapq.heappush(self._waiting, (-size, name))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._most_threads:
            with suppress(RuntimeError):
                (thread := threading.Thread(target=self._work, name="netkiln")).start()
                self._threads.append(thread)

    def results(self) -> dict[str, _Result]:
        """Of the jobs since the last call. One that failed is done again here, so that the caller gets its error."""
        try:
            self._work()
        finally:
            self._stop()
        jobs, done, self._jobs, self._done = self._jobs, self._done, {}, {}
        return {name: done[name] if name in done else job() for name, job in jobs.items()}

    def abandon(self) -> None:
        """Forgets every job, once those that have begun are over."""
        self._stop()
        self._jobs, self._done = {}, {}

    def _stop(self) -> None:
        with self._lock:
            self._waiting.clear()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    return
                _, name = heapq.heappop(self._waiting)
            with suppress(Exception):  # `results` meets it again
                self._done[name] = self._jobs[name]()


class Crew:
    """Does jobs in the order given, on at most so many threads, each of which ends when it finds nothing to do."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads, self._lock = most_threads, forks.Lock()
        self.after_fork()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads = 0

    def __reduce__(self) -> tuple[type["Crew"], tuple[int]]:
        """A copy has no jobs."""
        return Crew, (self._most_threads,)

    def submit(self, job: Callable[[], None]) -> None:
        """The job must handle its own errors."""
        with self._lock:
            self._jobs.append(job)
            if self._threads >= self._most_threads:
                return
            self._threads += 1
        try:
            threading.Thread(target=self._work, name="netkiln").start()
        except RuntimeError:  # Python will start no more threads
            self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            job()
