"""Every encoder trains under ZeRO, and the rows that the manual adds from outside the source work."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForMaskedLM, BertForPreTraining, ElectraConfig, ElectraForMaskedLM

from polyenc.cli import main
from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig
from pretrain.engine.zero.engine import Engine, zero_config_on
from pretrain.model.encoder import encode
from shards.shard_set import ShardSet
from shards.stream.batches import NOT_MASKED, PairStream
from tests.pretrain.plain import padded
from tests.pretrain.runs import KEYS, assert_state_close, logged, state_of
from tests.pretrain.test_encoder import KINDS, reference_model, texts, tuned
from tests.processes import on_ranks, refusal

RANK_LENGTHS = [np.array([3, 3, 9]), np.array([5])]
# With these, Adam's first moment is the gradient.
GRADIENT_KEYS = {"beta1": 0.0, "clip_norm": 0}


class Summed(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, packed):
        return encode(self.encoder, packed).sin().sum() / 100


def _updates_of_every_encoder():
    ranks = Ranks.join(find_placement(), 2)
    for kind in KINDS:
        original = reference_model(kind)
        original.pooler = None
        plain = copy.deepcopy(original)
        for lengths in RANK_LENGTHS:
            packed = texts(lengths)
            for tokens, segments in zip(
                *(row.split(list(lengths)) for row in (packed.tokens, packed.segments)), strict=True
            ):
                extra = {"token_type_ids": segments[None]} if getattr(plain.config, "type_vocab_size", 0) > 1 else {}
                (plain(tokens[None], **extra).last_hidden_state.sin().sum() / 100).backward()
        # Adam's first update, at a learning rate and an epsilon of 1.
        expected = {f"encoder.{name}": p - p.grad / (p.grad.abs() + 1) for name, p in plain.named_parameters()}
        for stage in (2, 3):
            config = TrainingConfig.build({"zero_stage": stage, "precision": "fp32", "epsilon": 1, "clip_norm": 0})
            engine = Engine(Summed(tuned(original)), config, zero_config_on(ranks.device, config), ranks, 100)
            engine.backward(engine.forward(texts(RANK_LENGTHS[ranks.rank])), last=True)
            engine.step(1.0)
            torch.testing.assert_close(dict(engine.weights()), expected, msg=f"{kind}, stage {stage}: {{}}".format)


def test_every_encoder_gets_the_plain_update_on_two_ranks():
    on_ranks(2, _updates_of_every_encoder)


def example(heading):
    page = (Path(__file__).parents[2] / "docs/contributing/architecture.md").read_text(encoding="utf-8")
    return re.search(rf"(?ms)^### {heading}\n.*?^```python\n(.*?)^```", page)[1]


def _with_example(heading, *commands):
    exec(example(heading), {})
    return [main(list(map(str, words))) for words in commands]


def assert_first_step_is(run, model, logits_of, batch, tokens, targets, tolerance=1e-4):
    """Against Hugging Face's model, on padded texts."""
    rows = {"input_ids": tokens, "token_type_ids": batch.segments, "attention_mask": np.ones(len(tokens))}
    logits = logits_of(model(**{name: padded(row, batch.lengths) for name, row in rows.items()}))
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), padded(targets, batch.lengths, NOT_MASKED).flatten())
    loss.backward()
    assert logged(run)[0] == pytest.approx(loss.item(), rel=tolerance / 10)
    gradients = {
        f"exp_avg/{name}": torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()
    }
    assert_state_close({k: v for k, v in state_of(run, 1).items() if k.startswith("exp_avg/")}, gradients, tolerance)


def test_the_manuals_objective_trains(tmp_path, command, toy_bert, small_shards):
    words = command(tmp_path, 1, objectives="reply", zero_stage=3, **GRADIENT_KEYS)
    assert "choose one of alternate, joint, contrastive, mlm, next" in refusal(*words)
    assert on_ranks(2, _with_example, "An objective", words) == [[0], [0]]

    shards = ShardSet(str(small_shards))
    batch = PairStream([shards], KEYS["global_batch_tokens"], 0).batch(0, masks=False, false_labels=False)
    tokens, targets = batch.tokens.copy(), np.full_like(batch.tokens, NOT_MASKED)
    for index, (token, segment) in enumerate(zip(batch.tokens, batch.segments, strict=True)):
        if segment and token not in shards.tokenizer.special_ids:
            tokens[index], targets[index] = shards.tokenizer.mask_id, token
    model = BertForPreTraining.from_pretrained(toy_bert)
    assert_first_step_is(tmp_path, model, lambda outputs: outputs.prediction_logits, batch, tokens, targets)
    for log in ("metrics.jsonl", "validation.jsonl"):
        assert logged(tmp_path, "reply_loss", log) == pytest.approx(logged(tmp_path, "loss", log))
        assert None not in logged(tmp_path, "reply_accuracy", log)
        assert set(logged(tmp_path, "mlm_loss", log) + logged(tmp_path, "next_loss", log)) == {None}


def test_the_manuals_encoder_pretrains_and_finetunes_packed(tmp_path, command, small_shards, task_files):
    shards, init, run, ranker = ShardSet(str(small_shards)), *(tmp_path / name for name in ("init", "run", "ranker"))
    sizes = {"embedding_size": 24, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 47}
    torch.manual_seed(0)
    model = ElectraForMaskedLM(ElectraConfig(vocab_size=shards.tokenizer.size, num_hidden_layers=2, **sizes)).eval()
    model.save_pretrained(init)
    shards.tokenizer.save(init)
    joint, mlm = (
        [*command(run, 1, objectives=key, zero_stage=3, **GRADIENT_KEYS), "--init", init] for key in ("joint", "mlm")
    )
    finetune = [
        "finetune",
        "--train",
        task_files[1],
        "--valid",
        task_files[1],
        "--init",
        run,
        "--out",
        ranker,
        "--steps",
        1,
        "--global-batch-size",
        4,
        "--loader-workers",
        0,
    ]
    assert "model_type electra, and pre-training continues only from: bert" in refusal(*mlm)
    assert on_ranks(2, _with_example, "An encoder", mlm) == [[0], [0]]
    # The first is refused, since ELECTRA has no head for next prediction.
    assert on_ranks(1, _with_example, "An encoder", [*joint, "--out", tmp_path / "no"], finetune) == [[2, 0]]

    batch = PairStream([shards], KEYS["global_batch_tokens"], 0).batch(0, false_labels=False)
    assert_first_step_is(run, model, lambda outputs: outputs.logits, batch, batch.tokens, batch.targets)
    exported = AutoModelForMaskedLM.from_pretrained(run / "model")
    torch.testing.assert_close(
        exported.electra.embeddings_project.weight, state_of(run, 1)["weight/electra.embeddings_project.weight"]
    )
    for folder in (run, ranker):
        assert "padded" not in json.dumps(json.loads((folder / "run.json").read_text())["fast_paths"])
