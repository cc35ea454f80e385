"""What a pre-training run starts from: the model's config, and its weights."""

import json
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from polyenc_core.console import warn
from polyenc_core.storage import Json, new_folder, write_json
from pretrain.architecture import grown, new_model_config
from pretrain.config import PretrainConfig, longest_pair, open_sets
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.encoder import set_dropout
from pretrain.model.encoders import pretraining_for
from pretrain.model.loading import load_encoder
from pretrain.model.locating import locate_model
from pretrain.model.model_files import (
    TEXT_LENGTH_FILE,
    USUAL_LENGTH,
    describe_weights,
    read_json,
    trained_length,
    unread_weight_files,
    usable_positions,
)
from pretrain.model.start_files import copy_sentence_files, keep_start_files, module_folders
from pretrain.objectives import splits_pairs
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
        values = new_model_config(config, sets + open_sets(config, config.valid))
        model_config = pretraining_class(values).config_class.from_dict(values)
    model_config.update(grown(config, model_config.to_dict(), longest_pair(sets)))
    set_dropout(model_config, *config.dropouts)
    return model_config


def write_model_config(folder: Path, config: PretrainConfig, sets: list[ShardSet]) -> None:
    model_config = model_config_of(config, sets)
    with new_folder(folder) as tmp_folder:
        model_config.save_pretrained(tmp_folder)
        values = model_config.to_dict()
        sets[0].tokenizer.save(tmp_folder, usable_positions(values), with_segments="type_vocab_size" in values)
        if config.init:
            keep_start_files(start := locate_model(config.init), tmp_folder)
            copy_sentence_files(start, tmp_folder)
            if module_folders(start):  # Its limit may be that of its tokenizer, which has just been replaced.
                stated = read_json(start / TEXT_LENGTH_FILE)
                has_grown = usable_positions(values) > usable_positions(read_json(start / "config.json"))
                length = max(trained_length(start), longest_pair(sets) * has_grown)
                write_json(tmp_folder / TEXT_LENGTH_FILE, stated | {"max_seq_length": length})


def update_model_config(run: RunFolder, config: PretrainConfig, longest: int) -> None:
    """A branch begins with the files of its parent, which may have had shorter texts or other objectives."""

    def update(name: str, changes: Json) -> None:
        if (before := read_json(path := run.model_config / name)) != before | changes:
            with run.recording(path):
                write_json(path, before | changes)

    model = read_json(run.model_config / "config.json")
    changes = grown(config, model, longest)
    has_grown = usable_positions(model | changes) > usable_positions(model)
    stated = read_json(run.model_config / TEXT_LENGTH_FILE).get("max_seq_length") or 0
    is_telling = stated or splits_pairs(config.objectives) or longest > USUAL_LENGTH
    if has_grown or (is_telling and not module_folders(run.model_config)):
        update(TEXT_LENGTH_FILE, {"max_seq_length": max(stated, longest)})
    if has_grown:
        update("tokenizer_config.json", {"model_max_length": usable_positions(model | changes)})
    update("config.json", changes)  # Last, so that a kill before it repeats all of this.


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
    if announce and (parts := describe_weights(unused + unread_weight_files(folder, module_folders(folder)))):
        warn(f"Of {init}, this run does not use {parts[0]}.")
    if missing and announce:
        heads = sorted({".".join(name.split(".")[:2]) for name in missing})
        warn(f"{init} has no {', '.join(heads)}, which start from scratch.")
    return model
