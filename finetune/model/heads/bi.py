"""The bi-encoder: one vector for each text, and their dot product."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finetune.model.heads.head import ContextVectors, Dual, Head, HeadOptions, PoolingKeys, Weights
from finetune.model.heads.vector_modules import ModuleKeys, apply_modules, initial_weights

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.outputs import Outputs


_CONTEXT, _CANDIDATE = range(2)


def text_vectors(outputs: Outputs, options: HeadOptions, weights: Weights, side: int = _CANDIDATE) -> Tensor:
    """y = red(T(text))"""
    pooled = outputs.reduce(options.reduction, options.reduction_tokens, options.unpooled_tokens[side])
    return apply_modules(pooled, options, weights)


def context_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> ContextVectors:
    return ContextVectors(text_vectors(outputs, options, weights, _CONTEXT)[:, None])


def dot_products(contexts: ContextVectors, candidates: Tensor) -> Tensor:
    """s = y_ctxt . y_cand"""
    return contexts.vectors.squeeze(1) @ candidates.T


SCORING = Dual(context_vectors, text_vectors, dot_products, lambda products, dim, _: products.squeeze(dim))
HEAD = Head(SCORING, initial_weights, keys=(PoolingKeys, ModuleKeys))
