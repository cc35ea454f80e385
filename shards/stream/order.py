"""Which tokens of a shard set a step covers. This is arithmetic on the block indexes: no tar is read.

Each epoch puts the blocks in a new order and cuts that sequence into lanes. Progress through the epoch is dealt to
the lanes in turn, so a step takes a slice of every lane, and with it a mix of sources.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, derive, permutation
from shards.manifest import TOKENS, Split


@dataclass(frozen=True)
class Stretch:
    """Tokens `start` to `stop` of a block, in the order that `epoch` gives its pairs."""

    epoch: int
    block: int
    start: int
    stop: int


class EpochOrder:
    def __init__(self, split: Split, key: Keys, lanes: int) -> None:
        self._split, self._key, self._lanes = split, key, lanes
        self._total = int(split.tokens.sum())
        self._shards = lru_cache(maxsize=4)(self._shuffle_shards)
        self._blocks = lru_cache(maxsize=8 * lanes)(self._shuffle_blocks)

    def _shuffle_shards(self, epoch: int) -> tuple[Ints, Ints]:
        """The shards in order, and their bounds. A shard's blocks stay together, so a lane needs one at a time."""
        shards = permutation(derive(derive(self._key, epoch), 0), len(self._split.shards))
        return shards, np.append(0, self._split.tokens[shards].cumsum())

    def _shuffle_blocks(self, epoch: int, shard: int) -> tuple[Ints, Ints]:
        """A shard's blocks in order, and their bounds within it."""
        tokens = self._split.read_index(self._split.shards[shard])[:, TOKENS]
        blocks = self._split.first_blocks[shard] + np.arange(len(tokens))
        order = derive(derive(derive(self._key, epoch), 1), blocks).argsort()
        return blocks[order], np.append(0, tokens[order].cumsum())

    def _block_at(self, epoch: int, position: int) -> tuple[int, int, int]:
        """The block that holds a position of the epoch's sequence, and where it starts and ends."""
        shards, bounds = self._shards(epoch)
        index = bounds.searchsorted(position, "right") - 1
        shard_start = int(bounds[index])
        blocks, bounds = self._blocks(epoch, int(shards[index]))
        index = bounds.searchsorted(position - shard_start, "right") - 1
        return int(blocks[index]), shard_start + int(bounds[index]), shard_start + int(bounds[index + 1])

    def _dealt(self, progress: int, lane: int) -> int:
        return (progress - lane + self._lanes - 1) // self._lanes

    def _slices(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Progress from `start` to `stop` as an epoch, and a range of its sequence, for each lane."""
        for epoch in range(start // self._total, -(-stop // self._total)):
            begin, end = max(start - epoch * self._total, 0), min(stop - epoch * self._total, self._total)
            lane_start = 0
            for lane in range(self._lanes):
                yield epoch, lane_start + self._dealt(begin, lane), lane_start + self._dealt(end, lane)
                lane_start += self._dealt(self._total, lane)

    def stretches(self, start: int, stop: int, rank: int, ranks: int) -> Iterator[Stretch]:
        """A rank's equal part of the progress from `start` to `stop`. Together the ranks cover it exactly once."""
        local_start, local_stop = (stop - start) * rank // ranks, (stop - start) * (rank + 1) // ranks
        passed = 0
        for epoch, begin, end in self._slices(start, stop):
            position, last = begin + max(local_start - passed, 0), min(end, begin + local_stop - passed)
            passed += end - begin
            while position < last:
                block, block_start, block_end = self._block_at(epoch, position)
                yield Stretch(epoch, block, position - block_start, min(last, block_end) - block_start)
                position = block_end
