"""torch's flight recorder: each rank's last collectives, which show who was missing from the one that hung."""

import faulthandler
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_PREFIX_VARIABLE = "TORCH_FR_DUMP_TEMP_FILE"


def turn_on() -> None:
    """Before the first process group, which reads these."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")


@contextmanager
def nccl_dumps_in(folder: Path) -> Iterator[None]:
    """For NCCL's errors and timeouts, on which torch dumps by itself. It reads the variable only then."""
    prefix = str(folder.absolute() / "rank_")
    os.environ.setdefault(_PREFIX_VARIABLE, prefix)
    try:
        yield
    finally:
        if os.environ[_PREFIX_VARIABLE] == prefix:
            del os.environ[_PREFIX_VARIABLE]


def dump(folder: Path, rank: int) -> None:
    """For polyenc's timeouts, of which torch knows nothing. It adds where each Python thread stands."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"stack_{rank}.txt").open("w") as file:
        faulthandler.dump_traceback(file)
    c10d: Any = torch._C._distributed_c10d
    # NCCL does not record with the other backends.
    trace = c10d._dump_nccl_trace() if dist.get_backend() == "nccl" else c10d._dump_fr_trace()
    (folder / f"rank_{rank}").write_bytes(trace)
