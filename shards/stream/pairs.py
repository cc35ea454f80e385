"""Laying out a block's pairs as token sequences, with true or false labels."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive, permutation, uniform
from shards.blocks import Block, concatenated_ranges, truncated_lengths
from shards.tokenizer import SpecialTokens

# Each pair's key gives one draw for each of these purposes.
_COIN, _FALSE_LABEL, MASKING = range(3)
_ATTEMPTS = 8


class ShuffledBlock:
    """A block in one epoch. What can be worked out for all its pairs at once is, so that a step only gathers."""

    def __init__(self, block: Block, special: SpecialTokens, max_tokens: int, key: Keys) -> None:
        self._special, self._budget = special, max_tokens - special.pair_specials
        order = permutation(derive(key, 0), len(block.pairs))
        self.keys = derive(derive(key, 1), order)
        self._labels, self._context, self._documents = block.pairs[order].T
        self._answered, self._ring_key = block.parents[self._labels], derive(key, 2)
        lengths = block.pair_lengths(self._budget)[order] + special.pair_specials
        self._offsets = lengths.cumsum() - lengths

        # Every piece of a sequence becomes a range of one pool: each text with a separator, then the special tokens.
        self._lengths, ends = block.lengths, block.lengths.cumsum()
        self._starts = ends - block.lengths + np.arange(len(ends))
        texts = np.insert(block.tokens.astype(np.int32), ends, special.separator)
        specials = (special.prefix, special.middle, special.suffix)
        self._pool = np.concatenate([texts, *specials], dtype=np.int32)
        self._special_lengths = np.array([len(tokens) for tokens in specials])
        self._special_starts = len(texts) + self._special_lengths.cumsum() - self._special_lengths
        self._turn_ends, self._turn_lengths, self._after_turn = self._trace_contexts(block.parents)

    def _trace_contexts(self, parents: Ints) -> tuple[Ints, Ints, Ints]:
        """For each pair and each of its turns, oldest first: its end, its length, and how many tokens follow it."""
        ends: list[Ints] = []
        lengths, after = [], []
        turns, covered = self._labels, np.zeros(len(self._labels), np.int64)
        while not ends or (covered < self._context).any():
            turns = np.where(covered < self._context, parents[turns], -1)
            length = np.where(turns >= 0, self._lengths[turns] + (1 if ends else 0), 0)
            ends.append(self._starts[turns] + length)
            lengths.append(length)
            after.append(covered)
            covered = np.where(turns >= 0, covered + length, self._budget)
        return np.stack(ends[::-1], 1), np.stack(lengths[::-1], 1), np.stack(after[::-1], 1)

    @cached_property
    def _text_hashes(self) -> Keys:
        """Equal for texts that read the same as labels."""
        lengths = np.minimum(self._lengths, self._budget // 2) + 1
        tokens = self._pool[concatenated_ranges(self._starts, lengths)].astype(np.uint64)
        firsts = lengths.cumsum() - lengths
        tokens[firsts + lengths - 1] = 0  # One extra position keeps an empty text from breaking the sums.
        positions = np.arange(len(tokens)) - np.repeat(firsts, lengths)
        hashes: Keys = np.add.reduceat(derive(tokens << np.uint64(32), positions), firsts)
        return hashes

    def _opposites(self) -> Ints:
        """For each pair, the one across a ring in which each document's pairs stand together.

        Every label is then as likely to be drawn as to be true, whatever its length or document. The opposite is of
        another document unless one fills more than half of the block.
        """
        ring = derive(self._ring_key, self._documents).argsort(kind="stable")
        opposites: Ints = np.empty_like(ring)
        opposites[ring] = np.roll(ring, len(ring) // 2)
        return opposites

    @cached_property
    def _drawn_labels(self) -> Ints:
        """Half of the pairs get another pair's label, which neither reads like theirs nor answers the same text."""
        hashes, labels, answered = self._text_hashes[self._labels], self._labels.copy(), self._answered
        rows = np.flatnonzero(uniform(derive(self.keys, _COIN)) < 0.5)
        keys, others = derive(self.keys, _FALSE_LABEL), self._opposites()[rows]
        for attempt in range(_ATTEMPTS):
            fits = (hashes[others] != hashes[rows]) & (answered[others] != answered[rows])
            if attempt:
                fits &= self._documents[others] != self._documents[rows]
            labels[rows[fits]] = self._labels[others[fits]]
            rows = rows[~fits]
            others = below(derive(keys[rows], attempt), len(labels))
        for row in rows:
            others = np.flatnonzero((hashes != hashes[row]) & (answered != answered[row]))
            if len(others):
                labels[row] = self._labels[others[below(keys[row : row + 1], len(others))[0]]]
        return np.asarray(labels)

    def text_hashes(self, rows: slice) -> Keys:
        """[pairs, 2]: of the input, or 0 if it has several turns, and of the true label. Cutting changes neither."""
        answered = self._answered[rows]
        is_one_text = self._context[rows] <= self._lengths[answered]
        return np.stack([self._text_hashes[answered] * is_one_text, self._text_hashes[self._labels[rows]]], 1)

    def rows_between(self, start: int, stop: int) -> slice:
        """A pair belongs to the stretch that holds its first token."""
        return slice(*self._offsets.searchsorted((start, stop)))

    def sequences(
        self, rows: slice, false_labels: bool, cut_apart: bool
    ) -> tuple[NDArray[np.int32], Ints, Ints, NDArray[np.bool_]]:
        """The pairs' tokens end to end; and for each its length, its first segment's length, and if it is false."""
        labels = (self._drawn_labels if false_labels else self._labels)[rows]
        context, label = truncated_lengths(self._context[rows], self._lengths[labels], self._budget)
        if cut_apart:
            # If the two filled the budget together, each one's length would give away its partner in a batch.
            context = np.minimum(self._context[rows], 3 * self._budget // 4)
        kept = np.minimum(np.maximum(context[:, None] - self._after_turn[rows], 0), self._turn_lengths[rows])
        # The columns are: prefix, turns, middle, label, suffix.
        starts, lengths = np.empty((2, len(labels), kept.shape[1] + 4), np.int64)
        starts[:, [0, -3, -1]], lengths[:, [0, -3, -1]] = self._special_starts, self._special_lengths
        starts[:, 1:-3], lengths[:, 1:-3] = self._turn_ends[rows] - kept, kept
        starts[:, -2], lengths[:, -2] = self._starts[labels], label
        tokens = self._pool[concatenated_ranges(starts.ravel(), lengths.ravel())]
        first_segment = context + len(self._special.prefix) + self._special.middle_in_first_segment
        return tokens, lengths.sum(1), first_segment, labels != self._labels[rows]
