"""From scores to the chance that a result is the right one.

A confidence is a softmax over the candidates that are served, and one more outcome: that none of them is right.

    confidence_i = exp(w s_i) / (sum_j exp(w s_j) + exp(w s_none) + exp(w s_out_of_scope))

The sharpness w and the score s_none are fitted on held-out rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]
# A search gives this many scores at least, so that a confidence does not depend on how many results are asked for.
LEADERS = 20
_SHARPNESSES = 2.0 ** np.linspace(-6, 4, 81)


class Evidence(NamedTuple):
    """What a search knows of one context."""

    # The best scores, highest first, of so many candidates.
    scores: Floats
    candidates: int
    # Of a sheet's out-of-scope questions.
    out_of_scope: float = -math.inf

    @classmethod
    def of(cls, scores: Floats, out_of_scope: float = -math.inf) -> "Evidence":
        """From the scores of all candidates, in any order."""
        first = max(0, len(scores) - LEADERS)
        return cls(np.sort(np.partition(scores, first)[first:])[::-1], len(scores), out_of_scope)


class Trial(NamedTuple):
    evidence: Evidence
    # Whether the first result was right.
    hit: float
    weight: float = 1.0


def _log_totals(evidence: Sequence[Evidence], sharpness: float) -> Floats:
    """The logarithm of each denominator, without s_none."""
    leaders = np.full((len(evidence), LEADERS), -np.inf)
    for row, own in zip(leaders, evidence, strict=True):
        row[: len(own.scores)] = sharpness * own.scores[:LEADERS]
    totals = np.logaddexp(np.logaddexp.reduce(leaders, 1), [sharpness * own.out_of_scope for own in evidence])
    # The unseen candidates: past the last leader, exp(w s) is taken to fall with the same power of the rank as before.
    spans = np.log([own.candidates / LEADERS for own in evidence])
    long = (spans > 0) & np.isfinite(leaders[:, -1])
    last, spans = leaders[long, -1], spans[long]
    growth = (1 - (leaders[long, LEADERS // 2 - 1] - last) / math.log(2)) * spans
    growth[growth == 0] = 1e-12
    totals[long] = np.logaddexp(totals[long], last + np.log(LEADERS * spans * np.expm1(growth) / growth))
    return np.asarray(totals)


@dataclass(frozen=True)
class Calibration:
    sharpness: float = 1.0
    no_answer_score: float | None = None
    # The held-out rows that it was fitted on. With none, a confidence is only a softmax.
    rows: int = 0

    def confidences(self, evidence: Evidence) -> Floats:
        """For each of the evidence's scores."""
        (total,) = _log_totals([evidence], self.sharpness)
        if self.no_answer_score is not None:
            total = np.logaddexp(total, self.sharpness * self.no_answer_score)
        return np.asarray(np.exp(np.minimum(0, self.sharpness * evidence.scores.astype(float) - total)))

    @classmethod
    def fit(cls, trials: Sequence[Trial], rows: int) -> Self:
        """The two numbers under which the first results' hits and misses are likeliest."""
        evidence = [trial.evidence for trial in trials]
        best, hits, weights = np.array([(trial.evidence.scores[0], trial.hit, trial.weight) for trial in trials]).T
        spread = max(float(np.ptp(best)), 1e-3)
        no_answer = np.linspace(best.min() - spread, best.max(), 60)
        losses = []
        for sharpness in _SHARPNESSES:
            totals = np.logaddexp(_log_totals(evidence, sharpness), sharpness * no_answer[:, None])
            chances = np.exp(sharpness * best - totals).clip(1e-6, 1 - 1e-6)
            loss = -(hits * np.log(chances) + (1 - hits) * np.log1p(-chances)) @ weights
            # Training used a sharpness of 1. A few rows that are all right must not make the model certain.
            losses.append(loss + math.log(sharpness) ** 2)
        row, column = np.unravel_index(np.argmin(losses), (len(_SHARPNESSES), len(no_answer)))
        return cls(float(_SHARPNESSES[row]), float(no_answer[column]), rows)
