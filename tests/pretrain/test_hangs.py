"""The timeout that follows a run's measured phases: it ends a hang, and never a run that is only slow."""

import errno
import itertools
import os
import pkgutil
import signal
import socket
import time
from types import SimpleNamespace

import pytest
import torch

from polyenc.cli import main
from polyenc_core import retries
from pretrain.engine.cluster import phases
from pretrain.engine.cluster.phases import Phases
from tests.pretrain.runs import steps_saved
from tests.processes import TIME_LIMIT, started, wait_for_all

SECONDS = 5  # In place of the minutes that a step, a save or a validation gets at least.
STEP, LOAD = "pretrain.engine.zero.engine.Engine.step", "pretrain.task.PretrainTask.load"
SAVE, VALIDATION = "pretrain.engine.saving.state.save_file", "pretrain.task.PretrainTask.validate"


@pytest.fixture
def spend(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr(phases, "time", clock)
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


def steps(watched, spend, *durations):
    """The timeout that each step had."""
    timeouts = []
    for seconds in durations:
        watched.begin_step()
        timeouts.append(watched.status.timeout)
        spend(seconds)
    return timeouts


def test_a_steps_timeout_waits_for_the_first_steps_and_then_follows_the_recent_ones(spend):
    timeouts = steps(watched := Phases(), spend, 120, *[0.5] * 60)
    assert timeouts[:5] == [None] * 5 and timeouts[5] > 900 and timeouts[-1] == 180
    assert steps(watched, spend, 50, 50)[-1] == 500
    assert steps(Phases(timeout_minutes=45), spend, *[1] * 6)[-1] == 2700
    assert steps(Phases(profiled_steps=4), spend, *[1] * 10)[-2:] == [None, 180]


def test_a_save_or_a_validation_has_a_timeout_once_it_is_measured_and_does_not_lengthen_a_steps(spend):
    steps(watched := Phases(), spend, *[1] * 6)
    for phase, seconds, timeout in [
        ("saving", 4, None), ("saving", 60, 300), ("saving", 4, 600), ("validation", 900, None), ("validation", 1, 9000)
    ]:  # fmt: skip
        with watched.during(phase):
            assert watched.status.timeout == timeout
            spend(seconds)
        assert steps(watched, spend, 1) == [180]
    assert {"training": 11, "saving": 68, "validation": 901}.items() <= watched.seconds().items()


def _hang():
    time.sleep(TIME_LIMIT)


def _freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def _dawdle():
    time.sleep(SECONDS + 3)


def _fail():
    raise OSError(errno.ESTALE, "Stale file handle")


def _with_faults(faults, *argv):
    """`faults[name, rank]` says what happens before some calls of that function, counted from 1."""
    phases.MIN_TIMEOUT_MINUTES |= dict.fromkeys(("training", "saving", "validation"), SECONDS / 60)
    phases.SLOWDOWN, retries.PAUSES = 0, (2,) * 4

    def before(function, actions):
        calls = itertools.count(1)
        return lambda *args: actions.get(next(calls), bool)() or function(*args)

    for (name, rank), actions in faults.items():
        if rank == int(os.environ.get("RANK", 0)):
            owner, _, attribute = name.rpartition(".")
            setattr(pkgutil.resolve_name(owner), attribute, before(pkgutil.resolve_name(name), actions))
    return main([str(word) for word in argv])


@pytest.mark.parametrize(
    ("ranks", "faults", "waiting_for"),
    [
        (1, {(STEP, 0): {9: _hang}}, "training to make progress"),
        (1, {(VALIDATION, 0): {3: _hang}}, "validation to make progress"),
        (2, {(SAVE, 1): {2: _hang}}, "rank 1 on HOST to catch up"),
        (2, {(STEP, 0): {9: _hang}, (STEP, 1): {9: _hang}}, "training to make progress"),
        (2, {(STEP, 1): {9: _freeze}}, "rank 1 on HOST to answer"),
    ],
)
@pytest.mark.slow
def test_a_hang_ends_the_job_and_names_its_host(ranks, faults, waiting_for, tmp_path, command):
    run, host, env = tmp_path / "run", socket.gethostname(), {"POLYENC_SUSPECTS_FOLDER": str(tmp_path / "suspects")}
    words = command(run, 20, save_steps=4, valid_steps=4)
    with started(_with_faults, faults, *words, ranks=ranks, env=env) as children:
        ended = wait_for_all(children[:1] if "answer" in waiting_for else children, TIME_LIMIT / 2)
    for number, rank in enumerate(ended):
        assert rank.code == 1 and f"gave up waiting for {waiting_for.replace('HOST', host)}" in rank.err, rank.err
        assert "The time limit is 0m 05s" in rank.err and (run / f"traces/start-1/rank_{number}").exists()
        assert (tmp_path / "suspects" / str(number)).read_text() == f"{host}\n"
    assert steps_saved(run)[0] == 4


@pytest.mark.slow
def test_first_times_slow_data_and_retries_are_no_hang(tmp_path, command):
    faults = {
        (STEP, 1): {1: _dawdle},
        (LOAD, 1): {8: _dawdle},
        (SAVE, 1): {1: _dawdle, **dict.fromkeys((2, 3, 4, 5), _fail)},
        ("pretrain.export.save_with_tokenizer", 0): {1: _dawdle},
    }
    with started(_with_faults, faults, *command(tmp_path, 9, save_steps=7), ranks=2) as children:
        ended = wait_for_all(children)
    assert [rank.value for rank in ended] == [0, 0], ended


def _gpu_error():
    raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")


def test_a_rank_whose_gpu_fails_names_its_own_host(tmp_path, command):
    env = {"POLYENC_SUSPECTS_FOLDER": str(tmp_path / "suspects"), "SLURMD_NODENAME": "n7"}
    with started(_with_faults, {(STEP, 0): {1: _gpu_error}}, *command(tmp_path / "run", 1), env=env) as (child,):
        assert "ECC error" in child.wait().err
    assert (tmp_path / "suspects/0").read_text() == "n7\n"
