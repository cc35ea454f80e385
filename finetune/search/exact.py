"""The best candidates for each context, by the exact score and in bounded memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.vectors import CandidateVectors
from finetune.ragged import slices
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from pretrain.model.packing import to_device

# The products of one block. On a CPU they should stay in the cache.
_BLOCK_FLOATS = {"cpu": 2**19, "cuda": 2**26}
_VECTORS_AT_ONCE = 512


class Best(NamedTuple):
    scores: Tensor  # [contexts, top], best first.
    rows: Tensor  # [contexts, top]

    @classmethod
    def joined(cls, parts: list["Best"]) -> "Best":
        return cls(torch.cat([part.scores for part in parts]), torch.cat([part.rows for part in parts]))


def _finite(scores: Tensor) -> Tensor:
    if not scores.sum().isfinite():
        raise UserError(
            "The candidates' vectors are not all finite, so the index is damaged. Make it again with --overwrite."
        )
    return scores


def _search_group(scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int) -> Best:
    vectors, absent = contexts.vectors, contexts.absent()
    (count, codes, _), device = vectors.shape, vectors.device
    size = max(top, min(65_536, _BLOCK_FLOATS.get(device.type, 2**19) // (count * codes)))
    best = Best(vectors.new_zeros(count, 0), torch.zeros(count, 0, dtype=torch.long, device=device))
    for start in range(0, len(candidates), size):
        block = candidates[start : start + size].to(device)
        if scoring.mean_of_products is None or block.per_token:
            scores = _finite(scoring.score(contexts, block))
        else:
            products = (block.rows @ vectors.flatten(0, 1).T).unflatten(1, (count, codes))
            scores = _finite(products.amax(2).T)  # [contexts, block]
            if codes > 1:  # The mean is needed only where the largest product is not already too low.
                context, row = (scores >= (best.scores[:, -1:] if start else -torch.inf)).nonzero(as_tuple=True)
                exact = scoring.mean_of_products(products[row, context], 1, None if absent is None else absent[context])
                scores = torch.full_like(scores, -torch.inf).index_put_((context, row), exact)
        local = scores.topk(min(top, scores.shape[1]))
        merged = torch.cat([best.scores, local.values], 1).sort(descending=True, stable=True)
        best = Best(
            merged.values[:, :top], torch.cat([best.rows, local.indices + start], 1).gather(1, merged.indices[:, :top])
        )
    return best


def exact_search(scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int) -> Best:
    """`candidates` may be on any device."""
    # With few candidates, more contexts fill a block. A GPU is waited for in each.
    filling = _BLOCK_FLOATS.get(contexts.vectors.device.type, 2**19) // len(candidates)
    size = max(1, max(_VECTORS_AT_ONCE, filling) // contexts.vectors.shape[1])
    groups = map(contexts.take, slices(len(contexts.vectors), size))
    return Best.joined([_search_group(scoring, group, candidates, top) for group in groups])


def best_among(scoring: Dual, context: ContextVectors, candidates: CandidateVectors, rows: Ints, top: int) -> Best:
    """The exact search of one context, in the `rows` that an approximate one has proposed."""
    best = exact_search(scoring, context, candidates.take(rows), top)
    return Best(best.scores, to_device(rows, best.rows.device)[best.rows])
