"""A step's examples and negatives. They follow from the seed and the step, and never from the ranks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune.config import FinetuneConfig
from finetune.data.example_set import ExampleSet
from finetune.model.texts import TextFormat, Texts
from finetune.ragged import Ragged, side_by_side
from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive, key_of, permutation
from shards.blocks import concatenated_ranges


@dataclass(frozen=True)
class DualBatch:
    """One rank's contexts, each to be scored against the candidates of all ranks."""

    contexts: Texts
    candidates: Texts
    # Where this rank's candidates stand among all.
    first_candidate: int
    targets: Ints  # [contexts]
    # [contexts, all candidates]: other copies of a right answer.
    excluded: NDArray[np.bool_]

    @property
    def lengths(self) -> Ints:
        return np.concatenate([self.contexts.lengths, self.candidates.lengths])


@dataclass(frozen=True)
class CrossBatch:
    """Each example's pairs stand together, the right one first."""

    pairs: Texts
    bounds: Ints  # [examples + 1]

    @property
    def example_tokens(self) -> Ints:
        return np.diff(self.pairs.tokens.bounds[self.bounds])

    def pairs_of(self, examples: list[int]) -> Texts:
        return self.pairs.take(concatenated_ranges(self.bounds[examples], np.diff(self.bounds)[examples]))


# The purposes of draws, each with a stream of its own: those of an epoch, and those of an example.
_ORDER, _CANDIDATES = range(2)
_ANSWER, _SUPPLIED_NEGATIVES, _DRAWN_NEGATIVES = range(3)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> Ints:
    return permutation(key_of(seed, _ORDER, epoch), count)


class Batches:
    def __init__(
        self, examples: ExampleSet, tokens: Ragged, text_format: TextFormat, config: FinetuneConfig, offset: int = 0
    ) -> None:
        """`offset` moves every step by that many examples, for a run that continues another."""
        self._offset = offset
        self._examples, self._tokens, self._text_format, self._config = examples, tokens, text_format, config

    def _keys(self, texts: NDArray[Any]) -> Keys:
        return self._text_format.candidate_keys(self._tokens, texts)

    def _rows(self, step: int) -> tuple[Ints, Keys]:
        """The examples, each with a key for its draws in this epoch."""
        seed, size, count = self._config.seed, self._config.global_batch_size, len(self._examples)
        epochs, positions = np.divmod(self._offset + step * size + np.arange(size), count)
        rows = np.concatenate(
            [_epoch_order(seed, int(epoch), count)[positions[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        return rows, derive(derive(key_of(seed, _CANDIDATES), epochs), rows)

    def _candidates(self, rows: Ints, keys: Keys) -> Ragged:
        """For each example one of its right answers, then its negatives."""
        right, wrong = self._examples.responses.take(rows), self._examples.negatives.take(rows)
        chosen = right.values[right.bounds[:-1] + below(derive(keys, _ANSWER), right.lengths)]
        draws = derive(derive(keys, _SUPPLIED_NEGATIVES)[wrong.row_of_value], wrong.position_of_value)
        wrong = Ragged(wrong.values[np.lexsort((draws, wrong.row_of_value))], wrong.bounds)
        if self._config.hard_negatives is not None:
            wrong = wrong.where(wrong.position_of_value < self._config.hard_negatives)
        if self._config.head.reads_pairs:
            wrong = self._cross_negatives(right, wrong, derive(keys, _DRAWN_NEGATIVES))
        return side_by_side([Ragged(chosen, np.arange(len(rows) + 1)), wrong], len(rows))

    def _cross_negatives(self, right: Ragged, supplied: Ragged, keys: Keys) -> Ragged:
        """The supplied ones, or else other examples' responses; but never a right answer."""
        count, responses, lacks = self._config.drawn_negatives, self._examples.responses.values, supplied.lengths == 0
        # More are drawn than needed, since some turn out to be the right answer.
        draws = below(derive(keys[lacks, None], np.arange(4 * count)), len(responses))
        wrong = side_by_side([supplied, Ragged.of(responses[draws.ravel()], 4 * count * lacks)], len(keys))
        wrong_keys, right_keys = (derive(self._keys(texts.values), texts.row_of_value) for texts in (wrong, right))
        wrong = wrong.where(~np.isin(wrong_keys, right_keys))
        return wrong.where(~lacks[wrong.row_of_value] | (wrong.position_of_value < count))

    def rank_batch(self, step: int, rank: int, ranks: int) -> DualBatch | CrossBatch:
        rows, keys = self._rows(step)
        start, end = (len(rows) * edge // ranks for edge in (rank, rank + 1))
        contexts = self._examples.contexts.take(rows[start:end])
        if self._config.head.reads_pairs:
            own = self._candidates(rows[start:end], keys[start:end])
            return CrossBatch(self._text_format.pairs(self._tokens, contexts, own), own.bounds)
        candidates = self._candidates(rows, keys)
        first, targets = int(candidates.bounds[start]), candidates.bounds[start:end]
        excluded = self._right_answers(rows, start, end, self._keys(candidates.values))
        excluded[np.arange(end - start), targets] = False
        own_candidates = self._text_format.candidates(self._tokens, candidates.values[first : candidates.bounds[end]])
        return DualBatch(self._text_format.contexts(self._tokens, contexts), own_candidates, first, targets, excluded)

    def _right_answers(self, rows: Ints, start: int, end: int, candidate_keys: Keys) -> NDArray[np.bool_]:
        """For each of a rank's contexts, the candidates that any example of the batch gives as its answer."""
        responses, contexts = self._examples.responses.take(rows), self._examples.contexts.take(rows).hashes()
        right = derive(contexts[responses.row_of_value], self._keys(responses.values))
        return np.isin(derive(contexts[start:end, None], candidate_keys[None]), right)
