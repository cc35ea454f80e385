"""Warning of a rank that stays slow, and so holds up all the others."""

import time
from collections.abc import Sequence

from polyenc_core.console import format_duration, warn

# A rank stays slow if it is the slowest, by this factor, in every logged line for this many lines and seconds.
SLOW_FACTOR, SLOW_LINES, SLOW_SECONDS = 1.25, 5, 300.0


class StragglerWatch:
    def __init__(self, hosts: Sequence[str]) -> None:
        """`hosts` has each rank's."""
        self._hosts = hosts
        # The ranks of a slow host take turns at being the slowest.
        self._groups: Sequence[object] = hosts if len(set(hosts)) > 1 else range(len(hosts))
        self._group: object = None
        self._since, self._lines = 0.0, 0
        self._warned: set[object] = set()

    def note(self, rank: int, lag: float) -> None:
        """`lag` is the slowest rank's time over the mean of all ranks."""
        count = len(self._hosts)
        factor = lag * (count - 1) / max(count - lag, 1e-9)  # Over the mean of the others.
        group = self._groups[rank] if factor >= SLOW_FACTOR else None
        if group != self._group:
            self._group, self._since, self._lines = group, time.monotonic(), 0
        self._lines += 1
        seconds = time.monotonic() - self._since
        if group is not None and group not in self._warned and self._lines >= SLOW_LINES and seconds >= SLOW_SECONDS:
            self._warned.add(group)
            host = self._hosts[rank]
            warn(
                f"Rank {rank} on {host} takes {factor:.1f} times as long as the others to load data and run its "
                f"forward passes, and has held them up for {format_duration(seconds)}. Check that host's GPUs and "
                f"storage, or leave it out: under Slurm, submit with --sbatch exclude={host}."
            )
