"""A run resumes from its checkpoint: bit for bit on the same layout, and up to rounding on any other."""

import json
import shutil

import pytest
import torch

from tests.pretrain.runs import assert_identical, assert_state_close, content_of, logged, run_all, state_of, steps_saved
from tests.processes import polyenc

STEPS = 5
SAME_LAYOUT = [
    ("zero0", "fp32"), ("zero1", "fp32"), ("zero2", "fp32"), ("zero3", "fp32"), ("zero2-offload", "fp32"),
    ("zero0", "bf16"), ("zero2", "bf16"), ("zero3", "bf16"), ("zero3-offload", "bf16"),
]  # fmt: skip
# Ranks, and the step that they reach: one in the warm-up, and two in the decay.
LEGS = [(2, 2), (1, 4), (3, 5)]
# Each leg's layout, and the recipe's keys.
MOVES = {
    "same-stage": (["zero2", "zero2", "zero2"], {}),
    "0-3-1": (["zero0", "zero3", "zero1"], {"objectives": "alternate"}),
    "3-0-3": (["zero3", "zero0", "zero3"], {}),
    "offload": (["zero2-offload", "zero1", "zero3-offload"], {}),
    "adamax": (["zero1", "zero2", "zero0"], {"optimizer": "adamax"}),
    "bf16": (["zero1", "zero3", "zero1"], {"precision": "bf16"}),
}


def cut_back(run, copy, step):
    """A copy of the run as a kill just after this step's checkpoint leaves it, but with logs that go further."""
    shutil.copytree(run, copy)
    for later in steps_saved(copy):
        if later > step:
            shutil.rmtree(copy / "checkpoints" / f"step-{later}")
    shutil.rmtree(copy / "model")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("resumed")

    def commands(name):
        keys = {"dropout": 0.1, "objectives": "alternate", "save_steps": 2, "log_steps": 3, "micro_batch_tokens": 100}
        return [
            command(folder / name / "-".join(c), STEPS, ds_config=c[0], precision=c[1], **keys) for c in SAME_LAYOUT
        ]

    run_all(2, commands("unbroken"))
    for number, case in enumerate(map("-".join, SAME_LAYOUT)):
        cut_back(folder / "unbroken" / case, folder / "broken" / case, step=4 if number % 3 == 2 else 2)
    run_all(2, commands("broken"))
    return folder


@pytest.mark.parametrize("case", ["-".join(case) for case in SAME_LAYOUT])
def test_the_same_layout_resumes_bit_for_bit_with_dropout(case, resumed):
    assert_identical(resumed / "broken" / case, resumed / "unbroken" / case, STEPS)
    assert logged(resumed / "broken" / case, "step") == [3, 5]


@pytest.fixture(scope="module")
def moved(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("moved")
    for leg, (ranks, steps) in enumerate(LEGS):
        run_all(ranks, (command(folder / name, steps, ds_config=on[leg], **keys) for name, (on, keys) in MOVES.items()))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVES)
def test_a_run_moves_from_2_ranks_to_1_to_3_and_between_stages(name, moved, reference):
    run, keys = moved / name, dict(MOVES[name][1])
    tolerance = 0.1 if keys.pop("precision", None) else 2e-4
    expected = reference(STEPS, **keys)
    assert [(content_of(run, step)["layout"]["ranks"], step) for step in steps_saved(run)] == LEGS
    assert content_of(run, STEPS)["updates"] == STEPS
    for key in ("loss", "lr", "grad_norm"):
        assert logged(run, key) == pytest.approx([getattr(step, key) for step in expected], rel=tolerance / 2), key
    assert_state_close(state_of(run, STEPS), expected[-1].state, tolerance)


def test_half_precision_keeps_master_weights_in_fp32_also_across_layouts(tmp_path, command, toy_bert):
    from safetensors.torch import load_file

    start, name = load_file(toy_bert / "model.safetensors"), "bert.encoder.layer.0.output.dense.weight"
    for steps, (stage, precision) in enumerate([(1, "bf16"), (2, "fp16"), (3, "bf16")], 1):
        run_all(1, [command(tmp_path, steps, lr=1e-6, zero_stage=stage, precision=precision)])
        # Rounding to either kind of half would move a weight a hundred times further.
        assert 0 < (state_of(tmp_path, steps)[f"weight/{name}"] - start[name]).abs().max() < 3e-6


@pytest.mark.parametrize("stage", [1, *(pytest.param(stage, marks=pytest.mark.slow) for stage in (2, 3))])
def test_fp16_overflows_skips_and_resumes_its_scale(stage, tmp_path, command):
    ds_config = tmp_path / "fp16.json"
    ds_config.write_text(json.dumps({"fp16": {"initial_scale_power": 19, "hysteresis": 1, "loss_scale_window": 3}}))
    keys = {"ds_config": ds_config, "precision": "fp16", "zero_stage": stage, "micro_batch_tokens": 400}
    unbroken, broken, elsewhere = tmp_path / "unbroken", tmp_path / "broken", tmp_path / "elsewhere"
    run_all(2, [command(unbroken, 9, save_steps=1, **keys), *(command(broken, steps, **keys) for steps in (1, 6, 9))])
    skipped, scales = logged(unbroken, "skipped_share"), logged(unbroken, "loss_scale")
    assert skipped[0] == 1 and 0 in skipped[:6] and scales[0] == 2**18
    for step in range(2, 10):
        before, after = (state_of(unbroken, number)["weight/cls.predictions.bias"] for number in (step - 1, step))
        assert torch.equal(before, after) == (scales[step - 1] < scales[step - 2]) == skipped[step - 1]
    assert content_of(unbroken, 9)["updates"] == skipped.count(0)
    assert_identical(broken, unbroken, 9)

    cut_back(unbroken, elsewhere, 6)
    run_all(1, [command(elsewhere, 7, **keys)])
    assert content_of(elsewhere, 7)["loss_scaler"]["cur_iter"] == 7
    assert scales[5] / 2 <= logged(elsewhere, "loss_scale")[6] <= scales[5] * 2


def test_max_hours_counts_across_restarts(tmp_path, command):
    polyenc(*command(tmp_path, 20))
    hours = logged(tmp_path, "hours")[-1]
    assert "--max-hours was reached" in polyenc(*command(tmp_path, 10**6, max_hours=hours * 1.000001)).err
    # The limit is passed at once only if the first start's time still counts.
    assert logged(tmp_path, "step") == list(range(1, 22))
    assert "already finished" in polyenc(*command(tmp_path, 10**6, max_hours=hours)).err
