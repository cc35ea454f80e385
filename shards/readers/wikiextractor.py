"""WikiExtractor's output, as `<doc>` blocks or as JSON Lines."""

import html
import re
from collections.abc import Iterator
from typing import Any

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.records import HOLE, Document, Reader, Record, prose
from shards.text.files.inputs import InputFile
from shards.text.files.opening import MAX_RECORD_SIZE, too_large
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.tables.table import cell_text

_OPENING = re.compile(r'<doc id="[^"]*".*? title="(.*)">\s*$')
_LONGEST_OPENING = 4096
# WikiExtractor removes templates without a mark. What shows one: "is about , or", "about long", a formula's number.
_TRACE_OF_HOLE = re.compile(
    r"\b(?:formula|codice)_\d+|(?<=[\w,;:] )(?=[,.](?:\s|$)|\))|(?:^|(?<=\. ))(?=, )|(?<=\w )(?= \w)"
    r"|\b(?:about|approximately|over|up to) (?:long|wide|high|tall|deep)(?=[,.]| and )"
)


def _recognises(source: InputFile) -> bool:
    if source.head_objects or source.is_json_array:
        return not source.options.columns and source.has_keys("id", "url", "title", "text")
    return bool(_OPENING.match(source.first_line[:_LONGEST_OPENING]))


def _blocks(source: InputFile, stats: ReadStats) -> Iterator[tuple[int, dict[str, Any]]]:
    title: str | None = None
    lines: list[str] = []
    start = size = 0
    for number, line in source.lines(stats):
        if line.startswith("<doc ") and (opening := _OPENING.match(line[:_LONGEST_OPENING])):
            if title is not None:
                stats.bad(source.path, start, "this <doc> is never closed")
            title, lines, start, size = opening[1], [], number, 0
        elif title is None:
            if line.strip():
                stats.bad(source.path, number, "text outside any <doc>")
        elif line.strip() == "</doc>":
            yield start, {"title": title, "text": "".join(lines)}
            title = None
        else:
            lines.append(line)
            stats.good_lines += 1
            size += len(line)
            if size > MAX_RECORD_SIZE:
                raise too_large(f"The <doc> at {source.path}, line {start},")
    if title is not None:
        raise UserError(f"{source.path} is cut short: the <doc> at line {start} never ends. Extract or copy it again.")


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    for number, row in source.objects(stats) if source.is_json else _blocks(source, stats):
        with stats.record_at(source.path, number):
            if "text" not in row:
                raise BadRecord("it has no text")
            yield None, [cell_text(row.get("title"), "title"), cell_text(row["text"], "text")]


def _assemble(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    title, text = map(html.unescape, records[0])
    lines = text.strip().splitlines()
    paragraphs = lines[1:] if lines and lines[0].strip() == title.strip() else lines
    return prose((_TRACE_OF_HOLE.sub(HOLE, text) for text in paragraphs), options, stats, title, has_holes=True)


READER = Reader(_recognises, _read, _assemble, "articles", by_lines=True)
