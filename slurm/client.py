"""Talking to Slurm, through its own commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from polyenc_core.errors import UserError

TIME_LIMIT_SECONDS = 300
_ENDED = ("BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
# These say where Slurm is. Inside a job, all other SLURM_ variables describe that job.
_ABOUT_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# These would change what sbatch does, or where the log goes, and no option undoes them.
_NOT_FOR_SBATCH = ("SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_ARRAY_INX", "SBATCH_SIGNAL")


class Refusal(UserError):
    """One of Slurm's commands failed. `reason` is what it said."""

    def __init__(self, what: str, reason: str) -> None:
        super().__init__(f"{what}. Slurm says:\n  " + reason.replace("\n", "\n  "))
        self.reason = reason


@dataclass(frozen=True)
class QueuedJob:
    """A job, or some tasks of an array under the array's id."""

    id: str
    state: str
    waits_for: list[str]
    logs: Path

    @property
    def has_failed(self) -> bool:
        return self.state in _ENDED

    @property
    def is_active(self) -> bool:
        return not self.has_failed and self.state != "COMPLETED"


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch on the PATH. Submit from a login node of the cluster, or load its Slurm module. "
            "--dry-run prints the script without Slurm."
        )


def _for_slurm(environment: Mapping[str, str]) -> dict[str, str]:
    stale = ("SQUEUE_", "SCANCEL_", *(("SLURM_", "SLURMD_") if "SLURM_JOB_ID" in environment else ()))
    return {
        name: value
        for name, value in environment.items()
        if name in _ABOUT_THE_CLUSTER or not (name.startswith(stale) or name in _NOT_FOR_SBATCH)
    }


def _run(
    command: Sequence[str], otherwise: str, script: str = "", environment: Mapping[str, str] = os.environ
) -> tuple[str, str]:
    try:
        ended = subprocess.run(
            command,
            input=os.fsencode(script),
            env=_for_slurm(environment),
            capture_output=True,
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(otherwise, f"nothing, in {TIME_LIMIT_SECONDS} s. Look at squeue before trying again.") from None
    except OSError as error:
        raise Refusal(otherwise, f"{command[0]}: {error.strerror}") from None
    out, err = os.fsdecode(ended.stdout), os.fsdecode(ended.stderr).strip()
    if ended.returncode:
        reason = re.sub(r"(?m)^\w+: error: ", "", err)
        raise Refusal(otherwise, reason or out.strip() or f"exit code {ended.returncode}")
    return out, err


def _squeue(selection: str) -> list[QueuedJob]:
    fields = "--Format=ArrayJobID:|,State:|,Dependency:|,StdOut:"
    out, _ = _run(["squeue", "--noheader", "--all", "--states=all", selection, fields], "Cannot read the queue")
    rows = (line.split("|", 3) for line in out.splitlines() if line.count("|") >= 3)
    return [
        QueuedJob(job.strip(), state.strip(), re.findall(r":(\d+)", waits), Path(log.replace("%%", "%")).parent)
        for job, state, waits, log in rows
    ]


def known_jobs(also: Sequence[str]) -> list[QueuedJob]:
    """This user's jobs and those named. Slurm forgets a job some minutes after its end."""
    jobs = _squeue("--me")
    for job in set(also) - {job.id for job in jobs}:
        try:
            jobs += _squeue(f"--jobs={job}")
        except Refusal as refusal:
            if "Invalid job id" not in refusal.reason:
                raise
    return jobs


def show(*what: str) -> str:
    """What `scontrol show` says, with a line for each partition or node."""
    return _run(["scontrol", "--oneliner", "show", *what], "Cannot read Slurm's settings")[0]


def sbatch(script: str, options: Sequence[str], environment: Mapping[str, str]) -> tuple[str, str]:
    """The job's id, and any remarks. The script's options are repeated, since SBATCH_ variables would beat them."""
    out, remarks = _run(["sbatch", "--parsable", *options], "The job was not submitted", script, environment)
    # Some sites wrap sbatch, and print notices of their own.
    if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", out, re.MULTILINE)):
        raise Refusal("sbatch gave no job id, so look at squeue before trying again", out + remarks)
    return ids[-1], remarks


def obstacle(script: str, options: Sequence[str]) -> str | None:
    """Why a job could not start. By default Slurm accepts one that exceeds a partition's limits, and lets it wait."""
    try:
        _run(["sbatch", "--test-only", *options], "", script)
    except Refusal as refusal:
        return refusal.reason
    return None


def cancel(jobs: Sequence[str]) -> None:
    _run(["scancel", *jobs], f"Cannot cancel the jobs {', '.join(jobs)}")
