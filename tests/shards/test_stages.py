"""A build as array tasks do it: a stage at a time, each task with a share."""

import random
import shutil
from collections import Counter

import pytest

from polyenc_core.errors import UserError
from polyenc_core.lease import Lease
from shards.text.files import opening
from tests.processes import polyenc, start_polyenc, wait_for_all
from tests.shards.sets import build, contents, small_pieces
from tests.shards.test_reddit import forum
from tests.shards.writers import COMPRESSORS, json_lines


@pytest.fixture(autouse=True)
def _many_pieces():
    with small_pieces(4000):
        yield


@pytest.fixture
def dumps(saved, tmp_path):
    posts, comments = forum(random.Random(1))
    for name, rows in {"RS_1": posts, **{f"RC_{n}": comments[n::3] for n in range(3)}}.items():
        saved(COMPRESSORS["gz"](json_lines(rows).encode()), f"dumps/{name}.gz")
    return tmp_path / "dumps"


def run(dumps, out, *stages, **settings):
    for stage in stages:
        build(dumps, out, stage, **settings)
    return out


@pytest.mark.parametrize("tasks", [1, 3, 50])
def test_array_tasks_write_the_bytes_of_a_plain_build(dumps, tmp_path, tasks):
    out = run(dumps, tmp_path / "staged", "plan", tmp_dir=str(tmp_path / "scratch"))
    for task in reversed(range(tasks)):
        build(dumps, out, "scatter", (task, tasks))
    whole = contents(build(dumps, tmp_path / "plain"))
    shutil.rmtree(dumps)  # No later stage opens an input.
    run(dumps, out, "tokenizer")
    for task in (*range(tasks), 0):  # A task may be requeued.
        build(dumps, out, "build", (task, tasks))
    assert not out.exists()
    assert contents(run(dumps, out, "merge", "merge", "build")) == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain", "scratch", "staged"]
    assert not any((tmp_path / "scratch").iterdir())


def test_tasks_run_side_by_side_from_the_command_line(dumps, saved, conversations, tmp_path):
    command = ["shard", dumps, conversations, "--vocab-size", 400, "--set", "workers=1", "--out"]
    polyenc(*command, tmp_path / "plain")
    for stage in ("plan", "scatter", "tokenizer", "build", "merge"):
        staged = [*command, tmp_path / "staged", "--stage", stage]
        if stage in ("scatter", "build"):
            with start_polyenc(*staged, "--task", "0/2") as first, start_polyenc(*staged, "--task", "1/2") as second:
                assert [task.code for task in wait_for_all(first + second)] == [0, 0]
        else:
            assert ("training" in polyenc(*staged).out) == (stage == "merge")
    assert contents(tmp_path / "staged") == contents(tmp_path / "plain")


def test_each_input_is_decompressed_once(saved, tmp_path, monkeypatch):
    content = json_lines({"turns": [f"é {n}", "b" + " " * 100_000]} for n in range(600)).encode()
    corpus, counted = saved(COMPRESSORS["zst"](content)), Counter()

    def counting(read):
        def counted_read(self, *size):
            data = read(self, *size)
            counted["bytes"] += len(data)
            return data

        return counted_read

    for name in ("read", "read1"):
        monkeypatch.setattr(opening.zstd.ZstdFile, name, counting(getattr(opening.zstd.ZstdFile, name)))
    build(corpus, tmp_path / "set")
    assert len(content) <= counted["bytes"] < len(content) + 15e6  # Its beginning shows the format and encoding.


def test_a_set_with_a_part_missing_is_refused(dumps, tmp_path):
    out = tmp_path / "set"

    def refused(stage, missing):
        with pytest.raises(UserError, match=f"is missing: .*Run --stage {missing} again"):
            run(dumps, out, stage)
        assert not out.exists()

    refused("scatter", "plan")
    build(dumps, run(dumps, out, "plan"), "scatter", (0, 2))
    for stage in ("tokenizer", "build", "merge"):
        refused(stage, "scatter")
    run(dumps, out, "scatter")
    refused("build", "tokenizer")
    build(dumps, run(dumps, out, "tokenizer"), "build", (1, 2))
    refused("merge", "build")
    assert contents(run(dumps, out, "build", "merge")) == contents(build(dumps, tmp_path / "plain"))


@pytest.mark.parametrize("pattern", ["*.zst", "*.npy", "*.blocks"])
def test_a_damaged_intermediate_file_is_made_again(dumps, tmp_path, pattern):
    done = ["plan", "scatter", "tokenizer", *(["build"] if pattern == "*.blocks" else [])]
    out = run(dumps, tmp_path / "set", *done)
    victim = max(tmp_path.glob(f".set.partial/*/{pattern}"), key=lambda path: path.stat().st_size)
    victim.write_bytes(victim.read_bytes()[:-10])
    with pytest.raises(UserError, match=rf"{victim.stem}\.\w+ is damaged"):
        run(dumps, out, "build", "merge")
    assert contents(build(dumps, out)) == contents(build(dumps, tmp_path / "plain"))


def test_stages_must_agree_with_the_plan(dumps, tmp_path):
    out = run(dumps, tmp_path / "set", "plan", tmp_dir=str(tmp_path / "node-local"))
    with pytest.raises(UserError, match="seed: was 0, is now 1"):
        run(dumps, out, "scatter", seed=1)
    shutil.copy(dumps / "RC_0.gz", dumps / "RC_1.gz")
    with pytest.raises(UserError, match=r"RC_1\.gz has changed"):
        run(dumps, out, "scatter")
    shutil.rmtree(tmp_path / "node-local")
    with pytest.raises(UserError, match="every task must see --tmp-dir"):
        run(dumps, out, "scatter")


def test_the_old_set_stays_until_the_new_one_is_merged(dumps, tmp_path):
    out = build(dumps, tmp_path / "set")
    run(dumps, out, "plan", "scatter", "tokenizer", "build", overwrite=True, seed=1)
    assert contents(build(dumps, tmp_path / "old")).items() <= contents(out).items()
    assert contents(run(dumps, out, "merge", seed=1)) == contents(build(dumps, tmp_path / "new", seed=1))


def test_a_second_writer_is_refused(dumps, tmp_path):
    out = run(dumps, tmp_path / "set", "plan")
    with Lease(tmp_path / ".set.partial"), pytest.raises(UserError, match="is being written by process"):
        build(dumps, out)
