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
    # Whether it also falls in a straight line to zero over the last `decay_share` of the steps.
    has_final_decay: bool = False

    @property
    def follows_length(self) -> bool:
        """Whether the last step of a run would have another learning rate in a longer one."""
        return self.learning_rate(1, 10, 1, 10, 0.5) != self.learning_rate(1, 10, 1, 100, 0.5)

    def learning_rate(self, peak: float, step: int, warmup: int, total: int, decay_share: float) -> float:
        if step <= warmup:
            return peak * step / warmup
        decay_steps = min(decay_share * total, total - warmup) if self.has_final_decay else 0
        steps_left = total - step + 1
        return self.after_warmup(peak, step, warmup, total) * (
            steps_left / decay_steps if steps_left < decay_steps else 1
        )


def _cosine(peak: float, step: int, warmup: int, total: int) -> float:
    return peak * (1 + math.cos(math.pi * (step - warmup - 1) / (total - warmup))) / 2


SCHEDULES = {
    "inverse_sqrt": Schedule(lambda peak, step, warmup, total: peak * math.sqrt(max(warmup, 1) / step)),
    "linear": Schedule(lambda peak, step, warmup, total: peak * (total - step + 1) / (total - warmup)),
    "constant": Schedule(lambda peak, step, warmup, total: peak),
    "cosine": Schedule(_cosine),
    # Warm-up, stable, decay: as good as cosine, and the length is open until the decay starts (arXiv 2405.18392).
    "wsd": Schedule(lambda peak, step, warmup, total: peak, has_final_decay=True),
    "plateau": Schedule(lambda peak, step, warmup, total: peak, decays_on_plateau=True),
}
