"""Candidates with their vectors, in memory or memory-mapped."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.formats import INDEX
from finetune.ragged import Ragged, mapped
from finetune.ranking.clusters import Clusters
from finetune.ranking.heads.head import ContextVectors, Dual
from finetune.ranking.search import Best, exact_search
from finetune.ranking.texts import Id
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import is_plain_name, read_whole, sha256_of, staged
from polyenc_core.urls import local_path

VECTORS_FILE = "vectors.npy"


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


class Index:
    """Made by `Ranker.index` or `polyenc index`, and good only for the model that made it."""

    def __init__(
        self, records: Ragged, vectors: NDArray[Any] | None, model: str, clusters: Clusters | None, name: object
    ) -> None:
        """A record is the JSON of an id and a text. `model` is a fingerprint. A cross-encoder has no `vectors`."""
        self.vectors, self.model, self.name = vectors, model, name
        self._records, self._clusters = records, clusters
        self._placed: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} candidates, {self.name}>"

    @classmethod
    def of(cls, candidates: Mapping[Id, str], vectors: NDArray[Any] | None, model: str, approximate: bool) -> Self:
        clusters = Clusters.of(vectors) if approximate and vectors is not None else None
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
            records, vectors = Ragged.open(folder, "records"), mapped(folder / VECTORS_FILE)
            if vectors.dtype != np.float32 or vectors.shape != (len(records), description["width"]) or not len(records):
                raise ValueError("its texts and vectors do not match")
            clusters = Clusters.open(folder, *vectors.shape) if description["approximate"] else None
            return cls(records, vectors if vectors.size else None, description["model"], clusters, folder)
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise _damaged(folder, first_line(error)) from None

    def save(self, folder: str | Path) -> None:
        """Store it, instead of any index that is there."""
        with staged(local_path(folder), INDEX) as aside:
            np.save(aside / VECTORS_FILE, np.zeros((len(self), 0), "<f4") if self.vectors is None else self.vectors)
            self.seal(aside)

    def seal(self, folder: Path) -> None:
        """Add the rest to a folder that holds the vectors."""
        self._records.save(folder, "records")
        if self._clusters is not None:
            self._clusters.save(folder)
        checksums = {path.name: [path.stat().st_size, sha256_of(path)] for path in sorted(folder.iterdir())}
        width = 0 if self.vectors is None else self.vectors.shape[1]
        shape = {"candidates": len(self), "width": width, "approximate": self._clusters is not None}
        INDEX.seal(folder, {"model": self.model, **shape, "checksums": checksums})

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

    def search(self, scoring: Dual, contexts: ContextVectors, top: int, fraction: float = 1) -> Best:
        """If the index is approximate, each context vector looks through this `fraction` of the clusters."""
        vectors = self._vectors_for(contexts.vectors.device)
        if self._clusters is None or fraction == 1:
            return exact_search(scoring, contexts, vectors, top)
        return Best.joined([self._clusters.search(scoring, own, vectors, top, fraction) for own in contexts.separate()])

    def _vectors_for(self, device: torch.device) -> Tensor:
        """On a GPU if they leave it half of its free memory. Otherwise a search sends them in blocks."""
        if self.vectors is None:
            raise _damaged(self.name, "it has no vectors")
        if device not in self._placed:
            vectors = torch.from_numpy(self.vectors)
            if device.type == "cuda" and vectors.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
                with contextlib.suppress(torch.OutOfMemoryError):
                    vectors = vectors.to(device)
            self._placed[device] = vectors
        return self._placed[device]
