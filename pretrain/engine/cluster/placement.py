"""Which rank this process is, from the variables of whatever started it."""

import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from polyenc_core.errors import UserError

# Set by `--nproc`: ranks on one machine meet in a file, and need no port.
RENDEZVOUS_FILE = "POLYENC_RENDEZVOUS"


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int = 0
    size: int = 1
    local_rank: int = 0


ALONE = Placement("none")


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    if "RANK" in env and "WORLD_SIZE" in env:
        launcher = "--nproc" if RENDEZVOUS_FILE in env else "torchrun or deepspeed"
        return Placement(launcher, int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # A batch script has SLURM_PROCID and SLURM_NTASKS too; only srun's tasks have the step's variables.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Placement("srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
    return ALONE


def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _scontrol(*arguments: str) -> str:
    try:
        return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True, timeout=120).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(
            f"Cannot ask Slurm for the first node's address ({error}). Export MASTER_ADDR before srun, "
            "as the script of `polyenc submit` does."
        ) from None


def meeting_point(env: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Rank 0's address and port."""
    if "SLURM_STEP_NODELIST" not in env and not ("MASTER_ADDR" in env and "MASTER_PORT" in env):
        raise UserError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set all four, or none.")
    address = env.get("MASTER_ADDR")
    if not address:
        # Slurm expands its own node lists, and a node's name need not resolve.
        node = _scontrol("show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        found = re.search(r"NodeAddr=(\S+)", _scontrol("show", "node", node))
        address = found[1] if found else node
    if "MASTER_PORT" in env:
        return address, int(env["MASTER_PORT"])
    # Below the ephemeral range, and different for jobs or steps that share a node. Each restart takes another,
    # in case some other program holds this one.
    job, step, restarts = (int(env.get(f"SLURM_{name}", 0)) for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    return address, 20_000 + (job + 997 * step + 5003 * restarts) % 12_000


def use_local_caches() -> None:
    """Compilers' caches default to the home folder, and on NFS they hang at exit."""
    # SLURM_TMPDIR is not Slurm's own. Some sites point it at the job's space on the node.
    base = Path(os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()) / f"polyenc-{os.getuid()}"
    for name, folder in (("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor")):
        os.environ.setdefault(name, str(base / folder))


def count_gpus() -> int:
    """Without torch's seconds of start-up where there is no driver."""
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")):
        return 0
    import torch

    return torch.cuda.device_count()
