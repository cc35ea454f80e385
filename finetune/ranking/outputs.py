"""A tower's outputs, as a head reads them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain.model.packing import Packed
from pretrain.model.pooling import sum_by_text


@dataclass(frozen=True)
class Outputs:
    rows: Tensor  # [tokens, width]: the texts end to end, in fp32.
    packed: Packed
    starts: Tensor  # [texts]
    lengths: Tensor  # [texts]

    def first_positions(self, count: int) -> Tensor:
        """[1, count]"""
        return torch.arange(count, device=self.rows.device)[None]

    def at(self, positions: Tensor) -> Tensor:
        """[texts, n] positions give [texts, n, width]. A position outside its text gives the nearest output."""
        inside = torch.minimum(positions.clamp(min=0), self.lengths[:, None] - 1)
        return self.rows.index_select(0, (self.starts[:, None] + inside).flatten()).view(*inside.shape, -1)

    def reduce(self, reduction: str, first_m: int) -> Tensor:
        """red(): one vector for each text, [texts, width]."""
        if reduction == "first":
            return self.rows.index_select(0, self.starts)
        rows, counts, positions = self.rows, self.lengths, self.packed.positions
        if reduction == "max":
            text_of_token = ((positions == 0).cumsum(0) - 1)[:, None].expand_as(rows)
            lowest = rows.new_full((len(counts), rows.shape[1]), -torch.inf)
            return lowest.scatter_reduce(0, text_of_token, rows, "amax")
        if reduction == "mean-first":
            rows, counts = rows * (positions < first_m)[:, None], counts.clamp(max=first_m)
        return sum_by_text(rows, self.packed) / counts[:, None]
