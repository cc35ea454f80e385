"""The process group, and the few ways in which ranks agree on something."""

import atexit
import datetime
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import FileStore, HashStore, Store, TCPStore

from pretrain.engine.cluster.placement import RENDEZVOUS_FILE, Placement, meeting_point
from shards.common.errors import UserError
from shards.common.processes import usable_cores

T = TypeVar("T")
_EXIT_PAUSE_SECONDS = 0.3


def _store(placement: Placement, timeout: datetime.timedelta) -> Store | None:
    """Where the ranks meet, or None to leave that to the launcher's own variables."""
    if placement.size == 1:
        return HashStore()
    if RENDEZVOUS_FILE in os.environ:
        return FileStore(os.environ[RENDEZVOUS_FILE], placement.size)
    address, port = meeting_point()
    listener = None
    if address == "localhost" or address.startswith("127."):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    if placement.rank == 0 and address == "127.0.0.1":
        listener = socket.create_server((address, port)).detach()  # torch would listen on every interface.
    return TCPStore(address, port, placement.size, placement.rank == 0, timeout, master_listen_fd=listener)


def _device(placement: Placement) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # Slurm may show each task only its own GPU.
    index = 0 if count == 1 and placement.launcher == "srun" else placement.local_rank
    if index >= count:
        raise UserError(f"Rank {placement.rank} has no GPU: this machine shows {count}. Start one rank for each GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Ranks:
    def __init__(self, placement: Placement, device: torch.device, host_group: Any) -> None:
        self.placement, self.device = placement, device
        self.rank, self.size = placement.rank, placement.size
        self.is_first = self.rank == 0
        # Flags and counts travel between hosts, so that agreeing on them never waits for a GPU.
        self._host_group = host_group
        hosts = self.gather(socket.gethostname())
        self.on_this_host = hosts.count(hosts[self.rank])

    @classmethod
    def join(cls, placement: Placement, timeout_minutes: float) -> Self:
        timeout, device = datetime.timedelta(minutes=timeout_minutes), _device(placement)
        if placement.size == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend,
                store=_store(placement, timeout),
                rank=placement.rank,
                world_size=placement.size,
                timeout=timeout,
            )
        # gloo's threads free the last collective's tensors a moment after it, and abort if Python is exiting by then.
        atexit.register(time.sleep, _EXIT_PAUSE_SECONDS)
        ranks = cls(placement, device, dist.new_group(backend="gloo", timeout=timeout))
        if "OMP_NUM_THREADS" not in os.environ:
            sharing = 1 if "SLURM_CPUS_PER_TASK" in os.environ and placement.launcher == "srun" else ranks.on_this_host
            torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // sharing)))
        return ranks

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._host_group)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> NDArray[np.float64]:
        """A row for each rank. Cheap enough for every step."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(table, group=self._host_group)
        return table.numpy()

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. If one meets a `UserError`, all raise it, and only one has the message."""
        outcome: T | UserError
        try:
            outcome = action()
        except UserError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for rank, other in enumerate(outcomes):
            if isinstance(other, UserError):
                raise other if rank == self.rank else type(other)("")
        return outcomes  # type: ignore[return-value]

    def on_first(self, action: Callable[[], T]) -> T:
        return self.on_each(action if self.is_first else lambda: None)[0]  # type: ignore[return-value]
