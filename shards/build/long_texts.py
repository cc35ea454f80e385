"""Prose as pairs that fill --max-tokens: runs of whole sentences of one document, one after the other."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shards.build.packing import both_ends
from shards.build.words import WordCache
from shards.readers.records import Document


def split_into_pairs(lengths: Sequence[int], budget: int) -> Iterator[tuple[int, int, int]]:
    """From each sentence's tokens: where each pair starts, where its label starts, and where it stops.

    A pair has two sentences or more, and only then as many as fit. Its label has at most half of its tokens, or one
    sentence. A sentence that is left over at the end follows the one before it, which so comes twice.

    >>> list(split_into_pairs([3, 3, 3, 3, 3, 3, 3, 3, 3], 12))
    [(0, 2, 4), (4, 6, 8), (7, 8, 9)]
    """
    offsets, stop = [0, *itertools.accumulate(lengths)], 0
    while stop < len(lengths):
        start = min(stop, len(lengths) - 2)
        stop = max(start + 2, bisect.bisect_right(offsets, offsets[start] + budget) - 1)
        if stop > start + 2 and lengths[stop - 1] > budget // 2:
            stop -= 1  # As a label it would be cut, so it starts the next pair.
        middle = bisect.bisect_left(offsets, (offsets[start] + offsets[stop]) / 2, start + 1, stop - 1)
        yield start, middle, stop


def _most_tokens(sentences: list[str], words: WordCache, budget: int) -> list[int]:
    """What each takes in a run. With some tokenizers, the space before a sentence changes its first word."""
    sentences = [both_ends(sentence, budget) for sentence in sentences]
    lengths = words.encode_flat(sentences)[1]
    if not words.tokenizer.splits_at_spaces:
        lengths = np.maximum(lengths, words.encode_flat([f" {sentence}" for sentence in sentences])[1])
    return list(lengths.tolist())


def join_sentences(documents: list[Document], words: WordCache, budget: int) -> list[Document]:
    lengths = iter(_most_tokens([text for document in documents for text in document.texts], words, budget))
    joined = []
    for document in documents:
        texts: list[str] = []
        # A run never crosses the place where a sentence was dropped.
        starts = [number for number, parent in enumerate(document.parents) if parent < 0]
        for first, end in itertools.pairwise([*starts, len(document.texts)]):
            chain = document.texts[first:end]
            pairs = split_into_pairs(list(itertools.islice(lengths, len(chain))), budget)
            texts += [" ".join(chain[start:stop]) for cuts in pairs for start, stop in itertools.pairwise(cuts)]
        is_label = [number % 2 == 1 for number in range(len(texts))]
        parents = [number - 1 if is_label[number] else -1 for number in range(len(texts))]
        joined.append(Document("prose", texts, parents, is_label, document.title))
    return joined
