"""Taking a run's folder for a job. Until the job is ready to train, a refusal leaves the folder as it was."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from polyenc_core.console import warn
from polyenc_core.errors import EXIT_USER_ERROR, UserError, explained, writing
from polyenc_core.lease import Lease, live_holder
from polyenc_core.retries import retrying
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.job import Job
from pretrain.engine.lifecycle.branching import copy_from_parent
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.saving.run_folder import RunFolder


def _make_room(job: Job, run: RunFolder) -> None:
    """A lowered --keep-checkpoints applies before anything is written, since a full disk refuses even the lease."""
    if run.earlier() is None or job.config.keep_checkpoints >= run.last_settings().get("keep_checkpoints", 0):
        return
    steps = run.checkpoints.steps()
    if steps and not live_holder(run.path) and not run.checkpoints.damage(steps[0]):
        progress = TrainingState.from_json(run.checkpoints.content(steps[0])["progress"])
        run.prune(job.config, progress.watch.trusted_step)


def _make_folder(run: RunFolder) -> bool:
    """Whether it is new."""
    with writing(run.path):
        existed = run.path.exists()
        run.path.mkdir(parents=True, exist_ok=True)
    return not existed


def _check_shared(run: RunFolder, ranks: Ranks) -> None:
    # A network file system may take some seconds to show a new file.
    for _ in range(60):
        if retrying(run.model_config.exists):
            return
        time.sleep(1)
    raise UserError(f"Rank {ranks.rank} cannot see {run.path}. Put --out on a file system that all nodes share.")


@contextmanager
def opened(job: Job, run: RunFolder, ranks: Ranks) -> Iterator[Lease | None]:
    """Gives the lease to the first rank. The block calls `run.confirm` once nothing more can be refused."""
    lease, made_folder = Lease(run.path), False

    def take() -> None:
        nonlocal made_folder
        retrying(partial(_make_room, job, run))
        made_folder = retrying(partial(_make_folder, run))
        held.enter_context(lease)
        retrying(partial(run.check, job))  # Again, since another job may have come first.
        is_new = run.earlier() is None
        if is_new:
            run.begin(job)
        if not run.description()["saved_step"]:
            if job.lineage:
                retrying(partial(copy_from_parent, job, run))
            if not is_new and not run.checkpoints.steps():
                warn(f"{run.path} was stopped before its first checkpoint, so it starts from step 0.")
        retrying(partial(job.prepare, run))

    with ExitStack() as held:
        try:
            ranks.on_first(take)
            ranks.on_each(partial(_check_shared, run, ranks))
            yield lease if ranks.is_first else None
        except UserError as error:
            if run.is_unconfirmed and (explained(error) or error).exit_code == EXIT_USER_ERROR:
                with suppress(OSError, UserError):  # The refusal is what the user needs to see.
                    run.undo_begin()
                    held.close()
                    if made_folder:
                        run.path.rmdir()
            raise
