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
from finetune.model.vectors import CandidateVectors, TokenVectors, is_array_of
from finetune.ragged import Ragged, mapped, slices
from finetune.search.exact import Best, best_among, exact_search
from polyenc_core.arrays import Ints
from polyenc_core.draws import key_of, permutation

_SAMPLES_PER_CLUSTER, _SAMPLE_SEED = 32, 0
_FEWEST_PROPOSALS = 256
_ASSIGNED_AT_ONCE = 512
# How much of a candidate's spread is added to its estimate. Chosen on ConvAI2's training contexts.
_OPTIMISM = 0.4
_ESTIMATES_AT_ONCE = 2**23
_ARRAYS = ("centroids", "nearest", "norms", "spreads")


def _cluster_count(tokens: int) -> int:
    return min(tokens, 2 * math.isqrt(tokens))


def _directions(vectors: NDArray[Any]) -> tuple[Tensor, Tensor]:
    """Unit vectors, and the norms."""
    rows = torch.from_numpy(vectors).float()
    return functional.normalize(rows), rows.norm(dim=1)


@dataclass(frozen=True)
class TokenClusters:
    centroids: NDArray[Any]  # [clusters, width]
    nearest: NDArray[Any]  # [tokens]: each one's cluster.
    norms: NDArray[Any]  # [tokens]
    spreads: NDArray[Any]  # [candidates]: the root of the summed squares of what the centres miss of their tokens.
    bounds: Ints  # [candidates + 1]

    @classmethod
    def of(cls, vectors: Ragged) -> Self:
        import faiss

        tokens, width = vectors.values.shape
        count = _cluster_count(tokens)
        drawn = permutation(key_of(_SAMPLE_SEED), tokens)[: count * _SAMPLES_PER_CLUSTER]
        means = faiss.Kmeans(width, count, niter=6, seed=0, spherical=True, min_points_per_centroid=1)
        means.train(_directions(vectors.values[np.sort(drawn)])[0].numpy())
        centroids = torch.from_numpy(np.asarray(means.centroids))
        nearest, norms, cosines = torch.empty(tokens, dtype=torch.int32), torch.empty(tokens), torch.empty(tokens)
        for block in slices(tokens, _ASSIGNED_AT_ONCE):
            directions, norms[block] = _directions(vectors.values[block])
            cosines[block], nearest[block] = (directions @ centroids.T).max(1)
        missed = norms.square() * (1 - cosines.square()).clamp(min=0)
        spreads = TokenVectors.of(missed, vectors.lengths).sum_by_text(missed).sqrt()
        return cls(centroids.numpy(), nearest.numpy(), norms.numpy(), spreads.numpy(), vectors.bounds)

    def save(self, folder: Path) -> None:
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))

    @classmethod
    def open(cls, folder: Path, vectors: Ragged) -> Self:
        centroids, nearest, norms, spreads = (mapped(folder / f"{name}.npy") for name in _ARRAYS)
        tokens, width = vectors.values.shape
        if (
            not is_array_of(centroids, np.float32, _cluster_count(tokens), width)
            or not (is_array_of(nearest, np.int32, tokens) and is_array_of(norms, np.float32, tokens))
            or not is_array_of(spreads, np.float32, len(vectors))
            or not all(np.isfinite(array).all() for array in (centroids, norms, spreads))
            or not 0 <= nearest.min() <= nearest.max() < len(centroids)
        ):
            raise ValueError("its clusters do not match its texts")
        return cls(centroids, nearest, norms, spreads, vectors.bounds)

    @cached_property
    def _centres(self) -> TokenVectors:
        """Each as a candidate of one token."""
        return TokenVectors.of(torch.from_numpy(self.centroids), np.ones(len(self.centroids), np.int64))

    def _estimates(self, scoring: Dual, contexts: ContextVectors) -> Tensor:
        """[contexts, candidates], on the CPU."""
        by_cluster = scoring.scores(contexts, self._centres.to(contexts.vectors.device)).T.cpu().contiguous()
        nearest, starts, norms = map(torch.from_numpy, (self.nearest, self.bounds[:-1], self.norms))
        sums = functional.embedding_bag(nearest, by_cluster, starts, mode="sum", per_sample_weights=norms).T
        scales: Tensor = contexts.vectors[:, 0].norm(dim=1, keepdim=True).cpu()
        return sums + _OPTIMISM * scales * torch.from_numpy(self.spreads)

    def search(
        self, scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int, fraction: float
    ) -> Best:
        """`fraction` of the candidates is scored exactly."""
        count = max(_FEWEST_PROPOSALS, 4 * top, math.ceil(fraction * len(candidates)))
        if count >= len(candidates):
            return exact_search(scoring, contexts, candidates, top)
        found = []
        for group in map(contexts.take, slices(len(contexts.vectors), max(1, _ESTIMATES_AT_ONCE // len(candidates)))):
            for context, estimates in zip(group.separate(), self._estimates(scoring, group).numpy(), strict=True):
                rows = np.sort(estimates.argpartition(-count)[-count:])
                found.append(best_among(scoring, context, candidates, rows, top))
        return Best.joined(found)
