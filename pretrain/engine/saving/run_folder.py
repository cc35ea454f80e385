"""A run's folder, and whether a command may resume what it holds."""

import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import yaml

from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line, reading, writing
from polyenc_core.retries import retrying
from polyenc_core.settings import differences, refuse_changes
from polyenc_core.storage import Json, check_target, remove, write_text
from polyenc_core.written_files import describe_files, files_in, keep, unchanged
from pretrain.engine.config import TrainingConfig
from pretrain.engine.recipes import GIVEN, Values
from pretrain.engine.saving import run_files
from pretrain.engine.saving.checkpoints import Checkpoints
from pretrain.formats import RUN

# These are stored with the keys that define the result, but only decide where it ends, so they may change.
_ENDING_KEYS = ("patience",)
_BRANCH_INSTEAD = " To continue from a checkpoint with the change, give this run as --from, and a new --out."


def _slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


@dataclass(frozen=True)
class JobPlan:
    """What a command asks a run to be."""

    kind: ClassVar[str]
    config: TrainingConfig
    # Where each key's value came from.
    sources: dict[str, str]
    # A fingerprint for each input, so that inputs may move but not change.
    inputs: dict[str, str]
    steps_per_epoch: float
    # For a branch: each ancestor, with the step at which the next run left it; and the keys that its parent had.
    lineage: list[Json] = field(default_factory=list, kw_only=True)
    inheritance: Json | None = field(default=None, kw_only=True)

    @property
    def given(self) -> list[str]:
        """The keys that the recipe or the command line set."""
        return sorted(key for key, source in self.sources.items() if source == GIVEN)

    @property
    def total_steps(self) -> int:
        by_epochs = (self.config.epochs or 1) * self.steps_per_epoch - self.steps_ahead
        return max(1, math.ceil(round(by_epochs, 6))) if self.config.steps is None else self.config.steps

    @property
    def first_step(self) -> int:
        """The steps that ancestors took."""
        return int(self.lineage[-1]["step"]) if self.lineage else 0

    @property
    def steps_ahead(self) -> float:
        """How many steps' batches the data's position is ahead of the step."""
        return 0.0

    @property
    def validated_on(self) -> dict[str, str]:
        """For the metrics whose names start with each key, a fingerprint. Only equal ones can be compared."""
        return {"": self.config.held_out_fingerprint(self.inputs)}

    def data_offset(self, per_step: Fraction, taken_by: Callable[[Json], Fraction]) -> Fraction:
        """The position in an input is this offset plus the step times `per_step`.

        `taken_by` says how much of that input an ancestor took in a step. After 100 steps of 8 examples, a branch with
        batches of 32 has the offset -2,400: its step 100 starts at example 800.
        """
        position, start = Fraction(0), 0
        for ancestor in self.lineage:
            position += (ancestor["step"] - start + ancestor["settings"].get("skip_steps", 0)) * taken_by(ancestor)
            start = ancestor["step"]
        return position + (self.config.skip_steps - start) * per_step


def settings_text(config: TrainingConfig) -> str:
    return yaml.safe_dump(config.shown(), allow_unicode=True, sort_keys=False)


def stored_settings(description: Json, settings: type[TrainingConfig]) -> Values:
    """A key that an older polyenc did not have was at its declared default, whatever rule it has now."""
    return {**settings.model_construct().defining(), **settings.upgraded(description["settings"])}


def measured_on(metric: str, validated_on: dict[str, str]) -> str:
    return validated_on[max(filter(metric.startswith, validated_on), key=len)]


def _ending(job: JobPlan) -> Values:
    return {key: value for key, value in job.config.defining().items() if key in _ENDING_KEYS}


def extended_at(description: Json, job: JobPlan) -> int | None:
    """The step at which a run had stopped early before it was made longer. Its patience starts again there."""
    finished = description.get("finished") or {}
    is_extended = finished.get("stopped_early") and job.total_steps > description["total_steps"]
    return finished["step"] if is_extended else description.get("extended_at")


class RunFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.model, self.tensorboard = path / "model", path / "tensorboard"
        self.metrics, self.validation = path / "metrics.jsonl", path / "validation.jsonl"
        # A folder with the model config and the tokenizer, so that a checkpoint can be exported with nothing else.
        self.model_config = path / "blueprint"
        self.cache, self.held_out = path / "cache", path / "valid.jsonl"
        self.report = path / "report.json"
        self.traces, self._settings = path / "traces", path / "config.yaml"
        # What --overwrite replaces waits here, until the new run is ready to train.
        self._replaced = path / ".replaced"
        self.is_unconfirmed = False
        self._overwrite = overwrite
        self.how_to_resume = f"The same command{' without --overwrite' * overwrite} resumes from the newest checkpoint."

    @property
    def location(self) -> str:
        return str(self.path.resolve())

    def description(self) -> Json:
        return RUN.read(self.path)

    def update(self, **changes: Any) -> None:
        RUN.write(self.path, {**self.description(), **changes})

    @contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        """Around the writing of a file or a new folder, which joins the run's record. A user's file there is kept."""
        name = path.relative_to(self.path).as_posix()

        def make_way() -> Json:
            record = run_files.recorded_files(self.path)
            if path.is_file() and not (name in record and record[name].matches(path)):
                keep(path)
            stored: Json | None = self.description().get("files")
            return describe_files(self.path, sorted(unchanged(self.path, record))) if stored is None else stored

        def written() -> Json:
            names = [f"{name}/{inside}" for inside in files_in(path)] if path.is_dir() else [name] * path.exists()
            return describe_files(self.path, names)

        with writing(path):
            files = retrying(make_way)
        yield
        with reading(path):
            self.update(files=files | retrying(written))

    def last_settings(self) -> Values:
        """Every key, as the last start had it."""
        with reading(self._settings), suppress(FileNotFoundError, yaml.YAMLError):
            if isinstance(values := yaml.safe_load(retrying(self._settings.read_bytes)), dict):
                return values
        return {}

    def validated_on(self, settings: type[TrainingConfig]) -> dict[str, str]:
        """An earlier release did not record it, and its settings tell all but the probe's content."""
        description = self.description()
        if "validated_on" in description:
            return dict(description["validated_on"])
        config = settings.model_construct(**self.last_settings() | stored_settings(description, settings))
        return {"": config.held_out_fingerprint(description["inputs"]), "probe": self.location}

    def earlier(self) -> Json | None:
        """The description of the run that this command resumes, if there is one."""
        if not RUN.is_at(self.path):
            return None
        description = self.description()
        # A requeued job has --overwrite in its command still, and must not remove its own work.
        requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0 and description.get("started_by") == _slurm_job()
        return None if description.get("discarded") or (self._overwrite and not requeued) else description

    def inherited(self, kind: str, settings: type[TrainingConfig]) -> Values:
        """The result keys that the run took from defaults. They stay, even if a later polyenc has other defaults."""
        earlier = self.earlier()
        if earlier is None:
            return {}
        if earlier["kind"] != kind:
            raise UserError(f"{self.path} holds a {earlier['kind']} run. Choose another --out, or add --overwrite.")
        stored = stored_settings(earlier, settings)
        given = set(earlier["given"]) - settings.dropped_from_recipe(earlier)
        return {key: stored[key] for key in stored if key in settings.model_fields and key not in given}

    def check(self, job: JobPlan) -> None:
        check_target(self.path, RUN)
        if earlier := self.earlier():
            changed = [
                f"{name} is not what the run began with"
                for name in {**earlier["inputs"], **job.inputs}
                if earlier["inputs"].get(name) != job.inputs.get(name)
            ]
            stored = {**stored_settings(earlier, type(job.config)), **_ending(job)}
            refuse_changes(self.path, changed + differences(stored, job.config.defining()), _BRANCH_INSTEAD)
            if earlier["saved_step"] and not self.checkpoints.steps() and not self.is_finished(job):
                raise self.no_checkpoint("they are gone")
        elif RUN.is_at(self.path):
            files = (value for key, value in job.config if job.config.trait(key, "flag") == "FILE" and value)
            run_files.check_replaceable(self.path, map(str, files))
        elif foreign := [name for name in run_files.RUN_NAMES if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} is no run, and holds {', '.join(foreign)}, which a run would replace. "
                "Choose another --out."
            )

    def exported_step(self) -> int | None:
        with suppress(FileNotFoundError):
            return int(json.loads(retrying((self.model / "polyenc.json").read_bytes))["step"])
        return None

    def no_checkpoint(self, causes: str) -> UserError:
        cure = "add --overwrite to start from step 0"
        if (self.model / "polyenc.json").exists():
            cure = f"start a new run from its model, which is whole, with --init {self.path} and another --out"
        return UserError(f"{self.path} has no whole checkpoint left ({causes}). Restore one, or {cure}.")

    def is_finished(self, job: JobPlan) -> bool:
        earlier = self.earlier() or {}
        if not (finished := earlier.get("finished")) or not (self.model / "polyenc.json").exists():
            return False
        out_of_time = job.config.max_hours is not None and finished["seconds"] >= job.config.max_hours * 3600
        same_ending = all(earlier["settings"].get(key) == value for key, value in _ending(job).items())
        stays_stopped = finished["stopped_early"] and same_ending and job.total_steps <= earlier["total_steps"]
        return bool(stays_stopped or finished["step"] >= job.total_steps or out_of_time)

    def begin(self, job: JobPlan) -> None:
        """Start a new run, with the lease held. Until `confirm`, `undo_begin` can bring back the one before."""
        with writing(self.path):
            if RUN.is_at(self.path):
                if not self.description().get("discarded"):  # Or else a kill has cut the moving short.
                    retrying(partial(run_files.discard, self.path, self._replaced))
                retrying(partial(run_files.move_out, self.path, self._replaced))
        start = {"kind": job.kind, "inputs": job.inputs, "settings": job.config.defining(), "given": job.given}
        branch = {"lineage": job.lineage, "inheritance": job.inheritance} if job.lineage else {}
        empty: Json = {"saved_step": None, "micro_batch_tokens": {}, "files": {}}
        RUN.write(self.path, {**start, **branch, "started_by": _slurm_job(), **empty})
        self._overwrite, self.is_unconfirmed = False, True

    def undo_begin(self) -> None:
        had_run = (self._replaced / RUN.marker).exists()
        if had_run:
            self.update(discarded=True)
        run_files.remove_new(self.path)
        if had_run:
            run_files.move_back(self.path, self._replaced)
        else:
            (self.path / RUN.marker).unlink()

    def confirm(self, job: JobPlan, **facts: Any) -> None:
        """Record a start that nothing can refuse any more."""
        self.is_unconfirmed = False
        with suppress(OSError):  # They only take room, and the next start tries again.
            run_files.discard(self.path, self._replaced)
            for leftover in self.path.glob(".*.[0-9]*.partial"):
                remove(leftover)
            self.checkpoints.remove_unfinished()
        with self.recording(self._settings):
            write_text(self._settings, settings_text(job.config))
        before, ending = self.description(), _ending(job)
        self.update(
            id=before.get("id") or uuid.uuid4().hex,
            inputs=job.inputs,  # An earlier release may have hashed only samples of them.
            settings={**before["settings"], **ending},
            started_in=str(Path.cwd()),
            extended_at=extended_at(before, job),
            finished=None,
            diverged=None,
            total_steps=job.total_steps,
            steps_per_epoch=job.steps_per_epoch,
            validated_on=job.validated_on,
            **facts,
        )

    def note_saved(self, step: int, config: TrainingConfig) -> None:
        """Milestones are listed, so that they stay even if a later start lacks --keep-every."""
        milestone = [step] if config.keep_every and step % config.keep_every == 0 else []
        self.update(saved_step=step, kept_steps=sorted({*self.description().get("kept_steps", []), *milestone}))

    def prune(self, config: TrainingConfig, healthy_step: int, also: int | None = None) -> None:
        """The newest checkpoint up to `healthy_step` stays, beside those that the settings keep."""
        try:
            steps = self.checkpoints.steps()
            healthy = [step for step in steps if step <= healthy_step][:1] + [step for step in steps if step == also]
            milestones = [step for step in steps if config.keep_every and step % config.keep_every == 0]
            self.checkpoints.prune(
                config.keep_checkpoints, {*healthy, *milestones, *self.description().get("kept_steps", [])}
            )
        except (OSError, UserError) as error:
            warn(f"Cannot remove an old checkpoint ({first_line(error)}). The next save tries again.")


def read_log(path: Path) -> Iterator[Json]:
    """The whole lines of a metrics file. A kill may have cut the last one."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


def log_text(path: Path, last_step: int) -> str:
    return "".join(json.dumps(line) + "\n" for line in read_log(path) if line["step"] <= last_step)
