"""Finding each input's label among those of the global batch, as ConveRT does (Henderson et al. 2020)."""

import math
from typing import Any

from pretrain.objectives.objective import InBatch, Objective

# Cosines are multiplied by this, so the softmax has a temperature of 0.05.
SCALE = 20.0


def unit_means(outputs: Any, packed: Any) -> Any:
    """The mean of each text's outputs, scaled to length 1."""
    from torch.nn.functional import normalize

    from pretrain.model.packing import sum_by_text

    return normalize(sum_by_text(outputs.float(), packed), dim=-1)


CONTRASTIVE = Objective(
    in_batch=InBatch(unit_means, scores=lambda texts, others: SCALE * texts @ others.T),
    chance=lambda pairs, _: math.log(pairs),
)
