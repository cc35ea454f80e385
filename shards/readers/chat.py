"""Chat exports: a table with a row for each turn."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from polyenc_core.console import warn
from shards.config import CorpusOptions
from shards.readers.records import Document, Reader, Record, conversation, may_respond
from shards.text.inputs import InputFile
from shards.text.options import ReadOptions
from shards.text.tables import cell_text, find_roles, missing_columns, open_table
from shards.text.tally import BadRecord, Tally
from shards.text.times import read_time, time_order


def _is_export(options: ReadOptions, header: list[str]) -> bool:
    return {"conversation", "text", *options.named_columns} <= find_roles(header, options).keys()


def _read(source: InputFile, options: CorpusOptions, tally: Tally) -> Iterator[Record]:
    table = open_table(source, partial(_is_export, options))
    if table is None or (options.reply_role and "speaker" not in find_roles(table.header, options)):
        raise missing_columns(
            source, "a conversation id, a speaker and a text", "conversation=NAME,speaker=NAME,text=NAME"
        )
    roles = find_roles(table.header, options)
    warned = False
    for number, row in table.rows(tally):
        with tally.record_at(source.path, number):
            name, speaker, text, time = (
                cell_text(row.get(roles.get(role, "\0")), role) for role in ("conversation", "speaker", "text", "time")
            )
            if not name.strip():
                raise BadRecord("it has no conversation id")
            tally.read += 1
            readings = read_time(time) if time else (None, None)
            if time.strip() and set(readings) == {None} and not warned:
                warned = True
                warn(
                    f"{source.path}, line {number}: '{time[:40]}' is no date, so such turns keep the file's order. "
                    "If that is wrong, write times as 2024-01-31 14:30."
                )
            yield name.strip(), [readings, text, may_respond(speaker, options)]


def _assemble(turns: list[Any], options: CorpusOptions, tally: Tally) -> Document | None:
    order = time_order([time for time, _, _ in turns])
    if order is None:
        tally.skip("out of order, with dates that read two ways (write 2024-01-31)", len(turns))
        return None
    return conversation((turns[index][1:] for index in order), options, tally, len(turns))


def _recognises(source: InputFile) -> bool:
    return open_table(source, partial(_is_export, source.options)) is not None


READER = Reader(_recognises, _read, _assemble, "turns", general=True)
