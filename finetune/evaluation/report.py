"""From scores to the metrics that `evaluate` prints."""

from collections.abc import Iterable, Iterator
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
_WITH_INTERVAL = ("recall@1", "mrr", "ndcg@10")
BASELINE_NAMES = {
    "nearest_question": "BM25, nearest stored question",
    "bm25": "BM25",
    "most_frequent": "most frequent answer",
    "chance": "chance",
}


class Outcomes:
    """What is kept of this rank's scores."""

    def __init__(self, task: EvaluationSet, calibration: Calibration | None = None) -> None:
        self._task, self._calibration, self._local = task, calibration, dict[int, Outcome]()

    def add(self, example: Scores) -> Scores:
        row, candidates, scores, _ = example
        if np.isfinite(scores).all():
            scores, answers = scores[~self._task.is_lacking[candidates]], len(self._task.examples.responses[row])
            confidence = example._replace(scores=scores).confidence(self._calibration) if self._calibration else None
            self._local[row] = Outcome.of(scores, answers, confidence, len(candidates) - len(scores))
        return example

    def gathered(self) -> list[Outcome]:
        """Every rank's, in the file's order."""
        outcomes = {row: outcome for part in self._task.gather(self._local) for row, outcome in part.items()}
        if len(outcomes) < len(self._task.rows):
            raise NotFinite(
                "The model gives scores that are not finite. Train it with a lower --lr, or with --precision fp32."
            )
        return [outcomes[row] for row in self._task.rows]

    def metrics(self, name: str) -> Json:
        """With the precision and coverage of some thresholds. It needs a calibration."""
        assert self._calibration
        outcomes, dialogues = self.gathered(), self._task.examples.dialogues[self._task.rows]
        return {
            "model": name,
            **summarize(outcomes, dialogues),
            "thresholds": thresholds(outcomes, dialogues),
            "calibration_rows": self._calibration.rows,
            "confidence_thresholds": confidence_thresholds(outcomes, dialogues),
        }


def collect(scored: Iterable[Scores], task: EvaluationSet) -> list[Outcome]:
    outcomes = Outcomes(task)
    for example in scored:
        outcomes.add(example)
    return outcomes.gathered()


def mean_metrics(outcomes: list[Outcome], task: EvaluationSet) -> Json:
    return summarize(outcomes, task.examples.dialogues[task.rows])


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


def _named_rows(models: list[Json], baselines: Json) -> Iterator[tuple[str, Json]]:
    for result in models:
        yield result["model"], result
        if "neural" in result:
            yield "  its neural part alone", result["neural"]
        if "reranked" in result:
            yield "  reranked", result["reranked"]
    yield from ((label, baselines[name]) for name, label in BASELINE_NAMES.items() if name in baselines)


def show_comparison(models: list[Json], baselines: Json, only_intervals: bool = False) -> None:
    first = models[0]
    metrics = [name for name in METRICS if name in first and (name in _WITH_INTERVAL or not only_intervals)]
    without = ""
    if first["without_answer"]:
        without = f", and {first['without_answer']:,} without a right answer, which only the thresholds count"
    counts = f"{first['examples']:,} examples of {first['candidates']:,.0f} candidates"
    say(f"{counts}{without}. Percent, {'too few for more than' if only_intervals else 'with'} 95% intervals:")

    def cell(result: Json, metric: str) -> str:
        if only_intervals and "intervals" in result:
            return " to ".join(f"{100 * end:.0f}" for end in result["intervals"][metric])
        return metric_cell(result, metric, metric in _WITH_INTERVAL)

    header = ["", *(name.upper().replace("RECALL", "R").replace("NDCG", "nDCG") for name in metrics)]
    show_table(
        ([name, *(cell(result, metric) for metric in metrics)] for name, result in _named_rows(models, baselines)),
        header,
    )


def _show_floors(rows: list[Json], key: str, digits: int) -> None:
    cells = ([f"{row[key]:.{digits}f}", f"{100 * row['coverage']:.1f}", metric_cell(row, "precision")] for row in rows)
    show_table(cells, [f"--{key.replace('_', '-')}", "coverage", "precision"])


def show_thresholds(result: Json) -> None:
    say(f"\n{result['model']}: the percentage of contexts that get an answer, and of those answers that are right")
    if result["calibration_rows"]:
        _show_floors(result["confidence_thresholds"], "min_confidence", 2)
        say()
    _show_floors(result["thresholds"], "min_score", 3)
