"""The best candidates for each context, by the exact score and in bounded memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from finetune.ranking.model import ContextVectors
from finetune.ranking.outputs import collapse
from polyenc_core.errors import UserError

# The products of one block. On a CPU they should stay in the cache.
_BLOCK_FLOATS = {"cpu": 2**19, "cuda": 2**26}
_VECTORS_AT_ONCE = 512


class Best(NamedTuple):
    scores: Tensor  # [contexts, top], best first.
    rows: Tensor  # [contexts, top]


def _search_group(vectors: Tensor, counts: Tensor | None, candidates: Tensor, top: int) -> Best:
    (contexts, codes, _), device = vectors.shape, vectors.device
    block = max(top, min(65_536, _BLOCK_FLOATS.get(device.type, 2**19) // (contexts * codes)))
    absent = None if counts is None else torch.arange(codes, device=device) >= counts[:, None]
    best = Best(vectors.new_zeros(contexts, 0), torch.zeros(contexts, 0, dtype=torch.long, device=device))
    flat = vectors.flatten(0, 1)
    for start in range(0, len(candidates), block):
        products = (candidates[start : start + block].to(device) @ flat.T).unflatten(1, (contexts, codes))
        # A score is a weighted mean of its products, so it needs no softmax if their largest is already too low.
        scores = products.amax(2).T  # [contexts, block]
        if not scores.sum().isfinite():
            raise UserError(
                "The candidates' vectors are not all finite, so the index is damaged. Make it again with --overwrite."
            )
        if codes > 1:
            floor = best.scores[:, -1:] if start else -torch.inf
            context, row = (scores >= floor).nonzero(as_tuple=True)
            exact = collapse(products[row, context], 1, None if absent is None else absent[context])
            scores = torch.full_like(scores, -torch.inf).index_put_((context, row), exact)
        own = scores.topk(min(top, scores.shape[1]))
        merged = torch.cat([best.scores, own.values], 1).sort(descending=True, stable=True)
        best = Best(
            merged.values[:, :top], torch.cat([best.rows, own.indices + start], 1).gather(1, merged.indices[:, :top])
        )
    return best


def exact_search(contexts: ContextVectors, candidates: Tensor, top: int) -> Best:
    """`candidates` is [candidates, width], on any device."""
    # With few candidates, more contexts fill a block. A GPU is waited for in each.
    filling = _BLOCK_FLOATS.get(contexts.vectors.device.type, 2**19) // len(candidates)
    size = max(1, max(_VECTORS_AT_ONCE, filling) // contexts.vectors.shape[1])
    groups = (slice(start, start + size) for start in range(0, len(contexts.vectors), size))
    found = [
        _search_group(
            contexts.vectors[group], None if contexts.counts is None else contexts.counts[group], candidates, top
        )
        for group in groups
    ]
    return Best(torch.cat([best.scores for best in found]), torch.cat([best.rows for best in found]))
