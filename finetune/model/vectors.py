"""Candidates' vectors: one for each text or one for each token, on a device or in a mapped file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from polyenc_core.arrays import Ints
from pretrain.model.packing import to_device
from shards.blocks import concatenated_ranges

# On a CPU, a block's products with one context should stay in the cache.
_BLOCK_TOKENS = {"cpu": 2048, "cuda": 2**18}


@dataclass(frozen=True)
class CandidateVectors:
    """Its length, slices and `take` count candidates. A cross-encoder's vectors have a width of 0."""

    rows: Tensor  # [candidates, width], or [tokens, width]
    # [candidates + 1], with token vectors. On the host, so that choosing candidates never waits for a GPU.
    bounds: Ints | None = None

    @classmethod
    def of(cls, rows: Tensor, lengths: Ints | None = None) -> Self:
        return cls(rows, None if lengths is None else np.concatenate([[0], lengths.cumsum()]))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if len(part)] or parts[:1]
        lengths = np.concatenate([part.lengths for part in parts]) if parts[0].per_token else None
        return cls.of(torch.cat([part.rows for part in parts]), lengths)

    @property
    def per_token(self) -> bool:
        return self.bounds is not None

    @property
    def lengths(self) -> Ints:
        return np.ones(len(self), np.int64) if self.bounds is None else np.diff(self.bounds)

    def __len__(self) -> int:
        return len(self.rows) if self.bounds is None else len(self.bounds) - 1

    def __getitem__(self, candidates: slice) -> "CandidateVectors":
        if self.bounds is None:
            return CandidateVectors(self.rows[candidates])
        bounds = self.bounds[candidates.start : candidates.stop + 1]
        return CandidateVectors(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0])

    def take(self, candidates: Ints) -> Self:
        rows, lengths = candidates, None
        if self.bounds is not None:
            lengths = self.bounds[candidates + 1] - self.bounds[candidates]
            rows = concatenated_ranges(self.bounds[candidates], lengths)
        return self.of(self.rows.index_select(0, to_device(rows, self.rows.device)), lengths)

    def to(self, device: torch.device | str) -> Self:
        return replace(self, rows=self.rows.to(device))

    def for_index(self) -> Self:
        """Token vectors are many and bounded, so an index holds them in fp16."""
        return replace(self, rows=self.rows.cpu().to(torch.float16 if self.per_token else torch.float32))

    def blocks(self) -> Iterator[Tensor]:
        """The rows in fp32, a bounded number at a time."""
        return (block.float() for block in self.rows.split(_BLOCK_TOKENS.get(self.rows.device.type, 2048)))

    def sum_by_text(self, values: Tensor) -> Tensor:
        """[tokens, n] to [candidates, n]."""
        return torch.segment_reduce(values, "sum", lengths=to_device(self.lengths, values.device), unsafe=True)
