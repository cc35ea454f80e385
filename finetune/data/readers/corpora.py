"""Tasks made from what `shard` reads: each turn answers those before it, and a sentence finds its article."""

import hashlib
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from finetune.data.examples import MAX_TURNS, Example, TaskOptions, TaskReader, opening_of
from finetune.data.readers.pairs import with_labelled_negatives
from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers import assemble_in_memory, detect_format, read_records
from shards.readers.records import Document, conversation
from shards.readers.rows import turns_of_row
from shards.readers.shapes import choose_columns, shape_of
from shards.text.columns.mapping import Columns, rows_with_columns
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats
from shards.text.roles import columns_for
from shards.text.tables.table import Table, open_table

_ONLY_CONVERSATIONS = ("reddit", "convokit", "replies", "chat", "dialogue-lines")


def _as_corpus(source: InputFile) -> tuple[InputFile, CorpusOptions]:
    shared = {key: getattr(source.options, key) for key in ("columns", "reply_role", "redact", "encoding")}
    options = CorpusOptions.build({**shared, "max_bad_share": 1, "drop_duplicates": False})
    return InputFile(source.path, options, source.split, source.limit), options


def _documents(source: InputFile, kind: str, stats: ReadStats) -> Iterator[Document]:
    corpus, options = _as_corpus(source)
    name, counts = detect_format(corpus), ReadStats(strict=stats.strict, mappings=stats.mappings)
    for document in assemble_in_memory(read_records(corpus, name, options, counts), name, options, counts):
        if document.kind == kind:
            yield document
        else:
            counts.skip(f"{document.kind}, not {kind}")
    stats.skipped.update(counts.skipped)
    stats.bad_lines += counts.bad_lines


def _table_of_turns(source: InputFile) -> Table | None:
    is_rows = source.is_json_lines or source.is_json_array or source.container != "text" or source.options.columns
    if not (is_rows or {",", "\t", ";"}.intersection(source.first_line)):
        return None
    return open_table(source, lambda table: shape_of(table, source.options.named_columns, for_task=True) == "turns")


def _holds_conversations(source: InputFile) -> bool:
    return detect_format(_as_corpus(source)[0]) in _ONLY_CONVERSATIONS or _table_of_turns(source) is not None


def _examples_of(document: Document, dialogue: str) -> Iterator[Example]:
    for index in (index for index, is_response in enumerate(document.is_response) if is_response):
        earlier: list[str] = []
        parent = document.parents[index]
        while parent >= 0 and len(earlier) < MAX_TURNS:
            earlier.append(document.texts[parent])
            parent = document.parents[parent]
        yield Example(earlier[::-1], [document.texts[index]], dialogue=dialogue)


def _judged_conversations(source: InputFile, table: Table, stats: ReadStats) -> Iterator[Example]:
    """A conversation's label is about its last response, which is a negative if the label says wrong."""
    _, options = _as_corpus(source)
    for line, row, columns in rows_with_columns(source, table, partial(_turn_columns, source), stats):
        with stats.record_at(source.path, line):
            is_wrong, counts = columns.is_wrong(row), ReadStats()
            document = conversation(turns_of_row(row, columns, options), options, counts)
            stats.skipped.update(counts.skipped)
            if document is None:
                continue
            *earlier, last = _examples_of(document, opening_of(document.texts))
            yield from [replace(last, responses=[], negatives=last.responses)] if is_wrong else [*earlier, last]


def _turn_columns(source: InputFile, table: Table) -> Columns:
    return choose_columns(source, table, "turns", for_task=True)


def _read_conversations(source: InputFile, _: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    table = None if detect_format(_as_corpus(source)[0]) in _ONLY_CONVERSATIONS else _table_of_turns(source)
    has_label = table is not None and columns_for("label", table.header, source.options.named_columns)
    if table is not None and has_label and _turn_columns(source, table).is_right:
        yield from with_labelled_negatives(_judged_conversations(source, table, stats), source)
        return
    for number, document in enumerate(_documents(source, "conversation", stats)):
        yield from _examples_of(document, str(number))


def _search_example(title: str, sentences: list[str], line: int, stats: ReadStats) -> Iterator[Example]:
    """The draw follows from the article alone, so the query is the same in any file and any run."""
    if len(set(sentences)) < 2:
        stats.drop("fewer than two sentences")
        return
    draw = int.from_bytes(hashlib.sha256(f"{title}\n{sentences[0]}".encode()).digest()[:8])
    query = sentences[draw % len(sentences)]
    article = " ".join([title, *(sentence for sentence in sentences if sentence != query)])
    yield Example([query], [article], line=line, dialogue=title or article, id=title)


def _read_wikipedia(source: InputFile, _: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    for document in _documents(source, "prose", stats):
        yield from _search_example(document.title, document.texts, 0, stats)


def _is_starspace(source: InputFile) -> bool:
    """A table has as many tabs in each line, and articles do not."""
    lines = [line.strip() for line in source.head_lines if line.strip()]
    tabs = [line.count("\t") for line in lines]
    if len(set(tabs)) < 2 or statistics.median(tabs) < 2 or source.options.columns:
        return False
    return tabs[0] < max(tabs) or len(lines[0]) > 30 * (tabs[0] + 1)


def _read_starspace(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    if not any("\t" in line for line in source.head_lines):
        raise UserError(f"{source.path} has no tabs between an article's sentences. Check --format.")
    for line, content in source.lines(stats):
        if fields := [text for text in map(options.clean, content.split("\t")) if text]:
            yield from _search_example(fields[0], fields[1:], line, stats)


CONVERSATIONS_READER = TaskReader(_holds_conversations, _read_conversations)
WIKIPEDIA_READER = TaskReader(
    lambda source: detect_format(_as_corpus(source)[0]) in ("mediawiki", "wikiextractor", "wikitext"), _read_wikipedia
)
STARSPACE_READER = TaskReader(_is_starspace, _read_starspace)
