"""`polyenc.shard`, `pretrain`, `finetune` and `evaluate`. Each runs its command, so both give the same results."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.config import FinetuneConfig
from finetune.data.examples import TaskOptions
from polyenc.api.arguments import (
    EvaluateArguments,
    FinetuneArguments,
    Given,
    PretrainArguments,
    ShardArguments,
    with_keywords,
)
from polyenc.api.command_line import call, is_location
from polyenc_core.console import write
from polyenc_core.errors import UserError
from polyenc_core.urls import local_path
from pretrain.config import PretrainConfig
from shards.config import ShardConfig
from shards.object_stores import uses_fsspec
from shards.text.tables.in_memory import is_dataset_dict

if TYPE_CHECKING:
    from finetune.search.ranker import Ranker


def _taken(given: Given, *keys: str) -> Given:
    return {key: given.pop(key) for key in keys if key in given}


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and not is_dataset_dict(item)


def _recipe(given: Given) -> Given:
    if (recipe := given.pop("recipe", None)) is not None and not is_location(recipe):
        raise UserError("The first argument is a recipe's name or file. Give the data by keyword, as in train=frame.")
    return {"recipe": recipe}


def _load(model: str | Path, **options: Any) -> "Ranker":
    variable = "TORCHINDUCTOR_CACHE_DIR"  # torch writes its default there as transformers imports its compiler.
    was_set = variable in os.environ

    from finetune.search.ranker import Ranker

    ranker = Ranker.load(model, **options)
    if not was_set:
        os.environ.pop(variable, None)
    return ranker


def _model_location(model: object, given: Given) -> object:
    """A command loads a `Ranker` again, so its folder must still hold the same model. Its prompts join `given`."""
    if model is None or is_location(model):
        return model

    from finetune.search.ranker import Ranker

    if not isinstance(model, Ranker) or model.source is None:
        raise UserError(f"A model must be a Ranker, a run, a folder or a Hub id, and this is a {type(model).__name__}.")
    prompts = model.given_prompts._asdict()
    given |= {key: prompt for key, prompt in prompts.items() if given.get(key) is None}
    if not model.is_same_model(_load(model.source, device="cpu", **prompts)):
        raise UserError(
            f"{model.source} has been trained again since this Ranker was loaded. "
            "Load it again, and give each model that you want to keep an `out` of its own."
        )
    return model.source


@with_keywords(ShardArguments, ShardConfig)
def shard(given: Given) -> Path | str:
    """Turn raw text into shards for `pretrain`, as `polyenc shard` does. Returns `out`."""
    inputs = given.pop("inputs")
    is_several = isinstance(inputs, list | tuple) and not all(map(_is_row, inputs))
    named = {f"input-{number}": data for number, data in enumerate(inputs, 1)} if is_several else {"inputs": inputs}
    write(sys.stdout, call(["shard"], ShardConfig, given, {}, named))
    out = os.fspath(given["out"])
    return str(out) if uses_fsspec(out) else local_path(out)


@with_keywords(PretrainArguments, PretrainConfig)
def pretrain(given: Given) -> Path:
    """Pre-train an encoder on shards, as `polyenc pretrain` does. Returns the run's folder, which `init` takes."""
    are_paths = isinstance(given.get("probe"), list | tuple) and all(map(is_location, given["probe"]))
    recipe, inputs = _recipe(given), {} if are_paths else _taken(given, "probe")
    write(sys.stdout, call(["pretrain"], PretrainConfig, given, inputs, recipe))
    return local_path(given["out"])


@with_keywords(FinetuneArguments, FinetuneConfig)
def finetune(given: Given) -> "Ranker":
    """Train a model to rank responses, as `polyenc finetune` does. Returns the best checkpoint, loaded."""
    recipe, inputs = _recipe(given), _taken(given, "train", "valid", "candidates")
    given["init"] = _model_location(given.get("init"), given)
    write(sys.stdout, call(["finetune"], FinetuneConfig, given, inputs, recipe))
    return _load(local_path(given["out"]), precision="fp32" if given.get("precision") == "fp32" else "auto")


@with_keywords(EvaluateArguments, TaskOptions)
def evaluate(given: Given) -> dict[str, Any]:
    """Measure a model. Returns what `polyenc evaluate --json` prints, such as "recall@1", "mrr" and "baselines"."""
    model, inputs = _model_location(given.pop("model"), given), _taken(given, "data", "candidates")
    printed = call(["evaluate", "--json"], TaskOptions, given, inputs, {"model": model})
    # Libraries may have printed before it. The line itself can hold U+2028, at which `splitlines` would cut.
    return dict(json.loads(printed.rstrip("\n").rpartition("\n")[2]))
