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
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from polyenc.cli import KEYS_VARIABLE
from polyenc_core.console import CALLER_MARK, CALLER_VARIABLE, write
from polyenc_core.errors import EXIT_UNFINISHED, EXIT_USER_ERROR, RunFailed, UserError
from pretrain.engine.cluster.placement import ALONE, find_placement


class _Log:
    """The child's log on `sys.stderr`, under which a bar is redrawn with carriage returns, as notebooks allow too."""

    def __init__(self) -> None:
        self.last_lines: deque[str] = deque(maxlen=20)
        self.error = self._bar = ""

    def relay(self, lines: Iterable[str]) -> None:
        for line in lines:
            text, _, sent = line.partition(CALLER_MARK)
            message = json.loads(sent or "{}")
            self.error = message.get("error", self.error)
            self.last_lines.extend(text.splitlines(keepends=True))
            self.show(text, message.get("bar", self._bar))

    def show(self, text: str, bar: str) -> None:
        write(sys.stderr, (f"\r{' ' * len(self._bar)}\r" if self._bar else "") + text + bar)
        self._bar = bar


def _environment(keys: str) -> dict[str, str]:
    draws = "bars" if sys.stderr.isatty() or "ipykernel" in sys.modules else "lines"
    # The child must import the same polyenc, also where the caller has extended `sys.path` to find it.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**os.environ, "PYTHONPATH": path, CALLER_VARIABLE: draws, KEYS_VARIABLE: keys}


def _failure(command: str, code: int, log: _Log) -> UserError:
    if log.error:
        message = log.error
    elif code == EXIT_UNFINISHED:
        message = f"{command} was stopped by a signal. Make the same call again to finish it."
    elif code < 0:
        message = f"{command} was killed by {signal.Signals(-code).name}; with SIGKILL, memory may have run out."
    else:
        message = f"{command} failed with exit code {code}. Its last lines:\n{''.join(log.last_lines)}"
    return UserError(message) if code == EXIT_USER_ERROR else RunFailed(message)


def run_command(argv: Sequence[str], keys: str, reword: Callable[[str], str]) -> str:
    """Returns the command's stdout. `keys` holds its settings as JSON, and `reword` changes each line of its log."""
    if (placement := find_placement()) is not ALONE and placement.size > 1:
        raise UserError(
            f"This program is one of {placement.size} ranks of {placement.launcher}, and polyenc.{argv[0]} starts its "
            f"own. Run the program once, with nproc=N; or for several machines, launch `polyenc {argv[0]}` itself."
        )
    log = _Log()
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as out,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "polyenc.api.child", str(os.getpid()), *argv],
            stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.PIPE, encoding="utf-8", errors="replace",
            env=_environment(keys),
            start_new_session=True,  # Terminals and Jupyter interrupt a whole group, and it must get just one signal.
        ) as child,
    ):  # fmt: skip
        assert child.stderr is not None
        try:
            try:
                log.relay(map(reword, child.stderr))
            except KeyboardInterrupt:
                child.send_signal(signal.SIGINT)  # It saves first. A second interrupt does not wait for that.
                log.relay(map(reword, child.stderr))
                child.wait()
                raise
            child.wait()
        finally:
            child.kill()
            child.wait()
            log.show("", bar="")
        if child.returncode:
            raise _failure(argv[0], child.returncode, log)
        out.seek(0)
        return out.read()
