"""Branching a fine-tuning, extending one that stopped early, and rescuing one."""

import json
import shutil

import pytest
import torch

from polyenc_core.errors import UserError
from tests.corpora import topic_pairs, write_lines
from tests.finetune.test_training import weights
from tests.pretrain.runs import assert_identical, content_of, logged, steps_saved
from tests.pretrain.test_branching import planned
from tests.pretrain.test_divergence import rescue_in
from tests.processes import polyenc

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def command(small_encoder, task_files):
    return [
        "finetune", "--train", task_files[0], "--valid", task_files[1], "--init", small_encoder, "--codes", 4,
        "--global-batch-size", 12, "--max-context-tokens", 16, "--log-steps", 1, "--dropout", 0.1, "--steps", 8,
        "--set", "valid_epochs=0.04", "--set", "valid_examples=10", "--keep-every", 3, "--loader-workers", 0,
    ]  # fmt: skip


@pytest.fixture(scope="module")
def parent(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("parent")
    polyenc(*command, "--out", run)
    return run


def branch(parent, out, *flags):
    return ["finetune", "--from", parent, "--from-step", 3, "--out", out, *flags]


def test_with_nothing_changed_a_branch_repeats_its_parent_and_picks_the_same_model(parent, tmp_path):
    polyenc(*branch(parent, tmp_path))
    assert_identical(tmp_path, parent, 8)
    assert (tmp_path / "validation.jsonl").read_text() == (parent / "validation.jsonl").read_text()
    torch.testing.assert_close(weights(tmp_path), weights(parent), rtol=0, atol=0)


def test_a_branch_takes_other_data_and_lengths_and_keeps_the_models_scale(parent, tmp_path):
    other, run = write_lines(tmp_path / "other.jsonl", topic_pairs(40, 3)), tmp_path / "run"
    polyenc(*branch(parent, run, "--train", other, "--epochs", 1, "--global-batch-size", 8, "--max-context-tokens", 9))
    assert logged(run, "epoch")[3:] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    before, after = (json.loads((each / "model/polyenc.json").read_text()) for each in (parent, run))
    assert after["step"] > 3 and after["design"]["output_scale"] == before["design"]["output_scale"]
    assert after["design"]["layout"]["max_context_tokens"] == 9
    other.write_text(other.read_text() + '{"context": "a", "response": "b"}\n')
    with pytest.raises(UserError, match="read as --train has changed since"):
        planned(["finetune", "--from", run, "--from-step", 6, "--out", tmp_path / "next", "--steps", 9])


def test_another_batch_continues_the_epoch_and_another_head_is_refused(parent, tmp_path):
    job = planned(branch(parent, tmp_path, "--global-batch-size", 20, "--skip-steps", 1))
    assert job.example_offset + 3 * 20 == 3 * 12 + 20
    with pytest.raises(UserError, match="codes: was 4, is now 5"):
        planned(branch(parent, tmp_path, "--codes", 5))


def test_a_run_that_stopped_early_continues_with_a_longer_length_or_more_patience(command, tmp_path):
    # So small a learning rate changes no ranking, and the first validation stays the best.
    run, copy = tmp_path / "run", tmp_path / "copy"
    words = [*command, "--lr", 1e-12, "--set", "patience=1"]
    assert "Finished at step 4. Validation had stopped" in polyenc(*words, "--out", run).err
    shutil.copytree(run, copy)
    assert "already finished" in polyenc(*words, "--out", run).err
    for longer in (["finetune", "--from", run, "--out", tmp_path / "branch"], [*words, "--out", run]):
        assert "Finished at step 6. Validation had stopped" in polyenc(*longer, "--steps", 20).err
    shutil.rmtree(copy / "checkpoints/step-2")
    assert "Finished at step 8. The model of step 2" in polyenc(*words, "--out", copy, "--set", "patience=null").err
    assert content_of(copy, 8)["progress"]["best_step"] == 2


def test_a_diverged_fine_tuning_is_rescued(parent, tmp_path):
    err = polyenc(*branch(parent, tmp_path / "bad", "--lr", 1e30, "--keep-checkpoints", 1), expect=1).err
    assert 3 in steps_saved(tmp_path / "bad")
    assert "Finished at step 8" in polyenc(*rescue_in(err)[0]).err
