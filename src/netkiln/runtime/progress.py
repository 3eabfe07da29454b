"""Shows what a long compile or a long loop is doing, on a terminal only."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Self, TypeVar

_T = TypeVar("_T")

_PATIENCE = 1.0  # seconds; a shorter compile shows nothing, and does not pay for importing rich
_FRAME = 0.1  # seconds


def counted(items: Iterable[_T], title: str, shown: bool = True) -> Iterator[_T]:
    """The items, with a bar that advances as each is taken and is erased at the end."""
    from rich.console import Console
    from rich.progress import Progress as Bar

    console = Console(stderr=True)
    with Bar(
        console=console, transient=True, redirect_stdout=False, disable=not (shown and console.is_terminal)
    ) as bar:
        yield from bar.track(items, description=title)


class Progress:
    """While it is entered, a thread draws a spinner with the title and the `stage`, and erases it at the end."""

    def __init__(self, title: str) -> None:
        self.title, self.stage = title, "starting"
        self._ended = threading.Event()
        self._drawer: threading.Thread | None = None

    def __enter__(self) -> Self:
        # stderr may be absent or closed, and a Python that is ending starts no thread.
        with suppress(AttributeError, ValueError, RuntimeError):
            if sys.stderr.isatty():
                (drawer := threading.Thread(target=self._draw, name="netkiln", daemon=True)).start()
                self._drawer = drawer
        return self

    def __exit__(self, *exception: object) -> None:
        if self._drawer is not None and self._drawer.is_alive():  # it is not, in a forked child
            self._ended.set()
            self._drawer.join()

    def _draw(self) -> None:
        if self._ended.wait(_PATIENCE):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        # A model's name is untrusted, so it must not reach the terminal as control codes.
        title = "".join(letter if letter.isprintable() else "?" for letter in os.path.basename(self.title))
        spinner, console = Spinner("dots"), Console(stderr=True)
        # Redirected streams would go through the console's lock, which a forked child may find held.
        live = Live(
            spinner, console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        with suppress(OSError), live:  # the terminal may hang up
            while not self._ended.is_set():
                spinner.update(text=Text(f"{title}: {self.stage}"))
                live.refresh()
                self._ended.wait(_FRAME)
