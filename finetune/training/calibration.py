"""The held-out trials that a confidence is fitted on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import FEW_ANSWERS
from finetune.evaluation.scoring import Scores, TaskScorer
from finetune.model.head_config import Calibration
from finetune.search.confidence import TopScores, Trial, fit_calibration

# With fewer, two fitted numbers would be mostly noise.
FEWEST_ROWS = 20
# Users also ask what no candidate answers, which task files seldom show. One context in twenty is taken to be such.
_UNANSWERABLE = 0.05
_MOST_ROWS = 1000


def _trials(scored: Iterable[Scores], task: EvaluationSet) -> Iterator[Trial]:
    """Each example as it is, and again with its right answers taken away."""
    answers = task.examples.responses.lengths
    for row, _, scores, out_of_scope in scored:
        is_best = scores == scores.max()
        yield Trial(TopScores.of(scores, out_of_scope), float(is_best[: answers[row]].sum() / is_best.sum()))
        if 0 < answers[row] < len(scores):
            yield Trial(TopScores.of(scores[answers[row] :], out_of_scope), 0, _UNANSWERABLE)


def calibrate(scored: list[Scores], task: EvaluationSet, scorer: TaskScorer | None) -> Calibration:
    """`scorer` scores as `rank` does, if that is cheap. The examples then also meet many more candidates."""
    if len(scored) < FEWEST_ROWS:
        return Calibration()
    trials = list(_trials(scored, task))
    if scorer and not len(task.examples.pool):
        pool = np.unique(task.examples.responses.take(task.rows).values)[:FEW_ANSWERS]
        served = EvaluationSet(replace(task.examples, pool=pool), None, min(len(task.rows), _MOST_ROWS))
        trials += _trials(scorer(served), served)
    return fit_calibration(trials, len(scored))
