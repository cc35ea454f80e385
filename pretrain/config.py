"""The settings of `polyenc pretrain`."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from polyenc_core.settings import one_of, setting
from pretrain.engine.config import TrainingConfig
from pretrain.engine.schedules import SCHEDULES
from pretrain.model.encoders import NEW_CONFIGS
from pretrain.objectives import MIXTURES, OBJECTIVES, splits_pairs, trained_by
from pretrain.rules import RULES
from shards.remote import DEFAULT_CACHE_GB, ShardCache
from shards.shard_set import ShardSet

Size = Literal["tiny", "mini", "small", "base", "large"]
# Layers and width. An encoder's row may have other layers for a size.
SIZES: dict[Size, tuple[int, int]] = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
# The recipes `dialogue` and `prose` of earlier releases gave these, and rules do now.
_ONCE_IN_RECIPES = {"global_batch_tokens", "embedding_std", "epsilon", "mask_share", "final_mask_share"}


class PretrainConfig(TrainingConfig):
    heading = "the model and its data"
    rules = RULES

    # Inputs may move, since their content is what a run remembers.
    data: list[str] = setting([], "Shard sets: folders or URLs.", flag="SHARDS", runtime=True)
    init: str | None = setting(
        None, "Start from this encoder or earlier run, instead of from scratch.", flag="MODEL", runtime=True
    )
    weights: list[float] = setting([], "Each set's weight in the tokens.", auto="see weigh_by", flag="W")
    weigh_by: Literal["pairs", "text"] = setting(
        "pairs", "Without --weights, a set counts by the tokens of its text, or of its pairs, which repeat that text."
    )
    valid: list[str] = setting(
        [], "Validate on these shard sets, alike in every run.", auto="those of --data", flag="SHARDS", runtime=True
    )
    encoder: str | None = one_of(NEW_CONFIGS, "bert", "The architecture of a model from scratch.", flag="NAME")
    size: Size | None = setting(None, "tiny, mini, small, base or large.", flag="NAME")
    layers: int | None = setting(None, "The number of layers.", auto="that of --size", flag="N", ge=1)
    width: int | None = setting(None, "The hidden size.", auto="that of --size", flag="N", ge=8)
    heads: int | None = setting(None, "The number of attention heads.", auto="the width over 64", flag="N", ge=1)
    positions: int | None = setting(
        None,
        "The most tokens in a text. Rotary positions may grow, with --from or --init.",
        auto="512 or those of the model, or the shards' longest pair if that is more",
        flag="N",
        ge=1,
    )
    rope_base: float | None = setting(None, "The base of rotary positions, in the layers without a window.", gt=1)
    anchor: float = setting(0.0, "The weight of a loss that holds each text's vector near that of --init.", ge=0)
    exclude_self: bool = setting(False, "In the contrastive loss, a text is never its own negative.")
    one_set: bool = setting(False, "With the contrastive loss, the shard sets take turns, and a batch is all from one.")
    embedding_std: float | None = setting(
        None, "The standard deviation of new word embeddings, if it differs from that of other weights.", gt=0
    )
    global_batch_tokens: int = setting(32_000, "Tokens in a step, over all ranks, on average.", flag="N", ge=1)
    objectives: str = one_of(
        ChainMap[str, Any](OBJECTIVES, MIXTURES),
        "alternate",
        "alternate MLM and next-prediction steps (the paper), joint on one batch (BERT), contrastive (MLM, and finding "
        "each label among the batch's), or one objective alone.",
    )
    mask_share: float = setting(0.15, "The fraction of tokens that MLM predicts.", gt=0, le=1)
    final_mask_share: float | None = setting(
        None, "Let mask_share fall in a straight line, to reach this at the last step.", gt=0, le=1
    )
    mask_whole_words: bool = setting(False, "Mask all the tokens of a word together.")
    data_kind: Literal["prose", "conversation"] | None = setting(
        None, "Warn if the shards are of the other kind.", runtime=True
    )
    valid_steps: int = setting(1000, "Validate every N steps, and at the first and last.", ge=1, runtime=True)
    valid_tokens: int = setting(200_000, "The most held-out tokens that a validation uses.", ge=1, runtime=True)
    probe: list[str] = setting(
        [],
        "At each validation, rank this task file by the encoder's cosines. May be repeated.",
        flag="TASK_FILE",
        runtime=True,
    )
    mirror: str | None = setting(
        None, "Copy milestones and the model to this object store, in the background.", flag="URL", runtime=True
    )
    cache_dir: str | None = setting(
        None, "Where a node keeps shards fetched from URLs. Default: the temporary folder.", runtime=True
    )
    cache_gb: float = setting(DEFAULT_CACHE_GB, "The most that this cache may hold.", gt=0, runtime=True)

    @classmethod
    def inheritable(cls, parent: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        are_stale = "data" in given and len(given["data"] or []) != len(parent.get("weights", []))
        return {key: value for key, value in parent.items() if not (key == "weights" and are_stale)}

    @classmethod
    def dropped_from_recipe(cls, run: dict[str, Any]) -> set[str]:
        has_older_recipe = "data_kind" in run["given"] and "one_set" not in run["settings"]
        return _ONCE_IN_RECIPES.intersection(run["given"]) if has_older_recipe else set()

    def held_out_keys(self, is_given: bool) -> list[object]:
        of_data = [self.weights, self.weigh_by, self.final_mask_share or self.mask_share, self.mask_whole_words]
        return [self.valid_tokens, trained_by(self.objectives), self.exclude_self, self.anchor, is_given or of_data]

    @field_validator("probe", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value or []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.data:
            raise ValueError("--data is missing. Give the folder that `polyenc shard` wrote")
        if self.weights and (len(self.weights) != len(self.data) or min(self.weights) <= 0):
            raise ValueError(f"--weights needs a number above 0 for each of the {len(self.data)} --data sets")
        if self.one_set and self.weigh_by == "pairs" and "weigh_by" in self.model_fields_set and not self.weights:
            raise ValueError("one_set needs weigh_by=text or --weights. Give one of them, or set one_set=false")
        if self.anchor and not self.init:
            raise ValueError("anchor holds the model near that of --init. Give --init, or leave anchor out")
        if self.final_mask_share and self.final_mask_share > self.mask_share:
            raise ValueError(f"final_mask_share is above mask_share, {self.mask_share}, where it starts. Lower it")
        if SCHEDULES[self.schedule].decays_on_plateau:
            others = ", ".join(name for name, row in SCHEDULES.items() if not row.decays_on_plateau)
            raise ValueError(f"The {self.schedule} schedule is for fine-tuning. Choose one of {others}")
        return self


def open_sets(config: PretrainConfig, locations: list[str] | None = None) -> list[ShardSet]:
    """By default, those of --data."""
    cache = ShardCache(config.cache_dir, config.cache_gb)
    return [ShardSet(location, cache) for location in (config.data if locations is None else locations)]


def longest_pair(sets: list[ShardSet]) -> int:
    return max(shard_set.max_tokens for shard_set in sets)


def takes_turns(settings: Mapping[str, Any]) -> bool:
    """Whether a run's batches are each from one set."""
    return bool(settings.get("one_set")) and splits_pairs(settings["objectives"])


def set_weights(config: PretrainConfig, sets: list[ShardSet]) -> list[float]:
    """Empty where each set counts by the tokens of its pairs."""
    return config.weights or [shard_set.text_tokens for shard_set in sets if config.weigh_by == "text"]
