"""The scores of answers, which a pool's stored questions may help to find."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.faq import NO_ANSWER, pooled_scores
from finetune.evaluation.scoring import Scored, model_scores
from finetune.model.answer_config import AnswerConfig
from finetune.model.towers import CrossEncoder, DualEncoder
from finetune.ragged import Ragged
from finetune.search.confidence import Floats
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from polyenc_core.storage import replacing

Scorer = Callable[[EvaluationSet], Scored]
# So large that a log-sum-exp is its highest term.
_ONLY_THE_NEAREST = 1e9


class Scores(NamedTuple):
    """Of one example. The right candidates come first."""

    row: int
    candidates: Ints
    scores: Floats
    out_of_scope: float = -math.inf


@dataclass(frozen=True)
class _WithQuestions(EvaluationSet):
    def candidates(self, row: int) -> Ints:
        return np.concatenate([super().candidates(row), self.examples.stored_questions[:, 0]])


def _with_questions(scorer: Scorer, task: EvaluationSet, logit_scale: float, own_text: bool) -> Iterator[Scores]:
    answers = task.examples.stored_questions[:, 1]
    for row, texts, scores in scorer(_WithQuestions(task.examples, task.candidate_count, task.limit, task.ranks)):
        count = len(texts) - len(answers)
        # The questions of answers that this example does not meet form a further group.
        group_of = np.full(len(task.examples.texts), count)
        group_of[texts[:count]] = np.arange(count)
        groups = np.concatenate([np.arange(count), np.where(answers == NO_ANSWER, NO_ANSWER, group_of[answers])])
        if not own_text:
            scores = np.concatenate([np.full(count, scores.min() - 1), scores[count:]])
        pooled = pooled_scores(scores, groups, count + 1, logit_scale)
        yield Scores(row, texts[:count], pooled[:count], float(pooled[-1]))


def as_answers(scored: Scored) -> Iterator[Scores]:
    return (Scores(*example) for example in scored)


def answer_scores(
    model: DualEncoder | CrossEncoder, config: AnswerConfig, tokens: Ragged, task: EvaluationSet,
    batch_tokens: int | None = None,
) -> Iterator[Scores]:  # fmt: skip
    """Of this rank's examples, as `rank` would score them."""
    scorer = partial(model_scores, model, tokens, batch_tokens=batch_tokens)
    if config.matches_questions and len(task.examples.stored_questions):
        return _with_questions(scorer, task, config.logit_scale, own_text=True)
    return as_answers(scorer(task))


def nearest_question_scores(scorer: Scorer, task: EvaluationSet) -> Iterator[Scores]:
    """An answer has the score of its best stored question."""
    return _with_questions(scorer, task, _ONLY_THE_NEAREST, own_text=False)


def save_scores(scored: Iterable[Scores], path: Path) -> None:
    examples = sorted(scored, key=lambda example: example.row)
    rows, _, scores, out_of_scope = zip(*examples, strict=True)
    with replacing(path) as aside, aside.open("wb") as file:
        np.savez(file, rows=rows, scores=np.concatenate(scores), out_of_scope=out_of_scope)


def saved_scores(path: Path, task: EvaluationSet) -> Iterator[Scores]:
    """Of this rank's examples. `task` is the one that they were saved for."""
    try:
        with np.load(path) as saved:
            scores = Ragged.of(saved["scores"], [len(task.candidates(row)) for row in task.rows])
            out_of_scope, fits = saved["out_of_scope"], np.array_equal(saved["rows"], task.rows)
    except Exception:  # zipfile and numpy have many kinds.
        fits = False
    if not fits or scores.bounds[-1] != len(scores.values):
        raise UserError(f"{path} is missing or damaged. Evaluate the model on a task file, with --data.")
    for row, number in zip(task.own_rows.tolist(), task.rows.searchsorted(task.own_rows), strict=True):
        yield Scores(row, task.candidates(row), scores[number], float(out_of_scope[number]))
