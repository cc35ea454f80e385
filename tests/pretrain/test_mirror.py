"""`--mirror` and `--from URL`, against MinIO on loopback, behind a proxy that can fail."""

import json
import shutil
import sys
import threading

import pytest

from polyenc.cli import main
from polyenc_core.errors import UserError
from pretrain.engine.mirror import background
from pretrain.engine.mirror.store import MirrorStore, WrongPlace, check_url
from tests.pretrain.runs import assert_identical, logged, wait_until
from tests.processes import TIME_LIMIT, polyenc, refusal, started
from tests.shards.test_object_stores import SECRET, minio_port, s3  # noqa: F401

# ruff: noqa: F811
KEYS = {"dropout": 0.1, "keep_every": 3, "save_steps": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("finished") / "run"
    polyenc(*command(run, 7, **KEYS))
    return run


def impatiently(argv, seconds):
    vars(background).update(POLL_SECONDS=0.1, RETRY_SECONDS=0.1, **seconds)
    sys.exit(main([str(word) for word in argv]))


def copied_steps(s3):
    manifest = MirrorStore(s3.url).manifest()
    return manifest.steps if manifest else []


@pytest.mark.slow
def test_a_branch_from_the_copy_equals_one_from_the_folder_and_then_needs_neither(s3, command, tmp_path):
    run, mirror = tmp_path / "run", ("--mirror", s3.url)
    run.mkdir()
    (run / "notes.txt").write_text("mine")
    assert "is complete" in polyenc(*command(run, 7, **KEYS), *mirror, ranks=2).err
    stored = s3.stored()
    assert copied_steps(s3) == [3, 6, 7] and "notes.txt" not in stored
    assert {"model/model.safetensors", "validation.jsonl", "checkpoints/step-7/state-00001.safetensors"} < set(stored)
    assert all((run / name).read_bytes() == stored[name] for name in stored.keys() - {"mirror.json"})
    assert not any(SECRET.encode() in content for content in stored.values())

    def branch(parent, out, *flags):
        return "pretrain", "--from", parent, "--from-step", 3, "--lr", 1e-3, "--out", tmp_path / out, *flags

    polyenc(*branch(run, "local"), ranks=2)
    shutil.rmtree(run)
    swept = polyenc("submit", "--dry-run", "--sweep", "seed=1", "--", *branch(s3.url, "R", "--mirror", f"{s3.url}-2"))
    assert f"step 3 of {s3.url}" in swept.err and f"--set mirror={s3.url}-2/seed-1 " in swept.out
    later = polyenc("submit", "--dry-run", "--after", 7, "--", *branch(f"{s3.url}-2", "R"), env={"PATH": ""})
    assert f"Unless an --after job writes {s3.url}-2" in later.err
    assert "at steps 3, 6, 7" in refusal(*branch(s3.url, "remote", "--from-step", 4))
    assert "copy of another run" in refusal(*branch(s3.url, "remote", *mirror))
    polyenc(*branch(s3.url, "remote", "--steps", 5), ranks=2)
    assert s3.stored() == stored

    s3.client.pipe_file(f"{s3.url}/checkpoints/step-3/state-00001.safetensors", b"damaged")
    assert "does not match its checksum" in refusal(*branch(s3.url, "other"))
    assert not (tmp_path / "other").exists()
    s3.requests.clear()
    polyenc(*branch(s3.url, "remote", "--steps", 7), ranks=2)
    assert not s3.requests and not list(tmp_path.glob("remote/checkpoints/.*"))
    assert_identical(tmp_path / "remote", tmp_path / "local", 7)


@pytest.mark.slow
def test_training_goes_on_while_the_store_refuses_or_hangs(s3, command, tmp_path):
    run, released, hangs = tmp_path / "run", threading.Event(), threading.Event()
    argv = [*command(run, 100_000, keep_every=20), "--mirror", s3.url]
    s3.fault = lambda *_: 403
    with started(impatiently, argv, {}) as [child]:
        wait_until(lambda: "is behind" in child.read("err"), [child])
        s3.requests.clear()
        wait_until(lambda: sum("mirror.json" in path for _, path in s3.requests) > 1, [child])
        s3.fault = lambda *_: None
        wait_until(lambda: "has caught up" in child.read("err") and copied_steps(s3), [child])
        s3.fault = lambda *_: hangs.set() or (released.wait(TIME_LIMIT) and 503)
        wait_until(hangs.is_set, [child])
        steps = len(logged(run))
        wait_until(lambda: len(logged(run)) > steps + 40, [child])
        child.process.terminate()
        ended = child.wait()
    assert ended.code == 75 and ended.err.count("is behind") == 1, ended.err

    argv += ["--set", f"steps={len(logged(run)) + 1}"]
    with started(impatiently, argv, {"FINAL_WAIT_SECONDS": 1}) as [child]:
        ended = child.wait()
    released.set()
    assert ended.code == 0 and "is incomplete" in ended.err and (run / "model").exists(), ended.err


@pytest.mark.slow
def test_a_checkpoint_counts_only_when_whole_and_only_our_unchanged_files_move(s3, command, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    again = [*command(run, 7, **KEYS), "--mirror", s3.url]
    assert "bucket s3://no-bucket does not exist" in refusal(*again, "--mirror", "s3://no-bucket/run")
    s3.client.pipe_file(f"{s3.url}/notes.txt", b"mine")
    assert "holds notes.txt" in refusal(*again)
    s3.client.rm_file(f"{s3.url}/notes.txt")

    s3.fault = lambda method, path: 403 if method == "PUT" and "step-6/checkpoint.json" in path else None
    assert "is incomplete" in polyenc(*again).err and copied_steps(s3) == [7]
    assert "no whole checkpoint at step 6" in refusal("pretrain", "--from", s3.url, "--from-step", 6, "--out", "R")

    s3.fault = lambda *_: None
    s3.requests.clear()
    (run / "model/README.md").write_text("private")
    (run / "checkpoints/step-3/notes.txt").write_text("private")
    assert "since polyenc wrote it: model/README.md." in polyenc(*again).err and copied_steps(s3) == [3, 6, 7]
    assert {path.split("/")[-2] for method, path in s3.requests if method == "PUT" and "state-" in path} == {"step-3"}
    assert b"private" not in s3.stored().values() and "model/polyenc.json" not in s3.stored()

    s3.client.pipe_file(f"{s3.url}/model/config.json", b"mine")
    assert "model/config.json is not what polyenc wrote" in polyenc(*again, "--set", "steps=8").err
    stored = s3.stored()
    assert stored["model/config.json"] == b"mine" and json.loads(stored["run.json"])["saved_step"] == 8
    assert "copy of another run" in refusal(*again, "--overwrite")
    older = shutil.copytree(finished, tmp_path / "older")
    assert "step 8 that is not this folder's" in polyenc(*again, "--out", older).err
    with pytest.raises(WrongPlace, match="another run"):
        MirrorStore(s3.url).claim("another")
    assert s3.stored() == stored


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3:/bucket/run", "Give an object store's URL"),
        ("s3://bucket/../run", "Give an object store's URL"),
        ("backups/run", "Give an object store's URL"),
        ("s4://bucket/run", "is unknown"),
        ("s3://key:s3/cr3t@bucket/run", "AWS_SECRET_ACCESS_KEY"),
        ("s3://bucket/run", r"pip install 'polyenc\[s3\]'"),
    ],
)
def test_a_mistyped_url_or_a_missing_extra_is_refused(monkeypatch, url, message):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UserError, match=message) as caught:
        check_url(url, "--mirror")
    assert "cr3t" not in str(caught.value)
