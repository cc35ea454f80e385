"""The process group, and the few ways in which ranks agree on something."""

import atexit
import datetime
import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from polyenc_core.errors import STARTS_OVER, RunFailed, UserError, explained, first_line
from polyenc_core.processes import usable_cores
from pretrain.devices import default_device
from pretrain.engine.cluster import flight_recorder
from pretrain.engine.cluster.heartbeat import Heartbeat, name_suspects
from pretrain.engine.cluster.network import NETWORK_ADVICE, MeetingPoint, choose_gloo_interface
from pretrain.engine.cluster.phases import Phases
from pretrain.engine.cluster.placement import Placement, host_name

T = TypeVar("T")
_EXIT_PAUSE_SECONDS = 0.3
# The heartbeat enforces the timeout. NCCL's timeout comes later, since it aborts without naming the lost rank.
_BACKEND_MARGIN = datetime.timedelta(minutes=2)
# For the group in which ranks wait for rank 0's work. Its milliseconds must fit in 31 bits.
_NO_TIMEOUT = datetime.timedelta(days=20)
_joins = itertools.count()


def _is_lost_rank(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def _device(placement: Placement) -> torch.device:
    if (device := default_device(placement.local_rank)).type == "cpu":
        return device
    count = torch.cuda.device_count()
    # Slurm may show each task only its own GPU.
    index = 0 if count == 1 and placement.launcher == "srun" else placement.local_rank
    if index >= count:
        raise UserError(f"This rank has no GPU: its machine shows {count}. Start one rank for each GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _meet(placement: Placement, device: torch.device, heartbeat: Heartbeat) -> tuple[Store, set[str]]:
    """Wait for all ranks, and choose the network. Returns their store, and the types of their devices."""
    if placement.size == 1:
        choose_gloo_interface([])
        return HashStore(), {device.type}
    point, prefix = MeetingPoint(placement), f"polyenc-{next(_joins)}"
    heartbeat.start(lambda: PrefixStore(prefix, point.connect()), point.name)
    heartbeat.all_arrived.wait()
    with heartbeat.collective():
        store = PrefixStore(prefix, point.connect())
        store.set(f"arrival/{placement.rank}", json.dumps([point.reached_at, device.type]))
        arrivals = store.multi_get([f"arrival/{rank}" for rank in range(placement.size)])
    addresses, device_types = zip(*map(json.loads, arrivals), strict=True)
    choose_gloo_interface([point.reached_at, *addresses])
    return store, set(device_types)


class Ranks:
    """As a context manager, it names the lost rank when a collective fails, and ends the heartbeat."""

    def __init__(self, placement: Placement, device: torch.device, host_group: Any, heartbeat: Heartbeat) -> None:
        self.placement, self.device, self.advice = placement, device, heartbeat.advice
        self.rank, self.size = placement.rank, placement.size
        self.is_first = self.rank == 0
        # Flags and counts travel between hosts, so that agreeing on them never waits for a GPU.
        self._host_group, self._heartbeat = host_group, heartbeat
        machines, self.hosts = zip(*self.gather((socket.gethostname(), host_name())), strict=True)
        self.on_this_host = machines.count(machines[self.rank])

    @classmethod
    def join(cls, placement: Placement, timeout_minutes: float, advice: str = STARTS_OVER) -> Self:
        """`advice` ends the message if the work is cut short."""
        heartbeat, fault = Heartbeat(placement, timeout_minutes * 60, advice), None
        try:
            device = _device(placement)
        except UserError as error:  # It meets the others first, or they would wait for it.
            device, fault = torch.device("cpu"), f"On rank {placement.rank} ({host_name()}): {error}"
        try:
            store, device_types = _meet(placement, device, heartbeat)
            with heartbeat.collective():
                if not dist.is_initialized():
                    flight_recorder.turn_on()
                    dist.init_process_group(
                        "nccl" if device_types == {"cuda"} else "gloo",
                        store=store,
                        rank=placement.rank,
                        world_size=placement.size,
                        timeout=datetime.timedelta(minutes=timeout_minutes) + _BACKEND_MARGIN,
                    )
                host_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
            ranks = cls(placement, device, host_group, heartbeat)
        except (RuntimeError, OSError) as error:
            heartbeat.stop()
            raise RunFailed(
                f"Rank {placement.rank} on {host_name()} cannot connect to the others "
                f"({first_line(error)[-200:]}). {NETWORK_ADVICE}"
            ) from None
        # gloo's threads free the last collective's tensors a moment after it, and abort if Python is exiting by then.
        atexit.register(time.sleep, _EXIT_PAUSE_SECONDS)
        fault = next(filter(None, ranks.gather(fault)), None)
        if fault or len(device_types) > 1:
            heartbeat.stop()
            mixed = "Some ranks have a GPU and others have none. Give each rank a GPU, or none of them."
            raise UserError((fault or mixed) if ranks.is_first else "")
        if "OMP_NUM_THREADS" not in os.environ:
            sharing = 1 if "SLURM_CPUS_PER_TASK" in os.environ and placement.launcher == "srun" else ranks.on_this_host
            torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // sharing)))
        return ranks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if isinstance(error, torch.AcceleratorError):
                name_suspects(self.rank, [host_name()])
            if error is not None and _is_lost_rank(error):
                self._heartbeat.exit_if_a_rank_is_lost()
                raise RunFailed(
                    f"Rank {self.rank} on {host_name()} lost touch with the others ({first_line(error)[-160:]}). "
                    f"{self.advice}"
                ) from None
        finally:
            self._heartbeat.stop()

    def watch(self, phases: Phases, dump_folder: Path) -> None:
        """From now on the timeout follows these phases, and holds for a single rank too."""
        self._heartbeat.phases, self._heartbeat.dump_folder = phases, dump_folder
        self._heartbeat.start(HashStore, "this process")  # Several ranks have started theirs as they met.

    def leave(self) -> None:
        """After work that ended well. NCCL wants to be shut down before the process exits."""
        if self.device.type == "cuda":
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._heartbeat.collective():
            dist.all_gather_object(values, value, self._host_group)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> NDArray[np.float64]:
        """A row for each rank. Cheap enough for every step."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            with self._heartbeat.collective():
                dist.all_reduce(table, group=self._host_group)
        return table.numpy()

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. If one meets a `UserError`, all raise it, and only one has the message."""
        outcome: T | UserError
        try:
            outcome = action()
        except Exception as raised:
            if (error := explained(raised)) is None:
                raise
            outcome = error
        outcomes = self.gather(outcome)
        for rank, other in enumerate(outcomes):
            if isinstance(other, UserError):
                raise other if rank == self.rank else type(other)("")
        return outcomes  # type: ignore[return-value]

    def on_first(self, action: Callable[[], T]) -> T:
        """Rank 0's result, for all ranks. The action may take any time, as long as rank 0 lives."""

        def alone() -> T:
            with self._heartbeat.working_alone():
                return action()

        return self.on_each(alone if self.is_first else lambda: None)[0]  # type: ignore[return-value]
