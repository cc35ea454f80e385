"""The settings that nobody gave. They suit a few thousand pairs; docs/benchmarks.md says how they were chosen."""

import contextlib
import json
import math
from pathlib import Path

from finetune.config import FinetuneConfig
from finetune.tasks import has_random_negatives
from polyenc_core.storage import Json
from pretrain.engine.recipes import Values
from pretrain.model.model_files import usable_positions
from shards.special_tokens import SpecialTokens

_EPOCHS = 4
# A small file needs more passes to take enough steps.
_FEWEST_STEPS, _MOST_EPOCHS = 60, 20
_FEW_EXAMPLES = 50_000


def _pools_first_output(folder: Path) -> bool:
    """A sentence-transformers folder says how its vectors were trained."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        pooling = json.loads((folder / "1_Pooling" / "config.json").read_bytes())
        return bool(pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls")
    return False


def model_defaults(config: FinetuneConfig, folder: Path, model: Json, special: SpecialTokens) -> Values:
    is_cross = config.arch == "cross"
    room = usable_positions(model) - (special.pair_specials if is_cross else special.single_specials)
    candidate = min(config.max_candidate_tokens, room // 2 if is_cross else room)
    width = model.get("hidden_size") or model.get("dim") or 768
    return {
        "max_candidate_tokens": candidate,
        "max_context_tokens": min(config.max_context_tokens, room - candidate if is_cross else room),
        "reduction": "first" if _pools_first_output(folder) else "mean",
        "code_range": 8.0,  # Each code then picks out a word or two, which a candidate can match.
        # Random negatives add nothing to those of the batch, and tempt the model to learn which texts are never right.
        "hard_negatives": 15 if is_cross else 0 if has_random_negatives(str(config.train), config) else 4,
        "lr": float(f"{5e-4 * min(1, 128 / width) ** 1.5:.2g}"),  # Narrow models bear higher rates.
        "beta2": 0.999,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
        "schedule": "linear",
        "valid_examples": 500 if is_cross else 5000,
        "patience": 6,
    }


def data_defaults(config: FinetuneConfig, examples: int, chosen: Values) -> Values:
    batch = (
        config.global_batch_size
        if "global_batch_size" in chosen
        else min(16 if config.arch == "cross" else 64, examples)
    )
    steps_per_epoch = examples / batch
    epochs = min(_MOST_EPOCHS, max(_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch)))
    return {
        "global_batch_size": batch,
        "epochs": epochs,
        # Where most words come only a few times, the towers would learn them by heart, and drift apart.
        "freeze_embeddings": examples < _FEW_EXAMPLES,
        # A few hundred steps are over before dropout pays.
        "dropout": 0.0 if examples < _FEW_EXAMPLES else 0.1,
        # Not a share of --steps or --epochs, which may be raised later.
        "warmup_steps": min(1000, round(0.05 * epochs * steps_per_epoch)),
        "valid_epochs": max(0.5, math.floor(10 / steps_per_epoch)),
    }
