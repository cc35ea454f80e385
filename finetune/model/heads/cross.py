"""The cross-encoder: one tower reads the context and the candidate together, under a linear layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finetune.model.heads.head import Cross, Head, HeadOptions, PoolingKeys, Weights
from polyenc_core.settings import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.outputs import Outputs


class CrossKeys(Settings):
    heading = "the cross-encoder"

    keep_head: bool = setting(False, "Continue the head of the reranker that --init names.")


def initial_weights(options: HeadOptions, width: int, code_range: float) -> dict[str, Tensor]:
    import torch

    weights = {"weight": 0.02 * torch.randn(width)}  # A bias would add the same to every candidate's score.
    if options.classifier:  # Placeholders for the reranker's weights.
        weights |= {"dense_weight": torch.eye(width), "dense_bias": torch.zeros(width), "bias": torch.zeros(1)}
        if options.classifier.norm_eps is not None:
            weights |= {"norm_weight": torch.ones(width), "norm_bias": torch.zeros(width)}
    return weights


def pair_scores(outputs: Outputs, options: HeadOptions, weights: Weights) -> Tensor:
    """s = red(T(ctxt, cand)) W, or the logit of a reranker's head."""
    from torch.nn import functional

    vectors, classifier = outputs.reduce(options.reduction, options.reduction_tokens), options.classifier
    if classifier is None:
        return vectors @ weights("weight") + options.score_offset
    hidden = functional.linear(vectors, weights("dense_weight"), weights("dense_bias"))
    hidden = getattr(functional, classifier.activation)(hidden)
    if classifier.norm_eps is not None:
        norm = weights("norm_weight"), weights("norm_bias"), classifier.norm_eps
        hidden = functional.layer_norm(hidden, hidden.shape[-1:], *norm)
    return hidden @ weights("weight") + weights("bias")


HEAD = Head(
    Cross(pair_scores), initial_weights, (PoolingKeys, CrossKeys), output_scale=1.0, weight_keys=("classifier",)
)
