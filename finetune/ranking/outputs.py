"""The paper's equations: from a tower's outputs to vectors, and from vectors to scores."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from finetune.ranking.head_config import CodeKind, Reduction
from pretrain.model.packing import Packed


@dataclass(frozen=True)
class Outputs:
    """A tower's outputs in one packed row, with what tells its texts apart."""

    rows: Tensor  # [tokens, width]
    starts: Tensor  # [texts]
    lengths: Tensor  # [texts]
    positions: Tensor  # [tokens]
    longest: int

    @classmethod
    def of(cls, rows: Tensor, packed: Packed) -> Self:
        longest = max(length for _, length in packed.runs)
        return cls(rows, packed.starts, packed.bounds.diff().long(), packed.positions, longest)

    def at(self, positions: Tensor) -> Tensor:
        """[texts, n] positions within each text give [texts, n, width]. A place outside gives the nearest output."""
        inside = torch.minimum(positions.clamp(min=0), self.lengths[:, None] - 1)
        return self.rows.index_select(0, (self.starts[:, None] + inside).flatten()).view(*inside.shape, -1)


def reduce(outputs: Outputs, reduction: Reduction, first_m: int) -> Tensor:
    """red(): one vector for each text, [texts, width]."""
    if reduction == "first":
        return outputs.rows.index_select(0, outputs.starts)
    rows, counts = outputs.rows, outputs.lengths
    if reduction == "mean-first":
        rows, counts = rows * (outputs.positions < first_m)[:, None], counts.clamp(max=first_m)
    if rows.is_cuda:  # There `index_add` adds atomically, in an order that changes the last bits from run to run.
        return torch.segment_reduce(rows, "sum", lengths=outputs.lengths, unsafe=True) / counts[:, None]
    text_of_token = (outputs.positions == 0).cumsum(0) - 1
    return rows.new_zeros(len(counts), rows.shape[1]).index_add(0, text_of_token, rows) / counts[:, None]


def attend_with_codes(outputs: Outputs, codes: Tensor) -> Tensor:
    """y_i = sum_j w_j h_j, with w = softmax(c_i . h_1, ..., c_i . h_N): [texts, codes, width]."""
    positions = torch.arange(outputs.longest, device=codes.device)[None]
    hidden = outputs.at(positions)
    logits = (hidden @ codes.T).mT.masked_fill((positions >= outputs.lengths[:, None])[:, None], -torch.inf)
    return logits.softmax(-1) @ hidden


def choose_outputs(outputs: Outputs, kind: CodeKind, m: int) -> tuple[Tensor, Tensor]:
    """The variants without codes: [texts, vectors, width], and how many of them each text really has."""
    positions = torch.arange(m, device=outputs.rows.device)[None]
    if kind != "first":
        positions = outputs.lengths[:, None] - 1 - positions
    if kind == "last-and-first":
        positions = torch.cat([torch.zeros_like(positions[:, :1]), positions], 1)
    return outputs.at(positions), outputs.lengths.clamp(max=positions.shape[1])


def collapse(products: Tensor, dim: int, absent: Tensor | None = None) -> Tensor:
    """The poly score from s_i = y_i . c along `dim`: (sum_i softmax(s)_i y_i) . c is sum_i softmax(s)_i s_i."""
    if products.shape[dim] == 1:
        return products.squeeze(dim)
    logits = products if absent is None else products.masked_fill(absent, -torch.inf)
    return (logits.softmax(dim) * products).sum(dim)


def poly_scores(contexts: Tensor, counts: Tensor | None, candidates: Tensor) -> Tensor:
    """[contexts, vectors, width] and [candidates, width] give [contexts, candidates]. A bi-encoder has one vector.

    >>> poly_scores(torch.tensor([[[2.0, 0.0]]]), None, torch.tensor([[1.0, 0.0], [0.0, 1.0]]))
    tensor([[2., 0.]])
    """
    absent = None
    if counts is not None:
        absent = (torch.arange(contexts.shape[1], device=contexts.device) >= counts[:, None])[:, :, None]
    return collapse(contexts @ candidates.T, 1, absent)
