"""Continuing a sentence-transformers model: the anchor, and the parts that the model keeps."""

import json
import shutil

import pytest
import torch
from transformers import BertForPreTraining

from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from tests.corpora import topic_pairs, write_lines
from tests.pretrain import plain
from tests.pretrain.runs import assert_identical, assert_state_close, logged, run_all, settings, state_of
from tests.pretrain.test_branching import branch
from tests.processes import polyenc

pytestmark = pytest.mark.slow  # Importing sentence-transformers takes seconds.
KEYS = {"objectives": "mlm", "beta1": 0.0, "clip_norm": 0, "save_steps": 1, "lr": 0.02, "anchor": 30}


@pytest.fixture(scope="module")
def start(tmp_path_factory, toy_bert):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder, encoder = (
        tmp_path_factory.mktemp("adapting") / "start",
        modules.Transformer(str(toy_bert), max_seq_length=20),
    )
    parts = [encoder, modules.Pooling(32, "cls"), modules.Dense(32, 12), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu", prompts={"query": "you see "}).save(str(folder))
    shutil.copy(toy_bert / "model.safetensors", folder)  # With its heads, which would otherwise be random.
    return folder


def adapting(start, shards, out, *flags):
    return ["pretrain", "--data", shards, "--init", start, "--out", out, *flags]


@pytest.fixture(scope="module")
def runs(start, small_shards):
    def words(name, steps, **keys):
        return adapting(start, small_shards, start.with_name(name), *settings(steps=steps, **KEYS | keys))

    legs = [words(f"zero{stage}", 2, zero_stage=stage) for stage in (1, 2, 3)]
    legs += [words("broken", steps, zero_stage=3) for steps in (1, 2)]
    run_all(2, [*legs, branch(start.with_name("zero3"), start.with_name("branch"), step=1)])
    return start.with_name


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3"])
def test_the_anchors_gradient_is_that_of_plain_pytorch(name, runs, toy_bert, small_shards):
    model, frozen = (BertForPreTraining.from_pretrained(toy_bert).eval() for _ in range(2))
    state = state_of(runs(name), 1)
    for key, parameter in model.named_parameters():
        parameter.data, parameter.grad = state[f"weight/{key}"], torch.zeros_like(parameter)
    decoder = model.cls.predictions.decoder
    decoder.weight = torch.nn.Parameter(decoder.weight.data, requires_grad=False)
    batch, distances = PairStream([ShardSet(str(small_shards))], 300, 0).batch(1, false_labels=False), []
    for row in range(len(batch.lengths)):
        pair = batch.select(torch.tensor([row]).numpy())
        tokens, segments = (torch.tensor(values)[None].long() for values in (pair.tokens, pair.segments))
        ours, theirs = (one.bert(tokens, token_type_ids=segments).last_hidden_state[0] for one in (model, frozen))
        for now, before in ((ours.mean(0), theirs.mean(0)), (ours[0], theirs[0])):
            distances.append((now - before).square().sum() / before.square().sum())
    anchor = torch.stack(distances).mean()
    (loss := plain.reference_losses(model, batch)[0] + 30 * anchor).backward()
    assert logged(runs(name), "anchor_loss") == pytest.approx([0, anchor.item()], rel=1e-4, abs=1e-9) and anchor > 0.01
    assert logged(runs(name))[1] == pytest.approx(loss.item(), rel=1e-5)
    expected = {f"exp_avg/{key}": p.grad for key, p in model.named_parameters() if p.requires_grad}
    assert_state_close({key: state_of(runs(name), 2)[key] for key in expected}, expected, 1e-4)


def test_a_resumed_run_and_a_branch_are_held_near_the_same_start(runs):
    for name in ("broken", "branch"):
        assert_identical(runs(name), runs("zero3"), 2)


def test_the_model_keeps_its_pooling_modules_prompts_and_limit(runs, start):
    from sentence_transformers import SentenceTransformer

    before, after = (SentenceTransformer(str(path), device="cpu") for path in (start, runs("branch") / "model"))
    assert (after.max_seq_length, after.prompts) == (20, before.prompts)
    texts = ["we like cats", "old trains " * 30]
    assert after.encode_query(texts) != pytest.approx(before.encode_query(texts), abs=1e-3)
    before[0].auto_model.load_state_dict(after[0].auto_model.state_dict())
    assert after.encode_query(texts) == pytest.approx(before.encode_query(texts), abs=1e-6)


def test_by_default_it_is_anchored_and_ends_with_each_probe_before_and_after(start, small_shards, tmp_path):
    probes = [write_lines(tmp_path / f"{name}.jsonl", topic_pairs(60, seed, 9)) for seed, name in enumerate("ab")]
    words = adapting(start, small_shards, tmp_path / "run", "--steps", 3, "--lr", 0.002)
    ended = polyenc(*words, "--global-batch-tokens", 300, "--probe", probes[0], "--probe", probes[1])
    assert "does not use" not in ended.err and logged(tmp_path / "run", "anchor_loss")[-1] > 0
    for probe, row in zip(probes, ended.out.splitlines()[1:], strict=True):
        lines = polyenc("evaluate", start, tmp_path / "run", "--data", probe, "--json").out.splitlines()
        assert row.split()[:3] == [probe.name, *(f"{100 * json.loads(line)['recall@1']:.1f}" for line in lines)]
