"""Fine-tuning on GPUs, against plain PyTorch and against the same command on the CPU."""

import itertools
import json
from collections import defaultdict
from unittest import mock

import pytest
import torch

from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.zero.engine import Engine
from pretrain.model.layers import PackedLayer
from tests.finetune.test_gradients import (
    CACHED,
    HEADS,
    MAIN_HEADS,
    WHOLE,
    compare_with_plain,
    distance,
    engine_gradient,
    set_up,
)
from tests.gpu.launches import attention_calls, attention_for, on_gpus, real_only, run_commands
from tests.pretrain.runs import logged
from tests.processes import on_ranks

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow
TOLERANCES = {"fp16": 0.02, "bf16": 0.1}


@pytest.fixture
def ds_config(precision, tmp_path):
    """From fp16's usual loss scale, the first steps would overflow and be skipped."""
    (tmp_path / "fp16.json").write_text('{"fp16": {"initial_scale_power": 8}}')
    return str(tmp_path / "fp16.json") if precision == "fp16" else None


def gradient_errors(*args):
    with attention_calls() as calls:
        return compare_with_plain(*args), set(calls)


@pytest.mark.parametrize(
    ("ranks", "precision", "cases"),
    [
        pytest.param(1, "bf16", [(head, 1, CACHED) for head in MAIN_HEADS], id="1-bf16"),
        pytest.param(1, "fp16", [(head, 2, WHOLE) for head in HEADS], id="1-fp16", marks=slow),
        pytest.param(1, "bf16", [("poly", 3, CACHED), ("cross", 3, WHOLE)], id="1-bf16-zero3", marks=slow),
        pytest.param(
            2,
            "bf16",
            [("bi", 2, CACHED), ("poly", 1, CACHED), ("late", 3, CACHED), ("cross", 1, WHOLE)],
            id="2-bf16",
            marks=slow,
        ),
        pytest.param(2, "fp16", [("bi", 3, WHOLE), ("poly", 1, WHOLE), ("cross", 2, WHOLE)], id="2-fp16", marks=slow),
    ],
)
def test_gradient_norm_and_loss_equal_the_plain_models(ranks, precision, cases, ds_config):
    errors, attention = on_gpus(ranks, gradient_errors, [(*case, 7) for case in cases], precision, ds_config)
    assert len(errors) == len(cases) and attention == attention_for(precision)
    assert {case: error for case, error in errors.items() if not error < TOLERANCES[precision]} == {}


@slow
def test_zero_3_gathers_the_joined_query_key_and_value_weights(tmp_path):
    """They are read outside their own modules. By default, ZeRO-3 would never release weights as small as these."""
    keys = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "overlap_comm": True}
    (tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": keys}))
    cases = [(head, 3, CACHED, 7) for head in ("poly, last and first", "poly, last", "bi, shared")]
    errors, attention = on_gpus(2, gradient_errors, cases, "bf16", str(tmp_path / "zero3.json"))
    assert len(errors) == len(cases) and attention == attention_for("bf16")
    assert {case: error for case, error in errors.items() if not error < TOLERANCES["bf16"]} == {}


@pytest.mark.parametrize(
    ("ranks", "precision", "archs"),
    [
        pytest.param(1, "bf16", ["poly"], id="1-bf16"),
        pytest.param(1, "fp16", ["bi", "late", "cross"], id="1-fp16", marks=slow),
        pytest.param(2, "bf16", ["cross"], id="2-bf16", marks=slow),
        pytest.param(2, "fp16", ["poly"], id="2-fp16", marks=slow),
    ],
)
def test_the_command_trains_and_resumes_offline_as_on_a_cpu(
    ranks, precision, archs, ds_config, tmp_path, task_files, toy_bert
):
    def command(out, arch, steps):
        keys = [
            "schedule=constant",
            "warmup_steps=0",
            "log_steps=1",
            "valid_examples=20",
            *["drawn_negatives=3"] * (arch == "cross"),
            "compile=false",
        ]
        return [
            "finetune", "--train", task_files[0], "--valid", task_files[1], "--init", toy_bert, "--arch", arch,
            "--out", tmp_path / out / arch, "--steps", steps, "--global-batch-size", 6,
            *(f"--set={key}" for key in keys),
        ]  # fmt: skip

    layout = ["--precision", precision, "--nproc", ranks, *(["--ds-config", ds_config] if ds_config else [])]
    on_gpu = {(arch, steps): [*command("gpu", arch, steps), *layout] for arch in archs for steps in (1, 3)}
    for (_, steps), ran in on_gpus(ranks, run_commands, on_gpu).items():
        assert f"{ranks} x cuda" in ran.err and ("from step 1" in ran.err) == (steps == 3)
        # The closing table ranks as `evaluate` does, in fp16.
        assert "untrained (cosine)" in ran.out and ran.attention == attention_for(precision) | attention_for("fp16")
    on_ranks(1, run_commands, {arch: command("cpu", arch, 3) for arch in archs})
    for arch, key in itertools.product(archs, ("loss", "grad_norm")):
        expected = logged(tmp_path / "cpu" / arch, key)
        assert logged(tmp_path / "gpu" / arch, key) == pytest.approx(expected, rel=TOLERANCES[precision]), (arch, key)


def cached_gradient(ranks, head, is_compiled):
    """With dropout. Checks that each chunk's replay gives the outputs of its first pass."""
    config, model, _, batches = set_up({**HEADS[head], "zero_stage": 1, "precision": "bf16"}, 7, dropout=0.3)
    for layer in model.modules():
        if isinstance(layer, PackedLayer):
            layer.is_compiled = is_compiled
    outputs, forward = defaultdict(list), Engine.forward

    def recording(engine, *inputs):
        result = forward(engine, *inputs)
        outputs[torch.initial_seed()].append(result[0][0].detach().cpu())  # Each chunk has a seed of its own.
        return result

    with mock.patch.object(Engine, "forward", recording):
        gradient = engine_gradient(config, model, batches, ranks, 20)[1]
    replayed = [passes for passes in outputs.values() if len(passes) == 2]
    assert replayed and all(torch.equal(*passes) for passes in replayed)
    return gradient


def replay_uncompiled():
    ranks = Ranks.join(find_placement(), 2)
    for head in MAIN_HEADS:
        cached_gradient(ranks, head, is_compiled=False)


@slow
def test_caching_replays_dropout():
    on_gpus(1, replay_uncompiled)


def compiled_error_and_graphs():
    ranks = Ranks.join(find_placement(), 2)
    compiled = cached_gradient(ranks, "poly", is_compiled=True)
    with torch.compiler.set_stance("force_eager"):
        expected = cached_gradient(ranks, "poly", is_compiled=True)
    return distance(compiled, expected)[0], torch._dynamo.utils.counters["stats"]["unique_graphs"]


@real_only
@slow
def test_compiled_layers_give_the_uncompiled_gradient_with_dropout_and_caching():
    error, graphs = on_gpus(1, compiled_error_and_graphs)
    assert error < TOLERANCES["bf16"] and graphs > 0
