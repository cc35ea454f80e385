"""Pre-training with the encoders other than BERT, and the keys that describe a model from scratch."""

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from polyenc import UserError
from pretrain.architecture import new_model_config
from pretrain.config import PretrainConfig
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.job import given_values, plan_pretraining
from pretrain.model.encoders import ENCODERS
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from shards.stream.masking import Masking
from tests.pretrain.plain import contrastive_losses
from tests.pretrain.runs import KEYS, assert_identical, assert_state_close, run_all, settings, state_of
from tests.pretrain.test_encoder import reference_model
from tests.pretrain.test_resuming import cut_back
from tests.pretrain.test_rows import GRADIENT_KEYS, assert_first_step_is

CONTINUED = [kind for kind, encoder in ENCODERS.items() if encoder.pretraining and kind != "bert"]


def save_toy(kind, folder, shards, **keys):
    """A stock model for these shards. ModernBERT's window is shorter than their pairs."""
    tokenizer = ShardSet(str(shards)).tokenizer
    sizes = {"vocab_size": tokenizer.size, "pad_token_id": tokenizer.pad_id, "max_position_embeddings": 52}
    config = reference_model(kind, initializer_range=0.1, **keys).config
    config.update(sizes)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def assert_first_mlm_step(run, init, shards, tolerance=1e-4):
    batch = PairStream([ShardSet(str(shards))], KEYS["global_batch_tokens"], 0).batch(0, false_labels=False)
    batch.segments[:] = 0  # None of these has a second segment.
    model = AutoModelForMaskedLM.from_pretrained(init)
    assert_first_step_is(run, model, lambda outputs: outputs.logits, batch, batch.tokens, batch.targets, tolerance)


@pytest.fixture
def plan(small_shards, tmp_path):
    def planned(recipe=None, **flags):
        return plan_pretraining(given_values(recipe, {"data": [str(small_shards)], **flags}), RunFolder(tmp_path / "o"))

    return planned


def test_each_is_continued_with_the_gradient_of_the_stock_model(tmp_path, command, small_shards):
    inits = {kind: save_toy(kind, tmp_path / kind, small_shards) for kind in CONTINUED}
    inits["bare"] = save_toy("modernbert", tmp_path / "bare", small_shards, decoder_bias=False)
    keys = {"objectives": "mlm", "zero_stage": 3, **GRADIENT_KEYS}
    run_all(2, ([*command(init / "run", 1, **keys), "--init", init] for init in inits.values()))
    for init in inits.values():
        assert_first_mlm_step(init / "run", init, small_shards)
        exported, report = AutoModelForMaskedLM.from_pretrained(init / "run/model", output_loading_info=True)
        assert not any(report.values())
        weights = {name: value for name, value in state_of(init / "run", 1).items() if name.startswith("weight/")}
        torch.testing.assert_close({f"weight/{name}": p for name, p in exported.named_parameters()}, weights)
    assert AutoTokenizer.from_pretrained(inits["roberta"] / "run/model").model_max_length == 51


@pytest.mark.slow
def test_modernbert_gets_the_plain_contrastive_gradient_with_a_falling_share_of_whole_words(
    tmp_path, command, small_shards
):
    init, shards = save_toy("modernbert", tmp_path / "init", small_shards), ShardSet(str(small_shards))
    keys = {"mask_share": 0.5, "final_mask_share": 0.2, "mask_whole_words": True, "lr": 1e-12, **GRADIENT_KEYS}
    run_all(2, [[*command(tmp_path / "run", 2, objectives="contrastive", zero_stage=2, **keys), "--init", init]])
    # The weights have not moved, and the last step has the final share.
    stream = PairStream(
        [shards], KEYS["global_batch_tokens"], 0, masking=Masking(0.2, whole_words=True), cut_apart=True
    )
    model, batch = AutoModelForMaskedLM.from_pretrained(init), stream.batch(1, false_labels=False)
    sum(contrastive_losses(model, batch, shards.tokenizer.special_tokens.prefix[0])[:2]).backward()
    found = {name: value for name, value in state_of(tmp_path / "run", 2).items() if name.startswith("exp_avg/")}
    assert_state_close(found, {f"exp_avg/{name}": p.grad for name, p in model.named_parameters()}, 1e-4)


@pytest.mark.slow
def test_modernbert_starts_from_scratch_resumes_bit_for_bit_and_exports_a_stock_model(tmp_path, small_shards):
    def command(out):
        keys = settings(steps=3, objectives=None, dropout=0.1, save_steps=1, zero_stage=2, schedule="wsd")
        keys += [f"--set={key}" for key in ("mask_whole_words=true", "final_mask_share=0.05")]
        sizes = ["--layers", 3, "--width", 32, "--heads", 2, "--positions", 100]
        return ["pretrain", "--data", small_shards, "--out", tmp_path / out, "--encoder", "modernbert", *sizes, *keys]

    run_all(2, [command("unbroken")])
    cut_back(tmp_path / "unbroken", tmp_path / "broken", 1)
    run_all(2, [command("broken")])
    assert_identical(tmp_path / "broken", tmp_path / "unbroken", 3)

    model, tokenizer = (kind.from_pretrained(tmp_path / "broken/model") for kind in (AutoModel, AutoTokenizer))
    config, inputs = model.config, tokenizer("an input", "its label", return_tensors="pt")
    assert (config.num_hidden_layers, config.num_attention_heads, config.max_position_embeddings) == (3, 2, 100)
    assert set(inputs) == {"input_ids", "attention_mask"} and config.sep_token_id == tokenizer.sep_token_id
    assert type(model).__name__ == "ModernBertModel" and model(**inputs).last_hidden_state.shape[-1] == 32


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (12, 768, 12, 3072)),
        ({"size": "tiny", "layers": 5, "heads": 4}, (5, 128, 4, 512)),
        ({"width": 192}, (12, 192, 3, 768)),
        ({"encoder": "modernbert", "size": "tiny"}, (2, 128, 2, 336)),
        ({"encoder": "modernbert"}, (22, 768, 12, 1152)),
        ({"encoder": "modernbert", "size": "large"}, (28, 1024, 16, 2624)),
    ],
)
def test_keys_replace_parts_of_a_size(keys, expected, small_shards):
    model = new_model_config(PretrainConfig(data=["unused"], **keys), [ShardSet(str(small_shards))])
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    assert tuple(model[name] for name in names) == expected


def test_keys_that_cannot_be_followed_are_refused(plan, toy_bert):
    init = str(toy_bert)
    for flags, message in [
        ({"encoder": "modernbert", "objectives": "joint"}, "needs a next head.* Choose one of mlm, contrastive"),
        ({"encoder": "roberta"}, "choose one of bert, modernbert"),
        ({"width": 100}, "Change --width or --heads"),
        ({"positions": 47}, "pairs of 48 tokens, more than --positions 47"),
        ({"positions": 47, "encoder": "bert"}, "has 47 positions.* or start a new model with --positions 48"),
        ({"init": init, "encoder": "modernbert"}, "has encoder bert, not modernbert. Leave out --encoder"),
        ({"init": init, "layers": 3}, "has layers 2, not 3"),
        ({"init": init, "positions": 512}, "has positions 49, not 512"),
    ]:
        with pytest.raises(UserError, match=message):
            plan(**flags)
    assert plan(init=init, encoder="bert", width=32, heads=2).config.objectives == "alternate"


def test_init_replaces_the_architecture_of_a_recipe(plan, toy_bert, tmp_path):
    (tmp_path / "my.yaml").write_text("encoder: modernbert\nlayers: 7\n")
    config = plan(str(tmp_path / "my.yaml"), init=str(toy_bert)).config
    assert (config.encoder, config.layers) == (None, None)


@pytest.mark.parametrize(("steps", "warmup"), [(5, 0), (100, 10), (300, 20), (10_000, 200), (10**6, 4000)])
def test_the_default_warm_up_follows_the_length(plan, steps, warmup):
    assert plan(steps=steps).config.warmup_steps == warmup
    assert plan(epochs=(steps + 0.5) / plan().steps_per_epoch, global_batch_tokens=2048).config.warmup_steps == warmup
    assert plan("reddit", steps=steps).config.warmup_steps == 4000
