"""The model that a pre-training run trains: its config, its starting weights and its forward pass."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, new_folder, write_json
from pretrain.architecture import new_model_config
from pretrain.config import PretrainConfig
from pretrain.engine.job import ModelShape
from pretrain.model.encoder import encode, load_pretrained, pack_layers, set_dropout
from pretrain.model.encoders import pretraining_for
from pretrain.model.encoders.family import PretrainingHead
from pretrain.model.model_files import TEXT_LENGTH_FILE, usable_positions
from pretrain.model.packing import Packed, to_device
from pretrain.model.vocabulary_loss import AlignedDecoder
from pretrain.objectives import OBJECTIVES, splits_pairs
from pretrain.objectives.objective import InBatch
from shards.locating import locate_model
from shards.shard_set import ShardSet
from shards.stream.batches import PairBatch


def _model_class(model_config: Json) -> Any:
    return getattr(transformers, pretraining_for(model_config).model_class)


def _stored_config(folder: Path) -> Any:
    # transformers would take a file that is out of reach for absent, and give BERT-base's defaults.
    values = json.loads((folder / "config.json").read_bytes())
    return _model_class(values).config_class.from_dict(values)


def model_config_of(config: PretrainConfig, sets: list[ShardSet]) -> Any:
    if config.init:
        model_config = _stored_config(locate_model(config.init))
    else:
        values = new_model_config(config, sets)
        model_config = _model_class(values).config_class.from_dict(values)
    set_dropout(model_config, *config.dropouts)
    return model_config


def shape_of(model_config: Any, config: PretrainConfig, sets: list[ShardSet]) -> ModelShape:
    with torch.device("meta"):
        parameters = _model_class(model_config.to_dict())(model_config).num_parameters()
    longest, logits = max(shard_set.max_tokens for shard_set in sets), config.mask_share * model_config.vocab_size
    return ModelShape(parameters, model_config.num_hidden_layers, model_config.hidden_size, longest, logits)


def write_model_config(folder: Path, config: PretrainConfig, sets: list[ShardSet]) -> None:
    model_config = model_config_of(config, sets)
    with new_folder(folder) as aside:
        model_config.save_pretrained(aside)
        values = model_config.to_dict()
        sets[0].tokenizer.save(aside, usable_positions(values), with_segments="type_vocab_size" in values)
        if splits_pairs(config.objectives):
            write_json(aside / TEXT_LENGTH_FILE, {"max_seq_length": max(shard_set.max_tokens for shard_set in sets)})


def starting_model(
    config_folder: Path, init: str | None = None, announce: bool = False, embedding_std: float | None = None
) -> Any:
    """Hugging Face's own pre-training model, with random weights or those of `init`."""
    model_config = _stored_config(config_folder)
    model_class = _model_class(model_config.to_dict())
    if init is None:
        model = model_class(model_config)
        if embedding_std:
            nn.init.normal_(model.get_input_embeddings().weight, std=embedding_std)
        return model
    model, missing = load_pretrained(model_class, locate_model(init), config=model_config)
    encoder = f"{model.base_model_prefix}."
    if lost := sorted(name for name in missing if name.startswith(encoder) and ".pooler." not in name):
        raise UserError(f"--init {init} lacks weights of the encoder, such as {lost[0]}. Choose a whole encoder.")
    if missing and announce:
        heads = sorted({".".join(name.split(".")[:2]) for name in missing})
        warn(f"{init} has no {', '.join(heads)}, which start from scratch.")
    return model


@dataclass(frozen=True)
class PretrainingInputs:
    packed: Packed
    labels: dict[str, Tensor]  # Of each objective that has a head.
    positions: Tensor  # Of all those labels, in order.
    in_batch: dict[str, InBatch]  # The other objectives.

    @classmethod
    def of(cls, batch: PairBatch, objectives: list[str], device: torch.device) -> Self:
        targets = {name: OBJECTIVES[name].targets(batch) for name in objectives if OBJECTIVES[name].head}
        return cls(
            Packed.of(batch.tokens, batch.segments, batch.lengths, device),
            {name: to_device(labels.astype(np.int64), device) for name, (_, labels) in targets.items()},
            to_device(np.concatenate([positions for positions, _ in targets.values()]), device),
            {name: row for name in objectives if (row := OBJECTIVES[name].in_batch)},
        )


class PretrainingModel(nn.Module):
    """The modules of Hugging Face's own pre-training model, under the same names."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        pack_layers(original)
        # Not `set_output_embeddings`, which would also tie biases that an untied model keeps apart.
        decoder = original.get_output_embeddings()
        decoder_name = next(name for name, module in original.named_modules() if module is decoder)
        original.set_submodule(decoder_name, AlignedDecoder(decoder))
        for name, child in original.named_children():
            self.add_module(name, child)
        self._encoder_name, self.heads = original.base_model_prefix, pretraining_for(original.config.to_dict()).heads

    @property
    def base_model(self) -> Any:
        return self.get_submodule(self._encoder_name)

    def forward(self, inputs: PretrainingInputs) -> dict[str, Tensor]:
        """Each objective's logits; or, for one with in-batch negatives, the texts' vectors."""
        vectors = {}
        if inputs.in_batch:
            every_output = encode(self.base_model, inputs.packed)
            vectors = {name: row.vectors(every_output, inputs.packed) for name, row in inputs.in_batch.items()}
            outputs = every_output.index_select(0, inputs.positions)
        else:
            outputs = encode(self.base_model, inputs.packed, inputs.positions)
        by_objective = zip(inputs.labels, outputs.split(list(map(len, inputs.labels.values()))), strict=True)
        return vectors | {name: self.head_of(name).logits(self, own) for name, own in by_objective}

    def head_of(self, objective: str) -> PretrainingHead:
        return self.heads[str(OBJECTIVES[objective].head)]
