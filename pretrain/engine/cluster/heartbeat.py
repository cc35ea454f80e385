"""Finding out which rank or phase the job is waiting for, and ending the job when the wait is too long.

A rank that waits is blocked inside gloo or a CUDA sync, so two threads do this. One exchanges heartbeats through the
store, and blocks if rank 0's host is lost. The other only reads what has arrived, reports, and ends the process.
Rank 0 watches all ranks and shares what it finds; the others watch only rank 0.
"""

import atexit
import faulthandler
import itertools
import json
import math
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from polyenc_core import retries
from polyenc_core.console import format_duration, log, log_error, write
from polyenc_core.errors import EXIT_FAILED, EXIT_UNFINISHED
from pretrain.engine.cluster import flight_recorder, stopping
from pretrain.engine.cluster.network import NETWORK_ADVICE
from pretrain.engine.cluster.phases import Phases, Status
from pretrain.engine.cluster.placement import Placement, host_name

# A wait is reported after this many seconds: for a rank that has not started, has no heartbeat, or is behind.
ABSENT_SECONDS, SILENT_SECONDS, BEHIND_SECONDS = 3, 15, 60
# Once a collective has failed, a rank that misses this many heartbeats is the cause.
_MISSED_BEATS = 4
_EXIT_SECONDS = 30
_SHOW_CURSOR = "\x1b[?25h"


class Finding(NamedTuple):
    waiting_for: str = ""
    gives_up: bool = False
    suspects: Sequence[str] = ()  # The hosts that are to blame.


class Beat(NamedTuple):
    number: int
    host: str
    collectives: int  # How many it has begun. Of ranks that wait for each other, the one with fewest is the cause.
    is_waiting: bool
    has_failed: bool
    # Its `Status`.
    changes: int
    phase: str
    timeout: float | None
    # Rank 0's findings, for the others.
    all_arrived: bool
    waiting_for: str
    gives_up: bool
    suspects: Sequence[str]


def name_suspects(rank: int, hosts: Sequence[str]) -> None:
    """Replace this rank's vote. If the job then fails, slurm/job.sbatch counts the votes."""
    if folder := os.environ.get("POLYENC_SUSPECTS_FOLDER"):
        with suppress(OSError):
            Path(folder).mkdir(exist_ok=True)
            Path(folder, str(rank)).write_text("".join(f"{host}\n" for host in hosts))


def name_ranks(ranks: Sequence[int]) -> str:
    """[0, 1, 2, 5] -> "ranks 0-2, 5"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def _name_with_hosts(ranks: Sequence[int], beats: dict[int, Beat]) -> tuple[str, list[str]]:
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[beats[rank].host].append(rank)
    return " and ".join(f"{name_ranks(local)} on {host}" for host, local in by_host.items()), list(by_host)


def _assess(
    seconds: float, report_after: float, timeout: float, waiting_for: str, hosts: Sequence[str] = ()
) -> Finding:
    if seconds >= timeout:
        return Finding(f"{waiting_for} The time limit is {format_duration(timeout)}.", True, hosts)
    return Finding(waiting_for, False, hosts) if seconds >= min(report_after, timeout / 2) else Finding()


class Heartbeat:
    """Does nothing until it is started."""

    def __init__(self, placement: Placement, timeout_seconds: float, advice: str) -> None:
        self._placement, self._timeout, self.advice = placement, timeout_seconds, advice
        self._interval = min(1.0, timeout_seconds / 20)
        self._watched = range(placement.size if placement.rank == 0 else 1)
        self._name = f"Rank {placement.rank} on {host_name()}"
        self.all_arrived, self._stopped = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        # Written by the main thread.
        self._host_collectives, self._is_waiting, self._is_alone, self._has_failed = 0, False, False, False
        self.phases: Phases | None = None
        self.dump_folder: Path | None = None
        # Written by `_exchange`.
        self._beats: dict[int, Beat] = {}
        self._connect_error = ""
        # Written by `_watch`. Its clock counts its own turns, so that suspending the whole job is no timeout.
        self._clock, self._finding = 0.0, Finding()
        self._first_seen: Beat | None = None
        self._changes: dict[object, tuple[object, float]] = {}

    def start(self, connect: Callable[[], Store], meeting_point: str) -> None:
        if self._threads:
            return
        self._threads = [
            threading.Thread(target=self._exchange, args=[connect], daemon=True),
            threading.Thread(target=self._watch, args=[meeting_point, stopping.signal_log()], daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.stop)  # A thread that returns from torch while Python exits would abort the process.

    def stop(self) -> None:
        self._stopped.set()
        while self._threads:
            self._threads.pop().join(_MISSED_BEATS * self._interval)

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Around a wait for all ranks, unless it is in the default process group, which counts its own."""
        self._host_collectives += 1
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    @contextmanager
    def working_alone(self) -> Iterator[None]:
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def exit_if_a_rank_is_lost(self) -> None:
        """After a collective has failed. Returns only if all ranks still answer."""
        self._has_failed = True
        if self._threads:
            time.sleep(4 * _MISSED_BEATS * self._interval)

    def _collectives(self) -> int:
        world: Any = dist.group.WORLD  # gloo and NCCL count collectives as they are queued, so this never waits.
        return self._host_collectives + (0 if world is None else world._get_sequence_number_for_group())

    def _status(self) -> Status:
        status = self.phases.status if self.phases else Status()
        return status._replace(changes=status.changes + retries.main_thread_retries)

    def _exchange(self, connect: Callable[[], Store]) -> None:
        store, arrived, pause = None, set[int](), 0.01
        # Without the store no more heartbeats arrive, and `_watch` reports that.
        with suppress(RuntimeError):
            for number in itertools.count():
                try:
                    store = store or connect()
                except OSError as error:
                    self._connect_error = f" ({error.strerror or error})"
                else:
                    arrived.update(rank for rank in self._watched if rank in arrived or store.check([f"beat/{rank}"]))
                    values = store.multi_get([f"beat/{rank}" for rank in sorted(arrived)]) if arrived else []
                    beats = (Beat(*json.loads(value)) for value in values)
                    self._beats = dict(zip(sorted(arrived), beats, strict=True))
                    complete = len(arrived) == self._placement.size or (0 in arrived and self._beats[0].all_arrived)
                    state = self._collectives(), self._is_waiting, self._has_failed, *self._status()
                    beat = Beat(number, host_name(), *state, complete, *self._finding)
                    store.set(f"beat/{self._placement.rank}", json.dumps(beat))
                    if complete:
                        self.all_arrived.set()
                pause = min(self._interval, pause * 1.2)  # Quick at first, since most ranks start together.
                if self._stopped.wait(pause):
                    return

    def _unchanged_for(self, name: object, value: object) -> float:
        if name not in self._changes or self._changes[name][0] != value:
            self._changes[name] = value, self._clock
        return self._clock - self._changes[name][1]

    def _find(self, meeting_point: str, status: Status, idle: float) -> Finding:
        """What this rank has long been waiting for, if anything, and whether to give up."""
        beats, is_first = self._beats, self._placement.rank == 0
        if 0 not in beats:
            absent = f"{'its store' if is_first else 'rank 0'} to answer at {meeting_point}{self._connect_error}."
            return _assess(self._clock, ABSENT_SECONDS, self._timeout, f"{absent} Check MASTER_ADDR if this lasts.")
        self._first_seen = self._first_seen or beats[0]
        if missing := [rank for rank in self._watched if rank not in beats]:
            absent = f"{name_ranks(missing)} of {self._placement.size} to join at {meeting_point}."
            if self._placement.launcher == "srun" and "SLURM_PTY_PORT" in os.environ:
                absent += (
                    " In a shell from `srun --pty`, only this task runs the command. Start all tasks with "
                    "`srun --overlap polyenc ...`, or run alone after `unset SLURM_STEP_NUM_TASKS`."
                )
            return _assess(self._clock, ABSENT_SECONDS, self._timeout, absent)

        # While its own collectives go through, a rank has lost nobody, whatever has become of the store.
        silence = {rank: min(idle, self._unchanged_for(rank, beat)) for rank, beat in beats.items()}
        answering = [beats[rank] for rank in beats if silence[rank] < _MISSED_BEATS * self._interval]
        # The rank whose phase may take longest sets the timeout, since the others may be waiting for it.
        statuses: list[Status | Beat] = [status, *answering]
        slowest = max(statuses, key=lambda other: other.timeout or math.inf)
        phase_timeout = slowest.timeout or math.inf
        rank_timeout = min(phase_timeout, self._timeout)
        if len(answering) < len(beats):
            longest = max(silence.values())
            lost = [rank for rank in beats if silence[rank] > longest / 2 and rank != self._placement.rank]
            names, hosts = _name_with_hosts(lost, beats)
            silent = f"{names} to answer. A process has died or frozen, or the network is down."
            if self._has_failed or any(beat.has_failed for beat in beats.values()):
                return Finding(silent, True, hosts)
            return _assess(longest, SILENT_SECONDS, rank_timeout, silent, hosts)
        if not is_first:
            # Restarted by torchrun, a rank may first read the last heartbeat of the attempt before.
            return Finding(beats[0].waiting_for, beats[0].gives_up and beats[0] != self._first_seen, beats[0].suspects)

        fewest, is_alone = min(beat.collectives for beat in beats.values()), self._is_alone
        behind = [rank for rank, beat in beats.items() if beat.collectives == fewest]
        is_held_up = len(behind) < len(beats) or any(beat.is_waiting for beat in beats.values())
        changes = sum(beat.changes for beat in beats.values())
        stalled = min(idle, self._unchanged_for("slowest", (fewest, is_held_up, is_alone, changes)))
        if not is_held_up:
            hosts = list({beat.host for beat in beats.values()})
            hung = f"{slowest.phase} to make progress. No rank is behind: a GPU, the network or storage may hang."
            return _assess(stalled, math.inf, phase_timeout, hung, hosts if len(hosts) == 1 else ())
        if is_alone:
            working = f"{_name_with_hosts([0], beats)[0]} to finish work that it does alone."
            no_limit = "" if slowest.timeout else " This has no time limit."
            return _assess(stalled, min(BEHIND_SECONDS, self._timeout / 2), phase_timeout, working + no_limit)
        # A network that fails within a collective may let some ranks finish it. Those left in it are not the cause.
        late = [rank for rank in behind if not beats[rank].is_waiting]
        if not late or len(behind) == len(beats):
            no_data = f"data, though all ranks have sent theirs. {NETWORK_ADVICE}"
            return _assess(stalled, SILENT_SECONDS, rank_timeout, no_data)
        names, hosts = _name_with_hosts(late, beats)
        cause = "A process is alive, but slow or stuck, or the network holds up its gradients."
        return _assess(stalled, BEHIND_SECONDS, rank_timeout, f"{names} to catch up. {cause}", hosts)

    def _watch(self, meeting_point: str, signals: Callable[[], list[int]]) -> None:
        reported, reported_at = "", -float(SILENT_SECONDS)
        while not self._stopped.wait(self._interval):
            self._clock += self._interval
            status, suspected = self._status(), list(self._finding.suspects)
            idle = self._unchanged_for("progress", (self._collectives(), status.changes))
            self._finding = waiting_for, gives_up, suspects = self._find(meeting_point, status, idle)
            if gives_up:
                self._exit(EXIT_FAILED, f"{self._name} gave up waiting for {waiting_for}")
            # Already now, since srun kills the others a minute after one rank has died. Storage may block the write.
            if list(suspects) != suspected:
                threading.Thread(target=name_suspects, args=[self._placement.rank, suspects], daemon=True).start()
            # A signal from before this wait has been seen by the loop, which may be saving now.
            number = signals()[-1] if self._unchanged_for("signals", len(signals())) < idle else 0
            if not self.all_arrived.is_set():
                number = number or stopping.received()
            if waiting_for and number:
                self._exit(EXIT_UNFINISHED, f"{signal.Signals(number).name} ended the wait for {waiting_for}")
            # One rank speaks for each host. Rank 1 does too when rank 0 cannot.
            is_local_finding = 0 not in self._beats or waiting_for != self._beats[0].waiting_for
            speaks = self._placement.local_rank == 0 or (self._placement.rank == 1 and is_local_finding)
            if not waiting_for:
                reported = ""
            elif speaks and waiting_for != reported and self._clock - reported_at >= SILENT_SECONDS:
                log(f"{self._name}: waiting for {waiting_for}")
                reported, reported_at = waiting_for, self._clock

    def _exit(self, code: int, message: str) -> None:
        """The main thread may be blocked for good, so nothing unwinds. A run survives that as it does a kill."""
        # A hung driver or file system may block the dump, even with the GIL held. This timer needs neither.
        faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=2)
        try:
            with suppress(OSError):
                (log_error if code == EXIT_FAILED else log)(f"{message} {self.advice}")
                if sys.stderr.isatty():
                    write(sys.stderr, _SHOW_CURSOR)  # The progress bar has hidden it.
            if code == EXIT_FAILED:
                self._leave_evidence()
        finally:
            if self._placement.rank == 0 and code == EXIT_FAILED:
                time.sleep(3 * self._interval)  # The others must read the finding while the store lives.
            os._exit(code)

    def _leave_evidence(self) -> None:
        name_suspects(self._placement.rank, self._finding.suspects)
        if self.dump_folder:
            flight_recorder.dump(self.dump_folder, self._placement.rank)
            if self._placement.local_rank == 0:
                log(f"Each rank's Python stack and last collectives are in {self.dump_folder}.")
