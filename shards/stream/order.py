"""Which tokens of a shard set a step covers. This is arithmetic on the manifest: no shard is read.

Each epoch puts the blocks in a new order and cuts that sequence into lanes. Progress through the epoch is dealt to
the lanes in turn, so a step takes a slice of every lane, and with it a mix of sources.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, derive
from shards.manifest import Split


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
        self._sequence = lru_cache(maxsize=4)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[Ints, Ints]:
        """The blocks in order, and where each ends. A shard's blocks stay together, so a lane needs one at a time."""
        shard_key, block_key = derive(derive(self._key, epoch), np.arange(2))[:, None]
        shard_of = self._split.shard_of
        blocks = np.lexsort((derive(block_key, np.arange(len(shard_of))), derive(shard_key, shard_of)))
        return blocks, self._split.tokens[blocks].cumsum()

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
                blocks, ends = self._sequence(epoch)
                index = np.searchsorted(ends, position, side="right")
                block, block_end = int(blocks[index]), int(ends[index])
                block_start = block_end - int(self._split.tokens[block])
                yield Stretch(epoch, block, position - block_start, min(last, block_end) - block_start)
                position = block_end
