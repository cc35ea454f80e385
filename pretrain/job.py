"""A pre-training job: the settings resolved against the shards, and checked."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, write_json
from polyenc_core.urls import redact
from pretrain.architecture import ARCHITECTURE_KEYS, check_architecture, new_model_config
from pretrain.config import RULES, SIZES, Facts, PretrainConfig, open_sets
from pretrain.engine.job import Job, ModelShape, Task
from pretrain.engine.recipes import Values, overlay, read_sections, resolve
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.encoders import pretraining_for
from pretrain.model.locating import locate_model
from pretrain.model.model_files import TEXT_LENGTH_FILE, model_fingerprint, read_model_config, usable_positions
from pretrain.objectives import in_every_pass, splits_pairs
from shards.shard_set import ShardSet
from shards.stream.batches import Cursor, tokens_per_step
from shards.stream.masking import word_boundaries
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks

RECIPES = Path(__file__).parent / "recipes"
_FEW_NEGATIVES = 32


class Probe(Protocol):
    """`--probe`. Ranking is fine-tuning's, so the command hands it in. It is made without torch, and sent to ranks."""

    def start(self, model_config: Path, ranks: Ranks) -> Callable[[Any, int], dict[str, float]]:
        """Gives a function from the encoder and the micro-batch's tokens to named metrics. All ranks call both."""


def given_values(recipe: str | None, flags: Values) -> Values:
    """A recipe's section with the name of a size, such as `tiny`, applies only to a model of that size from scratch."""
    values, sections = read_sections(recipe, RECIPES, PretrainConfig, SIZES)
    if flags.get("init"):
        values = {key: value for key, value in values.items() if key not in ARCHITECTURE_KEYS}
    elif not values.get("init"):
        size = flags.get("size", values.get("size"))
        values = overlay(values, sections.get("base" if size in (None, "auto") else str(size), {}))
    return overlay(values, flags)


def _check_tokenizers(sets: list[ShardSet], init: str | None) -> None:
    for shard_set in sets:
        if shard_set.tokenizer.fingerprint != sets[0].tokenizer.fingerprint:
            raise _other_tokenizer(shard_set, sets[0].location)
    if init and TextTokenizer.open(locate_model(init)).fingerprint != sets[0].tokenizer.fingerprint:
        raise _other_tokenizer(sets[0], init)


def _other_tokenizer(shard_set: ShardSet, wanted: str) -> UserError:
    names = [item["name"] for item in shard_set.manifest["inputs"]]
    inputs = shlex.join(names) if len(names) <= 3 else "INPUT..."
    return UserError(
        f"{shard_set.location} was made with another tokenizer than that of {wanted}, so its ids mean other words. "
        f"Make it again from its inputs:\n  polyenc shard {inputs} --tokenizer {shlex.quote(wanted)} --out NEW_SHARDS"
    )


def _check_positions(sets: list[ShardSet], model: Json, name: str) -> None:
    if (longest := max(shard_set.max_tokens for shard_set in sets)) > (positions := usable_positions(model)):
        raise UserError(
            f"The shards hold pairs of {longest} tokens, and {name} has {positions} positions. "
            f"Shard with --max-tokens {positions}."
        )


def plan_pretraining(values: Values, run: RunFolder, read_probe: Callable[[str], Probe] | None = None) -> PretrainJob:
    given = PretrainConfig.build(values)
    sets = open_sets(given)
    for shard_set in sets:
        shard_set.check_present()
    inputs = {f"--data set {number}": shard_set.fingerprint for number, shard_set in enumerate(sets, 1)}
    if given.init:
        folder = locate_model(given.init)
        model = read_model_config(folder, given.init)
        pretraining_for(model)  # Refuses a model that cannot be continued.
        check_architecture(given, model)
        _check_positions(sets, model, given.init)
        inputs["--init"] = model_fingerprint(folder)
    else:
        model = new_model_config(given, sets)
    if run.earlier() is None:  # A run's inputs cannot change, and were compared when it began.
        _check_tokenizers(sets, given.init)
    tokens = [shard_set.manifest["train"]["tokens"] for shard_set in sets]
    longest = max(shard_set.max_tokens for shard_set in sets)
    stored = run.inherited(PretrainJob.kind, PretrainConfig)
    facts = Facts(sum(tokens), longest, model.get("hidden_size", 768), "next" in pretraining_for(model).heads)
    config, sources = resolve(PretrainConfig, values, stored, RULES, facts)
    in_every_pass(config.objectives, pretraining_for(model).heads)  # Refuses an objective without its head.
    if config.mask_whole_words:
        word_boundaries(sets[0].tokenizer)  # Refuses a tokenizer that does not mark its words.
    if config.global_batch_tokens < longest:
        raise UserError(
            f"--global-batch-tokens {config.global_batch_tokens} is less than one pair, which may have {longest}. "
            "Raise it."
        )
    probe = read_probe(config.probe) if config.probe and read_probe else None
    return PretrainJob(config, sources, inputs, sum(tokens) / config.global_batch_tokens, tokens, probe)


def _set_names(inputs: dict[str, str]) -> list[tuple[str, int]]:
    """Each set's fingerprint, and how often it has come before in the list."""
    prints = [value for name, value in inputs.items() if name.startswith("--data")]
    return [(value, prints[:index].count(value)) for index, value in enumerate(prints)]


def _taken_by(name: tuple[str, int], size: int, ancestor: Json) -> Fraction:
    """A set's tokens in one of an ancestor's steps."""
    names, settings = _set_names(ancestor["inputs"]), ancestor["settings"]
    batch, weights = settings["global_batch_tokens"], settings["weights"]
    if name not in names:
        return Fraction(0)
    if weights:
        return Fraction(batch * Fraction(weights[names.index(name)]) / sum(map(Fraction, weights)))
    # Its other sets may be gone, but its epoch tells their size.
    return Fraction(batch * size, round(ancestor["steps_per_epoch"] * batch))


@dataclass(frozen=True)
class PretrainJob(Job):
    kind = "pretrain"
    model_keys = (*ARCHITECTURE_KEYS, "optimizer")
    config: PretrainConfig
    # The training tokens of each set.
    set_tokens: list[int]
    probe: Probe | None

    @property
    def step_tokens(self) -> float:
        return self.config.global_batch_tokens

    @cached_property
    def cursors(self) -> list[Cursor]:
        """Where the job stands in each shard set. A branch continues every set that an ancestor has read."""
        step_tokens = tokens_per_step(self.config.global_batch_tokens, self.config.weights, self.set_tokens)
        cursors, sets = [], zip(_set_names(self.inputs), self.set_tokens, step_tokens, strict=True)
        for number, (name, size, tokens) in enumerate(sets):
            taken_by = partial(_taken_by, name, size)
            offset = self.data_offset(tokens, taken_by)
            if first := next((ancestor for ancestor in self.lineage if taken_by(ancestor)), None):
                cursors.append(Cursor(offset, _set_names(first["inputs"]).index(name), taken_by(first)))
            else:
                cursors.append(Cursor(offset, number, tokens))
        return cursors

    @property
    def steps_ahead(self) -> float:
        return float(sum(cursor.offset for cursor in self.cursors) / self.config.global_batch_tokens)

    @property
    def _batch_fractions(self) -> list[float]:
        weights = self.config.weights or self.set_tokens
        return [weight / sum(weights) for weight in weights]

    def epochs_by_input(self) -> list[tuple[str, float]]:
        sets = zip(map(redact, self.config.data), self.cursors, self._batch_fractions, self.set_tokens, strict=True)
        total = self.total_steps * self.step_tokens
        return [(name, (cursor.offset + total * fraction) / tokens) for name, cursor, fraction, tokens in sets]

    def batch_flag(self, tokens: int) -> str:
        return f"--global-batch-tokens {tokens}"

    def _warn_of_mismatches(self, sets: list[ShardSet]) -> None:
        config = self.config
        if config.data_kind and all(shard_set.kind != config.data_kind for shard_set in sets):
            names = ", ".join(shard_set.location for shard_set in sets)
            warn(f"The recipe is meant for {config.data_kind}, and {names} holds {sets[0].kind}.")
        pair_counts = (shard_set.manifest["train"]["pairs"] for shard_set in sets)
        by_set = zip(self._batch_fractions, pair_counts, self.set_tokens, strict=True)
        pairs = self.step_tokens * sum(fraction * count / tokens for fraction, count, tokens in by_set)
        if splits_pairs(config.objectives) and pairs < _FEW_NEGATIVES:
            warn(
                f"A step has only about {pairs:.0f} pairs, which are each other's negatives. Raise "
                "--global-batch-tokens, or shard with a lower --max-tokens, such as 64."
            )
        if self.total_steps < config.warmup_steps:
            warn(
                f"The run ends at step {self.total_steps:,}, inside its warm-up of {config.warmup_steps:,} "
                "steps. --set warmup_steps=N changes that."
            )

    def describe(self) -> tuple[ModelShape, list[tuple[str, object]]]:
        from pretrain.pretraining_model import shape_of
        from pretrain.starting_model import model_config_of

        sets = open_sets(self.config)
        self._warn_of_mismatches(sets)
        rows: list[tuple[str, object]] = []
        for shard_set, fraction, (_, epochs) in zip(sets, self._batch_fractions, self.epochs_by_input(), strict=True):
            train = shard_set.manifest["train"]
            size = f"{train['pairs']:,} pairs, {train['tokens']:,} tokens"
            rows.append(("data", f"{shard_set.location}: {size}; {fraction:.0%} of each batch, {epochs:,.2f} epochs"))
        return shape_of(model_config_of(self.config, sets), self.config, sets), rows

    def check_parent(self, parent: RunFolder) -> None:
        sets = open_sets(self.config)
        if sets[0].tokenizer.fingerprint != TextTokenizer.read(parent.model_config).fingerprint:
            raise _other_tokenizer(sets[0], str(parent.model_config))
        _check_positions(sets, json.loads((parent.model_config / "config.json").read_bytes()), str(parent.path))

    def prepare(self, run: RunFolder) -> None:
        from pretrain.starting_model import write_model_config

        sets = open_sets(self.config)
        self._warn_of_mismatches(sets)
        if not run.model_config.exists():
            with run.recording(run.model_config):
                write_model_config(run.model_config, self.config, sets)
        # A branch has the files of its parent, which may have had other objectives.
        if splits_pairs(self.config.objectives) and not (length := run.model_config / TEXT_LENGTH_FILE).exists():
            with run.recording(length):
                write_json(length, {"max_seq_length": max(shard_set.max_tokens for shard_set in sets)})
        run.update(contrastive=splits_pairs(self.config.objectives))

    def task(self, run: RunFolder, ranks: Ranks) -> Task:
        from pretrain.task import PretrainTask

        probe = self.probe.start(run.model_config, ranks) if self.probe else None
        return PretrainTask(self.config, run, ranks, self.total_steps, probe, self.cursors)

    @staticmethod
    def export(run: RunFolder, checkpoint: Path, out: Path) -> None:
        from pretrain.export import export_encoder

        export_encoder(run, checkpoint, out)
