"""The scores of contexts against given candidates, for `Ranker`, reranking, validation and `evaluate` alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from finetune.data.faq import NO_ANSWER
from finetune.model.texts import Tokens
from finetune.model.towers import CrossEncoder, Model
from finetune.model.vectors import CandidateVectors
from finetune.ragged import Ragged
from finetune.search.confidence import Floats
from polyenc_core.arrays import Ints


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
