"""What a run that learns from scratch reports, read back as TensorBoard reads it."""

import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from pretrain import timing
from tests.pretrain.runs import logged
from tests.processes import polyenc

MEASURES = ["loss", "mlm_loss", "mlm_accuracy", "next_loss", "next_accuracy"]
SCALARS = {
    "train": MEASURES,
    "optimizer": ["lr", "grad_norm", "loss_scale"],
    "speed": ["tokens_per_second", "mfu", "data_wait_share", "slowest_rank", "memory_gb"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small_shards):
    """A run that logged steps 21 to 40 twice, since it lost their checkpoint."""
    run = tmp_path_factory.mktemp("monitored")
    words = ["pretrain", "--data", small_shards, "--out", run, "--size", "tiny", "--global-batch-tokens", 256]
    words += ["--encoder", "bert"]
    words += ["--zero-stage", 2, "--steps", 40, "--save-steps", 20, "--set", "valid_steps=10"]
    words += ["--set", "warmup_steps=5", "--set", "valid_tokens=800"]
    ended = polyenc(*words, ranks=2)
    for lost in ("checkpoints/step-40", "model"):
        shutil.rmtree(run / lost)
    polyenc(*words, ranks=2)
    return run, ended


@pytest.fixture(scope="module")
def board(trained):
    events = EventAccumulator(str(trained[0] / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return lambda tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]


def test_held_out_loss_falls_well_below_its_start(trained):
    losses = logged(trained[0], "mlm_loss", "validation.jsonl")
    assert losses[-1] < 0.75 * losses[0]


@pytest.mark.parametrize(("group", "name"), [(group, name) for group, names in SCALARS.items() for name in names])
def test_each_curve_has_each_logged_step_once(group, name, trained, board):
    steps, values = zip(*board(f"{group}/{name}"), strict=True)
    assert list(steps) == logged(trained[0], "step") == [10, 20, 30, 40]
    assert values == pytest.approx(logged(trained[0], name)) and all(map(math.isfinite, values))


def test_validation_and_texts_are_shown(board):
    for name in MEASURES:
        assert [step for step, _ in board(f"valid/{name}")] == [0, 10, 20, 30, 40]
    assert b"global_batch_tokens: 256" in board("config/text_summary")[0][1]
    assert board("mask_fillings/text_summary")[-1][1].decode().count("→") > 1


def test_the_terminal_shows_progress_and_time_left_on_stderr(trained):
    line = next(line for line in trained[1].err.splitlines() if line.startswith("step 40/40"))
    assert all(word in line for word in ("loss", "tokens/s", "MFU", "left"))
    assert not trained[1].out


def test_validation_is_the_same_on_any_layout(tmp_path, command):
    polyenc(*command(tmp_path / "one", 1, valid_tokens=10**6, micro_batch_tokens=5000))
    polyenc(*command(tmp_path / "three", 1, valid_tokens=10**6, micro_batch_tokens=300, zero_stage=3), ranks=3)
    for name in MEASURES:
        one, three = (logged(tmp_path / run, name, "validation.jsonl") for run in ("one", "three"))
        assert one == pytest.approx(three, rel=1e-5)


def test_the_peak_is_that_of_a_product_large_enough_to_reach_it(monkeypatch):
    """As with AMX: 540 GFLOP/s, after a fixed cost that is most of a small product's time."""
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now

    def product(matrix, *_):
        clock.now += 5e-5 + 2 * len(matrix) ** 3 / 540e9

    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "linear", product)
    assert timing.peak_flops.__wrapped__(torch.device("cpu"), torch.bfloat16) == pytest.approx(540e9, rel=0.02)
