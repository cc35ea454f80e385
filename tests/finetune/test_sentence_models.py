"""A sentence-transformers model gives that library's vectors: as it is, at step 0, and after it is stored."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from finetune.search.ranker import Ranker
from polyenc import evaluate
from polyenc_core.errors import UserError
from tests.corpora import write_lines
from tests.finetune.test_starting_models import at_step_zero, save  # noqa: F401
from tests.needs import hub_model
from tests.processes import polyenc, refusal

CONTEXT, REPLIES = "we like cats", ["you see many old dogs today", "some good cats", "Trains"]
PROMPTS = {"query": "you see ", "document": "i like many "}
MODES = ("lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls")
# The keys of the pooling, the further modules, and the model's own keys.
CASES = {
    **{mode: ({"pooling_mode": mode}, lambda _: [], {}) for mode in MODES},
    "all without the prompt": ({"pooling_mode": MODES, "include_prompt": False}, lambda _: [], {"prompts": PROMPTS}),
    "one prompt": ({"include_prompt": False}, lambda m: [m.Normalize()], {"prompts": {"query": "you see "}}),
    "modules": (
        {"pooling_mode": ("cls", "mean")},
        lambda m: [m.Dense(32, 12), m.LayerNorm(12), m.Dropout(), m.Dense(12, 8, False, None), m.Normalize()],
        {"prompts": PROMPTS},
    ),
    "residuals": (
        {},
        lambda m: [m.Normalize(), *(m.Dense(16, n, True, torch.nn.GELU(), use_residual=True) for n in (16, 8))],
        {"similarity_fn_name": "dot"},
    ),
    "truncated": ({}, lambda m: [m.Normalize()], {"truncate_dim": 5}),
}


def sentence_model(folder, case):
    """Adds the modules to the encoder in `folder`."""
    from sentence_transformers import SentenceTransformer  # It takes seconds, which other tests need not wait for.
    from sentence_transformers.sentence_transformer import modules

    pooling, further, keys = CASES[case]
    encoder = shutil.move(folder, folder.with_name("encoder"))
    parts = [modules.Transformer(str(encoder)), modules.Pooling(16, **pooling), *further(modules)]
    for parameter in torch.nn.ModuleList(parts[2:]).parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model = SentenceTransformer(modules=parts, device="cpu", **keys)
    model.save(str(folder), create_model_card=False)
    return model


def their_vectors(model, **options):
    return np.concatenate([model.encode_query([CONTEXT], **options), model.encode_document(REPLIES, **options)])


def their_scores(model):
    vectors = their_vectors(model)
    return model.similarity(vectors[:1], vectors[1:])[0].tolist()


def our_vectors(ranker):
    sides = ranker.encode_contexts([CONTEXT])[0], ranker.encode_candidates(REPLIES)
    return np.concatenate(sides) / ranker._model.config.output_scale


@pytest.mark.parametrize("case", CASES)
def test_it_ranks_and_starts_with_its_own_vectors(save, tmp_path, capsys, case):  # noqa: F811
    save("bert")
    model = sentence_model(tmp_path / "init", case)
    assert Ranker.load(tmp_path / "init").score(CONTEXT, REPLIES) == pytest.approx(their_scores(model), abs=1e-4)
    ranker, _ = at_step_zero(tmp_path)
    is_cosine = model.similarity_fn_name == "cosine"
    assert our_vectors(ranker) == pytest.approx(their_vectors(model, normalize_embeddings=is_cosine), abs=1e-4)
    assert "warning" not in capsys.readouterr().err


def test_modules_and_prompts_are_trained_and_stored(save, tmp_path):  # noqa: F811
    save("bert")
    model = sentence_model(tmp_path / "init", "modules")
    words = ("--train", tmp_path / "pairs.jsonl", "--init", tmp_path / "init", "--arch", "bi", "--steps", 2)
    polyenc("finetune", *words, "--lr", 1e-7, "--out", tmp_path / "run")
    shutil.rmtree(tmp_path / "init")
    ranker = Ranker.load(tmp_path / "run")
    assert our_vectors(ranker) == pytest.approx(their_vectors(model), abs=1e-3)
    assert ranker.score(CONTEXT, REPLIES) == pytest.approx(20 * np.array(their_scores(model)), abs=0.05)
    assert not torch.equal(ranker._model.head.module_0_weight, model[2].linear.weight)


def test_a_poly_encoder_keeps_the_modules_and_a_cross_encoder_names_them(save, tmp_path, capsys):  # noqa: F811
    save("bert")
    model = sentence_model(tmp_path / "init", "modules")
    ranker, _ = at_step_zero(tmp_path, arch="poly", codes=1, normalize=True)
    assert our_vectors(ranker)[1:] == pytest.approx(their_vectors(model)[1:], abs=1e-4)
    shutil.rmtree(tmp_path / "run")
    at_step_zero(tmp_path, arch="cross", context_prompt="")
    said = capsys.readouterr().err
    assert "(first+mean; the reduction is mean); its modules after the pooling (dense, layer_norm, dense)" in said
    assert "its prompt 'you see '" in said
    with pytest.raises(UserError, match="another width"):
        at_step_zero(tmp_path, arch="bi", reduction="max", keep_modules=True)


def test_normalize_gives_any_encoder_cosines_times_20(save, tmp_path):  # noqa: F811
    save("bert")
    cosines = np.array(Ranker.load(tmp_path / "init").score(CONTEXT, REPLIES))
    ranker, _ = at_step_zero(tmp_path, arch="bi", normalize=True)
    assert ranker.score(CONTEXT, REPLIES) == pytest.approx(20 * cosines, rel=2e-3)
    with pytest.raises(UserError, match="no use for normalize"):
        at_step_zero(tmp_path, arch="cross", normalize=True)


def as_robertas(folder):
    """A cased tokenizer, whose words take the space before them."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"], tokenizer["pre_tokenizer"]["add_prefix_space"] = None, False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@torch.no_grad()
def test_given_prompts_are_tokenized_as_part_of_the_text(save, tmp_path, capsys):  # noqa: F811
    init = tmp_path / "init"
    save("bert")
    as_robertas(init)
    tokenizer, encoder = AutoTokenizer.from_pretrained(init), AutoModel.from_pretrained(init)
    texts = [f"query: {CONTEXT}", *(f"passage: {text}" for text in REPLIES)]
    expected = torch.cat([encoder(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts])
    plain = Ranker.load(init, context_prompt="query: ", candidate_prompt="passage: ")
    assert our_vectors(plain) == pytest.approx(torch.nn.functional.normalize(expected).numpy(), abs=1e-4)
    ranker, _ = at_step_zero(tmp_path, arch="bi", context_prompt="query: ", candidate_prompt="passage: ")
    assert our_vectors(ranker) == pytest.approx(expected.numpy(), abs=1e-4)
    for prompts in (("query: ", ""), ("", "passage: ")):
        texts = [prompts[0] + CONTEXT, *(prompts[1] + text for text in REPLIES)]
        expected = torch.cat([encoder(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts])
        plain = Ranker.load(init, context_prompt=prompts[0], candidate_prompt=prompts[1])
        assert our_vectors(plain) == pytest.approx(torch.nn.functional.normalize(expected).numpy(), abs=1e-4)
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(UserError, match="no room"):
        Ranker.load(init, context_prompt="cats " * 70, candidate_prompt="cats ")


def test_commands_take_prompts(small_encoder, trained, tmp_path):
    flags = ("--context-prompt", "you see ", "--candidate-prompt", "i like ")
    expected = Ranker.load(small_encoder).score(f"you see {CONTEXT}", [f"i like {text}" for text in REPLIES])
    replies, index = write_lines(tmp_path / "replies.jsonl", ({"text": text} for text in REPLIES)), tmp_path / "index"
    polyenc("index", small_encoder, replies, "--out", index, *flags[2:])
    results = json.loads(polyenc("rank", small_encoder, "--index", index, *flags, stdin=CONTEXT).out)["results"]
    assert [result["score"] for result in results] == pytest.approx(sorted(expected, reverse=True), abs=1e-5)
    assert "--candidate-prompt" in refusal("rank", small_encoder, "--index", index)
    data = write_lines(tmp_path / "test.jsonl", [{"context": CONTEXT, "response": REPLIES[0], "candidates": REPLIES}])
    ended = polyenc("evaluate", small_encoder, trained("bi"), "--data", data, "--rankings", tmp_path / "out", *flags)
    assert "keeps the prompts that it was trained with" in ended.err
    ranking = json.loads((tmp_path / "out").read_text().splitlines()[0])["results"]
    assert [result["score"] for result in ranking] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    ranker = Ranker.load(small_encoder, context_prompt=flags[1], candidate_prompt=flags[3])
    evaluate(ranker, data=data, rankings=tmp_path / "again")
    assert json.loads((tmp_path / "again").read_text())["results"] == ranking


@pytest.mark.slow
def test_real_models_give_their_own_scores():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = [*REPLIES, "Cats were domesticated in the Near East about 9,500 years ago. " * 30]
    e5, reranker = hub_model("intfloat/e5-small-v2"), hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    vectors = SentenceTransformer(str(e5)).encode([f"query: {CONTEXT}", *(f"passage: {text}" for text in texts)])
    ranker = Ranker.load(e5, context_prompt="query: ", candidate_prompt="passage: ")
    assert ranker.score(CONTEXT, texts) == pytest.approx(vectors[1:] @ vectors[0], abs=1e-5)
    logits = CrossEncoder(str(reranker), activation_fn=torch.nn.Identity()).predict([(CONTEXT, own) for own in texts])
    assert Ranker.load(reranker).score(CONTEXT, texts) == pytest.approx(logits, abs=1e-4)


def test_lower_casing_is_kept(save, tmp_path):  # noqa: F811
    save("bert")
    as_robertas(tmp_path / "init")
    library = type(sentence_model(tmp_path / "init", "mean"))
    as_robertas(tmp_path / "init")
    (tmp_path / "init/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    model = library(str(tmp_path / "init"), device="cpu")
    assert Ranker.load(tmp_path / "init").score(CONTEXT, REPLIES) == pytest.approx(their_scores(model), abs=1e-4)
    assert our_vectors(at_step_zero(tmp_path, normalize=False)[0]) == pytest.approx(their_vectors(model), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("2_Dense/model.safetensors", None, "weights are not in 2_Dense/model.safetensors"),
        ("2_Dense/model.safetensors", "cut", "Cannot read"),
        ("2_Dense/config.json", {"out_features": 11}, "do not fit"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "its Dense module"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "its Dense module"),
        ("1_Pooling/config.json", "cut", "Cannot read"),
        ("1_Pooling/config.json", None, "is missing"),
        ("modules.json", [{"path": "../other", "type": "sentence_transformers.models.Dense"}], "outside the folder"),
        ("modules.json", [{"path": "1_Pooling", "type": "mine.Pooling"}], "its mine.Pooling module"),
    ],
)
def test_a_module_that_cannot_run_is_refused(save, tmp_path, name, change, message):  # noqa: F811
    save("bert")
    sentence_model(tmp_path / "init", "modules")
    path = tmp_path / "init" / name
    if change is None:
        path.unlink()
    elif change == "cut":
        path.write_bytes(path.read_bytes()[:-20])
    else:
        path.write_text(json.dumps(change if isinstance(change, list) else json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Ranker.load(tmp_path / "init")
