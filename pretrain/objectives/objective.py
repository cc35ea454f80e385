"""What a row of `OBJECTIVES` knows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shards.stream.batches import PairBatch
from shards.tokenizer import TextTokenizer

# Positions in a batch's row of tokens, and the label to predict at each. Their number is the count of every measure.
Targets = tuple[NDArray[Any], NDArray[Any]]


def cross_entropy(logits: Any, labels: Any) -> dict[str, Any]:
    from pretrain.model.vocabulary_loss import summed_loss

    return dict(zip(("loss", "accuracy", "each"), summed_loss(logits, labels), strict=True))


@dataclass(frozen=True)
class InBatch:
    """Inputs and labels are encoded apart, and the other pairs of the global batch are the negatives."""

    # From the outputs as [tokens, width] and the packed texts, to [texts, width].
    vectors: Callable[[Any, Any], Any]
    # From the vectors of n texts and of m texts of the other side, to [n, m].
    scores: Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Objective:
    """It has either a `head` and `targets`, or `in_batch`."""

    head: str | None = None  # The encoder's pre-training head that gives its logits.
    targets: Callable[[PairBatch], Targets] = lambda batch: (np.zeros(0, np.int64), np.zeros(0, np.int64))
    in_batch: InBatch | None = None
    # The corruptions that it asks of the stream, and then its own, which must treat each pair by itself.
    masks: bool = False
    false_labels: bool = False
    corrupt: Callable[[PairBatch, TextTokenizer], PairBatch] = lambda batch, tokenizer: batch
    # From logits and labels, a sum over the targets for each of `measures`. The one named loss is trained.
    # If it also gives each target's loss, as `each`, every shard set gets a curve.
    sums: Callable[[Any, Any], dict[str, Any]] = cross_entropy
    measures: tuple[str, ...] = ("loss", "accuracy")
    # The loss of a model that ignores its input, from a step's count of targets and the entropy of the data's tokens.
    chance: Callable[[int, float], float] | None = None
    # Whether a healthy model stays at chance for long.
    starts_slowly: bool = False
    # Named texts for TensorBoard, from a few held-out pairs and their logits.
    show: Callable[[PairBatch, Any, TextTokenizer], dict[str, str]] | None = None
