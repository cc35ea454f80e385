"""A model whose backward pass differs between ranks is stopped, where DeepSpeed would train it wrongly."""

import pytest
import torch

from polyenc.cli import main
from pretrain.pretraining_model import PretrainingModel
from tests.pretrain.runs import logged, steps_saved
from tests.processes import started, wait_for_all


def _with_two_orders(*argv):
    """From the second step on, rank 1 uses two more parameters in the other order."""
    build, forward, passes = PretrainingModel.__init__, PretrainingModel.forward, []

    def with_branches(model, original):
        build(model, original)
        model.first, model.second = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))

    def in_some_order(model, inputs):
        passes.extend([inputs] if model.training else [])
        is_swapped = len(passes) > 1 and torch.distributed.get_rank() == 1
        logits = forward(model, inputs)
        branches = (model.second, model.first) if is_swapped else (model.first, model.second)
        return logits | {"next": logits["next"] + sum((branch * 2).sum() for branch in branches)}

    PretrainingModel.__init__, PretrainingModel.forward = with_branches, in_some_order
    return main([str(word) for word in argv])


@pytest.mark.parametrize(("stage", "is_stopped"), [(0, False), (1, False), (2, True), (3, True)])
def test_another_order_stops_every_rank_before_the_step_is_logged_or_saved(stage, is_stopped, tmp_path, command):
    words = command(tmp_path, 2, zero_stage=stage, micro_batch_tokens=1000, save_steps=1)
    with started(_with_two_orders, *words, ranks=2) as children:
        first, second = wait_for_all(children)
    assert (first.value, second.value) == (is_stopped, is_stopped), first.err
    assert steps_saved(tmp_path) == logged(tmp_path, "step") == ([1] if is_stopped else [1, 2])
    assert ("differs between ranks" in first.err and "--zero-stage 0" in first.err) == is_stopped
    assert "error" not in second.err
