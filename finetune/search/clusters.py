"""Approximate search: for each context vector, faiss proposes candidates from clusters of compressed vectors.

Scoring whole clusters by their centres would be simpler, but misses the candidates that match on one rare word.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.vectors import CandidateVectors
from finetune.ragged import Ragged, mapped_as, slices
from polyenc_core.arrays import Ints
from polyenc_core.draws import key_of, permutation

DEFAULT_SEARCH_SHARE = 0.2
# Below this many candidates, an exact search is as quick.
_FEWEST_CANDIDATES = 5000
_FEWEST_PROPOSALS = 1000
_SAMPLES_PER_CLUSTER, _SAMPLE_SEED = 64, 0
_ENCODED_AT_ONCE = 65_536
# Each two dimensions become one of 16 points, which faiss looks up with vector instructions.
_BITS = 4


def _parts(width: int) -> int:
    return width if width % 2 else width // 2


@dataclass(frozen=True)
class Clusters:
    """Kept as plain arrays, since faiss trusts the files that it reads."""

    centroids: NDArray[Any]  # [clusters, width]
    codebook: NDArray[Any]  # [16 * width]
    codes: NDArray[Any]  # [candidates, bytes]: what each differs from its centroid by.
    members: Ragged

    @classmethod
    def of(cls, candidates: CandidateVectors) -> Self:
        import faiss

        vectors = candidates.rows.numpy()
        count, width = math.isqrt(len(vectors)), vectors.shape[1]
        drawn = np.resize(permutation(key_of(_SAMPLE_SEED), len(vectors)), count * _SAMPLES_PER_CLUSTER)
        sample, means = vectors[np.sort(drawn)], faiss.Kmeans(width, count, niter=10, seed=0)
        means.train(sample)
        centroids, quantizer = np.asarray(means.centroids), faiss.ProductQuantizer(width, _parts(width), _BITS)
        quantizer.cp.min_points_per_centroid = 1
        quantizer.train(sample - centroids[means.index.search(sample, 1)[1][:, 0]])
        nearest, codes = np.empty(len(vectors), np.int64), np.empty((len(vectors), quantizer.code_size), np.uint8)
        for block in slices(len(vectors), _ENCODED_AT_ONCE):
            nearest[block] = means.index.search(vectors[block], 1)[1][:, 0]
            codes[block] = quantizer.compute_codes(vectors[block] - centroids[nearest[block]])
        members = Ragged.of(nearest.argsort(kind="stable"), np.bincount(nearest, minlength=count))
        return cls(centroids, faiss.vector_to_array(quantizer.centroids), codes, members)

    @classmethod
    def open(cls, folder: Path, vectors: CandidateVectors) -> Self:
        """Raises ValueError for arrays that would lead faiss outside them."""
        members, (candidates, width) = Ragged.open(folder, "members"), vectors.rows.shape
        centroids = mapped_as(folder / "centroids.npy", np.float32, math.isqrt(candidates), width)
        codebook = mapped_as(folder / "codebook.npy", np.float32, 2**_BITS * width)
        codes = mapped_as(folder / "codes.npy", np.uint8, candidates, -(-_parts(width) * _BITS // 8))
        if not (
            members.is_whole(len(centroids), np.int64, candidates)
            and np.isfinite(centroids).all()
            and np.isfinite(codebook).all()
            and 0 <= members.values.min() <= members.values.max() < candidates
        ):
            raise ValueError("its clusters do not match its texts")
        return cls(centroids, codebook, codes, members)

    @cached_property
    def _faiss_index(self) -> tuple[Any, ...]:
        """The index, and then what it points into."""
        import faiss

        count, width = self.centroids.shape
        router = faiss.IndexFlatIP(width)
        router.add(self.centroids)
        plain = faiss.IndexIVFPQ(router, width, count, _parts(width), _BITS, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(self.codebook, plain.pq.centroids)
        for cluster in np.flatnonzero(self.members.lengths).tolist():
            rows = self.members[cluster]
            codes = self.codes[rows]
            plain.invlists.add_entries(cluster, len(rows), faiss.swig_ptr(rows), faiss.swig_ptr(codes))
        plain.is_trained, plain.ntotal = True, len(self.codes)
        return faiss.IndexIVFPQFastScan(plain), plain, router

    def _proposals(self, context: Tensor, top: int, fraction: float) -> NDArray[np.int64]:
        import faiss

        probes = faiss.SearchParametersIVF(nprobe=math.ceil(fraction * len(self.centroids)))
        # The more candidates are looked through, the more come within the codes' error of the best.
        each = max(min(len(self.centroids) // 5, probes.nprobe), _FEWEST_PROPOSALS // len(context), 4 * top)
        found = self._faiss_index[0].search(context.cpu().numpy(), min(each, len(self.codes)), params=probes)[1]
        rows = np.sort(found, axis=None)  # Several times quicker than np.unique, at this size.
        return rows[np.diff(rows, prepend=-1) > 0]

    def proposals(
        self, scoring: Dual, contexts: ContextVectors, candidates: CandidateVectors, top: int, fraction: float
    ) -> list[Ints] | None:
        """For each context, the rows to score exactly; None for all. A vector reads this `fraction` of the clusters."""
        if len(candidates) < _FEWEST_CANDIDATES:
            return None
        return [self._proposals(context.vectors[0], top, fraction) for context in contexts.separate()]
