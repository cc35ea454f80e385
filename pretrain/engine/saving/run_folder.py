"""A run's folder, and whether a command may resume what it holds."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from polyenc_core.errors import UserError, writing
from polyenc_core.settings import differences, refuse_changes
from polyenc_core.storage import Json, check_target, remove, write_text
from pretrain.engine.config import TrainingConfig
from pretrain.engine.recipes import GIVEN, Values
from pretrain.engine.saving.checkpoints import Checkpoints
from shards.formats import RUN

# All that a run writes, and so all that --overwrite removes.
OWN_NAMES = (
    "model",
    "checkpoints",
    "tensorboard",
    "metrics.jsonl",
    "validation.jsonl",
    "valid.jsonl",
    "config.yaml",
    "blueprint",
    "cache",
)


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

    @property
    def given(self) -> list[str]:
        """The keys that the recipe or the command line set."""
        return sorted(key for key, source in self.sources.items() if source == GIVEN)

    @property
    def total_steps(self) -> int:
        return self.config.steps or max(1, math.ceil(round((self.config.epochs or 1) * self.steps_per_epoch, 6)))


def _stored_settings(description: Json, settings: type[TrainingConfig]) -> Values:
    """A key that an older polyenc did not have was at its declared default, whatever rule it has now."""
    return {**settings.model_construct().defining(), **description["settings"]}


class RunFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.model, self.tensorboard = path / "model", path / "tensorboard"
        self.metrics, self.validation = path / "metrics.jsonl", path / "validation.jsonl"
        # A folder with the model config and the tokenizer, so that a checkpoint can be exported with nothing else.
        self.model_config = path / "blueprint"
        self.cache, self.held_out = path / "cache", path / "valid.jsonl"
        self._overwrite = overwrite
        self.how_to_resume = f"The same command{' without --overwrite' * overwrite} resumes from the newest checkpoint."

    def description(self) -> Json:
        return RUN.read(self.path)

    def update(self, **changes: Any) -> None:
        RUN.write(self.path, {**self.description(), **changes})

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
        stored = _stored_settings(earlier, settings)
        return {key: stored[key] for key in stored if key in settings.model_fields and key not in earlier["given"]}

    def check(self, job: JobPlan) -> None:
        check_target(self.path, RUN)
        if earlier := self.earlier():
            changed = [
                f"{name} is not what the run began with"
                for name in {**earlier["inputs"], **job.inputs}
                if earlier["inputs"].get(name) != job.inputs.get(name)
            ]
            stored = _stored_settings(earlier, type(job.config))
            refuse_changes(self.path, changed + differences(stored, job.config.defining()))
        elif not RUN.is_at(self.path) and (foreign := [name for name in OWN_NAMES if (self.path / name).exists()]):
            raise UserError(
                f"{self.path} is no run, and holds {', '.join(foreign)}, which a run would replace. "
                "Choose another --out."
            )

    def is_finished(self, job: JobPlan) -> bool:
        finished = (self.earlier() or {}).get("finished")
        if not finished or not (self.model / "polyenc.json").exists():
            return False
        out_of_time = job.config.max_hours is not None and finished["seconds"] >= job.config.max_hours * 3600
        return bool(finished["stopped_early"] or finished["step"] >= job.total_steps or out_of_time)

    def begin(self, job: JobPlan) -> None:
        """Call with the lease held."""
        with writing(self.path):
            if self.earlier() is None:
                if RUN.is_at(self.path):
                    self.discard()
                start = {"kind": job.kind, "inputs": job.inputs, "settings": job.config.defining(), "given": job.given}
                RUN.write(
                    self.path, {**start, "started_by": _slurm_job(), "saved_step": None, "micro_batch_tokens": {}}
                )
            self._overwrite = False
            self.update(finished=None, total_steps=job.total_steps, steps_per_epoch=job.steps_per_epoch)
            self.checkpoints.remove_unfinished()
            for leftover in self.path.glob(".*.[0-9]*.partial"):
                remove(leftover)
            resolved = yaml.safe_dump(job.config.shown(), allow_unicode=True, sort_keys=False)
            write_text(self.path / "config.yaml", resolved)

    def discard(self) -> None:
        """Remove what the run wrote. The mark comes first, so that a half-removed run is never resumed."""
        self.update(discarded=True)
        for name in OWN_NAMES:
            remove(self.path / name)
        (self.path / RUN.marker).unlink()


def read_log(path: Path) -> Iterator[Json]:
    """The whole lines of a metrics file. A kill may have cut the last one."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue
