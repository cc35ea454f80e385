"""What a row of `OBJECTIVES` knows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune.data.example_set import ExampleSet
from finetune.data.splitting import TaskData, TrainingFile
from finetune.keys import CommonKeys, Facts
from finetune.model.heads.head import Head
from finetune.model.texts import TextFormat, Texts, Tokens
from polyenc_core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from pretrain.engine.cluster.ranks import Ranks
    from pretrain.engine.gradient_cache import Encoded, Sums


@dataclass(frozen=True, eq=False)
class TrainingSet:
    examples: ExampleSet
    tokens: Tokens
    text_format: TextFormat
    # Moves every step by so many examples, for a run that continues another.
    offset: int = 0
    # As in `TaskData`.
    held_out: int = 0


class Batch(NamedTuple):
    """One rank's part of a step."""

    # The model's arguments: contexts and candidates, or pairs.
    sides: list[Texts]
    examples: int
    # Whatever else the loss needs.
    labels: Any


class Step(NamedTuple):
    model: Any
    config: Any
    ranks: Ranks


# From the model's outputs for each side: the global loss's gradient by each side's first, and this rank's sums.
Loss = Callable[[Step, Batch, list["Encoded"]], tuple[Sequence["Tensor"], "Sums"]]


def local_loss(sums_of: Callable[[Step, Batch, list[Encoded]], Sums]) -> Loss:
    """For a loss that is a sum over examples, none of which needs the outputs of another."""

    def loss(step: Step, batch: Batch, encoded: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
        import torch

        from pretrain.engine.gradient_cache import Sums

        outputs = [side[0] for side in encoded]
        if not batch.examples:
            return outputs, Sums(*outputs[0].new_zeros(2))
        leaves, sums = [output.requires_grad_() for output in outputs], sums_of(step, batch, encoded)
        return torch.autograd.grad(sums.loss / step.config.global_batch_size, leaves), sums

    return loss


@dataclass(frozen=True)
class Objective:
    # From the data, the config, the step, the rank and the number of ranks. What the ranks get together must not depend
    # on their number.
    batch: Callable[[TrainingSet, Any, int, int, int], Batch]
    loss: Loss
    trains: Callable[[Head], bool]
    # The keys of `polyenc finetune` that it uses.
    keys: type[Settings] = Settings
    # Keys whose default differs from the usual one. A value may be a function of the config and the `Facts`.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that can have no other value.
    requires: Mapping[str, Any] = field(default_factory=dict)
    # Whether it is the default, given the keys that were asked for, and the head that the run would have otherwise.
    suits: Callable[[Any, Head, Facts], bool] = lambda *_: False
    # Refuses a resolved config that it cannot train with.
    check: Callable[[Any, Facts], None] = lambda *_: None
    split: Callable[[TrainingFile, Any], TaskData] = TaskData.split
    # With a `local_loss`: the parts of a batch that are differentiated apart, for a micro-batch of so many tokens.
    parts: Callable[[Batch, int], list[Batch]] = lambda batch, _: [batch]
    # About how many negatives an example brings, from the config and the number that the data supplies.
    negatives: Callable[[Any, float], float] = lambda *_: 0
    # Whether its model finds an answer by the questions that are stored with it, too.
    matches_questions: bool = False

    @property
    def key_names(self) -> set[str]:
        return self.keys.model_fields.keys() - CommonKeys.model_fields.keys()
