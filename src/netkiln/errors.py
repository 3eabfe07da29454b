"""Every failure that a user can cause. Whoever finds the cause raises it; callers add the node and the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from typing import NamedTuple

__all__ = ["Error", "InputError", "ModelError", "UnsupportedError"]


class Error(Exception):
    """The base of all netkiln's errors."""

    def __init__(self, cause: str, *, node: str | None = None, file: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.node, self.file = cause, node, file

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.node, self.cause) if part)


class ModelError(Error):
    """A model is damaged or ill-typed."""


class UnsupportedError(Error):
    """A model is valid, but netkiln or the target format cannot express it."""


class InputError(Error):
    """The values given to a run do not suit the model."""


class AssumptionError(InputError):
    """The inputs break something that this build of the model assumed; another build may accept them."""


class StoppedError(Error):
    """The caller asked for a run to end early."""


class NotStaticError(UnsupportedError):
    """A rank, size or value is needed at compile time, but arrives at run time. `subject` is that Value or dim."""

    subject: object = None

    @classmethod
    def about(cls, subject: object, cause: str) -> "NotStaticError":
        error = cls(cause)
        error.subject = subject
        return error


class Fault(NamedTuple):
    """A check that compiled code makes. In the message, {0} and {1} stand for two numbers that it reports."""

    message: str
    node: str | None = None
    assumed: bool = False

    @staticmethod
    def at(node: object, message: str, assumed: bool = False) -> "Fault":
        """`node` is the source model's, or None."""
        return Fault(message, None if node is None else str(node), assumed)

    def error(self, first: int, second: int) -> InputError:
        cause = self.message.replace("{0}", str(first)).replace("{1}", str(second))
        return (AssumptionError if self.assumed else InputError)(cause, node=self.node)


@contextmanager
def in_file(path: str | PathLike[str] | None) -> Iterator[None]:
    """Name the file in any error that does not name one yet."""
    try:
        yield
    except Error as error:
        if path is not None:
            error.file = error.file or fspath(path)
        raise
