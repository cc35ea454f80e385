"""The jobs that a new job waits for, and the inputs that they have yet to write."""

from collections.abc import Sequence
from pathlib import Path

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from shards.build.destinations import local_folder
from shards.object_stores import uses_fsspec
from slurm.client import QueuedJob
from slurm.work import is_log_folder, log_folders


def writers(path: Path, jobs: Sequence[QueuedJob]) -> list[str]:
    """The jobs in the queue whose --out is `path`, detected from where their logs go. The newest comes last."""
    return sorted({job.id for job in jobs if job.is_active and job.logs in log_folders(path)}, key=int)


def _folder(name: str) -> Path:
    return local_folder(name if uses_fsspec(name) else Path(name)).resolve()


class Predecessors:
    def __init__(self, after: Sequence[str], jobs: Sequence[QueuedJob] | None, assumed: Sequence[str] = ()) -> None:
        """`jobs` is None where Slurm cannot be asked. `assumed` has the --out of each job of a dry run so far."""
        self._jobs, self._assumed = jobs or [], set(map(_folder, assumed))
        self.ids = set(after)
        while more := {other for job in self._jobs if job.id in self.ids for other in job.waits_for} - self.ids:
            self.ids |= more
        # What a job that polyenc did not submit will write cannot be known.
        self.may_write_anything = (jobs is None and bool(after)) or any(
            job.id in self.ids and job.is_active and not is_log_folder(job.logs) for job in self._jobs
        )
        for job in self._jobs:
            if job.id in after and job.has_failed:
                raise UserError(
                    f"--after {job.id} ended as {job.state}, so this job would never start. Submit it again."
                )
        if jobs is None:
            return
        for unknown in sorted(set(after) - {job.id for job in jobs}):
            warn(f"Slurm knows no job {unknown}, so there is nothing to wait for. It ended long ago, or is mistyped.")

    def will_write(self, name: str) -> bool:
        """Whether one of them has this input, or a folder above it, as its --out."""
        path = _folder(name)
        if self._assumed.intersection((path, *path.parents)):
            return True
        queued = [job for folder in (path, *path.parents) for job in writers(folder, self._jobs)]
        if not queued or self.ids.intersection(queued):
            return bool(queued)
        if not path.exists():
            raise UserError(f"{name} does not exist yet. Add --after {queued[-1]}, the job that writes it.")
        warn(f"Job {queued[-1]} is still writing {name}. --after {queued[-1]} would wait for it.")
        return False
