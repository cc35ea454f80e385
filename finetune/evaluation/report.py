"""From scores to the figures that `evaluate` prints."""

from typing import IO

import numpy as np
import orjson

from finetune.evaluation.metrics import METRICS, Floats, Outcome, summarize, thresholds
from finetune.evaluation.scoring import Scored, bm25_scores, constant_scores
from finetune.tasks.evaluation_set import EvaluationSet
from finetune.tasks.example_set import ExampleSet
from polyenc_core.arrays import Ints
from polyenc_core.console import say, show_table
from polyenc_core.errors import NotFinite
from polyenc_core.storage import Json

WRITTEN_CANDIDATES = 100
# Intervals for every cut-off would not fit a terminal.
_WITH_INTERVAL = ("recall@1", "mrr", "map")


def collect(scored: Scored, task: EvaluationSet) -> list[Outcome]:
    """Every rank's outcomes, in the file's order."""
    answers = task.examples.responses.lengths
    own = {row: Outcome.of(scores, int(answers[row])) for row, _, scores in scored if np.isfinite(scores).all()}
    outcomes = {row: outcome for part in task.gather(own) for row, outcome in part.items()}
    if len(outcomes) < len(task.rows):
        raise NotFinite(
            "The model gives scores that are not finite. Train it with a lower --lr, or with --precision fp32."
        )
    return [outcomes[row] for row in task.rows]


def figures(outcomes: list[Outcome], task: EvaluationSet) -> Json:
    return summarize(outcomes, task.examples.dialogues[task.rows])


def model_figures(name: str, scored: Scored, task: EvaluationSet) -> Json:
    outcomes = collect(scored, task)
    return {"model": name, **figures(outcomes, task), "thresholds": thresholds(outcomes)}


def baseline_figures(task: EvaluationSet) -> Json:
    bm25, chance = (figures(collect(scores(task), task), task) for scores in (bm25_scores, constant_scores))
    return {"bm25": bm25, "chance": {key: value for key, value in chance.items() if key != "intervals"}}


def write_ranking(file: IO[bytes], name: str, examples: ExampleSet, row: int, candidates: Ints, scores: Floats) -> None:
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


def metric_cell(own: Json, metric: str, with_interval: bool = True) -> str:
    interval = own.get("intervals", {}).get(metric) if with_interval else None
    return f"{100 * own[metric]:.1f}" + (f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else "")


def show_comparison(models: list[Json], baselines: Json) -> None:
    first = models[0]
    metrics = [name for name in METRICS if name in first]
    without = ""
    if first["without_answer"]:
        without = f", and {first['without_answer']:,} without a right answer, which only the thresholds count"
    counts = f"{first['examples']:,} examples of {first['candidates']:,.0f} candidates"
    say(f"{counts}{without}. Percent, with 95% intervals:")
    named = [*((own["model"], own) for own in models), ("BM25", baselines["bm25"]), ("chance", baselines["chance"])]
    header = ["", *(name.replace("recall", "R").upper() for name in metrics)]
    rows = ([name, *(metric_cell(own, metric, metric in _WITH_INTERVAL) for metric in metrics)] for name, own in named)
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
