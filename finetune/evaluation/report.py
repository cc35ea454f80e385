"""From scores to the figures that `evaluate` prints."""

from collections.abc import Callable
from typing import IO

import numpy as np
import orjson

from finetune.evaluation.metrics import METRICS, Floats, Outcome, summarize, thresholds
from finetune.evaluation.scoring import Gather, Scored, bm25_scores, constant_scores
from finetune.tasks.evaluation_set import EvaluationSet
from polyenc_core.arrays import Ints
from polyenc_core.console import ProgressBar, say, show_table
from polyenc_core.errors import RunFailed
from polyenc_core.storage import Json

WRITTEN_CANDIDATES = 100
Listener = Callable[[int, Ints, Floats], None]


def collect(
    scored: Scored, evaluation_set: EvaluationSet, gather: Gather = lambda value: [value],
    bar: ProgressBar | None = None, listener: Listener | None = None,
) -> list[Outcome]:  # fmt: skip
    """Every rank's outcomes, in the file's order."""
    own: dict[int, Outcome | None] = {}
    answers = evaluation_set.examples.responses.lengths
    for row, candidates, scores in scored:
        own[row] = Outcome.of(scores, int(answers[row])) if np.isfinite(scores).all() else None
        if listener:
            listener(row, candidates, scores)
        if bar:
            bar.advance()
    outcomes = {row: outcome for part in gather(own) for row, outcome in part.items() if outcome}
    if len(outcomes) < len(evaluation_set.rows):
        raise RunFailed(
            "The model gives scores that are not finite. Train it with a lower --lr, or with --precision fp32."
        )
    return [outcomes[row] for row in evaluation_set.rows]


def figures(outcomes: list[Outcome], evaluation_set: EvaluationSet) -> Json:
    return summarize(outcomes, evaluation_set.examples.dialogues[evaluation_set.rows])


def model_figures(name: str, outcomes: list[Outcome], evaluation_set: EvaluationSet) -> Json:
    return {"model": name, **figures(outcomes, evaluation_set), "thresholds": thresholds(outcomes)}


def baseline_figures(
    evaluation_set: EvaluationSet, rank: int = 0, ranks: int = 1, gather: Gather = lambda value: [value]
) -> Json:
    rows = evaluation_set.rows[rank::ranks]
    bm25, chance = (
        figures(collect(scores(evaluation_set, rows), evaluation_set, gather), evaluation_set)
        for scores in (bm25_scores, constant_scores)
    )
    return {"bm25": bm25, "chance": {key: value for key, value in chance.items() if key != "intervals"}}


def write_ranking(
    file: IO[bytes], name: str, evaluation_set: EvaluationSet, row: int, candidates: Ints, scores: Floats
) -> None:
    examples = evaluation_set.examples
    answers = len(examples.responses[row])
    # Of tied candidates the wrong ones are listed first, so that the list never flatters.
    order = np.lexsort((np.arange(len(scores)) < answers, -scores))
    line = {
        "model": name,
        "example": int(row),
        "id": examples.ids[row].tobytes().decode() or None,
        "context": examples.strings(examples.contexts[row]),
        "ranks_of_right": (np.flatnonzero(order < answers) + 1).tolist(),
        "results": [
            {"text": examples.text(candidates[place]), "score": float(scores[place]), "right": bool(place < answers)}
            for place in order[:WRITTEN_CANDIDATES]
        ],
    }
    file.write(orjson.dumps(line) + b"\n")


def metric_cell(own: Json, metric: str) -> str:
    interval = own.get("intervals", {}).get(metric)
    return f"{100 * own[metric]:.1f}" + (f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else "")


def show_comparison(models: list[Json], baselines: Json) -> None:
    first = models[0]
    metrics = [name for name in METRICS if name in first]
    without = (
        f", and {first['without_answer']:,} without a right answer, which only the thresholds count"
        if first["without_answer"]
        else ""
    )
    say(
        f"{first['examples']:,} examples of {first['candidates']:,.0f} candidates{without}. Percent, "
        "with 95% intervals:"
    )
    named = [*((own["model"], own) for own in models), ("BM25", baselines["bm25"]), ("chance", baselines["chance"])]
    header = ["", *(name.replace("recall", "R").upper() for name in metrics)]
    # Intervals for every cut-off would not fit a terminal.
    rows = (
        [
            name,
            *(
                metric_cell(own if metric in ("recall@1", "mrr", "map") else {metric: own[metric]}, metric)
                for metric in metrics
            ),
        ]
        for name, own in named
    )
    show_table(rows, header)


def show_thresholds(own: Json) -> None:
    say(
        f"\n{own['model']}: how many contexts get an answer at each --min-score, "
        "and how many of those answers are right"
    )
    rows = (
        [f"{row['min_score']:.3f}", f"{row['coverage']:.1%}", f"{row['precision']:.1%}"] for row in own["thresholds"]
    )
    show_table(rows, ["--min-score", "coverage", "precision"])
