"""Fitting a model's confidence on held-out rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.shape import FEW_ANSWERS
from finetune.evaluation.answers import Scores
from finetune.search.confidence import Calibration, Evidence, Trial

# With fewer, two fitted numbers would be mostly noise.
FEWEST_ROWS = 20
# Users also ask what no candidate answers, which task files seldom show. One context in twenty is taken to be such.
_UNANSWERABLE = 0.05
_MOST_ROWS = 1000


def against_a_pool(task: EvaluationSet) -> EvaluationSet:
    """The same examples against many more candidates, as in an index."""
    pool = np.unique(task.examples.responses.take(task.rows).values)[:FEW_ANSWERS]
    return EvaluationSet(replace(task.examples, pool=pool), None, min(len(task.rows), _MOST_ROWS))


def trials(scored: Iterable[Scores], task: EvaluationSet) -> Iterator[Trial]:
    """Each example as it is, and again with its right answers taken away."""
    answers = task.examples.responses.lengths
    for row, _, scores, out_of_scope in scored:
        is_best = scores == scores.max()
        yield Trial(Evidence.of(scores, out_of_scope), float(is_best[: answers[row]].sum() / is_best.sum()))
        if 0 < answers[row] < len(scores):
            yield Trial(Evidence.of(scores[answers[row] :], out_of_scope), 0, _UNANSWERABLE)


def calibrate(found: list[Trial], rows: int) -> Calibration:
    return Calibration.fit(found, rows) if rows >= FEWEST_ROWS else Calibration()
