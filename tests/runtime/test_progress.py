import io
import sys
import threading

import pytest

from netkiln.runtime import progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.shows_the_stage = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "planning" in text:
            self.shows_the_stage.set()
        return super().write(text)


def test_a_long_compile_shows_its_stage_on_a_terminal_and_erases_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    with progress.Progress("m\a.onnx") as shown:
        shown.stage = "planning"
        assert screen.shows_the_stage.wait(60)
    assert "m?.onnx: planning" in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[2K")


@pytest.mark.parametrize(("is_terminal", "patience"), [(True, 3600), (False, 0)])
def test_a_short_compile_shows_nothing_and_nor_does_a_long_one_in_a_log(monkeypatch, is_terminal, patience):
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
    monkeypatch.setitem(sys.modules, "rich.live", None)  # so that an import of it fails
    monkeypatch.setattr(threading, "excepthook", lambda failure: screen.write(str(failure)))
    with progress.Progress("m.onnx"):
        pass
    assert screen.getvalue() == ""
