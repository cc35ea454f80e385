"""`polyenc shard` on one machine."""

import os
import resource
import shutil
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyenc.commands.inspect_input import describe_input
from polyenc_core.errors import UserError
from shards.build import stages
from shards.report import describe_shards, show_contents, show_counts
from shards.shard_set import ShardSet
from tests.corpora import write_conversations
from tests.processes import polyenc, refusal, started
from tests.shards.sets import build, contents, manifest_of, seeded, small_blocks, small_pieces, stored_pairs, text_pairs
from tests.shards.writers import COMPRESSORS, DOCUMENTS, FORMS, KOREAN, json_lines


def test_several_inputs_give_one_set_of_pairs_within_documents(saved, tmp_path):
    book = ["It was late.", "The lamp was lit.", "We sat down."]
    saved(COMPRESSORS["bz2"](FORMS["mediawiki"].content()), "wiki/articles1.xml-p10p30302.bz2")
    saved("\n\n".join(book), "books/1.txt")
    chats = saved(FORMS["turns"].content(KOREAN))
    out = build([tmp_path / "wiki", tmp_path / "books/*.txt", chats], tmp_path / "set", cased=True)
    sentences = [((texts[n - 1],), texts[n]) for texts in [*DOCUMENTS, book] for n in range(1, len(texts))]
    turns = [(tuple(texts[:n]), texts[n]) for texts in KOREAN for n in range(1, len(texts))]
    assert text_pairs(out) == sorted(sentences + turns)
    assert set(manifest_of(out)["sources"]) == {"mediawiki", "book", "jsonl"}


TURN = st.text("ab é한😀[S]", min_size=1, max_size=8).map(lambda text: " ".join(text.split())).filter(bool)


@settings(seeded, max_examples=20)
@given(st.lists(st.lists(TURN, min_size=2, max_size=5), min_size=1, max_size=12, unique_by=tuple))
def test_any_conversations_come_back_from_the_shards(saved, tmp_path, documents):
    with small_blocks(60), small_pieces(200):
        out = build(saved(FORMS["turns"].content(documents)), tmp_path / "set", overwrite=True, cased=True)
    assert text_pairs(out) == sorted((tuple(texts[:n]), texts[n]) for texts in documents for n in range(1, len(texts)))


def test_validation_takes_whole_documents(saved, tmp_path):
    rows = [{"text": " ".join(f"Tale {n} has part {part}." for part in range(30))} for n in range(100)]
    with small_blocks(), small_pieces():
        out = build(saved(json_lines(rows * 2)), tmp_path / "set", valid_share=0.2, drop_duplicates=False)
    train, valid = ({label.split()[1] for _, label in text_pairs(out, split)} for split in ("train", "valid"))
    assert not train & valid
    assert len(train | valid) == 100 and 15 <= len(valid) <= 25
    assert len(stored_pairs(out)) == 2 * 100 * 29


def test_redaction_reaches_shards_tokenizer_and_manifest(saved, tmp_path):
    rows = [{"turns": [f"ask Quixote number {n}", f"mail q{n}@example.invalid now"]} for n in range(30)]
    out = build(saved(json_lines(rows)), tmp_path / "set", redact=["Quixote", r"\S+@\S+"], cased=True)
    assert text_pairs(out) == sorted(((f"ask number {n}",), "mail now") for n in range(30))
    assert not any(b"uixot" in content or b"example" in content for content in contents(out).values())


def test_a_copy_of_an_export_is_left_out_and_two_exports_stay_apart(saved, tmp_path, capsys):
    files = [saved(FORMS["chat-csv"].content(d), f"chats{n}.csv") for n, d in enumerate([KOREAN, KOREAN, DOCUMENTS])]
    out = build(files, tmp_path / "set", cased=True)
    assert text_pairs(out) == sorted((tuple(d[:n]), d[n]) for d in KOREAN + DOCUMENTS for n in range(1, len(d)))
    assert "chats1.csv is a copy of" in capsys.readouterr().err


def test_stock_webdataset_iterates_tars_of_the_chosen_size(finished_set):
    manifest = manifest_of(finished_set)
    assert len(stored_pairs(finished_set, "train")) == manifest["train"]["pairs"]
    assert len(stored_pairs(finished_set, "valid")) == manifest["valid"]["pairs"]
    shards = manifest["train"]["shards"]
    assert len(shards) > 1 and all(shard["block_count"] > 1 for shard in shards[:-1])
    assert all(shard["bytes"] <= 25_000 for shard in shards)


def test_a_single_sentence_becomes_a_pair_of_its_halves(saved, tmp_path):
    rows = [{"text": text} for text in ("Where is my new card?", "我的卡在哪里", "Thanks!")]
    out = build(saved(json_lines(rows)), tmp_path / "set", cased=True)
    assert text_pairs(out) == [(("Where is my",), "new card?"), (("我的卡",), "在哪里")]
    assert manifest_of(out)["sources"]["jsonl"]["skipped"] == {"fewer than two words": 1}


def test_text_tokens_count_each_turn_once(saved, tmp_path):
    talks = [[f"turn {turn} of talk {talk}" for turn in range(6)] for talk in range(10)]
    out = build(saved(json_lines({"turns": talk} for talk in talks)), tmp_path / "set", valid_share=0.2)
    texts = {tuple(text) for turns, label in stored_pairs(out, "train") for text in (*turns, label)}
    shard_set = ShardSet(str(out))
    assert shard_set.text_tokens == sum(map(len, texts)) < shard_set.manifest["train"]["tokens"] / 3
    del shard_set.manifest["counts"]["train_text_tokens"]  # As in an older set.
    assert shard_set.text_tokens == pytest.approx(sum(map(len, texts)), rel=0.05)


def test_closing_table_and_report(saved, tmp_path, capsys):
    rows = [{"turns": [f"question {n}", "answer"]} for n in range(40)]
    lines = json_lines([*rows, rows[0], {"turns": ["alone"]}]).splitlines(keepends=True)
    corpus = saved("".join([*lines[:6], '{"turns": ["cut\n', *lines[6:]]), "말 뭉치.jsonl")
    ended = polyenc("shard", corpus, "--out", tmp_path / "set", "--vocab-size", 320)
    table = " ".join(ended.out.split())
    assert "rows read 43 kept 40 skipped: bad line 1 skipped: duplicate 1 skipped: fewer than two turns 1" in table
    assert "말 뭉치.jsonl, line 7: not valid JSON" in ended.err

    shard_set = ShardSet(str(tmp_path / "set"))
    report = describe_shards(shard_set)
    lengths = [len(turns[0]) + len(label) + 4 for turns, label in stored_pairs(tmp_path / "set")]
    assert (report["pairs"], report["tokens"]) == (40, sum(lengths))
    assert report["skipped"] == {"bad line": 1, "duplicate": 1, "fewer than two turns": 1}
    percentiles = np.percentile(lengths, [5, 50, 95, 100], method="inverted_cdf")
    assert list(report["length_percentiles"].values()) == percentiles.tolist()
    show_contents(shard_set)
    assert capsys.readouterr().out.count("[S][S] answer[S]") == 3
    assert describe_input(corpus, {})["first_pairs"][0] == {"input": "question 0", "label": "answer"}


def test_running_again(saved, tmp_path, capsys):
    corpus = saved(FORMS["turns"].content(), "data/talk.jsonl")
    out = build(corpus.parent, tmp_path / "data" / "set")  # Inside its own input.
    before = contents(out)
    build(corpus.parent, out)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"(?s)max_tokens: was 256, is now 64.*--overwrite"):
        build(corpus, out, max_tokens=64)
    corpus.write_bytes(FORMS["turns"].content(KOREAN))
    with pytest.raises(UserError, match=r"talk\.jsonl has changed"):
        build(corpus, out)
    assert contents(out) == before

    (out / "notes.txt").write_text("mine")
    build(corpus, out, overwrite=True)
    assert contents(out) == {**contents(build(corpus, tmp_path / "fresh")), "notes.txt": b"mine"}


BAD_INPUTS = {
    "too many bad lines": (FORMS["turns"].content() + b"oops\n", "over 5%"),
    "cut short": (COMPRESSORS["zst"](FORMS["turns"].content())[:-9], "cut short"),
    "no pairs": (b'{"turns": ["alone"]}\n', "fewer than two turns: 1"),
    "empty": (b"", "is empty"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_gets_one_message_and_leaves_nothing(saved, tmp_path, case):
    content, cause = BAD_INPUTS[case]
    corpus = saved(content)
    message = refusal("shard", corpus, "--out", tmp_path / "set")
    assert str(corpus) in message and cause in message
    assert list(tmp_path.iterdir()) == [corpus]


def test_the_share_of_bad_lines_can_be_raised(saved, tmp_path):
    out = build(saved(BAD_INPUTS["too many bad lines"][0]), tmp_path / "set", max_bad_share=0.25)
    assert ShardSet(str(out)).skipped == {"bad line": 1}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--task", "1/2"], "--stage"), (["--task", "2/2"], "I/N"), (["--tokenizer", "x", "--cased"], "Drop one")],
)
def test_flags_that_do_not_go_together(conversations, tmp_path, flags, cause):
    assert cause in refusal("shard", conversations, "--out", tmp_path / "set", *flags)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A folder of several parts and buckets, and the bytes of its unbroken build by one worker."""
    folder = tmp_path_factory.mktemp("corpus")
    for number in range(4):
        write_conversations(folder / f"part-{number}.jsonl", 90, seed=number)
    with small_pieces():
        return folder, contents(build(folder, tmp_path_factory.mktemp("whole") / "set"))


def _build_apart(folder, out, settings):
    with small_pieces():
        try:
            build(folder, out, **settings)
        except UserError as error:
            return str(error)
    return None


def apart(function, *args, **options):
    with started(function, *args, **options) as (child,):
        return child.wait(120)


def test_bytes_depend_on_neither_workers_nor_place(corpus, tmp_path):
    moved = shutil.copytree(corpus[0], tmp_path / "elsewhere")
    ended = apart(_build_apart, moved, tmp_path / "set", {"workers": 3, "tmp_dir": str(tmp_path / "scratch")})
    assert (ended.code, ended.value) == (0, None), ended.err
    assert contents(tmp_path / "set") == corpus[1]
    assert not any((tmp_path / "scratch").iterdir())


def test_bad_input_in_a_worker_gets_its_message(corpus, tmp_path):
    folder = shutil.copytree(corpus[0], tmp_path / "corpus")
    with (folder / "part-2.jsonl").open("a") as file:
        file.write("oops\n" * 20)
    ended = apart(_build_apart, folder, tmp_path / "set", {"workers": 2})
    assert "part-2.jsonl, line 91" in ended.value and "Traceback" not in ended.err
    assert list(tmp_path.iterdir()) == [folder]


def _build_until_killed(folder, out, flushes):
    """Every step that lasts is flushed, so this stops before or after each in turn."""
    flush, counted = os.fsync, iter(range(flushes))

    def flush_or_die(descriptor):
        if next(counted, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        flush(descriptor)

    os.fsync = flush_or_die
    return _build_apart(folder, out, {})


def test_a_build_killed_again_and_again_ends_with_the_same_bytes(corpus, tmp_path):
    """No run gets more than 5 flushes until the merge, so only kept work lets it get there."""
    out, kills, allowance = tmp_path / "set", 0, 5
    out.mkdir()  # Publishing into a folder takes more steps than one rename.
    while True:
        merging = len(list(tmp_path.rglob("built-*/*.json"))) >= 4
        allowance += merging
        ended = apart(_build_until_killed, corpus[0], out, allowance)
        if ended.code != -signal.SIGKILL:
            break
        kills += 1
        assert kills < 40
        if (out / "manifest.json").exists():
            ShardSet(str(out)).verify()
    assert (ended.code, ended.value) == (0, None), ended.err
    assert kills > 6
    assert contents(out) == corpus[1]
    assert list(tmp_path.iterdir()) == [out]


def _build_on_a_full_disk(folder, out, room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return _build_apart(folder, out, {})


@pytest.mark.parametrize("room", [2000, 10_000, 30_000])
def test_a_full_disk_is_named_and_the_build_resumes_later(corpus, tmp_path, room):
    out = tmp_path / "set"
    message = apart(_build_on_a_full_disk, corpus[0], out, room).value
    assert message.startswith(f"Cannot write {tmp_path}") and "Free some space" in message
    assert not out.exists()
    with small_pieces():
        assert contents(build(corpus[0], out)) == corpus[1]


def test_mending_one_input_keeps_the_work_on_the_others(corpus, tmp_path, monkeypatch):
    folder = shutil.copytree(corpus[0], tmp_path / "corpus")
    (folder / "part-3.jsonl").write_text((folder / "part-3.jsonl").read_text() + "oops\n" * 20)
    monkeypatch.setattr(stages, "WORTH_KEEPING_BYTES", 0)
    assert "part-3.jsonl" in _build_apart(folder, tmp_path / "set", {})
    shutil.copy(corpus[0] / "part-3.jsonl", folder)
    scatter, scattered = stages.scatter_part, []
    monkeypatch.setattr(stages, "scatter_part", lambda *args: scattered.append(scatter(*args)))
    assert _build_apart(folder, tmp_path / "set", {}) is None
    assert (len(scattered), contents(tmp_path / "set")) == (1, corpus[1])


def test_many_cut_pairs_are_counted(saved, tmp_path, capsys):
    rows = [{"turns": [f"{n}", "word " * (40 if n < 5 else 1)]} for n in range(20)]
    show_counts(ShardSet(str(build(saved(json_lines(rows)), tmp_path / "set", max_tokens=16))))
    assert "5 of the 20 pairs (25%) a text is cut to fit 16 tokens" in capsys.readouterr().err
