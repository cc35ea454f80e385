"""Inputs are the same only if all of their bytes are, and are still not read again at each start."""

import hashlib
import json
import os
import pickle
import time
from unittest import mock

import pytest

from polyenc_core import fingerprints
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import content_fingerprint, fingerprint
from shards.build import plan
from shards.build.stages import Build
from shards.config import ShardConfig
from tests.shards.sets import build, contents, manifest_of
from tests.shards.writers import json_lines


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "_CLOCK_TICK_SECONDS", 0)


def large(path, name=b"Ann"):
    """The name lies between two of the samples that earlier releases hashed."""
    with path.open("wb") as file:
        file.seek(100_000)
        file.write(name)
        file.truncate(65 * 2**20)
    return path


def edit(path, old, new):
    before = path.stat()
    time.sleep(0.02)
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_large_file_is_hashed_whole_and_once(tmp_path):
    path = large(tmp_path / "input")
    first = content_fingerprint(path)
    assert str(first) == hashlib.sha256(b"68157440" + path.read_bytes()).hexdigest()[:32]
    with mock.patch.object(hashlib, "file_digest", side_effect=AssertionError):
        assert content_fingerprint(path) == first
    edit(path, b"Ann", b"XXX")
    second = content_fingerprint(path)
    assert second != first and second.sampled == first.sampled
    assert fingerprint([second]) != json.loads(json.dumps(fingerprint([first])))


def test_what_an_earlier_release_stored_still_names_its_model_or_data(tmp_path):
    now = pickle.loads(pickle.dumps({"--init": fingerprint([[content_fingerprint(large(tmp_path / "weights"))], 5])}))
    stored = {"--init": fingerprint([["0cbd45c4aad3c1427cf2b5cb3aa64b5e"], 5])}
    assert stored == now and not stored["--init"] != now["--init"]  # noqa: SIM202
    assert json.loads(json.dumps(now)) != stored


@pytest.fixture
def corpus(saved, monkeypatch):
    """It counts as large, and its samples see only its size."""
    for module in (fingerprints, plan):
        monkeypatch.setattr(module, "sampled_fingerprint", lambda path: f"{path.stat().st_size:032}")
    return saved(json_lines({"context": f"question {n}", "response": f"Ann says {n}"} for n in range(40)), "a.jsonl")


def test_an_edit_that_keeps_the_size_is_noticed(corpus, saved, tmp_path):
    build(corpus, tmp_path / "set")
    original = saved(corpus.read_bytes(), "b.jsonl")
    edit(corpus, b"Ann says 7", b"XXX says 7")
    with pytest.raises(UserError, match=r"a\.jsonl has changed"):
        build(corpus, tmp_path / "set")
    assert len(manifest_of(build([corpus, original], tmp_path / "both"))["inputs"]) == 2


def test_neither_a_check_nor_a_resumed_build_hashes_its_inputs(corpus, tmp_path):
    with mock.patch.object(plan, "content_fingerprint", wraps=content_fingerprint) as hashing:
        Build([str(corpus)], tmp_path / "set", ShardConfig(), False).check()
        build(corpus, tmp_path / "set", "plan")
        build(corpus, tmp_path / "set")
    assert hashing.call_count == 1


def test_a_build_of_an_earlier_release_resumes_until_its_input_is_touched(corpus, tmp_path):
    time.sleep(0.02)
    with mock.patch.multiple(plan, content_fingerprint=plan.sampled_fingerprint, change_stamp=lambda _: None):
        whole = contents(build(corpus, tmp_path / "whole"))
        for stage in ("plan", "scatter"):
            build(corpus, tmp_path / "set", stage)
    with mock.patch("shards.build.stages.scatter_part", side_effect=AssertionError):
        assert contents(build(corpus, tmp_path / "set")) == whole
    build(corpus, tmp_path / "set")
    edit(corpus, b"Ann", b"XXX")
    with pytest.raises(UserError, match=r"a\.jsonl has changed"):
        build(corpus, tmp_path / "set")
