"""A model whose backward pass differs between ranks is stopped, where DeepSpeed would train it wrongly."""

import torch
from torch import nn

from pretrain.config import PretrainConfig
from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.zero.engine import Engine, layout_on
from shards.common.errors import RunFailed
from tests.processes import on_ranks


class Branches(nn.Module):
    """One module, since ranks that call modules in different orders already hang at stage 3."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.ones(4)) for _ in range(2))

    def forward(self, order):
        return sum(((self.first, self.second)[number] * (number + 1.0)).sum() for number in order)


def outcomes_by_stage():
    ranks, outcomes = Ranks.join(find_placement(), 2), {}
    for stage in (0, 1, 2, 3):
        config = PretrainConfig(data=["unused"], zero_stage=stage)
        model = Branches()
        engine = Engine(model, config, layout_on(ranks.device, config), ranks, 1)
        outcomes[stage] = []
        for order in ((0, 1), (ranks.rank, 1 - ranks.rank)):
            before = [value.clone() for _, value in engine.weights()]
            engine.backward(engine.forward(order), last=True)
            try:
                engine.step(0.1)
                message = None
            except RunFailed as error:
                message = str(error)
            moved = not all(map(torch.equal, before, (value for _, value in engine.weights())))
            outcomes[stage].append((moved, message))
    return outcomes


def test_another_order_stops_every_rank_before_the_update():
    first, second = on_ranks(2, outcomes_by_stage, env={"CUDA_VISIBLE_DEVICES": ""})
    applied, stopped = (True, None), (False, "")
    assert second == {0: [applied, applied], 1: [applied, applied], 2: [applied, stopped], 3: [applied, stopped]}
    moved, message = first[2][1]
    assert not moved
    assert "differs between ranks" in message
    assert "--zero-stage 0" in message
