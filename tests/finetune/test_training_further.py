"""A fine-tuned model as `--init`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from finetune.model.heads import HEADS
from finetune.search.ranker import Ranker
from polyenc_core.errors import UserError
from tests.corpora import topic_pairs, write_lines
from tests.finetune.test_starting_models import at_step_zero
from tests.processes import polyenc, refusal

CONTEXT, REPLIES = ["we like cats " * 9, "old trains"], ["you see many old dogs today " * 4, "some good cats"]


def start_from(model, folder):
    shutil.copytree(model, folder / "init")
    write_lines(folder / "pairs.jsonl", topic_pairs(40, 3))


def design(model):
    return json.loads((model / "polyenc.json").read_text())["design"]


@pytest.mark.parametrize("arch", HEADS)
def test_it_starts_with_its_own_scores(trained, tmp_path, capsys, arch):
    start_from(trained(arch) / "model", tmp_path)
    ranker, head_config = at_step_zero(tmp_path)
    assert ranker.score(CONTEXT, REPLIES) == pytest.approx(Ranker.load(trained(arch)).score(CONTEXT, REPLIES), abs=1e-5)
    assert head_config.to_json().items() >= design(tmp_path / "init").items()
    assert "does not use" not in capsys.readouterr().err


def test_two_towers_keep_their_own_frozen_embeddings(small_encoder, task_files, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    words = ["finetune", "--train", task_files[1], "--steps", 2, "--global-batch-size", 8]
    keys = ("--arch", "poly", "--codes", 3, "--context-prompt", "we see ", "--set", "freeze_embeddings=false")
    polyenc(*words, "--init", small_encoder, "--out", first, "--lr", 0.02, *keys)
    further = [*words, "--init", first, "--lr", 1e-8]
    assert "the model of --init" in polyenc(*further, "--out", second, "--dry-run").out
    polyenc(*further, "--out", second)
    assert "already finished" in polyenc(*further, "--out", second).err
    before, after = (Ranker.load(run).score(CONTEXT, REPLIES) for run in (first, second))
    assert after == pytest.approx(before, abs=1e-3)
    context, candidate, earlier = (
        load_file(run / "model" / side / "model.safetensors")["embeddings.word_embeddings.weight"]
        for run, side in ((second, "context"), (second, "candidate"), (first, "candidate"))
    )
    assert torch.equal(candidate, earlier) and not torch.equal(candidate, context)
    assert "would replace" in refusal(*further, "--out", first, "--overwrite")
    assert Ranker.load(first).score(CONTEXT, REPLIES) == before


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ({"codes": 5}, "its head (it is a poly-encoder with 64 codes (learnt))."),
        ({"shared_tower": True}, "use its candidate tower."),
        ({"arch": "cross"}, "; its candidate tower."),
    ],
)
def test_what_another_model_leaves_out_is_named(trained, tmp_path, capsys, keys, unused):
    start_from(trained("poly") / "model", tmp_path)
    at_step_zero(tmp_path, **keys)
    assert unused in capsys.readouterr().err


def test_a_new_head_gets_both_towers_and_a_new_scale(trained, tmp_path):
    start_from(trained("poly") / "model", tmp_path)
    ranker, head_config = at_step_zero(tmp_path, arch="bi", normalize=True)
    assert head_config.output_scale == 4.47
    for side, tower in ranker._model.towers.items():
        stored = load_file(tmp_path / "init" / side / "model.safetensors")
        assert all(torch.equal(value, stored[name]) for name, value in tower.state_dict().items())


def test_a_damaged_model_is_refused(trained, tmp_path):
    start_from(trained("poly") / "model", tmp_path)
    (tmp_path / "init/head.safetensors").unlink()
    with pytest.raises(UserError, match="damaged"):
        at_step_zero(tmp_path)
