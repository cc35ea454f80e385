"""The errors that end a command with one message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

EXIT_FAILED = 1
EXIT_USER_ERROR = 2
EXIT_UNFINISHED = 75
# What most commands say when they are cut short. Those that can resume say how.
STARTS_OVER = "The same command starts again from the beginning."


class UserError(ValueError):
    """Something that the user can fix. The message names the cause and the cure."""

    exit_code = EXIT_USER_ERROR


class RunFailed(UserError):
    """The input was valid, and the work still could not continue."""

    exit_code = EXIT_FAILED


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


class WriteError(UserError):
    """The disk refused. Finished work is kept, so that the command can resume once there is room."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write at or below `path`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space there" if full else "Check that the folder can be written to"
        raise WriteError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. {cure}, and run the command again."
        ) from error
