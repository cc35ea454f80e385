"""A step's pairs with their masks and labels. A batch is a function of the seed, the data and the step."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, derive, key_of
from polyenc_core.urls import is_url
from shards.blocks import concatenated_ranges
from shards.shard_set import ShardSet
from shards.stream.masking import NOT_MASKED as NOT_MASKED
from shards.stream.masking import Masker, Masking
from shards.stream.order import EpochOrder, Stretch
from shards.stream.pairs import MASKING, ShuffledBlock

MAX_LANES = 32


@dataclass(frozen=True)
class PairBatch:
    """Pairs end to end, without padding."""

    tokens: NDArray[np.int32]  # [tokens], as the model sees them.
    segments: NDArray[np.int8]  # [tokens]
    targets: NDArray[np.int32]  # [tokens]: the token to predict, or NOT_MASKED.
    lengths: Ints  # [pairs]
    is_false: NDArray[np.bool_]  # [pairs]
    label_starts: Ints  # [pairs]: where the second segment starts in each, even if the model knows only one.
    sets: Ints  # [pairs]: the shard set that each comes from.
    text_hashes: Keys  # [pairs, 2]: see `ShuffledBlock.text_hashes`. They are zeros unless the stream cuts apart.

    def select(self, pairs: Ints) -> "PairBatch":
        lengths = self.lengths[pairs]
        kept = concatenated_ranges((self.lengths.cumsum() - self.lengths)[pairs], lengths)
        by_pair = self.is_false[pairs], self.label_starts[pairs], self.sets[pairs], self.text_hashes[pairs]
        return PairBatch(self.tokens[kept], self.segments[kept], self.targets[kept], lengths, *by_pair)


@dataclass(frozen=True)
class Cursor:
    """Where a stream stands in a set, when it continues another stream with other batches, weights or sets."""

    # At a step, the stream has passed this many tokens plus the step times its tokens in a step.
    offset: Fraction
    # The set's place in the list, and its tokens in a batch, where it was first read. They decide an epoch's order.
    number: int
    first_tokens_per_step: Fraction


def tokens_per_step(batch_tokens: int, weights: Sequence[float], sizes: Sequence[int]) -> list[Fraction]:
    parts = [Fraction(weight if size else 0) for weight, size in zip(weights or sizes, sizes, strict=True)]
    return [batch_tokens * part / sum(parts) for part in parts]


def steps_by_set(steps: int, weights: Sequence[float | Fraction]) -> list[int]:
    """How many of the first `steps` each set gets, if a step takes only one. They take turns as evenly as they can.

    >>> [steps_by_set(steps, [2, 1, 1]) for steps in (1, 2, 3, 4)]
    [[1, 0, 0], [1, 1, 0], [2, 1, 0], [2, 1, 1]]
    """
    exact = [Fraction(weight) for weight in weights]
    counts, weight_left = [], sum(exact, Fraction())
    for weight in exact:
        counts.append(math.ceil(steps * weight / weight_left) if weight else 0)
        steps, weight_left = steps - counts[-1], weight_left - weight
    return counts


class _Prefetcher:
    """Fetches a remote set's shards before a rank needs them. While one rank waits for a download, all ranks wait."""

    def __init__(self, shard_set: ShardSet, split: str, order: EpochOrder, lanes: int) -> None:
        self._set, self._split, self._order = shard_set, shard_set.splits[split], order
        tokens, shards = int(self._split.tokens.sum()), len(self._split.shards)
        # The set's progress while each lane reads half a shard, and at most half an epoch.
        horizon = tokens * min(lanes, shards) // max(1, 2 * shards)
        # The nearer ones serve a run's first steps, and a shard of which a lane reads only a little.
        self._distances = (0, horizon // 8, horizon) if is_url(shard_set.location) and tokens else ()
        self._wanted: list[int] = []

    def look_ahead(self, start: int, stop: int, rank: int, ranks: int) -> None:
        """`start` and `stop` are the progress of the step that is being loaded."""
        stretches = (
            stretch
            for distance in self._distances
            for stretch in self._order.stretches(start + distance, stop + distance, rank, ranks)
        )
        wanted = list(dict.fromkeys(self._split.shard_of(stretch.block) for stretch in stretches))
        for number in wanted:
            if number not in self._wanted:
                self._set.prefetch(self._split.shards[number])
        self._wanted = wanted


class PairStream:
    def __init__(
        self,
        sets: Sequence[ShardSet],
        batch_tokens: int,
        seed: int,
        weights: Sequence[float] = (),
        masking: Masking | None = None,
        split: str | Sequence[str] = "train",
        cursors: Sequence[Cursor] = (),
        cut_apart: bool = False,
        one_set: bool = False,
    ) -> None:
        """`weights` are the sets' fractions of each batch's tokens. Without them, each set counts by its size.

        `split` may name one for each set.
        With `cut_apart`, an input's length does not depend on its label's, so a pair may pass the shards' longest.
        With `one_set`, each batch is all from one set, and `weights` are the sets' fractions of the steps.
        """
        self._sets, self._cut_apart, self._one_set, self._batch_tokens = sets, cut_apart, one_set, batch_tokens
        self._splits = splits = [split] * len(sets) if isinstance(split, str) else split
        self._sizes = sizes = [int(s.manifest[name]["tokens"]) for s, name in zip(sets, splits, strict=True)]
        self.tokens_per_step = tokens_per_step(batch_tokens, weights, sizes)
        in_a_batch = [Fraction(batch_tokens)] * len(sets) if one_set else self.tokens_per_step
        cursors = cursors or [Cursor(Fraction(0), *first) for first in enumerate(in_a_batch)]
        self._offsets = [cursor.offset for cursor in cursors]
        self._keys = [key_of(seed, cursor.number) for cursor in cursors]
        # A lane's slice is at least as long as a pair, so that batches differ little in size.
        lanes = [
            min(MAX_LANES, max(1, c.first_tokens_per_step // s.max_tokens)) for c, s in zip(cursors, sets, strict=True)
        ]
        self._orders = [
            EpochOrder(s.splits[name], derive(key, 0), count)
            for s, name, key, count in zip(sets, splits, self._keys, lanes, strict=True)
        ]
        # Unless the cache holds each lane's shard and its next, prefetching would evict shards that are still in use.
        by_set = list(zip(sets, splits, self._orders, lanes, strict=True))
        has_room = sum(s.cache_fraction(name, 2 * count) for s, name, _, count in by_set) <= 1
        self._prefetchers = [_Prefetcher(*arguments) for arguments in by_set if has_room]
        self._open: OrderedDict[tuple[int, int, int], ShuffledBlock] = OrderedDict()
        self._open_limit = 2 * sum(lanes) + 2
        self._special = sets[0].tokenizer.special_tokens
        self._masker = Masker(masking or Masking(), sets[0].tokenizer)

    def _block(self, number: int, stretch: Stretch) -> ShuffledBlock:
        name = number, stretch.epoch, stretch.block
        if name not in self._open:
            shard_set = self._sets[number]
            key = derive(derive(derive(self._keys[number], 1), stretch.epoch), stretch.block)
            block = shard_set.read_block(self._splits[number], stretch.block)
            self._open[name] = ShuffledBlock(block, self._special, shard_set.max_tokens, key)
            if len(self._open) > self._open_limit:
                self._open.popitem(last=False)
        self._open.move_to_end(name)
        return self._open[name]

    def _positions(self, step: int) -> list[int]:
        passed: Sequence[int | Fraction] = [step * tokens for tokens in self.tokens_per_step]
        if self._one_set:
            passed = [self._batch_tokens * count for count in steps_by_set(step, self.tokens_per_step)]
        return [int(offset + tokens) for offset, tokens in zip(self._offsets, passed, strict=True)]

    def batch(
        self, step: int, rank: int = 0, ranks: int = 1, *, masks: bool = True, false_labels: bool = True
    ) -> PairBatch:
        """A rank's batch for a step, counted from 0. The batches of any number of ranks make the same global batch."""
        spans = list(zip(self._positions(step), self._positions(step + 1), strict=True))
        for prefetcher, (start, stop) in zip(self._prefetchers, spans, strict=False):
            if stop > start:
                prefetcher.look_ahead(start, stop, rank, ranks)
        return self._between(spans, step, rank, ranks, masks, false_labels)

    def first_step_without_repeats(self, rank: int, ranks: int, *, masks: bool, false_labels: bool) -> PairBatch:
        """As step 0, but a set smaller than its part of a step comes just once, as validation needs."""
        spans = [(0, min(int(tokens), size)) for tokens, size in zip(self.tokens_per_step, self._sizes, strict=True)]
        return self._between(spans, 0, rank, ranks, masks, false_labels)

    def _between(
        self, spans: list[tuple[int, int]], step: int, rank: int, ranks: int, masks: bool, false_labels: bool
    ) -> PairBatch:
        nothing, no_hashes = np.zeros(0, np.int64), np.zeros((0, 2), np.uint64)
        pieces = [(np.zeros(0, np.int32), nothing, nothing, np.zeros(0, bool), no_hashes[:, 0], nothing, no_hashes)]
        for number, (start, stop) in enumerate(spans):
            if stop <= start:
                continue
            for stretch in self._orders[number].stretches(start, stop, rank, ranks):
                block = self._block(number, stretch)
                rows = block.rows_between(stretch.start, stretch.stop)
                keys, sequences = block.keys[rows], block.sequences(rows, false_labels, self._cut_apart)
                hashes = block.text_hashes(rows) if self._cut_apart else np.zeros((len(keys), 2), np.uint64)
                pieces.append((*sequences, keys, np.full(len(keys), number), hashes))
        tokens, lengths, first_segment, is_false, keys, sets, hashes = map(np.concatenate, zip(*pieces, strict=True))
        positions = np.arange(len(tokens)) - np.repeat(lengths.cumsum() - lengths, lengths)
        is_label = positions >= np.repeat(first_segment, lengths)
        segments = is_label.astype(np.int8) * np.int8(self._special.label_segment)
        if masks:
            targets = self._masker.mask(tokens, derive(np.repeat(derive(keys, MASKING), lengths), positions), step)
        else:
            targets = np.full(len(tokens), NOT_MASKED, np.int32)
        return PairBatch(tokens, segments, targets, lengths, is_false, first_segment, sets, hashes)
