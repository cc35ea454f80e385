"""Experiment trackers, with their real clients, offline and without telemetry; the profiler, goodput and slow ranks."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from polyenc_core.errors import UserError
from pretrain.engine import trackers
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.trackers import TrackedRun, Tracker
from pretrain.engine.watching import stragglers
from pretrain.engine.watching.goodput import goodput
from tests.corpora import write_lines
from tests.pretrain.runs import logged
from tests.pretrain.test_branching import planned
from tests.processes import on_ranks, polyenc, started, wait_for_all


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


def test_a_tracker_whose_library_is_missing_is_refused_with_its_extra(monkeypatch, tmp_path, command):
    monkeypatch.setitem(trackers.TRACKERS, "absent", None)
    with pytest.raises(UserError, match=r"pip install 'polyenc\[absent\]'"):
        planned([*command(tmp_path, 1), "--report-to", "absent"])


def traced_steps(run):
    (trace,) = (run / "traces").glob("*.json")
    names = {event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]}
    assert any("backward" in name.lower() for name in names)
    return trace.name, sorted(name for name in names if name.startswith("ProfilerStep"))


@pytest.mark.slow
def test_the_profiler_traces_steps_after_the_first_few(tmp_path, command):
    polyenc(*command(tmp_path, 6, micro_batch_tokens=1000), "--profile-steps", 2)
    assert traced_steps(tmp_path) == ("steps-4-5.pt.trace.json", ["ProfilerStep#4", "ProfilerStep#5"])


def test_goodput_counts_repeated_steps_as_lost_and_weighs_each_start_by_its_ranks(tmp_path):
    def start(number, ranks, *lines):
        (folder := tmp_path / f"traces/start-{number}").mkdir(parents=True)
        names = ("start_up", "training", "saving")
        rows = ({"step": step, "ranks": ranks, "seconds": dict(zip(names, rest, strict=True))} for step, *rest in lines)
        write_lines(folder / "time.jsonl", rows)

    start(1, 2, (0, 10, 0, 0), (100, 10, 100, 0), (200, 10, 200, 5), (230, 10, 230, 10))
    start(2, 2, (200, 10, 0, 0), (240, 10, 40, 0))
    start(10, 4, (100, 20, 0, 0), (300, 20, 100, 0), (400, 20, 150, 5))  # The checkpoint of step 200 was damaged.
    shares = {"start_up": 120 / 1300, "training": 800 / 1300, "saving": 40 / 1300, "lost_steps": 340 / 1300}
    expected = {"since_step": 0, "starts": 3, "hours": 475 / 3600, "shares": pytest.approx(shares)}
    assert goodput(RunFolder(tmp_path)) == expected
    assert goodput(RunFolder(tmp_path), kept_step=300)["shares"]["lost_steps"] == pytest.approx(540 / 1300)


def _with_slow_steps(*argv):
    from polyenc.cli import main
    from pretrain.engine.zero.engine import Engine

    step = Engine.step
    Engine.step = lambda *args: time.sleep(0.5) or step(*args)
    return main([str(word) for word in argv])


def test_inspect_accounts_for_the_whole_time_of_each_start(tmp_path, command):
    def inspected():
        found = json.loads(polyenc("inspect", tmp_path, "--json").out)["goodput"]
        return found, {phase: share * found["hours"] * 3600 for phase, share in found["shares"].items()}

    began = time.time() - 100
    on_ranks(1, _with_slow_steps, *command(tmp_path, 4, save_steps=2), env={"POLYENC_STARTED_AT": str(began)})
    elapsed, (_, first) = time.time() - began, inspected()
    assert 100 < first["start_up"] < sum(first.values()) < elapsed
    assert first["training"] >= 2 and first["lost_steps"] == 0 and min(first["saving"], first["validation"]) > 0

    shutil.rmtree(tmp_path / "checkpoints/step-4")
    RunFolder(tmp_path).update(finished=None)  # As a kill before the last save leaves it.
    lost = inspected()[1]["lost_steps"]
    polyenc(*command(tmp_path, 5))
    found, both = inspected()
    assert found["starts"] == 2 and 1 <= lost <= first["training"] - 1 and both["lost_steps"] == pytest.approx(lost)
    rows = [" ".join(line.split()) for line in polyenc("inspect", tmp_path).out.splitlines()]
    assert f"goodput {found['shares']['training']:.1%}" in rows
    assert f"time for lost steps {found['shares']['lost_steps']:.1%}" in rows


@pytest.mark.parametrize(
    ("hosts", "lines", "warning"),
    [
        ("aabb", [(2, 1.6), (3, 1.6)] * 9, "Rank 2 on b takes 2.0 times as long"),
        ("aa", [(1, 1.2)] * 9, "Rank 1 on a takes 1.5 times as long"),
        ("aa", [(0, 1.2), (1, 1.2)] * 9, None),
        ("aabb", [*[(2, 1.6)] * 4, (2, 1.1)] * 3, None),
        ("a", [(0, 1.0)] * 9, None),
    ],
)
def test_only_a_rank_or_a_host_that_stays_slow_gets_one_warning(hosts, lines, warning, monkeypatch, capsys):
    for seconds, expected in ((300, None), (0, warning)):
        monkeypatch.setattr(stragglers, "SLOW_SECONDS", seconds)
        watch = stragglers.StragglerWatch(hosts)
        for line in lines:
            watch.note(*line)
        err = capsys.readouterr().err
        assert err.count("warning") == bool(expected) and (expected or "") in err


def _slow_on_rank_1(*argv):
    from polyenc.cli import main
    from pretrain.task import PretrainTask

    stragglers.SLOW_SECONDS, load = 0, PretrainTask.load
    if os.environ["RANK"] == "1":
        os.environ["SLURMD_NODENAME"] = "tired"
        PretrainTask.load = lambda *args: time.sleep(0.5) or load(*args)
    return main([str(word) for word in argv])


@pytest.mark.slow
def test_a_run_names_the_host_of_its_slow_rank(tmp_path, command):
    with started(_slow_on_rank_1, *command(tmp_path, 8), ranks=2) as children:
        first, _ = wait_for_all(children)
    assert first.value == 0 and "warning: Rank 1 on tired takes" in first.err
