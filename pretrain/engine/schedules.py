"""The learning rate schedules. Each starts with a linear warm-up."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    # The learning rate, from its peak, the step (counted from 1), the warm-up steps and the total steps.
    after_warmup: Callable[[float, int, int, int], float]
    # Whether the peak is multiplied by `plateau_factor` each time that the validation loss stalls.
    decays_on_plateau: bool = False

    def learning_rate(self, peak: float, step: int, warmup: int, total: int) -> float:
        return peak * step / warmup if step <= warmup else self.after_warmup(peak, step, warmup, total)


SCHEDULES = {
    "inverse_sqrt": Schedule(lambda peak, step, warmup, total: peak * math.sqrt(max(warmup, 1) / step)),
    "linear": Schedule(lambda peak, step, warmup, total: peak * (total - step + 1) / (total - warmup)),
    "constant": Schedule(lambda peak, step, warmup, total: peak),
    "plateau": Schedule(lambda peak, step, warmup, total: peak, decays_on_plateau=True),
}
