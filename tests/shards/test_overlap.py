"""`shard --exclude`."""

import random

import pytest

from polyenc_core.errors import UserError
from shards.build.overlap import OVERLAPS, ExcludedTexts
from shards.build.stages import Build
from shards.config import ShardConfig
from shards.readers.records import halves
from tests.processes import polyenc, refusal
from tests.shards.sets import build, contents, manifest_of, text_pairs
from tests.shards.writers import comment, json_lines

LONG = "The night train to the coast leaves from the second platform at ten past nine on weekdays"
SHORT = "How do I locate my new debit card?"
CHINESE = "我上周订购的银行卡为什么到现在还没有收到"
THAI = "ฉันสั่งบัตรไปเมื่อสัปดาห์ที่แล้วแต่ยังไม่ได้รับ"
TEXTS = [LONG, f"Hi! {SHORT}", "thank you", "谢谢你的帮助", CHINESE, THAI]


def overlap(texts, documents):
    return ExcludedTexts({"test": texts}, ShardConfig.build({"exclude_min_words": 6})).overlap(documents).tolist()


def test_what_counts_as_an_overlap():
    words = LONG.split()
    found = [
        [f"They say {' '.join(words[2:14]).upper()} or so."],
        [", ".join(words[:6]), " ".join(words[6:12])],
        ["hello", "how do i locate my new debit card", "ask at the desk"],
        [f"Good day. {SHORT} It is lost."],
        [f"你好。{' '.join(CHINESE)}？"],
        *map(halves, (SHORT, CHINESE, THAI)),
    ]
    not_found = [
        [f"They say {' '.join(words[2:13])} or so."],
        ["Hi!", "thank you", "谢谢你的帮助"],
        ["Tell me how do I locate my new debit card abroad"],
        [" ".join(words[:6])],
        [" ".join(words[6:12])],
        [" ".join(reversed(words))],
        [CHINESE[:10]],
        ["..."],
    ]
    assert overlap(TEXTS, found + not_found) == [True] * len(found) + [False] * len(not_found)
    assert overlap(TEXTS, [["?"]]) == [False]


def test_it_agrees_with_comparing_words():
    def spans(text):
        sentences = [sentence.split() for sentence in text.split(".")]
        words, ends = sum(sentences, []), range(len(sentences) + 1)  # noqa: RUF017
        runs = [sum(sentences[start:stop], []) for start in ends for stop in ends]  # noqa: RUF017
        ngrams = [words[start : start + 12] for start in range(len(words) - 11)]
        return {tuple(span) for span in ngrams + [run for run in runs if 6 <= len(run) < 12]}

    def edited(words):
        start = rng.randrange(len(words))
        return " ".join(word if rng.random() < 0.95 else "." for word in words[start : start + rng.randrange(30)])

    rng = random.Random(0)
    words = [f"w{rng.randrange(50)}" if rng.random() < 0.8 else "." for _ in range(300)]
    texts, documents = [edited(words) for _ in range(20)], [edited(words) for _ in range(300)]
    known = set().union(*map(spans, texts))
    expected = [bool(spans(document) & known) for document in documents]
    assert overlap(texts, [[document] for document in documents]) == expected and 20 < sum(expected) < 280


def build_without(texts, corpus, out, stage=None, name="test.csv", **keys):
    config = ShardConfig.build({"vocab_size": 320, "workers": 1, "exclude": [name], **keys})
    Build([str(path) for path in corpus], out, config, False, lambda _: texts).run(stage)
    return out


@pytest.fixture
def corpus(saved):
    thread = [comment("a", None, "t1", "zebras"), comment("b", "a", "t1", SHORT), comment("c", "a", "t1", "zebras too")]
    other = [comment("d", None, "t2", "Hi!"), comment("e", "d", "t2", "thank you")]
    rows = [{"text": text} for text in (SHORT, f"Zebras graze. {LONG}.", "Owls hunt. Mice hide.")]
    return [saved(json_lines(thread + other), "RC.jsonl"), saved(json_lines(rows), "prose.jsonl")]


@pytest.mark.parametrize("redact", [[], ["locate"]])
def test_whole_threads_and_documents_go_and_are_counted(corpus, tmp_path, redact, capsys):
    out = build_without(TEXTS, corpus, tmp_path / "set", redact=redact, exclude_min_words=5)
    assert text_pairs(out) == [(("hi!",), "thank you"), (("owls hunt.",), "mice hide.")]
    counts = {name: (s["read"], s["kept"], s["skipped"]) for name, s in manifest_of(out)["sources"].items()}
    assert counts == {"reddit": (5, 2, {OVERLAPS: 3}), "jsonl": (3, 1, {OVERLAPS: 2})}
    assert b"zebra" not in contents(out)["tokenizer/tokenizer.json"]
    assert "test.csv: 2 of its 6 texts have under 5 words" in capsys.readouterr().err


def test_the_texts_define_the_build_and_not_the_path(corpus, tmp_path, finished_set):
    out = build_without(TEXTS, corpus, tmp_path / "set", "plan")
    with pytest.raises(UserError, match="--stage plan had: exclude: was"):
        build_without(TEXTS[1:], corpus, out, "scatter")
    before = contents(build_without(TEXTS, corpus, out))
    assert contents(build_without(TEXTS[::-1], corpus, out, name="moved.csv")) == before
    with pytest.raises(UserError, match="exclude: was"):
        build_without(TEXTS, corpus, out, exclude_min_words=7)
    with pytest.raises(UserError, match=r"exclude: was \w+, is now absent"):
        build(corpus, out, vocab_size=320)
    with pytest.raises(UserError, match=r"All texts of test\.csv have under 8 words"):
        build_without(["hi"], corpus, tmp_path / "other")
    assert not any(
        key.startswith("exclude") for key in manifest_of(finished_set)["settings"].keys() - {"exclude_subreddits"}
    )


@pytest.mark.slow
def test_the_command_reads_task_files(corpus, saved, tmp_path):
    saved(f"question,answer\n{SHORT},card arrival\n", "task/test.csv")
    saved("question,answer\nOwls hunt and mice hide at night,birds\n", "task/train.csv")
    replies = saved(json_lines([{"context": ["hello"], "response": LONG}]), "replies.jsonl")
    command = ("shard", *corpus, "--out", tmp_path / "set", "--vocab-size", 320, "--set", "workers=2")
    assert "--exclude: absent.csv does not exist" in refusal(*command, "--exclude", "absent.csv")
    assert "applies only to --exclude" in refusal(*command, "--set", "exclude_min_words=4")
    table = " ".join(polyenc(*command, "--exclude", tmp_path / "task", "--exclude", replies).out.split())
    assert f"kept 1 skipped: {OVERLAPS} 2" in table and f"kept 2 skipped: {OVERLAPS} 3" in table
