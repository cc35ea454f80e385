"""The two pre-training objectives: masked language modelling, and predicting the next sentence or utterance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.model.encoder import encode, use_own_kernels
from pretrain.model.packing import Packed, to_device
from pretrain.model.vocabulary_loss import AlignedDecoder
from shards.stream.batches import NOT_MASKED, PairBatch


@dataclass(frozen=True)
class PretrainingInputs:
    packed: Packed
    masked_places: Tensor  # [masked]
    masked_tokens: Tensor  # [masked]
    is_false: Tensor  # [pairs]: 0 for a true label and 1 for a false one, as in BERT.

    @classmethod
    def of(cls, batch: PairBatch, device: torch.device) -> Self:
        places = np.flatnonzero(batch.targets != NOT_MASKED)
        arrays = (places, batch.targets[places], batch.is_false)
        return cls(
            Packed.of(batch.tokens, batch.segments, batch.lengths, device),
            *(to_device(a.astype(np.int64), device) for a in arrays),
        )


class PretrainingModel(nn.Module):
    """The parts of a stock `BertForPreTraining`, under the same names."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        use_own_kernels(stock)
        self.bert, self.cls = stock.bert, stock.cls
        self.cls.predictions.decoder = AlignedDecoder(self.cls.predictions.decoder)

    def forward(self, inputs: PretrainingInputs) -> tuple[Tensor, Tensor]:
        """Vocabulary logits at the masked places, and next-prediction logits for each pair.

        Both heads always run, if only on nothing: ZeRO needs the same modules on every rank and in every pass.
        """
        places = (inputs.masked_places, inputs.packed.starts)
        masked, first = encode(self.bert, inputs.packed, torch.cat(places)).split([len(part) for part in places])
        return self.cls.predictions(masked), self.cls.seq_relationship(self.bert.pooler(first[:, None]))
