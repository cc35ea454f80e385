"""Training on a sheet: the questions of one answer, and the answer itself, are each other's positives.

The loss is that of neighbourhood components analysis (Goldberger et al. 2004), over all texts of the global batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.config import CATCHING_UP, FinetuneConfig
from finetune.data.example_set import ExampleSet
from finetune.data.faq import NO_ANSWER
from finetune.model.texts import TextFormat, Texts
from finetune.ragged import Ragged
from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive, key_of, permutation, uniform
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.gradient_cache import Encoded, Sums, joined_over_ranks
from pretrain.model.packing import to_device

# The purposes of draws, each with a stream of its own.
_ORDER, _HELD_OUT_ORDER, _PARTNER, _ANSWER, _TOKEN_DROPOUT = range(10, 15)


@dataclass(frozen=True)
class FaqBatch:
    """One rank's questions, each with a partner: another question of its answer, or the answer."""

    contexts: Texts
    candidates: Texts
    # Where this rank's questions stand among all.
    first: int
    # [texts, texts] for all ranks' questions and then all partners. What is neither is a negative.
    positives: NDArray[np.bool_]
    excluded: NDArray[np.bool_]

    @property
    def lengths(self) -> Ints:
        return np.concatenate([self.contexts.lengths, self.candidates.lengths])


class _Groups(NamedTuple):
    """The texts that belong to each answer: its questions, and last the answer itself."""

    answers: Ints
    texts: Ragged

    @classmethod
    def of(cls, examples: ExampleSet) -> "_Groups":
        questions, responses = examples.contexts.values, examples.responses
        unanswered = questions[responses.lengths == 0]
        answers = np.concatenate([responses.values, np.full(len(unanswered), NO_ANSWER)])
        pairs = np.unique([answers, np.concatenate([questions[responses.row_of_value], unanswered])], axis=1)
        names, counts = np.unique(pairs[0], return_counts=True)
        has_text = names != NO_ANSWER
        texts = np.insert(pairs[1], counts.cumsum()[has_text], names[has_text])
        return cls(names, Ragged.of(texts, counts + has_text))

    def partners(self, questions: Ints, answers: Ints, keys: Keys) -> Ints:
        """For each question, any other text of its group."""
        groups = self.answers.searchsorted(answers)
        starts, last = self.texts.bounds[groups], self.texts.lengths[groups] - 1
        drawn = self.texts.values[starts + below(keys, np.maximum(1, last))]
        return np.asarray(np.where(drawn == questions, self.texts.values[starts + last], drawn))


def _in_epochs(key: Keys, start: int, stop: int, count: int) -> Ints:
    """Positions `start` to `stop` of an endless run through `count` rows, shuffled anew in each epoch."""
    epochs, positions = np.divmod(np.arange(start, stop), max(1, count))
    orders = [permutation(derive(key, int(epoch)), count)[positions[epochs == epoch]] for epoch in np.unique(epochs)]
    return np.concatenate([np.zeros(0, np.int64), *orders])


class FaqBatches:
    def __init__(
        self, examples: ExampleSet, tokens: Ragged, text_format: TextFormat, config: FinetuneConfig, held_out: int,
        offset: int = 0,
    ) -> None:  # fmt: skip
        """The last `held_out` examples join at the step `all_rows_from`. `offset` is that of `Batches`."""
        self._examples, self._tokens, self._text_format, self._config = examples, tokens, text_format, config
        self._held_out, self._others, self._offset = held_out, len(examples) - held_out, offset
        self._groups = _Groups.of(examples.subset(np.arange(self._others))), _Groups.of(examples)

    def _held_out_before(self, step: int) -> int:
        """How many held-out rows the earlier steps took."""
        if self._config.all_rows_from is None:
            return 0
        share = Fraction(min(CATCHING_UP * self._held_out, len(self._examples)), len(self._examples))
        return math.ceil(max(0, step - self._config.all_rows_from) * self._config.global_batch_size * share)

    def rows(self, step: int) -> Ints:
        seed, size = self._config.seed, self._config.global_batch_size
        held = [self._held_out_before(own) for own in (step, step + 1)]
        others = [self._offset + own * size - before for own, before in zip((step, step + 1), held, strict=True)]
        late = self._others + _in_epochs(key_of(seed, _HELD_OUT_ORDER), held[0], held[1], self._held_out)
        return np.concatenate([_in_epochs(key_of(seed, _ORDER), others[0], others[1], self._others), late])

    def texts(self, step: int) -> tuple[Ints, Ints, Ints]:
        """The global batch's questions, partners and answers."""
        rows, seed = self.rows(step), self._config.seed
        questions, right = self._examples.contexts.take(rows).values, self._examples.responses.take(rows)
        answer_keys, partner_keys = (
            derive(key_of(seed, use, step), np.arange(len(rows))) for use in (_ANSWER, _PARTNER)
        )
        chosen = right.bounds[:-1] + below(answer_keys, np.maximum(1, right.lengths))
        answers = np.where(right.lengths > 0, np.append(right.values, NO_ANSWER)[chosen], NO_ANSWER)
        groups = self._groups[self._held_out_before(step + 1) > 0]
        return questions, groups.partners(questions, answers, partner_keys), answers

    def _after_token_dropout(self, texts: Ints, is_question: NDArray[np.bool_], step: int) -> Ragged:
        """Each text's tokens. A question keeps one at least, and an answer all."""
        tokens = self._tokens.take(texts)
        keys = derive(key_of(self._config.seed, _TOKEN_DROPOUT, step), np.arange(len(tokens.values)))
        kept = (uniform(keys) >= self._config.token_dropout) | ~is_question[tokens.row_of_value]
        return tokens.where(kept | (tokens.where(kept).lengths == 0)[tokens.row_of_value])

    def rank_batch(self, step: int, rank: int, ranks: int) -> FaqBatch:
        questions, partners, answers = self.texts(step)
        # Copies are detected by their tokens.
        keys = self._text_format.candidate_keys(self._tokens, texts := np.concatenate([questions, partners]))
        labels = np.tile(self._text_format.candidate_keys(self._tokens, answers.clip(min=0)), 2)
        in_scope, is_copy = np.tile(answers != NO_ANSWER, 2), keys[:, None] == keys
        positives = (labels[:, None] == labels) & in_scope[:, None] & in_scope & ~is_copy
        # A question that the batch gives two answers is no negative for the texts of either.
        is_given = np.isin(derive(keys[:, None], labels[None]), derive(keys, labels)[in_scope]) & in_scope
        excluded = (is_copy | is_given | is_given.T) & ~positives
        tokens = self._after_token_dropout(texts, texts != np.tile(answers, 2), step)
        first, stop = len(questions) * rank // ranks, len(questions) * (rank + 1) // ranks
        own = np.arange(first, stop)
        contexts = self._text_format.contexts(tokens, Ragged.of(own, np.ones_like(own)))
        return FaqBatch(
            contexts, self._text_format.candidates(tokens, len(questions) + own), first, positives, excluded
        )


def neighbourhood_loss(batch: FaqBatch, ranks: Ranks, sides: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
    """L_i = -log of the sum over positives p of softmax_p(y_i . y). The loss is its mean over the texts that have one.

    As in ranking, one near text of the right answer is enough, so an answer's unlike questions are not forced together.
    Every rank works out the whole loss, which is small beside the towers, and keeps the gradient of its own texts.
    """
    (contexts,), (candidates,) = sides
    size, own = len(batch.positives) // 2, slice(batch.first, batch.first + len(candidates))
    pairs = joined_over_ranks(torch.stack([contexts[:, 0], candidates], 1), batch.first, size, ranks).requires_grad_()
    vectors = pairs.transpose(0, 1).flatten(0, 1)
    positives, excluded = (to_device(mask, ranks.device) for mask in (batch.positives, batch.excluded))
    lowest = torch.finfo(vectors.dtype).min
    scores = (vectors @ vectors.T).masked_fill(excluded, lowest)
    losses = (scores.logsumexp(1) - scores.masked_fill(~positives, lowest).logsumexp(1)).where(positives.any(1), 0)
    anchors = max(1, int(batch.positives.any(1).sum()))
    (gradient,) = torch.autograd.grad(losses.sum() / anchors, pairs)
    hits = positives.gather(1, scores.argmax(1, keepdim=True)).float()
    # As sums over examples, like those of the other losses.
    sums = (values.detach().view(2, size)[:, own].sum() * size / anchors for values in (losses, hits))
    return (gradient[own, :1], gradient[own, 1]), Sums(*sums)
