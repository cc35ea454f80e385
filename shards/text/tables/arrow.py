"""The columns and rows of an Arrow file: a stream, as the datasets library saves it, or Feather."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shards.text.files.capped import read_capped
from shards.text.files.opening import open_bytes, read_head

_BATCH_ROWS = 64


def _read(path: Path, parts: Callable[[Any, Iterator[Any]], Iterator[list[Any]]]) -> Iterator[Any]:
    pyarrow = importlib.import_module("pyarrow")  # Before the fork, so that it is loaded only once.
    is_stream = not read_head(path).startswith(b"ARROW1")

    def read(path: Path) -> Iterator[list[Any]]:
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # Arrow's own reserves more addresses than the cap.
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        with open_bytes(path) as file:
            reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file, options=options)
            batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            yield from parts(reader.schema, batches)

    if_unreadable = "It may be cut short or damaged: download or copy it again."
    if_too_large = "Save it as Parquet or JSON Lines."
    return (item for part in read_capped(read, path, if_unreadable, if_too_large) for item in part)


def _rows(_: Any, batches: Iterator[Any]) -> Iterator[list[dict[str, Any]]]:
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets.
        yield from (batch.slice(start, _BATCH_ROWS).to_pylist() for start in range(0, len(batch), _BATCH_ROWS))


def arrow_columns(path: Path) -> list[str]:
    return list(_read(path, lambda schema, _: iter([schema.names])))


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    return _read(path, _rows)
