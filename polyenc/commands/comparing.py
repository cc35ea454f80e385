"""`polyenc inspect RUN RUN...`: runs side by side."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from finetune.config import FinetuneConfig
from polyenc_core.console import format_duration, say, show_table
from polyenc_core.storage import Json
from pretrain.config import PretrainConfig
from pretrain.engine.config import TrainingConfig
from pretrain.engine.lifecycle.reports import describe_run
from pretrain.engine.saving.run_folder import RunFolder, measured_on, stored_settings

_TRAINING_ROWS = ("loss", "tokens", "hours", "tokens_per_second")
_ABSENT = "-"


def goodput_rows(found: Json | None) -> Json:
    if found is None:
        return {}
    shares = {phase.replace("_", " "): f"{share:.1%}" for phase, share in found["shares"].items()}
    since = f", since step {found['since_step']:,}" if found["since_step"] else ""
    allocated = f"{format_duration(found['hours'] * 3600)} in {found['starts']:,} start{'s' * (found['starts'] > 1)}"
    return {
        "allocated time": allocated + since,
        "goodput": shares.pop("training"),
        **{f"time for {phase.replace('start up', 'start-up')}": share for phase, share in shares.items()},
    }


def _settings_class(run: RunFolder) -> type[TrainingConfig]:
    return PretrainConfig if run.description()["kind"] == "pretrain" else FinetuneConfig


def _settings(run: RunFolder) -> Json:
    description, settings = run.description(), _settings_class(run)
    # A key that an older polyenc did not have was at its default.
    values = {**settings.model_construct().shown(), **run.last_settings(), **stored_settings(description, settings)}
    return {**values, **{f"content of {name}": value[:8] for name, value in description["inputs"].items()}}


def _rows(columns: Sequence[Json]) -> dict[str, list[object]]:
    """Each name that any column has, with every column's value."""
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name) for column in columns] for name in names}


def _scores(run: Json) -> dict[tuple[str, str], float]:
    """What a run can be ranked by, most telling first: each metric with what it was measured on. Higher is better."""
    metrics = {} if run["state"] == "diverged" else run["last_validation"] or {}
    probes = [value for name, value in metrics.items() if name.startswith("probe_recall@1")]
    scores = {"probe_recall@1": statistics.mean(probes)} if probes else {}
    scores |= {name: sign * metrics[name] for name, sign in (("recall@1", 1), ("loss", -1)) if name in metrics}
    return {(name, measured_on(name, run["validated_on"])): score for name, score in scores.items()}


def _ranking(runs: list[Json]) -> Json | None:
    """None unless all that have a result were measured on the same data."""
    scores = {run["path"]: found for run in runs if (found := _scores(run))}
    shared = [key for key in next(iter(scores.values()), ()) if all(key in found for found in scores.values())]
    if len(scores) < 2 or not shared:
        return None
    order = sorted(scores, key=lambda path: -scores[path][shared[0]])
    return {"metric": shared[0][0], "runs": {path: abs(scores[path][shared[0]]) for path in order}}


def compare_runs(paths: Sequence[Path], verify: bool) -> Json:
    runs = [RunFolder(path) for path in paths]
    settings = _rows([_settings(run) for run in runs])
    described = [
        {"path": str(run.path), **describe_run(run, verify), "validated_on": run.validated_on(_settings_class(run))}
        for run in runs
    ]
    return {
        "type": "runs",
        "runs": described,
        "ranking": _ranking(described),
        "differences": {key: values for key, values in settings.items() if any(value != values[0] for value in values)},
    }


def _held_out_rows(runs: list[Json]) -> list[Json]:
    """A metric that was measured on different data gets a row for each."""
    sources: dict[str, list[str]] = {}
    for run in runs:
        for name in run["last_validation"] or ():
            if (source := measured_on(name, run["validated_on"])) not in sources.setdefault(name, []):
                sources[name].append(source)

    def label(name: str, run: Json) -> str:
        number = 1 + sources[name].index(measured_on(name, run["validated_on"]))
        return f"held-out {name}" + f" (data {number})" * (len(sources[name]) > 1 and name != "step")

    return [{label(name, run): value for name, value in (run["last_validation"] or {}).items()} for run in runs]


def _results(run: Json, held_out: Json) -> Json:
    metrics, parent = run["last_metrics"] or {}, run["lineage"][-1] if run["lineage"] else None
    return {
        "kind": run["kind"],
        "state": run["state"],
        "step": f"{run['step']:,} of {run['total_steps']:,}" if run["total_steps"] else run["step"],
        "branched from": parent and f"{Path(parent['run']).name}, step {parent['step']:,}",
        **{name: metrics.get(name) for name in _TRAINING_ROWS},
        **held_out,
        **goodput_rows(run["goodput"]),
    }


def _result_cell(value: object) -> object:
    if isinstance(value, float):
        return round(value) if value >= 1000 else f"{value:.4g}"
    return _ABSENT if value is None else value


def _setting_cell(value: object) -> str:
    return _ABSENT if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def show_comparison(comparison: Json) -> None:
    runs, differences = comparison["runs"], comparison["differences"]
    results = _rows(list(map(_results, runs, _held_out_rows(runs)))).items()
    rows = [[name, *map(_result_cell, values)] for name, values in results if set(values) != {None}]
    rows += [[""], ["settings that differ" if differences else "no setting differs"]]
    rows += [[f"  {key}", *map(_setting_cell, values)] for key, values in differences.items()]
    show_table(rows, header=["", *(run["path"] for run in runs)])
    if ranking := comparison["ranking"]:
        steps = {run["path"]: run["last_validation"]["step"] for run in runs if run["last_validation"]}
        ranked = enumerate(ranking["runs"].items(), 1)
        say("")
        show_table(
            ([rank, path, f"{value:.4g}", steps[path]] for rank, (path, value) in ranked),
            ["rank", "run", ranking["metric"], "at step"],
        )
    elif sum(bool(_scores(run)) for run in runs) > 1:
        say(
            "\nThese runs differ in their held-out data or in what they measure on it, so they are not ranked. "
            "Compare them with `polyenc evaluate RUN... --data FILE`."
        )
