"""Plain text. In a `book` a blank line ends a paragraph; in `text` a line does, and a blank line ends a document."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shards.config import CorpusOptions
from shards.readers.prose_evidence import check_prose
from shards.readers.records import Document, Reader, Record, prose
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats
from shards.text.sentences import is_hard_wrapped, split_sentences

# BookCorpus comes as one file of gigabytes with no mark between books.
MAX_DOCUMENT_CHARACTERS = 4_000_000
_LINES_WITHOUT_A_BREAK = 20
_BOOK_START = re.compile(r"(?i)\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG|\*END\*.{0,8}SMALL PRINT")
_BOOK_END = re.compile(r"(?i)\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG|End of (the |this )?Project Gutenberg")


def _header_end(source: InputFile) -> int:
    """The number of the last line of Project Gutenberg's header, or 0."""
    return next((number for number, line in enumerate(source.head_lines, 1) if _BOOK_START.match(line)), 0)


def _is_book(source: InputFile) -> bool:
    lines = source.head_lines
    runs = [len(list(run)) for filled, run in itertools.groupby(lines, lambda line: bool(line.strip())) if filled]
    paragraph_per_line = len(runs) > 1 and runs.count(1) > 0.7 * len(runs)
    return source.container == "text" and (_header_end(source) > 0 or paragraph_per_line or is_hard_wrapped(lines))


def _check(source: InputFile) -> None:
    if not source.options.format and not _header_end(source):
        check_prose(source)


def _has_a_document_on_each_line(source: InputFile, options: CorpusOptions) -> bool:
    """A story's paragraphs are often a single sentence."""
    lines = source.head_lines
    if options.format or len(lines) < _LINES_WITHOUT_A_BREAK or not all(map(str.strip, lines)):
        return False
    several = [len(split_sentences(line[:2000], options.language)) > 1 for line in lines[:200]]
    return sum(several) >= 0.9 * len(several)


def _books(source: InputFile, stats: ReadStats) -> Iterator[Iterator[str]]:
    """The lines of each book without Project Gutenberg's header and licence. A file may be several books joined."""
    _check(source)

    def numbered() -> Iterator[tuple[int, str]]:
        has_header = _header_end(source) > 0
        book, inside = 0, not has_header
        for _, line in source.lines(stats):
            stats.good_lines += 1
            if line.startswith("*") and _BOOK_START.match(line):
                book, inside = book + 1, True
            elif has_header and _BOOK_END.match(line):
                inside = False
            elif inside:
                yield book, line.strip()

    return ((line for _, line in lines) for _, lines in itertools.groupby(numbered(), lambda item: item[0]))


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for text in texts:
        if size > MAX_DOCUMENT_CHARACTERS:
            yield chunk
            chunk, size = [], 0
        chunk.append(text)
        size += len(text)
    if chunk:
        yield chunk


def _runs(lines: Iterator[str]) -> Iterator[Iterator[str]]:
    return (run for filled, run in itertools.groupby(lines, bool) if filled)


def _read_book(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    for book in _books(source, stats):
        paragraphs = (" ".join(lines) for run in _runs(book) for lines in _chunks(run))
        yield from ((None, document) for document in _chunks(paragraphs))


def _read_text(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    runs = (run for book in _books(source, stats) for run in _runs(book))
    if _has_a_document_on_each_line(source, options):
        return ((None, [line]) for run in runs for line in run)
    return ((None, document) for run in runs for document in _chunks(run))


def _assemble(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    return prose(records[0], options, stats)


BOOK_READER = Reader(_is_book, _read_book, _assemble, "documents", check=_check)
TEXT_READER = Reader(lambda source: source.container == "text", _read_text, _assemble, "documents", check=_check)
