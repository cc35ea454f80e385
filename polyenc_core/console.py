"""The terminal: results go to stdout, and everything else to stderr."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self, TextIO

from polyenc_core.urls import redact_text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
PLAIN_PROGRESS_SECONDS = 15
# A Python function that runs a command sets this, to "bars" if it can draw them. It reads JSON after each mark.
CALLER_VARIABLE, CALLER_MARK = "POLYENC_CALLER", "\x1e"
_SENT_PROGRESS_SECONDS = 0.5


def printable(text: str) -> str:
    """Spell out the characters that would drive a terminal, or that XML forbids. The spelling is valid in JSON."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def write(stream: TextIO, text: str) -> bool:
    """Whether anyone still reads. Work must neither end nor pass for finished because a `head` or `tee` has left."""
    try:
        stream.write(text)  # At once, so that the lines of several ranks do not mix.
        stream.flush()
    except BrokenPipeError:
        # Other libraries write there too, and Python flushes again at exit.
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    except OSError:
        # A log on a full or absent disk loses the line. A result that cannot be written is an error.
        if stream is not sys.stderr:
            raise
    return True


def say(message: str = "") -> bool:
    return write(sys.stdout, printable(message) + "\n")


def log(message: str) -> None:
    write(sys.stderr, printable(redact_text(message)) + "\n")


def warn(message: str) -> None:
    log(f"warning: {message}")


def _send_to_caller(**message: object) -> None:
    write(sys.stderr, f"{CALLER_MARK}{json.dumps(message, ensure_ascii=False)}\n")


def log_error(message: str) -> None:
    """The message that a command ends with, and that a Python function raises."""
    log(f"error: {message}")
    if CALLER_VARIABLE in os.environ:
        _send_to_caller(error=printable(redact_text(message)))


def show_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), box=None, show_header=bool(header), pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    write(sys.stdout, "".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour}h"
    return f"{hour}h {minute:02d}m" if hour else f"{minute}m {second:02d}s"


class ProgressBar:
    """A bar at a terminal, and an occasional plain line anywhere else."""

    def __init__(self, label: str, total: int, done: int = 0, visible: bool = True, plain: bool = True) -> None:
        self._label, self._total, self._done, self._done_before = label, total, done, done
        self._plain = visible and plain
        self._last_line = self._started = time.monotonic()
        self._is_sent = visible and os.environ.get(CALLER_VARIABLE) == "bars"
        self._bar = None
        if visible and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self._task = self._bar.add_task(label, total=total, completed=done)

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        self._send()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        if self._is_sent:
            _send_to_caller(bar="")

    def _send(self) -> None:
        if self._is_sent:
            self._last_line = time.monotonic()
            filled, new = "█" * (20 * self._done // max(1, self._total)), self._done - self._done_before
            left = format_duration((self._total - self._done) * (self._last_line - self._started) / new) if new else "?"
            label = printable(redact_text(self._label))[-30:]
            _send_to_caller(bar=f"{label} |{filled:20.20}| {self._done:,} of {self._total:,}, {left} left")

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done)
        elif self._is_sent and time.monotonic() - self._last_line > _SENT_PROGRESS_SECONDS:
            self._send()
        elif self._plain and time.monotonic() - self._last_line > PLAIN_PROGRESS_SECONDS:
            self._last_line = time.monotonic()
            log(f"{self._label}: {self._done:,} of {self._total:,}")
