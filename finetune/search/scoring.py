"""Exact scores, for `Ranker`, `mine`, validation and `evaluate` alike: of given candidates, or of the best."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.data.faq import NO_ANSWER
from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.texts import Tokens
from finetune.model.towers import CrossEncoder, Model
from finetune.model.vectors import CandidateVectors
from finetune.ragged import Ragged, slices
from finetune.search.confidence import Floats
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from pretrain.model.packing import to_device

# The products of one block. On a CPU they should stay in the cache.
_BLOCK_FLOATS = {"cpu": 2**19, "cuda": 2**26}
_VECTORS_AT_ONCE = 512


class Scorer:
    """Candidates are rows of `tokens`. Each distinct one is encoded once, by one of the `ranks`."""

    def __init__(
        self, model: Model, tokens: Tokens, candidates: Ints, batch_tokens: int | None = None, ranks: Any = None
    ) -> None:
        self._model, self._tokens, self._batch_tokens = model, tokens, batch_tokens
        self._distinct, inverse = model.text_format.distinct_candidates(tokens, candidates)
        self._index_of_row = np.zeros(len(tokens), np.int64)
        self._index_of_row[candidates] = inverse
        local = np.array_split(self._distinct, ranks.size)[ranks.rank] if ranks else self._distinct
        self._vectors = model.encode_candidates(tokens, local, batch_tokens)
        if ranks:
            self._vectors = CandidateVectors.joined(ranks.gather(self._vectors.to("cpu"))).to(model.device)

    def _needed(self, rows: Ints) -> tuple[Ints, Ints]:
        """The distinct candidates to score, and the index of each row among them."""
        indices, count = self._index_of_row[rows], len(self._distinct)
        if self._vectors.rows.numel() and count < 4 * len(rows):  # Scoring all vectors is quicker than copying most.
            return np.arange(count), indices
        needed, inverse = np.unique(indices, return_inverse=True)
        return needed, inverse

    def __call__(self, contexts: Ragged, lists: Sequence[Ints]) -> list[Floats]:
        """For each context, the scores of its list of candidates. A GPU is waited for once, not once a context."""
        model, vectors, wanted = self._model, self._vectors, list(map(self._needed, lists))
        needed = Ragged.from_rows([indices for indices, _ in wanted])
        if not len(needed.values):
            found = torch.zeros(0)
        elif isinstance(model, CrossEncoder):
            candidates = Ragged(self._distinct[needed.values], needed.bounds)
            found = model.score_pairs(self._tokens, contexts, candidates, self._batch_tokens)
        else:
            listed = (vectors if len(indices) == len(vectors) else vectors.take(indices) for indices, _ in wanted)
            separate = model.encode_contexts(self._tokens, contexts, self._batch_tokens).separate()
            found = torch.cat(list(map(model.scoring.score, separate, listed)), 1)[0]
        scores = Ragged(found.cpu().numpy(), needed.bounds)
        return [scores[number][inverse] for number, (_, inverse) in enumerate(wanted)]


def pooled_scores(scores: NDArray[Any], groups: Ints, count: int, logit_scale: float) -> NDArray[np.float64]:
    """The log-sum-exp of each of `count` groups of scores, and last that of the group NO_ANSWER.

    >>> pooled_scores(np.array([1.0, 1.0, 3.0]), np.array([0, 0, 1]), 2, 1.0).round(2)
    array([1.69, 3.  , -inf])
    """
    logits, groups = logit_scale * scores.astype(float), np.where(groups == NO_ANSWER, count, groups)
    highest = np.full(count + 1, -np.inf)
    np.maximum.at(highest, groups, logits)
    sums = np.bincount(groups, np.exp(logits - highest[groups]), count + 1)
    return np.asarray((highest + np.log(sums.clip(min=1))) / logit_scale)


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
