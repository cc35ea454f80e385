"""Folders that appear whole, the lease on them, and transient errors."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest

from polyenc.cli import main
from polyenc_core import lease, retries
from polyenc_core.errors import RunFailed, TransientError, UserError, as_transient, is_transient_status
from polyenc_core.lease import Lease, live_holder
from polyenc_core.retries import retrying
from polyenc_core.storage import copy_file, staged
from shards.formats import TOKENIZER
from tests.shards.sets import contents


def write(target, *names, fail=False):
    with staged(target, TOKENIZER) as folder:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("ours")
        if fail:
            raise UserError("no")
        TOKENIZER.seal(folder, {})


def test_a_failed_write_leaves_what_was_there(tmp_path):
    write(tmp_path / "out", "a")
    before = contents(tmp_path)
    for name in ("out", "new"):
        with pytest.raises(UserError):
            write(tmp_path / name, "b", fail=True)
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_only_our_own_files_are_replaced(tmp_path):
    out = tmp_path / "out"
    write(out, "a")
    for path in (out / "theirs", tmp_path / "outside"):
        path.write_text("theirs")
    TOKENIZER.write(out, {"files": ["a", "../outside", str(tmp_path / "outside"), ".."]})
    write(out, "b")
    with pytest.raises(UserError, match="theirs, which polyenc did not write"):
        write(out, "theirs")
    assert set(contents(tmp_path)) == {"outside", "out/theirs", "out/b", "out/polyenc.json"}


def test_changes_and_files_in_subfolders_stay_even_in_a_copy(tmp_path):
    write(tmp_path / "first", "card", "a/weights", "b/weights", "c/weights")
    for name in ("card", "a/notes", "b/weights"):
        (tmp_path / "first" / name).write_text("mine")
    out = shutil.copytree(tmp_path / "first", tmp_path / "out", copy_function=shutil.copyfile)
    write(out, "card", "a/weights")
    (out / "card").write_text("more")
    write(out, "card")
    found = contents(out)
    del found["polyenc.json"]
    mine = dict.fromkeys(["card.kept", "a/notes", "b/weights.kept"], b"mine")
    assert found == {"card": b"ours", "card.kept-2": b"more", **mine} and not (out / "c").exists()


def test_nothing_is_deleted_or_written_behind_a_link(tmp_path):
    write(tmp_path / "out", "a/weights")
    (tmp_path / "out/a").symlink_to((tmp_path / "out/a").rename(tmp_path / "shared"))
    with pytest.raises(UserError, match="a/weights, which polyenc did not write"):
        write(tmp_path / "out", "a/weights")
    write(tmp_path / "out", "b")
    assert contents(tmp_path / "shared") == {"weights": b"ours"}


def test_a_kill_while_replacing_leaves_nothing_that_blocks_the_next_try(tmp_path):
    write(tmp_path / "whole", "README.md", "a/weights")
    write(tmp_path / "out", "old", "a/weights")
    real, calls = shutil.move, iter(range(2))
    killed = mock.patch("shutil.move", lambda *paths: real(*paths) if next(calls, None) is not None else 1 / 0)
    with killed, pytest.raises(ZeroDivisionError):
        write(tmp_path / "out", "README.md", "a/weights")
    write(tmp_path / "out", "README.md", "a/weights")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_full_disk_is_blamed_on_the_copy(saved):
    with pytest.raises(UserError, match="Cannot write /dev/full: No space"):
        copy_file(saved("weights"), Path("/dev/full"))


def test_a_silent_holder_on_another_machine_is_outwaited_and_then_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    with Lease(tmp_path) as frozen:
        path = tmp_path / ".lease-0"
        path.write_text(json.dumps({**json.loads(path.read_text()), "space": "elsewhere"}))
        with Lease(tmp_path) as successor:
            successor.confirm()
            with pytest.raises(RunFailed, match="taken over"):
                frozen.confirm()
    assert live_holder(tmp_path) is None


def test_a_copy_of_a_held_folder_is_free_and_a_moved_one_is_not(tmp_path):
    (tmp_path / "run").mkdir()
    with Lease(tmp_path / "run"):
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
        assert live_holder(copy) is None
        with Lease(copy):
            assert live_holder(copy) and live_holder(tmp_path / "run")
        assert live_holder((tmp_path / "run").rename(tmp_path / "moved"))


def fault(number):
    return OSError(number, os.strerror(number), "a/file")


def test_only_a_transient_error_is_retried_and_by_one_caller_only(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    assert retrying(mock.Mock(side_effect=[fault(errno.ESTALE), TransientError("503"), "done"])) == "done"
    with pytest.raises(PermissionError):
        retrying(mock.Mock(side_effect=[fault(errno.EACCES), "done"]))
    lasting = mock.Mock(side_effect=fault(errno.EIO))
    with pytest.raises(TransientError, match=r"a/file: Input/output error\. This may be a transient error") as raised:
        retrying(lambda: retrying(lasting))
    assert (lasting.call_count, raised.value.exit_code) == (3, 1)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert as_transient(Exception(f"I/O error: Stale file handle (os error {errno.ESTALE})"))
    assert list(filter(is_transient_status, (200, 403, 404, 429, 500, 503))) == [429, 500, 503]


def test_a_folder_out_of_reach_is_not_taken_for_absent(tmp_path, monkeypatch):
    write(tmp_path / "out", "a")
    monkeypatch.setattr(retries, "PAUSES", (0,))
    with mock.patch.object(Path, "read_bytes", side_effect=fault(errno.ESTALE)), pytest.raises(TransientError):
        TOKENIZER.is_at(tmp_path / "out")


@pytest.mark.parametrize(("number", "code"), [(errno.ESTALE, 1), (errno.EACCES, 2)])
def test_a_command_exits_1_after_a_transient_error_whoever_reported_it(number, code, tmp_path, capsys):
    def blames_the_user(_):
        try:
            raise fault(number)
        except OSError:
            raise UserError("The file is damaged.") from None

    with mock.patch("polyenc.cli.parse", blames_the_user):
        assert main(["inspect", str(tmp_path)]) == code
    assert ("This may be a transient error" in capsys.readouterr().err) == (code == 1)
