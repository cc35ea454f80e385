"""Recipes, defaults, `--init`, DeepSpeed files, and the plan of a dry run."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import BertModel

from polyenc_core.errors import UserError
from pretrain.config import PretrainConfig
from pretrain.engine.config import TrainingConfig
from pretrain.engine.hardware import memory
from pretrain.engine.job import ModelShape
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import zero_config_on
from pretrain.job import RECIPES, given_values, plan_pretraining
from tests.pretrain.runs import logged, settings, state_of
from tests.processes import polyenc, refusal

CPU = torch.device("cpu")
PAPER = {
    "encoder": "bert", "size": "base", "objectives": "alternate", "mask_share": 0.15, "dropout": 0.1,
    "optimizer": "adam", "lr": 2e-4, "beta1": 0.9, "beta2": 0.98, "weight_decay": 0, "schedule": "inverse_sqrt",
    "max_hours": 14 * 24,
}  # fmt: skip


@pytest.mark.parametrize(("name", "kind"), [("wikibooks", "prose"), ("reddit", "conversation")])
def test_a_recipe_is_the_papers_and_marks_what_it_does_not_state(name, kind):
    config = PretrainConfig.build(given_values(name, {"data": ["shards"]}))
    assert {key: getattr(config, key) for key in PAPER} == PAPER
    assert (config.data_kind, config.global_batch_tokens, config.dropouts) == (kind, 32_000, (0.1, 0.1))
    text = (RECIPES / f"{name}.yaml").read_text()
    for key in yaml.safe_load(text).keys() - {*PAPER, "data_kind", "extends"}:
        assert re.search(rf"^{key}:.*# UNSTATED|# UNSTATED.*\n#.*\n{key}:", text, re.MULTILINE), key


def test_a_recipe_extends_a_shipped_one_section_by_section(tmp_path):
    (recipe := tmp_path / "my.yaml").write_text("extends: prose\nlr: 0.5\ntiny: {epsilon: 0.1}")
    flags = {"data": ["shards"], "size": "tiny"}
    assert given_values(str(recipe), flags) == given_values("prose", flags) | {"lr": "0.5", "epsilon": "0.1"}
    recipe.write_text("extends: prosa")
    with pytest.raises(UserError, match="Did you mean 'prose'"):
        given_values(str(recipe), flags)


def test_defaults_fit_a_small_corpus_and_flags_win_over_a_recipe(small_shards, tmp_path):
    def plan(recipe, **flags):
        return plan_pretraining(given_values(recipe, {"data": [str(small_shards)], **flags}), RunFolder(tmp_path))

    job = plan(None)
    assert (job.config.size, job.config.epochs, job.config.global_batch_tokens) == ("base", 10, 2048)
    assert job.config.warmup_steps < job.total_steps
    config = plan("reddit", epochs=2, size="tiny").config
    assert (config.steps, config.epochs, config.size, config.lr) == (None, 2, "tiny", 2e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["redit"], "Did you mean 'reddit'?"),
        (["--set", "warmup_step=3"], "Did you mean 'warmup_steps'?"),
        (["--steps", 3, "--epochs", 1], "Give one of them"),
        (["--global-batch-tokens", 20], "less than one pair"),
        (["--weights", 1, 2], "for each of the 1 --data sets"),
        (["--data", "absent"], "absent does not exist"),
        (["--zero-stage", 3, "--set", "compile=true"], "compile does not work with ZeRO stage 3"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(words, message, small_shards, tmp_path):
    assert message in refusal("pretrain", *words, "--data", small_shards, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_dry_run_prints_the_plan_and_writes_nothing(small_shards, tmp_path):
    out = tmp_path / "run"
    ended = polyenc(
        "pretrain",
        "wikibooks",
        "--data",
        small_shards,
        "--out",
        out,
        "--nproc",
        32,
        "--dry-run",
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    rows = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in ended.out.splitlines())
    assert rows.keys() >= {"parameters", "tokens", "epochs", "memory", "disk", "files"}
    assert "1,000 for each rank" in rows["tokens"] and rows["parameters"].startswith("86,")
    assert "keep a GPU busy" not in ended.err and "meant for prose" in ended.err
    assert not out.exists()


def test_a_run_that_starts_warns_of_repeated_data(small_shards, tmp_path):
    words = ("--size", "tiny", "--epochs", 300, "--max-hours", 1e-9, "--global-batch-tokens", 256)
    err = polyenc("pretrain", "--data", small_shards, "--out", tmp_path, *words).err
    assert f"reads the text of {small_shards} 915 times, unless --max-hours" in err and "keep a GPU busy" not in err


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_the_plans_files_and_disk_are_those_of_the_run(stage, small_shards, tmp_path):
    words = [
        "pretrain",
        "--data",
        small_shards,
        "--out",
        tmp_path,
        "--size",
        "tiny",
        *settings(steps=1, zero_stage=stage),
    ]
    plan = polyenc(*words, "--dry-run", ranks=2).out
    polyenc(*words, ranks=2)
    sizes = [path.stat().st_size for path in (tmp_path / "checkpoints").rglob("*") if path.is_file()]
    assert f"{len(sizes)} in each checkpoint" in plan
    assert sum(sizes) / 1e6 == pytest.approx(float(re.search(r"checkpoints of ([\d.]+) MB", plan)[1]), rel=0.1)


def test_init_continues_from_an_earlier_run(small_encoder, small_shards, tmp_path):
    earlier = small_encoder.parent
    polyenc(
        "pretrain", "reddit", "--init", earlier, "--data", small_shards, "--out", tmp_path, *settings(steps=1, lr=1e-9)
    )
    state = state_of(tmp_path, 1)
    for name, value in load_file(small_encoder / "model.safetensors").items():
        torch.testing.assert_close(state[f"weight/{name}"], value, rtol=0, atol=1e-7)


def test_init_says_which_heads_start_from_scratch(toy_bert, command, tmp_path):
    bare = shutil.copytree(toy_bert, tmp_path / "bare")
    BertModel.from_pretrained(toy_bert).save_pretrained(bare)
    err = polyenc(*command(tmp_path / "run", 1, init=bare)).err
    assert "has no cls.predictions, cls.seq_relationship, which start from scratch" in err


def test_init_with_another_tokenizer_is_refused_with_the_command_that_mends_it(
    bert_tiny, small_shards, conversations, tmp_path
):
    words = ["pretrain", "--init", bert_tiny, "--out", tmp_path / "run", *settings(steps=1, micro_batch_tokens=400)]
    cure = refusal(*words, "--data", small_shards).splitlines()[-1].split()
    assert cure[:2] == ["polyenc", "shard"] and cure[-4:] == ["--tokenizer", str(bert_tiny), "--out", "NEW_SHARDS"]
    shutil.copy(conversations, tmp_path)
    polyenc(*cure[1:], "--max-tokens", 48, cwd=tmp_path)
    polyenc(*words, "--data", tmp_path / "NEW_SHARDS")
    assert logged(tmp_path / "run", "mlm_loss")[0] < 9.5  # From scratch it would be log(30,522) = 10.3.


@pytest.mark.slow
def test_size_base_takes_a_real_step(small_shards, tmp_path):
    keys = settings(steps=1, global_batch_tokens=64, micro_batch_tokens=None, zero_stage=0, valid_tokens=48)
    assert "86," in polyenc("pretrain", "--encoder", "bert", "--data", small_shards, "--out", tmp_path, *keys).err
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert [config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")] == [12, 768, 12]
    assert logged(tmp_path, "grad_norm")[0] > 0
    shutil.rmtree(tmp_path)  # It holds over a gigabyte.


def layout_of(content, folder, **keys):
    (folder / "ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return zero_config_on(CPU, TrainingConfig(ds_config=str(folder / "ds.json"), **keys))


@pytest.mark.parametrize(
    ("content", "keys", "named"),
    [
        ({"gradient_clipping": 1.0}, {}, "gradient_clipping is 1.0, but clip_norm is 5.0"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type"),
        ({"optimizer": {"params": {"lr": 0.1}}}, {}, "optimizer.params.lr"),
        ({"optimizer": {"params": {"betas": [0.9, 0.999]}}}, {}, "optimizer.params.betas"),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "scheduler"),
        ({"train_batch_size": 256}, {}, "train_batch_size"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, "fp16.enabled"),
        ({"bf16": {"bf16_master_weights_and_grads": True}}, {}, "bf16.bf16_master_weights_and_grads"),
        ({"zero_optimization": {"stage": 2}}, {"zero_stage": 1}, "zero_optimization.stage"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, {}, "zero_optimization.zero_quantized_gradients"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, {}, "zero_optimization.offload_param"),
        ({"zero_optimization": {"stage": 0, "offload_optimizer": {"device": "cpu"}}}, {}, "needs stage 1"),
        ({"zero_optimization": {"reduce_bucket": 5}}, {}, "zero_optimization.reduce_bucket"),
        ({"zero_optimisation": {}}, {}, "Did you mean 'zero_optimization'"),
        ("{", {}, "not valid JSON"),
        ("[]", {}, "must be a JSON object"),
    ],
)
def test_a_deepspeed_file_that_contradicts_the_recipe_is_refused_by_key(content, keys, named, tmp_path):
    with pytest.raises(UserError, match=re.escape(named)):
        layout_of(content, tmp_path, **keys)


@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 2, "reduce_bucket_size": 1000, "offload_param": {"device": "none"}},
        # The presets keep small tensors whole, which are nearly all of the toy model's.
        {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    ],
)
def test_a_users_own_deepspeed_file_trains(zero, tmp_path, command, reference):
    content = {
        "zero_optimization": zero,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.98]}},
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "gradient_clipping": 1.5,
    }
    (tmp_path / "ds.json").write_text(json.dumps(content))
    assert (
        f"ZeRO-{zero['stage']}, fp32"
        in polyenc(*command(tmp_path / "run", 2, ds_config=tmp_path / "ds.json"), ranks=2).err
    )
    assert logged(tmp_path / "run", "grad_norm") == pytest.approx([step.grad_norm for step in reference(2)], rel=1e-4)


@pytest.mark.parametrize(("capability", "precision"), [(None, "fp32"), (6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_auto_picks_what_the_hardware_runs_fast_and_stage_0_only_in_fp32(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr("pretrain.engine.zero.internals.supports_fp16", lambda: True)
    layout = zero_config_on(torch.device("cuda") if capability else CPU, TrainingConfig(zero_stage=0))
    is_half = precision != "fp32"
    assert (layout.precision, layout.stage, len(layout.notes)) == (precision, is_half, is_half)


def test_the_micro_batch_shrinks_with_the_memory_until_the_model_is_refused(monkeypatch):
    task = SimpleNamespace(shape=ModelShape(110_000_000, 12, 768, 256))
    ranks = SimpleNamespace(device=CPU, size=1, on_this_host=1, on_each=lambda action: [action()])

    def fitted(gigabytes, recompute=False):
        monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=gigabytes * 1e9))
        config = TrainingConfig(activation_checkpointing=recompute)
        return memory.fit_micro_batch(task, zero_config_on(CPU, config), ranks, config)

    assert 0 < fitted(8) < fitted(8, recompute=True) <= fitted(1000) == memory.LARGEST_MICRO_BATCH["cpu"]
    with pytest.raises(UserError, match="activation_checkpointing"):
        fitted(2)
