"""Curves for each shard set, validation that can be compared, and text that is counted once."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BertForPreTraining

from polyenc_core.errors import UserError
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from tests.corpora import TOPICS, sentence, write_lines
from tests.fixtures.write import PRETRAIN
from tests.pretrain import plain
from tests.pretrain.runs import KEYS, logged, run_all
from tests.pretrain.test_branching import planned
from tests.processes import polyenc

VALID = "validation.jsonl"


def shard_prose(folder, tokenizer, seed, valid_share):
    rng = random.Random(seed)
    rows = (
        {"text": " ".join(f"{sentence(rng, topic)[:30].strip()}.".capitalize() for _ in range(6))} for topic in TOPICS
    )
    flags = ["--tokenizer", tokenizer, "--max-tokens", 48, "--set", f"valid_share={valid_share}"]
    polyenc("shard", write_lines(folder.with_suffix(".jsonl"), rows), "--out", folder, *flags)
    return folder


@pytest.fixture(scope="module")
def prose(tmp_path_factory, small_shards):
    return shard_prose(tmp_path_factory.mktemp("curves") / "prose", small_shards, 0, 0.2)


@pytest.fixture(scope="module")
def unseen(prose, small_shards):
    return shard_prose(prose.with_name("unseen"), small_shards, 1, 0)


@pytest.fixture(scope="module")
def runs(prose, unseen, small_shards, command):
    both, fixed = {"data": f"{small_shards},{prose}"}, {"valid": f"{prose},{unseen}", "valid_tokens": 400}
    contrastive = {"data": prose, "objectives": "contrastive", "global_batch_tokens": 1000, "valid_tokens": 5000}
    keys = {
        "mixed": both | fixed | {"weights": "1,1"},
        "slower": fixed | {"lr": 1e-5, "mask_share": 0.4},
        "usual": both,
        "contrastive": contrastive,
        "as before": contrastive | {"exclude_self": False},
    }
    run_all(2, [command(prose.with_name(name), 2, **own) for name, own in keys.items()])
    return prose.with_name


def test_each_set_has_its_own_loss_and_epochs(runs, prose, small_shards, toy_bert):
    sets, model = [ShardSet(str(path)) for path in (small_shards, prose)], BertForPreTraining.from_pretrained(toy_bert)
    batch = PairStream(sets, 300, 0, [1, 1]).batch(0)
    for number, (name, shard_set) in enumerate(zip(("shards", "prose"), sets, strict=True)):
        expected = plain.reference_losses(model.eval(), batch.select(np.flatnonzero(batch.sets == number)))
        found = [logged(runs("mixed"), f"{objective}_loss/{name}")[0] for objective in ("mlm", "next")]
        assert found == pytest.approx(torch.stack(expected).tolist(), rel=1e-5)
        assert logged(runs("mixed"), f"epoch/{name}")[1] == pytest.approx(300 / shard_set.manifest["train"]["tokens"])
    alone = PairStream(sets[:1], 150, 0).batch(0)
    np.testing.assert_array_equal(batch.select(np.flatnonzero(batch.sets == 0)).tokens, alone.tokens)


def test_valid_fixes_the_held_out_pairs_whatever_is_trained_on(runs, prose, unseen, toy_bert, command, tmp_path):
    mixed, slower = (json.loads((runs(name) / VALID).read_text().splitlines()[0]) for name in ("mixed", "slower"))
    assert mixed == slower
    stream = PairStream([ShardSet(str(path)) for path in (prose, unseen)], 400, 0, [1, 1], split=["valid", "train"])
    batch = stream.first_step_without_repeats(0, 1, masks=True, false_labels=False)
    model, of_unseen = BertForPreTraining.from_pretrained(toy_bert).eval(), np.flatnonzero(batch.sets == 1)
    assert mixed["mlm_loss/unseen"] == pytest.approx(plain.reference_losses(model, batch.select(of_unseen))[0].item())
    with pytest.raises(UserError, match="has no held-out part, and is trained on"):
        planned(command(tmp_path, 1, data=unseen, valid=unseen))


def test_only_runs_that_were_validated_alike_are_ranked(runs, tmp_path):
    for name in ("slower", "mixed"):
        (tmp_path / name).symlink_to(runs(name))
    losses = {str(tmp_path / name): logged(runs(name), "loss", VALID)[-1] for name in ("mixed", "slower")}
    ranking = json.loads(polyenc("inspect", tmp_path, "--json").out)["ranking"]
    assert list(ranking["runs"].items()) == sorted(losses.items(), key=lambda item: item[1])
    shown = polyenc("inspect", runs("mixed"), runs("usual")).out
    rows = [line.split()[-2:] for line in shown.splitlines() if line.startswith("held-out loss")]
    assert [row.index("-") for row in rows] == [1, 0] and "so they are not ranked" in shown


def test_a_sentence_is_not_its_own_negative(runs, prose, toy_bert):
    (expected,) = plain.train(toy_bert, prose, 1, KEYS | {"objectives": "contrastive", "global_batch_tokens": 1000})
    assert logged(runs("contrastive"))[0] == pytest.approx(expected.loss, rel=1e-5)
    for log in ("metrics.jsonl", VALID):
        now, before = (logged(runs(name), "contrastive_loss", log)[0] for name in ("contrastive", "as before"))
        assert now < before - 0.01


def test_default_weights_and_the_warning_go_by_text_without_repeats(runs, prose, small_shards, command, tmp_path):
    sets = [ShardSet(str(path)) for path in (small_shards, prose)]
    readings = [
        logged(runs("usual"), f"epoch/{name}")[-1] * shard_set.manifest["train"]["tokens"] / shard_set.text_tokens
        for name, shard_set in zip(("shards", "prose"), sets, strict=True)
    ]
    assert readings == pytest.approx([600 / sum(shard_set.text_tokens for shard_set in sets)] * 2)
    steps = 101 * sets[0].text_tokens // 300
    assert steps * 300 < 60 * sets[0].manifest["train"]["tokens"]
    assert f"reads the text of {small_shards} 101 times" in polyenc(*command(tmp_path, steps), "--dry-run").err


def test_the_default_length_counts_text_once_but_an_older_run_keeps_its_ten_epochs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/version-1", tmp_path / "stored"))
    manifest = json.loads(Path("shards/manifest.json").read_text())
    manifest["counts"]["text_tokens"] = manifest["train"]["tokens"] // 18
    Path("shards/manifest.json").write_text(json.dumps(manifest))
    words = PRETRAIN.split()
    assert planned(words).config.epochs == 10
    assert planned([*words, "--overwrite"]).config.epochs == 2
