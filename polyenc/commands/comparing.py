"""`polyenc inspect RUN RUN...`: runs side by side."""

import json
from collections.abc import Sequence
from pathlib import Path

from finetune.config import FinetuneConfig
from polyenc_core.console import format_duration, show_table
from polyenc_core.storage import Json
from pretrain.config import PretrainConfig
from pretrain.engine.lifecycle.reports import describe_run
from pretrain.engine.saving.run_folder import RunFolder, stored_settings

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


def _settings(run: RunFolder) -> Json:
    description = run.description()
    settings = PretrainConfig if description["kind"] == "pretrain" else FinetuneConfig
    # A key that an older polyenc did not have was at its default.
    values = {**settings.model_construct().shown(), **run.last_settings(), **stored_settings(description, settings)}
    return {**values, **{f"content of {name}": value[:8] for name, value in description["inputs"].items()}}


def _rows(columns: Sequence[Json]) -> dict[str, list[object]]:
    """Each name that any column has, with every column's value."""
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name) for column in columns] for name in names}


def compare_runs(paths: Sequence[Path], verify: bool) -> Json:
    runs = [RunFolder(path) for path in paths]
    settings = _rows([_settings(run) for run in runs])
    return {
        "type": "runs",
        "runs": [{"path": str(run.path), **describe_run(run, verify)} for run in runs],
        "differences": {key: values for key, values in settings.items() if any(value != values[0] for value in values)},
    }


def _results(run: Json) -> Json:
    metrics, parent = run["last_metrics"] or {}, run["lineage"][-1] if run["lineage"] else None
    return {
        "kind": run["kind"],
        "state": run["state"],
        "step": f"{run['step']:,} of {run['total_steps']:,}" if run["total_steps"] else run["step"],
        "branched from": parent and f"{Path(parent['run']).name}, step {parent['step']:,}",
        **{name: metrics.get(name) for name in _TRAINING_ROWS},
        **{f"held-out {name}": value for name, value in (run["last_validation"] or {}).items()},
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
    results = _rows([_results(run) for run in runs]).items()
    rows = [[name, *map(_result_cell, values)] for name, values in results if set(values) != {None}]
    rows += [[""], ["settings that differ" if differences else "no setting differs"]]
    rows += [[f"  {key}", *map(_setting_cell, values)] for key, values in differences.items()]
    show_table(rows, header=["", *(run["path"] for run in runs)])
