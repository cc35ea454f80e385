"""A document, conversation or pair in each row: the native JSON Lines, and Hub data sets in Parquet or tables."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.exchanges import exchange_of
from shards.readers.records import LABELLED_WRONG, Document, Reader, Record, conversation, prose
from shards.readers.shapes import choose_columns, shape_of
from shards.readers.turns import marked_turns, turns_in, with_response_flags, with_system_as_assistant
from shards.text.columns.mapping import Columns, rows_with_columns
from shards.text.columns.missing import likeliest_table, missing_columns
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.roles import COLUMN_NAMES, find_roles
from shards.text.sentences import split_paragraphs
from shards.text.tables.table import Row, Table, cell_text, is_regular, open_table

_SHAPE_ROLES = ("turns", "context", "response", "text")
_TEXT = Columns(["text"], {"text": ["text"]})


def corpus_columns(source: InputFile, table: Table) -> Columns:
    shape = shape_of(table, source.options.named_columns, for_task=False)
    return choose_columns(source, table, shape, for_task=False) if shape else Columns(table.header, {})


def _fitted(row: Row, columns: Columns, options: CorpusOptions) -> Columns:
    """A file may mix shapes, so a row without the cells of the file's shape is read by those that it has."""
    if any(row.get(name) is not None for role in ("turns", "response", "text") for name in columns.used.get(role, ())):
        return columns
    if options.named_columns.keys() & _SHAPE_ROLES:
        return columns
    row_roles = find_roles([name for name, cell in row.items() if cell is not None], {}, *_SHAPE_ROLES, others=False)
    for roles in (["turns"], ["context", "response"], ["text"]):
        if all(role in row_roles for role in roles):
            used = {role: row_roles[role] for role in roles}
            columns.also_used |= used
            label = {"label": columns.used["label"]} if columns.is_right else {}
            return Columns(columns.header, used | label, is_right=columns.is_right)
    return columns


def _records_of(row: Row, columns: Columns, options: CorpusOptions) -> list[dict[str, Any]]:
    """Only the text of a row is kept: no speaker or other field. A row that is labelled as wrong gives nothing."""
    columns = _fitted(row, columns, options)
    role = next((role for role in ("turns", "response", "text") if role in columns.used), "")
    cells = columns.cells(row, role)
    if all(cell is None for cell in cells):
        if not any(name in row for name in columns.used.get(role, ())):
            raise BadRecord(f"it has no {' or '.join(columns.used.get(role, ['text', 'turns']))}")
        return [{"turns": []}]  # Data sets have nulls where a spreadsheet has empty cells.
    if role == "response":
        context, responses, _ = exchange_of(row, columns)
        return [{"turns": [*((turn, False) for turn in context), (response, True)]} for response in responses]
    if columns.is_wrong(row):
        return []
    if role == "text":
        text = "\n\n".join(cell_text(cell, "the text") for cell in cells)
        turns = marked_turns(text)
        return [{"turns": with_response_flags(turns, options)} if turns else {"text": text}]
    if isinstance(cells[0], str) and columns.used["turns"][0] in COLUMN_NAMES["text"] and not marked_turns(cells[0]):
        return [{"text": cells[0]}]
    return [{"turns": turns_of_row(row, columns, options)}]


def turns_of_row(row: Row, columns: Columns, options: CorpusOptions) -> list[tuple[str, bool]]:
    if (turns := turns_in(columns.cell(row, "turns"))) is None:
        raise BadRecord(f"{columns.used['turns'][0]} must be a list of turns, or lines that start with their speakers")
    return with_response_flags(turns if options.reply_role else with_system_as_assistant(turns), options)


def _table(source: InputFile) -> Table:
    if source.has_keys("messages-so-far") or source.has_keys("query-id", "corpus-id"):
        raise UserError(
            f"{source.path} is a task file with candidates. `polyenc finetune` reads it, and `shard` does not."
        )
    table = open_table(source, lambda table: shape_of(table, source.options.named_columns, for_task=False))
    if table is None:
        head = found.head if (found := likeliest_table(source)) else []
        texts = [*{name for row in head for name, cell in row.items() if isinstance(cell, str) and len(cell) > 30}]
        prose_advice = f" For prose, add --columns text={texts[0] if len(texts) == 1 else 'NAME'}." if texts else ""
        needed = "a text, turns, or a context and its response"
        raise missing_columns(source, needed, "context", "response", otherwise=prose_advice)
    return table


def read_rows(
    source: InputFile, table: Table, options: CorpusOptions, stats: ReadStats, has_bare_texts: bool = False
) -> Iterator[Record]:
    """With `has_bare_texts`, a row of only a text is prose, whatever the table's columns."""
    for number, row, columns in rows_with_columns(source, table, partial(corpus_columns, source), stats):
        with stats.record_at(source.path, number):
            records = _records_of(row, _TEXT if has_bare_texts and row.keys() == {"text"} else columns, options)
            if not records:
                stats.drop(LABELLED_WRONG)
            yield from ((None, record) for record in records)


def _json_table(source: InputFile) -> Table:
    if not source.is_json:
        next(source.objects(ReadStats(strict=True)), None)  # Says what is wrong with the first line.
    return _table(source)


def assemble_row(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    if "turns" in records[0]:
        return conversation(records[0]["turns"], options, stats)
    return prose(split_paragraphs(records[0]["text"]), options, stats)


def has_header(source: InputFile) -> bool:
    named = source.options.named_columns
    table = open_table(source, lambda table: 1 < len(table.header) < 100 and shape_of(table, named, for_task=False))
    if table is None:
        return False
    return is_regular(table, 2 if shape_of(table, named, for_task=False) == "pair" else len(set(table.header)))


def _is_table(source: InputFile) -> bool:
    if source.container == "workbook" or source.is_json_array or source.options.columns:
        return True
    return source.has_suffix(".csv", ".tsv") or has_header(source)


def _reader(recognises: Callable[[InputFile], bool], table_of: Callable[[InputFile], Table] = _table) -> Reader:
    return Reader(
        recognises,
        lambda source, options, stats: read_rows(source, table_of(source), options, stats),
        assemble_row,
        "rows",
        general=True,
        by_lines=table_of is _json_table,
        filters=("reply_role",),
        check=lambda source: corpus_columns(source, table_of(source)),
    )


JSONL_READER = _reader(lambda source: source.is_json_lines and not source.is_json_array, _json_table)
PARQUET_READER = _reader(lambda source: source.container == "parquet")
ARROW_READER = _reader(lambda source: source.container == "arrow")
TABLE_READER = _reader(_is_table)
