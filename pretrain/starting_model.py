"""What a pre-training run starts from: the model's config, and its weights."""

import json
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from polyenc_core.console import warn
from polyenc_core.storage import Json, new_folder
from pretrain.architecture import new_model_config
from pretrain.config import PretrainConfig
from pretrain.model.encoder import set_dropout
from pretrain.model.encoders import pretraining_for
from pretrain.model.loading import load_encoder
from pretrain.model.locating import locate_model
from pretrain.model.model_files import describe_weights, unread_weight_files, usable_positions
from pretrain.model.start_files import keep_start_files
from shards.shard_set import ShardSet


def pretraining_class(model_config: Json) -> Any:
    return getattr(transformers, pretraining_for(model_config).model_class)


def _stored_config(folder: Path) -> Any:
    # transformers would take a file that is out of reach for absent, and give BERT-base's defaults.
    values = json.loads((folder / "config.json").read_bytes())
    return pretraining_class(values).config_class.from_dict(values)


def model_config_of(config: PretrainConfig, sets: list[ShardSet]) -> Any:
    if config.init:
        model_config = _stored_config(locate_model(config.init))
    else:
        values = new_model_config(config, sets)
        model_config = pretraining_class(values).config_class.from_dict(values)
    set_dropout(model_config, *config.dropouts)
    return model_config


def write_model_config(folder: Path, config: PretrainConfig, sets: list[ShardSet]) -> None:
    model_config = model_config_of(config, sets)
    with new_folder(folder) as tmp_folder:
        model_config.save_pretrained(tmp_folder)
        values = model_config.to_dict()
        sets[0].tokenizer.save(tmp_folder, usable_positions(values), with_segments="type_vocab_size" in values)
        if config.init:
            keep_start_files(locate_model(config.init), tmp_folder)


def starting_model(
    config_folder: Path, init: str | None = None, announce: bool = False, embedding_std: float | None = None
) -> Any:
    """Hugging Face's pre-training model, with random weights or those of `init`."""
    model_config = _stored_config(config_folder)
    model_class = pretraining_class(model_config.to_dict())
    if init is None:
        model = model_class(model_config)
        if embedding_std:
            nn.init.normal_(model.get_input_embeddings().weight, std=embedding_std)
        return model
    folder = locate_model(init)
    model, missing, unused = load_encoder(model_class, folder, f"--init {init}", config=model_config)
    if announce and (parts := describe_weights(unused + unread_weight_files(folder))):
        warn(f"Of {init}, this run does not use {parts[0]}.")
    if missing and announce:
        heads = sorted({".".join(name.split(".")[:2]) for name in missing})
        warn(f"{init} has no {', '.join(heads)}, which start from scratch.")
    return model
