"""The BERT that a pre-training run trains: its configuration, and its starting weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import BertConfig, BertForPreTraining

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.storage import new_folder
from pretrain.config import HEAD_WIDTH, SIZES, PretrainConfig
from pretrain.engine.job import ModelShape
from pretrain.model.encoder import load_pretrained, set_dropout
from shards.locating import locate_model
from shards.shard_set import ShardSet

MIN_POSITIONS = 512


def model_config(config: PretrainConfig, sets: list[ShardSet]) -> Any:
    if config.init:
        bert = BertConfig.from_pretrained(locate_model(config.init))
    else:
        layers, width = SIZES[config.size or "base"]
        bert = BertConfig(
            vocab_size=sets[0].tokenizer.size,
            pad_token_id=sets[0].tokenizer.pad_id,
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=width // HEAD_WIDTH,
            intermediate_size=4 * width,
            max_position_embeddings=max(MIN_POSITIONS, *(shard_set.max_tokens for shard_set in sets)),
        )
    set_dropout(bert, *config.dropouts)
    return bert


def shape_of(bert: Any, config: PretrainConfig, sets: list[ShardSet]) -> ModelShape:
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in BertForPreTraining(bert).parameters())
    longest = max(shard_set.max_tokens for shard_set in sets)
    return ModelShape(
        parameters, bert.num_hidden_layers, bert.hidden_size, longest, config.mask_share * bert.vocab_size
    )


def write_blueprint(folder: Path, config: PretrainConfig, sets: list[ShardSet]) -> None:
    bert = model_config(config, sets)
    with new_folder(folder) as aside:
        bert.save_pretrained(aside)
        sets[0].tokenizer.save(aside, bert.max_position_embeddings)


def starting_model(blueprint: Path, init: str | None, announce: bool) -> Any:
    bert = BertConfig.from_pretrained(blueprint)
    if init is None:
        return BertForPreTraining(bert)
    model, missing = load_pretrained(BertForPreTraining, locate_model(init), config=bert)
    if lost := sorted(name for name in missing if not name.startswith(("cls.", "bert.pooler."))):
        raise UserError(f"--init {init} lacks weights of the encoder, such as {lost[0]}. Choose a whole BERT.")
    if missing and announce:
        warn(
            f"{init} has no {', '.join(sorted({'.'.join(name.split('.')[:2]) for name in missing}))}, "
            "which start from scratch."
        )
    return model
