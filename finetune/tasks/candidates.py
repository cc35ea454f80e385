"""Files of candidates: text lines, rows with a text and perhaps an id, or any task file."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from finetune.ranking.texts import Id
from finetune.tasks import detect_task_format, examples_in, report_skipped
from finetune.tasks.examples import RowOptions, TaskOptions, TaskTally
from polyenc_core.errors import UserError
from shards.readers.rows import as_list
from shards.text.inputs import InputFile, expand_inputs
from shards.text.options import valid_unicode
from shards.text.tables import Table, cell_text, find_roles, missing_columns, open_table
from shards.text.tally import BadRecord, Tally


class _Found(NamedTuple):
    line: int
    id: Id | None
    text: str
    # A task file's wrong candidates were not said there, so they do not count towards --min-count.
    counts: bool = True


def _text_column(options: TaskOptions, header: list[str]) -> str | None:
    roles = find_roles(header, options)
    if not options.named_columns.keys() <= roles.keys():
        return None
    if "text" in options.named_columns:
        return roles["text"]
    return roles.get("response") or roles.get("text") or ("candidate" if "candidate" in header else None)


def _from_table(source: InputFile, table: Table, options: TaskOptions, tally: Tally) -> Iterator[_Found]:
    column, roles = str(_text_column(options, table.header)), find_roles(table.header, options)
    for line, row in table.rows(tally):
        with tally.record_at(source.path, line):
            name = row.get(roles.get("id", "id"))
            name = name if type(name) is int else cell_text(name, "the id").strip() or None
            texts = [cell_text(text, column) for text in as_list(row.get(column))]
            if not all(text.strip() for text in texts):
                raise BadRecord(f"its {column} is empty")
            yield from (_Found(line, name if len(texts) == 1 else None, text) for text in texts)
            listed = as_list(row.get(roles.get("candidates", "candidates")) or [])
            yield from (_Found(line, None, cell_text(text, "a candidate"), False) for text in listed)


def _from_lines(source: InputFile, tally: Tally) -> Iterator[_Found]:
    """A text on each line, or an id, a tab and a text, as in DSTC7's pool."""
    head = [line.split("\t") for line in source.head_lines if line.strip()]
    has_ids = all(len(fields) == 2 and len(fields[0].split()) == 1 for fields in head)
    for line, content in source.lines(tally):
        name, tab, text = content.partition("\t")
        yield _Found(line, name.strip(), text) if has_ids and tab else _Found(line, None, content.replace("\t", " "))


def _found_in(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[_Found]:
    if options.format == "lines":
        yield from _from_lines(source, tally)
        return
    task = None if "text" in options.named_columns and not options.reply_role else detect_task_format(source)
    if task not in (None, "pairs", "starspace"):
        for example in examples_in(source, options, tally):
            yield from (_Found(example.line, None, text) for text in example.responses)
            yield from (_Found(example.line, None, text, False) for text in example.negatives)
        return
    is_table = source.is_json_lines or source.is_json_array or source.container != "text" or bool(options.columns)
    is_table = is_table or bool({".csv", ".jsonl"} & {suffix.lower() for suffix in source.path.suffixes})
    accepts = partial(_text_column, options)
    # In plain lines, a reply such as "Answer" or "yes, text" must not pass for a header.
    table = open_table(
        source,
        lambda header: (
            bool(accepts(header))
            and bool(is_table or len(find_roles(header, options)) > 1 or source.path.suffix == ".tsv")
        ),
    )
    if table is None and is_table:
        raise missing_columns(source, "a candidate's text", "text=NAME,id=NAME (or add --format lines)")
    yield from _from_lines(source, tally) if table is None else _from_table(source, table, options, tally)


def read_candidates(name: str, given: RowOptions, min_count: int = 1) -> dict[Id, str]:
    """Each distinct text by its id, which is the user's, or else its index among the distinct texts, from 0."""
    options = TaskOptions.build(given.model_dump())
    tally = TaskTally(strict=not options.skip_bad_rows)
    first: dict[str, tuple[Id | None, str]] = {}
    counts: Counter[str] = Counter()
    owners: dict[Id, str] = {}
    for path in expand_inputs([name]):
        for found in _found_in(InputFile(path, options), options, tally):
            if not (key := options.clean(found.text)):
                continue
            if found.id is not None and owners.setdefault(found.id, key) != key:
                tally.bad(path, found.line, f"the id {found.id} already belongs to another text")
                continue
            if key not in first or (found.id is not None and first[key][0] is None):
                # Line breaks stay, since the text is shown as an answer.
                first[key] = found.id, key if options.redact or found.text == key else _as_shown(found.text)
            elif found.counts:
                tally.skip("duplicate")
            counts[key] += found.counts
    candidates: dict[Id, str] = {}
    for index, (key, (own_id, text)) in enumerate(first.items()):
        if max(1, counts[key]) < min_count:
            tally.skip(f"said fewer than {min_count} times")
        else:
            candidates[own_id if own_id is not None else f"#{index}" if owners else index] = text
    report_skipped(name, tally)
    if not candidates:
        raise UserError(f"{name} holds no candidates{'. Lower --min-count' if first else '. Check the file'}.")
    return candidates


def read_pool(options: TaskOptions) -> Iterable[str]:
    """The pool has a format of its own, so the task file's --format and --columns do not apply."""
    if not options.candidates:
        return ()
    own = RowOptions(redact=options.redact, encoding=options.encoding, skip_bad_rows=options.skip_bad_rows)
    return map(options.clean, read_candidates(options.candidates, own).values())


def _as_shown(text: str) -> str:
    return unicodedata.normalize("NFC", valid_unicode(text).replace("\r\n", "\n").strip())
