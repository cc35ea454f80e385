"""Approximate search among token vectors, after PLAID (Santhanam et al. 2022).

Each token stands for its cluster's centre. A context is then scored against a few thousand centres, a candidate's score
is estimated by a weighted sum of those, and only the best estimates are scored exactly. A candidate whose tokens lie
far from their centres, as rare words do, may score much more than its estimate, and gets the benefit of the doubt.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.vectors import CandidateVectors
from finetune.ragged import mapped_as, slices
from polyenc_core.arrays import Ints
from polyenc_core.draws import key_of, permutation

_SAMPLES_PER_CLUSTER, _SAMPLE_SEED = 32, 0
_FEWEST_PROPOSALS = 256
_ASSIGNED_AT_ONCE = 512
# How much of a candidate's residual is added to its estimate. Chosen on ConvAI2's training contexts.
_RESIDUAL_WEIGHT = 0.4
_ESTIMATES_AT_ONCE = 2**23


def _cluster_count(tokens: int) -> int:
    return min(tokens, 2 * math.isqrt(tokens))


def _directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors, and the norms."""
    return functional.normalize(rows.float()), rows.float().norm(dim=1)


@dataclass(frozen=True)
class TokenClusters:
    centroids: NDArray[Any]  # [clusters, width]
    nearest: NDArray[Any]  # [tokens]: each one's cluster.
    norms: NDArray[Any]  # [tokens]
    spreads: NDArray[Any]  # [candidates]: the L2 norm of their tokens' residuals.

    @classmethod
    def of(cls, vectors: CandidateVectors) -> Self:
        import faiss

        tokens, width = vectors.rows.shape
        count = _cluster_count(tokens)
        drawn = permutation(key_of(_SAMPLE_SEED), tokens)[: count * _SAMPLES_PER_CLUSTER]
        means = faiss.Kmeans(width, count, niter=6, seed=0, spherical=True, min_points_per_centroid=1)
        means.train(_directions(vectors.rows[np.sort(drawn)])[0].numpy())
        centroids = torch.from_numpy(np.asarray(means.centroids))
        nearest, norms, cosines = torch.empty(tokens, dtype=torch.int32), torch.empty(tokens), torch.empty(tokens)
        for block in slices(tokens, _ASSIGNED_AT_ONCE):
            directions, norms[block] = _directions(vectors.rows[block])
            cosines[block], nearest[block] = (directions @ centroids.T).max(1)
        missed = norms.square() * (1 - cosines.square()).clamp(min=0)
        spreads = vectors.sum_by_text(missed).sqrt()
        return cls(centroids.numpy(), nearest.numpy(), norms.numpy(), spreads.numpy())

    @classmethod
    def open(cls, folder: Path, vectors: CandidateVectors) -> Self:
        tokens, width = vectors.rows.shape
        centroids = mapped_as(folder / "centroids.npy", np.float32, _cluster_count(tokens), width)
        nearest, norms = (
            mapped_as(folder / "nearest.npy", np.int32, tokens),
            mapped_as(folder / "norms.npy", np.float32, tokens),
        )
        spreads = mapped_as(folder / "spreads.npy", np.float32, len(vectors))
        are_finite = all(np.isfinite(array).all() for array in (centroids, norms, spreads))
        if not (are_finite and 0 <= nearest.min() <= nearest.max() < len(centroids)):
            raise ValueError("its clusters do not match its texts")
        return cls(centroids, nearest, norms, spreads)

    @cached_property
    def _centres(self) -> CandidateVectors:
        """Each as a candidate of one token."""
        return CandidateVectors.of(torch.from_numpy(self.centroids), np.ones(len(self.centroids), np.int64))

    def _estimates(self, scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors) -> Tensor:
        """[contexts, candidates], on the CPU."""
        by_cluster = scoring.score(contexts, self._centres.to(contexts.vectors.device)).T.cpu().contiguous()
        nearest, starts, norms = map(torch.from_numpy, (self.nearest, np.asarray(candidates.bounds)[:-1], self.norms))
        sums = functional.embedding_bag(nearest, by_cluster, starts, mode="sum", per_sample_weights=norms).T
        scales: Tensor = contexts.vectors[:, 0].norm(dim=1, keepdim=True).cpu()
        return sums + _RESIDUAL_WEIGHT * scales * torch.from_numpy(self.spreads)

    def proposals(
        self, scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int, fraction: float
    ) -> list[Ints] | None:
        """For each context, the `fraction` of the rows to score exactly; None for all."""
        count = max(_FEWEST_PROPOSALS, 4 * top, math.ceil(fraction * len(candidates)))
        if count >= len(candidates):
            return None
        groups = map(contexts.take, slices(len(contexts.vectors), max(1, _ESTIMATES_AT_ONCE // len(candidates))))
        estimates = (row for group in groups for row in self._estimates(scoring, group, candidates).numpy())
        return [np.sort(row.argpartition(-count)[-count:]) for row in estimates]
