"""The cells of CSV and TSV, whether or not the program that wrote them knew of quoting."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from polyenc_core.errors import UserError
from shards.text.files.inputs import InputFile
from shards.text.files.opening import MAX_RECORD_SIZE, too_large
from shards.text.read_stats import ReadStats

# Gives each row's line number and cells.
Grid = Callable[[ReadStats], Iterator[tuple[int, Sequence[Any]]]]
_DELIMITERS = ",\t;|"
_MOST_CELLS = 2**14  # As many as a spreadsheet has.
_QUOTED = re.compile(r' *"(?:[^"]|"")*+"')


class UnclosedQuote(UserError):
    """Which may only mean that the file has another separator, or is no table."""


def _with_stray_quotes_escaped(line: str) -> str:
    cells = line.rstrip("\n").split("\t")
    escaped = (cell if _QUOTED.fullmatch(cell) else '"' + cell.replace('"', '""') + '"' for cell in cells)
    return "\t".join(escaped) + "\n"


def _has_stray_quote(line: str, following: str, tabs: int) -> bool:
    """In TSV, a quotation mark that a whole row leaves open is text if the next line is a whole row too."""
    if '"' not in line or line.count("\t") != tabs:
        return False
    try:
        next(csv.reader([line], delimiter="\t", strict=True, skipinitialspace=True))
    except csv.Error as error:
        return "end of data" not in str(error) or not following or following.count("\t") == tabs
    return False


def _holds_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a quoted cell's lines look like rows, which two stray quotation marks have caught between them."""
    inner = [line for cell in cells for line in cell.split("\n")[1:]]
    return all(len(re.findall(rf"{re.escape(delimiter)}(?! )", line)) == len(cells) - 1 > 0 for line in inner)


def _with_next(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Each line, and the next that is not empty."""
    waiting: list[tuple[int, str]] = []
    for number, line in lines:
        if line != "\n" or len(waiting) > 100:
            yield from ((*item, line) for item in waiting)
            waiting.clear()
        waiting.append((number, line))
    yield from ((*item, "") for item in waiting)


def _cells(
    source: InputFile, delimiter: str, quoting: Any, tabs: int, stats: ReadStats
) -> Iterator[tuple[int, Sequence[Any]]]:
    numbers: list[int] = []  # Of the lines of the current row.

    def lines() -> Iterator[str]:
        size = 0
        for number, line, following in _with_next(source.lines(stats)):
            size = len(line) + (size if numbers else 0)
            numbers.append(number)
            if size > MAX_RECORD_SIZE:
                raise too_large(f"The row at {source.path}, line {numbers[0]},")
            if len(line) > _MOST_CELLS and len(numbers) == 1 and '"' not in line:
                line = line.rstrip(f"{delimiter}\n") + "\n"  # Empty cells at the end, which may be millions.
            is_stray = tabs and len(numbers) == 1 and _has_stray_quote(line, following, tabs)
            yield _with_stray_quotes_escaped(line) if is_stray else line

    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    while True:
        numbers.clear()
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(numbers) > 1:
                raise UnclosedQuote(
                    f"{source.path}, line {numbers[0]}: a quotation mark is never closed, and swallows the "
                    f"lines up to {numbers[-1]}. Close it, or save the file from a spreadsheet."
                ) from None
            stats.bad(source.path, numbers[0], f"a stray quotation mark ({error})")
        else:
            if len(row) > _MOST_CELLS:
                stats.bad(source.path, numbers[0], f"it has {len(row):,} cells, over the limit of {_MOST_CELLS:,}")
            elif len(numbers) > 2 and _holds_rows(row, delimiter):
                reason = (
                    f"quotation marks enclose lines {numbers[0]} to {numbers[-1]}, which look like rows; remove the "
                    "marks, or if the lines are one cell, save the file as .xlsx or JSON Lines"
                )
                stats.bad(source.path, numbers[0], reason)
            else:
                yield numbers[0], row


def _tab_grid(source: InputFile) -> Grid:
    # Programs that write TSV mostly do not quote, while spreadsheets do.
    opened = [cell for line in source.head_lines for cell in line.split("\t") if cell.startswith('"')]
    if any('"' in cell[1:].replace('""', "").rstrip()[:-1] for cell in opened):
        return partial(_cells, source, "\t", csv.QUOTE_NONE, 0)
    tabs = next((line.count("\t") for line in source.head_lines if "\t" in line), 0)
    return partial(_cells, source, "\t", csv.QUOTE_MINIMAL, tabs)


def delimited_grids(source: InputFile) -> Iterator[Grid]:
    """A grid for each separator. The one that most of the first lines hold comes first; one column has none."""
    csv.field_size_limit(MAX_RECORD_SIZE)
    top = source.filled_lines[:20]

    def likelihood(mark: str) -> tuple[int, bool]:
        # Texts have commas too, so another mark that each line has equally often wins a tie.
        return sum(mark in line for line in top), mark != "," and len({line.count(mark) for line in top} - {0}) == 1

    present = [mark for mark in _DELIMITERS if any(mark in line for line in top)]
    for delimiter in sorted(present or ",", key=likelihood, reverse=True):
        yield _tab_grid(source) if delimiter == "\t" else partial(_cells, source, delimiter, csv.QUOTE_MINIMAL, 0)
