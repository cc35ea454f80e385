"""A candidate that is longer than the model reads, as passages. Its score is that of the best one."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from finetune.ragged import slices
from shards.tokenizer import TextTokenizer

_SPLIT_AT_ONCE = 256


def _spans(length: int, limit: int) -> list[tuple[int, int]]:
    """The first passage is all that the model reads of the whole text. The others share the rest evenly, and overlap.

    >>> _spans(90, 80), _spans(200, 80)
    ([(0, 80), (50, 90)], [(0, 80), (70, 140), (130, 200)])
    """
    overlap = limit // 8
    ends = np.linspace(limit, length, 1 + math.ceil((length - limit) / (limit - overlap))).round().astype(int).tolist()
    return [
        (0, limit),
        *((min(done - overlap, end - limit // 2), end) for done, end in pairwise(ends)),
    ]


def _passages(text: str, offsets: list[tuple[int, int]], limit: int) -> list[str]:
    if len(offsets) <= limit:
        return [text]
    passages = []
    for first, last in _spans(len(offsets), limit):
        # A passage starts with a whole word, if one begins within its overlap.
        starts = (offsets[token][0] for token in range(first, first + 1 + limit // 8))
        start = next((at for at in starts if not at or " " in text[at - 1 : at + 1]), offsets[first][0])
        passages.append(text[start : offsets[last - 1][1]].strip())
    return passages


def split_passages(tokenizer: TextTokenizer, limit: int, texts: Sequence[str]) -> list[list[str]]:
    """For each text, passages of up to `limit` tokens. One that fits is its only passage."""
    passages = [[text] for text in texts]
    long = [row for row, text in enumerate(texts) if len(text.encode()) > limit]  # A token has a byte or more.
    for rows in (long[block] for block in slices(len(long), _SPLIT_AT_ONCE)):
        for row, offsets in zip(rows, tokenizer.offsets([texts[row] for row in rows]), strict=True):
            passages[row] = _passages(texts[row], offsets, limit)
    return passages
