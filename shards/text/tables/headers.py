"""Telling a table's header from its first row of data."""

import re
from collections.abc import Sequence

from shards.text.options import column_key
from shards.text.roles import KNOWN_NAMES

Cells = Sequence[object]
_NAME = re.compile(r"(?!\d+$)[\w#][\w#:/()%.\-]{0,39}( [\w#/()%\-]{1,20}){0,3}(?<!\.)")


def filled(cells: Cells) -> list[str]:
    return [text for cell in cells if cell is not None and (text := str(cell).strip())]


def width_of(cells: Cells) -> int:
    return next((index for index in range(len(cells), 0, -1) if filled(cells[index - 1 : index])), 0)


def first_full_row(rows: Sequence[Cells]) -> int:
    """The index of the first row that is no title."""
    return next((index for index, cells in enumerate(rows) if len(filled(cells)) > 1), 0)


def could_be_header(cells: Cells) -> bool:
    return all(map(_NAME.fullmatch, filled(cells)))


def is_header(cells: Cells, below: Sequence[Cells]) -> bool:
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
    unlike = sum(not could_be_header(row) for row in below)
    return any("_" in text for text in texts) or unlike >= 0.9 * len(below) > 0
