"""The measurements behind `polyenc doctor`."""

import platform
import statistics
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from polyenc import __version__
from polyenc_core.errors import first_line
from polyenc_core.processes import usable_cores
from polyenc_core.storage import nearest_existing
from pretrain.engine.cluster.placement import host_name
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig

# A network file system may take this long to show a new file.
SHARING_SECONDS = 60
_FLOATS = {"cuda": 64_000_000, "cpu": 4_000_000}


@dataclass(frozen=True)
class RankFacts:
    host: str
    device: str
    gpu_id: str | None
    precision: str
    cores: int
    versions: str
    fault: str | None = None


@dataclass(frozen=True)
class AllReduce:
    backend: str
    size: int
    seconds: float = 0.0
    fault: str | None = None

    @property
    def speed(self) -> float:
        """In bytes a second."""
        return self.size / max(self.seconds, 1e-9)


def rank_facts(device: torch.device) -> RankFacts:
    versions = [f"{package} {metadata.version(package)}" for package in ("torch", "deepspeed", "transformers")]
    name, gpu_id, fault = "cpu", None, None
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name, gpu_id = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB", str(gpu.uuid)
        versions += [f"CUDA {torch.version.cuda}", f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    try:
        from pretrain.engine.zero.engine import zero_config_on

        precision: str = zero_config_on(device, TrainingConfig()).precision
    except Exception as error:  # Importing DeepSpeed probes the node, and fails in many ways.
        precision = "unknown"
        fault = f"DeepSpeed does not load ({first_line(error)}). If it asks for CUDA_HOME, load CUDA in --setup."
    listed = ", ".join([f"Python {platform.python_version()}", f"polyenc {__version__}", *versions])
    return RankFacts(host_name(), name, gpu_id, precision, usable_cores(), listed, fault)


def _unseen(files: list[Path]) -> list[int]:
    deadline = time.monotonic() + SHARING_SECONDS
    while (missing := [rank for rank, file in enumerate(files) if not file.exists()]) and time.monotonic() < deadline:
        time.sleep(0.2)
    return missing


def shared_folder(folder: Path, ranks: Ranks) -> list[str | None]:
    """Each rank writes a file and looks for the others'. Returns what went wrong on each."""
    # A run's folder need not exist yet.
    folder = ranks.on_first(lambda: nearest_existing(folder))
    token = ranks.on_first(lambda: uuid.uuid4().hex)
    files = [folder / f".polyenc-doctor-{token}-{rank}" for rank in range(ranks.size)]
    fault = None
    try:
        try:
            files[ranks.rank].write_text(token)
        except OSError as error:
            fault = f"Cannot write in {folder}: {error.strerror}. Use a folder that every node can write to."
        if not any(ranks.gather(fault)) and _unseen(files):
            fault = f"The other ranks' files do not show in {folder}. Put runs on a file system that all nodes share."
        return ranks.gather(fault)
    finally:
        with suppress(OSError):
            files[ranks.rank].unlink()


def _timed_sum(ranks: Ranks, floats: int) -> tuple[float, bool]:
    values = torch.full((floats,), ranks.rank + 1.0, device=ranks.device)
    values[0].item()  # Reading a value waits for the device.
    ranks.gather(None)
    started = time.perf_counter()
    dist.all_reduce(values)
    values[0].item()
    return time.perf_counter() - started, bool((values == ranks.size * (ranks.size + 1) / 2).all())


def all_reduce(ranks: Ranks) -> AllReduce:
    floats = _FLOATS[ranks.device.type]
    local = AllReduce(dist.get_backend(), 4 * floats)
    try:
        times, right = zip(*(_timed_sum(ranks, floats) for _ in range(6)), strict=True)
    except RuntimeError as error:
        cure = "See why with NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME to the network that joins the nodes."
        local = replace(local, fault=f"The all-reduce failed ({first_line(error)[-200:]}). {cure}")
    else:
        wrong = None if all(right) else "The all-reduce gave a wrong sum. Report these nodes to the site."
        local = replace(local, seconds=statistics.median(times[1:]), fault=wrong)  # The first one also connects.
    return max(ranks.gather(local), key=lambda result: (bool(result.fault), result.seconds))
