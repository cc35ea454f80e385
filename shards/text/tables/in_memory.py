"""Data that a program holds in memory, saved as JSON Lines so that the same readers and checks apply as to a file."""

import ctypes
import datetime
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from polyenc_core.errors import UserError, writing
from shards.text.read_stats import BadRecord
from shards.text.tables.lists import spelled_list

_KINDS = "a path, a list of dicts, a pandas frame or a `datasets` object"


def _plain(value: object) -> object:
    """A cell in JSON's types."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | np.datetime64 | Decimal | UUID):
        return str(value)
    if hasattr(value, "tolist"):  # Arrays, tensors and their numbers.
        return _plain(value.tolist())
    raise BadRecord(f"it holds a {type(value).__name__}, which is no text, number or list")


def _with_lists_read(cells: list[object]) -> list[object]:
    """`pandas.read_csv` leaves a column of lists as their text, which polyenc reads as lists in the CSV itself."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    if not texts or any(spelled_list(text) is None for text in texts):
        return cells
    return [spelled_list(cell) if isinstance(cell, str) else cell for cell in cells]


def _frame_rows(frame: Any) -> Iterator[dict[str, object]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # As after set_index("id").
    names = list(frame.columns)
    # pandas numbers unnamed columns from 0, and `columns` from 1.
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise BadRecord('each column needs a unique name, as in frame.columns = ["context", "response"]')
    columns = [_with_lists_read(frame[name].tolist()) for name in names]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _rows(data: Any) -> Iterable[object]:
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _frame_rows(data)
    if isinstance(data, Mapping) and all(isinstance(text, str) for text in data.values()):
        return ({"id": name, "text": text} for name, text in data.items())
    if isinstance(data, Mapping):
        raise BadRecord("it is a dict of columns or splits. Give one split, or pandas.DataFrame(columns)")
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise BadRecord(f"it is a {type(data).__name__}. Give {_KINDS}")
    return ({"text": row} if isinstance(row, str) else row for row in data)


def _lines(data: object, name: str) -> Iterator[str]:
    """JSON in ASCII, so that an encoding which is given for another input does no harm here."""
    number = 0
    try:
        for row in _rows(data):
            number += 1
            if not isinstance(row, Mapping):
                raise BadRecord(f'it is a {type(row).__name__}. Make each row a dict, such as {{"context": ...}}')
            yield json.dumps(_plain(row)) + "\n"
    except BadRecord as error:
        raise UserError(f"Cannot read {f'row {number} of ' if number else ''}{name}: {error}.") from None
    if not number:
        raise UserError(f"{name} has no rows.")


def _splits(data: Mapping[object, object], name: str) -> Iterator[str]:
    """{"train": [...], "test": [...]}, from which each command takes the split that it needs."""
    yield "{\n"
    for position, (split, rows) in enumerate(data.items()):
        yield f"{',' if position else ''}{json.dumps(str(split))}: [\n"
        yield from (f",{line}" if number else line for number, line in enumerate(_lines(rows, f"{name}['{split}']")))
        yield "]\n"
    yield "}\n"


def is_dataset_dict(data: object) -> bool:
    return isinstance(data, Mapping) and hasattr(data, "column_names")


def _link_to_memory(path: Path, lifetime: ExitStack) -> None:
    """What is written to `path` then reaches no file system, and is gone even if this process is killed."""
    # conda's Python has no os.memfd_create. 1 is MFD_CLOEXEC.
    descriptor = ctypes.CDLL(None).memfd_create(path.name.encode(), 1) if sys.platform == "linux" else -1
    if descriptor < 0:
        raise UserError(f"This system cannot keep {path.stem} off the disk until it is redacted. Give it as a path.")
    lifetime.callback(os.close, descriptor)
    path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


def save_rows(data: Any, folder: Path, name: str, in_memory: ExitStack | None = None) -> Path:
    """A file in `folder`, or a link there to memory that lasts until `in_memory` closes.

    The same data gives the same bytes, so that a run knows it again.
    """
    path, lines = (f"{name}.json", _splits) if is_dataset_dict(data) else (f"{name}.jsonl", _lines)
    if in_memory:
        _link_to_memory(folder / path, in_memory)
    with writing(folder / path), (folder / path).open("w", encoding="ascii") as file:
        file.writelines(lines(data, name))
    return folder / path
