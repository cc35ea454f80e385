"""Signals, kills and dead ranks, on real processes and under each launcher."""

import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from pretrain.engine.lifecycle.reports import describe_run
from pretrain.engine.saving.run_folder import RunFolder
from tests.pretrain.runs import assert_identical, is_gone, logged, steps_saved, wait_until
from tests.processes import TIME_LIMIT, polyenc, refusal, start_polyenc, started, wait_for_all, with_nobody_reading

ENDLESS = 10**7
KEYS = {"dropout": 0.1, "objectives": "alternate", "zero_stage": 2, "micro_batch_tokens": 100, "loader_workers": 2}


def last_step(run):
    return max(logged(run, "step"), default=0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("unbroken")
    polyenc(*command(run, 24, save_steps=3, **KEYS), ranks=2)
    return run


def test_a_run_keeps_training_when_the_reader_of_its_log_has_left(tmp_path, command):
    with started(with_nobody_reading, 2, *command(tmp_path, 3)) as (child,):
        assert child.wait().value == 0
    assert describe_run(RunFolder(tmp_path), False)["state"] == "finished"


@pytest.mark.slow
def test_sigkill_at_random_moments_ends_bit_identical(tmp_path, command, unbroken):
    words, rng = command(tmp_path, 24, save_steps=2, keep_checkpoints=1, **KEYS), random.Random(0)
    for target in (0, 1, 4, 9, 14, 19):
        with start_polyenc(*words, ranks=2) as children:
            wait_until(lambda step=target: (tmp_path / "run.json").exists() and last_step(tmp_path) >= step, children)
            time.sleep(rng.uniform(0, 0.06))
    polyenc(*words, ranks=2)
    assert_identical(tmp_path, unbroken, 24)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-24"]
    assert (tmp_path / "model/model.safetensors").read_bytes() == (unbroken / "model/model.safetensors").read_bytes()


def _die_in(name, calls, *argv):
    """Run a command, and SIGKILL this rank just after the function `name` has returned `calls` times."""
    import pkgutil

    from polyenc.cli import main

    owner, _, attribute = name.rpartition(".")
    function, count = pkgutil.resolve_name(name), iter(range(1, ENDLESS))

    def fatal(*args, **options):
        result = function(*args, **options)
        if next(count) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(pkgutil.resolve_name(owner), attribute, fatal)
    main([str(word) for word in argv])


@pytest.mark.slow
def test_sigkill_at_each_point_of_a_save_ends_bit_identical(tmp_path, command, unbroken):
    words, saving = command(tmp_path, 24, save_steps=3, keep_checkpoints=1, **KEYS), "pretrain.engine.saving"
    for name, calls, left in [
        (f"{saving}.state.save_file", 2, [3]),
        (f"{saving}.state.flush_to_disk", 1, [3]),
        (f"{saving}.state._check_all_visible", 1, [3]),
        (f"{saving}.checkpoints.flush_to_disk", 1, [3]),
        (f"{saving}.checkpoints.Checkpoints.commit", 1, [3, 6]),
        ("pretrain.export.save_with_tokenizer", 1, [24]),
    ]:
        with started(_die_in, name, calls, *words, ranks=2) as children:
            assert -signal.SIGKILL in [rank.code for rank in wait_for_all(children)], name
        assert steps_saved(tmp_path) == left, name
    assert not (tmp_path / "model").exists()
    polyenc(*words, ranks=2)
    assert_identical(tmp_path, unbroken, 24)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_a_signal_to_one_rank_or_to_all_saves_and_exits(tmp_path, command):
    run, words = tmp_path / "run", command(tmp_path / "run", ENDLESS, **KEYS)
    for number, targets in [
        (signal.SIGTERM, [1]),
        (signal.SIGUSR1, [0]),
        (signal.SIGINT, "all"),
        (signal.SIGTERM, "all"),
    ]:
        before = last_step(run)
        with start_polyenc(*words, ranks=2) as children:
            wait_until(lambda step=before: last_step(run) > step, children)
            ranks = [psutil.Process(child.pid) for child in children]
            everyone = [*(worker for rank in ranks for worker in rank.children()), *ranks]
            for process in everyone if targets == "all" else [ranks[rank] for rank in targets]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            signalled_at = last_step(run)
            ended = wait_for_all(children)
        assert [rank.code for rank in ended] == [75, 75], ended
        assert f"Stopped by {number.name}" in ended[0].err and not ended[1].err
        assert steps_saved(run)[-1] == last_step(run) <= signalled_at + 2
    steps = last_step(run) + 1
    for out in (run, tmp_path / "unbroken"):
        polyenc(*command(out, steps, **KEYS), ranks=2)
    assert_identical(run, tmp_path / "unbroken", steps)


def _signalled_while_planning(*argv):
    from polyenc.cli import main
    from pretrain import job

    job.open_sets = lambda _: signal.raise_signal(signal.SIGINT)
    return main([str(word) for word in argv])


def test_ctrl_c_while_planning_stops_at_once(tmp_path, command):
    with started(_signalled_while_planning, *command(tmp_path / "run", 1)) as (child,):
        assert child.wait().value == 75
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("victim", ["rank", "loader"])
def test_a_dead_process_ends_the_job_and_leaves_nothing_running(victim, tmp_path, command):
    with start_polyenc(*command(tmp_path, ENDLESS, timeout_minutes=0.2, **KEYS), ranks=2) as children:
        wait_until(lambda: last_step(tmp_path), children)
        workers = [worker for child in children for worker in psutil.Process(child.pid).children()]
        os.kill(children[1].pid if victim == "rank" else workers[-1].pid, signal.SIGKILL)
        first, second = wait_for_all(children)
    assert first.code == 1 and f"gave up waiting for rank 1 on {socket.gethostname()} to answer" in first.err
    assert victim == "rank" or "A loader process of rank 1 has died" in second.err
    wait_until(lambda: all(map(is_gone, workers)))


def _frozen_in_backward(*argv):
    from polyenc.cli import main
    from pretrain.engine.zero.engine import Engine

    backward = Engine.backward

    def short_of_time(engine, loss, last):
        if engine.ranks.rank == 1:
            time.sleep(TIME_LIMIT)
        backward(engine, loss, last)

    Engine.backward = short_of_time
    return main([str(word) for word in argv])


def test_a_stuck_rank_is_named_and_ends_the_job_after_the_time_limit(tmp_path, command):
    with started(_frozen_in_backward, *command(tmp_path, 5, timeout_minutes=0.08, zero_stage=2), ranks=2) as children:
        ended = wait_for_all(children, TIME_LIMIT / 2)
    for rank in ended:
        assert rank.code == 1 and f"gave up waiting for rank 1 on {socket.gethostname()} to catch up" in rank.err
    ahead, stuck = (pickle.loads((tmp_path / f"traces/start-1/rank_{rank}").read_bytes())["entries"] for rank in (0, 1))
    assert len(ahead) > len(stuck) > 0
    assert "short_of_time" in (tmp_path / "traces/start-1/stack_1.txt").read_text()


def test_one_job_writes_a_run_and_a_dead_one_does_not_block_its_successor(tmp_path, command):
    words = command(tmp_path, ENDLESS, save_steps=2)
    with start_polyenc(*words) as children:
        wait_until(lambda: steps_saved(tmp_path), children)
        assert f"is being written by process {children[0].pid}" in refusal(*words)
        assert "is being written by" in refusal(*words, "--overwrite")
        assert describe_run(RunFolder(tmp_path), thorough=False)["state"] == "running"
    report = describe_run(RunFolder(tmp_path), thorough=True)
    assert (report["alive"], report["state"], report["resume_step"]) == (False, "stopped", steps_saved(tmp_path)[-1])
    assert f"Continuing from step {report['resume_step']}." in polyenc(*command(tmp_path, report["step"] + 1)).err


def _with_a_quick_heartbeat(*argv):
    from polyenc.cli import main
    from polyenc_core import lease

    lease.HEARTBEAT_SECONDS = 0.05
    return main([str(word) for word in argv])


def test_a_job_that_has_been_replaced_stops(tmp_path, command):
    with started(_with_a_quick_heartbeat, *command(tmp_path, ENDLESS)) as children:
        wait_until(lambda: last_step(tmp_path), children)
        next(tmp_path.glob(".lease-*")).unlink()
        ended = children[0].wait()
    assert ended.value == 1 and "Another job has taken over" in ended.err
    assert not steps_saved(tmp_path)


@contextmanager
def launched(*words):
    """A command from a cold start, in a process group of its own, as a shell would run it."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [sys.executable, "-m", *map(str, words)]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_nproc_passes_a_signal_on_and_ends_when_a_rank_dies(tmp_path, command):
    words = ["polyenc", *command(tmp_path, ENDLESS, **KEYS), "--nproc", 2]
    with launched(*words) as launcher:
        wait_until(lambda: last_step(tmp_path) or launcher.poll() is not None)
        launcher.send_signal(signal.SIGUSR1)
        err = launcher.communicate(timeout=TIME_LIMIT)[1]
    assert launcher.returncode == 75 and "2 x cpu" in err and "Stopped by SIGUSR1" in err, err
    assert steps_saved(tmp_path) == [last_step(tmp_path)]
    with launched(*words) as launcher:
        wait_until(lambda: launcher.poll() is not None or len(psutil.Process(launcher.pid).children()) == 2)
        ranks = psutil.Process(launcher.pid).children()
        ranks[1].kill()
        err = launcher.communicate(timeout=TIME_LIMIT)[1]
    assert launcher.returncode == 1 and "was killed by SIGKILL" in err, err
    assert all(map(is_gone, ranks))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_the_same_command_runs_under_other_launchers(launcher, tmp_path, command, unbroken):
    # torchrun's server would listen on every interface, so its agents meet in a file.
    in_a_file = ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-endpoint", tmp_path / "meeting"]
    on_a_port = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    start = {
        "torchrun": ["torch.distributed.run", "--nproc-per-node", 2, *in_a_file, "--local-addr", "127.0.0.1", "-m"],
        "deepspeed": ["deepspeed.launcher.runner", "--hostfile", "none", "--num_gpus", 2, *on_a_port, "--module"],
    }
    with launched(*start[launcher], "polyenc", *command(tmp_path, 24, **KEYS)) as process:
        err = process.communicate(timeout=TIME_LIMIT)[1]
    assert process.returncode == 0, err
    assert_identical(tmp_path, unbroken, 24)
