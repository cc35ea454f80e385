"""PersonaChat as JSON: a persona, and for each turn its history and candidates, of which the last is right."""

from collections.abc import Iterator
from typing import Any

from finetune.data.examples import Example, TaskOptions, TaskReader, opening_of, wrong_ones
from polyenc_core.errors import UserError
from shards.readers.episodes import SILENCE
from shards.readers.exchanges import texts_in
from shards.text.columns.mapping import Columns, rows_with_columns
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.tables.table import Table, open_table


def _columns(table: Table) -> Columns:
    """The Hub's copies have a row for each turn."""
    is_nested = "utterances" in table.header
    turns = {"turns": ["utterances"]} if is_nested else {"candidates": ["candidates"]}
    used = {"context": ["personality"] if is_nested else ["personality", "history"], **turns}
    return Columns(table.header, used, note=table.note, listed={name for names in used.values() for name in names})


def _table(source: InputFile) -> Table | None:
    def accepts(table: Table) -> bool:
        header = set(table.header)
        return "personality" in header and ("utterances" in header or {"history", "candidates"} <= header)

    return open_table(source, accepts)


def _example(persona: list[str], turn: Any, line: int, options: TaskOptions) -> Example:
    if not isinstance(turn, dict) or not turn.get("candidates") or "history" not in turn:
        raise BadRecord("each of its utterances needs a history and candidates")
    history = [text for text in texts_in(turn["history"], "a turn") if text.replace(" ", "") != SILENCE]
    candidates = texts_in(turn["candidates"], "a candidate")
    right = candidates[-1:]
    dialogue = opening_of([" ".join(persona), *history, *right])
    return Example(persona + history, right, wrong_ones(candidates, right, options.clean), line, dialogue)


def _read(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    if (table := _table(source)) is None:
        raise UserError(f"{source.path} has no rows with a personality and utterances. Check --format.")
    for line, row, columns in rows_with_columns(source, table, _columns, stats):
        with stats.record_at(source.path, line):
            turns = columns.cell(row, "turns") if "turns" in columns.used else [row]
            if not isinstance(turns, list):
                raise BadRecord("utterances must be a list")
            persona = texts_in(row.get("personality"), "the personality")
            yield from [_example(persona, turn, line, options) for turn in turns]


READER = TaskReader(lambda source: _table(source) is not None, _read, has_random_negatives=True)
