"""`--from`: a new run that starts at another's checkpoint, with its settings.

The branch copies what it needs when it first starts. From then on it resumes as any run does, without its parent.
"""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, writing
from polyenc_core.retries import retrying
from polyenc_core.settings import differences
from polyenc_core.storage import Json, copy_file, flush_to_disk, new_folder, remove, write_text
from polyenc_core.written_files import files_in
from pretrain.engine.config import TrainingConfig
from pretrain.engine.job import Job
from pretrain.engine.mirror.download import fetch_parent, named_parent, open_parent
from pretrain.engine.progress.divergence import LossWatch
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.recipes import GIVEN, PARENT, Values, overlay
from pretrain.engine.saving.checkpoints import shard_files
from pretrain.engine.saving.run_folder import (
    JobPlan,
    RunFolder,
    extended_at,
    log_text,
    measured_on,
    read_log,
    stored_settings,
)
from pretrain.engine.schedules import SCHEDULES
from pretrain.formats import RUN
from pretrain.names import public_name

_NOT_INHERITED = ("skip_steps", "profile_steps", "mirror")
# The values of a key with one of these in its help may be paths.
_PATH_FLAGS = ("SHARDS", "MODEL", "FILE", "TASK_FILE")
# A change of any other key may move the loss at once, with nothing wrong.
_SAME_LOSS = TrainingConfig.model_fields.keys() - {"dropout", "attention_dropout"}


def _inheritance(parent: RunFolder, kind: str, settings: type[TrainingConfig]) -> Json:
    """Every key of the parent, and the folder that its relative paths start in."""
    description = parent.description()
    if description["kind"] != kind:
        cure = "Give it as --init" if kind == "finetune" else f"Use polyenc {description['kind']}"
        raise UserError(
            f"--from {parent.location} is a {description['kind']} run, which {kind} cannot continue. {cure}."
        )
    last_start = parent.last_settings() or {"steps": description.get("total_steps")}
    values = {**last_start, **stored_settings(description, settings)}
    values = {key: values[key] for key in settings.model_fields if key in values and key not in _NOT_INHERITED}
    return {"values": values, "folder": description.get("started_in")}


def _seen_from_here(value: object, folder: str | None) -> object:
    if isinstance(value, list):
        return [_seen_from_here(item, folder) for item in value]
    is_elsewhere = isinstance(value, str) and folder and Path(folder) != Path.cwd() and Path(folder, value).exists()
    return str(Path(str(folder), str(value))) if is_elsewhere else value


def _changes(job: JobPlan) -> tuple[list[str], Values]:
    """The inputs that differ from the parent's, and the parent's value of each key that does."""
    parent, now = job.lineage[-1], job.config.defining()
    inputs = [name for name in {**parent["inputs"], **job.inputs} if parent["inputs"].get(name) != job.inputs.get(name)]
    before = {**stored_settings(parent, type(job.config)), "skip_steps": 0}
    return inputs, {key: before.get(key) for key in {**before, **now} if before.get(key) != now.get(key)}


@dataclass(frozen=True)
class Branch:
    run: RunFolder
    # The parent and the step that the command names, if it does.
    parent: RunFolder | None
    step: int | None
    inheritance: Json

    @classmethod
    def of(
        cls, run: RunFolder, path: Path | str | None, step: int | None, kind: str, settings: type[TrainingConfig]
    ) -> Self | None:
        """None unless the command starts a branch, or resumes one."""
        parent, earlier = named_parent(path, run), run.earlier()
        if step is not None and path is None:
            raise UserError("--from-step needs --from RUN, the run whose checkpoint it names.")
        if path and Path(path).resolve() == run.path.resolve():
            raise UserError("--from starts a new run, and leaves its parent as it is. Choose another --out.")
        if earlier and earlier.get("lineage") and earlier["kind"] == kind:
            return cls(run, parent, step, earlier["inheritance"])
        if earlier and parent:
            raise UserError(
                f"{run.path} holds a run that is no branch of {path}. Choose another --out, or add --overwrite."
            )
        return cls(run, parent, step, _inheritance(parent, kind, settings)) if parent else None

    def inherited(self, settings: type[TrainingConfig]) -> Values:
        values, folder = settings.upgraded(self.inheritance["values"]), self.inheritance["folder"]
        paths = (key for key in values if settings.trait(key, "flag") in _PATH_FLAGS)
        return {**values, **{key: _seen_from_here(values[key], folder) for key in paths}}

    def values(self, given: Values, settings: type[TrainingConfig], starts_ranks: bool) -> Values:
        """The parent's, under the given ones. `starts_ranks` is false where Slurm or another launcher does."""
        inherited = settings.inheritable(self.inherited(settings), given)
        for key in sorted(inherited.keys() - given.keys()):
            path = str(inherited[key][0] if isinstance(inherited[key], list) and inherited[key] else inherited[key])
            if re.search(rf"/polyenc-\w+/{key}\.jsonl?$", path) and not Path(path).exists():
                raise UserError(
                    f"The parent run got its `{key}` from a program's memory, and a run does not store that. "
                    f"Give the data again: {key}=... in Python, or {settings.spelling(key)} FILE."
                )
        stale = set() if starts_ranks else {"nproc"}
        if earlier := self.run.earlier():  # The branch's stored values hold for these, and not its parent's.
            stale |= settings.dropped_from_recipe(earlier)
        if given.keys() & {"zero_stage", "ds_config"}:
            stale |= {"zero_stage", "ds_config"}
        return overlay({key: value for key, value in inherited.items() if key not in stale}, given)

    def plan(self, plan: Callable[[], Job], given: Values) -> Job:
        """`plan` has the result of `values`, and knows nothing of branches."""
        job, earlier = plan(), self.run.earlier()
        sources = {
            key: PARENT if source == GIVEN and key not in given else source for key, source in job.sources.items()
        }
        lineage = self._same_lineage(earlier["lineage"]) if earlier else self._new_lineage()
        job = dataclasses.replace(job, sources=sources, lineage=lineage, inheritance=self.inheritance)
        if not earlier:
            _check_changes(job, given)
        return job

    def _same_lineage(self, lineage: list[Json]) -> list[Json]:
        origin, is_same = lineage[-1], self.step in (None, lineage[-1]["step"])
        # The parent may have moved, or be gone.
        if self.parent and str(self.parent.path.resolve()) != origin["run"] and RUN.is_at(self.parent.path):
            named = self.parent.description()
            is_same &= all(named[key] == origin[key] for key in ("inputs", "settings"))
        if not is_same:
            raise UserError(
                f"{self.run.path} is a branch from step {origin['step']} of {origin['run']}. "
                "Name that to resume it, choose another --out, or add --overwrite."
            )
        return lineage

    def _new_lineage(self) -> list[Json]:
        assert self.parent is not None
        parent, description = self.parent, self.parent.description()
        ancestors, step = description.get("lineage", []), self.step
        if step is None and description.get("diverged"):
            step = description["diverged"]["from_step"]
        if step != 0 or any(ancestor["step"] for ancestor in ancestors):
            step = parent.checkpoints.whole_step(step, "--from-step")
        facts = {key: description.get(key) for key in ("inputs", "settings", "steps_per_epoch")}
        names = parent.last_settings().get("data") or [parent.last_settings().get("train")]
        stage = {"data": list(map(public_name, filter(None, names))), "weights": description["settings"].get("weights")}
        facts["stage"] = description.get("stage", stage)
        return [*ancestors, {"run": parent.location, "step": step, **facts}]


def _check_changes(job: Job, given: Values) -> None:
    parent, (inputs, before) = job.lineage[-1]["run"], _changes(job)
    fixed = {key: value for key, value in before.items() if key in job.model_keys}
    refused = differences(fixed, {key: getattr(job.config, key) for key in fixed})
    if refused := refused + ["--init is another model"] * ("--init" in inputs):
        raise UserError(
            f"A branch keeps the model of {parent} and its optimizer's state, so these cannot change:\n  "
            + "\n  ".join(refused)
            + "\nLeave that out, or start a new run without --from."
        )
    for flag in (name.split()[0] for name in inputs):
        if flag.removeprefix("--") not in given:
            raise UserError(f"What {parent} read as {flag} has changed since. Give {flag} to train on it as it is now.")
    if job.total_steps < job.first_step + bool(inputs or before):
        raise UserError(
            f"The branch would start after step {job.first_step:,}, and its length is {job.total_steps:,} steps, "
            "counted from the parent's start. Raise --steps or --epochs, or choose an earlier --from-step."
        )
    if job.first_step:
        job.check_parent(open_parent(parent))


def _continue_schedule(progress: TrainingState, job: JobPlan, before: Values, parent_steps: int) -> None:
    """A branch's learning rate starts where its parent's was, and the new schedule gives only the shape from there."""
    config, parent = job.config, job.config.model_copy(update=before)
    if parent_steps == job.total_steps and before.keys().isdisjoint(("schedule", "decay_share")):
        return
    level = progress.learning_rate(parent_steps, parent) / parent.lr
    if "schedule" in before:
        progress.plateau_scale, level = 1.0, 1.0 if "lr" in before else level
    # A decay towards zero leaves no level to continue from, so a longer run rises again, as a resumed one does.
    is_longer = job.total_steps > parent_steps and SCHEDULES[parent.schedule].follows_length
    rises = is_longer and progress.learning_rate(job.total_steps, config) > level * config.lr
    if not rises and progress.step > max(config.warmup_steps, parent.warmup_steps):
        progress.plateau_scale, progress.branch_step, progress.branch_level = 1.0, progress.step, level


def _carried_over(content: Json, job: JobPlan, parent_steps: int) -> TrainingState:
    progress, (inputs, before) = TrainingState.from_json(content["progress"]), _changes(job)
    _continue_schedule(progress, job, before, parent_steps)
    if inputs or before:  # The parent's best model is not this run's, and its score may mean something else.
        progress.lowest_loss = progress.best_metric = progress.best_step = None
        progress.validations_since_best = 0
        progress.watch.steps_above_limit = 0
    if inputs or before.keys() - _SAME_LOSS:
        progress.watch = LossWatch(healthy_lr=progress.watch.healthy_lr, last_lr=progress.watch.last_lr)
    progress.watch.healthy_step = progress.step
    return progress


def _copy_checkpoint(parent: RunFolder, run: RunFolder, step: int, content: Json) -> None:
    tmp_folder = run.checkpoints.unfinished_path(step)
    with writing(tmp_folder):
        for earlier_try in (tmp_folder, run.checkpoints.path(step)):
            remove(earlier_try)
        tmp_folder.mkdir(parents=True)
        for name in shard_files(content):
            copy_file(parent.checkpoints.path(step) / name, tmp_folder / name)
            flush_to_disk(tmp_folder / name)
        run.checkpoints.commit(step, {**content, "files": shard_files(content)})


def _copy_model_config(parent: RunFolder, run: RunFolder, config: TrainingConfig) -> None:
    from transformers import AutoConfig

    from pretrain.model.encoder import set_dropout

    remove(run.model_config)
    with run.recording(run.model_config), new_folder(run.model_config) as tmp_folder:
        for name in files_in(parent.model_config):
            (tmp_folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy_file(parent.model_config / name, tmp_folder / name)
        # `from_pretrained` would take a file that is out of reach for an absent one.
        model_config = AutoConfig.for_model(**json.loads((tmp_folder / "config.json").read_bytes()))
        set_dropout(model_config, *config.dropouts)
        model_config.save_pretrained(tmp_folder)


def _validation_text(parent: RunFolder, job: JobPlan) -> str:
    """What the parent measured on other data gets curves of its own, such as stage-1/loss."""
    theirs, ours = parent.validated_on(type(job.config)), job.validated_on

    def renamed(key: str) -> str:
        stays = key == "step" or key.startswith("stage-") or measured_on(key, theirs) == measured_on(key, ours)
        return key if stays else f"stage-{len(job.lineage)}/{key}"

    lines = (line for line in read_log(parent.validation) if line["step"] <= job.first_step)
    return "".join(json.dumps({renamed(key): value for key, value in line.items()}) + "\n" for line in lines)


def copy_from_parent(job: JobPlan, run: RunFolder) -> None:
    """It can be repeated, after a kill or a storage error."""
    step, (inputs, before) = job.first_step, _changes(job)
    parent = fetch_parent(job.lineage[-1]["run"], step, run)
    if step:  # At step 0, the settings are all that there is to take.
        if parent.checkpoints.damage(step, thorough=False):
            raise UserError(
                f"{parent.checkpoints.path(step)} is gone. Choose another --from-step, and add --overwrite."
            )
        content = parent.checkpoints.content(step)
        progress = _carried_over(content, job, parent.description()["total_steps"])
        _copy_checkpoint(parent, run, step, {**content, "progress": dataclasses.asdict(progress)})
        best = progress.best_step
        if best and best != step and not parent.checkpoints.damage(best, thorough=False):
            _copy_checkpoint(parent, run, best, parent.checkpoints.content(best))
        _copy_model_config(parent, run, job.config)
        try:
            write_text(run.metrics, retrying(partial(log_text, parent.metrics, step)))
            write_text(run.validation, retrying(partial(_validation_text, parent, job)))
        except (OSError, UserError) as error:
            warn(f"The logs lack the parent's steps: {error}")
    description = parent.description()
    if not inputs and before.keys() <= _SAME_LOSS:  # Dropout and rounding depend on the micro-batch.
        run.update(micro_batch_tokens=description["micro_batch_tokens"])
    run.update(extended_at=extended_at(description, job))
    now = job.config.defining()
    changes = [f"another {name}" for name in inputs] + [
        f"{key} {value} → {now.get(key)}" for key, value in before.items()
    ]
    log(
        f"Branching from step {step:,} of {parent.location}, with {', '.join(changes) or 'the same data and settings'}."
    )
