"""ONNX exports, against the models that they were made from."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from finetune.export import convert
from finetune.export import onnx as tracing
from finetune.model.heads import HEADS
from finetune.model.heads.head import POOLINGS
from finetune.model.outputs import Outputs
from finetune.sources import load_model
from polyenc import Ranker, UserError
from polyenc.cli import parse
from pretrain.model.packing import Packed
from shards.tokenizer import TextTokenizer
from tests.corpora import topic_pairs
from tests.finetune.random_rankers import save_ranker
from tests.finetune.test_lexical import LEXICON
from tests.processes import polyenc, refusal

LONG = " ".join(["you want many new trains today often here"] * 6)
CONTEXTS = [["a"], ["we  like [S] cats"], ["i see the old trains", LONG, "some good trains"], ["two", "turns"]]
REPLIES = [*dict.fromkeys(row["response"] for row in topic_pairs(12, seed=5)), "a", LONG]
MODULES = [{"kind": "dense", "width": 8, "activation": "tanh", "residual": True}, {"kind": "layer_norm", "width": 8}]
WINDOWS = {"num_hidden_layers": 2, "local_attention": 8, "global_attn_every_n_layers": 2}
# Each head on another encoder. A new head gets a BERT.
MODELS = {arch: {"shared_tower": True} for arch in HEADS} | {
    "bi": {
        "encoder": "distilbert", "prompts": ("ask: ", "say this: "), "reduction": "max+mean",
        "modules": MODULES, "normalize": True, "unpooled_tokens": (3, 4),
    },
    "poly": {"encoder": "modernbert", "tower": WINDOWS, "shared_tower": True, "code_kind": "last", "codes": 6},
    "cross": {"encoder": "roberta", "reduction": "first", "classifier": {"activation": "gelu", "norm_eps": 1e-5}},
}  # fmt: skip


@pytest.fixture(scope="module")
def tokenizer(small_shards):
    return TextTokenizer.read(small_shards / "tokenizer")


def scores(model):
    return np.array(Ranker.load(model).score(CONTEXTS, REPLIES))


def scores_by_the_manual(folder):
    page = (Path(__file__).parents[2] / "docs/examples/onnx_scores.py").read_text(encoding="utf-8")
    names = {}
    exec(page.replace('"faq-int8"', repr(str(folder))), names)
    return np.array([[names["score"](turns, text) for text in REPLIES] for turns in CONTEXTS])


@pytest.mark.parametrize("pooling", POOLINGS)
def test_padding_changes_no_pooling(pooling):
    lengths, padded = np.array([2, 7, 4]), torch.randn(3, 7, 5)
    packed = Packed.of(np.zeros(13), np.zeros(13), lengths, torch.device("cpu"))
    rows = torch.cat([own[:length] for own, length in zip(padded, lengths, strict=True)])
    plain = Outputs(rows, packed, packed.starts, torch.from_numpy(lengths))
    outputs = tracing.PaddedOutputs.of(padded, torch.arange(7) < plain.lengths[:, None])
    for skipped in (0, 3):
        torch.testing.assert_close(outputs.reduce(pooling, 2, skipped), plain.reduce(pooling, 2, skipped))


@pytest.mark.slow
@pytest.mark.parametrize("arch", MODELS)
def test_every_head_gives_its_own_scores(tokenizer, tmp_path, monkeypatch, arch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    fitted = {"answers": {"lexicon": vars(LEXICON), "turn_weights": [1, 0.6] * (arch == "turns")}}
    model, out = save_ranker(tmp_path / "model", tokenizer, arch, stored=fitted, **MODELS[arch]), tmp_path / "onnx"
    convert(model, "model", "onnx", out, False)
    expected = scores(model)
    assert expected.std() > 0.01
    assert scores(out) == pytest.approx(expected, abs=1e-4)
    assert scores_by_the_manual(out) == pytest.approx(expected, abs=1e-4)
    # As the Hub's cache holds a model whose weights have files of their own.
    assert (out / "context.onnx.data").exists()
    for number, path in enumerate(list(out.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob-{number}"))
    original, exported = Ranker.load(model), Ranker.load(out)
    found = exported.rank(CONTEXTS, original.index(REPLIES), top=2)
    assert np.array([[result.score for result in own] for own in found]) == pytest.approx(
        -np.sort(-expected)[:, :2], abs=1e-2
    )


@pytest.fixture(scope="module")
def int8(made_once, tokenizer):
    """A poly-encoder and its export."""

    def make(folder):
        save_ranker(folder / "model", tokenizer, "poly", shared_tower=True)
        polyenc("export", folder / "model", "--to", "onnx-int8", "--out", folder / "int8")

    folder = made_once("int8", make)
    return folder / "model", folder / "int8"


@pytest.mark.slow
def test_int8_is_close_and_small_and_no_score_depends_on_its_batch(int8):
    model, out = int8
    expected, found = scores(model), scores(out)
    assert 1e-4 < np.abs(found - expected).max() < 0.2 * expected.std()
    assert scores_by_the_manual(out) == pytest.approx(found, abs=1e-4)  # One text at a time.
    assert (out / "context.onnx").stat().st_size < (model / "context/model.safetensors").stat().st_size / 2
    for private in (sys.prefix, str(Path(__file__).parents[2])):
        assert private.encode() not in (out / "context.onnx").read_bytes()
    with pytest.raises(UserError, match="made by another model"):
        Ranker.load(out).rank("a", Ranker.load(model).index(REPLIES))


@pytest.mark.slow
def test_an_export_is_not_replaced_unasked_and_damage_is_named(int8, tokenizer, tmp_path):
    model, out = int8[0], shutil.copytree(int8[1], tmp_path / "moved")
    convert(model, "model", "onnx-int8", out, False)
    for source, to, cause in (
        (model, "onnx", "made with --to onnx-int8"),
        (save_ranker(tmp_path / "other", tokenizer, "bi"), "onnx-int8", "another model"),
        (out, "onnx", "in ONNX already"),
    ):
        with pytest.raises(UserError, match=cause):
            convert(source, "model", to, out, False)
    with pytest.raises(UserError, match="Choose another --out"):
        convert(model, "model", "onnx", model, True)
    assert json.loads(polyenc("inspect", out, "--json", "--verify").out)["to"] == "onnx-int8"
    with (out / "context.onnx").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(UserError, match=r"context\.onnx is missing or does not match"):
        load_model(out)


@pytest.mark.slow
def test_without_the_extra_the_message_says_what_to_install(int8, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    command, args = parse(["export", str(int8[0]), "--to", "onnx", "--out", str(tmp_path / "out")])
    for work in (lambda: command.run(args), lambda: Ranker.load(int8[1])):
        with pytest.raises(UserError, match=r"pip install 'polyenc\[onnx\]'"):
            work()


@pytest.mark.slow
def test_a_graph_that_is_wrong_is_not_kept(tokenizer, tmp_path, monkeypatch):
    def over_padding_too(outputs, options, weights):
        return outputs.rows.sum(0, keepdim=True).expand(outputs.lengths.shape[0], -1) @ weights("weight")

    head = HEADS["cross"]
    wrong = dataclasses.replace(head, scoring=dataclasses.replace(head.scoring, scores=over_padding_too))
    monkeypatch.setitem(HEADS, "cross", wrong)
    model = save_ranker(tmp_path / "model", tokenizer, "cross")
    with pytest.raises(UserError, match="would give other results"):
        convert(model, "model", "onnx", tmp_path / "out", False)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_a_runs_checkpoint_is_exported_and_the_commands_run_it(trained, task_files, tmp_path):
    run, out = trained("cross"), tmp_path / "onnx"
    assert "no checkpoint at step 99" in refusal("export", run, "--step", 99, "--to", "onnx", "--out", out)
    step = json.loads((run / "model/polyenc.json").read_text())["step"]
    polyenc("export", run, "--step", step, "--to", "onnx", "--out", out)
    assert "| Training file | `train.jsonl` |" in (out / "README.md").read_text()
    assert scores(out) == pytest.approx(scores(run), abs=1e-4)
    assert scores_by_the_manual(out) == pytest.approx(scores(run), abs=1e-4)
    lines = polyenc("evaluate", run, out, "--data", task_files[1], "--json").out.splitlines()
    assert json.loads(lines[1])["mrr"] == pytest.approx(json.loads(lines[0])["mrr"], abs=0.02)
