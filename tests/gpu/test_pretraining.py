"""Pre-training on GPUs, against plain PyTorch on the CPU."""

import itertools
import json

import pytest
import torch

from pretrain.model.attention import disagreement, efficient_attention, flash_attention
from tests.gpu.launches import attention_for, need_gpus, on_gpus, real_only, run_commands
from tests.pretrain.runs import assert_state_close, logged, state_of
from tests.pretrain.test_compiling import fast_paths
from tests.processes import on_ranks, polyenc

pytestmark = pytest.mark.gpu
# fp32 products are TF32.
TOLERANCES = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.1}


def case(ranks, precision, *layouts, marks=pytest.mark.slow):
    return pytest.param(ranks, precision, layouts, marks=marks, id="-".join([str(ranks), precision, *layouts]))


@pytest.mark.parametrize(
    ("ranks", "precision", "layouts"),
    [
        case(1, "bf16", "zero1", marks=()),
        case(1, "bf16", "zero2", "zero3", "zero2-offload"),
        case(1, "fp16", "zero1", "zero2", "zero3-offload"),
        case(1, "fp32", "zero0"),
        case(2, "bf16", "zero1", marks=()),
        case(2, "bf16", "zero2", "zero3"),
        case(2, "fp16", "zero2", "zero2-offload"),
    ],
)
def test_training_and_resuming_equal_plain_pytorch(ranks, precision, layouts, tmp_path, command, reference):
    """With beta1 = 0, Adam's first moment in a checkpoint is that step's gradient."""
    commands = {
        (layout, steps): command(
            tmp_path / layout, steps, ds_config=layout, precision=precision, beta1=0.0, compile=False, nproc=ranks
        )
        for layout in layouts
        for steps in (1, 2)
    }
    expected, tolerance = reference(2, beta1=0.0), TOLERANCES[precision]
    for (layout, steps), ran in on_gpus(ranks, run_commands, commands).items():
        assert f"{ranks} x cuda" in ran.err and ran.attention == attention_for(precision)
        assert ("from step 1" in ran.err) == (steps == 2)
        for key in ("loss", "grad_norm"):
            assert logged(tmp_path / layout, key) == pytest.approx(
                [getattr(step, key) for step in expected], rel=tolerance
            ), layout
        assert_state_close(state_of(tmp_path / layout, steps), expected[steps - 1].state, tolerance)


@pytest.mark.parametrize(
    ("ranks", "precision", "layouts"),
    [case(1, "bf16", "zero1", marks=()), case(2, "bf16", "zero1", "zero3"), case(2, "fp32", "zero0", "zero2")],
)
def test_the_contrastive_objective_equals_plain_pytorch(ranks, precision, layouts, tmp_path, command, reference):
    keys = {"objectives": "contrastive", "beta1": 0.0}
    on_layout = {"precision": precision, "compile": False, "nproc": ranks, **keys}
    on_gpus(ranks, run_commands, {name: command(tmp_path / name, 1, ds_config=name, **on_layout) for name in layouts})
    (expected,), tolerance = reference(1, **keys), TOLERANCES[precision]
    for layout in layouts:
        assert logged(tmp_path / layout) == pytest.approx([expected.loss], rel=tolerance)
        states = (state_of(tmp_path / layout, 1), expected.state)
        gradients = ({name: state[name] for name in state if name.startswith("exp_avg/")} for state in states)
        assert_state_close(*gradients, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 3)])
def test_the_probe_gives_the_figure_of_evaluate_on_a_cpu(ranks, stage, tmp_path, command, task_files):
    keys = {"objectives": "contrastive", "precision": "bf16", "compile": False, "nproc": ranks, "zero_stage": stage}
    on_gpus(ranks, run_commands, {"run": command(tmp_path, 1, probe=task_files[1], **keys)})
    figures = json.loads(polyenc("evaluate", tmp_path, "--data", task_files[1], "--json").out)
    assert logged(tmp_path, "probe_recall@1", "validation.jsonl")[-1] == pytest.approx(figures["recall@1"], abs=0.04)


def kernel_problems():
    kernels = [
        (kernel, dtype) for kernel in (flash_attention, efficient_attention) for dtype in (torch.bfloat16, torch.half)
    ]
    cases = itertools.product([*kernels, (efficient_attention, torch.float32)], (32, 64), (False, True))
    return {disagreement(kernel, torch.device("cuda"), dtype, *case) for (kernel, dtype), *case in cases}


def test_the_attention_kernels_equal_the_portable_one():
    assert on_gpus(1, kernel_problems) == {None}


@pytest.mark.slow
def test_a_run_moves_from_a_gpu_to_a_cpu(tmp_path, command, reference):
    need_gpus(1)
    assert "1 x cuda" in polyenc(*command(tmp_path, 2, zero_stage=3, nproc=1), gpu=True).err
    assert "1 x cpu" in polyenc(*command(tmp_path, 4, nproc=1)).err
    assert_state_close(state_of(tmp_path, 4), reference(4)[-1].state, TOLERANCES["fp32"])


@real_only
@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, {"compile": False, "activation_checkpointing": True}], ids=["compiled", "checkpointed"]
)
def test_the_fitted_micro_batch_fits_with_bert_base(keys, tmp_path, small_shards):
    need_gpus(1)
    words = ["--size", "base", "--global-batch-tokens", 200_000, "--steps", 2, "--nproc", 1]
    settings = [f"--set={key}={value}" for key, value in keys.items()]
    polyenc("pretrain", "--data", small_shards, "--out", tmp_path, *words, *settings, gpu=True)
    described = json.loads((tmp_path / "run.json").read_text())
    (tokens,) = described["micro_batch_tokens"].values()
    assert tokens >= 1024 and logged(tmp_path, "step") == [2]
    assert described["fast_paths"] == {"flash attention": None, "compiled layers": "compile is false" if keys else None}


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_checkpointed_layers_use_flash_attention(stage, tmp_path, command, reference):
    """Fitting the micro-batch makes the process's first pass, and so the kernel's check."""
    keys = {"activation_checkpointing": True, "micro_batch_tokens": None, "compile": False, "nproc": 1}
    ran = on_gpus(1, run_commands, {"run": command(tmp_path, 2, precision="bf16", zero_stage=stage, **keys)})["run"]
    assert ran.attention == attention_for("bf16"), ran.err
    expected = [step.grad_norm for step in reference(2)]
    assert logged(tmp_path, "grad_norm") == pytest.approx(expected, rel=TOLERANCES["bf16"])


@pytest.mark.slow
def test_the_main_job_gives_the_cpus_values_on_the_reddit_sample(tmp_path, samples):
    shards, task = tmp_path / "shards", samples / "ubuntu-v2"
    polyenc("shard", samples / "reddit", "--out", shards, "--vocab-size", 1000, "--max-tokens", 160)

    def commands(out, *flags):
        pretrain = ["pretrain", "dialogue", "--data", shards, "--size", "tiny", "--out", out / "run", *flags]
        pretrain += ["--set=schedule=constant", "--set=warmup_steps=2", "--set=valid_tokens=500", "--log-steps", 1]
        finetune = ["finetune", "--train", task / "train.csv", "--init", tmp_path / "gpu/run", "--out", out / "ranker"]
        finetune += ["--steps", 2, "--global-batch-size", 8, "--dropout", 0, "--log-steps", 1, *flags]
        evaluate = ["evaluate", tmp_path / "gpu/ranker", "--data", task / "valid.csv", "--json"]
        return dict(enumerate([[*pretrain, "--steps", 2], [*pretrain, "--steps", 4], finetune, evaluate]))

    on_gpu = on_gpus(1, run_commands, commands(tmp_path / "gpu", "--nproc", 1))
    (on_cpu,) = on_ranks(1, run_commands, commands(tmp_path / "cpu"))
    assert "from step 2" in on_gpu[1].err
    for run in ("run", "ranker"):
        assert fast_paths(tmp_path / "gpu" / run) == {"flash attention": None, "compiled layers": None}
        for key in ("loss", "grad_norm"):
            assert logged(tmp_path / "gpu" / run, key) == pytest.approx(logged(tmp_path / "cpu" / run, key), rel=0.05)
    assert json.loads(on_gpu[3].out)["mrr"] == pytest.approx(json.loads(on_cpu[3].out)["mrr"], abs=0.02)
