"""The cells of a workbook, as its sheets show them."""

import datetime
import functools
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError, first_line
from shards.text.files.capped import read_capped
from shards.text.files.opening import open_bytes

Grid = list[list[Any]]


class Unformatted(float):
    """A number whose format could not be read. It may serve as a label, but its text is unknown: 0.15 or 15%."""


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


def _apply_formats(rows: Grid, sheet: Any) -> None:
    for row, cells in zip(rows, sheet.iter_rows(max_row=len(rows), max_col=len(rows[0])), strict=False):
        for column, (value, cell) in enumerate(zip(row, cells, strict=True)):
            if _is_typed(value):
                row[column] = _shown(value, cell.number_format or "General")


def _mark_unformatted(rows: Grid) -> None:
    """A column of whole numbers holds ids or counts, which read well without a format."""
    for column, cells in enumerate(zip(*rows, strict=True)):
        numbers = {index: cell for index, cell in enumerate(cells) if isinstance(cell, int | float)}
        is_among_texts = sum(bool(cell) and not _is_typed(cell) for cell in cells) > len(numbers)
        for index, number in numbers.items():
            if is_among_texts or number % 1:
                rows[index][column] = Unformatted(number)


def _fill_merged(rows: Grid, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A merged cell belongs to each row that it spans. Not to each column: a heading is no question and answer."""
    has_content = [row.count("") < len(row) for row in rows]
    filled_to: dict[int, int] = {}  # Ranges that overlap would take quadratic time.
    for (top, left), (bottom, _) in sorted(ranges):
        for number in range(max(top, filled_to.get(left, 0)) + 1, min(bottom + 1, len(rows))):
            if has_content[number] and left < len(rows[top]):
                rows[number][left] = rows[top][left]
            filled_to[left] = number


def _check_merged_in_ods(path: Path, content: bytes) -> None:
    """calamine gives no merged cells of OpenDocument, so a shared answer would read as one answer and blanks."""
    xml = zipfile.ZipFile(io.BytesIO(content)).read("content.xml")
    if re.search(rb'number-rows-spanned="(?!1")', xml):
        raise UserError(f"{path} has cells merged over rows, which cannot be read from .ods. Save it as .xlsx.")


def _sheets_in(path: Path) -> Iterator[tuple[str, Grid]]:
    """All tabs are in memory before the first is sent, so that the cap holds for them together."""
    import openpyxl
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    with open_bytes(path) as file:
        content = file.read()
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    except CalamineError as error:
        raise UserError(
            f"{path} is no spreadsheet that can be read ({first_line(error)}). If it is a zip archive, unpack it first."
        ) from None
    if is_ods := b"opendocument.spreadsheet" in content[:200]:
        _check_merged_in_ods(path, content)

    @functools.cache
    def with_formats() -> Any:
        """calamine reads every kind of workbook, and quickly, but gives no formats."""
        with suppress(Exception):
            return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)

    is_visible = {tab.name: tab.visible == SheetVisibleEnum.Visible for tab in workbook.sheets_metadata}
    grids: dict[str, Grid] = {f"{name} (hidden)": [] for name in is_visible if not is_visible[name]}
    for sheet in [workbook.get_sheet_by_name(name) for name in is_visible if is_visible[name]]:
        grids[sheet.name] = rows = [
            [str(cell).upper() if isinstance(cell, bool) else cell for cell in row]
            for row in sheet.to_python(skip_empty_area=False)
        ]
        if any(_is_typed(cell) for row in rows for cell in row):
            try:
                _apply_formats(rows, with_formats()[sheet.name])
            except Exception:  # It is no .xlsx, or one that only calamine accepts.
                _mark_unformatted(rows)
        if not is_ods:
            _fill_merged(rows, sheet.merged_cell_ranges or [])
    yield from grids.items()


@functools.lru_cache(maxsize=1)
def _read(path: Path, *version: int) -> dict[str, Grid]:
    """Each reader looks at a file before one reads it."""
    import openpyxl  # noqa: F401  (Before the fork, so that it is loaded only once.)

    cure = "Delete any stray cells far from the tables, or save each tab as CSV."
    return dict(read_capped(_sheets_in(path), path, cure, cure))


def read_sheets(path: Path) -> dict[str, Grid]:
    """Each tab's rows, by its name. A hidden tab has none."""
    found = path.stat()
    return _read(path, found.st_ino, found.st_size, found.st_mtime_ns)
