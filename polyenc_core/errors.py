"""The errors that end a command with one message instead of a traceback."""

import difflib
import errno
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

EXIT_FAILED = 1
EXIT_USER_ERROR = 2
EXIT_UNFINISHED = 75
# What most commands say when they are cut short. Those that can resume say how.
STARTS_OVER = "The same command starts again from the beginning."

# What a network file system or a connection reports while a server is away, restarts or is overloaded.
_TRANSIENT_ERRNOS = {
    errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.ECONNRESET, errno.ECONNABORTED,
    errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH,
}  # fmt: skip


class UserError(ValueError):
    """Something that the user can fix. The message names the cause and the cure."""

    exit_code = EXIT_USER_ERROR


class RunFailed(UserError):
    """The input was valid, and the work still could not continue."""

    exit_code = EXIT_FAILED


class NotFinite(RunFailed):
    """A model has given NaN or infinity."""


class TransientError(RunFailed):
    """A transient storage or network error. `retrying` tries again, and after that Slurm does."""

    was_retried = False

    def __init__(self, problem: str) -> None:
        """`problem` has no full stop, as in "Cannot fetch URL: the server answered 503"."""
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return self.problem and f"{self.problem}. This may be a transient error, so run the same command again."


def is_transient_status(http_status: int) -> bool:
    return http_status in (408, 429) or 500 <= http_status < 600


def _errno_of(error: BaseException) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    # Libraries written in Rust, such as safetensors, give the number only in their text. Our text may quote a user.
    in_text = None if isinstance(error, UserError) else re.search(r"\(os error (\d+)\)", str(error))
    return int(in_text[1]) if in_text else None


def as_transient(error: BaseException | None) -> TransientError | None:
    """The transient error behind this one, if there is one, even where a handler has reported it as another."""
    while error is not None and not isinstance(error, TransientError):
        if (number := _errno_of(error)) and number in _TRANSIENT_ERRNOS:
            return TransientError(f"Cannot use {getattr(error, 'filename', None) or 'a file'}: {os.strerror(number)}")
        error = error.__context__
    return error


def explained(error: BaseException) -> UserError | None:
    """The one message that an error ends a command with. None for a bug, which needs its traceback."""
    return as_transient(error) or (error if isinstance(error, UserError) else None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def system_reason(error: BaseException) -> str:
    """The operating system's words for the cause of an error, without the advice that was put around them."""
    cause: BaseException | None = error
    while cause is not None and not getattr(cause, "strerror", None):
        cause = cause.__context__
    return getattr(cause, "strerror", None) or first_line(error)


class WriteError(UserError):
    """The disk refused. Finished work is kept, so that the command can resume once there is room."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write at or below `path`."""
    try:
        yield
    except OSError as error:
        problem = f"Cannot write {error.filename or path}: {error.strerror or error}"
        if _errno_of(error) in _TRANSIENT_ERRNOS:
            raise TransientError(problem) from error
        is_full = _errno_of(error) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space there" if is_full else "Check that the folder can be written to"
        raise WriteError(f"{problem}. {cure}, and run the command again.") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explain a failure to read at or below `path`."""
    try:
        yield
    except OSError as error:
        problem = f"Cannot read {error.filename or path}: {error.strerror or error}"
        if _errno_of(error) in _TRANSIENT_ERRNOS:
            raise TransientError(problem) from error
        raise UserError(f"{problem}. Check its permissions.") from None


def check_extra(what: object, extra: str, *libraries: str) -> None:
    if not all(map(importlib.util.find_spec, libraries)):
        raise UserError(f"{what} needs a library that is not installed: pip install 'polyenc[{extra}]'")
