"""Texts end to end in one row, so that no work goes into padding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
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

    @classmethod
    def of(cls, tokens: NDArray[Any], segments: NDArray[Any], lengths: Ints, device: torch.device) -> Self:
        bounds = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(len(tokens)) - np.repeat(bounds[:-1], lengths)
        rows = to_device(np.stack([tokens, segments, positions]).astype(np.int64), device)
        runs = tuple((len(list(run)), length) for length, run in itertools.groupby(lengths.tolist()))
        longest = int(lengths.max(initial=0))
        return cls(rows[0], rows[1], rows[2], to_device(bounds.astype(np.int32), device), runs, longest)

    @property
    def starts(self) -> Tensor:
        return self.bounds[:-1].long()

    def by_run(self, rows: Tensor) -> list[Tensor]:
        """[tokens, ...] as a view [texts, length, ...] for each run."""
        parts = rows.split([texts * length for texts, length in self.runs])
        return [part.unflatten(0, run) for part, run in zip(parts, self.runs, strict=True)]


def chunks_needed(tokens: int, limit: int) -> int:
    return -(-tokens // limit)


def token_indices(lengths: Ints, texts: Ints) -> Ints:
    """Where these texts' tokens are, among those of all texts end to end.

    >>> token_indices(np.array([2, 1, 3]), np.array([2, 0])).tolist()
    [3, 4, 5, 0, 1]
    """
    return concatenated_ranges((lengths.cumsum() - lengths)[texts], lengths[texts])


def split_by_length(lengths: Ints | Sequence[int], count: int) -> list[Ints]:
    """The texts' indices in `count` chunks of about equal tokens, shortest texts first. A chunk may be empty."""
    order = np.argsort(lengths, kind="stable")
    ends = np.asarray(lengths, np.int64)[order].cumsum()
    total = ends[-1] if len(ends) else 0
    return np.split(order, ends.searchsorted(total * np.arange(1, count) / count, side="right"))
