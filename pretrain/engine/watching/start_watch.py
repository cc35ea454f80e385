"""Watching one start of a run. Its folder, `RUN/traces/start-N`, gets the log of its time and any dumps of a hang."""

import json
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from pretrain.engine.cluster import flight_recorder
from pretrain.engine.cluster.phases import Phases
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.watching.goodput import TIME_LOG, start_folders
from pretrain.engine.watching.log_file import LogFile

# A kill loses the time since the last line: a second and a thirtieth of the start's time, up to this.
_MAX_INTERVAL_SECONDS = 30


def _new_folder(run: RunFolder) -> Path:
    folder = run.traces / f"start-{max(start_folders(run), default=0) + 1}"
    with suppress(OSError):  # The log warns of it.
        folder.mkdir(parents=True)
    return folder


class StartWatch:
    """Every rank calls every method, and the first rank writes the log. It closes with the `stack`."""

    def __init__(self, run: RunFolder, ranks: Ranks, config: TrainingConfig, stack: ExitStack) -> None:
        self.phases = Phases(config.timeout_minutes, config.profile_steps or 0)
        self._ranks, self._folder = ranks, ranks.on_first(partial(_new_folder, run))
        self._log: LogFile | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        stack.enter_context(flight_recorder.nccl_dumps_in(self._folder))
        stack.callback(self._close)
        ranks.watch(self.phases, self._folder)

    def begin_log(self, progress: TrainingState) -> None:
        """Once nothing can refuse this start. A thread adds the lines, so that the time of a hang is counted too."""
        if self._ranks.is_first:
            self._progress, self._log = progress, LogFile(self._folder / TIME_LOG, self._create_log)
            self.log_time()
            threading.Thread(target=self._keep_logging, daemon=True).start()

    def log_time(self) -> None:
        with self._lock:
            if self._log is not None:
                seconds = {phase: round(value, 3) for phase, value in self.phases.seconds().items()}
                line = {"step": self._progress.step, "ranks": self._ranks.size, "seconds": seconds}
                self._log.write(json.dumps(line).encode() + b"\n")

    def _create_log(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / TIME_LOG).touch()
        return self._folder / TIME_LOG

    def _keep_logging(self) -> None:
        started = time.monotonic()
        while not self._closed.wait(min(_MAX_INTERVAL_SECONDS, 1 + (time.monotonic() - started) / 30)):
            self.log_time()

    def _close(self) -> None:
        self._closed.set()
        self.log_time()
        with self._lock:
            log, self._log = self._log, None
        if log is not None:
            log.close(patiently=False)
        elif self._ranks.is_first:
            with suppress(OSError):  # A refused start leaves nothing. These go only if they are empty.
                self._folder.rmdir()
                self._folder.parent.rmdir()
