"""Runs the `netkiln` command in this process."""

import contextlib
import io
import json

import pytest

from netkiln.cli import main


def command(*arguments, status=0):
    """What it prints, parsed if that is JSON; or its message, if the status is that of an error."""
    with (
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(errors := io.StringIO()),
        pytest.raises(SystemExit) as exit,
    ):
        main([str(argument) for argument in arguments])
    assert exit.value.code == status, errors.getvalue() or printed.getvalue()
    if status in (1, 2):
        return errors.getvalue()
    return json.loads(printed.getvalue()) if "--json" in arguments else printed.getvalue()
