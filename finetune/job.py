"""A fine-tuning job: the settings resolved against the encoder and the task files, and checked."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.config import DATA_RULES, ENCODER_RULES, Facts, FinetuneConfig
from finetune.data.shape import TaskShape
from finetune.data.splitting import TaskData, TrainingFile, cached_counts, open_cached
from finetune.faq import check_faq, implied_values
from finetune.model.head_config import HeadConfig
from finetune.model.heads import HEADS
from finetune.sources.source import contrastive_pretraining, encoder_width
from finetune.starting_point import FROM_INIT, StartingPoint
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import content_fingerprint, fingerprint
from polyenc_core.storage import Json, copy_file, replacing, write_json
from pretrain.engine.job import Job, ModelShape, Task
from pretrain.engine.recipes import RULE, STORED, Values, overlay, read_sections, resolve
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.model_files import check_vocabulary, usable_positions
from shards.text.inputs import expand_inputs
from shards.text.opening import read_head
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks

RECIPES = Path(__file__).parent / "recipes"
_CHARACTERS_PER_TOKEN = 4
# Planning must read the task files, and `prepare` need not read them again. A job goes to every rank, so it holds none.
_just_read: dict[str, TaskData] = {}


def given_values(recipe: str | None, flags: Values) -> Values:
    """A recipe's section with the name of a head, such as `poly`, applies only with that --arch."""
    values, sections = read_sections(recipe, RECIPES, FinetuneConfig, HEADS)
    arch = str(flags.get("arch", values.get("arch", FinetuneConfig.model_fields["arch"].default)))
    if "codes" in flags and arch in HEADS and not HEADS[arch].uses_codes:
        raise UserError(f"--codes is for a poly-encoder, and --arch is {arch}. Drop one of them.")
    if arch in HEADS and (key := "reduction" if HEADS[arch].per_token else "token_width") in flags:
        raise UserError(f"--arch {arch} has no use for {key}. Drop one of them.")
    if recipe:  # It says what to train.
        values.setdefault("faq", False)
    return overlay(overlay(values, sections.get(arch, {})), flags)


def _file_fingerprint(name: str) -> str:
    paths = expand_inputs([name])
    for path in paths:
        read_head(path)  # It explains a file that cannot be read.
    return fingerprint([content_fingerprint(path) for path in paths])


def plan_finetuning(values: Values, run: RunFolder) -> FinetuneJob:
    given = FinetuneConfig.build(values)
    files = {
        f"--{key}": _file_fingerprint(values[key])
        for key in ("train", "valid", "answers", "candidates")
        if values.get(key)
    }
    start = StartingPoint.open(str(given.init))
    start.check_outside(run.path)
    inputs, tokenizer = {**files, "--init": start.fingerprint()}, start.tokenizer()
    resumed, special = run.inherited(FinetuneJob.kind, FinetuneConfig), tokenizer.special_tokens
    if not resumed:
        check_vocabulary(start.encoder, tokenizer.size, start.name)
    # A run with other inputs or settings is refused later, so its counts do no harm here.
    counts = cached_counts(run.cache) if run.earlier() else None
    read = None if counts else TrainingFile.read(FinetuneConfig.build(overlay(resumed, values)))
    shape = read.shape if read else TaskShape(**(counts or {}).get("shape", {}))
    implied = implied_values(given, start, shape)
    stored = {**start.own_values(given), **implied, **resumed}
    positions, reads_pairs = (
        usable_positions(start.encoder),
        FinetuneConfig.build({**stored, **values}).head.reads_pairs,
    )
    specials = special.pair_specials if reads_pairs else special.single_specials
    facts = Facts(
        width=encoder_width(start.encoder),
        text_tokens=start.text_tokens({**stored, **values}, tokenizer, specials),
        parts=start.parts,
        contrastive=contrastive_pretraining(start.folder),
        shape=shape,
    )
    config, _ = resolve(FinetuneConfig, values, stored, ENCODER_RULES, facts)
    check_faq(config, shape)
    head_config = start.head_config(config, tokenizer)
    if head_config.longest_text > positions:
        raise UserError(
            f"--max-context-tokens {config.max_context_tokens} and "
            f"--max-candidate-tokens {config.max_candidate_tokens} do not fit the {positions} positions of "
            f"{config.init}. Lower them to {facts.text_tokens} {'together' if reads_pairs else 'each'}."
        )

    data = TaskData.split(read, config) if read else None
    counts = data.counts() if data else dict(counts or {})
    facts = dataclasses.replace(facts, examples=counts["train"])
    config, sources = resolve(FinetuneConfig, values, stored, ENCODER_RULES | DATA_RULES, facts)
    for key in stored.keys() - resumed.keys():
        if sources[key] == STORED:
            sources[key] = RULE if key in implied else FROM_INIT
    if config.global_batch_size > counts["train"]:
        raise UserError(
            f"{config.train} gives {counts['train']:,} training examples, too few for a batch of "
            f"{config.global_batch_size}. Add examples, or lower --global-batch-size."
        )
    if config.global_batch_size == 1 and not reads_pairs and (config.hard_negatives == 0 or not counts["negatives"]):
        cause = "hard_negatives is 0" if counts["negatives"] else f"{config.train} supplies none"
        raise UserError(f"A batch of one example has no negatives to learn from: {cause}. Raise --global-batch-size.")
    job = FinetuneJob(config, sources, inputs, counts["train"] / config.global_batch_size, head_config, counts)
    _just_read.clear()
    if data:
        _just_read[job.identity] = data
    return job


@dataclass(frozen=True)
class FinetuneJob(Job):
    kind = "finetune"
    model_keys = (
        "arch", "codes", "code_kind", "code_range", "reduction", "reduction_tokens", "shared_tower", "output_scale",
        "keep_head", "keep_modules", "normalize", "context_prompt", "candidate_prompt",
        "freeze_embeddings", "token_width", "top_layers", "optimizer", "faq",
    )  # fmt: skip
    config: FinetuneConfig
    # Its scale is not yet calibrated.
    head_config: HeadConfig
    counts: Json

    @property
    def identity(self) -> str:
        return fingerprint([self.inputs, self.config.defining()])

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
        negatives = (
            counts["negatives"] if config.hard_negatives is None else min(counts["negatives"], config.hard_negatives)
        )
        tokens = context + response * (1 + negatives)
        if config.head.reads_pairs:
            tokens = (context + response) * (1 + (negatives or config.drawn_negatives))
        return float(tokens * config.global_batch_size)

    def epochs_by_input(self) -> list[tuple[str, float]]:
        return [(str(self.config.train), (self.total_steps + self.steps_ahead) / self.steps_per_epoch)]

    def batch_flag(self, tokens: int) -> str | None:
        size = math.ceil(self.config.global_batch_size * tokens / self.step_tokens)
        return f"--global-batch-size {size}" if size <= self.counts["train"] else None

    def describe(self) -> tuple[ModelShape, list[tuple[str, object]]]:
        from finetune.training.starting_model import shape_of, tower_config

        config, counts = self.config, self.counts
        rows: list[tuple[str, object]] = [
            ("model", f"{self.head_config}, from {config.init}"),
            (
                "data",
                f"{counts['train']:,} training and {counts['valid']:,} validation examples; "
                f"{config.global_batch_size} a step",
            ),
        ]
        return shape_of(self.head_config, tower_config(config), config), rows

    def prepare(self, run: RunFolder) -> None:
        from finetune.training.starting_model import (
            HEAD_CONFIG_FILE,
            calibrated_scale,
            read_configs,
            tower_config,
            write_configs,
        )

        config, head_config, start = self.config, self.head_config, StartingPoint.open(str(self.config.init))
        tokenizer = TextTokenizer.read(run.model_config) if run.model_config.exists() else start.tokenizer()
        if cached_counts(run.cache) is None:
            data = _just_read.pop(self.identity, None) or TaskData.read(config)
            if not config.valid:
                with run.recording(run.held_out):
                    data.write_held_out(run.held_out)
            data.save(run.cache, head_config.text_format, tokenizer)
        if self.lineage and not run.held_out_scores.exists():
            self._copy_held_out_scores(run)
        if run.model_config.exists():
            stored = read_configs(run.model_config)[0]
            if self.lineage and stored.text_format != head_config.text_format:  # A branch may change the lengths.
                own = dataclasses.replace(head_config, output_scale=stored.output_scale)
                with run.recording(run.model_config / HEAD_CONFIG_FILE):
                    write_json(run.model_config / HEAD_CONFIG_FILE, own.to_json())
        else:
            if unused := start.unused_parts(head_config):
                warn(f"Of {config.init}, this run does not use {'; '.join(unused)}.")
            tower = tower_config(config)
            scale = config.output_scale or calibrated_scale(head_config, config, *open_cached(run.cache, "train"))
            with run.recording(run.model_config):
                write_configs(run.model_config, dataclasses.replace(head_config, output_scale=scale), tower, tokenizer)
            log(
                f"A {head_config} from {config.init}, outputs times {scale:g}; "
                f"{self.counts['train']:,} training and {self.counts['valid']:,} validation examples."
            )
            if config.faq:
                log(f"{config.train} is a sheet of questions and answers, so its questions train against each other.")

    def _copy_held_out_scores(self, run: RunFolder) -> None:
        """A branch cannot measure again on rows that its parent has trained on."""
        parent = self.lineage[-1]
        scores, is_same = RunFolder(Path(parent["run"])).held_out_scores, parent["inputs"] == self.inputs
        if is_same and scores.exists() and self.first_step >= (self.config.all_rows_from or math.inf):
            with replacing(run.held_out_scores) as tmp_path:
                copy_file(scores, tmp_path)

    def task(self, run: RunFolder, ranks: Ranks) -> Task:
        from finetune.training.task import FinetuneTask

        return FinetuneTask(self.config, run, ranks, self.example_offset, self.counts.get("held_out", 0))

    @staticmethod
    def export(run: RunFolder, checkpoint: Path, out: Path) -> None:
        from finetune.export.checkpoint import export_ranker

        export_ranker(run, checkpoint, out)

    def final_report(self, run: RunFolder) -> None:
        from finetune.training.final_report import report_and_calibrate

        with run.recording(run.report):
            report_and_calibrate(self.config, run)
