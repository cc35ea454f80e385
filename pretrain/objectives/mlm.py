"""Masked language modelling."""

from typing import Any

import numpy as np

from pretrain.objectives.objective import Objective, Targets
from shards.stream.batches import NOT_MASKED, PairBatch
from shards.tokenizer import TextTokenizer


def masked_tokens(batch: PairBatch) -> Targets:
    positions = np.flatnonzero(batch.targets != NOT_MASKED)
    return positions, batch.targets[positions]


def _mask_fillings(batch: PairBatch, logits: Any, tokenizer: TextTokenizer) -> dict[str, str]:
    guesses, decode, ends = iter(logits.argmax(-1).tolist()), tokenizer.decode, batch.lengths.cumsum()[:-1]
    lines = ["Each predicted token is shown as {truth → guess}."]
    for tokens, targets in zip(np.split(batch.tokens, ends), np.split(batch.targets, ends), strict=True):
        words, start = [], 0
        for index in np.flatnonzero(targets != NOT_MASKED).tolist():
            words += [decode(tokens[start:index]), f"{{{decode([targets[index]])} → {decode([next(guesses)])}}}"]
            start = index + 1
        lines.append(" ".join(filter(None, [*words, decode(tokens[start:])])))
    return {"mask_fillings": "\n\n".join(lines)}


MLM = Objective(head="mlm", targets=masked_tokens, masks=True, chance=lambda _, entropy: entropy, show=_mask_fillings)
