"""What the engine does only on a GPU: its batched kernels, and the memory that ZeRO-3 validates in."""

import json
from unittest import mock

import pytest
import torch

from polyenc.cli import main
from pretrain.engine.zero.engine import Engine
from pretrain.model.layers import PackedLayer
from tests.gpu import counters
from tests.gpu.launches import on_gpus, run_commands, simulated_only
from tests.pretrain.runs import content_of, logged, state_of, steps_saved
from tests.pretrain.test_watching import traced_steps

pytestmark = pytest.mark.gpu


def with_overflow_in_step_2(commands):
    """One element of one gradient, on the last rank alone. Returns the exit codes."""
    backward = Engine.backward

    def overflowing(engine, loss, last):
        is_spoilt = engine.step_number == 2 and engine.ranks.rank == engine.ranks.size - 1
        backward(engine, loss + engine.module.bert.pooler.dense.bias[0] * (torch.inf if is_spoilt else 0), last)

    with mock.patch.object(Engine, "backward", overflowing), mock.patch("torch.distributed.destroy_process_group"):
        return [main(list(map(str, words))) for words in commands]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_overflow_skips_the_step_in_fp16_and_stops_the_run_in_bf16(ranks, tmp_path, command):
    (tmp_path / "fp16.json").write_text(json.dumps({"fp16": {"initial_scale_power": 8, "hysteresis": 1}}))
    keys = {"fp16": {"ds_config": tmp_path / "fp16.json"}, "bf16": {}}
    runs = {(precision, stage): tmp_path / f"{precision}-{stage}" for precision in keys for stage in (1, 2)}
    common = {"save_steps": 1, "compile": False, "micro_batch_tokens": 1000, "nproc": ranks}
    commands = [
        command(run, 3, precision=precision, zero_stage=stage, **keys[precision], **common)
        for (precision, stage), run in runs.items()
    ]
    assert on_gpus(ranks, with_overflow_in_step_2, commands) == [0, 0, 1, 1]
    for stage in (1, 2):
        run = runs["fp16", stage]
        assert (logged(run, "skipped_share"), logged(run, "loss_scale")) == ([0, 1, 0], [256, 128, 128])
        torch.testing.assert_close(state_of(run, 2), state_of(run, 1), rtol=0, atol=0)
        assert content_of(run, 3)["updates"] == 2
        assert steps_saved(runs["bf16", stage]) == [1]


def layers_on_the_gpu_in_validation(words):
    run, layers, counts = PackedLayer._run, set(), []

    def counted(layer, *inputs):
        if not layer.training:
            layers.add(layer)
            counts.append(sum(all(weight.is_cuda for weight in each.parameters()) for each in layers))
        return run(layer, *inputs)

    with mock.patch.object(PackedLayer, "_run", counted):
        run_commands({"run": words})
    return len(layers), set(counts)


def test_zero_3_validates_with_one_layer_on_the_gpu_at_a_time(tmp_path, command):
    assert on_gpus(1, layers_on_the_gpu_in_validation, command(tmp_path, 1, zero_stage=3, nproc=1)) == (2, {1})


def test_the_profiler_traces_a_gpu_run_that_is_shorter_than_asked(tmp_path, command):
    words = command(tmp_path, 2, precision="bf16", compile=False, micro_batch_tokens=1000, nproc=1, profile_steps=5)
    on_gpus(1, run_commands, {"run": words})
    assert traced_steps(tmp_path) == ("steps-1-2.pt.trace.json", ["ProfilerStep#1", "ProfilerStep#2"])


def host_collectives_by_step(words):
    counts, step = [], Engine.step

    def counted(engine, lr):
        counts.append(sum(count for kind, count in counters.collectives.items() if kind.backend == "gloo"))
        counters.reset()
        return step(engine, lr)

    with mock.patch.object(Engine, "step", counted):
        run_commands({"run": words})
    return counts


@simulated_only
@pytest.mark.slow
def test_a_step_makes_one_exchange_between_hosts(tmp_path, command):
    words = command(tmp_path, 4, precision="bf16", zero_stage=2, compile=False, nproc=2)
    assert on_gpus(2, host_collectives_by_step, words)[1:] == [1, 1, 1]
