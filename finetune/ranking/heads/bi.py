"""The bi-encoder: one vector for each text, and their dot product."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finetune.ranking.heads.head import ContextVectors, Dual, Head, HeadOptions, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.ranking.outputs import Outputs


def text_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> Tensor:
    """y = red(T(text))"""
    return outputs.reduce(options.reduction, options.reduction_tokens)


def context_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> ContextVectors:
    return ContextVectors(text_vectors(outputs, options, weights)[:, None])


def dot_products(contexts: ContextVectors, candidates: Tensor) -> Tensor:
    """s = y_ctxt . y_cand"""
    return contexts.vectors.squeeze(1) @ candidates.T


SCORING = Dual(context_vectors, text_vectors, dot_products, lambda products, dim, _: products.squeeze(dim))
HEAD = Head(SCORING)
