"""The cross-encoder: one tower reads the context and the candidate together, under a linear layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finetune.ranking.heads.head import Cross, Head, HeadOptions, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.ranking.outputs import Outputs


def initial_weights(options: HeadOptions, width: int, code_range: float) -> dict[str, Tensor]:
    import torch

    return {"weight": 0.02 * torch.randn(width)}  # A bias would add the same to every candidate's score.


def pair_scores(outputs: Outputs, options: HeadOptions, weights: Weights) -> Tensor:
    """s = red(T(ctxt, cand)) W"""
    return outputs.reduce(options.reduction, options.reduction_tokens) @ weights("weight")


HEAD = Head(
    Cross(pair_scores), initial_weights, defaults={"global_batch_size": 16, "hard_negatives": 15, "valid_examples": 500}
)
