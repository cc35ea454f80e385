"""Texts end to end in one row, so that no work goes into padding."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyenc_core.arrays import Ints
from shards.blocks import concatenated_ranges


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    # From pinned memory the copy does not wait for the work that the device has queued.
    return (
        tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and len(array) else tensor.to(device)
    )


@dataclass(frozen=True)
class Packed:
    tokens: Tensor  # [tokens]
    segments: Tensor  # [tokens]
    positions: Tensor  # [tokens], starting again at each text.
    bounds: Tensor  # [texts + 1], where each text starts.
    # Runs of texts of one length, as (texts, length). Texts sorted by length make few runs.
    runs: tuple[tuple[int, int], ...]
    longest: int
    _tables: dict[object, Sequence[Tensor]] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, tokens: NDArray[Any], segments: NDArray[Any], lengths: Ints, device: torch.device) -> Self:
        bounds = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(len(tokens)) - np.repeat(bounds[:-1], lengths)
        rows = to_device(np.stack([tokens, segments, positions]).astype(np.int64), device)
        runs = tuple((len(list(run)), length) for length, run in itertools.groupby(lengths.tolist()))
        longest = int(lengths.max(initial=0))
        return cls(rows[0], rows[1], rows[2], to_device(bounds.astype(np.int32), device), runs, longest)

    def once(self, build: Callable[..., Sequence[Tensor]], *arguments: Hashable) -> Sequence[Tensor]:
        """`build(self, *arguments)`, worked out by the first layer that asks and shared by the others."""
        if (key := (build, *arguments)) not in self._tables:
            self._tables[key] = build(self, *arguments)
        return self._tables[key]

    @property
    def text_of_token(self) -> Tensor:
        return (self.positions == 0).cumsum(0) - 1

    @property
    def starts(self) -> Tensor:
        return self.bounds[:-1].long()

    def by_run(self, rows: Tensor) -> list[Tensor]:
        """[tokens, ...] as a view [texts, length, ...] for each run."""
        parts = rows.split([texts * length for texts, length in self.runs])
        return [part.unflatten(0, run) for part, run in zip(parts, self.runs, strict=True)]


def sum_by_text(rows: Tensor, packed: Packed) -> Tensor:
    """[tokens, width] to [texts, width]."""
    if rows.is_cuda:  # There `index_add` adds atomically, in an order that changes the last bits from run to run.
        return torch.segment_reduce(rows, "sum", lengths=packed.bounds.diff().long(), unsafe=True)
    return rows.new_zeros(len(packed.bounds) - 1, rows.shape[1]).index_add(0, packed.text_of_token, rows)


def token_indices(lengths: Ints, texts: Ints) -> Ints:
    """Where these texts' tokens are, among those of all texts end to end.

    >>> token_indices(np.array([2, 1, 3]), np.array([2, 0])).tolist()
    [3, 4, 5, 0, 1]
    """
    return concatenated_ranges((lengths.cumsum() - lengths)[texts], lengths[texts])


def _padded_starts(ascending: Ints, limit: int) -> list[int]:
    """Where chunks start, if each takes as many texts as fit in `limit` tokens with their padding."""
    starts = [len(ascending)]
    while starts[-1]:
        starts.append(max(0, starts[-1] - max(1, limit // int(ascending[starts[-1] - 1]))))
    return starts[:0:-1]


def split_by_length(lengths: Ints | Sequence[int], count: int, padded: bool = False) -> list[Ints]:
    """The texts' indices in `count` chunks of about equal tokens, shortest texts first. A chunk may be empty.

    If `padded`, each text counts as long as the longest of its chunk.

    >>> [chunk.tolist() for chunk in split_by_length([9, 2, 2, 2, 8, 2], 2, padded=True)]
    [[1, 2, 3, 5], [4, 0]]
    """
    order = np.argsort(lengths, kind="stable")
    ascending = np.asarray(lengths, np.int64)[order]
    if padded and len(order):
        limits = range(len(order) * int(ascending[-1]) + 1)
        least = bisect.bisect(limits, False, key=lambda limit: len(_padded_starts(ascending, limit)) <= count)
        starts = _padded_starts(ascending, least)
        return np.split(order, [0] * (count - len(starts)) + starts[1:])
    ends = ascending.cumsum()
    total = ends[-1] if len(ends) else 0
    return np.split(order, ends.searchsorted(total * np.arange(1, count) / count, side="right"))


def chunks_needed(sides: Sequence[Ints], limit: int, padded: bool = False) -> int:
    """For passes of about `limit` tokens, each of which takes a chunk of each side's texts."""
    if not padded:
        return -(-sum(int(lengths.sum()) for lengths in sides) // limit)
    ascending = [np.sort(lengths) for lengths in sides if len(lengths)]
    total = sum(int(lengths.sum()) for lengths in ascending)
    # Each side gets its share of a pass.
    return max((len(_padded_starts(side, limit * int(side.sum()) // total)) for side in ascending), default=0)
