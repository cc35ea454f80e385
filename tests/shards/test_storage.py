"""Folders that appear whole, and the lease on them."""

import json

import pytest

from polyenc_core import lease
from polyenc_core.errors import RunFailed, UserError
from polyenc_core.lease import Lease, live_holder
from polyenc_core.storage import staged
from shards.formats import TOKENIZER
from tests.shards.sets import contents


def write(target, *names, fail=False):
    with staged(target, TOKENIZER) as folder:
        for name in names:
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
