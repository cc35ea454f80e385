"""Candidates with their vectors, in memory or memory-mapped."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from finetune.formats import INDEX
from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.texts import Id
from finetune.model.vectors import CandidateVectors, HostVectors, from_host, is_array_of
from finetune.ragged import Ragged, mapped
from finetune.search.clusters import Clusters
from finetune.search.exact import Best, exact_search
from finetune.search.records import Record, Records
from finetune.search.token_clusters import TokenClusters
from polyenc_core.errors import UserError, first_line, system_reason
from polyenc_core.storage import Json, is_plain_name, read_whole, sha256_of, staged
from polyenc_core.urls import local_path

VECTORS_FILE = "vectors.npy"
# With token vectors: where each candidate's start.
BOUNDS_FILE = "vectors.bounds.npy"


def _damaged(folder: object, cause: str) -> UserError:
    return UserError(f"The index {folder} is damaged: {cause}. Make it again with `polyenc index --overwrite`.")


def _checked_files(folder: Path, description: Json, thorough: bool, index_name: object) -> list[str]:
    try:
        for name, (size, checksum) in description["checksums"].items():
            if not is_plain_name(name) or (folder / name).stat().st_size != size:
                raise _damaged(index_name, f"{name} has the wrong size")
            if thorough and sha256_of(folder / name) != checksum:
                raise _damaged(index_name, f"{name} does not match its checksum")
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(index_name, first_line(error)) from None
    return list(description["checksums"])


def check_files(folder: Path, thorough: bool) -> None:
    """Their sizes, and if `thorough` their checksums too."""
    _checked_files(folder, INDEX.read(folder), thorough, folder)


@contextlib.contextmanager
def _private_copy(folder: Path, description: Json, names: list[str]) -> Iterator[Path]:
    """A mapped file changes when another program writes into it. A deleted copy cannot, and stays mapped."""
    with tempfile.TemporaryDirectory(prefix="polyenc-index-", ignore_cleanup_errors=True) as tmp_folder:
        try:
            for name in names:
                shutil.copyfile(folder / name, Path(tmp_folder, name))
        except OSError as error:
            raise UserError(
                f"Cannot copy the index {folder} to {tempfile.gettempdir()}: {system_reason(error)}. "
                "Check that it can be read, or set TMPDIR to a folder with room for it."
            ) from None
        _checked_files(Path(tmp_folder), description, True, folder)  # A `cp` in progress mixes two indexes.
        yield Path(tmp_folder)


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
        records: Records,
        vectors: HostVectors | None,
        model: str,
        clusters: Clusters | TokenClusters | None,
        name: object,
    ) -> None:
        """`model` is a fingerprint. A cross-encoder has no `vectors`."""
        self.vectors, self.model, self.name = vectors, model, name
        self.records, self._clusters = records, clusters
        self._placed: dict[torch.device, CandidateVectors] = {}

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<Index of {self.contents}, {self.name}>"

    @property
    def candidate_count(self) -> int:
        """Unlike its length, this leaves out a sheet's stored questions."""
        return self.records.candidate_count

    @property
    def contents(self) -> str:
        questions = len(self) - self.candidate_count
        return f"{self.candidate_count:,} candidates" + (f" and {questions:,} stored questions" if questions else "")

    @classmethod
    def of(cls, texts: Records | Mapping[Id, str], vectors: HostVectors | None, model: str, approximate: bool) -> Self:
        clusters = clusters_of(vectors) if approximate and vectors is not None else None
        return cls(texts if isinstance(texts, Records) else Records.plain(texts), vectors, model, clusters, "in memory")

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
        names = _checked_files(folder, description, False, folder)
        open_vectors = _open_token_vectors if "tokens" in description else _open_text_vectors
        with _private_copy(folder, description, names) if copy else contextlib.nullcontext(folder) as files:
            try:
                records = Records.open(files, description)
                vectors, clusters = open_vectors(files, len(records), description)
                return cls(records, vectors, description["model"], clusters, folder)
            except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
                raise _damaged(folder, first_line(error)) from None

    @property
    def _rows(self) -> NDArray[Any]:
        """What the file of vectors holds."""
        if self.vectors is None:
            return np.zeros((len(self), 0), "<f4")
        return self.vectors.values if isinstance(self.vectors, Ragged) else self.vectors

    def save(self, folder: str | Path) -> None:
        """Store it, instead of any index that is there."""
        with staged(local_path(folder), INDEX) as tmp_folder:
            np.save(tmp_folder / VECTORS_FILE, self._rows)
            self.seal(tmp_folder)

    def seal(self, folder: Path) -> None:
        """Add the rest to a folder that holds the vectors."""
        self.records.save(folder)
        description: Json = {"model": self.model, "fields": self.records.fields}
        if isinstance(self.vectors, Ragged):
            np.save(folder / BOUNDS_FILE, self.vectors.bounds)
            description["tokens"] = len(self._rows)
        if self._clusters is not None:
            self._clusters.save(folder)
        checksums = {path.name: [path.stat().st_size, sha256_of(path)] for path in sorted(folder.iterdir())}
        shape = {"candidates": len(self), "width": self._rows.shape[1], "approximate": self._clusters is not None}
        INDEX.seal(folder, {**description, **shape, "checksums": checksums})

    def holds(self, records: Records, approximate: bool) -> bool:
        """Whether indexing these would give the same again."""
        return self.records.equals(records) and approximate == (self._clusters is not None)

    def texts(self) -> list[str]:
        return self.records.texts()

    def record(self, row: int) -> Record:
        try:
            return Record.parse(self.records.rows[row].tobytes())
        except (ValueError, TypeError, IndexError):
            raise _damaged(self.name, f"text {row} cannot be read") from None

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
