"""Ranking metrics. Where scores tie, each is its mean over all orders of the tied, so constant scores give chance."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from finetune.search.confidence import Floats
from polyenc_core.storage import Json

CUTOFFS = (1, 2, 5, 10, 50, 100)
METRICS = (*(f"recall@{k}" for k in CUTOFFS), "mrr", "map", "ndcg@10")
# The gain of a right answer at each of the first ten ranks.
_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
_Z = 1.959964  # 95%
_CONFIDENCES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)


@lru_cache(maxsize=65_536)
def _of_ties(ties: tuple[tuple[int, int, int], ...]) -> tuple[float, ...]:
    """`ties` has, for each score of a right answer from the best down: candidates above it, at it, and right at it."""
    answers = sum(right for _, _, right in ties)
    recalls = [
        sum(right * min(1, max(0, (k - above) / size)) for above, size, right in ties) / answers for k in CUTOFFS
    ]
    above, size, right = ties[0]
    positions = np.arange(size - right + 1)
    # The chance that a position holds the first right answer: it holds one, and none before it did.
    holds = right / (size - positions)
    reciprocal_rank = (holds * np.cumprod([1, *(1 - holds[:-1])]) / (above + positions + 1)).sum()
    precision, found = 0.0, 0
    for above, size, right in ties:
        positions = np.arange(size)
        precision += right * ((found + 1 + positions * (right - 1) / max(1, size - 1)) / (above + positions + 1)).mean()
        found += right
    gain = sum(right / size * _DISCOUNTS[above : above + size].sum() for above, size, right in ties)
    return (*recalls, float(reciprocal_rank), float(precision / answers), float(gain / _DISCOUNTS[:answers].sum()))


def example_metrics(scores: Floats, answers: int) -> tuple[float, ...]:
    """`METRICS` for one example, whose first `answers` candidates are the right ones."""
    values, counts = np.unique(scores[:answers], return_counts=True)
    ties = zip(values[::-1], counts[::-1].tolist(), strict=True)
    return _of_ties(tuple((int((scores > value).sum()), int((scores == value).sum()), right) for value, right in ties))


@dataclass(frozen=True)
class Outcome:
    """All that is kept of one example's scores."""

    candidates: int
    best_score: float
    # The chance that the first result is right.
    hit: float
    # These two are None for an example without a right answer.
    metrics: tuple[float, ...] | None
    loss: float | None
    confidence: float | None = None

    @classmethod
    def of(cls, scores: Floats, answers: int, confidence: float | None = None, missed: int = 0) -> "Outcome":
        """`missed` of the right answers are no candidates, and have no scores."""
        best, share, answers = scores.max(), 1 - missed / max(1, answers), answers - missed
        hit = float((scores[:answers] == best).sum() / (scores == best).sum())
        if not answers:
            return cls(len(scores), float(best), hit, (0.0,) * len(METRICS) if missed else None, None, confidence)
        loss = math.log(np.exp(scores - best).sum()) - float((scores[:answers] - best).mean())
        found = zip(METRICS, example_metrics(scores, answers), strict=True)
        shares = {"mrr": 1, "ndcg@10": float(_DISCOUNTS[:answers].sum() / _DISCOUNTS[: answers + missed].sum())}
        metrics = tuple(shares.get(name, share) * value for name, value in found)
        return cls(len(scores), float(best), hit, metrics, loss, confidence)


def _interval(values: Floats, dialogues: Floats) -> list[float]:
    """Wilson's interval, with the effective sample size: the examples of one dialogue are not independent."""
    mean, count = float(values.mean()), len(values)
    errors = np.bincount(np.unique(dialogues, return_inverse=True)[1], values - mean)
    variance = (errors**2).sum() / count**2 * len(errors) / max(1, len(errors) - 1)
    variance = max(variance, values.var() / count)  # A few dialogues may agree by luck.
    effective = mean * (1 - mean) / variance if variance > 1e-18 else count
    centre = mean + _Z**2 / (2 * effective)
    spread = _Z * math.sqrt(max(0, mean * (1 - mean)) / effective + (_Z / (2 * effective)) ** 2)
    return [min(1.0, max(0.0, float((centre + sign * spread) / (1 + _Z**2 / effective)))) for sign in (-1, 1)]


def summarize(outcomes: Sequence[Outcome], dialogues: Floats) -> dict[str, Any]:
    """The means over the examples that have a right answer."""
    answered = np.array([outcome.metrics is not None for outcome in outcomes])
    table = np.array([outcome.metrics for outcome in outcomes if outcome.metrics is not None])
    most = max(outcome.candidates for outcome in outcomes)
    shown = [*(k == 1 or k < most for k in CUTOFFS), True, True, True]
    columns = {name: table[:, column] for column, name in enumerate(METRICS) if shown[column]}
    return {
        "examples": int(answered.sum()),
        "without_answer": int((~answered).sum()),
        "candidates": float(np.mean([outcome.candidates for outcome in outcomes])),
        **{name: float(values.mean()) for name, values in columns.items()},
        "intervals": {name: _interval(values, dialogues[answered]) for name, values in columns.items()},
    }


def _answered(name: str, values: Floats, floors: Iterable[float], hits: Floats, dialogues: Floats) -> list[Json]:
    """For each floor that some context reaches: the fraction answered, and the fraction of those answered right."""
    return [
        {
            name: float(floor),
            "coverage": float(kept.mean()),
            "precision": float(hits[kept].mean()),
            "intervals": {"precision": _interval(hits[kept], dialogues[kept])},
        }
        for floor in floors
        if (kept := values >= floor).any()
    ]


def thresholds(outcomes: Sequence[Outcome], dialogues: Floats) -> list[Json]:
    """For some values of `--min-score`."""
    best, hits = np.array([(outcome.best_score, outcome.hit) for outcome in outcomes]).T
    # Rounded down, so that the number that a user copies is the one that was measured.
    floors = np.unique(np.floor(np.quantile(best, [0, 0.1, 0.25, 0.5, 0.75, 0.9], method="lower") * 1000) / 1000)
    return _answered("min_score", best, floors, hits, dialogues)


def confidence_thresholds(outcomes: Sequence[Outcome], dialogues: Floats) -> list[Json]:
    """For some values of `--min-confidence`."""
    confidences, hits = np.array([(outcome.confidence, outcome.hit) for outcome in outcomes]).T
    return _answered("min_confidence", confidences, _CONFIDENCES, hits, dialogues)
