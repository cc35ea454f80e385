"""From a command to ranks that train. Mistakes are found before torch is imported, wherever that is possible."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from polyenc_core.console import log
from polyenc_core.errors import RunFailed, UserError, check_extra, first_line, writing
from polyenc_core.retries import retrying
from pretrain.engine.cluster import stopping
from pretrain.engine.cluster.launcher import launch
from pretrain.engine.cluster.phases import DEFAULT_TIMEOUT_MINUTES
from pretrain.engine.cluster.placement import ALONE, Placement, count_gpus, find_placement, use_local_caches
from pretrain.engine.config import TrainingConfig
from pretrain.engine.job import Job
from pretrain.engine.lifecycle.reports import warn_of_waste
from pretrain.engine.mirror.background import check_mirror, complete_copy
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.config import zero_config


def checked(plan: Callable[[], Job], run: RunFolder) -> Job:
    job = retrying(plan)
    zero_config(job.config)
    for name in job.config.report_to:
        check_extra(f"--report-to {name}", name, name)
    retrying(partial(run.check, job))
    return job


def _unless_finished(plan: Callable[[], Job], run: RunFolder) -> Job | None:
    job = checked(plan, run)
    check_mirror(job.config, run, warns=False)  # The first attempt to copy does.
    if retrying(partial(run.is_finished, job)):
        step = run.description()["finished"]["step"]
        log(f"{run.path} is already finished, at step {step:,}. Its model is in {run.model}.")
        complete_copy(run, job.config)
        return None
    return job


def local_ranks(config: TrainingConfig) -> int:
    gpus = count_gpus()
    if gpus and config.nproc and config.nproc > gpus:
        raise UserError(f"--nproc {config.nproc} needs a GPU for each rank, and this machine shows {gpus}. Lower it.")
    return config.nproc or max(1, gpus)


def start(config: TrainingConfig, plan: Callable[[], Job], run: RunFolder, argv: Sequence[str]) -> int:
    """`config` holds what was given, and `plan` resolves it against the data. Returns the exit code."""
    code = _start(config, plan, run, argv)
    if code == 0 and (confirmation := os.environ.get("POLYENC_FINISHED_FILE")):  # slurm/job.sbatch waits for it.
        with writing(Path(confirmation)):
            retrying(Path(confirmation).touch)
    return code


def _start(config: TrainingConfig, plan: Callable[[], Job], run: RunFolder, argv: Sequence[str]) -> int:
    placement = find_placement()
    use_local_caches()
    if placement is not ALONE:
        stopping.listen()
        if config.nproc not in (None, placement.size):
            message = (
                f"--nproc {config.nproc} starts ranks, and {placement.launcher} has started {placement.size} already. "
                "Leave it out."
            )
            raise UserError(message if placement.local_rank == 0 else "")
        return _be_a_rank(placement, config, lambda: _unless_finished(plan, run), run)
    stopping.interrupt_at_once()
    if (job := _unless_finished(plan, run)) is None:
        return 0
    stopping.listen()
    if (count := local_ranks(job.config)) > 1:
        return launch(argv, count, run.how_to_resume)
    return _be_a_rank(placement, config, lambda: job, run)


def _be_a_rank(placement: Placement, config: TrainingConfig, plan: Callable[[], Job | None], run: RunFolder) -> int:
    import torch

    from pretrain.engine.cluster.ranks import Ranks
    from pretrain.engine.loop import train

    try:
        with Ranks.join(placement, config.timeout_minutes or DEFAULT_TIMEOUT_MINUTES, run.how_to_resume) as ranks:
            job = ranks.on_first(plan)
            if job is not None and ranks.is_first:
                warn_of_waste(job, ranks.size, on_gpu=ranks.device.type == "cuda")
            code = 0 if job is None else train(job, run, ranks)
    except torch.OutOfMemoryError as error:
        raise RunFailed(
            f"Rank {placement.rank} ran out of memory ({first_line(error)[:200]}). Run the command again with a lower "
            "--set micro_batch_tokens=N, or with --set activation_checkpointing=true."
        ) from None
    except RuntimeError as error:
        if str(error).startswith("DataLoader worker"):
            raise RunFailed(
                f"A loader process of rank {placement.rank} has died; memory may have run out. {run.how_to_resume}"
            ) from None
        raise
    ranks.leave()
    return code
