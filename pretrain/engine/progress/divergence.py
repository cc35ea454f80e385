"""Telling a run that has diverged from one whose loss is noisy, and knowing when it was last healthy."""

import math
import statistics
from dataclasses import dataclass, field

from polyenc_core.errors import RunFailed

# The level of the loss is a median over this many steps, so that one bad batch does not move it.
_LEVEL_STEPS = 9
# The usual level, and its noise, are moving averages over about this many steps.
_USUAL_STEPS = 100
# After this many short rises that passed, another one is no spike.
_RECURRING = 3
# A model that had learnt has collapsed above the first part of the loss at chance. One that stays above the second
# has stalled, unless its loss keeps falling to the third part of what it was.
_COLLAPSED, _STALLED, _PROGRESS = 0.95, 0.98, 0.99


class Diverged(RunFailed):
    """Raised by all ranks together. Its text is the cause, to which the loop adds the cure."""


def _limit(usual: float, noise: float, steps_seen: int, chance: float | None) -> float:
    """The level that counts as a spike."""
    margin = 4 * noise + 10 / steps_seen  # The second term allows for how little a run's first steps show.
    has_learnt = chance is not None and 1.08 * usual + margin < _COLLAPSED * chance
    return min(1.25 * usual + 1 + margin, _COLLAPSED * chance if chance and has_learnt else math.inf)


@dataclass
class LossWatch:
    """It sees the loss of every step, so what it finds depends on neither `log_steps` nor restarts."""

    # The newest step whose weights are known to be good, and the learning rate that made them.
    healthy_step: int = 0
    healthy_lr: float | None = None

    last_step: int = 0
    last_lr: float | None = None
    last_loss: float | None = None
    # Means of two steps in a row, which even out objectives that take turns.
    recent: list[float] = field(default_factory=list)
    steps_seen: int = 0
    usual: float = 0.0
    noise: float = 0.0
    # The lowest limit so far, so that it cannot follow a slow rise, and the usual level at that time.
    limit: float | None = None
    lowest: float = 0.0
    steps_above_limit: int = 0
    short_rises: int = 0
    # The current window of losses; the last window's mean that showed progress, and the steps seen by then.
    window_sum: float = 0.0
    window_chance: float = 0.0
    window_steps: int = 0
    progress_mean: float | None = None
    progress_steps: int = 0
    is_at_chance: bool = False
    has_stalled: bool = False

    @property
    def level(self) -> float:
        return statistics.median(self.recent)

    @property
    def trusted_step(self) -> int:
        """At the end of a job no later loss can check the last update. It counts as good unless its lr was unusual."""
        follows_healthy = self.last_step == self.healthy_step + 1
        is_usual = self.last_lr and self.healthy_lr and self.last_lr <= 2 * self.healthy_lr
        return self.last_step if follows_healthy and is_usual else self.healthy_step

    def note(self, step: int, loss: float, lr: float, spike_steps: int | None, chance: float | None = None) -> None:
        """Call for each step that updated the weights. `loss` is NaN if the gradient was not finite."""
        if not math.isfinite(loss):
            self.healthy_step = self.trusted_step
            raise Diverged(f"The loss or its gradient is not finite by step {step:,}")
        pair = loss if self.last_loss is None else (loss + self.last_loss) / 2
        self.recent = [*self.recent, pair][-_LEVEL_STEPS:]
        level = self.level
        self.is_at_chance = chance is not None and level > _STALLED * chance
        if self.limit is not None and level > self.limit:
            self.steps_above_limit += 1
        else:
            self.short_rises += 0 < self.steps_above_limit < _LEVEL_STEPS
            self.steps_above_limit = 0
            self._learn(level, chance)
        assert self.limit is not None
        # A step's loss is that of the weights before it. Healthy is well below the limit, where a rise has not begun.
        if max(level, pair) <= self.lowest + (self.limit - self.lowest) / 4:
            self.healthy_step, self.healthy_lr = step - 1, self.last_lr
        self.last_step, self.last_lr, self.last_loss = step, lr, loss
        if spike_steps and self.steps_above_limit >= spike_steps:
            raise self._spike(level, f"has stayed high for {self.steps_above_limit:,} steps")

    def note_stall(self, step: int, loss: float, spike_steps: int, chance: float) -> None:
        """Call after `note`, for the steps after the warm-up."""
        self.window_sum, self.window_steps = self.window_sum + loss, self.window_steps + 1
        self.window_chance += chance  # It differs between shard sets that take turns.
        if self.window_steps < max(spike_steps, _USUAL_STEPS):
            return
        mean, chance = self.window_sum / self.window_steps, self.window_chance / self.window_steps
        self.window_sum, self.window_chance, self.window_steps = 0.0, 0.0, 0
        if self.progress_mean is None or mean < max(_STALLED * chance, _PROGRESS * self.progress_mean):
            self.progress_mean, self.progress_steps = mean, self.steps_seen
        # Learning slows down as a run gets older, so it gets half as long again.
        elif self.steps_seen - self.progress_steps >= max(2 * _USUAL_STEPS, self.progress_steps / 2):
            self.has_stalled = True
            self.healthy_step, self.healthy_lr = 0, None  # No checkpoint has learnt anything.
            raise Diverged(
                f"The loss has stalled at {mean:.3g} by step {step:,}, where guessing by chance gives {chance:.3g}"
            )

    def note_end(self, step: int, spike_steps: int | None) -> None:
        """A run that ends in a spike has no good model to give, unless such short rises have kept passing."""
        if spike_steps and self.limit is not None:
            # Where shard sets take turns, the harder ones lift the level for a few steps again and again.
            usual_rise = _LEVEL_STEPS if self.short_rises >= _RECURRING else 0
            is_high = self.steps_above_limit > usual_rise and self.recent[-1] > self.limit
            # A spike that is too new to have moved the level counts if it is huge, and more than one bad batch.
            is_huge = min(*self.recent[-2:], self.last_loss or 0) > 5 * self.limit
            if is_high or is_huge:
                raise self._spike(self.recent[-1], "has not come back by the run's end")
        self.healthy_step = step

    def _learn(self, level: float, chance: float | None) -> None:
        self.steps_seen += 1
        weight = 1 / min(self.steps_seen, _USUAL_STEPS)
        self.usual += weight * (level - self.usual)
        # The mean deviation, estimated from the rises alone, since a loss that falls fast is not noisy.
        self.noise += weight * (2 * max(0.0, level - self.usual) - self.noise)
        limit = _limit(self.usual, self.noise, self.steps_seen, chance)
        if self.limit is None or limit < self.limit:
            self.limit, self.lowest = limit, self.usual

    def _spike(self, level: float, since: str) -> Diverged:
        return Diverged(
            f"The loss rose from {self.lowest:.3g} to {level:.3g} after step {self.healthy_step:,}, and {since}"
        )
