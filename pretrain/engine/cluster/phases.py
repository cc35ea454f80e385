"""What a rank is doing, how long each phase has taken, and how long it may take before it counts as a hang."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

# How long a rank waits for another where nothing has been measured.
DEFAULT_TIMEOUT_MINUTES = 30
# A phase hangs once it has taken `SLOWDOWN` times its longest so far, and at least this long.
# A download may retry for many minutes, and a restart would meet the same storage.
MIN_TIMEOUT_MINUTES = {"training": 3.0, "validation": 3.0, "saving": 5.0, "storage": 30.0}
SLOWDOWN = 10
# A start's first steps compile and allocate memory.
WARMUP_STEPS = 5
# A slow step, such as the first, is forgotten within about a hundred.
_STEP_DECAY = 0.95


class Status(NamedTuple):
    changes: int = 0
    phase: str = "start_up"
    # In seconds. None until the phase has been measured.
    timeout: float | None = None


class Phases:
    """The main thread changes the phase, and other threads read `status` and `seconds`."""

    def __init__(self, timeout_minutes: float | None = None, profiled_steps: int = 0) -> None:
        """`timeout_minutes` replaces every phase's minimum."""
        self._timeout_minutes = timeout_minutes
        self._warmup_left = WARMUP_STEPS + profiled_steps  # Writing a trace may take minutes.
        self._longest: dict[str, float] = {}
        self._training_seconds = 0.0
        self.status = Status()
        # slurm/job.sbatch gives the time at which the allocation began.
        started = float(os.environ.get("POLYENC_STARTED_AT") or psutil.Process().create_time())
        totals = dict.fromkeys(("training", "start_up", "saving", "validation", "finishing"), 0.0)
        # The finished seconds, what the clock runs for, and since when: one value, so that a thread reads it whole.
        self._clock = totals, "start_up", time.monotonic() - max(0, time.time() - started)

    def seconds(self) -> dict[str, float]:
        totals, running, since = self._clock
        return {**totals, running: totals[running] + time.monotonic() - since}

    def enter(self, phase: str, counted_as: str | None = None) -> None:
        """The time of "storage" counts towards the phase around it, unless another is named."""
        counted_as = counted_as or (self._clock[1] if phase == "storage" else phase)
        self._clock = self.seconds(), counted_as, time.monotonic()
        timeout = None
        if self._warmup_left < 0 and phase in self._longest:
            timeout = max(60 * (self._timeout_minutes or MIN_TIMEOUT_MINUTES[phase]), SLOWDOWN * self._longest[phase])
        self.status = Status(self.status.changes + 1, phase, timeout)

    @contextmanager
    def during(self, phase: str, counted_as: str | None = None) -> Iterator[None]:
        outer, started = (self.status.phase, self._clock[1]), time.monotonic()
        self.enter(phase, counted_as)
        try:
            yield
        finally:
            self._longest[phase] = max(self._longest.get(phase, 0), time.monotonic() - started)
            self.enter(*outer)

    def begin_step(self) -> None:
        before, self._training_seconds = self._training_seconds, self.seconds()["training"]
        self._longest["training"] = max(_STEP_DECAY * self._longest.get("training", 0), self._training_seconds - before)
        self._warmup_left -= 1
        self.enter("training")
