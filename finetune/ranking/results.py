"""From the rows that a search finds to results: each answer once, with its confidence."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from finetune.ranking.confidence import Calibration, Evidence
from finetune.ranking.index import Index
from finetune.ranking.search import Best
from finetune.ranking.sheet import Match
from finetune.ranking.texts import Id
from polyenc_core.storage import Json

# Of a sheet with more texts, only the best so many count towards their answers' scores.
_SHEET_TEXTS = 20_000


@dataclass(frozen=True)
class Result:
    id: Id
    text: str
    score: float
    # The chance that it is the right answer.
    confidence: float = field(default=0.0, compare=False)
    # From a sheet: the answer's nearest stored question, and the other columns of that row.
    question: str | None = field(default=None, compare=False)
    fields: dict[str, str] = field(default_factory=dict, compare=False)

    def reaches(self, min_score: float | None, min_confidence: float | None) -> bool:
        return (min_score is None or self.score >= min_score) and self.confidence >= (min_confidence or 0)

    def to_json(self) -> Json:
        """What only a sheet has is left out of other results."""
        return {key: value for key, value in asdict(self).items() if value not in (None, {})}


class Found(NamedTuple):
    """For one context, best first, out of so many candidates."""

    results: list[Result]
    candidates: int
    out_of_scope: float = -math.inf


def with_confidences(found: Found, calibration: Calibration) -> list[Result]:
    if not found.results:
        return []
    scores = np.array([result.score for result in found.results])
    confidences = calibration.confidences(Evidence(scores, found.candidates, found.out_of_scope)).tolist()
    return [replace(result, confidence=own) for result, own in zip(found.results, confidences, strict=True)]


def _result(index: Index, match: Match) -> Result:
    question, fields = (None, {}) if match.question is None else index.question(match.question)
    return Result(*index.candidate(match.row), match.score, question=question, fields=fields)


def search_sheet(
    search: Callable[[int, float], Best], index: Index, top: int, fraction: float, logit_scale: float
) -> list[Found]:
    """An answer's score is the log-sum-exp over its own text and its stored questions."""
    assert index.sheet is not None
    count = max(_SHEET_TEXTS, 10 * top)
    scores, rows = search(count, fraction) if len(index) > count else search(len(index), 1)
    found = []
    for own_rows, own_scores in zip(rows.cpu().numpy(), scores.cpu().numpy(), strict=True):
        matches, out_of_scope = index.sheet.matches(own_rows, own_scores, top, logit_scale)
        found.append(Found([_result(index, match) for match in matches], index.sheet.answers, out_of_scope))
    return found
