"""The columns and rows of Parquet and of Arrow: a stream, as the datasets library saves it, or Feather."""

import importlib
import itertools
from collections.abc import Iterator
from typing import Any

from shards.text.files.capped import read_capped
from shards.text.files.inputs import InputFile
from shards.text.files.opening import open_bytes

_BATCH_ROWS = 64
_IF_TOO_LARGE = {
    "parquet": "Leave out its longest texts, or save it as JSON Lines.",
    "arrow": "Save it as Parquet or JSON Lines.",
}


def _names_and_batches(source: InputFile) -> Iterator[list[Any]]:
    import pyarrow.parquet

    pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # Arrow's default reserves more addresses than the cap.
    with open_bytes(source.path) as file:
        if source.container == "parquet":
            # With a buffer, a row group of any size is read page by page.
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield reader.schema_arrow.names
            yield from (batch.to_pylist() for batch in reader.iter_batches(_BATCH_ROWS, use_threads=False))
            return
        is_stream, options = not source.head.startswith(b"ARROW1"), pyarrow.ipc.IpcReadOptions(use_threads=False)
        reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file, options=options)
        yield reader.schema.names
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # Arrow trusts a file's offsets.
            yield from (batch.slice(start, _BATCH_ROWS).to_pylist() for start in range(0, len(batch), _BATCH_ROWS))


def _read(source: InputFile) -> Iterator[list[Any]]:
    importlib.import_module("pyarrow.parquet")  # Before the fork, so that it is loaded only once.
    cures = "Download or copy it again.", _IF_TOO_LARGE[source.container]
    return read_capped(_names_and_batches(source), source.path, *cures)


def column_names(source: InputFile) -> list[str]:
    return next(_read(source))


def columnar_rows(source: InputFile) -> Iterator[dict[str, Any]]:
    return itertools.chain.from_iterable(itertools.islice(_read(source), 1, None))
