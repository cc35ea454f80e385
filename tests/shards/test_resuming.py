"""A build resumes inside one input, and gives the bytes of an unbroken one."""

import errno
import random
import re
from pathlib import Path

import pytest

from polyenc_core import retries
from polyenc_core.errors import RunFailed, UserError
from shards.build import scatter, segments, spill
from shards.build.pool import Worker
from shards.text.files import inputs
from tests.processes import on_ranks
from tests.shards.sets import build, contents, manifest_of, read, small_blocks, small_pieces
from tests.shards.test_reddit import forum
from tests.shards.writers import COMPRESSORS, delimited, json_lines

ROWS = [[f"question {n}", f"answer {n % 7}"] for n in range(60)]


def month():
    lines = json_lines(forum(random.Random(1))[1]).splitlines(keepends=True)
    return "".join([*lines[:70], "oops\n", *lines[70:130]]).encode()


INPUTS = {
    "RC.zst": lambda: COMPRESSORS["zst"](month()),
    "pairs.jsonl": lambda: json_lines({"context": q, "response": a} for q, a in ROWS * 4).replace("\n", "\r\n"),
    "pairs.csv": lambda: delimited([["q", "a"], *ROWS[:12]]),
}


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2000)
    monkeypatch.setattr(spill, "BUFFER_BYTES", 0)
    monkeypatch.setattr(spill, "FRAME_BYTES", 0)
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    with small_pieces(4000):
        yield


def failing(monkeypatch, owner, name, error, when):
    """Calls of `owner.name` fail where `when` says so, from their number. Gives the list of all calls."""
    real, calls = getattr(owner, name), []

    def call(*args, **options):
        calls.append(args)
        if when(len(calls)):
            raise error
        return real(*args, **options)

    monkeypatch.setattr(owner, name, call)
    return calls


def restarts_until_built(path, out):
    for restarts in range(200):
        try:
            build(path, out)
        except KeyboardInterrupt:
            continue
        return restarts
    raise AssertionError("It makes no progress.")


@pytest.mark.parametrize("name", INPUTS)
def test_a_build_that_is_stopped_again_and_again(saved, tmp_path, monkeypatch, often, name):
    path = saved(INPUTS[name](), name)
    with monkeypatch.context() as unbroken:
        unbroken.setattr(scatter, "has_segments", lambda *_: False)
        whole = contents(build(path, tmp_path / "whole"))
    # After the records are written, and before the checkpoint that would count them.
    failing(monkeypatch, spill, "write_json", KeyboardInterrupt, lambda number: number % 3 == 0)
    assert restarts_until_built(path, tmp_path / "set") >= 2
    assert contents(tmp_path / "set") == whole


def test_finished_lines_are_not_parsed_again(saved, tmp_path, monkeypatch, often, capsys):
    path = saved(INPUTS["RC.zst"]())
    build(path, tmp_path / "set", "plan")
    failing(monkeypatch, spill, "write_json", KeyboardInterrupt, lambda number: number == 9)
    with pytest.raises(KeyboardInterrupt):
        build(path, tmp_path / "set", "scatter")
    parsed = failing(monkeypatch, inputs, "parse_json", None, lambda _: False)
    build(path, tmp_path / "set", "scatter")
    line = int(re.search(r"Resuming .* at line (\d+)", capsys.readouterr().err)[1])
    # Only lines with their ends are the reading's; the others are the look at the file's head.
    assert (
        line > 70
        and [text for (text,) in parsed if text.endswith("\n")] == month().decode().splitlines(True)[line - 1 :]
    )
    (source,) = manifest_of(build(path, tmp_path / "set"))["sources"].values()
    assert source["bad_lines"] == read(path)[2].bad_lines and "line 71" in source["bad_lines"][0]


def test_a_checkpoint_whose_data_is_lost_is_not_trusted(saved, tmp_path, monkeypatch, often):
    path = saved(INPUTS["RC.zst"]())
    failing(monkeypatch, spill, "write_json", KeyboardInterrupt, lambda number: number == 5)
    with pytest.raises(KeyboardInterrupt):
        build(path, tmp_path / "set")
    next(tmp_path.glob(".set.partial/scattered/*.zst")).write_bytes(b"")
    assert contents(build(path, tmp_path / "set")) == contents(build(path, tmp_path / "whole"))


def _scatter_on_cores(path, out, cores):
    segments.SEGMENT_BYTES = 2000
    used, real = [], segments.helper_processes
    segments.helper_processes = lambda count, serve: used.append(count) or real(count, serve)
    try:
        build(path, out, workers=cores)
    except UserError as error:
        return str(error)
    return used


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RC.zst", "pairs.jsonl"])
def test_several_cores_share_one_file(saved, tmp_path, name):
    path = saved(INPUTS[name](), name)
    assert on_ranks(1, _scatter_on_cores, path, tmp_path / "set", 2) == [[2]]
    assert contents(tmp_path / "set") == contents(build(path, tmp_path / "whole"))


@pytest.mark.slow
def test_a_parsers_error_reaches_the_user(saved, tmp_path):
    path = saved(COMPRESSORS["zst"](month() * 40 + b"x" * 2**25 + b"x\n"))
    (message,) = on_ranks(1, _scatter_on_cores, path, tmp_path / "set", 2)
    assert f"line {40 * len(month().splitlines()) + 1}, is longer than the limit" in message


def test_progress_is_shown_inside_a_file(saved, tmp_path, monkeypatch, often):
    path, clock = saved(month() * 16), iter(range(0, 10**6, 2))
    monkeypatch.setattr(scatter, "time", type("Clock", (), {"monotonic": clock.__next__}))
    reports = failing(monkeypatch, Worker, "report", None, lambda _: False)
    build(path, build(path, tmp_path / "set", "plan"), "scatter")
    fractions = [done * 1e6 / path.stat().st_size for _, done in reports]
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1) and 0 < fractions[0] < 0.5


def test_a_merge_keeps_its_finished_tars(conversations, finished_set, tmp_path, monkeypatch):
    from shards.build import merge

    failing(monkeypatch, merge, "write_json", KeyboardInterrupt, lambda number: number % 2 == 0)
    with small_blocks():
        for _ in range(len(list(finished_set.glob("*.tar"))) - 1):
            with pytest.raises(KeyboardInterrupt):
                build(conversations, tmp_path, max_tokens=48, shard_size=0.025, valid_share=0.1)
        build(conversations, tmp_path, max_tokens=48, shard_size=0.025, valid_share=0.1)
    assert contents(tmp_path) == contents(finished_set)


@pytest.mark.parametrize("suffix", [".jsonl", ".zst", ".blocks"])
def test_a_stale_handle_is_tried_again_and_then_exits_1(saved, tmp_path, monkeypatch, often, suffix):
    path = saved(INPUTS["pairs.jsonl"](), "pairs.jsonl")
    whole, real, faults = contents(build(path, tmp_path / "whole")), Path.open, []

    def opening(self, mode="r", *args, **options):
        if self.suffix == suffix and mode == "rb" and faults:
            raise OSError(faults.pop(), "Stale file handle", str(self))
        return real(self, mode, *args, **options)

    monkeypatch.setattr(Path, "open", opening)
    faults += [errno.ESTALE] * 3
    with pytest.raises(RunFailed, match="This may be a transient error"):
        build(path, tmp_path / "set")
    faults += [errno.ESTALE, errno.EIO]
    assert contents(build(path, tmp_path / "set")) == whole and not faults
