"""Tokenizing documents, and packing them into blocks of pairs."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints
from shards.blocks import Block, concatenated_ranges
from shards.readers.records import Document, chained
from shards.tokenizer import TextTokenizer

BLOCK_TOKENS = 65_536
# A long document is cut into pieces that go to different blocks, so that each block holds many documents.
PIECE_TOKENS = 2048
_MOST_CHARACTERS_A_TOKEN = 100
MAX_CACHED_TOKENS = 1_000_000
_BATCH_CHARACTERS = 1_000_000


class WordCache:
    """Tokenizes a word at a time, each distinct word once. That is several times faster than `encode_batch`."""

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
        """What the tokenizer's `encode_flat` gives, for texts that `clean_text` has left single-spaced."""
        if not texts or not self.tokenizer.splits_at_spaces:
            return self.tokenizer.encode_flat(texts)
        batches = np.cumsum([len(text) for text in texts]) // _BATCH_CHARACTERS
        cuts = [0, *np.flatnonzero(np.diff(batches)) + 1, len(texts)]
        tokens, lengths = zip(
            *(self._encode(texts[start:stop]) for start, stop in itertools.pairwise(cuts)), strict=True
        )
        return np.concatenate(tokens), np.concatenate(lengths)


def both_ends(text: str, budget: int) -> str:
    """Tokenizing can take a hundred times a text's size in memory, and no pair reaches the middle of a long one."""
    reach = budget * _MOST_CHARACTERS_A_TOKEN
    return text if len(text) <= 2 * reach else f"{text[:reach].rstrip()} {text[-reach:].lstrip()}"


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
    """`--long-texts`: prose as pairs that fill --max-tokens, each a run of whole sentences of one document."""
    lengths = iter(_most_tokens([text for document in documents for text in document.texts], words, budget))
    joined = []
    for document in documents:
        pairs: list[list[str]] = []
        # A run never crosses the place where a sentence was dropped.
        starts = [number for number, parent in enumerate(document.parents) if parent < 0]
        for first, end in itertools.pairwise([*starts, len(document.texts)]):
            chain = document.texts[first:end]
            for start, middle, stop in split_into_pairs(list(itertools.islice(lengths, len(chain))), budget):
                pairs.append([" ".join(chain[start:middle]), " ".join(chain[middle:stop])])
        joined.append(chained(pairs, document.title))
    return joined


class TokenizedDocuments:
    """Documents of one kind, as flat arrays over all their texts."""

    def __init__(self, documents: Sequence[Document], words: WordCache, budget: int) -> None:
        self._budget = budget
        texts = itertools.chain.from_iterable(document.texts for document in documents)
        tokens, lengths = words.encode_flat([both_ends(text, budget) for text in texts])
        self.token_count = len(tokens)
        self.unknown_count = int((tokens == words.tokenizer.unknown_id).sum())
        sizes = np.array([len(document.texts) for document in documents])
        self._document = np.repeat(np.arange(len(documents)), sizes)
        self._first_text = (sizes.cumsum() - sizes)[self._document]
        parents = np.fromiter(itertools.chain.from_iterable(document.parents for document in documents), np.int64)
        self._parents = np.where(parents < 0, -1, parents + self._first_text)

        # A label uses a text's start and a context its end, so the middle of a long text is never needed.
        self._lengths = np.minimum(lengths, budget + budget // 2)
        starts, head = lengths.cumsum() - lengths, np.minimum(lengths, budget // 2)
        tail = self._lengths - head
        self._tokens = tokens
        self._range_starts = np.stack([starts, starts + lengths - tail], 1)
        self._range_lengths = np.stack([head, tail], 1)

        self._context = self._context_lengths(whole_history=documents[0].kind == "conversation")
        is_response = np.fromiter(itertools.chain.from_iterable(d.is_response for d in documents), bool)
        self._is_label = is_response & (lengths > 0) & (self._context > 0)
        # A conversation's older turns are meant to fall away, so only the label and the text before it count.
        is_cut = (lengths > budget // 2) | (lengths + lengths[self._parents] > budget)
        self.cut_count = int((is_cut & self._is_label).sum())

    def _context_lengths(self, whole_history: bool) -> Ints:
        context = np.where(self._parents >= 0, self._lengths[self._parents], 0)
        rows = np.flatnonzero(self._parents >= 0) if whole_history else np.zeros(0, np.int64)
        ancestors = self._parents[rows]
        while len(rows):
            ancestors = self._parents[ancestors]
            growing = (ancestors >= 0) & (context[rows] < self._budget)
            rows, ancestors = rows[growing], ancestors[growing]
            context[rows] += self._lengths[ancestors] + 1
        return np.minimum(context, self._budget)

    def _block(self, starts: Ints, sizes: Ints) -> Block | None:
        members = np.sort(concatenated_ranges(starts, sizes))
        labels = members[self._is_label[members]]
        if not len(labels):
            return None
        needed, rows, ancestors, covered = [labels], labels, labels, np.full(len(labels), -1)
        while len(rows):
            ancestors = self._parents[ancestors]
            needed.append(ancestors)
            covered = covered + self._lengths[ancestors] + 1
            short = (covered < self._context[rows]) & (self._parents[ancestors] >= 0)
            rows, ancestors, covered = rows[short], ancestors[short], covered[short]
        texts = np.unique(np.concatenate(needed))
        parents = np.searchsorted(texts, self._parents[texts])
        documents = np.unique(self._document[labels], return_inverse=True)[1]
        return Block(
            tokens=self._tokens[
                concatenated_ranges(self._range_starts[texts].ravel(), self._range_lengths[texts].ravel())
            ],
            lengths=self._lengths[texts],
            parents=np.where(texts[parents] == self._parents[texts], parents, -1),
            pairs=np.stack([np.searchsorted(texts, labels), self._context[labels], documents], 1),
        )

    def blocks(self, random: np.random.Generator) -> Iterator[Block]:
        """Blocks of about equal size. Each holds its pairs' contexts too, even those from another piece."""
        offsets = self._lengths.cumsum() - self._lengths
        piece = (offsets - offsets[self._first_text]) // PIECE_TOKENS
        starts = np.flatnonzero((np.diff(self._document, prepend=-1) != 0) | (np.diff(piece, prepend=-1) != 0))
        sizes = np.diff(starts, append=len(piece))
        order = random.permutation(len(starts))
        ends = np.add.reduceat(self._lengths, starts)[order].cumsum()
        count = max(1, round(ends[-1] / BLOCK_TOKENS))
        for chosen in np.split(order, np.searchsorted(ends, ends[-1] * np.arange(1, count) / count)):
            if block := self._block(starts[chosen], sizes[chosen]):
                yield block
