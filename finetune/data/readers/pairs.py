"""A context and its response in each row: the native JSON Lines, a table or a spreadsheet."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import orjson

from finetune.data.examples import Example, TaskOptions, TaskReader, are_questions, cleaned, opening_of, wrong_ones
from polyenc_core.console import log
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from shards.readers.exchanges import exchange_of, texts_in
from shards.readers.shapes import choose_columns, shape_of
from shards.text.columns.mapping import Columns, empty_columns, rows_with_columns
from shards.text.columns.missing import missing_columns
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats
from shards.text.tables.lists import as_list
from shards.text.tables.table import Row, Table, cell_text, open_table


def _table(source: InputFile) -> Table | None:
    return open_table(source, lambda table: shape_of(table, source.options.named_columns, for_task=True) == "pair")


def _columns(source: InputFile, options: TaskOptions, table: Table) -> Columns:
    columns = choose_columns(source, table, "pair", for_task=True)
    # Out-of-scope questions may come first, or have a file of their own.
    needed = {role: names for role, names in columns.used.items() if role != "response"}
    if not options.skip_bad_rows and (empty := empty_columns(source, table, needed)):
        raise UserError(f"{source.path}: {empty}")
    return columns


def _example(row: Row, columns: Columns, line: int, options: TaskOptions) -> Example:
    context, responses, negatives = exchange_of(row, columns)
    if (candidates := columns.cell(row, "candidates")) not in (None, ""):
        negatives = wrong_ones(texts_in(candidates, "a candidate"), responses, options.clean) + negatives
    # A question that is asked twice is one dialogue, whatever its answers.
    cells = columns.cells(row, "context")
    is_question = len(context) <= len(cells) and all(as_list(cell) == [cell] for cell in cells)
    has_cell = all(name in row for name in columns.used["response"])
    if len(context) == 1 and is_question and has_cell and not negatives and not "".join(responses).strip():
        responses = []
    dialogue = cell_text(columns.cell(row, "conversation"), "the conversation's id") or options.clean(
        opening_of([text for text in context if text.strip()] if is_question else context + responses)
    )
    return Example(context, responses, negatives, line, dialogue, cell_text(columns.cell(row, "id"), "the id"))


def with_labelled_negatives(examples: Iterable[Example], source: InputFile) -> Iterator[Example]:
    """The rows of a context that has wrong responses become one example, wherever in the file they lie."""
    groups: dict[tuple[str, ...], list[Example]] = {}
    for example in examples:
        groups.setdefault(tuple(example.context), []).append(example)
    wrong = 0
    for group in groups.values():
        if all(example.responses or example.is_out_of_scope for example in group):
            yield from group
            continue
        wrong += sum(not example.responses for example in group)
        yield dataclasses.replace(
            next((example for example in group if example.responses), group[0]),
            responses=[text for example in group for text in example.responses],
            negatives=[text for example in group for text in example.negatives],
        )
    if wrong:
        log(
            f"{source.path}: {wrong:,} rows are labelled as wrong, and are negatives for their contexts. "
            "If the label means something else, add label=none to --columns."
        )


def examples_with_rows(
    source: InputFile, options: TaskOptions, stats: ReadStats
) -> Iterator[tuple[Example, Row, Columns]]:
    if (table := _table(source)) is None:
        raise missing_columns(source, "a context and its response", "context", "response")
    for line, row, columns in rows_with_columns(source, table, partial(_columns, source, options), stats):
        with stats.record_at(source.path, line):
            yield _example(row, columns, line, options), row, columns


def _read(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    labelled, first_blank, rows, conversations = [], 0, 0, 0
    for example, _, columns in examples_with_rows(source, options, stats):
        rows, conversations = rows + 1, conversations + (len(example.context) > 1)
        if example.is_out_of_scope:
            if options.skip_bad_rows:
                stats.bad(source.path, example.line, "the response is empty")
                continue
            first_blank = first_blank or example.line
        with stats.record_at(source.path, example.line):
            if columns.is_right is None:
                yield example
            else:
                labelled.append(cleaned(example, options.clean))
    if first_blank and not are_questions(rows, conversations):  # Only FAQ data has questions that are out of scope.
        stats.bad(source.path, first_blank, "the response is empty")
    yield from with_labelled_negatives(labelled, source)


def write_native(examples: Iterable[Example], path: Path) -> None:
    with path.open("wb") as file:
        for example in examples:
            row: Json = {"id": example.id} if example.id else {}
            row["context"] = example.context
            row["response"] = example.responses[0] if len(example.responses) == 1 else example.responses
            if example.negatives:
                row["candidates"] = example.responses + example.negatives
            file.write(orjson.dumps({**row, "conversation": example.dialogue}) + b"\n")


READER = TaskReader(lambda source: _table(source) is not None, _read)
