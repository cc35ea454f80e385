"""`--init` keeps what a model was trained with, or says that it does not."""

import json

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from finetune.job import plan_finetuning
from finetune.ranking.ranker import Ranker
from finetune.ranking.stored import StoredModel
from finetune.training.starting_model import assemble, load_trained_parts, read_configs, starting_tower
from polyenc_core.errors import UserError
from pretrain.engine.saving.run_folder import RunFolder
from shards.tokenizer import TextTokenizer
from tests.corpora import topic_pairs, write_lines
from tests.processes import polyenc

CONTEXT, REPLIES = "we like cats", ["you see many old dogs today", "some good cats"]


@pytest.fixture
def save(tmp_path, small_shards):
    """Saves a tiny model of a type, and gives it."""
    tokenizer = TextTokenizer.read(small_shards / "tokenizer")

    def save_model(kind, build=AutoModel.from_config, **keys):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        ids = {f"{name}_token_id": tokenizer.pad_id for name in ("pad", "bos", "eos", "cls", "sep")}
        keys = {"vocab_size": tokenizer.size, "max_position_embeddings": 64, "initializer_range": 0.3, **keys}
        torch.manual_seed(0)
        model = build(AutoConfig.for_model(kind, **sizes, **ids, **keys)).eval()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "bias" in name or "norm" in name:
                    parameter.add_(0.2 * torch.randn_like(parameter))
        model.save_pretrained(tmp_path / "init")
        tokenizer.save(tmp_path / "init")
        return model

    write_lines(tmp_path / "pairs.jsonl", topic_pairs(40))
    return save_model


def at_step_zero(folder, **keys):
    run, init = RunFolder(folder / "run"), str(folder / "init")
    job = plan_finetuning({"train": str(folder / "pairs.jsonl"), "init": init, **keys}, run)
    run.path.mkdir()
    job.prepare(run)
    head_config, tower = read_configs(run.model_config)
    model = assemble(head_config, starting_tower(init, tower), None, False)
    load_trained_parts(model, init)
    stored = StoredModel(model.for_inference(torch.device("cpu")), TextTokenizer.read(run.model_config), "")
    return Ranker(stored), head_config


@torch.no_grad()
def logits(model, folder):
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1
    tokenizer = AutoTokenizer.from_pretrained(folder / "init")
    pairs = (tokenizer(CONTEXT, text, return_tensors="pt", return_token_type_ids=has_segments) for text in REPLIES)
    return [float(model(**pair).logits) for pair in pairs]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *((kind, {}) for kind in ("bert", "xlm-roberta", "electra", "distilbert", "modernbert")),
        ("deberta-v2", {"pooler_hidden_size": 16}),
        ("modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_a_reranker_ranks_and_starts_with_its_own_scores(save, tmp_path, capsys, kind, keys):
    model = save(kind, AutoModelForSequenceClassification.from_config, num_labels=1, **keys)
    for ranker in (Ranker.load(tmp_path / "init"), at_step_zero(tmp_path, arch="cross")[0]):
        assert ranker.score(CONTEXT, REPLIES) == pytest.approx(logits(model, tmp_path), abs=1e-4)
    assert "does not use" not in capsys.readouterr().err


@torch.no_grad()
def test_a_rerankers_two_texts_share_its_positions(save, tmp_path):
    model = save("bert", AutoModelForSequenceClassification.from_config, num_labels=1, max_position_embeddings=21)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "init")
    rankers = Ranker.load(tmp_path / "init"), at_step_zero(tmp_path, arch="cross")[0]
    replies = ["good " + "dogs " * count for count in (0, 7, 8, 11, 15, 40)]
    for count in (1, 8, 9, 12, 16):  # A context of one word, since polyenc keeps its end and transformers its start.
        pairs = tokenizer(["cats " * (count - 1) + "cats"] * 6, [text.strip() for text in replies], truncation=True,
                          max_length=21, padding=True, return_tensors="pt")  # fmt: skip
        for ranker in rankers:
            assert ranker.score("cats " * count, replies) == pytest.approx(model(**pairs).logits[:, 0], abs=1e-4)


def test_a_reranker_serves_every_command(save, tmp_path, trained):
    model = save("bert", AutoModelForSequenceClassification.from_config, num_labels=1)
    init, expected = tmp_path / "init", dict(zip(REPLIES, logits(model, tmp_path), strict=True))
    replies = write_lines(tmp_path / "replies.jsonl", ({"text": text} for text in REPLIES))
    for words in ([init], [trained("bi"), "--rerank", init]):
        results = json.loads(polyenc("rank", *words, "--candidates", replies, stdin=CONTEXT).out)["results"]
        assert {result["text"]: result["score"] for result in results} == pytest.approx(expected, abs=1e-4)
    rows = [{"context": CONTEXT, "response": max(expected, key=expected.get), "candidates": REPLIES}]
    figures = polyenc("evaluate", init, "--data", write_lines(tmp_path / "test.jsonl", rows), "--json").out
    assert json.loads(figures)["recall@1"] == 1


def test_a_rerankers_head_is_trained_and_exported(save, tmp_path):
    model = save("bert", AutoModelForSequenceClassification.from_config, num_labels=1)
    flags = ("--arch", "cross", "--steps", 1, "--lr", 1e-7, "--global-batch-size", 2, "--set", "valid_examples=2")
    polyenc(
        "finetune", "--train", tmp_path / "pairs.jsonl", "--init", tmp_path / "init", "--out", tmp_path / "r", *flags
    )
    assert Ranker.load(tmp_path / "r").score(CONTEXT, REPLIES) == pytest.approx(logits(model, tmp_path), abs=1e-3)


@pytest.mark.parametrize(("labels", "arch"), [(1, "bi"), (3, "cross")])
def test_a_head_that_is_replaced_is_named(save, tmp_path, capsys, labels, arch):
    save("bert", AutoModelForSequenceClassification.from_config, num_labels=labels)
    assert at_step_zero(tmp_path, arch=arch)[1].classifier is None
    assert "does not use its trained head" in capsys.readouterr().err


def pool(folder, **modes):
    (folder / "init/1_Pooling").mkdir()
    (folder / "init/1_Pooling/config.json").write_text(json.dumps(modes))


@torch.no_grad()
def dot_products(vector, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "init")
    context, *replies = (vector(tokenizer(text, return_tensors="pt").input_ids)[0] for text in (CONTEXT, *REPLIES))
    return [float(context @ reply) for reply in replies]


def test_max_pooling_is_kept(save, tmp_path):
    model = save("bert")
    pool(tmp_path, pooling_mode_max_tokens=True, pooling_mode_mean_tokens=False)
    expected = dot_products(lambda ids: model(ids).last_hidden_state.amax(1), tmp_path)
    ranker, _ = at_step_zero(tmp_path, arch="bi", output_scale=1)
    assert ranker.score(CONTEXT, REPLIES) == pytest.approx(expected, abs=1e-4)


def test_another_pooling_is_named(save, tmp_path, capsys):
    save("bert")
    pool(tmp_path, pooling_mode="lasttoken")
    at_step_zero(tmp_path, reduction="mean")
    assert "does not use its pooling (last; the reduction is mean)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["DPRQuestionEncoder", "DPRContextEncoder"])
def test_dpr_gives_its_own_vectors(save, tmp_path, name):
    model = save("dpr", getattr(transformers, name))
    ranker, _ = at_step_zero(tmp_path, arch="bi", output_scale=1)
    expected = dot_products(lambda ids: model(ids).pooler_output, tmp_path)
    assert ranker.score(CONTEXT, REPLIES) == pytest.approx(expected, abs=1e-4)


def test_more_tokens_than_embeddings_are_refused(save, tmp_path):
    save("bert", vocab_size=300)
    with pytest.raises(UserError, match=r"has \d+ tokens, and its model only 300 embeddings"):
        at_step_zero(tmp_path)
    assert not (tmp_path / "run").exists()


def test_cut_texts_are_counted(save, tmp_path, capsys):
    save("bert")
    rows = [
        {"context": ["cats " * 9] * (1 + 2 * (n < 10)), "response": f"{n}" + " cats" * 30 * (n < 4)} for n in range(20)
    ]
    train = str(write_lines(tmp_path / "pairs.jsonl", rows))
    at_step_zero(tmp_path, valid=train, max_context_tokens=24, max_candidate_tokens=12)
    said = capsys.readouterr().err
    assert "10 of the 20 contexts of the training set (50%) are cut to their last 24 tokens" in said
    assert "4 of the 20 candidates of the training set (20%) are cut to their first 12 tokens" in said
