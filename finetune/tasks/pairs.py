"""A context and its response in each row: the native JSON Lines, a table or a spreadsheet."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import orjson

from finetune.tasks.examples import Example, TaskOptions, TaskReader, opening_of, wrong_ones
from polyenc_core.storage import Json
from shards.readers.rows import as_list, speaker_and_text
from shards.text.inputs import InputFile
from shards.text.options import ReadOptions
from shards.text.tables import Row, cell_text, find_roles, missing_columns, open_table
from shards.text.tally import Tally

_NUMBERED_NEGATIVE = re.compile(r"(hard_)?negative_?\d+")


def _has_pairs(options: ReadOptions, header: list[str]) -> bool:
    return {"context", "response", *options.named_columns} <= find_roles(header, options).keys()


def _texts(value: object, what: str) -> list[str]:
    return [cell_text(item, what) for item in as_list(value)]


def _example(row: Row, roles: dict[str, str], line: int, options: TaskOptions) -> Example:
    cells = {role: row.get(name) for role, name in roles.items()}
    turns = as_list(cells["context"])
    context, responses = [speaker_and_text(turn)[1] for turn in turns], _texts(cells["response"], "the response")
    candidates = [] if cells.get("candidates") in (None, "") else _texts(cells["candidates"], "a candidate")
    further = [cells.get("negatives"), *(value for name, value in row.items() if _NUMBERED_NEGATIVE.fullmatch(name))]
    negatives = wrong_ones(candidates, responses, options.clean)
    negatives += [text for cell in further for text in _texts(cell, "a negative") if text.strip()]
    # A question that is asked twice is one dialogue, whatever its answers.
    opening = context if turns == [cells["context"]] else context + responses
    dialogue = cell_text(cells.get("conversation"), "the conversation's id") or options.clean(opening_of(opening))
    return Example(context, responses, negatives, line, dialogue, cell_text(cells.get("id"), "the id"))


def _read(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[Example]:
    if (table := open_table(source, partial(_has_pairs, options))) is None:
        raise missing_columns(source, "a context and its response", "context=NAME,response=NAME")
    known, roles = set(table.header), find_roles(table.header, options)
    for line, row in table.rows(tally):
        if not known.issuperset(row):
            known.update(row)
            roles = {**find_roles(known, options), **roles}
        with tally.record_at(source.path, line):
            yield _example(row, roles, line, options)


def write_native(examples: Iterable[Example], path: Path) -> None:
    with path.open("wb") as file:
        for example in examples:
            row: Json = {"id": example.id} if example.id else {}
            row["context"] = example.context
            row["response"] = example.responses[0] if len(example.responses) == 1 else example.responses
            if example.negatives:
                row["candidates"] = example.responses + example.negatives
            file.write(orjson.dumps({**row, "conversation": example.dialogue}) + b"\n")


READER = TaskReader(lambda source: open_table(source, partial(_has_pairs, source.options)) is not None, _read)
