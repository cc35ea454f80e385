"""Exports for sentence-transformers, loaded by that library as its manual shows."""

import numpy as np
import pytest

from finetune.export import convert
from finetune.sources import open_source
from polyenc import Ranker, UserError
from shards.tokenizer import TextTokenizer
from tests.finetune.random_rankers import save_ranker

pytestmark = pytest.mark.slow  # Importing the library takes seconds.

LONG = "i see the old trains and " + " ".join(["you want many new cats today"] * 8) + " some good soup"
TEXTS = ["we like cats", "a", "you see many old dogs"]
MODULES = [
    {"kind": "dense", "width": 12, "activation": "tanh", "residual": True},
    {"kind": "layer_norm", "width": 12},
    {"kind": "normalize", "width": 12},
    {"kind": "truncate", "width": 8},
]


@pytest.fixture
def export(small_shards, tmp_path):
    def convert_new(arch, tokenizer=None, **design):
        tokenizer = tokenizer or TextTokenizer.read(small_shards / "tokenizer")
        model = save_ranker(tmp_path / "model", tokenizer, arch, **design)
        convert(model, "model", "sentence-transformers", tmp_path / "out", False)
        return Ranker.load(model), str(tmp_path / "out")

    return convert_new


def similarities(folder, contexts, candidates):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder)
    return model.similarity(model.encode_query(contexts), model.encode_document(candidates)).numpy()


def assert_is_named_as_an_export(folder):
    for read in (Ranker.load, open_source):
        with pytest.raises(UserError, match="is an export for sentence-transformers"):
            read(folder)


@pytest.mark.parametrize("encoder", ["bert", "modernbert"])
def test_two_towers_keep_their_scale_and_their_ends_of_long_texts(export, capsys, encoder):
    ranker, folder = export("bi", encoder=encoder)
    contexts, candidates = [*([text] for text in TEXTS), [LONG], TEXTS], [*TEXTS, LONG]
    found = similarities(folder, ["\n".join(turns) for turns in contexts], candidates)
    assert found == pytest.approx(np.array(ranker.score(contexts, candidates)), abs=1e-4)
    said = capsys.readouterr().err
    assert r"with '\n'" in said and "differ" not in said
    assert_is_named_as_an_export(folder)


def test_prompts_and_modules_come_along(export, bert_tiny, capsys):
    design = {"modules": MODULES, "normalize": True, "reduction": "first+mean", "unpooled_tokens": (3, 4)}
    tokenizer = TextTokenizer.open(bert_tiny)
    ranker, folder = export("bi", tokenizer, shared_tower=True, prompts=("ask: ", "say this: "), **design)
    contexts, candidates = [*([text] for text in TEXTS), TEXTS], [*TEXTS, LONG]
    found = similarities(folder, [" [SEP] ".join(turns) for turns in contexts], candidates)
    assert found == pytest.approx(np.array(ranker.score(contexts, candidates)), abs=1e-4)
    said = capsys.readouterr().err
    assert "with ' [SEP] '" in said and "a context of over 30 tokens keeps its start" in said


@pytest.mark.parametrize(
    "design",
    [
        {"score_offset": 0.5},
        {"encoder": "distilbert", "reduction": "first", "classifier": {"activation": "relu"}, "prompts": ("ask: ", "")},
        {"encoder": "roberta", "classifier": {"activation": "gelu", "norm_eps": 1e-5}},
    ],
)
def test_a_cross_encoder_predicts_its_own_scores(export, tmp_path, design):
    from sentence_transformers import CrossEncoder

    ranker, folder = export("cross", **design)
    found = CrossEncoder(folder).predict([(TEXTS[0], text) for text in TEXTS])
    assert found == pytest.approx(ranker.score(TEXTS[0], TEXTS), abs=1e-4)
    assert_is_named_as_an_export(folder)
    assert "scores differ for a context of over 30 tokens" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("arch", "design", "cause"),
    [
        ("poly", {}, "several vectors"),
        ("late", {}, "several vectors"),
        ("bi", {"reduction": "mean-first"}, "no pooling like mean-first"),
        ("cross", {"prompts": ("ask: ", "say: ")}, "would give other results"),
    ],
)
def test_what_it_cannot_hold_is_refused(export, tmp_path, arch, design, cause):
    with pytest.raises(UserError, match=cause):
        export(arch, **design)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
