"""Facts about this process and its children."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    """The cores that this process may use, which under Slurm or in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when `parent` ends, so that a killed command leaves no writer behind."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)


def polyenc_command(argv: Sequence[str]) -> list[str]:
    """A polyenc command under this interpreter. -P keeps a user's finetune.py from hiding our package."""
    return [sys.executable, "-P", "-m", "polyenc", *argv]
