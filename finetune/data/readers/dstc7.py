"""DSTC7 track 1: one JSON array, with a test file's answers in a TSV beside it."""

from collections.abc import Iterator
from pathlib import Path

from finetune.data.examples import Example, TaskOptions, TaskReader, opening_of, wrong_ones
from polyenc_core.errors import UserError
from shards.text.files.inputs import InputFile
from shards.text.files.opening import read_lines
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.tables.table import Row, Table, cell_text, open_table

_NO_ANSWER = "NONE"
# By example: the right candidates' ids, and the text of the first.
Answers = dict[str, tuple[list[str], str]]


def _table(source: InputFile) -> Table | None:
    is_json = source.is_json_array or source.is_json_lines
    return open_table(source, lambda table: "messages_so_far" in table.header) if is_json else None


def _read_answers(path: Path, encoding: str | None) -> Answers:
    answers: Answers = {}
    for line, content in read_lines(path, encoding=encoding):
        if content.strip():
            example, *fields = content.rstrip("\n").split("\t", 2)
            if not fields:
                raise UserError(
                    f"{path}, line {line}: an example's id, a tab and its candidates' ids are needed. Fix it."
                )
            ids = [name for part in fields[0].split(",") if (name := part.strip()) and name.upper() != _NO_ANSWER]
            answers[example.strip()] = answers.get(example.strip(), ([], ""))[0] + ids, "".join(fields[1:])
    return answers


def _utterances(row: Row, key: str) -> list[tuple[str, str]]:
    items = row.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) and "utterance" in item for item in items):
        raise BadRecord(f"{key.replace('_', '-')} must be a list of objects with an utterance")
    texts = [
        (cell_text(item.get("candidate-id"), "an id"), cell_text(item["utterance"], "an utterance")) for item in items
    ]
    return [(name, text) for name, text in texts if name.upper() != _NO_ANSWER]


def _responses(row: Row, name: str, listed: dict[str, str], answers: Answers | None) -> list[str]:
    if "options_for_correct_answers" in row:
        return [text for _, text in _utterances(row, "options_for_correct_answers")]
    if answers is None:
        raise BadRecord("it has no right answers; a test file needs --answers with its TSV")
    if name not in answers:
        raise BadRecord(f"--answers has no line for example {name}")
    ids, text = answers[name]
    if not listed:  # The subtask with one pool for all.
        return [text] if ids else []
    if absent := [candidate for candidate in ids if candidate not in listed]:
        raise BadRecord(f"the right answer {absent[0]} from --answers is not among the candidates of example {name}")
    return [listed[candidate] for candidate in ids]


def _read(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    if (table := _table(source)) is None:
        raise UserError(f"{source.path} is no JSON array of objects with messages-so-far. Check --format.")
    answers = _read_answers(Path(options.answers), options.encoding) if options.answers else None
    for item, row in table.rows(stats):
        try:
            name, listed = cell_text(row.get("example_id"), "example-id"), _utterances(row, "options_for_next")
            context = [text for _, text in _utterances(row, "messages_so_far")]
            responses = _responses(row, name, dict(listed), answers)
            negatives = wrong_ones([text for _, text in listed], responses, options.clean)
            yield Example(context, responses, negatives, item, opening_of(context + responses), name)
        except BadRecord as error:
            stats.bad(source.path, item, f"item {item} of the array: {error}" if source.is_json_array else str(error))


READER = TaskReader(lambda source: _table(source) is not None, _read, has_random_negatives=True)
