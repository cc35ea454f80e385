"""Predicting from a pair's first token whether its label really came next: 0 if it did and 1 if not, as in BERT."""

import math

from pretrain.objectives.objective import Objective

NEXT_UTTERANCE = Objective(
    head="next",
    targets=lambda batch: (batch.lengths.cumsum() - batch.lengths, batch.is_false),
    false_labels=True,
    chance=lambda *_: math.log(2),
    starts_slowly=True,
)
