"""Candidates' vectors, one for each text or one for each token, on a device and on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.ragged import Ragged
from polyenc_core.arrays import Ints
from pretrain.model.packing import to_device
from shards.blocks import concatenated_ranges

# On a CPU, a block's products with one context should stay in the cache.
_BLOCK_TOKENS = {"cpu": 2048, "cuda": 2**18}


@dataclass(frozen=True)
class TokenVectors:
    """The vectors of several texts' tokens, end to end. Like a tensor, it has a length and slices, in texts."""

    rows: Tensor  # [tokens, width]
    lengths: Ints  # [texts], on the host, so that choosing texts never waits for a GPU.
    starts: Ints  # [texts]

    @classmethod
    def of(cls, rows: Tensor, lengths: Ints) -> "TokenVectors":
        return cls(rows, lengths, lengths.cumsum() - lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, texts: slice) -> "TokenVectors":
        lengths, first = self.lengths[texts], int(self.starts[texts][:1].sum())
        return TokenVectors.of(self.rows[first : first + int(lengths.sum())], lengths)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def to(self, device: torch.device) -> "TokenVectors":
        return TokenVectors(self.rows.to(device), self.lengths, self.starts)

    def blocks(self) -> Iterator[Tensor]:
        """The rows in fp32, a bounded number at a time."""
        return (block.float() for block in self.rows.split(_BLOCK_TOKENS.get(self.rows.device.type, 2048)))

    def sum_by_text(self, values: Tensor) -> Tensor:
        """[tokens, n] to [texts, n]."""
        return torch.segment_reduce(values, "sum", lengths=to_device(self.lengths, values.device), unsafe=True)

    def padded(self) -> tuple[Tensor, Tensor]:
        """[texts, longest, width], in which a short text repeats its last vector, and the lengths on that device."""
        positions = np.minimum(np.arange(self.lengths.max(initial=1)), self.lengths[:, None] - 1)
        rows = self.rows.index_select(0, to_device((self.starts[:, None] + positions).ravel(), self.rows.device))
        return rows.unflatten(0, positions.shape), to_device(self.lengths, self.rows.device)


# A tensor is [candidates, width].
CandidateVectors = Tensor | TokenVectors
# The same on the host. A `Ragged` has each candidate's token vectors as one of its rows.
HostVectors = NDArray[Any] | Ragged


def select(vectors: CandidateVectors, texts: Ints) -> CandidateVectors:
    if isinstance(vectors, Tensor):
        return vectors.index_select(0, to_device(texts, vectors.device))
    tokens = to_device(concatenated_ranges(vectors.starts[texts], vectors.lengths[texts]), vectors.rows.device)
    return TokenVectors.of(vectors.rows.index_select(0, tokens), vectors.lengths[texts])


def to_host(vectors: CandidateVectors) -> HostVectors:
    if isinstance(vectors, Tensor):
        return vectors.cpu().numpy()
    return Ragged.of(vectors.rows.cpu().numpy(), vectors.lengths)


def from_host(vectors: HostVectors) -> CandidateVectors:
    """On the CPU, without a copy."""
    if isinstance(vectors, Ragged):
        return TokenVectors(torch.from_numpy(vectors.values), vectors.lengths, vectors.bounds[:-1])
    return torch.from_numpy(vectors)


def compact(vectors: HostVectors) -> HostVectors:
    """As an index holds them. Token vectors are many and bounded, so they are in fp16."""
    return Ragged(vectors.values.astype("<f2"), vectors.bounds) if isinstance(vectors, Ragged) else vectors


def concatenate(parts: Sequence[Any]) -> HostVectors:
    """Host vectors of one kind."""
    return Ragged.joined(parts) if isinstance(parts[0], Ragged) else np.concatenate(parts)


def is_array_of(array: NDArray[Any], dtype: type, *shape: int) -> bool:
    return bool(array.dtype == dtype and array.shape == shape)
