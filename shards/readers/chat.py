"""Chat exports: a table with a row for each turn."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from polyenc_core.console import warn
from shards.config import CorpusOptions
from shards.readers.records import Document, Reader, Record, conversation
from shards.readers.turns import Turn, with_response_flags
from shards.text.columns.mapping import Columns, holds_lists, mapped_columns, rows_with_columns
from shards.text.columns.missing import missing_columns
from shards.text.columns.times import Readings, direction, read_time, time_order
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ReadStats, ignoring_bad_input
from shards.text.roles import WHOLE_FILE, Named, columns_for, find_roles, has_named_columns
from shards.text.tables.table import Row, Table, cell_text, name_text, open_table

_ROLES = ("conversation", "speaker", "text", "time")
_ROWS_FOR_DIRECTION = 5000


def _is_export(named: Named, table: Table) -> bool:
    roles = find_roles(table.header, named, "conversation", "text", others=False)
    has_roles = "text" in roles and ("conversation" in roles or named.get("conversation") == WHOLE_FILE)
    if not has_roles or not has_named_columns(table.header, named) or named.keys() & {"context", "response", "turns"}:
        return False
    return not any(holds_lists(table, names[0]) for names in roles.values())


def _table(source: InputFile) -> Table:
    named = source.options.named_columns
    table = open_table(source, partial(_is_export, named))
    if table is None or (source.options.reply_role and not columns_for("speaker", table.header, named)):
        raise missing_columns(source, "a conversation id, a speaker and a text", "conversation", "speaker", "text")
    return table


def _columns(source: InputFile, table: Table) -> Columns:
    """A score in such a table is mostly about the turn's mood or votes, so only a label counts."""
    used = find_roles(table.header, source.options.named_columns, *_ROLES)
    return mapped_columns(source, table, used, lambda row: None, asks=False)


def is_right_turn(row: Row, columns: Columns) -> bool:
    """Only replies may have been labelled, so a turn without a label is not wrong."""
    return columns.cell(row, "label") in (None, "") or not columns.is_wrong(row)


def _is_newest_first(table: Table, columns: Columns) -> bool:
    talks: dict[str, list[Readings]] = {}
    with ignoring_bad_input():
        for _, row in itertools.islice(table.rows(ReadStats()), _ROWS_FOR_DIRECTION if "time" in columns.used else 0):
            time = read_time(cell_text(columns.cell(row, "time"), "time"))
            talks.setdefault(name_text(columns.cell(row, "conversation")), []).append(time)
    return sum(map(direction, talks.values())) < 0


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    table = _table(source)
    newest_first, warned = None, False
    for number, row, columns in rows_with_columns(source, table, partial(_columns, source), stats):
        newest_first = _is_newest_first(table, columns) if newest_first is None else newest_first
        with stats.record_at(source.path, number):
            name, speaker, text, time = (cell_text(columns.cell(row, role), role) for role in _ROLES)
            if not name.strip() and "conversation" in columns.used:
                raise BadRecord("it has no conversation id")
            is_right = is_right_turn(row, columns)
            readings = read_time(time) if time else (None, None)
            if "time" in columns.used and set(readings) == {None} and not warned:
                warned = True
                cause = f"'{time[:40]}' is no date" if time.strip() else "the time is missing"
                warn(
                    f"{source.path}, line {number}: {cause}, so the turns of such a conversation keep the file's order"
                    f"{', newest first' if newest_first else ''}. If that is wrong, write times as 2024-01-31 14:30."
                )
            yield stats.part + name.strip(), [readings, text, is_right, speaker.strip().casefold(), newest_first]


def _assemble(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    order = time_order([record[0] for record in records], newest_first=any(records[0][4:]))
    if order is None:
        stats.skip("out of order, with dates that read two ways (write 2024-01-31)", len(records))
        return None
    if len(records[0]) == 3:  # Scattered by format version 1, which had applied --reply-role already.
        return conversation((records[index][1:] for index in order), options, stats, len(records))
    turns = [Turn(*records[index][1:4]) for index in order]
    return conversation(with_response_flags(turns, options), options, stats, len(records))


def _recognises(source: InputFile) -> bool:
    return open_table(source, partial(_is_export, source.options.named_columns)) is not None


READER = Reader(
    _recognises,
    _read,
    _assemble,
    "turns",
    general=True,
    filters=("reply_role",),
    check=lambda source: _columns(source, _table(source)),
)
