import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.job import plan_pretraining
from pretrain.model.locating import locate_model
from shards.build import packing
from shards.build.packing import WordCache
from shards.build.vocabulary import train_tokenizer
from shards.config import TokenizerConfig
from shards.report import show_counts
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from shards.text.options import clean_text
from shards.tokenizer import TextTokenizer
from tests.corpora import write_lines
from tests.needs import skip_unless
from tests.processes import polyenc, refusal
from tests.shards.sets import build, contents, reference_tokenizer, seeded, sequences_of, small_pieces
from tests.shards.writers import FORMS, KOREAN

TYPED = "a [S] b [SEP] c [MASK] d [PAD] [CLS] [UNK] <s> </s> <mask>"


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def hub_tokenizer(name):
    try:
        return TextTokenizer.open(locate_model(name, weights=False))
    except UserError as error:
        return skip_unless(False, f"The Hub is out of reach: {error}")


@pytest.fixture(scope="module")
def new_bpe(finished_set):
    return TextTokenizer.open(finished_set)


@pytest.fixture(scope="module", params=["new_bpe", "google/bert_uncased_L-2_H-128_A-2", "FacebookAI/roberta-base"])
def tokenizer(request):
    return request.getfixturevalue("new_bpe") if request.param == "new_bpe" else hub_tokenizer(request.param)


@seeded
@given(st.text())
def test_no_script_is_unknown_or_split_apart(new_bpe, text):
    text = clean_text(f"한글 é {text}").lower()
    assert new_bpe.decode(new_bpe.encode([text])[0]) == clean_text(text)


def test_typed_special_tokens_stay_text(tokenizer):
    for tokens in (tokenizer.encode([TYPED])[0], WordCache(tokenizer).encode_flat([TYPED])[0]):
        assert not np.isin(tokens, tokenizer.special_ids).any()
        assert tokenizer.decode(tokens).lower().replace(" ", "") == TYPED.lower().replace(" ", "")


def test_a_special_token_that_is_also_an_ordinary_piece_stays_text():
    """As in SentencePiece vocabularies."""
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.Unigram([("<s>", 0.0), *((piece, -5.0) for piece in "<s>a")]))
    backend.add_special_tokens(["<s>"])
    tokenizer = TextTokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": b"{}"})
    assert tokenizer.encode(["a<s>"])[0].tolist() == [4, 1, 2, 3]


def test_the_saved_tokenizer_keeps_hugging_faces_habits(finished_set):
    from transformers import BertConfig, BertForMaskedLM, pipeline

    tokenizer = auto_tokenizer(finished_set / "tokenizer")
    assert tokenizer.convert_ids_to_tokens(tokenizer("we like [MASK]")["input_ids"]) == [
        "[S]",
        "Ġwe",
        "Ġlike",
        "[MASK]",
        "[S]",
    ]
    config = BertConfig(vocab_size=len(tokenizer), hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    fillings = pipeline("fill-mask", model=BertForMaskedLM(config), tokenizer=tokenizer)("we like [MASK] today")
    assert len(fillings) == 5 and all(filling["sequence"].strip().startswith("we like") for filling in fillings)


def test_any_tokenizer_gives_the_pairs_that_transformers_does(tokenizer, tmp_path):
    rows = [[f"Where is café {n}?", "Over there, naïve one."] for n in range(5)]
    tokenizer.save(tmp_path / "tokenizer")
    corpus = write_lines(tmp_path / "c.jsonl", ({"turns": turns} for turns in rows))
    out = build(corpus, tmp_path / "set", tokenizer=str(tmp_path / "tokenizer"), valid_share=0)
    batch = PairStream([ShardSet(str(out))], 1000, 0).first_step_without_repeats(0, 1, masks=False, false_labels=False)
    reference = auto_tokenizer(out / "tokenizer")
    expected = [reference(*turns, return_token_type_ids=True) for turns in rows]
    assert {pair[:2] for pair in sequences_of(batch)} == {
        (tuple(e["input_ids"]), tuple(e["token_type_ids"])) for e in expected
    }


@seeded
@given(st.lists(st.text() | st.text(" ab'sΣİ\u0301\u200b1.字[S]"), min_size=1, max_size=8))
def test_tokenizing_by_words_gives_the_tokenizers_ids(tokenizer, monkeypatch, texts):
    monkeypatch.setattr(packing, "MAX_CACHED_TOKENS", 20)
    monkeypatch.setattr(packing, "_BATCH_CHARACTERS", 15)
    texts = [clean_text(text) for text in texts * 2]
    found, expected = WordCache(tokenizer).encode_flat(texts), tokenizer.encode_flat(texts)
    assert [array.tolist() for array in found] == [array.tolist() for array in expected]


def test_which_tokenizers_go_by_words(new_bpe, finished_set, bert_tiny):
    assert new_bpe.splits_at_spaces and TextTokenizer.open(bert_tiny).splits_at_spaces
    backend = reference_tokenizer(finished_set)
    backend.add_tokens(["new york"])
    assert not TextTokenizer({**new_bpe.files, "tokenizer.json": backend.to_str().encode()}).splits_at_spaces


def test_many_unknown_tokens_get_a_warning(bert_tiny, saved, conversations, tmp_path, capsys):
    for name, corpus in (("english", conversations), ("emoji", saved('{"turns": ["hi 🙂 🙃", "🐈"]}'))):
        show_counts(ShardSet(str(build(corpus, tmp_path / name, tokenizer=str(bert_tiny)))))
        assert ("75% of the tokens are unknown" in capsys.readouterr().err) == (name == "emoji")


@pytest.mark.parametrize("command", ["shard", "tokenizer"])
def test_the_sample_is_bounded_and_comes_from_all_inputs(saved, tmp_path, command):
    files = [
        write_lines(tmp_path / f"{word}.jsonl", ({"turns": [f"{word} {word}", f"w{n}x w{n}x"]} for n in range(count)))
        for word, count in (("aardvark", 3000), ("zebra", 30))
    ]
    keys = {"sample_mb": 0.003, "vocab_size": 5000}
    if command == "shard":
        with small_pieces(64_000):
            build(files, tmp_path / "out", **keys)
    else:
        train_tokenizer([str(path) for path in files], tmp_path / "out", TokenizerConfig.build(keys), False)
    tokenizer = TextTokenizer.open(tmp_path / "out")
    assert [len(tokens) for tokens in tokenizer.encode(["aardvark", "zebra"])] == [1, 1]
    assert tokenizer.size < 600  # The whole corpus has 3,000 numbers to learn.


def test_training_gives_the_same_bytes_on_any_number_of_threads(conversations, saved, tmp_path):
    korean = saved(FORMS["turns"].content(KOREAN * 2))
    for threads in ("1", "5"):
        env = {"RAYON_NUM_THREADS": threads, "TOKENIZERS_PARALLELISM": "true"}
        polyenc(
            "tokenizer", conversations, korean, "--out", tmp_path / threads, "--vocab-size", 380, "--cased", env=env
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "5")
    assert auto_tokenizer(tmp_path / "1").tokenize("We") != auto_tokenizer(tmp_path / "1").tokenize("we")
    assert "vocab_size: was 380" in refusal("tokenizer", conversations, korean, "--out", tmp_path / "1", "--cased")


def test_a_tokenizer_that_cannot_serve_is_refused(new_bpe, conversations, tmp_path):
    config = json.loads(new_bpe.files["tokenizer_config.json"])
    cases = {
        "no mask token": {"tokenizer_config.json": json.dumps({**config, "mask_token": None}).encode()},
        "damaged": {"tokenizer.json": new_bpe.files["tokenizer.json"][:-9]},
        "does not wrap": {
            "tokenizer.json": json.dumps(
                {**json.loads(new_bpe.files["tokenizer.json"]), "post_processor": None}
            ).encode()
        },
    }
    for cause, files in cases.items():
        for name, content in {**new_bpe.files, **files}.items():
            (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=f"{tmp_path}.*{cause}"):
            build(conversations, tmp_path / "set", tokenizer=str(tmp_path))


def test_added_tokens_change_the_fingerprint_and_sets_with_the_old_one_still_work(
    small_shards, conversations, tmp_path
):
    plain = ShardSet(str(small_shards)).tokenizer
    for word in ("covid", "zebra"):
        tokenizer = auto_tokenizer(small_shards / "tokenizer")
        tokenizer.add_tokens([word])
        tokenizer.save_pretrained(tmp_path / word)
    covid, zebra = (TextTokenizer.open(tmp_path / word) for word in ("covid", "zebra"))
    assert len({plain.fingerprint, covid.fingerprint, zebra.fingerprint}) == 3

    state = json.loads(plain.files["tokenizer.json"])
    old = fingerprint([state["model"], state["normalizer"], state["pre_tokenizer"], plain.special_ids])
    assert plain.fingerprint == old
    out = build(conversations, tmp_path / "set", tokenizer=str(tmp_path / "covid"), max_tokens=48)
    (out / "manifest.json").write_text((out / "manifest.json").read_text().replace(covid.fingerprint, old))
    build(conversations, out, tokenizer=str(tmp_path / "covid"), max_tokens=48)
    with pytest.raises(UserError, match="tokenizer: was"):
        build(conversations, out, tokenizer=str(tmp_path / "zebra"), max_tokens=48)

    # Such a mixture is refused now, but a run that began with one resumes.
    argv = ["pretrain", "--data", str(small_shards), str(out), "--size", "tiny", "--out", str(tmp_path / "run")]
    assert "made with another tokenizer" in refusal(*argv)
    values, run = {"data": argv[2:4], "size": "tiny"}, RunFolder(tmp_path / "run")
    with mock.patch.object(TextTokenizer, "fingerprint", old):
        job = plan_pretraining(values, run)
    run.path.mkdir()
    run.begin(job)
    run.check(plan_pretraining(values, run))
