"""From a vector for each token to one for each text."""

import torch
from torch import Tensor

from pretrain.model.packing import Packed


def sum_by_text(rows: Tensor, packed: Packed) -> Tensor:
    """[tokens, width] to [texts, width]."""
    if rows.is_cuda:  # There `index_add` adds atomically, in an order that changes the last bits from run to run.
        return torch.segment_reduce(rows, "sum", lengths=packed.bounds.diff().long(), unsafe=True)
    return rows.new_zeros(len(packed.bounds) - 1, rows.shape[1]).index_add(0, packed.text_of_token, rows)
