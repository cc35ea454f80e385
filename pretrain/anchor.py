"""Holding a sentence encoder's vectors near those of its start, while it adapts to new text."""

import copy
from typing import Any

import torch
from torch import Tensor

from pretrain.model.encoder import encode
from pretrain.model.packing import Packed, sum_by_text

ANCHOR = "anchor"


def pooled(outputs: Tensor, packed: Packed) -> Tensor:
    """[texts, 2, width]: the mean output and the first, from which nearly all sentence encoders make their vector."""
    outputs = outputs.float()
    means = sum_by_text(outputs, packed) / packed.bounds.diff()[:, None]
    return torch.stack([means, outputs.index_select(0, packed.starts)], 1)


class Anchor:
    """A frozen copy of the start, whole on each rank."""

    def __init__(self, encoder: Any, device: torch.device) -> None:
        self._encoder = copy.deepcopy(encoder).eval().requires_grad_(False).to(device)

    def losses(self, vectors: Tensor, packed: Packed, dtype: torch.dtype) -> Tensor:
        """[texts]: the squared distance of `vectors` from the start's, over the start's squared length."""
        with torch.no_grad():
            start = pooled(encode(self._encoder.to(dtype), packed), packed)
        return ((vectors - start).square().sum(-1) / start.square().sum(-1)).mean(1)
