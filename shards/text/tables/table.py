"""Rows with named columns, from JSON Lines, a JSON array, CSV, TSV, a spreadsheet, Parquet or Arrow."""

import datetime
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from shards.text.files.capped import read_capped
from shards.text.files.inputs import InputFile
from shards.text.files.json_values import MOST_LISTS
from shards.text.files.opening import MAX_RECORD_SIZE
from shards.text.files.splits import describe_choice, is_markdown, of_split
from shards.text.options import column_key
from shards.text.read_stats import BadRecord, Item, Limit, ReadStats, ignoring_bad_input
from shards.text.roles import COLUMN_NAMES, KNOWN_NAMES, NOT_ONLY_TURNS, are_speakers, column_numbers, columns_for
from shards.text.tables.columnar import column_names, columnar_rows
from shards.text.tables.delimited import Grid, UnclosedQuote, delimited_grids
from shards.text.tables.lists import as_list
from shards.text.tables.workbooks import Unformatted, read_sheets

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]
Cells = Sequence[object]
HEADER_SEARCH_ROWS = 20
HEAD_ROWS = 50
NO_HEADER = "no header"
_NAME = re.compile(r"(?!\d+$)[\w#][\w#:/()%.\-]{0,39}( [\w#/()%\-]{1,20}){0,3}(?<!\.)")
_key = lru_cache(maxsize=4096)(column_key)


def _first(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Fewer, if they are together as long as a record may be."""
    return Limit(MAX_RECORD_SIZE).take(itertools.islice(items, count), lambda item: len(str(item)))


@dataclass(frozen=True)
class Table:
    """`rows` gives each row's line number, and its cells by `column_key`."""

    header: list[str]
    rows: Callable[[ReadStats], Rows]
    # Its cells have no types, so a list can only be spelled out.
    is_flat: bool = False
    note: str = ""
    # The tab of a workbook, or the key of a JSON object, under which it lies.
    name: str = ""
    # The tables whose rows it joins. Their headers may differ.
    parts: tuple["Table", ...] = ()

    @cached_property
    def head(self) -> list[Row]:
        """The first rows. What is wrong with them is reported when the table is read."""
        rows: list[Row] = []
        with ignoring_bad_input():
            rows.extend(row for _, row in _first(self.rows(ReadStats()), HEAD_ROWS))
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
    if isinstance(value, Unformatted):
        raise BadRecord(
            f"{what} is the number {value:g}, whose format (such as % or $) is lost; save the file as .xlsx"
        )
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    raise BadRecord(f"{what} must be text, and is a {type(value).__name__}")


def name_text(value: object) -> str:
    """A speaker or another name, which nothing depends on enough to make its record bad."""
    if isinstance(value, int | float):
        return cell_text(float(value) if isinstance(value, Unformatted) else value, "a name")
    return value if isinstance(value, str) else ""


def _is_blank(cells: Iterable[object]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _keyed(row: Row) -> Row:
    return {_key(name): value for name, value in row.items()}


def _of_objects(
    objects: Callable[[ReadStats], Iterator[tuple[int, Any]]], first: Iterable[Row], name: str = ""
) -> Table:
    header = list(dict.fromkeys(_key(column) for row in first for column in row))
    return Table(header, lambda stats: ((line, _keyed(row)) for line, row in objects(stats)), name=name)


def _of_items(source: InputFile, items: Callable[[], Iterable[tuple[int, Any]]], name: str = "") -> Table:
    def objects(stats: ReadStats) -> Rows:
        for number, item in items():
            if isinstance(item, dict):
                yield number, item
            else:
                stats.bad(source.path, number, "not a JSON object")

    return _of_objects(objects, (row for _, row in itertools.islice(objects(ReadStats()), 5)), name)


def _under_key(source: InputFile, path: str) -> Iterator[Table]:
    """A list of objects has a row in each. Under a name such as `messages`, it may also be one conversation."""
    rows, key = _of_items(source, lambda: source.json_items(f"{path}.item"), path), _key(path.rpartition(".")[2])
    named = source.options.named_columns
    is_turns = columns_for("turns", [key], named) and (key != NOT_ONLY_TURNS or "turns" in named)
    has_texts = not {*COLUMN_NAMES["text"], "value"}.isdisjoint(rows.header)
    if is_turns and has_texts and columns_for("speaker", rows.header, {}):
        yield Table([key], lambda _: ((line, {key: turns}) for line, turns in source.json_items(path)), name=path)
    yield rows


def _by_columns(source: InputFile) -> Rows:
    """All columns must be in memory at once, so the cap on it holds for them together."""

    def batches() -> Iterator[list[Row]]:
        columns = {
            _key(key): cells for _, (key, cells) in source.json_items(None) if key in (source.json_members or ())
        }
        cells = (column.values() if isinstance(column, dict) else column for column in columns.values())
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=False))
        yield from iter(lambda: list(itertools.islice(rows, HEAD_ROWS)), [])

    cure = "Save it as JSON Lines."
    return enumerate(itertools.chain.from_iterable(read_capped(batches(), source.path, cure, cure)), 1)


def _inside_object(source: InputFile) -> list[Table]:
    """The tables that one JSON object may be: its columns, one row, rows by id, or lists of rows at any depth."""
    members, tables = source.json_members or {}, []

    def as_split(_: ReadStats) -> Rows:
        lists = (cells for _, cells in source.json_items("data.item"))
        return enumerate((dict(zip(names, cells, strict=False)) for cells in lists), 1)

    if "columns" in members and "data" in members and members["data"].first_item == "start_array":
        names = [_key(str(name)) for _, name in source.json_items("columns.item")]  # pandas' orient="split"
        return [Table(names, as_split)]
    kinds = {(member.event, member.length) for member in members.values()}
    lists = [path for member in members.values() for path in member.lists]
    is_numbered = all(member.event == "start_array" or member.first_item.isdecimal() for member in members.values())
    if len(members) > 1 and len(kinds) == 1 and min(kinds)[1] > 1 and is_numbered and not members.keys() & {*lists}:
        tables.append(Table(list(map(_key, members)), lambda _: _by_columns(source)))
    if source.head_objects and NOT_ONLY_TURNS not in lists:
        tables.append(_of_objects(source.objects, source.head_objects))
    if members and all(member.event == "start_map" for member in members.values()):
        tables.append(_of_items(source, lambda: ((number, value) for number, (_, value) in source.json_items(None))))
    elif not lists and not source.head_objects:
        tables.append(_of_objects(lambda _: source.json_items(""), [dict(members)]))
    return tables + [table for path in lists if len(lists) <= MOST_LISTS for table in _under_key(source, path)]


def filled(cells: Cells) -> list[str]:
    return [text for cell in cells if cell is not None and (text := str(cell).strip())]


def _could_be_header(cells: Cells) -> bool:
    return all(map(_NAME.fullmatch, filled(cells)))


def _is_header(cells: Cells, below: Sequence[Cells]) -> bool:
    """A header has a customary name, or names such as `text_left`, or only short words above longer texts."""
    texts = filled(cells)
    if len(texts) > 1 and texts == [str(number) for number in range(len(texts))]:
        return True  # As pandas writes it.
    if not all(_NAME.fullmatch(text) or text.isdecimal() for text in texts):
        return False
    known = [key for key in map(column_key, texts) if key in KNOWN_NAMES]
    if len(known) > 1 or any(len(key) > 1 for key in known):
        return True
    if any(text.isdecimal() for text in texts):
        return False
    unlike = sum(not _could_be_header(row) for row in below)
    return any("_" in text for text in texts) or unlike >= 0.9 * len(below) > 0


def _repeats(cells: Cells, header: Sequence[str]) -> bool:
    """Files that were joined have their header again further down."""
    return all(
        isinstance(cell, str) and len(cell) < 100 and column_key(cell) == name
        for cell, name in zip(cells, header, strict=False)
    )


def _below(source: InputFile, grid: Grid, header_line: int, header: list[str], written: Sequence[str] = ()) -> Table:
    def rows(stats: ReadStats) -> Rows:
        for number, cells in grid(stats):
            if number <= header_line or _is_blank(cells):
                continue
            if not _is_blank(cells[len(header) :]):
                reason = f"{len(cells)} cells under a header of {len(header)}; a separator in a text needs quotes"
                stats.bad(source.path, number, reason)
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
    if index not in source.first_rows:
        top: list[tuple[int, Cells]] = []
        with suppress(UnclosedQuote):
            top.extend(_first((row for row in grid(ReadStats()) if not _is_blank(row[1])), HEADER_SEARCH_ROWS))
        source.first_rows[index] = top
    return source.first_rows[index]


def _likeliest(source: InputFile, grid: Grid, top: list[tuple[int, Cells]], if_unsure: bool = False) -> Table:
    """The table as it is without names to look for. If it has no header, its columns are called 1, 2, 3.

    `if_unsure` says whether a first row of short words, above more of them, is a header.
    """
    rows = [cells for _, cells in top]
    first = next((index for index, cells in enumerate(rows) if len(filled(cells)) > 1), 0)  # Below any title.
    width = max((number for cells in rows for number, cell in enumerate(cells, 1) if not _is_blank([cell])), default=0)
    numbers = [str(number + 1) for number in range(width)]
    if not rows or not (_is_header(rows[first], rows[first + 1 :]) or (if_unsure and _could_be_header(rows[first]))):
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


def _grids(source: InputFile) -> Iterator[tuple[str, Grid]]:
    if source.container == "workbook":
        for name, cells in read_sheets(source.path).items():
            yield name, lambda _, cells=cells: enumerate(cells, 1)  # type: ignore[misc]
    elif source.container == "text" and not source.is_json:
        yield from (("", grid) for grid in delimited_grids(source) if not is_markdown(source.path.name))


def _of_lists(source: InputFile, table: Table) -> Table:
    """Rows that are bare lists are conversations, unless they look like columns or --columns numbers their items."""
    named = source.options.named_columns
    if table.header != ["turns"] or not source.first_line.startswith("[") or "turns" in named:
        return table
    lists = [row["turns"] for row in table.head if isinstance(row.get("turns"), list)]
    lengths = set(map(len, lists))
    is_even = len(lists) > 1 and len(lengths) == 1 and not any(isinstance(item, dict | list) for item in lists[0])
    # Such as a question with a right and a wrong answer, or a speaker and a text.
    looks_like_columns = is_even and (lengths != {2} or are_speakers([[next(iter(items)) for items in lists]]))
    if not looks_like_columns and not column_numbers(named):
        return table
    header = [str(number + 1) for number in range(max(lengths, default=0))]

    def rows(stats: ReadStats) -> Rows:
        return ((line, dict(zip(header, as_list(row.get("turns")), strict=False))) for line, row in table.rows(stats))

    return Table(header, rows, note=NO_HEADER)


@lru_cache(maxsize=1)  # Every reader looks at them.
def _typed_readings(source: InputFile) -> list[Table]:
    if source.container in ("parquet", "arrow"):
        header = list(map(_key, column_names(source)))
        return [Table(header, lambda _: enumerate(map(_keyed, columnar_rows(source)), 1))]
    if source.is_json_lines and source.json_members is not None:
        return _inside_object(source)
    if source.is_json:
        return [_of_lists(source, _of_objects(source.objects, source.head_items or source.head_objects))]
    return []


def _readings(source: InputFile) -> Iterator[Table]:
    yield from _typed_readings(source)
    for index, (tab, grid) in enumerate(_grids(source)):
        yield from (replace(table, name=tab) for table in _tables_in(source, grid, _top(source, index, grid)))


def _joined(source: InputFile, fitting: dict[str, Table]) -> Table:
    """The tabs or keys of the wanted split, as one table."""
    chosen = of_split(fitting, source.split)
    names = [tab for tab, _ in _grids(source)] or [table.name for table in _typed_readings(source) if table.name]
    choice = describe_choice(chosen, names) or (f"read {', '.join(chosen)}" if len(chosen) > 1 else "")
    parts = [
        replace(table, note="; ".join(filter(None, [choice, table.note]))) for table in map(fitting.__getitem__, chosen)
    ]
    if len(parts) == 1:
        return parts[0]
    return replace(parts[0], rows=lambda stats: (row for part in parts for row in part.rows(stats)), parts=(*parts,))


def open_table(source: InputFile, accepts: Callable[[Table], object]) -> Table | None:
    """The file as a table that `accepts` agrees to, if there is such a reading."""
    fitting: dict[str, Table] = {}
    for table in _readings(source):
        if table.name not in fitting and accepts(table):
            if not table.name:
                return table
            fitting[table.name] = table
    return _joined(source, fitting) if fitting else None


def is_regular(table: Table, fewest_cells: int) -> bool:
    """Whether the first rows fit the header. "Mind, body, and soul" reads as a header too."""
    stats = ReadStats()
    try:
        sizes = [len(row) for _, row in itertools.islice(table.rows(stats), HEAD_ROWS)]
    except UnclosedQuote:
        return False
    return sum(size >= fewest_cells for size in sizes) >= 0.8 * max(1, len(sizes) + stats.read)


def plain_readings(source: InputFile) -> list[Table]:
    """The tables that a file seems to hold, whatever their columns. Prose has commas too, but not equally many."""
    tables = []
    for index, (tab, grid) in enumerate(_grids(source)):
        top = _top(source, index, grid)
        table = _likeliest(source, grid, top, if_unsure=True)
        widths = Counter(len(cells) for _, cells in top)
        if tab or table.note != NO_HEADER or max(widths.values(), default=0) >= 0.8 * len(top):
            tables.append(table)
    return tables + _typed_readings(source)
