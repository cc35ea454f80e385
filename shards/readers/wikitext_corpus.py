"""WikiText-2 and WikiText-103 (Merity et al. 2016), as text files or as the Hub's Parquet with a row for each line."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.records import HOLE, Document, Reader, Record, prose
from shards.text.files.inputs import InputFile
from shards.text.files.opening import MAX_RECORD_SIZE, too_large
from shards.text.read_stats import ReadStats
from shards.text.tables.columnar import column_names, columnar_rows

_TITLE = re.compile(r" ?= ([^=].*) = ?\n?")
_HEADING = re.compile(r" ?= = .* = = ?\n?")
# The corpus has spaces around every punctuation mark, and @ signs where a word or a number was split.
_SPACING = [
    (re.compile(r" @([-,.])@ "), r"\1"),
    (re.compile(r'" ([^"]*) "'), r'"\1"'),
    (re.compile(r" (?=[,.;:!?%)\]]|'(?:s|t|re|ve|ll|d|m)\b|n't\b)|(?<=[(\[$£]) |(?<=s) (?=' )"), ""),
    (re.compile(r"<unk>|<formula>"), HOLE),
]


def _lines(source: InputFile, stats: ReadStats) -> Iterator[str]:
    if source.container == "parquet":
        return (str(row.get("text") or "") for row in columnar_rows(source))
    return (line for _, line in source.lines(stats))


def _recognises(source: InputFile) -> bool:
    lines = source.head_lines
    if source.container == "parquet" and column_names(source) == ["text"]:
        lines = list(itertools.islice(_lines(source, ReadStats()), 50))
    first = next((line for line in lines if line.strip()), "")
    # Wiki markup and AsciiDoc have such titles too, but no space before a full stop.
    return bool(_TITLE.fullmatch(first)) and any(line.rstrip().endswith(" .") for line in lines)


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    title, size, before, has_unknown = "", 0, "", False
    paragraphs: list[str] = []
    for line, after in itertools.pairwise(itertools.chain(_lines(source, stats), [""])):
        stats.good_lines += 1
        # The legend of a table has the same form, but no blank lines around it.
        if (opening := _TITLE.fullmatch(line)) and not before.strip() and not after.strip():
            if title or paragraphs:
                yield None, [title, paragraphs]
            title, paragraphs, size = opening[1], [], 0
        elif line.strip() and not opening and not _HEADING.fullmatch(line):
            paragraphs.append(line)
            if (size := size + len(line)) > MAX_RECORD_SIZE:
                raise too_large(f"An article of {source.path}")
            if not has_unknown and (has_unknown := "<unk>" in line):
                warn(f"{source.path} has <unk> for rare words; those sentences are dropped. Use WikiText's raw files.")
        before = line
    if not title:
        raise UserError(f"{source.path} has no line such as ' = Title = ', which WikiText has. Check --format.")
    yield None, [title, paragraphs]


def _detokenized(text: str) -> str:
    for pattern, replacement in _SPACING:
        text = pattern.sub(replacement, text)
    return text


def _assemble(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    title, paragraphs = records[0]
    return prose(map(_detokenized, paragraphs), options, stats, _detokenized(title).replace(HOLE, ""), has_holes=True)


READER = Reader(_recognises, _read, _assemble, "articles")
