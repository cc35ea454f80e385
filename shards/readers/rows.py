"""A document, conversation or pair in each row: the native JSON Lines, and Hub data sets in Parquet or tables."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson

from shards.config import CorpusOptions
from shards.readers.records import Document, Reader, Record, conversation, may_respond, prose
from shards.text.inputs import InputFile
from shards.text.options import COLUMN_NAMES, ReadOptions
from shards.text.sentences import split_paragraphs
from shards.text.tables import Row, cell_text, find_roles, is_regular, missing_columns, name_text, open_table
from shards.text.tally import BadRecord, Tally


def holds_text(options: ReadOptions, header: list[str]) -> bool:
    roles = find_roles(header, options)
    usable = "text" in roles or "turns" in roles or {"context", "response"} <= roles.keys()
    return usable and options.named_columns.keys() <= roles.keys()


def speaker_and_text(turn: object) -> tuple[str, str]:
    if not isinstance(turn, dict):
        return "", cell_text(turn, "a turn")
    key = next((name for name in (*COLUMN_NAMES["text"], "value") if name in turn), None)
    if key is None:
        raise BadRecord("a turn has no content or text")
    content = turn[key]
    if isinstance(content, list):  # Chat logs may split a message into typed parts.
        content = " ".join(
            cell_text(part.get("text") if isinstance(part, dict) else part, "a turn") for part in content
        )
    speaker = next((turn[name] for name in COLUMN_NAMES["speaker"] if name in turn), "")
    return name_text(speaker), cell_text(content, "a turn")


def as_list(value: object) -> list[Any]:
    """A list, also where a table's cell spells one in JSON; anything else as a list of one."""
    if isinstance(value, str) and value.startswith(('["', "[{")):
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return [value]
    return value if isinstance(value, list) else [value]


def record_of(row: Row, roles: dict[str, str], options: CorpusOptions) -> dict[str, Any]:
    """Only the text of a row is kept: no speaker or other field."""
    given = {role: row[name] for role, name in roles.items() if row.get(name) is not None}
    if options.named_columns.keys() & {"turns", "text", "context", "response"}:
        partners = {"context", "response"} if options.named_columns.keys() & {"context", "response"} else set()
        given = {role: value for role, value in given.items() if role in options.named_columns.keys() | partners}
    if "turns" in given:
        turns = as_list(given["turns"])
        if turns == [given["turns"]]:
            raise BadRecord(f"{roles['turns']} must be a list")
        return {"turns": [(text, may_respond(speaker, options)) for speaker, text in map(speaker_and_text, turns)]}
    if "context" in given and "response" in given:
        context = [(speaker_and_text(turn)[1], False) for turn in as_list(given["context"])]
        return {"turns": [*context, (cell_text(given["response"], roles["response"]), True)]}
    if "text" in given:
        return {"text": cell_text(given["text"], roles["text"])}
    if any(roles.get(role) in row for role in ("text", "turns", "response")):
        return {"turns": []}  # Data sets have nulls where a spreadsheet has empty cells.
    raise BadRecord('it has neither "text" nor "turns"')


def _read(source: InputFile, options: CorpusOptions, tally: Tally) -> Iterator[Record]:
    table = open_table(source, partial(holds_text, options))
    if table is None:
        raise missing_columns(source, "a text, turns, or a context and its response", "text=NAME")
    roles = find_roles(table.header, options)
    known = set(table.header)
    for number, row in table.rows(tally):
        if not known.issuperset(row):
            known.update(row)
            roles = find_roles(known, options)
        with tally.record_at(source.path, number):
            record = record_of(row, roles, options)
            tally.read += 1
            yield None, record


def _read_json(source: InputFile, options: CorpusOptions, tally: Tally) -> Iterator[Record]:
    if not (source.is_json_lines or source.is_json_array):
        next(source.objects(Tally(strict=True)), None)  # Says what is wrong with the first line.
    return _read(source, options, tally)


def assemble_row(records: list[Any], options: CorpusOptions, tally: Tally) -> Document | None:
    if "turns" in records[0]:
        return conversation(records[0]["turns"], options, tally)
    return prose(split_paragraphs(records[0]["text"]), options, tally)


def _is_table(source: InputFile) -> bool:
    if source.container == "sheet" or source.is_json_array or source.options.columns:
        return True
    if {".csv", ".tsv"} & {suffix.lower() for suffix in source.path.suffixes}:
        return True
    table = open_table(source, lambda header: 1 < len(header) < 100 and holds_text(source.options, header))
    return table is not None and is_regular(table)


JSONL_READER = Reader(lambda source: source.is_json_lines, _read_json, assemble_row, "rows", general=True)
PARQUET_READER = Reader(lambda source: source.container == "parquet", _read, assemble_row, "rows", general=True)
TABLE_READER = Reader(_is_table, _read, assemble_row, "rows", general=True)
