"""Experiment trackers, with their real clients, offline and without telemetry; and the profiler."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from polyenc_core.errors import UserError
from pretrain.engine import trackers
from pretrain.engine.trackers import TrackedRun, Tracker
from tests.pretrain.runs import logged
from tests.processes import on_ranks, polyenc


def offline(folder):
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}_DIR": str(folder / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }


def _mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient()
    return [
        (
            run.info.status,
            run.data.params,
            {
                name: sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))
                for name in run.data.metrics
            },
        )
        for run in client.search_runs([client.get_experiment_by_name("polyenc").experiment_id])
    ]


def wandb_history(path):
    """The rows of an offline run. Its file is a LevelDB log: a header, and blocks of records, some split."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
        size, part = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # A whole record, or its last part.
            record, pending = Record.FromString(pending), b""
            if record.history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_trackers_get_tensorboards_curves_and_a_resumed_job_continues_their_run(tmp_path, command):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    run, env = tmp_path / "run", offline(tmp_path)
    flags = ["--save-steps", 2, "--report-to", "wandb", "--report-to", "mlflow"]
    first = polyenc(*command(run, 3), *flags, env=env, cwd=tmp_path)
    shutil.rmtree(run / "checkpoints/step-3")
    second = polyenc(*command(run, 5), *flags, env=env, cwd=tmp_path)
    assert "Cannot report" not in first.err + second.err and not first.out + second.out
    tags = {tag for tag in EventAccumulator(str(run / "tensorboard")).Reload().Tags()["tensors"] if "text" not in tag}
    losses = list(zip(logged(run, "step"), logged(run), strict=True))

    (((status, settings, curves),),) = on_ranks(1, _mlflow_runs, env=env)
    assert (status, settings["lr"], set(curves), curves["train/loss"]) == ("FINISHED", "0.002", tags, losses)

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for path in files for row in wandb_history(path)]
    assert {name for row in rows for name in row if not name.startswith("_")} == tags
    assert sorted({(row["_step"], row["train/loss"]) for row in rows if "train/loss" in row}) == losses


def test_a_tracker_that_fails_or_hangs_costs_no_step_and_catches_up(monkeypatch, capsys):
    answers, caught_up, received = threading.Event(), threading.Event(), []

    class Flaky:
        calls = 0

        def log(self, step, values):
            answers.wait()
            self.calls += 1
            if self.calls < 3:
                raise ConnectionError("503")
            received.append(step)
            if step == 3:
                caught_up.set()

        def finish(self, has_failed):
            received.append(has_failed)

    monkeypatch.setitem(trackers.TRACKERS, "flaky", lambda _: Flaky())
    monkeypatch.setattr(trackers, "RETRY_SECONDS", 0)
    tracker = Tracker("flaky", TrackedRun("id", Path(), {}))
    for step in (1, 2, 3):
        tracker.add(step, {"loss": 1.0})
    answers.set()
    assert caught_up.wait(60)
    tracker.close(has_failed=False)
    assert received == [1, 2, 3, False] and capsys.readouterr().err.count("Cannot report to flaky (503)") == 1
    with pytest.raises(UserError, match=r"pip install 'polyenc\[flaky\]'"):
        trackers.check_installed(["flaky"])


def traced_steps(run):
    (trace,) = (run / "traces").iterdir()
    names = {event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]}
    assert any("backward" in name.lower() for name in names)
    return trace.name, sorted(name for name in names if name.startswith("ProfilerStep"))


@pytest.mark.slow
def test_the_profiler_traces_steps_after_the_first_few(tmp_path, command):
    polyenc(*command(tmp_path, 6, micro_batch_tokens=1000), "--profile-steps", 2)
    assert traced_steps(tmp_path) == ("steps-4-5.pt.trace.json", ["ProfilerStep#4", "ProfilerStep#5"])
