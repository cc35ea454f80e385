"""The cells of a workbook, as its sheets show them."""

import datetime
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line
from shards.text.capped import read_capped
from shards.text.opening import open_bytes

Grid = list[list[Any]]
_NAMED_CELLS = 5


class _Sheet(NamedTuple):
    name: str
    rows: Grid
    # Numbers among texts, whose format could not be read.
    unformatted: list[str]


def _is_typed(cell: object) -> bool:
    return not isinstance(cell, str)


def _shown(value: Any, number_format: str) -> Any:
    """Except where the value says more: turns are ordered by their timestamps, and 03/04/25 is either of two days."""
    from xlfmt import format_value

    if isinstance(value, datetime.datetime) or re.search(r"(?i)^general$|^@$|0E[+-]", number_format):
        return value
    if isinstance(value, datetime.date) and not re.search("(?i)(?=.*mmm).*y", number_format):
        return value
    return str(format_value(value, number_format)).strip()


def _apply_formats(rows: Grid, content: bytes, name: str) -> None:
    """calamine reads every kind of workbook, and quickly, but gives no formats."""
    import openpyxl

    sheet = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)[name]
    for row, cells in zip(rows, sheet.iter_rows(max_row=len(rows), max_col=len(rows[0])), strict=False):
        for column, (value, cell) in enumerate(zip(row, cells, strict=True)):
            if _is_typed(value):
                row[column] = _shown(value, cell.number_format or "General")


def _numbers_among_texts(rows: Grid) -> list[str]:
    from openpyxl.utils import get_column_letter

    names = []
    for column, cells in enumerate(zip(*rows, strict=True), 1):
        typed = [number for number, cell in enumerate(cells, 1) if _is_typed(cell)]
        if sum(bool(cell) and not _is_typed(cell) for cell in cells) > 1:  # One is the header.
            names += [f"{get_column_letter(column)}{number}" for number in typed]
    return names


def _fill_merged(rows: Grid, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A merged cell belongs to each row that it spans. Not to each column: a heading is no question and answer."""
    has_own = [row.count("") < len(row) for row in rows]
    for (top, left), (bottom, _) in ranges:
        for number in range(top + 1, min(bottom + 1, len(rows))):
            if has_own[number] and left < len(rows[top]):
                rows[number][left] = rows[top][left]


def _sheets_in(path: Path) -> Iterator[_Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    with open_bytes(path) as file:
        content = file.read()
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    except CalamineError as error:
        raise UserError(
            f"{path} is no spreadsheet that can be read ({first_line(error)}). If it is a zip archive, unpack it first."
        ) from None
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name)
        rows: Grid = [
            [str(cell).upper() if isinstance(cell, bool) else cell for cell in row]
            for row in sheet.to_python(skip_empty_area=False)
        ]
        unformatted = []
        if any(_is_typed(cell) for row in rows for cell in row):
            try:
                _apply_formats(rows, content, name)
            except Exception:  # It is no .xlsx, or one that only calamine accepts.
                unformatted = _numbers_among_texts(rows)
        _fill_merged(rows, sheet.merged_cell_ranges or [])
        yield _Sheet(name, rows, unformatted)


@functools.lru_cache(maxsize=1)
def _read(path: Path, *version: int) -> list[_Sheet]:
    """Each reader looks at a file before one reads it."""
    import openpyxl  # noqa: F401  (Before the fork, so that it is loaded only once.)

    cure = "Delete any stray cells far from the table, or save the sheet again as CSV."
    sheets = list(read_capped(_sheets_in, path, cure, cure))
    for sheet in sheets:
        if cells := sheet.unformatted:
            more = f" and {len(cells) - _NAMED_CELLS:,} more" if len(cells) > _NAMED_CELLS else ""
            warn(
                f"In the sheet '{sheet.name}' of {path}, numbers lose their format, so that 15% reads as 0.15: "
                f"{', '.join(cells[:_NAMED_CELLS])}{more}. Save the workbook as .xlsx, or the sheet as CSV."
            )
    return sheets


def read_sheets(path: Path) -> Iterator[tuple[str, Grid]]:
    """Each sheet's name and rows."""
    found = path.stat()
    return ((sheet.name, sheet.rows) for sheet in _read(path, found.st_ino, found.st_size, found.st_mtime_ns))
