"""Late interaction: a vector for every token of both texts, and each candidate token's best match in the context.

This is ColBERT's MaxSim (Khattab and Zaharia 2020), taken from the candidate's side and with a learnt weight for each
token:  s = scale^2 sum_j w_j max_i cos(ctxt_i, cand_j)
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from finetune.model.heads.head import ContextVectors, Dual, Head, HeadOptions, Weights
from polyenc_core.settings import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.outputs import Outputs
    from finetune.model.vectors import CandidateVectors

# The score of a candidate whose every token has a perfect match.
_BEST_SCORE = 40


class LateKeys(Settings):
    heading = "late interaction"

    token_width: int = setting(128, "Wider token vectors are projected to this width.", ge=1, le=4096)


def initial_weights(options: HeadOptions, width: int, code_range: float) -> dict[str, Tensor]:
    import torch

    weights = {"importance": torch.zeros(width)}  # All tokens start with the same weight.
    if width > options.token_width:  # An orthogonal projection about keeps the cosines that the encoder has learnt.
        weights["projection"] = torch.nn.init.orthogonal_(torch.empty(options.token_width, width))
    return weights


def _token_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> Tensor:
    """[texts, longest, token_width], each as long as the output scale. A short text repeats its last."""
    from torch.nn import functional

    rows = outputs.rows
    if rows.shape[-1] > options.token_width:
        rows = rows @ weights("projection").T
    rows = options.output_scale * functional.normalize(rows, dim=-1)
    return replace(outputs, rows=rows).at(outputs.first_positions(outputs.packed.longest))


def context_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> ContextVectors:
    return ContextVectors(_token_vectors(outputs, options, weights), outputs.lengths)


def candidate_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> Tensor:
    """w_j y_j, with w = softmax(u . h_1, ..., u . h_N): [texts, longest, token_width], and zero past a text's end.

    A weight is positive, so it can go into its vector's length without changing which match is the best.
    """
    positions = outputs.first_positions(outputs.packed.longest)
    logits = outputs.rows @ weights("importance")[:, None] / options.output_scale
    logits = replace(outputs, rows=logits).at(positions)
    logits = logits.masked_fill((positions >= outputs.lengths[:, None])[:, :, None], -math.inf)
    return logits.softmax(1) * _token_vectors(outputs, options, weights)


def best_matches(context: Tensor, tokens: Tensor) -> Tensor:
    """MaxSim: [context tokens, width] and [..., width] give [...]. A candidate's score is the sum over its tokens.

    Padding changes nothing, if a context repeats one of its vectors and a candidate has zeros.

    >>> import torch
    >>> best_matches(torch.eye(2), torch.tensor([[[0.5, 0.0], [0.3, 0.4]], [[-0.6, 0.8], [0.0, 0.0]]])).sum(-1)
    tensor([0.9000, 0.8000])
    """
    return (context @ tokens.flatten(0, -2).T).amax(0).view(tokens.shape[:-1])


def late_scores(contexts: ContextVectors, candidates: CandidateVectors) -> Tensor:
    """[contexts, candidates]. Contexts take turns, so that no product is with padding."""
    import torch

    separate = [context.vectors[0] for context in contexts.separate()]
    matches = [torch.stack([best_matches(context, block) for context in separate], 1) for block in candidates.blocks()]
    return candidates.sum_by_text(torch.cat(matches)).T


HEAD = Head(
    Dual(context_vectors, candidate_vectors, late_scores, per_token=True),
    initial_weights,
    keys=(LateKeys,),
    defaults={"shared_tower": True},
    output_scale=round(math.sqrt(_BEST_SCORE), 2),
    weight_keys=("token_width",),
    describe=lambda _: "late-interaction model",
)
