"""Rows with named columns, from JSON Lines, a JSON array, CSV, TSV, a spreadsheet, Parquet or Arrow."""

import datetime
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from polyenc_core.errors import UserError
from shards.text.arrow import arrow_columns, arrow_rows
from shards.text.delimited import Grid, UnclosedQuote, delimited_grids
from shards.text.headers import Cells, could_be_header, first_full_row, is_header, width_of
from shards.text.inputs import InputFile
from shards.text.lists import as_list
from shards.text.opening import MAX_RECORD_SIZE
from shards.text.options import column_key
from shards.text.parquet import parquet_columns, parquet_rows
from shards.text.roles import column_numbers
from shards.text.sheets import read_sheets
from shards.text.splits import describe_choice, matching
from shards.text.tally import BadRecord, Tally

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]
HEADER_SEARCH_ROWS = 20
HEAD_ROWS = 50
NO_HEADER = "no header"
_COLUMNAR = {"parquet": (parquet_columns, parquet_rows), "arrow": (arrow_columns, arrow_rows)}
_key = lru_cache(maxsize=4096)(column_key)


@dataclass(frozen=True)
class Table:
    """`rows` gives each row's line number, and its cells by `column_key`."""

    header: list[str]
    rows: Callable[[Tally], Rows]
    # Its cells have no types, so a list can only be spelled out.
    is_flat: bool = False
    sheet: str | None = None
    note: str = ""
    warnings: tuple[str, ...] = ()

    @cached_property
    def head(self) -> list[Row]:
        """The first rows. What is wrong with them is reported when the table is read."""
        rows: list[Row] = []
        with suppress(UserError):
            rows.extend(row for _, row in itertools.islice(self.rows(Tally()), HEAD_ROWS))
        return rows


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


def _of_objects(objects: Callable[[Tally], Iterator[tuple[int, Any]]], first: Iterable[Row], note: str = "") -> Table:
    return Table(_header_of(first), lambda tally: ((line, _keyed(row)) for line, row in objects(tally)), note=note)


def _inside_object(source: InputFile) -> Iterator[Table]:
    """The tables that one JSON object may be: its columns, rows by id, or a list of rows for each split."""
    members = source.json_members or {}

    def table(items: Callable[[], Iterable[Any]], note: str = "") -> Table:
        def objects(tally: Tally) -> Iterator[tuple[int, Row]]:
            for number, item in enumerate(items(), 1):
                if isinstance(item, dict):
                    yield number, item
                else:
                    tally.bad(source.path, number, "not a JSON object")

        return _of_objects(objects, (row for _, row in itertools.islice(objects(Tally()), 5)), note)

    def by_columns(_: Tally) -> Rows:
        columns = {_key(key): cells for _, (key, cells) in source.json_items(None) if key in members}
        cells = (column.values() if isinstance(column, dict) else column for column in columns.values())
        return enumerate((dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=False)), 1)

    def as_split(_: Tally) -> Rows:
        lists = (cells for _, cells in source.json_items("data.item"))
        return enumerate((dict(zip(names, cells, strict=False)) for cells in lists), 1)

    def lists_of(keys: list[str]) -> Callable[[], Iterable[Any]]:
        return lambda: (item for key in keys for _, item in source.json_items(f"{key}.item"))

    if "columns" in members and "data" in members and members["data"].first_item == "start_array":
        names = [_key(str(name)) for _, name in source.json_items("columns.item")]  # pandas' orient="split"
        yield Table(names, as_split)
        return
    kinds = {(member.event, member.length) for member in members.values()}
    lists = [
        key for key, member in members.items() if (member.event, member.first_item) == ("start_array", "start_map")
    ]
    is_numbered = all(member.event == "start_array" or member.first_item.isdecimal() for member in members.values())
    if len(members) > 1 and len(kinds) == 1 and min(kinds)[1] > 1 and is_numbered and not lists:
        yield Table(list(map(_key, members)), by_columns)
    if source.head_objects:
        yield _of_objects(source.objects, source.head_objects)
    if members and all(member.event == "start_map" for member in members.values()):
        yield table(lambda: (value for _, (_, value) in source.json_items(None)))
    for keys in [chosen] if (chosen := matching(lists, source.split)) else ([key] for key in lists[:10]):
        yield table(lists_of(keys), describe_choice(keys, lists))


def _repeats(cells: Cells, header: Sequence[str]) -> bool:
    """Files that were joined have their header again further down."""
    return all(
        isinstance(cell, str) and len(cell) < 100 and column_key(cell) == name
        for cell, name in zip(cells, header, strict=False)
    )


def _below(source: InputFile, grid: Grid, header_line: int, header: list[str], written: Sequence[str] = ()) -> Table:
    def rows(tally: Tally) -> Rows:
        for number, cells in grid(tally):
            if number <= header_line or _is_blank(cells):
                continue
            if not _is_blank(cells[len(header) :]):
                reason = f"{len(cells)} cells under a header of {len(header)}; a separator in a text needs quotes"
                tally.bad(source.path, number, reason)
            elif not (written and _repeats(cells, written)):
                # Reversed, so that of two columns with one name the first counts.
                yield number, dict(reversed(list(zip(header, cells, strict=False))))

    return Table(header, rows, is_flat=True)


def _under_header(source: InputFile, grid: Grid, top: list[tuple[int, Cells]]) -> Table:
    """A column whose name is taken or missing goes by its number. Not so the first, where pandas writes its index."""
    (line, cells), *below = top
    names = [column_key(str(cell)[:1000]) for cell in cells]
    firsts = {name: index for index, name in reversed(list(enumerate(names)))}
    header = [
        str(index + 1)
        if index
        and (not name or firsts[name] < index)
        and not all(_is_blank(row[index : index + 1]) for _, row in below)
        else name
        for index, name in enumerate(names)
    ]
    return _below(source, grid, line, header, names)


def _top(source: InputFile, index: int, grid: Grid) -> list[tuple[int, Cells]]:
    """The first rows of the file's grid number `index`. Every reader looks at them, so they are kept."""
    if index in source.first_rows:
        return source.first_rows[index]
    top: list[tuple[int, Cells]] = []
    with suppress(UnclosedQuote):  # Which may only mean that the file has another separator, or is no table.
        top.extend(itertools.islice((row for row in grid(Tally()) if not _is_blank(row[1])), HEADER_SEARCH_ROWS))
    source.first_rows[index] = top
    return top


def _likeliest(source: InputFile, grid: Grid, top: list[tuple[int, Cells]], if_unsure: bool = False) -> Table:
    """The table as it is without names to look for. If it has no header, its columns are called 1, 2, 3.

    `if_unsure` says whether a first row of short words, above more of them, is a header.
    """
    rows = [cells for _, cells in top]
    first = first_full_row(rows)
    numbers = [str(number + 1) for number in range(max(map(width_of, rows), default=0))]
    if not rows or not (is_header(rows[first], rows[first + 1 :]) or (if_unsure and could_be_header(rows[first]))):
        return replace(_below(source, grid, 0, numbers), note=NO_HEADER)
    return replace(_under_header(source, grid, top[first:]), note=f"line {top[first][0]} is the header")


def _tables_in(source: InputFile, grid: Grid, top: list[tuple[int, Cells]]) -> Iterator[Table]:
    """A table for each of the first rows taken as the header, since a title may stand above the real one."""
    numbers = column_numbers(source.options.named_columns)
    if numbers and max(numbers) <= max((len(cells) for _, cells in top), default=0):
        yield _likeliest(source, grid, top)
        return
    for first in range(len(top)):
        yield _under_header(source, grid, top[first:])


def _grids(source: InputFile) -> Iterator[tuple[str | None, Grid]]:
    if source.container == "sheet":
        for name, cells in read_sheets(source.path):
            yield name, lambda _, cells=cells: enumerate(cells, 1)  # type: ignore[misc]
    elif source.container == "text" and not (source.is_json_array or source.is_json_lines):
        yield from ((None, grid) for grid in delimited_grids(source))


def _of_lists(source: InputFile, first: list[Row]) -> Table | None:
    """Rows that are bare lists are conversations, unless --columns numbers their items."""
    if not first or not source.first_line.startswith("[") or any(row.keys() != {"turns"} for row in first):
        return None
    lists = [row["turns"] for row in first if isinstance(row["turns"], list)]
    if column_numbers(source.options.named_columns):
        header = [str(number + 1) for number in range(max(map(len, lists), default=0))]

        def rows(tally: Tally) -> Rows:
            for line, row in source.objects(tally):
                yield line, dict(zip(header, as_list(row.get("turns")), strict=False))

        return Table(header, rows)
    if len(lists) < 2 or not all(list(map(type, items)) == [str] * 3 for items in lists):
        return None
    warning = (
        "each row is read as a conversation of three turns. If the third is a wrong answer, "
        "add --columns context=1,response=2,negatives=3."
    )
    return replace(_of_objects(source.objects, first), warnings=(warning,))


def _typed_readings(source: InputFile) -> Iterator[Table]:
    if source.container in _COLUMNAR:
        columns, rows = _COLUMNAR[source.container]
        yield Table(list(map(_key, columns(source.path))), lambda _: enumerate(map(_keyed, rows(source.path)), 1))
    elif source.is_json_lines and source.json_members is not None:
        yield from _inside_object(source)
    elif source.is_json_array or source.is_json_lines:
        first = source.head_items or source.head_objects
        yield _of_lists(source, first) or _of_objects(source.objects, first)


def _readings(source: InputFile) -> Iterator[Table]:
    yield from _typed_readings(source)
    for index, (sheet, grid) in enumerate(_grids(source)):
        yield from (replace(table, sheet=sheet) for table in _tables_in(source, grid, _top(source, index, grid)))


def open_table(source: InputFile, accepts: Callable[[Table], object]) -> Table | None:
    """The file as a table that `accepts` agrees to, if there is such a reading."""
    fitting = filter(accepts, _readings(source))
    first = next(fitting, None)
    if first is None or first.sheet is None:
        return first
    # They may be more topics, or as well a test set or an old version, so they are not simply added.
    if others := dict.fromkeys(f"'{table.sheet}'" for table in fitting if table.sheet != first.sheet):
        warning = (
            f"only the sheet '{first.sheet}' is read, and not {', '.join(others)}. "
            "To use those rows too, move them to that sheet, or save each sheet as a file."
        )
        return replace(first, warnings=(warning,))
    return first


def is_regular(table: Table, fewest_cells: int) -> bool:
    """Whether the first rows fit the header. "Mind, body, and soul" reads as a header too."""
    tally = Tally()
    try:
        sizes = [len(row) for _, row in itertools.islice(table.rows(tally), HEAD_ROWS)]
    except UnclosedQuote:
        return False
    return sum(size >= fewest_cells for size in sizes) >= 0.8 * max(1, len(sizes) + tally.read)


def plain_readings(source: InputFile) -> list[Table]:
    """The tables that a file seems to hold, whatever their columns. Prose has commas too, but not equally many."""
    tables = []
    for index, (sheet, grid) in enumerate(_grids(source)):
        top = _top(source, index, grid)
        table = _likeliest(source, grid, top, if_unsure=True)
        widths = Counter(len(cells) for _, cells in top)
        if sheet is not None or table.note != NO_HEADER or max(widths.values(), default=0) >= 0.8 * len(top):
            tables.append(table)
    return tables + list(_typed_readings(source))
