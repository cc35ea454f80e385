"""Optimizers and a schedule that join the tables from outside the source, while a test or a rank asks for them."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from pretrain.engine.optimizers import OPTIMIZERS, Optimizer
from pretrain.engine.schedules import SCHEDULES, Schedule


def sgd(groups, lr, betas, eps):
    """Its state has no `step`."""
    return torch.optim.SGD(groups, lr, momentum=betas[0])


def adagrad(groups, lr, betas, eps):
    """It has its state from the start, and so ZeRO builds it anew."""
    return torch.optim.Adagrad(groups, lr, lr_decay=0.1, eps=eps)


def halving(peak, step, warmup, total):
    return peak / 2 ** (4 * (step - warmup - 1) // (total - warmup))


OUTSIDE_OPTIMIZERS = {"sgd": Optimizer(sgd, ("momentum_buffer",)), "adagrad": Optimizer(adagrad, ("sum",))}
OUTSIDE_SCHEDULES = {"halving": Schedule(halving)}
OPTIMIZER_NAMES, SCHEDULE_NAMES = [*OPTIMIZERS, *OUTSIDE_OPTIMIZERS], [*SCHEDULES, *OUTSIDE_SCHEDULES]


@contextmanager
def outside_rows():
    with patch.dict(OPTIMIZERS, OUTSIDE_OPTIMIZERS), patch.dict(SCHEDULES, OUTSIDE_SCHEDULES):
        yield
