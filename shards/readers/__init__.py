"""Corpus readers. A new format is one module and one row of `READERS`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers import (
    chat,
    dialogue_lines,
    episodes,
    markdown,
    mediawiki,
    plain,
    reddit,
    replies,
    rows,
    tars,
    wikiextractor,
    wikitext_corpus,
)
from shards.readers.records import Document, Reader, Record
from shards.text.files.inputs import InputFile, expand_corpus
from shards.text.read_stats import BAD_LINE, ReadStats

# The first that recognises a file reads it, so the particular come before the general.
READERS: dict[str, Reader] = {
    "webdataset": tars.READER,
    "markdown": markdown.READER,
    "reddit": reddit.READER,
    "convokit": replies.CONVOKIT_READER,
    "mediawiki": mediawiki.READER,
    "wikiextractor": wikiextractor.READER,
    "wikitext": wikitext_corpus.READER,
    "replies": replies.READER,
    "chat": chat.READER,
    "jsonl": rows.JSONL_READER,
    "parquet": rows.PARQUET_READER,
    "arrow": rows.ARROW_READER,
    "convai2": episodes.CONVAI2_READER,
    "parlai": episodes.PARLAI_READER,
    "labelled-tsv": dialogue_lines.LABELLED_READER,
    "dialogue-lines": dialogue_lines.MARKED_READER,
    "table": rows.TABLE_READER,
    "book": plain.BOOK_READER,
    "text": plain.TEXT_READER,
}


def detect_format(source: InputFile) -> str:
    named = source.named_format(READERS, "corpus")
    if named is None and source.has_suffix(".json", ".jsonl") and source.container == "text" and not source.is_json:
        return "jsonl"  # Its lines are then reported as bad, instead of being trained on as prose.
    return named or next(name for name, reader in READERS.items() if reader.recognises(source))


def check_filters(names: Sequence[str], options: CorpusOptions) -> None:
    """Refuse a filter that none of the inputs' formats has."""
    filters = {key for reader in READERS.values() for key in reader.filters}
    unused = {key for key in filters if getattr(options, key) != CorpusOptions.model_fields[key].default}
    for path in expand_corpus(names) if unused else ():
        if not (source := InputFile(path, options)).is_empty:
            unused.difference_update(READERS[detect_format(source)].filters)
        if not unused:
            return
    if unused:
        formats = ", ".join(name for name, reader in READERS.items() if min(unused) in reader.filters)
        raise UserError(
            f"{options.spelling(min(unused))} applies only to the formats {formats}, and no input has one. "
            "Leave it out, or filter the inputs beforehand."
        )


class FileStats(ReadStats):
    """The counts of one file, which fails when too much of the file is bad."""

    def __init__(self, path: Path, name: str, allowed: float, strict: bool) -> None:
        super().__init__(strict)
        self._path, self._name, self._allowed = path, name, allowed

    def bad(self, path: Path, line: int, reason: str) -> None:
        super().bad(path, line, reason)
        self.check_hope()

    def check_hope(self) -> None:
        if self.skipped[BAD_LINE] > 5000:
            self.check(max(0.5, self._allowed))  # A hopeless file fails now, not hours later.

    def check(self, fraction: float) -> None:
        bad = self.skipped[BAD_LINE]
        count = max(self.read, self.good_lines + bad)
        if bad > fraction * count:
            raise UserError(
                f"{self._path}: {bad:,} of {count:,} records are bad when read as {self._name}, "
                f"which is over {100 * self._allowed:g}%:\n  " + "\n  ".join(self.bad_lines) + "\n"
                "Fix the file, name its format with --format, or allow more with --set max_bad_share=FRACTION."
            )


def read_records(source: InputFile, name: str, options: CorpusOptions, total: ReadStats) -> Iterator[Record]:
    """A file's records, unless too many of its lines are bad."""
    stats = FileStats(source.path, name, options.max_bad_share, total.strict)
    stats.mappings = total.mappings
    yield from source.limit.take(READERS[name].records(source, options, stats), lambda record: len(str(record[1])))
    stats.check(options.max_bad_share)
    total.add(stats)


def assemble_in_memory(
    records: Iterable[Record], name: str, options: CorpusOptions, stats: ReadStats
) -> Iterator[Document]:
    """Documents without a build: whole ones as they come, and threads once all records have been seen."""
    threads: dict[str, list[Any]] = defaultdict(list)
    for key, record in records:
        if key is not None:
            threads[key].append(record)
        elif document := READERS[name].assemble([record], options, stats):
            yield document
    yield from filter(None, (READERS[name].assemble(thread, options, stats) for thread in threads.values()))
