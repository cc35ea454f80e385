"""A masking share that falls, and whole words."""

import itertools
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from polyenc_core.errors import UserError
from shards.stream.masking import NOT_MASKED, Masking, word_boundaries
from shards.tokenizer import TextTokenizer
from tests.shards.sets import build, reference_tokenizer, sequences_of
from tests.shards.test_stream import stream_of
from tests.shards.test_tokenizer import hub_tokenizer

FALLING_WORDS = Masking(0.4, whole_words=True, final_share=0.1, steps=11)
SENTENCE = "Unbelievably, the (xylophonist) played 31415926 Straßenbahnen: Достопримечательность 안녕하세요!"


@pytest.fixture(scope="module")
def split_words(tmp_path_factory, conversations):
    """So few entries that most words have several tokens."""
    return build(conversations, tmp_path_factory.mktemp("split") / "set", vocab_size=320, max_tokens=200)


def words_of(tokenizer, text):
    tokens = tokenizer.encode([text])[0]
    starts = np.unique(word_boundaries(tokenizer).first_of_word(tokens))
    return [tokenizer.decode(word) for word in np.split(tokens, starts[1:])]


@pytest.mark.parametrize(
    "name",
    [
        "new",
        "google/bert_uncased_L-2_H-128_A-2",
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_words_are_those_of_berts_splitter(name, split_words):
    tokenizer = TextTokenizer.open(split_words) if name == "new" else hub_tokenizer(name)
    expected = [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(SENTENCE)]
    found = words_of(tokenizer, SENTENCE)
    assert len(tokenizer.encode([SENTENCE])[0]) > len(expected) + 8
    # Decoding undoes no lower-casing, so each expected word goes through the tokenizer too.
    assert ["".join(word.split()) for word in found if word] == [
        "".join(tokenizer.decode(tokens).split()) for tokens in tokenizer.encode(expected)
    ]
    chinese = words_of(tokenizer, "我们今天在北京的图书馆里学习了很多东西")
    assert len(chinese) >= 8 and "\ufffd" not in "".join(chinese)


def test_sentencepieces_lone_space_and_spelled_bytes_stay_with_their_word():
    pieces = ["▁", "▁a", "b", ",", "<0xC3>", "<0xA9>", "<unk>"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=6, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = TextTokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": b"{}"})
    tokens = tokenizer.encode(["abé, bb"])[0]
    assert tokens.tolist() == [1, 2, 4, 5, 3, 0, 2, 2]
    assert word_boundaries(tokenizer).first_of_word(tokens).tolist() == [0, 0, 0, 0, 4, 5, 5, 5]


def test_a_tokenizer_that_does_not_mark_its_words_is_refused():
    backend = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer = TextTokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": b"{}"})
    with pytest.raises(UserError, match="needs shards with a WordPiece"):
        word_boundaries(tokenizer)


def test_a_word_is_chosen_and_corrupted_as_a_whole(split_words):
    stream = stream_of(split_words, tokens=60_000, masking=Masking(whole_words=True))
    masked, plain, reference = stream.batch(0), stream.batch(0, masks=False), reference_tokenizer(split_words)
    spelled = [reference.id_to_token(token) for token in plain.tokens.tolist()]
    is_inside = re.compile("[a-zĠ]+ [a-z]+").fullmatch
    inside = np.array([bool(is_inside(" ".join(neighbours))) for neighbours in itertools.pairwise(spelled)])
    chosen, hidden = masked.targets != NOT_MASKED, masked.tokens == reference.token_to_id("[MASK]")
    assert inside.mean() > 0.2
    for flags in (chosen, hidden):
        assert (flags[1:] == flags[:-1])[inside].all()
    after_a_word = np.array([now.startswith("Ġ") for now in spelled[1:]]) & chosen[:-1]
    assert chosen[1:][after_a_word].mean() == pytest.approx(0.15, abs=0.025)
    assert hidden.sum() / chosen.sum() == pytest.approx(0.8, abs=0.025)


def test_the_share_falls_in_a_line_and_then_stays(split_words):
    stream = stream_of(split_words, tokens=40_000, masking=FALLING_WORDS)
    everything = stream_of(split_words, tokens=40_000, masking=Masking(1.0))
    for step, share in ((0, 0.4), (5, 0.25), (10, 0.1), (50, 0.1)):
        chosen, ordinary = ((each.batch(step).targets != NOT_MASKED).sum() for each in (stream, everything))
        assert chosen / ordinary == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize("ranks", [2, 7, 200])
def test_any_ranks_share_out_the_same_masks(split_words, ranks):
    alone = stream_of(split_words, masking=FALLING_WORDS)
    for step in (0, 3, 10):
        fresh = stream_of(split_words, masking=FALLING_WORDS)
        shared = [pair for rank in range(ranks) for pair in sequences_of(fresh.batch(step, rank, ranks))]
        assert shared == sequences_of(alone.batch(step))
