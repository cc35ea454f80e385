"""Running a command in a child process.

Training installs signal handlers, sets variables, starts threads and a process group, and reconfigures logging.
In a process of its own, none of that reaches the caller, and all memory is free again afterwards.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO

from tqdm import tqdm

from polyenc_core.console import PROGRESS_MARK, PROGRESS_VARIABLE, write
from polyenc_core.errors import EXIT_UNFINISHED, EXIT_USER_ERROR, RunFailed, UserError
from pretrain.engine.cluster.placement import ALONE, find_placement

_BAR_WIDTH = 80
_KEPT_LINES = 200


class _Display:
    """The child's log on `sys.stderr`, under which a bar is redrawn with carriage returns, as notebooks allow too."""

    def __init__(self) -> None:
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._bar = ""
        # When the bar first appeared, and how much was done by then.
        self._start: tuple[float, int] | None = None

    def add(self, line: str) -> None:
        text, is_progress, state = line.partition(PROGRESS_MARK)
        if text:
            self.last_lines.append(text)
            write(sys.stderr, self._erased() + text + self._bar)
        if is_progress:
            self.show_bar(json.loads(state))

    def show_bar(self, state: tuple[str, int, int] | None) -> None:
        erased, self._bar = self._erased(), ""
        if state is None:
            self._start = None
        else:
            label, done, total = state
            since, initial = self._start = self._start or (time.monotonic(), done)
            # Only its text: a tqdm object would leave a thread behind.
            self._bar = tqdm.format_meter(
                done, total, time.monotonic() - since, _BAR_WIDTH, label[-30:], initial=initial
            )
        write(sys.stderr, erased + self._bar)

    def _erased(self) -> str:
        return f"\r{' ' * _BAR_WIDTH}\r" if self._bar else ""


def _environment() -> dict[str, str]:
    shows_bars = sys.stderr.isatty() or "ipykernel" in sys.modules
    # The child must import the same polyenc, also where the caller has extended `sys.path` to find it.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**os.environ, "PYTHONPATH": path, PROGRESS_VARIABLE: "1" if shows_bars else ""}


def _relay(lines: IO[str], display: _Display, reword: Callable[[str], str]) -> None:
    for line in lines:
        display.add(reword(line))


def _failure(command: str, code: int, lines: Sequence[str]) -> UserError:
    starts = [number for number, line in enumerate(lines) if line.startswith("error: ")]
    if starts:
        message = "".join(lines[starts[-1] :]).removeprefix("error: ").strip()
    elif code == EXIT_UNFINISHED:
        message = f"{command} was stopped by a signal. Make the same call again to finish it."
    elif code < 0:
        message = f"{command} was killed by {signal.Signals(-code).name}; with SIGKILL, memory may have run out."
    else:
        message = f"{command} failed with exit code {code}. Its last lines:\n{''.join(lines[-20:])}"
    return UserError(message) if code == EXIT_USER_ERROR else RunFailed(message)


def run_command(argv: Sequence[str], reword: Callable[[str], str]) -> str:
    """Returns the command's stdout. `reword` changes each line of its log."""
    if (placement := find_placement()) is not ALONE and placement.size > 1:
        raise UserError(
            f"This program is one of {placement.size} ranks of {placement.launcher}, and polyenc.{argv[0]} starts its "
            f"own. Run the program once, with nproc=N; or for several machines, launch `polyenc {argv[0]}` itself."
        )
    display = _Display()
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as out,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "polyenc.api.child", str(os.getpid()), *argv],
            stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.PIPE, encoding="utf-8", errors="replace",
            env=_environment(),
            start_new_session=True,  # Terminals and Jupyter interrupt a whole group, and it must get just one signal.
        ) as child,
    ):  # fmt: skip
        assert child.stderr is not None
        try:
            try:
                _relay(child.stderr, display, reword)
            except KeyboardInterrupt:
                child.send_signal(signal.SIGINT)  # It saves first. A second interrupt does not wait for that.
                _relay(child.stderr, display, reword)
                child.wait()
                raise
            child.wait()
        finally:
            child.kill()
            child.wait()
            display.show_bar(None)
        if child.returncode:
            raise _failure(argv[0], child.returncode, list(display.last_lines))
        out.seek(0)
        return out.read()
