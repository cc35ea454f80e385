"""How far a run has come, which decides its learning rate and its end."""

from dataclasses import dataclass, field
from typing import Self

from polyenc_core.storage import Json
from pretrain.engine.config import TrainingConfig
from pretrain.engine.progress.divergence import LossWatch
from pretrain.engine.schedules import SCHEDULES


@dataclass
class TrainingState:
    """What a checkpoint holds besides tensors. The data's position follows from the step."""

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    plateau_scale: float = 1.0
    # Where a branch's schedule took over: the step, and the learning rate there as a part of the peak.
    branch_step: int = 0
    branch_level: float = 1.0
    lowest_loss: float | None = None
    best_metric: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    # Sums and counts since the last logged step.
    window: dict[str, list[float]] = field(default_factory=dict)
    watch: LossWatch = field(default_factory=LossWatch)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """A checkpoint from before the loss was watched counts as healthy."""
        return cls(**{**stored, "watch": LossWatch(**stored.get("watch", {"healthy_step": stored["step"]}))})

    def learning_rate(self, total_steps: int, config: TrainingConfig) -> float:
        def at(peak: float, step: int) -> float:
            schedule = SCHEDULES[config.schedule]
            return schedule.learning_rate(peak, step, config.warmup_steps, total_steps, config.decay_share)

        lr = at(config.lr * self.plateau_scale, self.step)
        return lr * self.branch_level / at(1.0, self.branch_step) if self.branch_step else lr

    def note_loss(self, loss: float, config: TrainingConfig) -> None:
        if self.lowest_loss is None or loss < self.lowest_loss:
            self.lowest_loss = loss
        elif SCHEDULES[config.schedule].decays_on_plateau and self.step > config.warmup_steps:
            self.plateau_scale *= config.plateau_factor

    def note_metric(self, metric: float) -> bool:
        """Whether it is the best so far."""
        if self.best_metric is not None and metric <= self.best_metric:
            self.validations_since_best += 1
            return False
        self.best_metric, self.best_step, self.validations_since_best = metric, self.step, 0
        return True
