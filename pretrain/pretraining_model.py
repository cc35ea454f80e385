"""The model that a pre-training run trains: its config, its starting weights and its forward pass."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.anchor import ANCHOR, pooled
from pretrain.config import PretrainConfig, longest_pair
from pretrain.engine.job import ModelShape
from pretrain.model.encoder import encode, pack_layers, runs_padded, token_flops
from pretrain.model.encoders import pretraining_for
from pretrain.model.encoders.family import PretrainingHead
from pretrain.model.packing import Packed, to_device
from pretrain.model.vocabulary_loss import AlignedDecoder
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.objective import InBatch
from pretrain.starting_model import pretraining_class
from shards.shard_set import ShardSet
from shards.stream.batches import PairBatch


def shape_of(model_config: Any, config: PretrainConfig, sets: list[ShardSet]) -> ModelShape:
    with torch.device("meta"):
        parameters = pretraining_class(model_config.to_dict())(model_config).num_parameters()
    longest, logits = longest_pair(sets), config.mask_share * model_config.vocab_size
    layers, width = model_config.num_hidden_layers, model_config.hidden_size
    flops = token_flops(model_config, longest) + 6 * width * logits
    return ModelShape(parameters, layers, width, longest, logits, runs_padded(model_config), flops)


@dataclass(frozen=True)
class PretrainingInputs:
    packed: Packed
    labels: dict[str, Tensor]  # Of each objective that has a head.
    positions: Tensor  # Of all those labels, in order.
    in_batch: dict[str, InBatch]  # The other objectives.
    is_anchored: bool

    @classmethod
    def of(cls, batch: PairBatch, objectives: list[str], device: torch.device, is_anchored: bool = False) -> Self:
        targets = {name: OBJECTIVES[name].targets(batch) for name in objectives if OBJECTIVES[name].head}
        return cls(
            Packed.of(batch.tokens, batch.segments, batch.lengths, device),
            {name: to_device(labels.astype(np.int64), device) for name, (_, labels) in targets.items()},
            to_device(np.concatenate([positions for positions, _ in targets.values()]), device),
            {name: row for name in objectives if (row := OBJECTIVES[name].in_batch)},
            is_anchored,
        )


class PretrainingModel(nn.Module):
    """The modules of Hugging Face's pre-training model, under the same names."""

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
        if inputs.in_batch or inputs.is_anchored:
            every_output = encode(self.base_model, inputs.packed)
            vectors = {name: row.vectors(every_output, inputs.packed) for name, row in inputs.in_batch.items()}
            if inputs.is_anchored:
                vectors[ANCHOR] = pooled(every_output, inputs.packed)
            outputs = every_output.index_select(0, inputs.positions)
        else:
            outputs = encode(self.base_model, inputs.packed, inputs.positions)
        by_objective = zip(inputs.labels, outputs.split(list(map(len, inputs.labels.values()))), strict=True)
        return vectors | {name: self.head_of(name).logits(self, inputs) for name, inputs in by_objective}

    def head_of(self, objective: str) -> PretrainingHead:
        return self.heads[str(OBJECTIVES[objective].head)]
