"""A fine-tuning job: what a planned run needs before its first step, and after its last."""

from __future__ import annotations

import math
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.config import FinetuneConfig
from finetune.data.splitting import TaskData, TrainingFile, cached_counts, cached_training
from finetune.formats import HELD_OUT_SCORES
from finetune.model.head_config import HeadConfig
from finetune.objectives import OBJECTIVES
from finetune.objectives.objective import Objective
from finetune.sources import open_source
from finetune.starting_point import unused_parts
from polyenc_core.console import format_bytes, log, warn
from polyenc_core.storage import Json, copy_file, replacing, write_json
from pretrain.engine.job import Job, ModelShape, Task
from pretrain.engine.saving.run_folder import RunFolder
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class FinetuneJob(Job):
    kind = "finetune"
    config: FinetuneConfig
    # Its scale is not yet calibrated.
    head_config: HeadConfig
    counts: Json
    # The data, if planning had to read it, until `prepare` takes it.
    just_read: list[TaskData]

    def __getstate__(self) -> Json:
        """A job goes to every rank, and its data must not."""
        return {**vars(self), "just_read": []}

    @property
    def model_keys(self) -> Collection[str]:
        common = "objective", "arch", "context_prompt", "candidate_prompt", "output_scale", "optimizer"
        return {*common, "freeze_embeddings", "top_layers", *self.config.head.key_names, *self.objective.requires}

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.config.objective]

    @property
    def example_offset(self) -> int:
        """A branch continues its ancestors' pass over the same examples, and starts other ones at the beginning."""

        def taken_by(ancestor: Json) -> Fraction:
            size = ancestor["settings"]["global_batch_size"]
            examples = ancestor["inputs"]["--train"], round(ancestor["steps_per_epoch"] * size)
            return Fraction(size if examples == (self.inputs["--train"], self.counts["train"]) else 0)

        return int(self.data_offset(Fraction(self.config.global_batch_size), taken_by))

    @property
    def steps_ahead(self) -> float:
        return self.example_offset / self.config.global_batch_size

    @property
    def step_tokens(self) -> float:
        config, counts = self.config, self.counts
        context = min(config.max_context_tokens, counts["context_characters"] / _CHARACTERS_PER_TOKEN)
        response = min(config.max_candidate_tokens, counts["response_characters"] / _CHARACTERS_PER_TOKEN)
        candidates = 1 + self.objective.negatives(config, counts["negatives"])
        tokens = context * (candidates if config.head.reads_pairs else 1) + response * candidates
        return float(tokens * config.global_batch_size)

    def readings_by_input(self) -> list[tuple[str, float]]:
        return [(str(self.config.train), (self.total_steps + self.steps_ahead) / self.steps_per_epoch)]

    def batch_flag(self, tokens: int) -> str | None:
        size = math.ceil(self.config.global_batch_size * tokens / self.step_tokens)
        return f"--global-batch-size {size}" if size <= self.counts["train"] else None

    @property
    def _model_text(self) -> str:
        return f"{self.head_config} from {self.config.init}, with objective={self.config.objective}"

    @property
    def _data_text(self) -> str:
        return f"{self.counts['train']:,} training and {self.counts['valid']:,} validation examples"

    def describe(self) -> tuple[ModelShape, list[tuple[str, object]]]:
        from finetune.training.starting_model import shape_of

        config = self.config
        shape = shape_of(self.head_config, open_source(str(config.init)).tower_config(), config)
        return shape, [("model", self._model_text), ("data", f"{self._data_text}; {config.global_batch_size} a step")]

    def prepare(self, run: RunFolder) -> None:
        from finetune.training.starting_model import DESIGN_FILE, calibrated_scale, read_configs, write_configs

        config, design, start = self.config, self.head_config, open_source(str(self.config.init))
        stored = read_configs(run.model_config)[0] if run.model_config.exists() else None
        if stored:  # It goes on with the scale and the prompts' tokens that it began with.
            text_format = replace(design.text_format, prompts=stored.text_format.prompts)
            design = replace(stored, text_format=text_format)
        tokenizer = TextTokenizer.read(run.model_config) if stored else start.tokenizer
        if cached_counts(run.cache) is None:
            data = self.just_read.pop() if self.just_read else self.objective.split(TrainingFile.read(config), config)
            if not config.valid:
                with run.recording(run.held_out):
                    data.write_held_out(run.held_out)
            data.save(run.cache, design.text_format, tokenizer, bool(self.total_steps))
        if self.lineage and not (run.path / HELD_OUT_SCORES).exists():
            self._copy_held_out_scores(run)
        run.update(matches_questions=self.objective.matches_questions)
        if stored is None:
            if unused := unused_parts(start, design):
                warn(f"Of {config.init}, this run does not use {'; '.join(unused)}.")
            scale = config.output_scale or design.head.output_scale
            scale = scale or calibrated_scale(start, design, *cached_training(run.cache))
            with run.recording(run.model_config):
                write_configs(run.model_config, replace(design, output_scale=scale), start, config)
            log(f"A {self._model_text}, outputs times {scale:g}; {self._data_text}.")
        elif self.lineage and design != stored:  # A branch may change the lengths.
            with run.recording(run.model_config / DESIGN_FILE):
                write_json(run.model_config / DESIGN_FILE, design.to_json())

    def _copy_held_out_scores(self, run: RunFolder) -> None:
        """A branch cannot measure again on rows that its parent has trained on."""
        parent = self.lineage[-1]
        scores, is_same = Path(parent["run"], HELD_OUT_SCORES), parent["inputs"] == self.inputs
        if is_same and scores.exists() and self.first_step >= (self.config.all_rows_from or math.inf):
            with replacing(run.path / HELD_OUT_SCORES) as tmp_path:
                copy_file(scores, tmp_path)

    def task(self, run: RunFolder, ranks: Ranks) -> Task:
        from finetune.training.task import FinetuneTask

        return FinetuneTask(
            self.config, run, ranks, self.example_offset, self.counts.get("held_out", 0), self.total_steps
        )

    @staticmethod
    def export(run: RunFolder, checkpoint: Path, out: Path) -> None:
        from finetune.export.checkpoint import export_ranker

        export_ranker(run, checkpoint, out)

    def final_report(self, run: RunFolder) -> None:
        from finetune.training.final_report import deliver

        with run.recording(run.report):
            deliver(self.config, run, is_trained=bool(run.description()["saved_step"]))
        if size := sum(path.stat().st_size for path in run.checkpoints.folder.glob("step-*/*.safetensors")):
            log(
                f"The model does not need the {format_bytes(size)} of checkpoints. Unless you will lengthen or branch "
                f"this run, free them with: rm -r -- {shlex.quote(str(run.checkpoints.folder))}"
            )
