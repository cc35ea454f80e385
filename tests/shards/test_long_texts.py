"""`shard --long-texts`."""

import itertools
import random
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyenc_core.errors import UserError
from shards.build.packing import split_into_pairs
from shards.report import describe_shards, show_counts
from shards.shard_set import ShardSet
from tests.corpora import write_lines
from tests.needs import hub_model
from tests.shards.sets import build, manifest_of, seeded, small_blocks
from tests.shards.test_stream import PLAIN, whole_epoch


@seeded
@given(st.lists(st.integers(0, 30), min_size=2, max_size=40), st.integers(12, 100))
def test_pairs_cover_the_document_and_only_two_sentences_can_be_too_long(lengths, budget):
    pairs = list(split_into_pairs(lengths, budget))
    covered = [number for start, _, stop in pairs for number in range(start, stop)]
    assert sorted(set(covered)) == list(range(len(lengths))) and len(covered) <= len(lengths) + 1
    for start, middle, stop in pairs:
        assert start < middle < stop
        assert stop - start == 2 or (sum(lengths[start:stop]) <= budget and sum(lengths[middle:stop]) <= budget // 2)


@pytest.mark.parametrize("tokenizer", [None, pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow)])
def test_an_epoch_reads_each_document_in_whole_runs_that_fill_the_limit(tokenizer, tmp_path):
    rng, names = random.Random(0), ("Tremendously", "Apples", "Kilimanjaro")
    books = [[f"{name} {'ho ' * rng.randrange(9)}{n} ends." for n in range(150)] for name in names]
    corpus = write_lines(tmp_path / "books.jsonl", ({"text": " ".join(book)} for book in books))
    tokenizer = tokenizer and str(hub_model(tokenizer, weights=False))
    with small_blocks():
        out = build(corpus, tmp_path / "set", long_texts=True, max_tokens=200, valid_share=0, tokenizer=tokenizer)
    shards, seen = ShardSet(str(out)), set()
    for tokens, *_ in whole_epoch(out, **PLAIN):
        runs = itertools.groupby(tokens, shards.tokenizer.special_ids.__contains__)
        sides = [shards.tokenizer.decode(side) for is_special, side in runs if not is_special]
        run = re.findall(r"\w.*?ends\.", text := " ".join(sides).lower())
        assert len(sides) == 2 and " ".join(run) == text
        assert any(text in " ".join(book).lower() for book in books)
        seen.update(run)
    assert seen == {sentence.lower() for book in books for sentence in book}
    summary = describe_shards(shards)
    assert summary["length_percentiles"]["50"] > 180 and summary["length_percentiles"]["100"] <= 200


def test_conversations_stay_as_they_are_and_the_user_is_told(conversations, tmp_path, capsys):
    plain, long = (ShardSet(str(build(conversations, tmp_path / str(on), long_texts=on))) for on in (False, True))
    show_counts(long)
    assert long.fingerprint == plain.fingerprint and "--long-texts changes only prose" in capsys.readouterr().err


def test_only_a_set_that_uses_the_key_stores_it(finished_set, conversations, tmp_path):
    """So one from before the key still matches its command."""
    assert "long_texts" not in manifest_of(finished_set)["settings"]
    with pytest.raises(UserError, match="long_texts: was absent, is now True"):
        build(conversations, shutil.copytree(finished_set, tmp_path / "set"), long_texts=True)
