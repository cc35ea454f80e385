"""From checked work to jobs in the queue."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, writing
from polyenc_core.storage import replacing
from shards.build.stages import ARRAY_STAGES, STAGES
from slurm import client
from slurm.client import QueuedJob
from slurm.predecessors import Predecessors, writers
from slurm.script import Script, quote, submitter, without_dependency
from slurm.site import Site
from slurm.work import TRAINING, Work


def read_queue(after: Sequence[str], dry_run: bool) -> list[QueuedJob] | None:
    """A dry run works without Slurm too, and then gets None."""
    if not dry_run:
        client.require_sbatch()
        return client.known_jobs(after)
    with suppress(client.Refusal):
        return client.known_jobs(after) if after and shutil.which("squeue") else None
    return None


def scripts_for(work: Work, site: Site, again: list[str], array: int | None) -> list[Script]:
    whole = Script(work, site, again)
    whole.check()
    if array is None:
        return [whole]
    return [replace(whole, stage=stage, array=array if stage in ARRAY_STAGES else None) for stage in STAGES]


def print_scripts(scripts: Sequence[Script], after: Sequence[str]) -> None:
    if missing := [script.work.logs for script in scripts if not script.work.logs.is_dir()]:
        # Slurm fails a job without a word if its log's folder is missing, and a dry run makes no folder.
        scripts = [replace(script, log_folder=Path()) for script in scripts]
        log(f"This script logs to the folder that sbatch is run in. Once {missing[0]} exists, scripts log there.")
    text = submitter(scripts, after) if len(scripts) > 1 else scripts[0].text(after)
    sys.stdout.buffer.write(os.fsencode(text))
    sys.stdout.flush()


def _kept(script: Script, job: str) -> Path:
    return script.work.logs / f"{job}.sbatch"


def already_queued(last: Script, predecessors: Predecessors, jobs: Sequence[QueuedJob]) -> str | None:
    """Refuses a second writer, which would take the folder while the first is being requeued, and so end it."""
    out = last.work.out
    rivals = writers(out, jobs) if out else []
    if not rivals or predecessors.ids.issuperset(rivals):
        return None
    with suppress(OSError):
        if without_dependency(os.fsdecode(_kept(last, rivals[-1]).read_bytes())) == last.text():
            return rivals[-1]
    raise UserError(
        f"Job {rivals[-1]} is in the queue to write {out}, with another command or other resources. "
        f"Wait for it with --after {rivals[-1]}, end it with `scancel {' '.join(rivals)}`, or choose another --out."
    )


@contextmanager
def _all_or_none(logs: Path) -> Iterator[list[str]]:
    """Give a list for the ids of new jobs. If the block fails, neither they nor new folders are left."""
    new_folders = [folder for folder in (logs, *logs.parents) if not folder.exists()]
    queued: list[str] = []
    try:
        with writing(logs):
            logs.mkdir(parents=True, exist_ok=True)
        if not os.access(logs, os.W_OK):
            raise UserError(f"Cannot write the job's log in {logs}. Check its permissions.")
        yield queued
    except BaseException:
        if queued:
            client.cancel(queued)
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()
        raise


def _say_how_to_watch(scripts: Sequence[Script], ids: Sequence[str]) -> None:
    work = scripts[0].work
    for script, job in zip(scripts, ids, strict=True):
        stage = f" ({script.stage})" if script.stage else ""
        log(f"Job {job}{stage} logs to {work.logs / (f'{job}_*.log' if script.array else f'{job}.log')}")
    log(f"  watch:  squeue --jobs {','.join(ids)}; tail -F {quote(work.logs / f'{ids[-1]}.log')}")
    if work.out and work.command in TRAINING:
        log(f"  curves: tensorboard --logdir {quote(work.out.resolve() / 'tensorboard')}")
    log(f"  stop:   scancel {' '.join(ids)}")


def submit(
    scripts: Sequence[Script],
    after: Sequence[str],
    predecessors: Predecessors,
    jobs: Sequence[QueuedJob],
    environment: Mapping[str, str],
) -> str:
    """Queue each script after the one before, to run in `environment`. Returns the last job's id."""
    if job := already_queued(scripts[-1], predecessors, jobs):
        log(f"This command is in the queue already, as job {job}.")
        _say_how_to_watch(scripts[-1:], [job])
        return job
    with _all_or_none(scripts[0].work.logs) as queued:
        obstacle = client.obstacle(scripts[0].text(), scripts[0].options())
        texts = []
        for script in scripts:
            waits = queued[-1:] or after
            texts.append(script.text(waits))
            job, remarks = client.sbatch(texts[-1], script.options(waits), environment)
            queued.append(job)
            if remarks:
                log(remarks)
        for script, job, text in zip(scripts, queued, texts, strict=True):
            with replacing(_kept(script, job)) as tmp_path:
                tmp_path.touch(0o600 if script.has_secrets else 0o666)
                tmp_path.write_bytes(os.fsencode(text))
    _say_how_to_watch(scripts, queued)
    if obstacle:
        warn(
            f"Slurm took the job, but cannot start it as things stand ({obstacle}). "
            "Compare --nodes and --time with the partition's limits in sinfo."
        )
    return queued[-1]
