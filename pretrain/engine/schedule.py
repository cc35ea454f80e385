"""The learning rate, and the state that decides it and the end of a run."""

import math
from dataclasses import dataclass, field

from pretrain.engine.config import TrainingConfig


@dataclass
class TrainingState:
    """What a checkpoint holds besides tensors. The data's position is the step."""

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    plateau_scale: float = 1.0
    lowest_loss: float | None = None
    best_metric: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    # Sums and counts since the last logged step.
    window: dict[str, list[float]] = field(default_factory=dict)

    def note_loss(self, loss: float, config: TrainingConfig) -> None:
        if self.lowest_loss is None or loss < self.lowest_loss:
            self.lowest_loss = loss
        elif config.schedule == "plateau" and self.step > config.warmup_steps:
            self.plateau_scale *= config.plateau_factor

    def note_metric(self, metric: float) -> bool:
        """Whether it is the best so far."""
        if self.best_metric is not None and metric <= self.best_metric:
            self.validations_since_best += 1
            return False
        self.best_metric, self.best_step, self.validations_since_best = metric, self.step, 0
        return True


def learning_rate(step: int, total_steps: int, plateau_scale: float, config: TrainingConfig) -> float:
    """For a step counted from 1."""
    warmup = config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "inverse_sqrt":
        return config.lr * math.sqrt(max(warmup, 1) / step)
    if config.schedule == "linear":
        return config.lr * (total_steps - step + 1) / (total_steps - warmup)
    return config.lr * plateau_scale
