"""Exact scores, for `Ranker`, `mine`, validation and `evaluate` alike: of given candidates, or of the best."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.data.faq import NO_ANSWER
from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.towers import CrossEncoder
from finetune.model.vectors import CandidateVectors
from finetune.ragged import Ragged, side_by_side, slices
from finetune.search.confidence import Floats
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from pretrain.model.packing import to_device

# The products of one block. On a CPU they should stay in the cache.
_BLOCK_FLOATS = {"cpu": 2**19, "cuda": 2**26}
_VECTORS_AT_ONCE = 512
_LEXICAL_FLOATS = 2**24
# From a context's number, what is added to each candidate's score.
Lexical = Callable[[int], Floats]


class Scorer:
    """The neural scores of candidates, which are rows of `texts`. Each distinct passage is encoded once, by one rank.

    Those that are `whole` are split into passages, and the others cut. Vectors that the `earlier` scorer has are kept.
    """

    def __init__(
        self, stored: StoredModel, texts: Iterable[str], candidates: Ints, whole: Ints,
        batch_tokens: int | None = None, ranks: Any = None, earlier: "Scorer | None" = None,
    ) -> None:  # fmt: skip
        self._stored, self._batch_tokens, self.texts = stored, batch_tokens, list(texts)
        model, tokens = stored.model, stored.tokenize(self.texts)
        long = whole[tokens.as_candidates.lengths[whole] > model.text_format.max_candidate_tokens]
        split, counts = stored.split([self.texts[row] for row in long]), np.zeros(len(tokens), np.int64)
        counts[long] = [len(passages) - 1 for passages in split]
        # For each text, the rows of its passages. The first is the text itself, which is then cut.
        further = Ragged.of(len(tokens) + np.arange(counts.sum()), counts)
        self.passages = side_by_side([Ragged(np.arange(len(tokens)), np.arange(len(tokens) + 1)), further], len(tokens))
        self.texts += (added := [passage for passages in split for passage in passages[1:]])
        self._tokens = tokens.plus(stored.tokenize(added)) if added else tokens
        rows = self.passages.take(candidates).values
        self._distinct, inverse = model.text_format.distinct_candidates(self._tokens, rows)
        self._index_of_row = np.zeros(len(self._tokens), np.int64)
        self._index_of_row[rows] = inverse
        self._keys = model.text_format.candidate_keys(self._tokens, self._distinct)
        self._vectors = self._encoded(ranks, earlier)

    def _encoded(self, ranks: Any, earlier: "Scorer | None") -> CandidateVectors:
        model, old, known = self._stored.model, np.zeros(0, np.int64), np.zeros(0, np.int64)
        if earlier:
            _, old, known = np.intersect1d(self._keys, earlier._keys, return_indices=True)
        fresh = np.setdiff1d(np.arange(len(self._distinct)), old)
        local = np.array_split(fresh, ranks.size)[ranks.rank] if ranks else fresh
        vectors = model.encode_candidates(self._tokens, self._distinct[local], self._batch_tokens)
        if ranks:
            vectors = CandidateVectors.joined(ranks.gather(vectors.to("cpu"))).to(model.device)
        if not earlier:
            return vectors
        return CandidateVectors.joined([earlier._vectors.take(known), vectors]).take(np.append(old, fresh).argsort())

    def _needed(self, rows: Ints) -> tuple[Ints, Ints]:
        """The distinct candidates to score, and the index of each row among them."""
        indices, count = self._index_of_row[rows], len(self._distinct)
        if self._vectors.rows.numel() and count < 4 * len(rows):  # Scoring all vectors is quicker than copying most.
            return np.arange(count), indices
        needed, inverse = np.unique(indices, return_inverse=True)
        return needed, inverse

    def __call__(self, contexts: Ragged, lists: Sequence[Ints]) -> list[Floats]:
        """For each context, the scores of its list of candidates."""
        if len(self.passages.values) == len(self.passages):
            return self.of_passages(contexts, lists)
        parts = [self.passages.take(rows) for rows in lists]
        found = self.of_passages(contexts, [part.values for part in parts])
        return [np.maximum.reduceat(scores, part.bounds[:-1]) for scores, part in zip(found, parts, strict=True)]

    def of_passages(self, contexts: Ragged, lists: Sequence[Ints]) -> list[Floats]:
        """A GPU is waited for once, not once a context."""
        model, vectors, wanted = self._stored.model, self._vectors, list(map(self._needed, lists))
        needed = Ragged.from_rows([indices for indices, _ in wanted])
        if not len(needed.values):
            found = torch.zeros(0)
        elif isinstance(model, CrossEncoder):
            candidates = Ragged(self._distinct[needed.values], needed.bounds)
            found = model.score_pairs(self._tokens, contexts, candidates, self._batch_tokens)
        else:
            listed = (vectors if len(indices) == len(vectors) else vectors.take(indices) for indices, _ in wanted)
            weights = self._stored.answers.turn_weights
            separate = model.encode_contexts(self._tokens, contexts, self._batch_tokens, weights).separate()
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


def _search_group(
    scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int, offsets: Floats | None
) -> Best:
    vectors, absent = contexts.vectors, contexts.absent()
    (count, codes, _), device = vectors.shape, vectors.device
    size = max(top, min(65_536, _BLOCK_FLOATS.get(device.type, 2**19) // (count * codes)))
    best = Best(vectors.new_zeros(count, 0), torch.zeros(count, 0, dtype=torch.long, device=device))
    added = None if offsets is None else to_device(offsets.astype(np.float32), device)
    for start in range(0, len(candidates), size):
        block = candidates[start : start + size].to(device)
        extra = vectors.new_zeros(1, 1).expand(count, len(block)) if added is None else added[:, start : start + size]
        if scoring.mean_of_products is None or block.per_token:
            scores = _finite(scoring.score(contexts, block)) + extra
        else:
            products = (block.rows @ vectors.flatten(0, 1).T).unflatten(1, (count, codes))
            scores = _finite(products.amax(2).T) + extra  # [contexts, block]
            if codes > 1:  # The mean is needed only where the largest product is not already too low.
                context, row = (scores >= (best.scores[:, -1:] if start else -torch.inf)).nonzero(as_tuple=True)
                exact = scoring.mean_of_products(products[row, context], 1, None if absent is None else absent[context])
                scores = torch.full_like(scores, -torch.inf).index_put_((context, row), exact + extra[context, row])
        local = scores.topk(min(top, scores.shape[1]))
        merged = torch.cat([best.scores, local.values], 1).sort(descending=True, stable=True)
        best = Best(
            merged.values[:, :top], torch.cat([best.rows, local.indices + start], 1).gather(1, merged.indices[:, :top])
        )
    return best


def exact_search(
    scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int, lexical: Lexical | None = None
) -> Best:
    """`candidates` may be on any device."""
    # With few candidates, more contexts fill a block. A GPU is waited for in each.
    filling = _BLOCK_FLOATS.get(contexts.vectors.device.type, 2**19) // len(candidates)
    size = max(_VECTORS_AT_ONCE, filling) // contexts.vectors.shape[1]
    size = max(1, min(size, _LEXICAL_FLOATS // len(candidates)) if lexical else size)
    numbers, found = range(len(contexts.vectors)), []
    for group in slices(len(numbers), size):
        offsets = np.stack([lexical(number) for number in numbers[group]]) if lexical else None
        found.append(_search_group(scoring, contexts.take(group), candidates, top, offsets))
    return Best.joined(found)
