"""A step's examples and their candidates. They follow from the seed and the step, and never from the ranks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from finetune.keys import CommonKeys
from finetune.objectives.objective import TrainingSet
from finetune.ragged import Ragged, side_by_side
from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive, key_of, permutation
from polyenc_core.settings import setting

# The purposes of draws, each with its own stream: those of an epoch, and those of an example.
_ORDER, _CANDIDATES = range(2)
_ANSWER, _SUPPLIED_NEGATIVES, DRAWN_NEGATIVES = range(3)


class NegativeKeys(CommonKeys):
    heading = "the objective"

    hard_negatives: int | None = setting(
        None, "The most supplied negatives that an example uses in a step; null for all.", ge=0
    )

    def used_negatives(self, supplied: float) -> float:
        return supplied if self.hard_negatives is None else min(supplied, self.hard_negatives)


@lru_cache(maxsize=4)
def _epoch_order(seed: int, stream: int, epoch: int, count: int) -> Ints:
    return permutation(key_of(seed, stream, epoch), count)


def in_epochs(seed: int, stream: int, start: int, stop: int, count: int) -> Ints:
    """Positions `start` to `stop` of an endless run through `count` rows, shuffled anew in each epoch."""
    epochs, positions = np.divmod(np.arange(start, stop), max(1, count))
    orders = (_epoch_order(seed, stream, int(epoch), count)[positions[epochs == epoch]] for epoch in np.unique(epochs))
    return np.concatenate([np.zeros(0, np.int64), *orders])


def local_part(count: int, rank: int, ranks: int) -> Ints:
    return np.arange(count * rank // ranks, count * (rank + 1) // ranks)


class Drawn(NamedTuple):
    rows: Ints
    # For each example one of its right answers, then its supplied negatives.
    candidates: Ragged
    # For each example's further draws in this epoch.
    keys: Keys


def draw_examples(data: TrainingSet, config: NegativeKeys, step: int) -> Drawn:
    """The global batch."""
    size, count = config.global_batch_size, len(data.examples)
    start = data.offset + step * size
    rows = in_epochs(config.seed, _ORDER, start, start + size, count)
    keys = derive(derive(key_of(config.seed, _CANDIDATES), np.arange(start, start + size) // count), rows)
    right, wrong = data.examples.responses.take(rows), data.examples.negatives.take(rows)
    chosen = right.values[right.bounds[:-1] + below(derive(keys, _ANSWER), right.lengths)]
    draws = derive(derive(keys, _SUPPLIED_NEGATIVES)[wrong.row_of_value], wrong.position_of_value)
    wrong = Ragged(wrong.values[np.lexsort((draws, wrong.row_of_value))], wrong.bounds)
    if config.hard_negatives is not None:
        wrong = wrong.where(wrong.position_of_value < config.hard_negatives)
    return Drawn(rows, side_by_side([Ragged(chosen, np.arange(size + 1)), wrong], size), keys)
