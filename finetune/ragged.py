"""Rows of different lengths in two flat arrays, which can be memory-mapped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, derive, key_of
from shards.blocks import concatenated_ranges


def mapped(path: Path) -> NDArray[Any]:
    """Copy-on-write, because torch wants to be able to write; as a plain array, because those index faster."""
    return np.asarray(np.load(path, mmap_mode="c", allow_pickle=False))


def mapped_as(path: Path, dtype: type, *shape: int) -> NDArray[Any]:
    if (array := mapped(path)).dtype != dtype or array.shape != shape:
        raise ValueError(f"{path.name} and its texts do not match")
    return array


def save_arrays(holder: Any, folder: Path) -> None:
    """Each field of a dataclass, under its name."""
    for part in fields(holder):
        if isinstance(value := getattr(holder, part.name), Ragged):
            value.save(folder, part.name)
        else:
            np.save(folder / f"{part.name}.npy", value)


def slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


@dataclass(frozen=True)
class Ragged:
    values: NDArray[Any]
    bounds: Ints  # [rows + 1]

    @classmethod
    def of(cls, values: NDArray[Any], lengths: Ints | Sequence[int]) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def from_rows(cls, rows: Sequence[Any]) -> Self:
        return cls.of(np.concatenate([np.zeros(0, np.int64), *rows]).astype(np.int64), [len(row) for row in rows])

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> Self:
        return cls.of(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int | np.integer[Any]) -> NDArray[Any]:
        return self.values[self.bounds[row] : self.bounds[row + 1]]

    @property
    def lengths(self) -> Ints:
        return np.diff(self.bounds)

    @property
    def row_of_value(self) -> Ints:
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def position_of_value(self) -> Ints:
        return np.arange(len(self.values)) - np.repeat(self.bounds[:-1], self.lengths)

    def take(self, rows: Ints, first: int | None = None, last: int | None = None) -> "Ragged":
        """These rows, or only the `first` or `last` values of each."""
        starts, ends = self.bounds[rows], self.bounds[rows + 1]
        lengths = np.minimum(ends - starts, first or last or len(self.values))
        return Ragged.of(self.values[concatenated_ranges(ends - lengths if last else starts, lengths)], lengths)

    def where(self, kept: NDArray[np.bool_]) -> "Ragged":
        """The same rows, with only the values that are `kept`."""
        return Ragged(self.values[kept], np.concatenate([[0], kept.cumsum()])[self.bounds])

    def hashes(self) -> Keys:
        """64 bits for each row, equal where the rows are."""
        mixed = derive(derive(key_of(0), self.values), self.position_of_value)
        sums = np.concatenate([np.zeros(1, np.uint64), mixed.cumsum(dtype=np.uint64)])
        return np.diff(sums[self.bounds])

    def is_whole(self, rows: int, dtype: type, *shape: int) -> bool:
        """Whether it has so many rows, which divide up values of this type and shape."""
        found: object = self.values.dtype, self.values.shape, self.bounds.dtype, self.bounds.shape
        is_shaped = found == (dtype, shape, np.int64, (rows + 1,))
        return is_shaped and (self.bounds[0], self.bounds[-1]) == (0, shape[0]) and bool(self.lengths.min() >= 0)

    def save(self, folder: Path, name: str) -> None:
        np.save(folder / f"{name}.npy", self.values)
        np.save(folder / f"{name}.bounds.npy", self.bounds)

    @classmethod
    def open(cls, folder: Path, name: str) -> Self:
        return cls(mapped(folder / f"{name}.npy"), mapped(folder / f"{name}.bounds.npy"))


def side_by_side(parts: Sequence[Ragged | list[int]], rows: int) -> Ragged:
    """Each row is the parts' rows, one after the other. A list stands in every row."""
    pieces = [
        part if isinstance(part, Ragged) else Ragged.of(np.tile(np.array(part, np.int32), rows), [len(part)] * rows)
        for part in parts
    ]
    order = np.arange(len(pieces) * rows).reshape(len(pieces), rows).T.ravel()
    interleaved = Ragged.joined(pieces).take(order)
    return Ragged(interleaved.values, interleaved.bounds[:: len(pieces)])
