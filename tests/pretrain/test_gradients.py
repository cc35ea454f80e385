"""Every layout gives the gradient that plain PyTorch gives on the global batch.

With beta1 = 0, Adam's first moment is the clipped gradient that it was given, so a checkpoint shows each step's.
"""

from pathlib import Path

import pytest
import torch

from pretrain.objectives import MIXTURES, OBJECTIVES
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from tests.pretrain.runs import KEYS, assert_state_close, content_of, logged, run_all, state_of

STEPS = 2
LAYOUTS = ["zero0", "zero1", "zero2", "zero3"]
OFFLOADS = ["zero2-offload", "zero3-offload"]
# One pair a step, or none.
SCARCE = {"global_batch_tokens": 48, "objectives": "alternate"}
CONTRASTIVE = {"objectives": "contrastive"}
MUON, SUB_GROUPS = {"optimizer": "muon"}, Path(__file__).with_name("zero3-sub-groups.json")
# Ranks, the layout's keys, and the recipe's.
CASES = [
    *(
        (ranks, {"ds_config": layout}, {"objectives": objectives})
        for ranks in (1, 2, 3)
        for layout in LAYOUTS
        for objectives in MIXTURES
    ),
    *((2, {"ds_config": "zero3"}, {"objectives": objective}) for objective in OBJECTIVES if objective not in MIXTURES),
    *((2, {"ds_config": layout}, {}) for layout in OFFLOADS),
    *((2, {"ds_config": layout, "activation_checkpointing": True}, {"clip_norm": 0}) for layout in LAYOUTS),
    *((3, {"ds_config": layout, "micro_batch_tokens": 10}, SCARCE) for layout in LAYOUTS),
    *((3, {"ds_config": layout, "micro_batch_tokens": 10}, SCARCE | CONTRASTIVE) for layout in ("zero2", "zero3")),
    (2, {"ds_config": "zero2", "micro_batch_tokens": 1000, "activation_checkpointing": True}, CONTRASTIVE),
    # Its larger gradient overflows at the usual first loss scale, which would skip both steps.
    (2, {"ds_config": Path(__file__).with_name("zero3-low-loss-scale.json"), "precision": "fp16"}, CONTRASTIVE),
    *(
        (2, {"ds_config": layout, "precision": precision, "micro_batch_tokens": 50}, {"objectives": "alternate"})
        for layout in LAYOUTS + OFFLOADS
        for precision in ("bf16", "fp16")
    ),
    (1, {"ds_config": "zero1", "precision": "bf16"}, {}),
    *((ranks, {"ds_config": layout}, MUON) for ranks, layout in [(1, "zero0"), (1, "zero3"), (2, "zero1")]),
    *((3, {"ds_config": layout}, MUON) for layout in [*LAYOUTS, *OFFLOADS, SUB_GROUPS]),
    *((2, {"ds_config": layout, "precision": "bf16"}, MUON) for layout in LAYOUTS[1:]),
    (2, {"ds_config": "zero2", "precision": "fp16"}, MUON | {"objectives": "alternate"}),
    (1, {"ds_config": "zero1", "micro_batch_tokens": 1000}, {"objectives": "mlm", "weight_decay": 0}),
]
TOLERANCES = {"fp32": 1e-4, "bf16": 0.08, "fp16": 0.01}


def name_of(case):
    return "-".join(str(getattr(value, "stem", value)) for value in [case[0], *case[1].values(), *case[2].values()])


def kind_of(case):
    """Its ranks, and whether it is left to `make test-slow`: three ranks share two cores, and CPUs emulate halves."""
    ranks, layout, _ = case
    return ranks, ranks == 3 or (ranks == 2 and bool(layout.keys() & {"precision", "activation_checkpointing"}))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, command):
    """Gives a case's run. A launch takes several cases of one kind, but few enough for its time limit."""
    folder, launched = tmp_path_factory.mktemp("gradients"), []

    def run_of(case):
        if case not in launched:
            waiting = [other for other in CASES[CASES.index(case) :] if other not in launched]
            group = [other for other in waiting if kind_of(other) == kind_of(case)][:6]
            launched.extend(group)
            words = (command(folder / name_of(c), STEPS, beta1=0.0, save_steps=1, **c[1], **c[2]) for c in group)
            run_all(case[0], words)
        return folder / name_of(case)

    return run_of


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if kind_of(case)[1] else ()) for case in CASES], ids=name_of
)
def test_gradient_norm_and_update_equal_plain_pytorch(case, runs, reference):
    _, layout, keys = case
    run, expected = runs(case), reference(STEPS, beta1=0.0, **keys)
    tolerance = TOLERANCES[layout.get("precision", "fp32")]
    assert logged(run, "skipped_share") == [0] * STEPS
    assert content_of(run, STEPS)["updates"] == STEPS
    for key in ("loss", "grad_norm", "lr"):
        assert logged(run, key) == pytest.approx([getattr(step, key) for step in expected], rel=tolerance / 4), key
    before, after = (
        torch.cat([state[name].flatten() for name in sorted(state) if name.startswith("weight/")]).double()
        for state in (state_of(run, 1), state_of(run, 2))
    )
    assert logged(run, "weight_norm")[1] == pytest.approx(after.norm().item(), rel=1e-4)
    assert logged(run, "update_norm")[1] == pytest.approx((after - before).norm().item(), rel=1e-4)
    if "precision" in layout and keys == CONTRASTIVE:  # Scores are cosines times 20, which magnifies their rounding.
        tolerance *= 3
    for number, step in enumerate(expected, 1):
        assert_state_close(state_of(run, number), step.state, tolerance)


def test_the_cases_cover_clipping_and_idle_ranks(reference, small_shards):
    norms = [step.grad_norm for step in reference(STEPS, beta1=0.0, objectives="alternate")]
    assert min(norms) < KEYS["clip_norm"] < max(norms)
    stream = PairStream([ShardSet(str(small_shards))], SCARCE["global_batch_tokens"], 0)
    assert min(len(stream.batch(step, rank, 3).lengths) for step in range(STEPS) for rank in range(3)) == 0
