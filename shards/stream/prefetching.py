"""Fetching a remote set's shards before a rank needs them. While one rank waits for a download, all ranks wait."""

from polyenc_core.urls import is_url
from shards.shard_set import ShardSet
from shards.stream.order import EpochOrder


class Prefetcher:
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
        wanted = list(dict.fromkeys(int(self._split.shard_of[stretch.block]) for stretch in stretches))
        for number in wanted:
            if number not in self._wanted:
                self._set.prefetch(self._split.shards[number])
        self._wanted = wanted
