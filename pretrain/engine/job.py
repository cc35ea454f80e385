"""What a kind of training gives to the engine: a `Job` that is checked without torch, and the `Task` that it builds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.engine.saving.run_folder import JobPlan, RunFolder

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from pretrain.engine.cluster.ranks import Ranks
    from pretrain.engine.zero.engine import Engine

# A sum and a count, each added up over steps and ranks before they are divided.
Measure = tuple["Tensor | float", "Tensor | float"]


@dataclass(frozen=True)
class StepWork:
    """One rank's part of a step. The ranks' `loss` add up to the global batch's."""

    loss: Tensor
    measures: dict[str, Measure]
    tokens: int
    flops: float
    # The global loss of a model that ignores its input, where that is known.
    chance: float | None = None


@dataclass(frozen=True)
class Validation:
    """The same on every rank. `metrics` holds `loss`, unless nothing that has a loss is held out."""

    metrics: dict[str, float]
    texts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelShape:
    """Enough to estimate memory and time."""

    parameters: int
    layers: int
    width: int
    longest_text: int
    # Floats that one token adds outside the layers, such as vocabulary logits.
    head_floats: float = 0
    is_padded: bool = False
    token_flops: float = 0  # Forward and backward.


class Task(ABC):
    module: nn.Module
    shape: ModelShape
    measures: tuple[str, ...]
    # The validation metric that picks the model to keep. With None, the last one is kept.
    best_by: str | None = None
    # Stop after this many validations without a new best.
    patience: int | None = None
    # None where there is no validation data.
    valid_steps: int | None
    # The last step that is validated, where the validation data is then trained on too.
    last_valid_step: int | None = None
    max_counts: int
    # Set by the loop, as the first rank reads it. A network file system may show the others an older one.
    run_description: dict[str, Any]

    @abstractmethod
    def load(self, step: int) -> Any:
        """This rank's batch of a step, counted from 0. It runs in a loader process."""

    @abstractmethod
    def count(self, batch: Any, micro_batch_tokens: int) -> Sequence[float]:
        """What the other ranks must know of this batch, such as its number of passes. At most `max_counts` numbers."""

    @abstractmethod
    def accumulate(self, engine: Engine, batch: Any, counts: NDArray[np.float64]) -> StepWork:
        """Leave the global batch's gradient in the engine. Every rank must make the same calls.

        `counts` has a row for each rank: the result of its `count`, and then zeros.
        """

    @abstractmethod
    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        """`module` is whole on each rank, so ranks may do unequal work."""

    @abstractmethod
    def probe_loss(self, module: nn.Module, lengths: list[int]) -> Tensor:
        """A loss over made-up texts of these lengths, for measuring memory."""


@dataclass(frozen=True)
class Job(JobPlan, ABC):
    @property
    @abstractmethod
    def model_keys(self) -> Collection[str]:
        """The keys that decide which tensors a checkpoint holds, or how they began. A branch cannot change them."""

    @property
    @abstractmethod
    def step_tokens(self) -> float:
        """About how many tokens a step has, over all ranks."""

    @abstractmethod
    def readings_by_input(self) -> list[tuple[str, float]]:
        """Each input's name, and how many times the run reads its text."""

    def position(self, step: int) -> dict[str, float]:
        """The epochs that this step completes, as they are logged."""
        return {"epoch": (step + self.steps_ahead) / self.steps_per_epoch}

    @abstractmethod
    def batch_flag(self, tokens: int) -> str | None:
        """The flag and value that give a step this many tokens, unless the data is too small for that."""

    @abstractmethod
    def describe(self) -> tuple[ModelShape, list[tuple[str, object]]]:
        """For a dry run: the model, and rows about the data."""

    def check_parent(self, parent: RunFolder) -> None:
        """Refuse a branch whose data the parent's model cannot read."""

    @abstractmethod
    def prepare(self, run: RunFolder) -> None:
        """Write what the task and the export need into the run. One rank calls this, at every start."""

    @abstractmethod
    def task(self, run: RunFolder, ranks: Ranks) -> Task: ...

    @staticmethod
    @abstractmethod
    def export(run: RunFolder, checkpoint: Path, out: Path) -> None: ...

    def final_report(self, run: RunFolder) -> None:
        """Report on the run's model, or write it if the run took no step. Only then is the run finished."""
