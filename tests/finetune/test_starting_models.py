"""`--init` keeps what a model was trained with, or says that it does not."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from finetune.model.head_config import AnswerConfig
from finetune.plan import plan_finetuning
from finetune.search.ranker import Ranker
from finetune.sources import open_source
from finetune.sources.source import StoredModel
from finetune.training import starting_model as ranker_start
from finetune.training.starting_model import read_configs
from polyenc_core.errors import UserError
from polyenc_core.storage import write_json
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.starting_model import starting_model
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
    run, init = RunFolder(folder / "run", overwrite=True), str(folder / "init")
    job = plan_finetuning({"train": str(folder / "pairs.jsonl"), "init": init, **keys}, run)
    run.path.mkdir(exist_ok=True)
    run.begin(job)
    job.prepare(run)
    head_config, tower = read_configs(run.model_config)
    model = ranker_start.starting_model(open_source(init), head_config, tower, job.config)
    answers = AnswerConfig(turn_weights=open_source(init).answers.turn_weights)
    stored = StoredModel(model.for_inference(torch.device("cpu")), TextTokenizer.read(run.model_config), "", answers)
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


@pytest.mark.parametrize(("labels", "arch", "part"), [(1, "bi", "head"), (3, "cross", "weights (classifier.bias")])
def test_a_head_that_is_replaced_is_named(save, tmp_path, capsys, labels, arch, part):
    save("bert", AutoModelForSequenceClassification.from_config, num_labels=labels)
    assert at_step_zero(tmp_path, arch=arch)[1].classifier is None
    assert f"does not use its trained {part}" in capsys.readouterr().err


def change_weights(folder, prefix="", **more):
    path = folder / "init/model.safetensors"
    save_file({prefix + name: value for name, value in load_file(path).items()} | more, path)


@pytest.mark.parametrize(
    "name", ["linear.weight", "head.dense.weight", "bert.encoder.layer.0.attention.self.value.lora_A.weight"]
)
def test_weights_that_the_encoder_has_no_place_for_are_refused_or_named(save, tmp_path, capsys, name):
    save("bert", AutoModelForPreTraining.from_config)
    change_weights(tmp_path, **{name: torch.ones(4, 16)})
    with pytest.raises(UserError, match=rf"leave out its trained weights \([\w.]*{name.removeprefix('bert.')}\)"):
        Ranker.load(tmp_path / "init")
    at_step_zero(tmp_path)
    starting_model(tmp_path / "init", str(tmp_path / "init"), announce=True)
    assert capsys.readouterr().err.count("does not use its trained weights") == 2


@pytest.mark.parametrize("name", ["model_head.pkl", "projection.safetensors", "head/pytorch_model.bin"])
def test_weights_in_another_file_are_named(save, saved, tmp_path, capsys, name):
    save("bert")
    saved(b"never opened", f"init/{name}")
    Ranker.load(tmp_path / "init")
    at_step_zero(tmp_path)
    starting_model(tmp_path / "init", str(tmp_path / "init"), announce=True)
    assert capsys.readouterr().err.count(f"its trained weights ({name})") == 3


@pytest.mark.parametrize("build", [AutoModelForMaskedLM, AutoModelForPreTraining])
@pytest.mark.parametrize("kind", ["bert", "electra", "distilbert"])
def test_pretraining_heads_and_copies_of_the_weights_are_not_named(save, saved, tmp_path, capsys, kind, build):
    save(kind, build.from_config)
    change_weights(tmp_path, **{f"{kind}.embeddings.position_ids": torch.arange(64)[None]})
    for name in ("pytorch_model.bin", "training_args.bin", "openvino/openvino_model.bin", "checkpoint-9/optimizer.pt"):
        saved(b"never opened", f"init/{name}")
    saved((tmp_path / "init/config.json").read_bytes(), "init/checkpoint-9/config.json")
    Ranker.load(tmp_path / "init")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
def test_a_compiled_models_weights_load(save, tmp_path, prefix):
    model = save("bert", AutoModelForSequenceClassification.from_config, num_labels=1)
    change_weights(tmp_path, prefix)
    assert Ranker.load(tmp_path / "init").score(CONTEXT, REPLIES) == pytest.approx(logits(model, tmp_path), abs=1e-4)


def test_another_prefix_is_named(save, tmp_path):
    save("bert")
    change_weights(tmp_path, "backbone.")
    with pytest.raises(UserError, match=r"has backbone\.(embeddings\S+) in place of \1\. Save its weights without"):
        Ranker.load(tmp_path / "init")


def test_a_model_leaves_in_fp32_and_with_what_transformers_4_reads(save, saved, tmp_path, small_shards):
    save("modernbert", lambda config: AutoModelForMaskedLM.from_config(config, dtype=torch.bfloat16))
    init, legacy = tmp_path / "init", {"local_rope_theta": 700.0, "reference_compile": False}
    config, tokenizer = (json.loads((init / f"{name}.json").read_text()) for name in ("config", "tokenizer_config"))
    config["rope_parameters"] = {"full_attention": {"rope_type": "default", "rope_theta": 500.0}}
    write_json(init / "config.json", config | legacy | {"torch_dtype": "bfloat16", "_name_or_path": "/home/ann"})
    del tokenizer["saved_by"]
    write_json(init / "tokenizer_config.json", tokenizer | {"additional_special_tokens": ["[S]"]})
    Tokenizer.from_file(str(init / "tokenizer.json")).model.save(str(init))
    (init / "vocab.txt").symlink_to(saved("private"))
    flags = ("--steps", 1, "--lr", 1e-4, "--precision", "fp32")
    polyenc("pretrain", "--data", small_shards, "--init", init, "--out", tmp_path / "a", *flags,
            "--global-batch-tokens", 128)  # fmt: skip
    polyenc("finetune", "--train", tmp_path / "pairs.jsonl", "--init", init, "--out", tmp_path / "b", *flags,
            "--global-batch-size", 4, "--arch", "bi")  # fmt: skip
    for folder in (tmp_path / "a/model", tmp_path / "b/model/context", tmp_path / "b/model/candidate"):
        weights = load_file(folder / "model.safetensors").values()
        assert all(value.dtype == torch.float32 for value in weights)
        assert any((value != value.bfloat16()).any() for value in weights)
        config, tokenizer = (
            json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer_config")
        )
        assert config.items() >= (legacy | {"dtype": "float32", "global_rope_theta": 500.0}).items()
        assert not config.keys() & {"torch_dtype", "_name_or_path"}
        assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in tokenizer
        assert (folder / "merges.txt").read_bytes() == (init / "merges.txt").read_bytes()
        assert not (folder / "vocab.txt").exists()


def test_the_objectives_of_a_branch_decide_whether_its_model_is_contrastive(small_encoder, small_shards, tmp_path):
    def branch(parent, objectives, steps):
        flags = ("--steps", steps, "--set", f"objectives={objectives}", "--loader-workers", 0)
        polyenc("pretrain", "--from", parent, "--out", tmp_path / objectives, *flags)
        return open_source(tmp_path / objectives).contrastive

    assert open_source(small_encoder).contrastive is None
    assert branch(small_encoder.parent, "contrastive", 5)[1:] == (48, True)
    assert branch(tmp_path / "contrastive", "mlm", 6) is None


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
    ranker, _ = at_step_zero(tmp_path, arch="bi", output_scale=1, normalize=False)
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
