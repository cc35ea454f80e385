"""From scores to the metrics that `evaluate` prints."""

from collections.abc import Iterable
from typing import IO

import numpy as np
import orjson

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.evaluation.metrics import METRICS, Outcome, confidence_thresholds, summarize, thresholds
from finetune.evaluation.scoring import Scores
from finetune.model.head_config import Calibration
from polyenc_core.console import say, show_table
from polyenc_core.errors import NotFinite
from polyenc_core.storage import Json

WRITTEN_CANDIDATES = 100
# Intervals for every cut-off would not fit a terminal.
_WITH_INTERVAL = ("recall@1", "mrr", "map")
BASELINE_NAMES = {
    "nearest_question": "BM25, nearest stored question",
    "bm25": "BM25",
    "most_frequent": "most frequent answer",
    "chance": "chance",
}


def collect(scored: Iterable[Scores], task: EvaluationSet, calibration: Calibration | None = None) -> list[Outcome]:
    """Every rank's outcomes, in the file's order."""
    answers, local = task.examples.responses.lengths, {}
    for row, candidates, scores, out_of_scope in scored:
        if np.isfinite(scores).all():
            scores = scores[~task.is_lacking[candidates]]
            confidence = Scores(row, candidates, scores, out_of_scope).confidence(calibration) if calibration else None
            local[row] = Outcome.of(scores, int(answers[row]), confidence, len(candidates) - len(scores))
    outcomes = {row: outcome for part in task.gather(local) for row, outcome in part.items()}
    if len(outcomes) < len(task.rows):
        raise NotFinite(
            "The model gives scores that are not finite. Train it with a lower --lr, or with --precision fp32."
        )
    return [outcomes[row] for row in task.rows]


def mean_metrics(outcomes: list[Outcome], task: EvaluationSet) -> Json:
    return summarize(outcomes, task.examples.dialogues[task.rows])


def model_metrics(
    name: str, scored: Iterable[Scores], task: EvaluationSet, calibration: Calibration | None = None
) -> Json:
    outcomes, dialogues = collect(scored, task, calibration), task.examples.dialogues[task.rows]
    found = {"model": name, **mean_metrics(outcomes, task), "thresholds": thresholds(outcomes, dialogues)}
    if calibration:
        found["calibration_rows"] = calibration.rows
        found["confidence_thresholds"] = confidence_thresholds(outcomes, dialogues)
    return found


def write_ranking(file: IO[bytes], name: str, examples: ExampleSet, example: Scores) -> None:
    row, candidates, scores, _ = example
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
            {"text": examples.text(candidates[index]), "score": float(scores[index]), "right": bool(index < answers)}
            for index in order[:WRITTEN_CANDIDATES]
        ],
    }
    file.write(orjson.dumps(line) + b"\n")


def metric_cell(result: Json, metric: str, with_interval: bool = True) -> str:
    interval = result.get("intervals", {}).get(metric) if with_interval else None
    return f"{100 * result[metric]:.1f}" + (f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else "")


def show_comparison(models: list[Json], baselines: Json) -> None:
    first = models[0]
    metrics = [name for name in METRICS if name in first]
    without = ""
    if first["without_answer"]:
        without = f", and {first['without_answer']:,} without a right answer, which only the thresholds count"
    counts = f"{first['examples']:,} examples of {first['candidates']:,.0f} candidates"
    say(f"{counts}{without}. Percent, with 95% intervals:")
    named = [(result["model"], result) for result in models]
    named += [(label, baselines[name]) for name, label in BASELINE_NAMES.items() if name in baselines]
    header = ["", *(name.replace("recall", "R").upper() for name in metrics)]
    rows = (
        [name, *(metric_cell(result, metric, metric in _WITH_INTERVAL) for metric in metrics)] for name, result in named
    )
    show_table(rows, header)


def _show_floors(rows: list[Json], key: str, digits: int) -> None:
    cells = ([f"{row[key]:.{digits}f}", f"{100 * row['coverage']:.1f}", metric_cell(row, "precision")] for row in rows)
    show_table(cells, [f"--{key.replace('_', '-')}", "coverage", "precision"])


def show_thresholds(result: Json) -> None:
    say(f"\n{result['model']}: the percentage of contexts that get an answer, and of those answers that are right")
    if result["calibration_rows"]:
        _show_floors(result["confidence_thresholds"], "min_confidence", 2)
        say()
    _show_floors(result["thresholds"], "min_score", 3)
