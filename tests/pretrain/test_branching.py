"""`--from`: exact repetition, what may change, and where a branch stands in its data."""

import json
import shutil
from collections import Counter

import pytest
import torch

from polyenc.cli import parse
from polyenc.commands.training import prepare_training
from polyenc_core.errors import UserError
from pretrain.config import open_sets, takes_turns
from pretrain.engine.saving.run_folder import read_log
from pretrain.engine.start import checked
from shards.stream.batches import PairStream
from tests.corpora import write_conversations
from tests.pretrain.runs import assert_identical, content_of, logged, run_all, state_of, steps_saved
from tests.processes import polyenc
from tests.shards.sets import contents

KEYS = {"dropout": 0.1, "objectives": "alternate", "keep_every": 3, "keep_checkpoints": 1, "micro_batch_tokens": None}


@pytest.fixture(scope="module")
def parent(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("parent")
    polyenc(*command(run, 8, **KEYS))
    return run


@pytest.fixture(scope="module")
def other_shards(tmp_path_factory, small_shards):
    folder = tmp_path_factory.mktemp("other")
    corpus = write_conversations(folder / "other.jsonl", 50, seed=1)
    polyenc("shard", corpus, "--out", folder / "shards", "--tokenizer", small_shards, "--max-tokens", 48)
    return folder / "shards"


def branch(parent, out, *flags, step=3):
    return ["pretrain", "--from", parent, *(["--from-step", step] if step is not None else []), "--out", out, *flags]


def planned(words, **options):
    _, plan, run = prepare_training(parse([str(word) for word in words])[1], **options)
    return checked(plan, run)


def test_with_nothing_changed_a_branch_repeats_its_parent_and_then_needs_it_no_more(parent, tmp_path):
    assert steps_saved(parent) == [3, 6, 8]
    copy, child = shutil.copytree(parent, tmp_path / "parent"), tmp_path / "child"
    before = contents(copy)
    assert "Branching from step 3" in polyenc(*branch(copy, child, "--steps", 5)).err
    assert contents(copy) == before
    shutil.rmtree(copy)
    polyenc(*branch(copy, child), "--set", "keep_every=null")
    assert_identical(child, parent, 8)
    assert logged(child, "epoch") == logged(parent, "epoch")
    assert contents(child / "model")["model.safetensors"] == before["model/model.safetensors"]
    assert json.loads(polyenc("inspect", child, "--json").out)["lineage"] == [{"run": str(copy), "step": 3}]
    with pytest.raises(UserError, match="is a branch from step 3 of"):
        planned(branch(copy, child, step=6))


@pytest.mark.slow
def test_milestones_stay_when_a_later_start_does_not_name_them(parent, tmp_path, command):
    run = shutil.copytree(parent, tmp_path / "run")
    polyenc(*command(run, 9, **{**KEYS, "keep_every": None}))
    assert steps_saved(run) == [3, 6, 9]


def test_a_branch_that_becomes_contrastive_records_its_texts_length(parent, tmp_path):
    polyenc(*branch(parent, tmp_path, "--set", "objectives=contrastive", "--steps", 4))
    assert json.loads((tmp_path / "model/sentence_bert_config.json").read_text()) == {"max_seq_length": 48}


def test_changed_settings_take_effect_and_inspect_shows_them(parent, tmp_path, other_shards, small_shards):
    child, grandchild = tmp_path / "child", tmp_path / "grandchild"
    changes = ["--lr", 1e-3, "--seed", 5, "--dropout", 0, "--global-batch-tokens", 600, "--set", "schedule=linear"]
    changes += ["--set", "clip_norm=0.5", "--set", "mask_share=0.4", "--set", "objectives=mlm"]
    changes += ["--data", other_shards, small_shards, "--weights", 1, 2]
    run_all(1, [branch(parent, child, *changes), branch(child, grandchild, step=6)])
    assert logged(child, "lr") == pytest.approx([*logged(parent, "lr")[:3], 1e-3, 8e-4, 6e-4, 4e-4, 2e-4])
    assert logged(child, "tokens")[-1] == pytest.approx(3 * 300 + 5 * 600, rel=0.1)
    assert json.loads((child / "model/config.json").read_text())["hidden_dropout_prob"] == 0
    assert content_of(child, 8)["updates"] == 8
    assert_identical(grandchild, child, 8)
    comparison = json.loads(polyenc("inspect", parent, child, "--json").out)
    assert comparison["differences"]["lr"] == [2e-3, 1e-3] and "beta1" not in comparison["differences"]
    rows = [line.split() for line in polyenc("inspect", parent, child, grandchild).out.splitlines()]
    assert ["seed", "0", "5", "5"] in rows and ["state", *["finished"] * 3] in rows


@pytest.mark.slow
def test_a_new_learning_rate_scales_the_parents_update_since_the_moments_carry_over(parent, tmp_path):
    run_all(1, [branch(parent, tmp_path / str(lr), "--lr", lr, "--steps", 4) for lr in (2e-3, 5e-4)])
    start, whole, quarter = state_of(parent, 3), *(state_of(tmp_path / str(lr), 4) for lr in (2e-3, 5e-4))
    for name, value in start.items():
        expected = value + (whole[name] - value) / 4 if name.startswith("weight/") else whole[name]
        torch.testing.assert_close(quarter[name], expected, rtol=1e-5, atol=1e-7)


def pairs_of(job, steps):
    config, found = job.config, Counter()
    stream = PairStream(open_sets(config), config.global_batch_tokens, config.seed, config.weights, cursors=job.cursors)
    for step in steps:
        batch = stream.batch(step, masks=False, false_labels=False)
        found.update(tuple(batch.select(torch.tensor([row]).numpy()).tokens) for row in range(len(batch.lengths)))
    return found


def test_another_batch_or_mix_continues_the_parents_epoch(parent, tmp_path, command, small_shards, other_shards):
    original = planned(command(parent, 8, **KEYS))
    larger = planned(branch(parent, tmp_path, "--global-batch-tokens", 900, "--epochs", 1))
    assert pairs_of(larger, range(3, 5)) == pairs_of(original, range(3, 9))
    assert larger.total_steps == 3 + -(-(original.set_tokens[0] - 900) // 900)
    assert pairs_of(planned(branch(parent, tmp_path, "--skip-steps", 2)), [3, 4]) == pairs_of(original, [5, 6])
    mixed = planned(
        branch(parent, tmp_path, "--data", other_shards, small_shards, "--weights", 1, 1, "--global-batch-tokens", 600)
    )
    new_alone = planned([*command(tmp_path, 8, **KEYS, data=other_shards)])
    assert pairs_of(mixed, range(3, 6)) == pairs_of(original, range(3, 6)) + pairs_of(new_alone, range(3))


def test_sets_that_take_turns_skip_and_repeat_nothing_in_any_branch(tmp_path, command, small_shards, other_shards):
    keys = KEYS | {"objectives": "contrastive", "one_set": True, "log_steps": 1}
    words = [*command(run := tmp_path / "run", 4, **keys), "--data", other_shards, "--weights", 2, 1]
    run_all(2, [words])
    lines = list(read_log(run / "metrics.jsonl"))
    names = [[key.split("/", 1)[1] for key in line if key.startswith("mlm_loss/")] for line in lines]
    assert names[0] == names[1] == names[3] != names[2] and {len(name) for name in names} == {1}

    # Step 4 of the parent is where the first set has had three batches, and the second one.
    def next_tokens(job):
        found = [[], []]
        for step in range(4, 10):
            options = {"cursors": job.cursors, "one_set": takes_turns(vars(job.config))}
            stream = PairStream(open_sets(job.config), job.config.global_batch_tokens, 0, job.weights, **options)
            for number, (start, stop) in enumerate(
                zip(stream._positions(step), stream._positions(step + 1), strict=True)
            ):
                found[number] += range(start, stop)
        return found

    for flags in ([], ["--weights", 1, 4], ["--set", "objectives=mlm"], ["--global-batch-tokens", 700]):
        first, second = next_tokens(planned(branch(run, tmp_path / "branch", *flags, "--steps", 10, step=4)))
        assert first == list(range(900, 900 + len(first))) and second == list(range(300, 300 + len(second))), flags
    # A rescue passes the very batches that its parent would have read.
    parent = planned(words)
    for skipped in (1, 2, 3):
        job = planned(branch(run, tmp_path / "branch", "--skip-steps", skipped, "--steps", 10, step=4))
        stream = PairStream(open_sets(parent.config), 300, 0, parent.weights, one_set=True)
        assert [tokens[0] for tokens in next_tokens(job)] == stream._positions(4 + skipped)
    epochs = [list(parent.position(step).values())[1:] for step in (2, 3)]
    assert epochs[0][1] == 0 < epochs[1][1] and epochs[0][0] == epochs[1][0]


def test_a_branch_finds_its_parents_inputs_from_another_folder_and_leaves_the_ranks_to_slurm(
    parent, tmp_path, small_shards
):
    run = shutil.copytree(parent, tmp_path / "run")
    settings = (run / "config.yaml").read_text().replace(str(small_shards), small_shards.name)
    (run / "config.yaml").write_text(settings.replace("nproc: null", "nproc: 2"))
    stored = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps({**stored, "started_in": str(small_shards.parent)}))
    job = planned(branch(run, tmp_path / "out", step=None))
    assert (job.config.data, job.config.nproc, job.first_step) == ([str(small_shards)], 2, 8)
    assert (job.sources["lr"], job.given) == ("parent run", [])
    assert planned(branch(run, tmp_path / "out"), for_slurm=True).config.nproc is None


def test_mistakes_are_refused_with_their_cure(parent, tmp_path, small_encoder, task_files):
    out = tmp_path / "out"
    for words, message in [
        (branch(parent, out, step=4), "steps 3, 6, 8: choose one with --from-step"),
        (branch(parent, out, "--set", "optimizer=adamax"), "optimizer: was adam, is now adamax"),
        (branch(parent, out, "--init", small_encoder), "--init is another model"),
        (branch(parent, out, "--lr", 1, step=None), "Raise --steps or --epochs"),
        (branch(parent, parent, "--overwrite"), "Choose another --out"),
        (branch(parent, small_encoder.parent), "is no branch of"),
        (branch(small_encoder, out), "has no run.json"),
        (["pretrain", "--from-step", 3, "--out", out], "needs --from"),
        (["finetune", "--from", parent, "--train", task_files[0], "--out", out], "Give it as --init"),
    ]:
        with pytest.raises(UserError, match=message):
            planned(words)
    assert not out.exists()
