"""Every optimizer and schedule, also one from outside the source, matches plain PyTorch and resumes bit for bit."""

import itertools
import math
import shutil
from functools import partial

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup, get_wsd_schedule

from polyenc_core.errors import UserError
from pretrain.config import PretrainConfig
from pretrain.engine.config import TrainingConfig
from pretrain.engine.optimizers import OPTIMIZERS, Optimizer
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.schedules import SCHEDULES
from pretrain.engine.zero.optimizer import checked_example_state
from tests.pretrain.outside_rows import OPTIMIZER_NAMES, SCHEDULE_NAMES, outside_rows, sgd
from tests.pretrain.runs import assert_identical, assert_state_close, content_of, logged, run_in_turn, state_of
from tests.processes import on_ranks

STEPS = 3
# A row, and a ZeRO stage. Stages 1 and 2 hold the optimizer in the same way.
CASES = [*itertools.product(OPTIMIZER_NAMES, (2, 3)), ("sgd", 0), ("sgd", 1)]
# At steps 1, 4, 11 and 16 of 16, with a peak of 1 after 4.
LEARNING_RATES = {
    "inverse_sqrt": [0.25, 1, math.sqrt(4 / 11), 0.5],
    "linear": [0.25, 1, 0.5, 1 / 12],
    "constant": [0.25, 1, 1, 1],
    "plateau": [0.25, 1, 1, 1],
    "cosine": [0.25, 1, 0.5, math.sin(math.pi / 24) ** 2],
    "wsd": [0.25, 1, 1, 1 / 4.8],
    "halving": [0.25, 1, 0.25, 0.125],
}


def _run_with_outside_rows(commands):
    with outside_rows():
        run_in_turn(commands)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, command):
    """On two ranks: each case unbroken, and resumed from its first step."""
    folder = tmp_path_factory.mktemp("optimizers")

    def train(part):
        commands = [
            command(folder / part / f"{name}-{stage}", STEPS, optimizer=name, zero_stage=stage, save_steps=1)
            for name, stage in CASES
        ]
        commands.append(command(folder / part / "halving", STEPS, schedule="halving", warmup_steps=1, save_steps=1))
        on_ranks(2, _run_with_outside_rows, commands)

    train("unbroken")
    shutil.copytree(folder / "unbroken", folder / "resumed", ignore=shutil.ignore_patterns("model", "step-[23]"))
    train("resumed")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stage"), CASES)
def test_an_optimizer_matches_plain_pytorch_and_resumes_with_its_state(name, stage, runs, reference):
    unbroken, resumed = (runs / part / f"{name}-{stage}" for part in ("unbroken", "resumed"))
    assert_state_close(state_of(unbroken, STEPS), reference(STEPS, optimizer=name)[-1].state, 2e-4)
    assert_identical(resumed, unbroken, STEPS)
    assert content_of(resumed, STEPS)["updates"] == STEPS


@pytest.mark.slow
def test_a_schedule_from_outside_drives_a_run(runs):
    assert logged(runs / "resumed" / "halving", "lr") == pytest.approx([2e-3, 2e-3, 5e-4])
    assert_identical(runs / "resumed" / "halving", runs / "unbroken" / "halving", STEPS)


@pytest.mark.parametrize("name", SCHEDULE_NAMES)
def test_a_schedule_gives_its_learning_rates_and_only_plateau_follows_the_loss(name):
    with outside_rows():
        config = TrainingConfig(lr=1, warmup_steps=4, schedule=name)
        found = [TrainingState(step).learning_rate(16, config) for step in (1, 4, 11, 16)]
        stalled = TrainingState(11, lowest_loss=1.0)
        stalled.note_loss(2.0, config)
        assert found == pytest.approx(LEARNING_RATES[name])
        assert stalled.learning_rate(16, config) == found[2] * (0.4 if name == "plateau" else 1)


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({"schedule": "cosine"}, partial(get_cosine_schedule_with_warmup, num_training_steps=90)),
        ({"schedule": "wsd"}, partial(get_wsd_schedule, num_decay_steps=30, num_stable_steps=60, decay_type="linear")),
        # The decay cannot begin before the warm-up has ended.
        ({"schedule": "wsd", "decay_share": 1}, partial(get_linear_schedule_with_warmup, num_training_steps=90)),
    ],
)
def test_after_the_warm_up_a_schedule_equals_hugging_faces(keys, reference):
    config = TrainingConfig(lr=1, warmup_steps=10, **keys)
    factor = reference(torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=0).lr_lambdas[0]
    found = [TrainingState(step).learning_rate(100, config) for step in range(11, 101)]
    assert found == pytest.approx([factor(done) for done in range(90)])


def test_names_that_are_unknown_or_unsupported_are_refused():
    for keys, message in [
        ({"optimizer": "sgd"}, f"Choose one of {', '.join(OPTIMIZERS)}"),
        ({"schedule": "halving"}, f"Choose one of {', '.join(SCHEDULES)}"),
        ({"schedule": "plateau"}, "is for fine-tuning"),
    ]:
        with pytest.raises(UserError, match=f"(?i){message}"):
            PretrainConfig.build({"data": ["unused"], **keys})


class Normalized(torch.optim.SGD):
    """Scales each tensor's gradient by its norm, as LARS does."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()
        super().step()


class CountsInItsGroup(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Optimizer(sgd, ()), "holds momentum_buffer, which a checkpoint would lose"),
        (Optimizer(partial(torch.optim.Adam, amsgrad=True), ("exp_avg", "exp_avg_sq")), "holds max_exp_avg_sq,"),
        (Optimizer(torch.optim.NAdam, ("exp_avg", "exp_avg_sq", "mu_product")), "holds mu_product,"),
        (Optimizer(lambda groups, lr, **_: CountsInItsGroup(groups, lr), ()), "holds count,"),
        (Optimizer(lambda groups, lr, **_: Normalized(groups, lr), ()), "depend on how ZeRO splits"),
    ],
)
def test_an_optimizer_that_would_go_wrong_in_silence_is_refused(row, message, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "other", row)
    with pytest.raises(UserError, match=message):
        checked_example_state(TrainingConfig(optimizer="other"), torch.device("cpu"))
