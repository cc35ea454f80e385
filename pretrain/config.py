"""The settings of `polyenc pretrain`."""

from collections import ChainMap
from typing import Any, Literal, Self

from pydantic import model_validator

from polyenc_core.settings import one_of, setting
from pretrain.engine.config import TrainingConfig
from pretrain.objectives import MIXTURES, OBJECTIVES
from shards.remote import DEFAULT_CACHE_GB

Size = Literal["tiny", "mini", "small", "base", "large"]
# Layers and width.
SIZES: dict[Size, tuple[int, int]] = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


class PretrainConfig(TrainingConfig):
    # Inputs may move, since their content is what a run remembers.
    data: list[str] = setting([], "Shard sets: folders or URLs.", flag="SHARDS", runtime=True)
    init: str | None = setting(
        None, "Start from this BERT or earlier run, instead of from scratch.", flag="MODEL", runtime=True
    )
    weights: list[float] = setting([], "Each set's share of the tokens. Default: by size.", flag="W")
    size: Size | None = setting(
        None, "tiny, mini, small, base or large. Default: base, or that of --init.", flag="NAME"
    )
    global_batch_tokens: int = setting(32_000, "Tokens in a step, over all ranks, on average.", flag="N", ge=1)
    objectives: str = one_of(
        ChainMap[str, Any](OBJECTIVES, MIXTURES),
        "alternate",
        "alternate MLM and next-prediction steps (the paper), joint on one batch (BERT), or one objective alone.",
    )
    mask_share: float = setting(0.15, "The share of tokens that MLM predicts.", gt=0, le=1)
    data_kind: Literal["prose", "conversation"] | None = setting(
        None, "Warn if the shards are of the other kind.", runtime=True
    )
    valid_steps: int = setting(1000, "Validate every N steps, and at the first and last.", ge=1, runtime=True)
    valid_tokens: int = setting(200_000, "The most held-out tokens that a validation uses.", ge=1, runtime=True)
    cache_dir: str | None = setting(
        None, "Where a node keeps shards fetched from URLs. Default: the temporary folder.", runtime=True
    )
    cache_gb: float = setting(DEFAULT_CACHE_GB, "The most that this cache may hold.", gt=0, runtime=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.data:
            raise ValueError("--data is missing. Give the folder that `polyenc shard` wrote")
        if self.weights and (len(self.weights) != len(self.data) or min(self.weights) <= 0):
            raise ValueError(f"--weights needs a number above 0 for each of the {len(self.data)} --data sets")
        if self.schedule == "plateau":
            raise ValueError("The plateau schedule is for fine-tuning. Choose inverse_sqrt, linear or constant")
        return self
