"""Fitting a score's weights after training, on held-out rows: those of its lexical part, and of its turns.

Inside the training loss they would follow the training rows, which the towers learn by heart.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.evaluation.scoring import ModelScorer, Scores
from finetune.model.head_config import AnswerConfig, Lexicon
from finetune.model.heads.turns import prior_weights
from finetune.ragged import Ragged
from finetune.search.confidence import Floats
from finetune.search.lexical import Query, count_terms, term_features
from polyenc_core.arrays import Ints
from polyenc_core.draws import key_of, permutation

_MOST_ROWS = 1000
_COUNTED_TEXTS, _COUNTING_SEED = 200_000, 9
# Of a large pool, an example keeps only the best so many wrong candidates by each feature.
_RIVALS = 50
# Of the weights' logarithms around their priors. It decides only where rows are few.
_PRIOR_DEVIATION = 1.5
_LEXICAL_PRIOR = (0.3, 0.3, 0.3, 0.3)
# The weights are divided by that of the neural score, so that must not vanish.
_LOWEST_NEURAL_WEIGHT = 1 / 32


def counted_lexicon(
    train: ExampleSet, scorer: ModelScorer, valid: EvaluationSet, earlier: Lexicon | None = None
) -> Lexicon:
    """From the training texts and the pool, unless an `earlier` model has counted more. Its weights are not fitted."""

    def sample(examples: ExampleSet, texts: Ints) -> list[str]:
        return examples.strings(texts[permutation(key_of(_COUNTING_SEED), len(texts))[:_COUNTED_TEXTS]])

    texts = sample(train, np.union1d(train.contexts.values, train.candidate_texts))
    texts += sample(valid.examples, valid.examples.pool)
    counted = count_terms(dict.fromkeys(texts), float(scorer.bags(valid).lengths[:-1].mean()))
    return earlier if earlier and earlier.texts > counted.texts else counted


def fitted_turns(scorer: ModelScorer, valid: EvaluationSet) -> int:
    """How many turns have a weight that these rows can fit."""
    return (scorer.stored.model.text_format.turns or 0) if (valid.examples.contexts.lengths > 1).any() else 0


def _turn_features(scorer: ModelScorer, task: EvaluationSet, turns: int) -> Iterator[list[Floats]]:
    """For each turn from the last back, each example's scores if that were its whole context."""
    contexts = task.examples.contexts
    for back in range(turns):
        alone = contexts.values[np.maximum(contexts.bounds[:-1], contexts.bounds[1:] - 1 - back)]
        single = replace(task, examples=replace(task.examples, contexts=Ragged(alone, np.arange(len(alone) + 1))))
        yield [scores * (contexts.lengths[row] > back) for row, _, scores, _ in scorer.neural(single)]


def _lexical_features(scorer: ModelScorer, task: EvaluationSet, lexicon: Lexicon) -> list[Floats]:
    """For each example, [4, candidates]."""
    bags, examples, found = scorer.bags(task), task.examples, []
    for row in task.rows:
        terms, features = term_features(lexicon, examples.strings(examples.contexts[row]))
        documents = task.all_candidates.searchsorted(task.candidates(row))
        found.append(
            np.stack([Query(terms, column, lexicon.average_length).scores(bags, documents) for column in features.T])
        )
    return found


class _Table:
    """The examples that have a right answer, padded to [examples, candidates, features]."""

    def __init__(self, features: list[Floats], answers: list[int]) -> None:
        rows, marks = [], []
        for table, right in zip(features, answers, strict=True):
            if right:
                kept = np.union1d(np.arange(right), (-table).argsort(1, kind="stable")[:, :_RIVALS])
                rows.append(torch.from_numpy(table.T[kept].astype(float)))
                marks.append(torch.from_numpy(np.where(kept < right, 2, 1)))
        self.features, kinds = pad_sequence(rows, True), pad_sequence(marks, True)
        self.is_right, self.is_padding = kinds == 2, kinds == 0

    def _scores(self, weights: Tensor) -> Tensor:
        return (self.features[:, :, : len(weights)] @ weights).masked_fill(self.is_padding, -torch.inf)

    def loss(self, weights: Tensor) -> Tensor:
        """The softmax cross-entropy, summed over the examples."""
        scores = self._scores(weights)
        return (scores.logsumexp(1) - scores.where(self.is_right, 0).sum(1) / self.is_right.sum(1)).sum()

    def mean_reciprocal_rank(self, weights: Tensor) -> float:
        scores = self._scores(weights)
        best_right = scores.masked_fill(~self.is_right, -torch.inf).amax(1, keepdim=True)
        return float((1 / (1 + ((scores >= best_right) & ~self.is_right).sum(1))).mean())

    @torch.enable_grad()
    def fit(self, prior: tuple[float, ...]) -> Tensor:
        """Positive weights for the first features."""
        centre, floor = torch.tensor(prior).double().log(), _LOWEST_NEURAL_WEIGHT * torch.eye(len(prior))[0]
        logs = centre.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([logs], max_iter=100, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            total = (
                self.loss(floor + logs.clamp(max=10).exp()) + ((logs - centre) / _PRIOR_DEVIATION).square().sum() / 2
            )
            (mean := total / len(self.features)).backward()
            return mean

        optimizer.step(objective)
        return floor + logs.detach().exp()


def fit_weights(
    scorer: ModelScorer, neural: list[Scores], valid: EvaluationSet, lexicon: Lexicon | None
) -> AnswerConfig:
    """`neural` has the scores of `valid`, unless turns are fitted. A lexical part must gain more than chance would."""
    task = replace(valid, limit=min(len(valid.rows), _MOST_ROWS))
    turns = fitted_turns(scorer, valid)
    by_row = {example.row: example.scores for example in neural}
    columns = list(_turn_features(scorer, task, turns)) if turns else [[by_row[row] for row in task.rows]]
    columns += [_lexical_features(scorer, task, lexicon)] if lexicon else []
    table = _Table(
        list(map(np.vstack, zip(*columns, strict=True))), task.examples.responses.lengths[task.rows].tolist()
    )
    weights = table.fit(prior := prior_weights(turns or 1))
    if lexicon:
        both = table.fit(prior + _LEXICAL_PRIOR)
        is_likelier = table.loss(weights) - table.loss(both) > math.log(len(table.features))  # Schwarz's criterion.
        weights = (
            both if is_likelier and table.mean_reciprocal_rank(both) > table.mean_reciprocal_rank(weights) else weights
        )
    # Three digits, so that rounding on another machine seldom makes another model.
    shares = tuple(float(f"{weight:.3g}") for weight in (weights / weights[0]).tolist())
    fitted = replace(lexicon, weights=shares[len(prior) :]) if lexicon and shares[len(prior) :] else None
    return replace(
        scorer.stored.answers, turn_weights=shares[:turns] or scorer.stored.answers.turn_weights, lexicon=fitted
    )
