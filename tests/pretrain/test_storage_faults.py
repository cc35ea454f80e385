"""Runs on storage that fails for a moment, for good, or only for logs and pruning."""

import errno
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from benchmarks.storage_faults import inject
from pretrain.engine.watching import log_file
from pretrain.engine.watching.log_file import LogFile
from tests.pretrain.runs import assert_identical, logged, state_of, steps_saved
from tests.processes import polyenc, refusal, started, wait_for_all
from tests.shards.sets import contents

KEYS = {"save_steps": 2, "keep_checkpoints": 2, "dropout": 0.1}


def _under(fault, folder, retries, *argv):
    from polyenc.cli import main
    from polyenc_core import retries as module

    module.PAUSES, calls = (0,) * retries, Counter()

    def counted(call, path):
        calls[call, path] += 1
        return fault(call, path, calls[call, path])

    inject(folder, counted)
    return main([str(word) for word in argv]), calls


def run_under(fault, folder, words, ranks=1, retries=2):
    """`fault(call, path, count)` gives an errno or None. Returns the exit code, the messages and the calls."""
    with started(_under, fault, folder, retries, *words, ranks=ranks) as children:
        ended = wait_for_all(children)
    err = "".join(rank.err for rank in ended)
    assert "Traceback" not in err, err
    (code,) = {rank.value[0] for rank in ended}
    return code, err, ended[0].value[1]


def first_time(number, call, path, count):
    return number if count == 1 else None


def always(number, calls, part, call, path, count):
    return number if part in path and (not calls or call in calls) else None


def once_begun(run, *arguments):
    return (number := always(*arguments)) and (run / "blueprint").exists() and number


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("unbroken")
    polyenc(*command(run, 8, **KEYS))
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.slow
def test_a_run_and_its_branch_outlive_a_fault_at_each_first_use_of_each_file(tmp_path, command, unbroken):
    run, branch = tmp_path / "run", tmp_path / "branch"
    for number, words in [
        (errno.ESTALE, command(run, 4, **KEYS)),
        (errno.EIO, command(run, 8, **KEYS)),
        (errno.ESTALE, ["pretrain", "--from", run, "--from-step", 6, "--out", branch]),
    ]:
        code, err, _ = run_under(partial(first_time, number), tmp_path, words, retries=200)
        assert code == 0 and "damaged" not in err, err
    assert_identical(run, unbroken, 8)
    for out in (run, branch):
        assert contents(out / "model")["model.safetensors"] == contents(unbroken / "model")["model.safetensors"]


@pytest.mark.parametrize(
    ("part", "calls", "ranks"),
    [("run.json", (), 1), ("step-8", ("open",), 1), ("state-00001", ("os.fsync",), 2), ("model.safetensors", (), 1)],
)
@pytest.mark.slow
def test_a_lasting_fault_exits_1_and_costs_no_checkpoint(part, calls, ranks, run, command):
    words = command(run, 9, **KEYS)
    code, err, _ = run_under(partial(always, errno.ESTALE, calls, part), run, words, ranks)
    assert code == 1 and err.count("error: ") == 1 and "Stale file handle. This may be a transient error" in err, err
    assert 8 in steps_saved(run) and not list(run.rglob("damaged-*"))
    assert "Finished at step 9" in polyenc(*words).err


@pytest.mark.parametrize(
    ("number", "calls", "part", "warning"),
    [
        (errno.EIO, (), ".jsonl", "metrics.jsonl (Input/output error). Training continues"),
        (errno.EACCES, (), "tensorboard", "tensorboard (Permission denied). Training continues"),
        (errno.EBUSY, ("os.rename",), "/step-2", "Cannot remove an old checkpoint"),
    ],
)
@pytest.mark.slow
def test_trouble_with_a_log_or_with_pruning_never_ends_training(
    number, calls, part, warning, tmp_path, command, unbroken
):
    run = tmp_path / "run"
    code, err, _ = run_under(partial(once_begun, run, number, calls, part), run, command(run, 8, **KEYS))
    assert code == 0 and warning in err, err
    assert contents(run / "model")["model.safetensors"] == contents(unbroken / "model")["model.safetensors"]
    assert steps_saved(run) == ([2, 6, 8] if calls else [6, 8])


def test_a_log_catches_up_without_a_torn_line(tmp_path, monkeypatch, capsys):
    path = tmp_path / "log"
    path.write_text("old\n")
    file = LogFile(path, lambda: path)
    file.write(b"one\n")
    with path.open("a") as other:
        other.write("tw")
    file._file.close()
    file._file = Path("/dev/full").open("ab", buffering=0)  # noqa: SIM115
    file.write(b"two\n")
    file.write(b"three\n")
    assert path.read_text() == "old\none\ntw"
    monkeypatch.setattr(log_file, "RETRY_SECONDS", 0)
    file.write(b"four\n")
    file.close()
    assert path.read_text() == "old\none\ntwo\nthree\nfour\n" and capsys.readouterr().err.count("warning") == 1


@pytest.mark.slow
def test_logging_opens_no_file_for_a_line(tmp_path, command):
    calls = run_under(partial(always, None, (), ""), tmp_path, command(tmp_path, 20))[2]
    assert len(logged(tmp_path)) == 20
    opened = {Path(path).name: count for (call, path), count in calls.items() if call == "open"}
    assert (
        max(count for name, count in opened.items() if "metrics" in name or "tfevents" in name or "lease" in name) < 12
    )


def full_until_pruned(run, call, path, count):
    is_write = call in ("os.fsync", "os.mkdir") or (call == "open" and ".lease" in path)
    return errno.ENOSPC if is_write and 6 in steps_saved(run) else None


def test_lowering_keep_checkpoints_makes_room_on_a_full_disk(run, command):
    full = partial(full_until_pruned, run)
    assert run_under(full, run, command(run, 9, **KEYS))[0] == 2 and steps_saved(run) == [6, 8]
    code, err, _ = run_under(full, run, command(run, 9, **{**KEYS, "keep_checkpoints": 1}))
    assert code == 0 and steps_saved(run) == [9] and state_of(run, 9), err


def _without_memory(*argv):
    from unittest import mock

    from polyenc.cli import main

    with mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=1)):
        return main([str(word) for word in argv])


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--out", "new"], ["--out", "new", "--from", "run"]])
def test_a_command_that_is_refused_late_changes_nothing(flags, run, command):
    before = contents(run.parent)
    with started(_without_memory, *command("run", 9, micro_batch_tokens="null", **KEYS), *flags, cwd=run.parent) as (
        child,
    ):
        ended = child.wait()
    assert ended.value == 2 and "The model needs about" in ended.err, ended.err
    assert contents(run.parent) == before and list(run.parent.iterdir()) == [run]


def test_a_finished_run_without_checkpoints_stays_finished_and_offers_its_model(run, command):
    shutil.rmtree(run / "checkpoints")
    before, message = contents(run), refusal(*command(run, 9, **KEYS))
    assert f"--init {run}" in message and "--overwrite" not in message and contents(run) == before
    assert "already finished" in polyenc(*command(run, 8, **KEYS)).err
