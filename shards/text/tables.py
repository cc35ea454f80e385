"""Rows with named columns, from JSON Lines, a JSON array, CSV, TSV, a spreadsheet or Parquet."""

import csv
import datetime
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from shards.text.inputs import InputFile
from shards.text.opening import MAX_RECORD_SIZE, too_large
from shards.text.options import COLUMN_NAMES, ReadOptions, column_key
from shards.text.parquet import parquet_columns, parquet_rows
from shards.text.sheets import read_sheets
from shards.text.tally import BadRecord, Tally

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]
HEADER_SEARCH_ROWS = 20
_DELIMITERS = ",\t;|"
_key = lru_cache(maxsize=4096)(column_key)


class _UnclosedQuote(UserError):
    """Which may only mean that the file has another separator, or is no table."""


@dataclass(frozen=True)
class Table:
    """`rows` gives each row's line number, and its cells by `column_key`."""

    header: list[str]
    rows: Callable[[Tally], Rows]
    sheet: str | None = None


def find_roles(header: Iterable[str], options: ReadOptions) -> dict[str, str]:
    """Which column plays which role: the one that the user named, or else one with a customary name."""
    present, named = set(header), options.named_columns
    roles = {role: name for role, name in named.items() if name in present}
    for role, names in COLUMN_NAMES.items():
        if role not in named and (found := [name for name in names if name in present - set(named.values())]):
            roles[role] = found[0]
    return roles


def cell_text(value: object, what: str) -> str:
    """A cell as its author typed it: spreadsheets and JSON turn 42 into a number."""
    if isinstance(value, str):
        if len(value) > MAX_RECORD_SIZE:
            raise BadRecord(f"{what} is longer than {MAX_RECORD_SIZE // 2**20} MiB")
        return value
    if isinstance(value, bytes):  # Older Parquet writers do not mark their strings.
        try:
            return cell_text(value.decode(), what)
        except UnicodeDecodeError:
            raise BadRecord(f"{what} is not valid UTF-8") from None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    raise BadRecord(f"{what} must be text, and is a {type(value).__name__}")


def name_text(value: object) -> str:
    """A speaker or another name, which nothing depends on enough to make its record bad."""
    return cell_text(value, "a name") if isinstance(value, int | float) else value if isinstance(value, str) else ""


def _is_blank(cells: Iterable[object]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _keyed(row: Row) -> Row:
    return {_key(name): value for name, value in row.items()}


def _header_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(_key(name) for row in rows for name in row))


def _json(source: InputFile) -> Table:
    header = _header_of(source.head_items or source.head_objects)
    return Table(header, lambda tally: ((number, _keyed(row)) for number, row in source.objects(tally)))


def _parquet(source: InputFile) -> Table:
    header = [_key(name) for name in parquet_columns(source.path)]
    return Table(header, lambda _: enumerate(map(_keyed, parquet_rows(source.path)), 1))


def _below_header(source: InputFile, grid: Callable[[Tally], Iterator[tuple[int, Sequence[Any]]]]) -> Iterator[Table]:
    """A table for each of the first rows taken as the header, since a title may stand above the real one."""

    def table(header_line: int, header: list[str]) -> Table:
        def rows(tally: Tally) -> Rows:
            for number, cells in grid(tally):
                if number <= header_line or _is_blank(cells):
                    continue
                if not _is_blank(cells[len(header) :]):
                    reason = f"{len(cells)} cells under a header of {len(header)}; a separator in a text needs quotes"
                    tally.bad(source.path, number, reason)
                elif not all(
                    isinstance(cell, str) and column_key(cell[:99]) == name
                    for cell, name in zip(cells, header, strict=False)
                ):
                    # Reversed, so that of two columns with one name the first counts.
                    yield number, dict(reversed(list(zip(header, cells, strict=False))))

        return Table(header, rows)

    filled = ((number, cells) for number, cells in grid(Tally()) if not _is_blank(cells))
    for number, cells in itertools.islice(filled, HEADER_SEARCH_ROWS):
        yield table(number, [column_key(cell) for cell in cells])


def _sheets(source: InputFile) -> Iterator[Table]:
    for name, cells in read_sheets(source.path):
        for table in _below_header(source, lambda _, cells=cells: enumerate(cells, 1)):  # type: ignore[misc]
            yield replace(table, sheet=name)


def _delimited(source: InputFile, delimiter: str) -> Iterator[Table]:
    csv.field_size_limit(MAX_RECORD_SIZE)

    def grid(quoting: Any) -> Callable[[Tally], Iterator[tuple[int, Sequence[Any]]]]:
        def cells(tally: Tally) -> Iterator[tuple[int, Sequence[Any]]]:
            numbers: list[int] = []  # Of the lines of the current row.

            def lines() -> Iterator[str]:
                size = 0
                for number, line in source.lines(tally):
                    size = len(line) + (size if numbers else 0)
                    numbers.append(number)
                    if size > MAX_RECORD_SIZE:
                        raise too_large(f"The row at {source.path}, line {numbers[0]},")
                    yield line

            reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
            while True:
                numbers.clear()
                try:
                    row = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    if len(numbers) > 1:
                        raise _UnclosedQuote(
                            f"{source.path}, line {numbers[0]}: a quotation mark is never closed, and swallows the "
                            f"lines up to {numbers[-1]}. Close it, or save the file from a spreadsheet."
                        ) from None
                    tally.bad(source.path, numbers[0], f"a stray quotation mark ({error})")
                else:
                    yield numbers[0], row

        return cells

    # Programs that write TSV mostly do not quote, while spreadsheets do.
    opened = [cell for line in source.head_lines for cell in line.split("\t") if cell.startswith('"')]
    unquoted = delimiter == "\t" and any('"' in cell[1:].replace('""', "").rstrip()[:-1] for cell in opened)
    return _below_header(source, grid(csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL))


def _readings(source: InputFile) -> Iterator[Table]:
    if source.container == "parquet":
        yield _parquet(source)
    elif source.container == "sheet":
        yield from _sheets(source)
    elif source.is_json_array or source.is_json_lines:
        yield _json(source)
    elif source.container == "text":
        top = [line for line in source.head_lines if line.strip()][:HEADER_SEARCH_ROWS]
        # The separator that most of the first lines hold comes first; a table of one column has none.
        for delimiter in sorted(_DELIMITERS, key=lambda mark: -sum(mark in line for line in top)):
            try:
                yield from _delimited(source, delimiter)
            except _UnclosedQuote:
                continue


def open_table(source: InputFile, accepts: Callable[[list[str]], bool]) -> Table | None:
    """The file as a table whose header `accepts` agrees to, if there is such a reading."""
    fitting = (table for table in _readings(source) if accepts(table.header))
    first = next(fitting, None)
    if first is None or first.sheet is None:
        return first

    def rows(tally: Tally) -> Rows:
        # They may be more topics, or as well a test set or an old version, so they are not simply added.
        if others := dict.fromkeys(f"'{table.sheet}'" for table in fitting if table.sheet != first.sheet):
            warn(
                f"Of {source.path}, only the sheet '{first.sheet}' is read, and not {', '.join(others)}. "
                "To use those rows too, move them to that sheet, or save each sheet as a file."
            )
        return first.rows(tally)

    return replace(first, rows=rows)


def is_regular(table: Table) -> bool:
    """Whether the first rows fit the header. "Mind, body, and soul" reads as a header too."""
    tally = Tally()
    try:
        sizes = [len(row) for _, row in itertools.islice(table.rows(tally), 50)]
    except _UnclosedQuote:
        return False
    return sizes.count(len(set(table.header))) >= 0.8 * max(1, len(sizes) + tally.read)


def missing_columns(source: InputFile, needed: str, example: str) -> UserError:
    """The error for a table that lacks the columns of `needed`."""
    if source.is_json_lines and not source.head_objects:
        next(source.objects(Tally(strict=True)), None)
    headers = [table.header for table in itertools.islice(_readings(source), HEADER_SEARCH_ROWS)]
    named_cells = ([name for name in header if name] for header in headers)
    found = ", ".join(name[:40] for name in max(named_cells, key=len, default=[])[:20]) or "none"
    named = "".join(f" --columns asks for '{name}'." for name in source.options.named_columns.values())
    return UserError(
        f"{source.path} has no columns for {needed}; its columns are: {found}.{named} "
        f"Name the right ones, as in --columns {example}."
    )
