"""One rank in fp32 trains without ZeRO's copies, and to the same result."""

import pytest
import torch
from torch import nn

from pretrain.config import PretrainConfig
from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.zero.config import zero_config
from pretrain.engine.zero.engine import Engine, zero_config_on
from tests.pretrain.runs import assert_identical, content_of, run_all
from tests.processes import on_ranks, polyenc


@pytest.mark.parametrize(
    ("alone", "fastest", "keys", "stage"),
    [
        (True, "fp32", {}, 0),
        (True, "bf16", {"precision": "fp32"}, 0),
        (False, "fp32", {}, 1),
        (True, "bf16", {}, 1),
        (True, "fp32", {"precision": "bf16"}, 1),
        (True, "fp32", {"zero_stage": 1}, 1),
        (True, "fp32", {"ds_config": "zero2"}, 2),
    ],
)
def test_the_default_stage_is_0_only_alone_and_in_fp32(alone, fastest, keys, stage):
    layout = zero_config(PretrainConfig(data=["unused"], **keys), fastest, alone=alone)
    assert (layout.stage, layout.notes) == (stage, [])


def test_it_runs_as_planned_and_resumes_bit_for_bit(tmp_path, command):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert "1 x CPU, ZeRO-0, fp32" in polyenc(*command(unbroken, 4), "--dry-run").out
    run_all(1, [command(run, steps, dropout=0.1) for run, steps in ((unbroken, 4), (broken, 2), (broken, 4))])
    assert content_of(broken, 4)["layout"]["name"] == "ZeRO-0, fp32"
    assert_identical(broken, unbroken, 4)


class SometimesUnused(nn.ModuleList):
    def forward(self, layers):
        return sum(layer(torch.ones(4)).square().sum() for layer in list(self)[:layers])


def weights_by_stage():
    ranks, weights = Ranks.join(find_placement(), 2), []
    for stage in (0, 1):
        torch.manual_seed(0)
        config = PretrainConfig(data=["unused"], zero_stage=stage, weight_decay=0.1)
        model = SometimesUnused(nn.Linear(4, 4) for _ in range(2))
        engine = Engine(model, config, zero_config_on(ranks.device, config), ranks, 1)
        for layers in (1, 2, 1):
            engine.backward(engine.forward(layers), last=True)
            engine.step(0.1)
        weights.append({name: value.clone() for name, value in engine.weights()})
    return weights


def test_a_parameter_without_a_gradient_moves_as_under_zero():
    torch.testing.assert_close(*on_ranks(1, weights_by_stage)[0])


def test_a_finished_run_confirms_that_to_a_job_script_also_when_it_had_nothing_to_do(tmp_path, command):
    for name in ("first", "again"):
        polyenc(*command(tmp_path / "run", 1), env={"POLYENC_FINISHED_FILE": str(tmp_path / name)})
        assert (tmp_path / name).exists()
