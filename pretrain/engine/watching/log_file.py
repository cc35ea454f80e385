"""A log that is opened once, and whose troubles never end training."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path

from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, system_reason
from polyenc_core.retries import retrying

RETRY_SECONDS = 30.0
_MOST_WAITING_BYTES = 2**25
# Training waits no longer than this for a log. Opening the file again is often enough.
_SHORT_PAUSES = (0, 0.1)


class LogFile:
    """What cannot be written waits in memory, and follows once the disk takes it again."""

    def __init__(self, name: Path, create: Callable[[], Path]) -> None:
        """`create` readies the file to append to, and returns its path. `name` is for messages."""
        self._name, self._create = name, create
        self._path: Path | None = None
        self._file: FileIO | None = None
        self._written = 0
        self._waiting = bytearray()
        self._failed_at = -math.inf
        self._append(to_disk=False)

    def write(self, records: bytes) -> None:
        if len(self._waiting) < _MOST_WAITING_BYTES:
            self._waiting += records
        if time.monotonic() - self._failed_at >= RETRY_SECONDS:
            self._append(to_disk=False)

    def flush_to_disk(self) -> None:
        self._append(to_disk=True)

    def close(self, patiently: bool = True) -> None:
        """It is the last chance for what still waits, so by default it tries for as long as a checkpoint would."""
        if self._waiting:
            self._append(to_disk=False, pauses=None if patiently else _SHORT_PAUSES)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _open(self) -> FileIO:
        if self._path is None:
            path = self._create()
            self._path, self._written = path, path.stat().st_size
        self._file = file = self._path.open("ab", buffering=0)
        if file.tell() > self._written:  # The write that failed has left part of a record.
            file.truncate(self._written)
        return file

    def _try_to_append(self, to_disk: bool) -> None:
        try:
            file, done = self._file or self._open(), 0
            while done < len(self._waiting):
                done += file.write(self._waiting[done:])
            if to_disk:
                os.fsync(file.fileno())
        except OSError:
            self._close_file()
            raise
        self._written += done
        self._waiting.clear()

    def _append(self, to_disk: bool, pauses: Sequence[float] | None = _SHORT_PAUSES) -> None:
        was_failing = self._failed_at != -math.inf
        try:
            retrying(partial(self._try_to_append, to_disk), pauses)
        except (OSError, UserError) as error:
            self._failed_at = time.monotonic()
            if not was_failing:
                cause = system_reason(error)
                warn(f"Cannot write {self._name} ({cause}). Training continues, and the log catches up if it can.")
            return
        self._failed_at = -math.inf
        if was_failing:
            log(f"{self._name} is being written again.")
