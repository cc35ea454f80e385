"""The columns and rows of a Parquet file."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shards.text.files.capped import read_capped
from shards.text.files.opening import open_bytes

_BATCH_ROWS = 64


def _read(path: Path, parts: Callable[[Any], Iterator[list[Any]]]) -> Iterator[Any]:
    parquet = importlib.import_module("pyarrow.parquet")  # Before the fork, so that it is loaded only once.

    def read(path: Path) -> Iterator[list[Any]]:
        import pyarrow

        pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # Arrow's own reserves more addresses than the cap.
        with open_bytes(path) as file:
            # With a buffer, a row group of any size is read page by page.
            yield from parts(parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False))

    if_unreadable = "Download or copy it again."
    if_too_large = "Leave out its longest texts, or save it as JSON Lines."
    return (item for part in read_capped(read, path, if_unreadable, if_too_large) for item in part)


def parquet_columns(path: Path) -> list[str]:
    return list(_read(path, lambda file: iter([file.schema_arrow.names])))


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    return _read(path, lambda file: (batch.to_pylist() for batch in file.iter_batches(_BATCH_ROWS, use_threads=False)))
