"""A sheet of questions and answers as candidates: an answer is found by its own text, and by its stored questions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from finetune.ranking.texts import Id
from polyenc_core.arrays import Ints

# In place of the answer of an out-of-scope question.
NO_ANSWER = -1


class StoredQuestion(NamedTuple):
    text: str
    # The index of its answer among the sheet's.
    answer: int
    # The other columns of its row.
    fields: dict[str, str]


class Sheet(dict[Id, str]):
    """The answers by their ids, as in any dict of candidates, with the questions that lead to them."""

    def __init__(self, answers: Mapping[Id, str], questions: Iterable[StoredQuestion]) -> None:
        super().__init__(answers)
        self.questions = list(questions)


def index_entries(candidates: Mapping[Id, str]) -> dict[Any, str]:
    """The candidates, and then a sheet's questions. Each of those has its number, answer and fields for an id."""
    questions = candidates.questions if isinstance(candidates, Sheet) else []
    return dict(candidates) | {
        (number, question.answer, orjson.dumps(question.fields).decode()): question.text
        for number, question in enumerate(questions)
    }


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


class Match(NamedTuple):
    """An answer's row in the index, its score, and the row of its nearest stored question if it has one."""

    row: int
    score: float
    question: int | None


@dataclass(frozen=True)
class IndexedSheet:
    """What the rows of a sheet's index are to each other."""

    answers: int
    # For each row, the row of its answer.
    answer_of: Ints

    @classmethod
    def of(cls, ids: Sequence[Any]) -> Self:
        answer_of = np.array([name[1] if isinstance(name, list) else row for row, name in enumerate(ids)], np.int64)
        answers = sum(not isinstance(name, list) for name in ids)
        if not ((answer_of >= NO_ANSWER) & (answer_of < answers)).all():
            raise ValueError("a question has no answer")
        return cls(answers, answer_of)

    def matches(self, rows: Ints, scores: NDArray[Any], top: int, logit_scale: float) -> tuple[list[Match], float]:
        """From the rows that a search found, best first: the `top` answers, and the out-of-scope questions' score."""
        pooled = pooled_scores(scores, self.answer_of[rows], self.answers, logit_scale)
        questions = rows[rows >= self.answers]
        answers, firsts = np.unique(self.answer_of[questions], return_index=True)
        best = (-pooled[:-1]).argsort(kind="stable")[:top]
        wanted = np.isin(answers, best)
        nearest = dict(zip(answers[wanted].tolist(), questions[firsts[wanted]].tolist(), strict=True))
        found = [Match(row, float(pooled[row]), nearest.get(row)) for row in best.tolist()]
        return [match for match in found if match.score > -math.inf], float(pooled[-1])
