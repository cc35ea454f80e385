"""Telling the batch script which hosts a rank blames. If the job then fails, slurm/job.sbatch counts the votes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def name_suspects(rank: int, hosts: Sequence[str]) -> None:
    """Replaces those that this rank has named before."""
    if folder := os.environ.get("POLYENC_SUSPECTS_FOLDER"):
        with suppress(OSError):
            Path(folder).mkdir(exist_ok=True)
            Path(folder, str(rank)).write_text("".join(f"{host}\n" for host in hosts))
