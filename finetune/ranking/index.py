"""Candidates with their vectors, in memory or memory-mapped."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import orjson
import torch
from numpy.typing import NDArray

from finetune.formats import INDEX
from finetune.ragged import Ragged, mapped
from finetune.ranking.clusters import Clusters
from finetune.ranking.heads.head import ContextVectors, Dual
from finetune.ranking.search import Best, exact_search
from finetune.ranking.sheet import IndexedSheet
from finetune.ranking.texts import Id
from finetune.ranking.token_clusters import TokenClusters
from finetune.ranking.vectors import CandidateVectors, HostVectors, from_host, is_array_of
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import Json, is_plain_name, read_whole, sha256_of, staged
from polyenc_core.urls import local_path

VECTORS_FILE = "vectors.npy"
# With token vectors: where each candidate's start.
BOUNDS_FILE = "vectors.bounds.npy"


def _records_of(candidates: Mapping[Id, str]) -> Ragged:
    records = [orjson.dumps([name, text]) for name, text in candidates.items()]
    return Ragged.of(np.frombuffer(b"".join(records), np.uint8), list(map(len, records)))


def _damaged(folder: object, cause: str) -> UserError:
    return UserError(f"The index {folder} is damaged: {cause}. Make it again with `polyenc index --overwrite`.")


def check_files(folder: Path, thorough: bool) -> None:
    """Sizes are checked whenever an index opens. Checksums would take as long as reading it all."""
    try:
        for name, (size, checksum) in INDEX.read(folder)["checksums"].items():
            if not is_plain_name(name) or (folder / name).stat().st_size != size:
                raise _damaged(folder, f"{name} has the wrong size")
            if thorough and sha256_of(folder / name) != checksum:
                raise _damaged(folder, f"{name} does not match its checksum")
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(folder, first_line(error)) from None


def clusters_of(vectors: HostVectors) -> Clusters | TokenClusters:
    return TokenClusters.of(vectors) if isinstance(vectors, Ragged) else Clusters.of(vectors)


def _open_text_vectors(folder: Path, count: int, description: Json) -> tuple[HostVectors | None, Clusters | None]:
    vectors = mapped(folder / VECTORS_FILE)
    if not is_array_of(vectors, np.float32, count, description["width"]):
        raise ValueError("its texts and vectors do not match")
    clusters = Clusters.open(folder, *vectors.shape) if description["approximate"] else None
    return vectors if vectors.size else None, clusters


def _open_token_vectors(folder: Path, count: int, description: Json) -> tuple[Ragged, TokenClusters | None]:
    vectors = Ragged(mapped(folder / VECTORS_FILE), mapped(folder / BOUNDS_FILE))
    values, bounds = vectors.values, vectors.bounds
    if (
        not is_array_of(values, np.float16, description["tokens"], description["width"])
        or not is_array_of(bounds, np.int64, count + 1)
        or (bounds[0], bounds[-1]) != (0, len(values))
        or (bounds[1:] < bounds[:-1]).any()
    ):
        raise ValueError("its texts and vectors do not match")
    return vectors, TokenClusters.open(folder, vectors) if description["approximate"] else None


class Index:
    """Made by `Ranker.index` or `polyenc index`, and good only for the model that made it."""

    def __init__(
        self,
        records: Ragged,
        vectors: HostVectors | None,
        model: str,
        clusters: Clusters | TokenClusters | None,
        name: object,
    ) -> None:
        """A record is the JSON of an id and a text. `model` is a fingerprint. A cross-encoder has no `vectors`."""
        self.vectors, self.model, self.name = vectors, model, name
        self._records, self._clusters = records, clusters
        self._placed: dict[torch.device, CandidateVectors] = {}

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return f"<Index of {self.contents}, {self.name}>"

    @property
    def candidate_count(self) -> int:
        """Unlike its length, this leaves out a sheet's stored questions."""
        return self.sheet.answers if self.sheet else len(self)

    @property
    def contents(self) -> str:
        questions = len(self) - self.candidate_count
        return f"{self.candidate_count:,} candidates" + (f" and {questions:,} stored questions" if questions else "")

    @classmethod
    def of(cls, candidates: Mapping[Id, str], vectors: HostVectors | None, model: str, approximate: bool) -> Self:
        clusters = clusters_of(vectors) if approximate and vectors is not None else None
        return cls(_records_of(candidates), vectors, model, clusters, "in memory")

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Map a stored index into memory. During an update, this gives the old one or the new."""
        path = local_path(folder)
        return read_whole(path, INDEX, lambda: cls._open(path))

    @classmethod
    def _open(cls, folder: Path) -> Self:
        check_files(folder, thorough=False)
        description = INDEX.read(folder)
        try:
            if not len(records := Ragged.open(folder, "records")):
                raise ValueError("it has no texts")
            open_vectors = _open_token_vectors if "tokens" in description else _open_text_vectors
            vectors, clusters = open_vectors(folder, len(records), description)
            return cls(records, vectors, description["model"], clusters, folder)
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise _damaged(folder, first_line(error)) from None

    @property
    def _rows(self) -> NDArray[Any]:
        """What the file of vectors holds."""
        if self.vectors is None:
            return np.zeros((len(self), 0), "<f4")
        return self.vectors.values if isinstance(self.vectors, Ragged) else self.vectors

    def save(self, folder: str | Path) -> None:
        """Store it, instead of any index that is there."""
        with staged(local_path(folder), INDEX) as aside:
            np.save(aside / VECTORS_FILE, self._rows)
            self.seal(aside)

    def seal(self, folder: Path) -> None:
        """Add the rest to a folder that holds the vectors."""
        self._records.save(folder, "records")
        kind = {} if self.sheet else {"format_version": 1}  # Only questions and token vectors need version 2.
        if isinstance(self.vectors, Ragged):
            np.save(folder / BOUNDS_FILE, self.vectors.bounds)
            kind = {"tokens": len(self._rows)}
        if self._clusters is not None:
            self._clusters.save(folder)
        checksums = {path.name: [path.stat().st_size, sha256_of(path)] for path in sorted(folder.iterdir())}
        shape = {"candidates": len(self), "width": self._rows.shape[1], "approximate": self._clusters is not None}
        INDEX.seal(folder, {"model": self.model, **kind, **shape, "checksums": checksums})

    def holds(self, candidates: Mapping[Id, str], approximate: bool) -> bool:
        """Whether indexing these would give the same again."""
        same = np.array_equal(self._records.values, _records_of(candidates).values)
        return same and approximate == (self._clusters is not None)

    def texts(self) -> list[str]:
        return [self.candidate(row)[1] for row in range(len(self))]

    def candidate(self, row: int) -> tuple[Id, str]:
        try:
            name, text = orjson.loads(self._records[row].tobytes())
        except (ValueError, TypeError, IndexError):
            raise _damaged(self.name, f"candidate {row} cannot be read") from None
        return name, str(text)

    @cached_property
    def sheet(self) -> IndexedSheet | None:
        """None unless it stores questions, which come last."""
        if not isinstance(self.candidate(len(self) - 1)[0], list):
            return None
        try:
            return IndexedSheet.of([self.candidate(row)[0] for row in range(len(self))])
        except (ValueError, TypeError, IndexError) as error:
            raise _damaged(self.name, first_line(error)) from None

    def question(self, row: int) -> tuple[str, dict[str, str]]:
        """A stored question, and the other columns of its row."""
        name, text = cast(tuple[list[Any], str], self.candidate(row))
        try:
            return text, dict(orjson.loads(name[2]))
        except (ValueError, TypeError, IndexError):
            raise _damaged(self.name, f"question {row} cannot be read") from None

    def search(self, scoring: Dual, contexts: ContextVectors, top: int, fraction: float = 1) -> Best:
        """If the index is approximate, `fraction` says how much of it is searched."""
        vectors = self._vectors_for(contexts.vectors.device)
        if self._clusters is None or fraction == 1:
            return exact_search(scoring, contexts, vectors, top)
        return self._clusters.search(scoring, contexts, vectors, top, fraction)

    def _vectors_for(self, device: torch.device) -> CandidateVectors:
        """On a GPU if they leave it half of its free memory. Otherwise a search sends them in blocks."""
        if self.vectors is None:
            raise _damaged(self.name, "it has no vectors")
        if device not in self._placed:
            vectors = from_host(self.vectors)
            if device.type == "cuda" and vectors.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
                with contextlib.suppress(torch.OutOfMemoryError):
                    vectors = vectors.to(device)
            self._placed[device] = vectors
        return self._placed[device]
