"""Choosing and corrupting the tokens that MLM predicts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from polyenc_core.draws import Keys, below, derive, uniform
from shards.stream.word_boundaries import word_boundaries
from shards.tokenizer import TextTokenizer

NOT_MASKED = -100


@dataclass(frozen=True)
class Masking:
    share: float = 0.15
    whole_words: bool = False
    # The share falls in a straight line, to reach this at the last of `steps` (arXiv 2305.15096).
    final_share: float | None = None
    steps: int = 1

    def share_at(self, step: int) -> float:
        """`step` is counted from 0."""
        if self.final_share is None:
            return self.share
        return self.share + (self.final_share - self.share) * min(1, step / max(1, self.steps - 1))


class Masker:
    def __init__(self, masking: Masking, tokenizer: TextTokenizer) -> None:
        self._masking, self._mask_id = masking, tokenizer.mask_id or 0
        self._is_ordinary = np.ones(tokenizer.size, bool)
        self._is_ordinary[[*tokenizer.special_ids, tokenizer.special_tokens.separator]] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self._words = word_boundaries(tokenizer) if masking.whole_words else None

    def mask(self, tokens: NDArray[np.int32], keys: Keys, step: int) -> NDArray[np.int32]:
        """Corrupts `tokens` in place, and returns the targets. Each token has a key.

        BERT's rule: of the chosen tokens 80% are masked, 10% replaced at random and 10% kept.
        """
        # With the key of its first token, all of a word has the same fate.
        deciding = keys[self._words.first_of_word(tokens)] if self._words else keys
        chosen = np.flatnonzero((uniform(deciding) < self._masking.share_at(step)) & self._is_ordinary[tokens])
        targets = np.full(len(tokens), NOT_MASKED, np.int32)
        targets[chosen] = tokens[chosen]
        draw = uniform(derive(deciding[chosen], 0))
        tokens[chosen[draw < 0.8]] = self._mask_id
        replaced = chosen[draw >= 0.9]
        tokens[replaced] = self._ordinary[below(derive(keys[replaced], 1), len(self._ordinary))]
        return targets
