"""Candidates with their vectors, in memory or memory-mapped."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from finetune.formats import INDEX, checksum_mismatch
from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.vectors import CandidateVectors
from finetune.ragged import Ragged, mapped_as, save_arrays
from finetune.search.clusters import Clusters
from finetune.search.confidence import Floats
from finetune.search.lexical import Query
from finetune.search.records import Record, Records, Where
from finetune.search.scoring import Best, exact_search
from finetune.search.terms import Bags
from finetune.search.token_clusters import TokenClusters
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError, first_line, system_reason
from polyenc_core.fingerprints import sha256_of
from polyenc_core.storage import Json, read_whole, staged
from polyenc_core.urls import local_path
from pretrain.model.packing import to_device

VECTORS_FILE = "vectors.npy"
# With token vectors: where each candidate's start.
BOUNDS_FILE = "vectors.bounds.npy"
_FEWEST_LEXICAL_PROPOSALS = 200


def _damaged(folder: object, cause: str) -> UserError:
    return UserError(f"The index {folder} is damaged: {cause}. Make it again with `polyenc index --overwrite`.")


def check_files(folder: Path, thorough: bool) -> None:
    """Their sizes, and if `thorough` their checksums too."""
    if cause := checksum_mismatch(folder, INDEX.read(folder), thorough):
        raise _damaged(folder, cause)


@contextlib.contextmanager
def _private_copy(folder: Path, description: Json) -> Iterator[Path]:
    """A mapped file changes when another program writes into it. A deleted copy cannot, and stays mapped."""
    with tempfile.TemporaryDirectory(prefix="polyenc-index-", ignore_cleanup_errors=True) as tmp_folder:
        try:
            for name in description["checksums"]:
                shutil.copyfile(folder / name, Path(tmp_folder, name))
        except OSError as error:
            raise UserError(
                f"Cannot copy the index {folder} to {tempfile.gettempdir()}: {system_reason(error)}. "
                "Check that it can be read, or set TMPDIR to a folder with room for it."
            ) from None
        if cause := checksum_mismatch(Path(tmp_folder), description):  # A `cp` in progress mixes two indexes.
            raise _damaged(folder, cause)
        yield Path(tmp_folder)


def _clusters_for(vectors: CandidateVectors) -> type[Clusters | TokenClusters]:
    return TokenClusters if vectors.per_token else Clusters


def _open_vectors(folder: Path, count: int, description: Json) -> CandidateVectors:
    if "tokens" not in description:
        return CandidateVectors(
            torch.from_numpy(mapped_as(folder / VECTORS_FILE, np.float32, count, description["width"]))
        )
    stored = Ragged.open(folder, "vectors")
    if not stored.is_whole(count, np.float16, description["tokens"], description["width"]):
        raise ValueError("its texts and vectors do not match")
    return CandidateVectors(torch.from_numpy(stored.values), stored.bounds)


class Index:
    """Made by `Ranker.index` or `polyenc index`, and good only for the model that made it."""

    def __init__(
        self,
        records: Records,
        vectors: CandidateVectors,
        model: str,
        clusters: Clusters | TokenClusters | None,
        name: object,
        bags: Bags | None = None,
    ) -> None:
        """`model` is a fingerprint."""
        self.vectors, self.model, self.name = vectors, model, name
        self.records, self._clusters, self._bags = records, clusters, bags
        self._parts: dict[object, Index] = {}
        self._placed: dict[torch.device, CandidateVectors] = {}

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<Index of {self.contents}, {self.name}>"

    @property
    def candidate_count(self) -> int:
        """Unlike its length, this leaves out passages and stored questions."""
        return self.records.candidate_count

    @property
    def contents(self) -> str:
        records = self.records
        passages = f" in {records.first_question:,} passages" * bool(records.passages)
        questions = f" and {len(self) - records.first_question:,} stored questions" * records.has_questions
        return f"{self.candidate_count:,} candidates{passages}{questions}"

    @property
    def bags(self) -> Bags:
        """Of `Records.documents`. They depend on no model, so one that is fitted again keeps its index."""
        if self._bags is None:
            self._bags = Bags.of(self.records.documents())
        return self._bags

    @classmethod
    def of(cls, records: Records, vectors: CandidateVectors, model: str, approximate: bool) -> Self:
        return cls(records, vectors, model, _clusters_for(vectors).of(vectors) if approximate else None, "in memory")

    @classmethod
    def open(cls, folder: str | Path, *, copy: bool = True) -> Self:
        """Map a verified copy of a stored index into memory. During an update, this gives the old one or the new.

        Without `copy` it opens at once, and its files must not be written into while it is in use.
        """
        path = local_path(folder)
        return read_whole(path, INDEX, lambda: cls._open(path, copy))

    @classmethod
    def _open(cls, folder: Path, copy: bool) -> Self:
        description = INDEX.read(folder)
        if cause := checksum_mismatch(folder, description, thorough=False):
            raise _damaged(folder, cause)
        with _private_copy(folder, description) if copy else contextlib.nullcontext(folder) as files:
            try:
                records = Records.open(files, description)
                vectors = _open_vectors(files, len(records), description)
                clusters = _clusters_for(vectors).open(files, vectors) if description["approximate"] else None
                bags = Bags.open(files, records.candidate_count + 1) if "terms" in description else None
                return cls(records, vectors, description["model"], clusters, folder, bags)
            except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
                raise _damaged(folder, first_line(error)) from None

    def save(self, folder: str | Path) -> None:
        """Store it, instead of any index that is there."""
        with staged(local_path(folder), INDEX) as tmp_folder:
            np.save(tmp_folder / VECTORS_FILE, self.vectors.rows.numpy())
            self.seal(tmp_folder)

    def seal(self, folder: Path) -> None:
        """Add the rest to a folder that holds the vectors."""
        self.records.save(folder)
        self.bags.save(folder)
        description: Json = {"model": self.model, "fields": self.records.fields, "passages": self.records.passages}
        description["terms"] = len(self.bags.counts)
        if self.vectors.bounds is not None:
            np.save(folder / BOUNDS_FILE, self.vectors.bounds)
            description["tokens"] = len(self.vectors.rows)
        if self._clusters is not None:
            save_arrays(self._clusters, folder)
        checksums = {path.name: [path.stat().st_size, sha256_of(path)] for path in sorted(folder.iterdir())}
        shape = {
            "candidates": len(self),
            "width": self.vectors.rows.shape[1],
            "approximate": self._clusters is not None,
        }
        INDEX.seal(folder, {**description, **shape, "checksums": checksums})

    def holds(self, records: Records, approximate: bool) -> bool:
        """Whether indexing these would give the same again."""
        return self.records.equals(records) and approximate == (self._clusters is not None)

    def texts(self) -> list[str]:
        return self.records.texts()

    def record(self, row: int) -> Record:
        try:
            return self.records[row]
        except (ValueError, TypeError, IndexError):
            raise _damaged(self.name, f"text {row} cannot be read") from None

    def where(self, wanted: Where) -> "Index":
        """An exact index of the rows with these fields. The newest stay in memory, up to twice this one's size."""
        if (part := self._parts.get(key := frozenset(wanted.items()))) is None:
            records, rows = self.records.where(wanted)
            part = Index(records, self.vectors.take(rows), self.model, None, self.name)
            parts = {key: part, **self._parts}
            sizes = np.cumsum([1 + len(kept) for kept in parts.values()])
            self._parts = dict(list(parts.items())[: sizes.searchsorted(2 * len(self), "right")])
        return part

    def search(
        self, scoring: Dual, contexts: ContextVectors, top: int, fraction: float = 1, queries: Sequence[Query] = ()
    ) -> Best:
        """The best rows, each with its candidate's lexical score. An approximate index searches this `fraction`."""
        vectors, clusters = self._vectors_for(contexts.vectors.device), self._clusters
        proposals = clusters.proposals(scoring, contexts, vectors, top, fraction) if clusters and fraction < 1 else None
        if proposals is None:
            lexical = (lambda number: self.lexical_scores(queries[number])) if queries else None
            return exact_search(scoring, contexts, vectors, top, lexical)
        found = []
        for number, (context, rows) in enumerate(zip(contexts.separate(), proposals, strict=True)):
            rows = rows if len(rows) >= top else np.arange(len(self))
            if queries:
                effort = math.ceil(fraction * len(self))
                best = queries[number].proposals(self.bags, max(4 * top, _FEWEST_LEXICAL_PROPOSALS), effort)
                rows = np.union1d(rows, self.records.by_answer.take(best).values)
            found.append(self._best_among(scoring, context, rows, top, queries[number] if queries else None))
        return Best.joined(found)

    def _best_among(self, scoring: Dual, context: ContextVectors, rows: Ints, top: int, query: Query | None) -> Best:
        vectors = self._vectors_for(context.vectors.device).take(rows)
        best = exact_search(
            scoring, context, vectors, top, (lambda _: self.lexical_scores(query, rows)) if query else None
        )
        return Best(best.scores, to_device(rows, best.rows.device)[best.rows])

    def lexical_scores(self, query: Query, rows: Ints | None = None) -> Floats:
        """For these rows, or all, that of their candidate."""
        return query.scores(self.bags, self.records.answers if rows is None else self.records.answers[rows])

    def _vectors_for(self, device: torch.device) -> CandidateVectors:
        """On a GPU if they leave it half of its free memory. Otherwise a search sends them in blocks."""
        if device not in self._placed:
            vectors = self.vectors
            if device.type == "cuda" and vectors.rows.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
                with contextlib.suppress(torch.OutOfMemoryError):
                    vectors = vectors.to(device)
            self._placed[device] = vectors
        return self._placed[device]
