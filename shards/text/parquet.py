"""The columns and rows of a Parquet file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError, first_line
from shards.text.opening import MAX_RECORD_SIZE, open_bytes, too_large


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with open_bytes(path) as file:
            yield parquet.ParquetFile(file)
    except UserError:
        raise
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Download or copy it again.") from None


def parquet_columns(path: Path) -> list[str]:
    with _open(path) as file:
        return list(file.schema_arrow.names)


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    with _open(path) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            # Only a group's size is known before it is unpacked.
            row_size = 1 + group.total_byte_size // max(1, group.num_rows)
            if row_size > MAX_RECORD_SIZE:
                raise too_large(f"A row of {path}")
            count = min(256, MAX_RECORD_SIZE // max(1, row_size))
            for batch in file.iter_batches(count, row_groups=[index], use_threads=False):
                yield from batch.to_pylist()
