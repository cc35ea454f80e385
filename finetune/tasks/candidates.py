"""Files of candidates: text lines, rows with a text and perhaps an id, or any task file."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from finetune.ranking.texts import Id
from finetune.tasks import detect_task_format, examples_in, report_reading
from finetune.tasks.examples import RowOptions, TaskOptions, TaskTally
from polyenc_core.console import log
from polyenc_core.errors import UserError
from shards.readers.exchanges import texts_in
from shards.readers.shapes import INTENT_NAMES
from shards.text.columns import Columns, account_for, advice, choose_one, rows_with_columns
from shards.text.inputs import InputFile, expand_inputs
from shards.text.missing import missing_columns
from shards.text.options import valid_unicode
from shards.text.roles import COLUMN_NAMES, Named, column_numbers, columns_for, find_roles, has_named_columns
from shards.text.splits import DOCUMENTS
from shards.text.tables import Table, cell_text, open_table
from shards.text.tally import BadRecord, Tally

DUPLICATE, OUT_OF_SCOPE = "duplicate", "a question without an answer"
_AS_LINES = " To take each whole line as a candidate, add --format lines."


class _Found(NamedTuple):
    line: int
    id: Id | None
    text: str
    # A task file's wrong candidates were not said there, so they do not count towards --min-count.
    counts: bool = True


def _text_columns(named: Named, header: list[str], others: bool = True) -> tuple[str, list[str]]:
    """The role that holds the candidates, and the columns that fit it."""
    if not has_named_columns(header, named):
        return "text", []
    found = [(role, columns_for(role, header, named, others=False)) for role in ("response", "text")]
    found = found[1:] if "text" in named else found
    found.append(("text", [name for name in ("candidate", "candidates") if name in header]))
    found.append(("response", columns_for("response", header, named) if others else []))
    return next((fit for fit in found if fit[1]), ("text", []))


def _columns(source: InputFile, table: Table) -> Columns:
    named, warnings = source.options.named_columns, list[str]()
    role, fitting = _text_columns(named, table.header)
    chosen = choose_one(source, table, role, fitting, warnings) if role == "response" else fitting[:1]
    if role == "text" and "text" not in named:
        for other in [*fitting[1:], *(name for name in INTENT_NAMES if name in table.header)][:1]:
            warnings.append(f"the candidates are {chosen[0]}. If they are {other}, add {advice(source, text=other)}.")
    used = {role: chosen, **find_roles(table.header, named, "id", others=False)}
    if chosen != ["candidates"]:
        used |= find_roles(table.header, named, "candidates")
    return account_for(source, table, used, (lambda _: None) if role == "response" else None, warnings, asks=False)


def _from_table(source: InputFile, table: Table, tally: Tally) -> Iterator[_Found]:
    for line, row, columns in rows_with_columns(source, table, partial(_columns, source), tally):
        with tally.record_at(source.path, line):
            role = "response" if "response" in columns.used else "text"
            name = columns.cell(row, "id")
            name = name if type(name) is int else cell_text(name, "the id").strip() or None
            texts = [text for cell in columns.cells(row, role) for text in texts_in(cell, f"the {role}")]
            questions = columns_for("context", columns.unused, source.options.named_columns)[:1]
            if role == "response" and not "".join(texts).strip() and any(map(row.get, questions)):
                tally.skip(OUT_OF_SCOPE)
                continue
            if not all(text.strip() for text in texts):
                raise BadRecord(f"its {columns.used[role][0]} is empty")
            counts = columns.cell(row, "label") in (None, "") or len(texts) > 1 or not columns.is_wrong(row)
            yield from (_Found(line, name if len(texts) == 1 else None, text, counts) for text in texts)
            listed = texts_in(columns.cell(row, "candidates") or [], "a candidate")
            yield from (_Found(line, None, text, False) for text in listed)


def _has_ids(source: InputFile) -> bool:
    head = [line.split("\t") for line in source.head_lines if line.strip()]
    return all(len(fields) == 2 and len(fields[0].split()) == 1 and fields[0][-1] not in "?!" for fields in head)


def _has_columns(source: InputFile) -> bool:
    tabs = ["\t" in line.strip() for line in source.head_lines if line.strip()]
    return sum(tabs) >= 0.8 * len(tabs) and not _has_ids(source)


def _from_lines(source: InputFile, tally: Tally) -> Iterator[_Found]:
    """A text on each line, or an id, a tab and a text, as in DSTC7's pool."""
    has_ids = _has_ids(source)
    for line, content in source.lines(tally):
        name, tab, text = content.partition("\t")
        yield _Found(line, name.strip(), text) if has_ids and tab else _Found(line, None, content.replace("\t", " "))


def _found_in(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[_Found]:
    if options.format == "lines":
        yield from _from_lines(source, tally)
        return
    named = options.named_columns
    task = None if "text" in named and not options.reply_role else detect_task_format(source)
    is_plain = task == "pairs" and open_table(source, lambda table: _text_columns(named, table.header, False)[1])
    if task not in (None, "starspace") and not is_plain:
        for example in examples_in(source, options, tally):
            yield from (_Found(example.line, None, text) for text in example.responses)
            yield from (_Found(example.line, None, text, False) for text in example.negatives)
        return
    is_table = source.is_json_lines or source.is_json_array or source.container != "text" or bool(options.columns)
    is_table = is_table or bool({".csv", ".jsonl"} & {suffix.lower() for suffix in source.path.suffixes})

    def accepts(table: Table) -> bool:
        # In plain lines, a reply such as "Answer" or "yes, text" must not pass for a header.
        has_two_roles = len(find_roles(table.header, named, *COLUMN_NAMES, others=False)) > 1
        is_likely = is_table or has_two_roles or source.path.suffix == ".tsv"
        return is_likely and bool(_text_columns(named, table.header)[1])

    if table := open_table(source, accepts):
        yield from _from_table(source, table, tally)
    elif is_table or (task is None and _has_columns(source)):
        raise missing_columns(source, "a candidate's text", "text", otherwise=_AS_LINES * (source.container == "text"))
    else:
        yield from _from_lines(source, tally)


def candidates_and_tally(name: str, options: TaskOptions, min_count: int) -> tuple[dict[Id, str], Tally]:
    tally = TaskTally(strict=not options.skip_bad_rows)
    first: dict[str, tuple[Id | None, str]] = {}
    counts: Counter[str] = Counter()
    owners: dict[Id, str] = {}
    for path in expand_inputs([name], DOCUMENTS, log):
        for found in _found_in(InputFile(path, options), options, tally):
            if not (key := options.clean(found.text)):
                continue
            if found.id is not None and owners.setdefault(found.id, key) != key:
                tally.bad(path, found.line, f"the id {found.id} already belongs to another text")
                continue
            if key not in first or (found.id is not None and first[key][0] is None):
                # Line breaks stay, since the text is shown as an answer.
                first[key] = found.id, key if options.redact or found.text == key else as_shown(found.text)
            elif found.counts:
                tally.skip(DUPLICATE)
            counts[key] += found.counts
    candidates: dict[Id, str] = {}
    for index, (key, (own_id, text)) in enumerate(first.items()):
        if max(1, counts[key]) < min_count:
            tally.skip(f"said fewer than {min_count} times")
        else:
            candidates[own_id if own_id is not None else f"#{index}" if owners else index] = text
    if not candidates:
        report_reading(name, tally)
        raise UserError(f"{name} holds no candidates{'. Lower --min-count' if first else '. Check the file'}.")
    return candidates, tally


def read_candidates(name: str, given: RowOptions, min_count: int = 1) -> dict[Id, str]:
    """Each distinct text by its id, which is the user's, or else its index among the distinct texts, from 0."""
    candidates, tally = candidates_and_tally(name, TaskOptions.build(given.model_dump()), min_count)
    report_reading(name, tally)
    return candidates


def _has_task_columns(name: str, options: TaskOptions) -> bool:
    named = options.named_columns
    source = InputFile(expand_inputs([name], DOCUMENTS)[0], options)
    is_table = source.container != "text" or ".csv" in source.path.suffixes or _has_columns(source)
    if "response" not in named or (column_numbers(named) and not is_table):
        return False
    return open_table(source, lambda table: has_named_columns(table.header, named)) is not None


@contextmanager
def pool_options(options: TaskOptions) -> Iterator[RowOptions]:
    """The pool has a format of its own. The task file's --columns apply only if the pool has all those columns too."""
    columns = options.columns if _has_task_columns(str(options.candidates), options) else None
    try:
        yield RowOptions(
            redact=options.redact, encoding=options.encoding, skip_bad_rows=options.skip_bad_rows, columns=columns
        )
    except UserError as error:
        if "--columns" not in str(error):
            raise
        raise UserError(
            f"{error} Here those flags describe the task file, so call the pool's column `text` instead."
        ) from None


def read_pool(options: TaskOptions) -> Iterable[str]:
    if not options.candidates:
        return ()
    with pool_options(options) as own:
        return map(options.clean, read_candidates(options.candidates, own).values())


def as_shown(text: str) -> str:
    return unicodedata.normalize("NFC", valid_unicode(text).replace("\r\n", "\n").strip())
