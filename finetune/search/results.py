"""From the rows that a search finds to results: each id once, with its confidence."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from finetune.data.faq import Fields, Id
from finetune.model.head_config import Calibration
from finetune.search.confidence import Floats, TopScores, confidences
from finetune.search.index import Index
from polyenc_core.arrays import Ints
from polyenc_core.storage import Json


@dataclass(frozen=True)
class Result:
    id: Id
    text: str
    score: float
    # The chance that its text is the right answer.
    confidence: float = field(default=0.0, compare=False)
    # From FAQ data: its nearest stored question.
    question: str | None = field(default=None, compare=False)
    # The named columns of its row.
    fields: dict[str, str] = field(default_factory=dict, compare=False)
    # Of a text that was split into passages: the best one.
    passage: str | None = field(default=None, compare=False)

    def reaches(self, min_score: float | None, min_confidence: float | None) -> bool:
        return (min_score is None or self.score >= min_score) and self.confidence >= (min_confidence or 0)

    def to_json(self) -> Json:
        """Without an empty `question`, `fields` or `passage`."""
        return {key: value for key, value in asdict(self).items() if value not in (None, {})}


class Found(NamedTuple):
    """For one context: the best candidates' rows and scores, best first, out of so many candidates."""

    rows: Ints
    scores: Floats
    candidates: int
    # The rows of the stored questions, nearest first.
    questions: Ints = np.zeros(0, np.int64)
    out_of_scope: float = -math.inf

    def questions_of(self, row: int, index: Index) -> Ints:
        return self.questions.compress(index.records.answers[self.questions] == row)

    def rescored(self, scores: Floats) -> "Found":
        order = (-scores).argsort(kind="stable")
        return Found(self.rows[order], scores[order], len(order), self.questions)


def _ids(index: Index, entries: list[tuple[Id, Fields]], questions: Ints) -> Iterator[tuple[Id, str | None, Fields]]:
    """The ids of one text, nearest question first. An id, its question and its fields come from one row."""
    ids: dict[Id, Fields] = {}
    for name, fields in entries:
        ids.setdefault(name, fields)
    for question, asked_in in map(index.record, questions):
        for name, fields in asked_in:
            if ids.pop(name, None) is not None:
                yield name, question, fields
        if not ids:
            break
    yield from ((name, None, fields) for name, fields in ids.items())


def results_of(
    found: Found, index: Index, calibration: Calibration, returned: Sequence[str], passage: Callable[[int], str | None]
) -> Iterator[Result]:
    """Best first, with the `returned` fields."""
    if not len(found.rows):
        return
    chances = confidences(calibration, TopScores(found.scores.astype(float), found.candidates, found.out_of_scope))
    for row, score, confidence in zip(found.rows.tolist(), found.scores.tolist(), chances.tolist(), strict=True):
        (text, entries), best = index.record(row), passage(row)
        for name, question, fields in _ids(index, entries, found.questions_of(row, index)):
            yield Result(name, text, score, confidence, question, {key: fields.get(key, "") for key in returned}, best)
