"""A pre-training job: the settings resolved against the shards, and checked."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from polyenc_core.console import show_table, warn
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from polyenc_core.storage import Json
from polyenc_core.urls import redact
from pretrain.architecture import ARCHITECTURE_KEYS, check_architecture, check_context, new_model_config
from pretrain.config import SIZES, PretrainConfig, longest_pair, open_sets, set_weights, takes_turns
from pretrain.engine.job import Job, ModelShape, Task
from pretrain.engine.recipes import Values, overlay, read_sections, resolve
from pretrain.engine.saving.run_folder import RunFolder, read_log
from pretrain.model.encoders import pretraining_for
from pretrain.model.locating import locate_model
from pretrain.model.model_files import model_fingerprint, read_json, read_model_config, usable_positions
from pretrain.model.start_files import module_folders
from pretrain.names import curve_names, probe_key, public_name
from pretrain.objectives import in_every_pass, splits_pairs, was_contrastive
from pretrain.rules import RULES, Facts
from shards.shard_set import ShardSet
from shards.stream.batches import Cursor, steps_by_set, tokens_per_step
from shards.stream.masking import word_boundaries
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks

RECIPES = Path(__file__).parent / "recipes"
_FEW_NEGATIVES, _SAMPLED_BLOCKS = 32, 8


class Probe(Protocol):
    """`--probe`. Ranking is fine-tuning's, so the command hands it in. It is made without torch, and sent to ranks."""

    @property
    def fingerprint(self) -> str: ...

    def start(self, model_config: Path, init: str | None, ranks: Ranks) -> Callable[[Any, int], dict[str, float]]:
        """Gives a function from the encoder and the micro-batch's tokens to named metrics. All ranks call both."""


def given_values(recipe: str | None, flags: Values) -> Values:
    """A recipe's section with the name of a size, such as `tiny`, applies only to a model of that size from scratch."""
    values, sections = read_sections(recipe, RECIPES, PretrainConfig, SIZES)
    if flags.get("init"):
        values = {key: value for key, value in values.items() if key not in (*ARCHITECTURE_KEYS, "positions")}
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


def _check_held_out(held_out: list[ShardSet], model: Json, trained_on: Collection[str]) -> None:
    for shard_set in held_out:
        if not shard_set.manifest["valid"]["pairs"] and shard_set.fingerprint in trained_on:
            raise UserError(
                f"--valid {shard_set.location} has no held-out part, and is trained on. Leave it out of --valid."
            )
        if shard_set.max_tokens > (positions := usable_positions(model)) and not pretraining_for(model).with_rope_base:
            raise UserError(
                f"--valid {shard_set.location} has longer pairs than the model's {positions} positions. "
                f"Shard it with --max-tokens {positions}."
            )


def plan_pretraining(values: Values, run: RunFolder, read_probe: Callable[[str], Probe] | None = None) -> PretrainJob:
    given, stored = PretrainConfig.build(values), run.inherited(PretrainJob.kind, PretrainConfig)
    sets, held_out, inputs = open_sets(given), open_sets(given, given.valid), {}
    for flag, listed in (("--data", sets), ("--valid", held_out)):
        for number, shard_set in enumerate(listed, 1):
            shard_set.check_present()
            inputs[f"{flag} set {number}"] = shard_set.fingerprint
    if folder := given.init and locate_model(given.init):
        model = read_model_config(folder, str(given.init))
        pretraining_for(model)  # Refuses a model that cannot be continued.
        check_architecture(given, model)
        inputs["--init"] = model_fingerprint(folder)
    else:
        # The other rules need the model, and so its encoder comes first.
        chosen, _ = resolve(PretrainConfig, values, stored, {"encoder": RULES["encoder"]}, None)
        model = new_model_config(chosen, sets + held_out)
    check_context(given, model, longest := longest_pair(sets), given.init or "the model")
    _check_held_out(held_out, model, [shard_set.fingerprint for shard_set in sets])
    if run.earlier() is None:  # A run's inputs cannot change, and were compared when it began.
        _check_tokenizers(sets + held_out, given.init)
    tokens, texts = [s.manifest["train"]["tokens"] for s in sets], [s.text_tokens for s in sets]
    heads = pretraining_for(model).heads
    short = [shard_set.manifest["train"] for shard_set in sets if not shard_set.manifest["settings"].get("long_texts")]
    facts = Facts(
        sum(tokens),
        sum(texts),
        mean_pair=max((train["tokens"] / train["pairs"] for train in short), default=0),
        longest_pair=longest,
        only_long_texts=not short,
        width=model.get("hidden_size", 768),
        predicts_next="next" in heads,
        is_sentence_encoder=bool(folder and module_folders(folder)),
        was_contrastive=bool(folder and was_contrastive(read_json(folder / "polyenc.json"))),
    )
    config, sources = resolve(PretrainConfig, values, stored, RULES, facts)
    in_every_pass(config.objectives, heads)  # Refuses an objective without its head.
    if config.mask_whole_words:
        word_boundaries(sets[0].tokenizer)  # Refuses a tokenizer that does not mark its words.
    if config.global_batch_tokens < longest:
        raise UserError(
            f"--global-batch-tokens {config.global_batch_tokens} is less than one pair, which may have {longest}. "
            "Raise it."
        )
    probes = dict(zip(curve_names(config.probe), map(read_probe, config.probe), strict=True)) if read_probe else {}
    steps_per_epoch = sum(tokens) / config.global_batch_tokens
    return PretrainJob(config, sources, inputs, steps_per_epoch, tokens, texts, set_weights(config, sets), probes)


def _set_names(inputs: dict[str, str]) -> list[tuple[str, int]]:
    """Each set's fingerprint, and how often it has come before in the list."""
    prints = [value for name, value in inputs.items() if name.startswith("--data")]
    return [(value, prints[:index].count(value)) for index, value in enumerate(prints)]


def _taken_by(name: tuple[str, int], size: int, ancestor: Json) -> Fraction:
    """A set's tokens in one of an ancestor's steps."""
    names, settings = _set_names(ancestor["inputs"]), ancestor["settings"]
    batch, weights = settings["global_batch_tokens"], (ancestor.get("stage") or settings)["weights"]
    if name not in names:
        return Fraction(0)
    if weights:
        return Fraction(batch * Fraction(weights[names.index(name)]) / sum(map(Fraction, weights)))
    # Its other sets may be gone, but its epoch tells their size.
    return Fraction(batch * size, round(ancestor["steps_per_epoch"] * batch))


def _lead(name: tuple[str, int], step: int, inputs: dict[str, str], settings: Json, weights: list[float]) -> Fraction:
    """The tokens by which a set is ahead of its average pace at this step, where sets take turns."""
    if not takes_turns(settings) or name not in (names := _set_names(inputs)):
        return Fraction(0)
    number, batch = names.index(name), int(settings["global_batch_tokens"])
    return batch * (
        steps_by_set(step, weights)[number] - step * Fraction(weights[number]) / sum(map(Fraction, weights))
    )


def _turn_offset(
    name: tuple[str, int], start: int, inputs: dict[str, str], settings: Json, weights: list[float]
) -> Fraction:
    """For a run that begins after step `start`. --skip-steps passes the very batches that those steps would take."""
    lead = partial(_lead, name, inputs=inputs, settings=settings, weights=weights)
    skipped = lead(start + settings.get("skip_steps", 0)) - lead(start)
    return skipped - lead(start)


def _token_entropy(sets: list[ShardSet], fractions: list[float]) -> float:
    """The loss of guessing each token by its frequency, from a few blocks of each set."""
    chances = np.zeros(sets[0].tokenizer.size)
    for shard_set, fraction in zip(sets, fractions, strict=True):
        blocks = range(min(_SAMPLED_BLOCKS, sum(shard.block_count for shard in shard_set.splits["train"].shards)))
        tokens = np.concatenate([shard_set.read_block("train", number).tokens for number in blocks])
        chances += fraction * np.bincount(tokens, minlength=len(chances)) / len(tokens)
    return float(-(chances * np.log(np.maximum(chances, 1e-30))).sum())


@dataclass(frozen=True)
class PretrainJob(Job):
    kind = "pretrain"
    model_keys = (*ARCHITECTURE_KEYS, "optimizer")
    config: PretrainConfig
    # The training tokens of each set: of its pairs, and of its text without repeats.
    set_tokens: list[int]
    text_tokens: list[int]
    weights: list[float]
    probes: dict[str, Probe]

    @property
    def validated_on(self) -> dict[str, str]:
        return super().validated_on | {"probe": fingerprint([probe.fingerprint for probe in self.probes.values()])}

    @property
    def step_tokens(self) -> float:
        return self.config.global_batch_tokens

    @cached_property
    def cursors(self) -> list[Cursor]:
        """Where the job stands in each shard set. A branch continues every set that an ancestor has read."""
        step_tokens = tokens_per_step(self.config.global_batch_tokens, self.weights, self.set_tokens)
        cursors, sets = [], zip(_set_names(self.inputs), self.set_tokens, step_tokens, strict=True)
        for number, (name, size, tokens) in enumerate(sets):
            taken_by = partial(_taken_by, name, size)
            offset, start = self.data_offset(tokens, taken_by), 0
            for ancestor in self.lineage:
                its = ancestor["inputs"], ancestor["settings"], (ancestor.get("stage") or {}).get("weights", [])
                offset += _turn_offset(name, start, *its) + _lead(name, ancestor["step"], *its)
                start = ancestor["step"]
            offset += _turn_offset(name, start, self.inputs, vars(self.config), self.weights)
            if first := next((ancestor for ancestor in self.lineage if taken_by(ancestor)), None):
                place, tokens, settings = _set_names(first["inputs"]).index(name), taken_by(first), first["settings"]
            else:
                place, settings = number, vars(self.config)
            cursors.append(Cursor(offset, place, settings["global_batch_tokens"] if takes_turns(settings) else tokens))
        return cursors

    @property
    def steps_ahead(self) -> float:
        return float(sum(cursor.offset for cursor in self.cursors) / self.config.global_batch_tokens)

    @property
    def _batch_fractions(self) -> list[float]:
        weights = self.weights or self.set_tokens
        return [weight / sum(weights) for weight in weights]

    def _epochs(self, step: int) -> list[float]:
        leads = (_lead(name, step, self.inputs, vars(self.config), self.weights) for name in _set_names(self.inputs))
        sets = zip(self.cursors, leads, self._batch_fractions, self.set_tokens, strict=True)
        return [(cursor.offset + lead + step * self.step_tokens * part) / size for cursor, lead, part, size in sets]

    def position(self, step: int) -> dict[str, float]:
        by_set = zip(curve_names(self.config.data), self._epochs(step), strict=True)
        return super().position(step) | {f"epoch/{name}": epochs for name, epochs in by_set}

    def readings_by_input(self) -> list[tuple[str, float]]:
        sets = zip(self.config.data, self._epochs(self.total_steps), self.set_tokens, self.text_tokens, strict=True)
        return [(redact(name), epochs * tokens / text_tokens) for name, epochs, tokens, text_tokens in sets]

    def batch_flag(self, tokens: int) -> str:
        return f"--global-batch-tokens {tokens}"

    def _warn_of_mismatches(self, sets: list[ShardSet]) -> None:
        config = self.config
        if config.data_kind and all(shard_set.kind != config.data_kind for shard_set in sets):
            names = ", ".join(shard_set.location for shard_set in sets)
            warn(f"The recipe is meant for {config.data_kind}, and {names} holds {sets[0].kind}.")
        by_set = [self.step_tokens * s.manifest["train"]["pairs"] / s.manifest["train"]["tokens"] for s in sets]
        pairs = min(by_set) if config.one_set else np.dot(by_set, self._batch_fractions)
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
        by_set = zip(sets, self._batch_fractions, self._epochs(self.total_steps), self.readings_by_input(), strict=True)
        for shard_set, fraction, epochs, (name, readings) in by_set:
            train = shard_set.manifest["train"]
            size = f"{train['pairs']:,} pairs, {train['tokens']:,} tokens from {shard_set.text_tokens:,} of text"
            use = f"{fraction:.0%} of the tokens, {epochs:,.2f} epochs, which read the text {readings:,.1f} times"
            rows.append(("data", f"{name}: {size}; {use}"))
        return shape_of(model_config_of(self.config, sets), self.config, sets), rows

    def check_parent(self, parent: RunFolder) -> None:
        sets = open_sets(self.config)
        if sets[0].tokenizer.fingerprint != TextTokenizer.read(parent.model_config).fingerprint:
            raise _other_tokenizer(sets[0], str(parent.model_config))
        model = json.loads((parent.model_config / "config.json").read_bytes())
        check_context(self.config, model, longest_pair(sets), parent.location)
        trained_on = [name for ancestor in self.lineage for name, _ in _set_names(ancestor["inputs"])]
        _check_held_out(open_sets(self.config, self.config.valid), model, trained_on)

    def prepare(self, run: RunFolder) -> None:
        from pretrain.starting_model import update_model_config, write_model_config

        config, sets = self.config, open_sets(self.config)
        self._warn_of_mismatches(sets)
        if not run.model_config.exists():
            with run.recording(run.model_config):
                write_model_config(run.model_config, config, sets)
        update_model_config(run, config, longest := longest_pair(sets))
        stage = {"data": list(map(public_name, config.data)), "weights": self.weights, "longest": longest}
        before = run.description()
        entropy = before.get("token_entropy") or _token_entropy(sets, self._batch_fractions)
        if before.get("validated_on", self.validated_on)["probe"] != self.validated_on["probe"]:
            run.update(probes_since=(before["saved_step"] or -1) + 1)
        run.update(contrastive=splits_pairs(config.objectives), stage=stage, token_entropy=entropy)

    def task(self, run: RunFolder, ranks: Ranks) -> Task:
        from pretrain.task import PretrainTask

        probes = {name: probe.start(run.model_config, self.config.init, ranks) for name, probe in self.probes.items()}
        return PretrainTask(self.config, run, ranks, self.total_steps, probes, self.cursors)

    def final_report(self, run: RunFolder) -> None:
        """Each probe, before this run's first step and after its last."""
        since, lines = run.description().get("probes_since", 0), []
        with suppress(OSError):  # Trouble with a log must not keep the run from finishing.
            lines = [line for line in read_log(run.validation) if line["step"] >= since]
        lines = [line for line in lines if any(key.startswith("probe_") for key in line)]
        if self.probes and lines:
            first = next((line for line in reversed(lines) if line["step"] <= self.first_step), lines[0])
            rows = []
            for name in self.probes:
                ours, bm25 = (probe_key(key, name, self.probes) for key in ("probe_recall@1", "probe_bm25_recall@1"))
                figures = first.get(ours), lines[-1].get(ours), lines[-1].get(bm25)
                rows.append([name, *("-" if figure is None else f"{100 * figure:.1f}" for figure in figures)])
            show_table(rows, ["R@1", f"step {first['step']:,}", f"step {lines[-1]['step']:,}", "BM25"])

    @staticmethod
    def export(run: RunFolder, checkpoint: Path, out: Path) -> None:
        from pretrain.export import export_encoder

        export_encoder(run, checkpoint, out)
