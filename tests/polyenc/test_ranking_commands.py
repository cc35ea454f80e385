"""`evaluate`, `index`, `rank`, `mine` and `inspect` as users run them."""

import json
import os
import pty
import select
import sys

import numpy as np
import pytest

from finetune.search import indexing
from finetune.sources import load_model
from polyenc import Index, Ranker
from polyenc.cli import main
from tests.corpora import topic_pairs, write_lines
from tests.processes import polyenc, refusal, started, with_nobody_reading


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_evaluate_agrees_with_the_ranker_on_any_ranks(trained, task_files, tmp_path):
    models = [trained(arch) for arch in ("bi", "poly", "late", "cross")]
    alone = json_lines(polyenc("evaluate", *models, "--json", "--rankings", tmp_path / "one.jsonl").out)
    together = json_lines(
        polyenc(
            "evaluate", *models, "--json", "--data", task_files[1], "--rankings", tmp_path / "two.jsonl", ranks=2
        ).out
    )
    rows = json_lines(task_files[1].read_text())
    for model, one, two in zip(models, alone, together, strict=True):
        ranker = Ranker.load(model)
        ranks = [
            1 + sum(score > scores[-1] for score in scores)
            for scores in (ranker.score(row["context"], row["candidates"]) for row in rows)
        ]
        for found in (one, two):
            assert (found["examples"], found["recall@1"], found["mrr"]) == pytest.approx(
                (60, ranks.count(1) / 60, np.mean(1 / np.array(ranks)))
            )
        for name in ("one.jsonl", "two.jsonl"):
            written = {
                line["example"]: line["ranks_of_right"]
                for line in json_lines((tmp_path / name).read_text())
                if line["model"] == str(model)
            }
            assert written == {number: [rank] for number, rank in enumerate(ranks)}
    assert alone[0]["baselines"] == together[0]["baselines"]
    assert alone[0]["baselines"]["chance"]["recall@1"] == pytest.approx(0.1)
    assert alone[0]["baselines"]["bm25"]["recall@1"] > 0.6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.jsonl", "two.jsonl"]
    assert "--overwrite" in refusal("evaluate", models[0], "--rankings", tmp_path / "one.jsonl")


def test_evaluate_with_a_pool_and_with_candidates_that_must_tie(trained, tmp_path):
    task = write_lines(tmp_path / "task.jsonl", topic_pairs(20, 3))
    (tmp_path / "pool.txt").write_text("".join(f"reply {number}\n" for number in range(300)))
    table = polyenc("evaluate", trained("poly"), "--data", task, "--candidates", tmp_path / "pool.txt").out
    assert all(text in table for text in ("20 examples of 301 candidates", "BM25", "chance", "R@100", "precision"))
    # The tokenizer is uncased, so no model can tell these apart.
    ties = write_lines(
        tmp_path / "ties.jsonl", [{"context": "hi", "response": "cats", "candidates": ["cats", "Cats", "CATS", "caTs"]}]
    )
    assert [
        line["recall@1"]
        for line in json_lines(polyenc("evaluate", trained("poly"), trained("cross"), "--data", ties, "--json").out)
    ] == [0.25, 0.25]


def test_index_follows_edits_and_encodes_only_what_is_new(trained, tmp_path):
    file, out, model = tmp_path / "replies.csv", tmp_path / "index", trained("poly")
    file.write_text("id,text\na,i like cats\nb,we see dogs\nc,old trains\nd,i like cats\n")
    assert "3 candidates; 3 encoded" in polyenc("index", model, file, "--out", out).err
    assert "already up to date" in polyenc("index", model, file, "--out", out).err
    file.write_text("id,text\nnew,good soup\nb,we see many dogs\nrenamed,old trains\n")
    assert "2 encoded, 1 kept, 2 removed" in polyenc("index", model, file, "--out", out, "--approximate").err
    ranker = Ranker.load(model)
    expected = ranker.rank("trains", {"new": "good soup", "b": "we see many dogs", "renamed": "old trains"})
    found = json.loads(polyenc("rank", model, "--index", out, stdin="trains\n").out)["results"]
    assert found == [pytest.approx(result.to_json(), abs=1e-4) for result in expected]
    assert json.loads(polyenc("inspect", out, "--json", "--verify").out)["candidates"] == 3
    assert "another model" in refusal("rank", trained("bi"), "--index", out)
    assert "--overwrite" in refusal("index", trained("bi"), file, "--out", out)
    file.write_text("id,text\n")
    assert "no candidates" in refusal("index", model, file, "--out", out)
    assert len(Index.open(out)) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "replies.csv"]


def test_interrupted_indexing_keeps_what_it_encoded(trained, tmp_path, monkeypatch):
    stored, encode, calls = load_model(trained("poly")), indexing.encode_texts, []

    def interrupted_once(stored, texts):
        calls.append(texts[0])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return encode(stored, texts)

    monkeypatch.setattr(indexing, "BLOCK", 2)
    monkeypatch.setattr(indexing, "encode_texts", interrupted_once)
    candidates = dict(enumerate("abcdef"))
    with pytest.raises(KeyboardInterrupt):
        indexing.write_index(stored, candidates, tmp_path / "index", False, False)
    assert not (tmp_path / "index").exists()
    indexing.write_index(stored, candidates, tmp_path / "index", False, False)
    assert calls == ["a", "c", "e", "e"]
    assert np.allclose(Index.open(tmp_path / "index").vectors.rows, encode(stored, list("abcdef")).rows, atol=1e-5)


@pytest.fixture
def replies(tmp_path):
    return write_lines(
        tmp_path / "replies.jsonl", [{"text": "cats \x1b[2J\x9b31m"}, {"text": "dogs"}, {"text": "trains"}]
    )


def test_a_bad_line_is_reported_and_the_next_is_answered(trained, replies):
    lines = b'\xef\xbb\xbfcats\r\n{"context": \n\n{"text": 1}\n\xff\xfe\n{"context": ["cats"]}'
    ended = polyenc(
        "rank", trained("poly"), "--candidates", replies, "--top", 9, "--rerank", trained("cross"), stdin=lines
    )
    answers = json_lines(ended.out)
    assert [len(answer["results"]) for answer in answers] == [3, 0, 0, 0, 0, 3]
    assert answers[0] == answers[5]
    assert all(f"line {number}:" in ended.err and answers[number - 1]["error"] for number in (2, 3, 4, 5))
    assert not {"\x1b", "\x9b"} & set(ended.out)
    assert "cats \x1b[2J\x9b31m" in [result["text"] for result in answers[0]["results"]]


def test_rank_ends_quietly_when_its_reader_has_left(trained, replies):
    words = ("rank", trained("poly"), "--candidates", replies)
    with started(with_nobody_reading, 1, *words, stdin="cats\n{ bad, and never reached\n\n") as (child,):
        ended = child.wait()
    assert (ended.code, ended.value, ended.err) == (0, 0, "")


def rank_between(source, sink, *argv):
    os.dup2(os.open(source, os.O_RDONLY | os.O_NOCTTY), 0)
    os.dup2(os.open(sink, os.O_WRONLY | os.O_NOCTTY), 1)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    return main(["rank", *map(str, argv)])


def read_until(descriptor, end):
    seen = b""
    while not seen.endswith(end):
        assert select.select([descriptor], [], [], 120)[0], seen
        seen += os.read(descriptor, 4096)
    return seen.decode()


def test_each_line_is_answered_before_the_next_comes(trained, replies, tmp_path):
    paths = tmp_path / "in", tmp_path / "out"
    for path in paths:
        os.mkfifo(path)
    source, sink = (os.open(path, os.O_RDWR) for path in paths)
    with started(rank_between, *paths, trained("poly"), "--candidates", replies, "--min-score", 1e9):
        for _ in range(2):
            os.write(source, b"cats\n")
            assert json.loads(read_until(sink, b"\n")) == {"results": []}


def test_a_terminal_gets_a_chat_that_keeps_the_history(trained, replies):
    terminal, other_end = pty.openpty()
    name, ranker = os.ttyname(other_end), Ranker.load(trained("poly"))
    texts = [row["text"] for row in json_lines(replies.read_text())]
    first = ranker.rank("we like cats", texts)[0]
    second = ranker.rank(["we like cats", first.text, "dogs"], texts)[0]
    with started(rank_between, name, name, trained("poly"), "--candidates", replies, env={"TERM": "dumb"}) as (child,):
        read_until(terminal, b"you> ")
        for turn, expected in (("we like cats", first), ("dogs", second), ("/new", None), ("we like cats", first)):
            os.write(terminal, turn.encode() + b"\n")
            shown = read_until(terminal, b"you> ")
            assert expected is None or f"bot> {expected.score:7.2f}" in shown
            assert "\x1b[2J" not in shown
        os.write(terminal, b"/quit\n")
        assert child.wait().value == 0


def test_mined_negatives_are_the_models_best_wrong_answers_and_train(trained, small_encoder, tmp_path):
    rows = list(topic_pairs(40, 4))
    rows[1]["context"] = rows[0]["context"]
    data, out = write_lines(tmp_path / "task.jsonl", rows), tmp_path / "mined.jsonl"
    command = ["mine", trained("poly"), "--data", data, "--out", out, "--negatives", 3, "--margin", "none"]
    polyenc(*command)
    mined, ranker = json_lines(out.read_text()), Ranker.load(trained("poly"))
    for number in (0, 1, 7):
        right = {row["response"] for row in rows if row["context"] == rows[number]["context"]}
        wrong = [row["response"] for row in rows if row["response"] not in right]
        assert mined[number]["candidates"] == [
            rows[number]["response"],
            *(result.text for result in ranker.rank(rows[number]["context"], wrong, top=3)),
        ]
    assert "approximately" in polyenc(*command, "--search-share", 0.9).err  # So few are still all searched.
    assert "at most 1" in refusal(*command, "--search-share", 0)
    assert "--overwrite" in refusal(*command, "--skip-top", 1)
    assert "also an input" in refusal("mine", trained("poly"), "--data", data, "--out", data, "--overwrite")
    polyenc(
        "finetune",
        "--train",
        out,
        "--init",
        small_encoder,
        "--out",
        tmp_path / "next",
        "--steps",
        1,
        "--global-batch-size",
        8,
    )
    assert "has another validation set" in refusal("evaluate", trained("poly"), tmp_path / "next")


def test_inspect_tells_each_kind_of_thing(trained, task_files, conversations, small_shards, small_encoder, tmp_path):
    things = {
        "task": task_files[0],
        "corpus": conversations,
        "shards": small_shards,
        "encoder": small_encoder,
        "run": trained("poly"),
        "ranker": trained("poly") / "model",
    }
    for kind, path in things.items():
        assert json.loads(polyenc("inspect", path, "--json", "--verify").out)["type"] == kind
        assert polyenc("inspect", path).out.strip()
    assert "does not exist" in refusal("inspect", tmp_path / "nothing")
    assert "is no finished" in refusal("inspect", tmp_path)
