"""A tower's outputs, as a head reads them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain.model.packing import Packed, sum_by_text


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

    def reduce(self, reduction: str, first_m: int, skipped: int = 0) -> Tensor:
        """red(): one vector for each text, [texts, width], from all but its first `skipped` outputs."""
        pooled = [self._pool(pooling, first_m, skipped) for pooling in reduction.split("+")]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)

    def _pool(self, pooling: str, first_m: int, skipped: int) -> Tensor:
        rows, positions = self.rows, self.packed.positions
        if pooling == "first":
            return self.rows.index_select(0, self.starts + (self.lengths - 1).clamp(max=skipped))
        if pooling == "last":
            return self.rows.index_select(0, self.starts + self.lengths - 1)
        if pooling == "mean" and not skipped:
            return sum_by_text(rows, self.packed) / self.lengths[:, None]
        kept = (positions >= skipped) | (positions.roll(-1) == 0)  # A text's last output always counts.
        if pooling == "max":
            text_of_token = self.packed.text_of_token[:, None].expand_as(rows)
            lowest = rows.new_full((len(self.lengths), rows.shape[1]), -torch.inf)
            return lowest.scatter_reduce(0, text_of_token, rows.masked_fill(~kept[:, None], -torch.inf), "amax")
        if pooling == "mean-first":
            kept &= positions < skipped + first_m
        weights = (kept * (positions + 1) if pooling == "weighted-mean" else kept).to(rows.dtype)[:, None]
        totals = sum_by_text(weights, self.packed)
        return sum_by_text(rows * weights, self.packed) / (totals.sqrt() if pooling == "mean-sqrt" else totals)
