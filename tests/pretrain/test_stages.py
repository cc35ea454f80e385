"""Training in stages: a longer context, a decay, and what the last model knows of its past."""

import json
import random
import shutil
import tempfile

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from polyenc import Ranker
from polyenc_core.errors import UserError
from pretrain.engine.lifecycle.branching import _carried_over
from pretrain.engine.saving.run_folder import RunFolder
from shards.shard_set import ShardSet
from shards.stream.batches import NOT_MASKED, PairStream
from shards.stream.masking import Masking
from tests.corpora import TOPICS, sentence, write_lines
from tests.pretrain.plain import padded
from tests.pretrain.runs import content_of, logged, run_all, settings, state_of
from tests.pretrain.test_branching import branch, planned
from tests.processes import polyenc
from tests.shards.sets import contents

MODEL = {"encoder": "modernbert", "layers": 2, "width": 16, "heads": 2, "positions": 48}


@pytest.fixture(scope="module")
def long_shards(tmp_path_factory, small_shards):
    folder, rng = tmp_path_factory.mktemp("stages"), random.Random(0)
    corpus = write_lines(
        folder / "long.jsonl", ({"turns": [sentence(rng, topic) for _ in range(15)]} for topic in TOPICS)
    )
    polyenc("shard", corpus, "--out", folder / "long", "--tokenizer", small_shards, "--max-tokens", 96)
    return folder / "long"


@pytest.fixture(scope="module")
def stages(long_shards, small_shards):
    """Short texts, long ones by another objective, and a decay that is validated on other data."""
    one, two, three = (long_shards.with_name(name) for name in ("one", "two", "three"))
    keys = settings(steps=10, objectives="contrastive", schedule="constant", keep_every=5, valid_steps=5, **MODEL)
    longer = ["--data", long_shards, "--positions", 128, "--set", "rope_base=500", "--set", "objectives=mlm"]
    decay = ["--data", small_shards, "--valid", small_shards, "--steps", 16, "--set", "schedule=wsd"]
    commands = [
        ["pretrain", "--data", small_shards, "--valid", small_shards, long_shards, "--out", one, *keys],
        branch(one, two, *longer, "--steps", 14, step=10),
        branch(two, three, *decay, step=14),
    ]
    run_all(1, commands)
    return one, two, three


def test_a_longer_context_trains_as_the_stock_model_with_the_new_base(stages, long_shards):
    config = AutoConfig.from_pretrained(stages[1] / "model")
    assert (config.max_position_embeddings, config.rope_parameters["full_attention"]["rope_theta"]) == (128, 500)
    model = AutoModelForMaskedLM.from_pretrained(stages[0] / "model", config=config)
    batch = PairStream([ShardSet(str(long_shards))], 300, 0, masking=Masking(0.3)).batch(0, false_labels=False)
    assert batch.lengths.max() > 48
    inputs = padded(batch.tokens, batch.lengths), padded(torch.ones(len(batch.tokens)), batch.lengths)
    loss = model(*inputs, labels=padded(batch.targets, batch.lengths, NOT_MASKED)).loss
    assert logged(stages[1])[10] == pytest.approx(loss.item(), rel=1e-6)


def test_the_last_model_knows_its_length_its_objectives_and_its_ancestors_data(stages, small_shards):
    model = stages[2] / "model"
    assert AutoTokenizer.from_pretrained(model).model_max_length == 128
    assert json.loads((model / "config.json").read_text())["global_rope_theta"] == 500
    assert Ranker.load(model)._model.text_format.max_candidate_tokens == 96 - 2
    assert not json.loads((model / "polyenc.json").read_text())["contrastive"]
    card = (model / "README.md").read_text()
    assert f"until step 10 | `{small_shards.name} (contrastive)`" in card and "until step 14 | `long (mlm)`" in card


def test_each_route_to_a_longer_context_is_open_or_refused_truly(stages, long_shards, toy_bert, tmp_path, command):
    from_init = ["pretrain", "--init", stages[0], "--out", tmp_path / "run", "--data", long_shards]
    polyenc(*from_init, *settings(steps=1, objectives="mlm"))
    assert AutoConfig.from_pretrained(tmp_path / "run/model").max_position_embeddings == 96
    planned([*from_init, "--positions", 200, "--overwrite"])
    out, bert = tmp_path / "out", command(tmp_path / "out", 1)
    for words, message in [
        (branch(stages[0], out, "--data", long_shards, step=5), "more than --positions 48. Raise it"),
        (branch(stages[1], out, "--positions", 100, "--steps", 20, step=14), "has positions 128, not 100"),
        ([*bert, "--positions", 96], "Only rotary ones can change"),
        ([*bert, "--set", "rope_base=9"], "have no rotary base"),
        ([*bert, "--set", f"data={long_shards}", "--positions", 96], "Shard with --max-tokens 49"),
        ([*bert, "--valid", long_shards], "longer pairs than the model's 49 positions"),
    ]:
        with pytest.raises(UserError, match=message):
            planned(words)


def test_the_decay_starts_at_the_branch(stages):
    assert logged(stages[2], "lr")[12:] == pytest.approx([2e-3, 2e-3, 2e-3 * 2 / 3, 2e-3 / 3])


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        ({"schedule": "wsd", "steps": 100}, {"steps": 12}, [2 / 3, 1 / 3]),
        ({"schedule": "wsd", "steps": 12, "decay_share": 0.5}, {}, [2 / 6, 1 / 6]),
        ({"schedule": "wsd", "steps": 10}, {"steps": 100}, [1, 1]),
        ({"schedule": "linear", "steps": 12}, {"schedule": "constant"}, [1 / 3] * 2),
        ({"schedule": "wsd", "steps": 20}, {"steps": 29, "decay_share": 1}, [19 / 20, 18 / 20]),
        ({"schedule": "inverse_sqrt"}, {"schedule": "wsd", "steps": 12}, [0.3**0.5 * 2 / 3, 0.3**0.5 / 3]),
        ({"schedule": "inverse_sqrt"}, {"schedule": "wsd", "steps": 100}, [0.3**0.5] * 2),
        ({"schedule": "inverse_sqrt"}, {"schedule": "wsd", "steps": 13, "decay_share": 1, "lr": 1e-3}, [3 / 8, 2 / 8]),
    ],
)
def test_a_schedule_continues_from_the_parents_learning_rate(parent, child, expected, stages, tmp_path):
    run = RunFolder(shutil.copytree(stages[0], tmp_path / "parent"))
    steps = parent.get("steps", 10)
    run.update(settings=run.description()["settings"] | {key: parent[key] for key in parent.keys() - {"steps"}})
    flags = [word for key, value in ({"steps": steps} | child).items() for word in ("--set", f"{key}={value}")]
    job = planned(branch(run.path, tmp_path / "child", *flags, step=10))
    progress, found = _carried_over(content_of(run.path, 10), job, steps), []
    for progress.step in (11, 12):
        found.append(progress.learning_rate(job.total_steps, job.config) / 2e-3)
    assert found == pytest.approx(expected)
    assert progress.learning_rate(10_000, job.config) <= job.config.lr * progress.branch_level * 1.001  # Made longer.


def test_a_branchs_curves_include_its_ancestors_but_never_join_other_held_out_data(stages):
    events = EventAccumulator(str(stages[2] / "tensorboard"), size_guidance={"tensors": 0}).Reload()

    def curve(tag):
        return {event.step: make_ndarray(event.tensor_proto).item() for event in events.Tensors(tag)}

    assert list(curve("train/loss").values()) == pytest.approx(logged(stages[2])) and len(logged(stages[2])) == 16
    assert list(curve("progress/stage").values()) == [1] * 10 + [2] * 4 + [3] * 2
    assert list(curve("stage/text_summary")) == [11, 15]
    assert [list(curve(f"valid/{name}loss")) for name in ("stage-1/", "stage-2/", "")] == [[0, 5, 10], [14], [15, 16]]


def test_init_takes_a_milestone_and_only_reads_its_run(stages, small_shards, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    parent = RunFolder(shutil.copytree(stages[0], tmp_path / "parent"))
    parent.update(finished=None, kept_steps=[5])
    before, words = contents(parent.path), ["pretrain", "--data", small_shards, "--out", tmp_path / "run", "--init"]
    planned([*words, parent.checkpoints.path(5)])
    (exported,) = (tmp_path / "tmp").glob("polyenc-*/models/*/model.safetensors")
    exported.unlink()
    planned([*words, parent.checkpoints.path(5)])
    for name, weight in AutoModelForMaskedLM.from_pretrained(exported.parent).named_parameters():
        assert torch.equal(weight, state_of(parent.path, 5)[f"weight/{name}"])
    assert contents(parent.path) == before
    with pytest.raises(UserError, match="is no milestone"):
        planned([*words, parent.checkpoints.path(10)])
