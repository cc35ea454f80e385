"""What a run that has diverged leaves behind: a mark, a good checkpoint, and the command that continues from it."""

import itertools
import shlex
from dataclasses import replace
from typing import NoReturn

from polyenc_core.console import warn
from polyenc_core.errors import RunFailed, UserError
from pretrain.engine.config import TrainingConfig
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.saving.run_folder import JobPlan, RunFolder


def _lower_lr(job: JobPlan, progress: TrainingState, from_step: int) -> float:
    """Half of the run's, and less where the schedule would rise above the last healthy lr."""
    config = job.config
    steps = from_step + 1, min(max(from_step + 1, config.warmup_steps), job.total_steps)
    highest = max(replace(progress, step=step).learning_rate(job.total_steps, config) for step in steps)
    survived = config.lr * (progress.watch.healthy_lr or 0) / highest if highest else config.lr
    # Early in a warm-up the healthy lr is still tiny, so the default lr is a floor.
    return min(config.lr, max(survived, float(TrainingConfig.model_fields["lr"].default))) / 2


def _command(job: JobPlan, run: RunFolder, progress: TrainingState, from_step: int) -> str:
    folder = run.path.resolve()
    names = (f"{folder}-rescue{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    out = next(name for name in names if not (folder.parent / name).exists())
    words = ["polyenc", job.kind, "--from", folder, "--from-step", from_step, "--out", out]
    # Batches that the run itself skipped are behind it already.
    words += ["--skip-steps", progress.step - from_step, "--lr", f"{_lower_lr(job, progress, from_step):.3g}"]
    if not job.config.steps:  # Skipped batches count towards --epochs, and must not shorten the run.
        words += ["--steps", job.total_steps]
    return shlex.join(map(str, words))


def end_diverged_run(cause: str, job: JobPlan, run: RunFolder, progress: TrainingState) -> NoReturn:
    if progress.step == 0:
        raise RunFailed(f"{cause}, before any training. Try --precision fp32, or another --init.")
    steps = run.checkpoints.steps()
    # Where no checkpoint is healthy, a run can start again at step 0, and a branch only at its oldest.
    oldest = min(steps) if job.first_step and steps else 0
    from_step = next((step for step in steps if step <= progress.watch.healthy_step), oldest)
    command = _command(job, run, progress, from_step)
    try:
        kept = sorted({*run.description().get("kept_steps", []), from_step})
        mark = {"step": progress.step, "cause": cause, "from_step": from_step, "rescue": command}
        run.update(diverged=mark, kept_steps=kept)
    except UserError as error:
        warn(str(error))
    before = f"The checkpoint of step {from_step:,} is from before that, and is kept."
    advice = ["If bad batches were the cause, leave out --lr."]
    if progress.watch.steps_above_limit or progress.watch.has_stalled:
        advice.append("To train on regardless, add --set spike_steps=null to the run's original command.")
    elif job.config.precision != "fp32":
        advice.append("If half precision was, add --precision fp32.")
    given = job.config.model_dump(mode="json")
    if secret := [job.config.spelling(key) for key, value in job.config.shown().items() if value != given.get(key)]:
        advice.append(f"Give {', '.join(secret)} again, since a run stores no secrets.")
    raise RunFailed(
        f"The run has diverged. {cause}. {before if from_step else 'No checkpoint is from before that.'}\n"
        f"This starts a new run from step {from_step:,}, past the batches since then and with a lower learning rate:\n"
        f"  {command}\n{' '.join(advice)}"
    )
