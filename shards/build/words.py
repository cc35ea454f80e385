"""Tokenizing a corpus a word at a time, each distinct word once. That is several times faster than `encode_batch`."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints
from shards.blocks import concatenated_ranges
from shards.tokenizer import TextTokenizer

MAX_CACHED_TOKENS = 1_000_000
_BATCH_CHARACTERS = 1_000_000


class WordCache:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self.tokenizer = tokenizer
        self._forget()

    def _forget(self) -> None:
        self._numbers: dict[str, int] = {}
        self._tokens, self._lengths = np.zeros(0, np.int32), np.zeros(0, np.int64)

    def _encode(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], Ints]:
        if max(len(self._tokens), len(self._numbers)) > MAX_CACHED_TOKENS:
            self._forget()
        words = " ".join(texts).split(" ")
        new = list(set(words).difference(self._numbers))
        self._numbers.update(zip(new, itertools.count(len(self._numbers))))
        tokens, lengths = self.tokenizer.encode_flat(new)
        self._tokens, self._lengths = np.concatenate([self._tokens, tokens]), np.concatenate([self._lengths, lengths])

        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        starts, lengths = (self._lengths.cumsum() - self._lengths)[numbers], self._lengths[numbers]
        counts = np.array([text.count(" ") + 1 for text in texts])
        return self._tokens[concatenated_ranges(starts, lengths)], np.add.reduceat(lengths, counts.cumsum() - counts)

    def encode_flat(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], Ints]:
        """What the tokenizer's own `encode_flat` gives, for texts that `clean_text` has left single-spaced."""
        if not texts or not self.tokenizer.splits_at_spaces:
            return self.tokenizer.encode_flat(texts)
        batches = np.cumsum([len(text) for text in texts]) // _BATCH_CHARACTERS
        cuts = [0, *np.flatnonzero(np.diff(batches)) + 1, len(texts)]
        tokens, lengths = zip(
            *(self._encode(texts[start:stop]) for start, stop in itertools.pairwise(cuts)), strict=True
        )
        return np.concatenate(tokens), np.concatenate(lengths)
