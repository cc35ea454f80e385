"""A fine-tuning job: the settings resolved against the encoder and the task files, and checked."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.config import DEFAULT_INIT, FinetuneConfig
from finetune.data import TaskData, cached_counts, open_cached
from finetune.defaults import data_defaults, model_defaults
from finetune.formats import RANKER
from finetune.ranking.head_config import HeadConfig
from finetune.ranking.texts import TextFormat
from polyenc_core.console import log
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, fingerprint
from pretrain.engine.job import Job, ModelShape, Task
from pretrain.engine.recipes import Values, overlay, read_recipe
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.model_files import model_fingerprint, read_model_config, usable_positions
from shards.locating import locate_model
from shards.text.inputs import content_fingerprint, expand_inputs
from shards.text.opening import read_head
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks

RECIPES = Path(__file__).parent / "recipes"
_ARCHITECTURES = ("bi", "poly", "cross")
_CHARACTERS_PER_TOKEN = 4
# Planning must read the task files, and `prepare` need not read them again. A job goes to every rank, so it holds none.
_just_read: dict[str, TaskData] = {}


def given_values(recipe: str | None, flags: Values) -> Values:
    """A recipe's sections `bi`, `poly` and `cross` hold the keys of one architecture."""
    values = read_recipe(recipe, RECIPES)
    sections = {arch: values.pop(arch, None) or {} for arch in _ARCHITECTURES}
    for section in (values, *sections.values()):
        if not isinstance(section, dict):
            raise UserError(f"{recipe}: bi, poly and cross must each hold lines of `key: value`.")
        for key in section:
            FinetuneConfig.check_key(key, str(recipe))
    arch = flags.get("arch", values.get("arch", "poly"))
    if arch in ("bi", "cross") and "codes" in flags:
        raise UserError(f"--codes is for a poly-encoder, and --arch is {arch}. Drop one of them.")
    return overlay(overlay(values, sections.get(str(arch), {})), flags)


def _file_fingerprint(name: str) -> str:
    paths = expand_inputs([name])
    for path in paths:
        read_head(path)  # It explains a file that cannot be read.
    return fingerprint([content_fingerprint(path) for path in paths])


def _encoder_folder(init: str) -> tuple[Path, Json]:
    folder = locate_model(init)
    if RANKER.is_at(folder):
        raise UserError(
            f"--init {init} is fine-tuned already. To start from one of its towers, give {folder / 'context'}."
        )
    model = read_model_config(folder, init)
    if (
        model.get("is_encoder_decoder")
        or model.get("is_decoder")
        or any("CausalLM" in name or "LMHead" in name for name in model.get("architectures") or [])
    ):
        raise UserError(
            f"--init {init} is a {model.get('model_type')} that writes text. Choose an encoder, such as a BERT."
        )
    return folder, model


def _design(config: FinetuneConfig, tokenizer: TextTokenizer) -> HeadConfig:
    layout = TextFormat(tokenizer.special_tokens, config.max_context_tokens, config.max_candidate_tokens)
    heads = (config.arch, config.codes, config.code_kind, config.reduction, config.reduction_tokens)
    return HeadConfig(*heads, config.shared_tower, config.output_scale or 1.0, layout)


def _check_lengths(config: FinetuneConfig, design: HeadConfig, positions: int) -> None:
    if design.longest_text > positions:
        together = "together" if config.arch == "cross" else "each"
        special = design.text_format.special
        room = positions - (special.pair_specials if config.arch == "cross" else special.single_specials)
        raise UserError(
            f"--max-context-tokens {config.max_context_tokens} and "
            f"--max-candidate-tokens {config.max_candidate_tokens} "
            f"do not fit the {positions} positions of {config.init}. Lower them to {room} {together}."
        )


def plan_finetuning(values: Values, run: RunFolder) -> FinetuneJob:
    init = FinetuneConfig.build(values).init or DEFAULT_INIT
    files = {
        f"--{key}": _file_fingerprint(values[key])
        for key in ("train", "valid", "answers", "candidates")
        if values.get(key)
    }
    folder, model = _encoder_folder(init)
    inputs, tokenizer = {**files, "--init": model_fingerprint(folder)}, TextTokenizer.open(str(folder))
    chosen = {**overlay(run.inherited(FinetuneJob.kind, FinetuneConfig), values), "init": init}
    defaults = model_defaults(FinetuneConfig.build(chosen), folder, model, tokenizer.special_tokens)
    config = FinetuneConfig.build(overlay(defaults, chosen))
    design = _design(config, tokenizer)
    _check_lengths(config, design, usable_positions(model))

    # A run with other inputs or settings is refused later, so its counts do no harm here.
    counts = cached_counts(run.cache) if run.earlier() else None
    data = None
    if counts is None:
        data = TaskData.read(config)
        counts = data.counts()
    config = FinetuneConfig.build(overlay({**defaults, **data_defaults(config, counts["train"], chosen)}, chosen))
    if config.global_batch_size > counts["train"]:
        raise UserError(
            f"{config.train} gives {counts['train']:,} training examples, too few for a batch of "
            f"{config.global_batch_size}. Add examples, or lower --global-batch-size."
        )
    job = FinetuneJob(config, sorted(values), inputs, counts["train"] / config.global_batch_size, design, counts)
    _just_read.clear()
    if data:
        _just_read[job.identity] = data
    return job


@dataclass(frozen=True)
class FinetuneJob(Job):
    kind = "finetune"
    config: FinetuneConfig
    # Its scale is not yet calibrated.
    design: HeadConfig
    counts: Json

    @property
    def identity(self) -> str:
        return fingerprint([self.inputs, self.config.defining()])

    @property
    def step_tokens(self) -> float:
        config, counts = self.config, self.counts
        context = min(config.max_context_tokens, counts["context_characters"] / _CHARACTERS_PER_TOKEN)
        response = min(config.max_candidate_tokens, counts["response_characters"] / _CHARACTERS_PER_TOKEN)
        negatives = (
            counts["negatives"] if config.hard_negatives is None else min(counts["negatives"], config.hard_negatives)
        )
        tokens = context + response * (1 + negatives)
        if config.arch == "cross":
            tokens = (context + response) * (1 + (negatives or config.drawn_negatives))
        return float(tokens * config.global_batch_size)

    def epochs_by_input(self) -> list[tuple[str, float]]:
        return [(str(self.config.train), self.total_steps / self.steps_per_epoch)]

    def batch_flag(self, tokens: int) -> str | None:
        size = math.ceil(self.config.global_batch_size * tokens / self.step_tokens)
        return f"--global-batch-size {size}" if size <= self.counts["train"] else None

    def describe(self) -> tuple[ModelShape, list[tuple[str, object]]]:
        from finetune.training.starting_model import shape_of, tower_config

        config, counts = self.config, self.counts
        rows: list[tuple[str, object]] = [
            ("model", f"{self.design}, from {config.init}"),
            (
                "data",
                f"{counts['train']:,} training and {counts['valid']:,} validation examples; "
                f"{config.global_batch_size} a step",
            ),
        ]
        return shape_of(self.design, tower_config(locate_model(str(config.init)), config), config), rows

    def prepare(self, run: RunFolder) -> None:
        from finetune.training.starting_model import calibrated_scale, starting_tower, tower_config, write_model_config

        config, design, folder = self.config, self.design, locate_model(str(self.config.init))
        tokenizer = TextTokenizer.read(run.blueprint) if run.blueprint.exists() else TextTokenizer.open(str(folder))
        if cached_counts(run.cache) is None:
            data = _just_read.pop(self.identity, None) or TaskData.read(config)
            if not config.valid:
                data.write_held_out(run.held_out)
            data.save(run.cache, design.text_format, tokenizer)
        if not run.blueprint.exists():
            tower = tower_config(folder, config)
            scale = config.output_scale or calibrated_scale(
                design, starting_tower(str(config.init), tower_config(folder, config)), *open_cached(run.cache, "train")
            )
            write_model_config(run.blueprint, dataclasses.replace(design, output_scale=scale), tower, tokenizer)
            log(
                f"A {design} from {config.init}, outputs times {scale:g}; "
                f"{self.counts['train']:,} training and {self.counts['valid']:,} validation examples."
            )

    def task(self, run: RunFolder, ranks: Ranks) -> Task:
        from finetune.training.task import FinetuneTask

        return FinetuneTask(self.config, run, ranks)

    @staticmethod
    def export(run: RunFolder, checkpoint: Path, out: Path) -> None:
        from finetune.training.export import export_ranker

        export_ranker(run, checkpoint, out)

    def conclude(self, run: RunFolder) -> None:
        from finetune.training.final_report import compare_with_baselines

        compare_with_baselines(self.config, run)
