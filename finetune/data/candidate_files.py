"""The candidates in one file: text lines, a Markdown page, rows with a text and perhaps an id, or any task file."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from finetune.data.examples import TaskOptions
from finetune.data.faq import Id
from finetune.data.readers import detect_task_format, examples_in
from finetune.data.readers.pairs import examples_with_rows
from polyenc_core.errors import UserError
from shards.readers.exchanges import texts_in
from shards.readers.markdown import blocks_of, read_page
from shards.readers.prose_evidence import is_log_mail_or_page
from shards.readers.shapes import choose_columns, shape_of
from shards.text.columns.mapping import Columns, advice, choose_one, holds_lists, mapped_columns, rows_with_columns
from shards.text.columns.missing import missing_columns
from shards.text.files.inputs import InputFile
from shards.text.files.splits import is_markdown
from shards.text.options import valid_unicode
from shards.text.read_stats import BadRecord, ColumnMapping, ReadStats
from shards.text.roles import COLUMN_NAMES, Named, columns_for, find_roles, has_named_columns
from shards.text.tables.lists import as_list
from shards.text.tables.table import Row, Table, cell_text, open_table

_AS_LINES = " To take each whole line as a candidate, add --format lines."
_WRONG = "a wrong answer"
# These list candidates. The negatives of other formats are answers that a label calls wrong.
_WITH_CANDIDATES = ("dstc7", "personachat", "convai2", "parlai")


class Found(NamedTuple):
    line: int
    id: Id | None
    # Empty for an out-of-scope question.
    text: str
    # A task file's other candidates were not said there, so they do not count towards --min-count.
    counts: bool = True
    row: Row = {}  # noqa: RUF012  (It is never changed.)
    # The turns that it answers.
    context: Sequence[str] = ()
    # Its text without the title, if it has one.
    body: str | None = None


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
    named = source.options.named_columns
    role, fitting = _text_columns(named, table.header)
    chosen = choose_one(source, table, role, fitting) if "candidate" not in fitting[0] else fitting[:1]
    is_document = role == "text" and "text" not in named and not holds_lists(table, chosen[0])
    title = [name for name in table.header if name == "title" != chosen[0] and is_document]
    used = {role: title + chosen, **find_roles(table.header, named, "id", others=False)}
    if chosen != ["candidates"]:
        used |= find_roles(table.header, named, "candidates")
    # A label says whether an answer is right. Beside a document it is a topic.
    is_answer = role == "response" or chosen[0] in COLUMN_NAMES["response"]
    columns = mapped_columns(source, table, used, (lambda row: str(row.get(chosen[0]))) if is_answer else None)
    columns.listed.update(name for name in chosen if holds_lists(table, name))
    return columns


def _in_row(line: int, row: Row, columns: Columns, texts: list[str], context: Sequence[str] = ()) -> Iterator[Found]:
    if not all(text.strip() for text in texts):
        raise BadRecord(f"its {(columns.used.get('response') or columns.used['text'])[0]} is empty")
    name = columns.cell(row, "id") if len(texts) == 1 else None
    name = name if type(name) is int else valid_unicode(cell_text(name, "the id")).strip() or None
    yield from (Found(line, name, text, True, row, context) for text in texts)
    listed = texts_in(columns.cell(row, "candidates") or [], "a candidate")
    yield from (Found(line, None, text, False) for text in listed)


def _texts(cell: object) -> list[str]:
    """A text that only looks like a list stays whole. Columns of lists have been read already."""
    return [cell] if isinstance(cell, str) and cell.startswith("[") else texts_in(cell, "the text")


def _from_table(source: InputFile, table: Table, stats: ReadStats) -> Iterator[Found]:
    for line, row, columns in rows_with_columns(source, table, partial(_columns, source), stats):
        with stats.record_at(source.path, line):
            cells = columns.cells(row, "response") + columns.cells(row, "text")
            texts = [text for cell in cells for text in _texts(cell)]
            body = None
            if len(columns.used.get("text", ())) > 1:
                body = "\n".join(_texts(cells[-1])) if columns.used["text"][0] == "title" else None
                texts = ["\n".join(text for text in texts if text.strip())]
            labels = as_list(columns.cell(row, "label")) if columns.has_label(row) else []
            if columns.is_right and labels:
                judged = zip(texts, itertools.cycle(map(columns.is_right, labels)))
                right = [text for text, is_right in judged if is_right]
                stats.skip(_WRONG, len(texts) - len(right))
                texts = right
            yield from (
                found._replace(body=body) if found.counts else found for found in _in_row(line, row, columns, texts)
            )


def _from_pairs(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Found]:
    """The examples that `finetune` reads."""
    for example, row, columns in examples_with_rows(source, options, stats):
        with stats.record_at(source.path, example.line):
            context = [turn for turn in example.context if turn.strip()]
            if example.is_out_of_scope:
                if options.skip_bad_rows or not context:
                    raise BadRecord("the response is empty")
                yield Found(example.line, None, "", row=row, context=context)
            stats.skip(_WRONG, bool(example.negatives and not example.responses))
            yield from _in_row(example.line, row, columns, example.responses, context)


def _holds_documents(source: InputFile) -> bool:
    """To `finetune`, a text beside its category is a question and its answer. Here it may be a document as well."""
    named = source.options.named_columns
    table = open_table(source, lambda table: shape_of(table, named, for_task=True) == "pair")
    if table is None or "response" in named or columns_for("context", table.header, named, others=False):
        return False
    role, texts = _text_columns(named, table.header, others=False)
    if role != "text" or not texts or any(name.startswith("intent") for name in table.header):
        return False
    if "title" in table.header or columns_for("id", table.header, named, others=False):
        return True
    used = choose_columns(source, table, "pair", for_task=True).used
    question, answer = "+".join(used["context"]), used["response"][0]
    raise UserError(
        f"{source.path}: the columns {texts[0]} and {answer} could each be the candidates. For documents, add "
        f"{advice(source, text=texts[0])}. For questions and their answers, add "
        f"{advice(source, context=question, response=answer)}."
    )


def _has_ids(source: InputFile) -> bool:
    head = [line.split("\t") for line in source.head_lines if line.strip()]
    return all(len(fields) == 2 and len(fields[0].split()) == 1 and fields[0][-1] not in "?!" for fields in head)


def has_columns(source: InputFile) -> bool:
    tabs = ["\t" in line.strip() for line in source.head_lines if line.strip()]
    return sum(tabs) >= 0.8 * len(tabs) and not _has_ids(source)


def _from_lines(source: InputFile, stats: ReadStats) -> Iterator[Found]:
    """A text on each line, or an id, a tab and a text, as in DSTC7's pool."""
    has_ids = _has_ids(source)
    for line, content in source.lines(stats):
        name, tab, text = content.partition("\t")
        yield Found(line, name.strip(), text) if has_ids and tab else Found(line, None, content.replace("\t", " "))


def _from_markdown(source: InputFile, stats: ReadStats) -> Iterator[Found]:
    """A page is one candidate. Its title and its file's path can be named as fields."""
    blocks = blocks_of(read_page(source, stats))
    row = {"title": blocks[0].text if blocks and blocks[0].kind == "heading" else "", "path": str(source.path)}
    stats.mappings[source.path] = ColumnMapping(["title", "text", "path"], {"text": ["title", "text"]})
    if blocks:
        yield Found(1, None, "\n".join(block.text for block in blocks), row=row)
    else:
        stats.skip("a page without text")


def found_in(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Found]:
    if options.format == "lines":
        yield from _from_lines(source, stats)
        return
    if options.format == "markdown" or (not options.format and is_markdown(source.path.name)):
        yield from _from_markdown(source, stats)
        return
    named = options.named_columns
    task = None if "text" in named and not options.reply_role else detect_task_format(source)
    if task == "pairs" and "text" not in named and not _holds_documents(source):
        yield from _from_pairs(source, options, stats)
        return
    if task not in (None, "starspace", "pairs"):
        for example in examples_in(source, options, stats):
            yield from (Found(example.line, None, text) for text in example.responses)
            if task in _WITH_CANDIDATES:
                yield from (Found(example.line, None, text, False) for text in example.negatives)
            else:
                stats.skip(_WRONG, len(example.negatives))
        return
    is_table = source.is_json_lines or source.is_json_array or source.container != "text" or bool(options.columns)
    is_table = is_table or bool({".csv", ".jsonl"} & {suffix.lower() for suffix in source.path.suffixes})

    def accepts(table: Table) -> bool:
        # In plain lines, a reply such as "Answer" or "yes, text" must not pass for a header.
        has_two_roles = len(find_roles(table.header, named, *COLUMN_NAMES, others=False)) > 1
        is_likely = is_table or has_two_roles or source.path.suffix == ".tsv"
        return is_likely and bool(_text_columns(named, table.header)[1])

    if table := open_table(source, accepts):
        yield from _from_table(source, table, stats)
    elif is_table or (task is None and has_columns(source)):
        raise missing_columns(source, "a candidate's text", "text", otherwise=_AS_LINES * (source.container == "text"))
    elif not _has_ids(source) and is_log_mail_or_page(source.head_lines):
        raise UserError(
            f"{source.path} is not a known format: it is a log, mail or markup. "
            f'Convert it to JSON Lines, with {{"text": "..."}} for each candidate.{_AS_LINES}'
        )
    else:
        yield from _from_lines(source, stats)
