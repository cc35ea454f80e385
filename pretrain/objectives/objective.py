"""What a row of `OBJECTIVES` knows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from shards.stream.batches import PairBatch
from shards.tokenizer import TextTokenizer

# Positions in a batch's row of tokens, and the label to predict at each. Their number is the count of every measure.
Targets = tuple[NDArray[Any], NDArray[Any]]


def cross_entropy(logits: Any, labels: Any) -> dict[str, Any]:
    from pretrain.model.vocabulary_loss import summed_loss

    return dict(zip(("loss", "accuracy"), summed_loss(logits, labels), strict=True))


@dataclass(frozen=True)
class Objective:
    head: str  # The encoder's pre-training head that gives its logits.
    targets: Callable[[PairBatch], Targets]
    # The corruptions that it asks of the stream, and then its own, which must treat each pair by itself.
    masks: bool = False
    false_labels: bool = False
    corrupt: Callable[[PairBatch, TextTokenizer], PairBatch] = lambda batch, tokenizer: batch
    # From logits and labels, a sum over the targets for each of `measures`. The one named loss is trained.
    sums: Callable[[Any, Any], dict[str, Any]] = cross_entropy
    measures: tuple[str, ...] = ("loss", "accuracy")
    # Named texts for TensorBoard, from a few held-out pairs and their logits.
    show: Callable[[PairBatch, Any, TextTokenizer], dict[str, str]] | None = None
