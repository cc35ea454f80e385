"""The poly-encoder: m vectors for a context, over which a candidate's one vector attends."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from finetune.model.heads import vector_modules
from finetune.model.heads.bi import text_vectors
from finetune.model.heads.head import CodeKind, ContextVectors, Dual, Head, HeadOptions, PoolingKeys, Weights
from polyenc_core.settings import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.outputs import Outputs


class PolyKeys(Settings):
    heading = "the poly-encoder"

    codes: int = setting(64, "The number of context vectors.", flag="M", ge=1, le=4096)
    code_kind: CodeKind = setting("learnt", "learnt codes; or the first, last or last-and-first M outputs.")
    # At 8, each code picks out a word or two, which a candidate can match.
    code_range: float = setting(8.0, "Learnt codes start uniform on [0, this). Larger ones attend more sharply.", gt=0)


def initial_weights(options: HeadOptions, width: int, code_range: float) -> dict[str, Tensor]:
    import torch

    codes = {"codes": code_range * torch.rand(options.codes, width)} if options.code_kind == "learnt" else {}
    return codes | vector_modules.initial_weights(options, width, code_range)


def attend_with_codes(outputs: Outputs, codes: Tensor) -> ContextVectors:
    """y_i = sum_j w_j h_j, with w = softmax(c_i . h_1, ..., c_i . h_N)"""
    positions = outputs.first_positions(outputs.packed.longest)
    hidden = outputs.at(positions)
    logits = (hidden @ codes.T).mT.masked_fill((positions >= outputs.lengths[:, None])[:, None], -math.inf)
    return ContextVectors(logits.softmax(-1) @ hidden)


def choose_outputs(outputs: Outputs, kind: CodeKind, m: int) -> ContextVectors:
    """The variants without codes. A text of fewer than m tokens has fewer vectors."""
    import torch

    positions = outputs.first_positions(m)
    if kind != "first":
        positions = outputs.lengths[:, None] - 1 - positions
    if kind == "last-and-first":
        positions = torch.cat([torch.zeros_like(positions[:, :1]), positions], 1)
    return ContextVectors(outputs.at(positions), outputs.lengths.clamp(max=positions.shape[1]))


def context_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> ContextVectors:
    if options.code_kind == "learnt":
        vectors, counts = attend_with_codes(outputs, weights("codes"))
    else:
        vectors, counts = choose_outputs(outputs, options.code_kind, options.codes)
    if len(options.poolings) > 1:  # A code stands for each of a candidate's poolings.
        vectors = vectors.repeat(1, 1, len(options.poolings))
    return ContextVectors(vector_modules.apply_modules(vectors, options, weights), counts)


def attend_to_products(products: Tensor, dim: int, absent: Tensor | None) -> Tensor:
    """The score from s_i = y_i . y_cand along `dim`: (sum_i softmax(s)_i y_i) . y_cand is sum_i softmax(s)_i s_i."""
    if products.shape[dim] == 1:
        return products.squeeze(dim)
    logits = products if absent is None else products.masked_fill(absent, -math.inf)
    return (logits.softmax(dim) * products).sum(dim)


def poly_scores(contexts: ContextVectors, candidates: Tensor) -> Tensor:
    """[contexts, vectors, width] and [candidates, width] give [contexts, candidates].

    >>> import torch
    >>> poly_scores(ContextVectors(torch.tensor([[[2.0, 0.0], [0.0, 0.0]]])), torch.eye(2))
    tensor([[1.7616, 0.0000]])
    """
    absent = contexts.absent()
    return attend_to_products(contexts.vectors @ candidates.T, 1, None if absent is None else absent[:, :, None])


SCORING = Dual(context_vectors, text_vectors, poly_scores, attend_to_products)
HEAD = Head(
    SCORING,
    initial_weights,
    keys=(PoolingKeys, vector_modules.ModuleKeys, PolyKeys),
    weight_keys=("codes", "code_kind"),
    describe=lambda options: f"poly-encoder with {options.codes} codes ({options.code_kind})",
    token_floats=lambda options: 3 * options.codes,
)
