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
# An FAQ's users also ask what only resembles a stored question. The weight of such a trial, and the most for them all.
_NEAR_MISS, _NEAR_MISS_ROWS = 0.3, 25
_MOST_ROWS = 1000


def _near_miss_weight(task: EvaluationSet) -> float:
    """Near misses are a prior, which gives way to many rows, and quickly to real out-of-scope questions."""
    if not len(task.examples.stored_questions):
        return 0
    out_of_scope = int((task.examples.responses.lengths[task.rows] == 0).sum())
    return min(_NEAR_MISS, _NEAR_MISS_ROWS / (1 + out_of_scope) / len(task.rows))


def _trials(scored: Iterable[Scores], task: EvaluationSet) -> Iterator[Trial]:
    """Each example as it is, with its right answers taken away, and as a near miss."""
    answers, near_miss = task.examples.responses.lengths, _near_miss_weight(task)
    for row, _, scores, out_of_scope in scored:
        is_best = scores == scores.max()
        yield Trial(TopScores.of(scores, out_of_scope), float(is_best[: answers[row]].sum() / is_best.sum()))
        right, wrong = np.split(scores, [answers[row]])
        if len(right) and len(wrong):
            yield Trial(TopScores.of(wrong, out_of_scope), 0, _UNANSWERABLE)
            if near_miss:
                # Training pushed the other answers away from this question, but draws an unknown one towards some
                # answer. So the right answer keeps half of its lead, and counts as wrong.
                halfway = np.minimum(right, (right + wrong.max()) / 2)
                yield Trial(TopScores.of(np.concatenate([halfway, wrong]), out_of_scope), 0, near_miss)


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
