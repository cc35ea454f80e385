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
from finetune.search.scoring import Best, pooled_scores
from polyenc_core.arrays import Ints
from polyenc_core.storage import Json

# Of FAQ data with more texts, only the best so many count towards their answers' scores.
_POOLED_TEXTS = 20_000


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

    def reaches(self, min_score: float | None, min_confidence: float | None) -> bool:
        return (min_score is None or self.score >= min_score) and self.confidence >= (min_confidence or 0)

    def to_json(self) -> Json:
        """Without an empty `question` or `fields`."""
        return {key: value for key, value in asdict(self).items() if value not in (None, {})}


class Found(NamedTuple):
    """For one context: the best candidates' rows and scores, best first, out of so many candidates."""

    rows: Ints
    scores: Floats
    candidates: int
    # The rows of the stored questions, nearest first.
    questions: Ints = np.zeros(0, np.int64)
    out_of_scope: float = -math.inf

    def rescored(self, scores: Floats) -> "Found":
        order = (-scores).argsort(kind="stable")
        return Found(self.rows[order], scores[order], len(order), self.questions)


def search_candidates(
    search: Callable[[int, float], Best], index: Index, top: int, fraction: float, logit_scale: float
) -> list[Found]:
    """An answer's score is the log-sum-exp over its text and its stored questions."""
    count = index.candidate_count
    if not index.records.has_questions:
        scores, rows = (part.cpu().numpy() for part in search(min(top, count), fraction))
        return [Found(*best, count) for best in zip(rows, scores, strict=True)]
    texts = max(_POOLED_TEXTS, 10 * top)
    best_texts = search(texts, fraction) if len(index) > texts else search(len(index), 1)
    found = []
    for scores, rows in zip(*(part.cpu().numpy() for part in best_texts), strict=True):
        pooled = pooled_scores(scores, index.records.answers[rows], count, logit_scale)
        best = (-pooled[:-1]).argsort(kind="stable")[:top]
        best = best[pooled[best] > -math.inf]
        found.append(Found(best, pooled[best], count, rows[rows >= count], float(pooled[-1])))
    return found


def _ids(index: Index, ids: dict[Id, Fields], questions: Ints) -> Iterator[tuple[Id, str | None, Fields]]:
    """The `ids` of one text, nearest question first. An id, its question and its fields come from one row."""
    for question, fields_by_id in map(index.record, questions):
        for name, fields in fields_by_id.items():
            if ids.pop(name, None) is not None:
                yield name, question, fields
        if not ids:
            break
    yield from ((name, None, fields) for name, fields in ids.items())


def results_of(found: Found, index: Index, calibration: Calibration, returned: Sequence[str]) -> Iterator[Result]:
    """Best first, with the `returned` fields."""
    if not len(found.rows):
        return
    chances = confidences(calibration, TopScores(found.scores.astype(float), found.candidates, found.out_of_scope))
    answers = index.records.answers[found.questions]
    for row, score, confidence in zip(found.rows.tolist(), found.scores.tolist(), chances.tolist(), strict=True):
        text, ids = index.record(row)
        for name, question, fields in _ids(index, ids, found.questions[answers == row]):
            yield Result(name, text, score, confidence, question, {key: fields.get(key, "") for key in returned})
