"""What a run keeps on disk, and what it does when that is damaged, full or no longer fits the command."""

import json
import resource
import shutil
import signal

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoTokenizer

from pretrain.engine.saving.run_folder import RunFolder
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from tests.corpora import write_conversations
from tests.pretrain.plain import reference_losses
from tests.pretrain.runs import KEYS, assert_identical, logged, state_of, steps_saved
from tests.processes import polyenc, refusal, started, wait_for_all


@pytest.fixture(scope="module")
def original(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("original")
    polyenc(*command(run, 6, save_steps=1, keep_checkpoints=3, zero_stage=1))
    return run


@pytest.fixture
def run(original, tmp_path):
    """A moved copy, stopped before its export."""
    return shutil.copytree(original, tmp_path / "run", ignore=shutil.ignore_patterns("model"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_the_last_checkpoints_are_kept_and_as_readable_as_other_files(original):
    assert steps_saved(original) == [4, 5, 6]
    assert {path.name for path in (original / "checkpoints/step-6").iterdir()} == {
        "checkpoint.json",
        "state-00000.safetensors",
    }
    assert len({path.stat().st_mode for path in original.rglob("*") if path.is_file()}) == 1


def test_checkpoints_are_saved_by_the_clock_too(tmp_path, command):
    polyenc(*command(tmp_path, 3, save_minutes=1e-9), ranks=2)
    assert steps_saved(tmp_path) == [1, 2, 3]


DAMAGES = {
    "a bit of the weights": lambda folder: flip_a_bit(folder / "state-00000.safetensors"),
    "a bit of the description": lambda folder: flip_a_bit(folder / "checkpoint.json"),
    "an empty file": lambda folder: (folder / "state-00000.safetensors").write_bytes(b""),
    "a missing file": lambda folder: (folder / "state-00000.safetensors").unlink(),
    "a missing folder": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_falls_back_with_a_warning(damage, run, original, command):
    DAMAGES[damage](run / "checkpoints" / "step-6")
    err = polyenc(*command(run, 6, zero_stage=1)).err
    assert "warning: The checkpoint of step 6 is" in err and "Falling back to step 5" in err
    assert_identical(run, original, 6)


@pytest.mark.parametrize("damage", ["a bit of the weights", "a missing folder"])
def test_a_run_never_restarts_from_zero_silently(damage, run, command):
    for folder in (run / "checkpoints").iterdir():
        DAMAGES[damage](folder)
    assert "no whole checkpoint left" in refusal(*command(run, 6))
    assert logged(run, "step") == [1, 2, 3, 4, 5, 6]
    (run / "notes.txt").write_text("mine")
    polyenc(*command(run, 1), "--overwrite")
    assert steps_saved(run) == logged(run, "step") == [1]
    assert (run / "notes.txt").read_text() == "mine"


def test_a_newer_format_is_refused_and_not_taken_for_damage(run, command):
    path = run / "checkpoints" / "step-6" / "checkpoint.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    assert "Upgrade polyenc" in refusal(*command(run, 7))
    assert steps_saved(run) == [4, 5, 6]


def _with_room(limits, *argv):
    """The kernel refuses to let a file grow beyond this rank's limit."""
    import os

    from polyenc.cli import main

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if limit := limits[int(os.environ.get("RANK", 0))]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return main([str(word) for word in argv])


# Two ranks' shares have 190 kB each.
@pytest.mark.parametrize(("limits", "steps"), [((0, 100_000), 7), ((100_000, 0), 7), ((9_000,), 20)])
def test_a_full_disk_is_one_message_and_leaves_earlier_checkpoints_whole(limits, steps, run, command):
    words, name = command(run, steps, zero_stage=0, keep_checkpoints=3), f"step-{steps}"
    with started(_with_room, limits, *words, ranks=len(limits)) as children:
        ended = wait_for_all(children)
    err = "".join(rank.err for rank in ended)
    assert [rank.value for rank in ended] == [2] * len(limits), err
    assert err.count("\nerror: ") == 1 and name in err.partition("error: ")[2] and "Free some space" in err
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-4", "step-5", "step-6"]
    assert [RunFolder(run).checkpoints.damage(step) for step in (4, 5, 6)] == [None] * 3
    assert "Continuing from step 6" in polyenc(*command(run, 7)).err


def _poisoned(*argv):
    from polyenc.cli import main
    from pretrain.engine.zero.engine import Engine

    backward = Engine.backward

    def spoil(engine, loss, last):
        backward(engine, loss * (torch.nan if (engine.step_number, engine.ranks.rank) == (3, 1) else 1), last)

    Engine.backward = spoil
    return main([str(word) for word in argv])


@pytest.mark.parametrize(
    ("stage", "precision"), [(0, "fp32"), (1, "fp32"), (2, "fp32"), (3, "fp32"), (1, "bf16"), (2, "bf16"), (3, "bf16")]
)
def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(stage, precision, tmp_path, command):
    words = command(tmp_path, 6, save_steps=2, log_steps=100, zero_stage=stage, precision=precision)
    with started(_poisoned, *words, ranks=2) as children:
        first, second = wait_for_all(children)
    assert (first.value, second.value) == (1, 1), first.err
    assert "is not finite by step 3" in first.err and "--from-step 2 " in first.err and "error" not in second.err
    assert steps_saved(tmp_path) == [2]


def test_a_changed_recipe_or_data_is_refused_with_the_difference(run, command, tmp_path, small_shards):
    message = refusal(*command(run, 7, lr=0.5, seed=3))
    assert "lr: was 0.002, is now 0.5" in message and "seed: was 0, is now 3" in message
    corpus = write_conversations(tmp_path / "other.jsonl", 50, seed=1)
    polyenc("shard", corpus, "--out", tmp_path / "other", "--tokenizer", small_shards, "--max-tokens", 48)
    assert "--data set 1 is not what the run began with" in refusal(*command(run, 7, data=tmp_path / "other"))
    assert steps_saved(run) == [4, 5, 6]
    polyenc(*command(run, 7, data=shutil.copytree(small_shards, tmp_path / "moved")))
    assert logged(run, "step") == [1, 2, 3, 4, 5, 6, 7]
    assert "already finished" in polyenc(*command(run, 7)).err


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (2, "bf16"), (3, "fp32")])
def test_an_export_loads_in_transformers_with_the_same_outputs(stage, precision, tmp_path, command, small_shards):
    run, out = tmp_path / "run", tmp_path / "model"
    polyenc(*command(run, 3, save_steps=2, zero_stage=stage, precision=precision), ranks=2)
    polyenc("export", run, "--out", out, "--step", 2)
    for auto in (AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining):
        model, report = auto.from_pretrained(out, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]
    assert not report["unexpected_keys"]
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight
    saved = {name[7:]: value for name, value in state_of(run, 2).items() if name.startswith("weight/")}
    torch.testing.assert_close(dict(model.named_parameters()), saved, rtol=0, atol=0)
    shards = ShardSet(str(small_shards))
    loss = sum(reference_losses(model, PairStream([shards], KEYS["global_batch_tokens"], 0).batch(2))).item()
    assert loss == pytest.approx(logged(run)[2], rel=1e-5 if precision == "fp32" else 0.01)

    layout, (context, label) = shards.tokenizer.special_tokens, shards.tokenizer.encode(["we like cats", "old maps"])
    encoded = AutoTokenizer.from_pretrained(out)("we like cats", "old maps")
    assert encoded["input_ids"] == [*layout.prefix, *context, *layout.middle, *label, *layout.suffix]
    assert encoded["token_type_ids"] == [0] * (len(context) + 2) + [1] * (len(label) + 2)


def test_export_passes_over_damage_and_does_not_replace_other_weights_unasked(run, tmp_path):
    out = tmp_path / "model"
    assert "steps 4, 5, 6" in refusal("export", run, "--out", out, "--step", 1)
    flip_a_bit(run / "checkpoints" / "step-6" / "state-00000.safetensors")
    assert "No whole checkpoint" in refusal("export", run, "--out", out, "--step", 6)
    assert not out.exists()
    err = polyenc("export", run, "--out", out).err
    assert "step-6 is damaged" in err and "step-5 to" in err
    assert "--overwrite" in refusal("export", run, "--out", out, "--step", 4)
