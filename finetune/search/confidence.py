"""From scores to the chance that a result is the right one.

A confidence is a softmax over the candidates that are served, and one more outcome: that none of them is right.

    confidence_i = exp(w s_i) / (sum_j exp(w s_j) + exp(w s_none) + exp(w s_out_of_scope))

The inverse temperature w and the score s_none are fitted on held-out rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.model.head_config import Calibration

Floats = NDArray[Any]
# A search gives this many scores at least, so that a confidence does not depend on how many results are asked for.
TOP_K = 20
# The standard deviation of the first results' logits in good models, and the multiples of it that are tried.
_USUAL_DEVIATION, _MULTIPLES = 3, 2.0 ** np.linspace(-6, 4, 81)


class TopScores(NamedTuple):
    """What a search knows of one context."""

    # The best scores, highest first, of so many candidates.
    scores: Floats
    candidates: int
    # Of the stored out-of-scope questions.
    out_of_scope: float = -math.inf

    @classmethod
    def of(cls, scores: Floats, out_of_scope: float = -math.inf) -> "TopScores":
        """From the scores of all candidates, in any order."""
        first = max(0, len(scores) - TOP_K)
        return cls(np.sort(np.partition(scores, first)[first:])[::-1], len(scores), out_of_scope)


class Trial(NamedTuple):
    top: TopScores
    # Whether the first result was right.
    hit: float
    weight: float = 1.0


def _log_totals(tops: Sequence[TopScores], inverse_temperature: float) -> Floats:
    """The logarithm of each denominator, without s_none."""
    logits = np.full((len(tops), TOP_K), -np.inf)
    for row, top in zip(logits, tops, strict=True):
        row[: len(top.scores)] = inverse_temperature * top.scores[:TOP_K]
    totals = np.logaddexp(np.logaddexp.reduce(logits, 1), [inverse_temperature * top.out_of_scope for top in tops])
    # The unseen candidates: past the top k, exp(w s) is taken to fall with the same power of the rank as before.
    spans = np.log([top.candidates / TOP_K for top in tops])
    long = (spans > 0) & np.isfinite(logits[:, -1])
    last, spans = logits[long, -1], spans[long]
    growth = (1 - (logits[long, TOP_K // 2 - 1] - last) / math.log(2)) * spans
    growth[growth == 0] = 1e-12
    totals[long] = np.logaddexp(totals[long], last + np.log(TOP_K * spans * np.expm1(growth) / growth))
    return np.asarray(totals)


def confidences(calibration: Calibration, top: TopScores) -> Floats:
    """For each of the scores."""
    weight = calibration.inverse_temperature
    (total,) = _log_totals([top], weight)
    if calibration.no_answer_score is not None:
        total = np.logaddexp(total, weight * calibration.no_answer_score)
    return np.asarray(np.exp(np.minimum(0, weight * top.scores.astype(float) - total)))


def fit_calibration(trials: Sequence[Trial], rows: int) -> Calibration:
    """The two numbers under which the first results' hits and misses are likeliest, whatever the scores' scale."""
    tops = [trial.top for trial in trials]
    best, hits, weights = np.array([(trial.top.scores[0], trial.hit, trial.weight) for trial in trials]).T
    # Laplace's rule of succession, as in Platt scaling: a few rows that are all right must not make the model certain.
    hits *= (hits @ weights + 1) / (hits @ weights + 2)
    # A Student-t prior steadies the temperature of a few rows. It is that of good models, so it binds a poor one less.
    prior_weight = 6 * np.average(hits, weights=weights)
    deviation = max(float(best.std()), 1e-3)
    inverse_temperatures = _MULTIPLES * _USUAL_DEVIATION / deviation
    no_answer = np.linspace(best.min() - 4 * deviation, best.max(), 120)
    losses = []
    for multiple, inverse_temperature in zip(_MULTIPLES, inverse_temperatures, strict=True):
        totals = np.logaddexp(_log_totals(tops, inverse_temperature), inverse_temperature * no_answer[:, None])
        chances = np.exp(inverse_temperature * best - totals).clip(1e-6, 1 - 1e-6)
        loss = -(hits * np.log(chances) + (1 - hits) * np.log1p(-chances)) @ weights
        losses.append(loss + prior_weight * math.log1p(math.log(multiple) ** 2))
    row, column = np.unravel_index(np.argmin(losses), np.shape(losses))
    return Calibration(float(inverse_temperatures[row]), float(no_answer[column]), rows)
