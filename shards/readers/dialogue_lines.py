"""A conversation on each line: with marks such as __eou__ between its turns, or with a label and tabs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shards.config import CorpusOptions
from shards.readers.records import LABELLED_WRONG, Reader, Record
from shards.readers.rows import assemble_row, has_header
from shards.readers.turns import marked_turns, with_response_flags
from shards.text.columns.labels import truth
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ReadStats


class Labelled(NamedTuple):
    line: int
    context: list[str]
    response: str
    is_right: bool


def _first_lines(source: InputFile) -> list[str]:
    return [] if source.options.columns else source.filled_lines[:50]


def is_labelled_tsv(source: InputFile) -> bool:
    lines = _first_lines(source)
    labelled = sum(bool(re.match(r"[01](\.0)?\t.*\t", line)) for line in lines)
    return labelled >= max(1, 0.8 * len(lines)) and (labelled == len(lines) or not has_header(source))


def labelled_lines(source: InputFile, stats: ReadStats) -> Iterator[Labelled]:
    for line, content in source.lines(stats):
        if content.strip():
            label, *texts = content.rstrip("\n").split("\t")
            with stats.record_at(source.path, line):
                if len(texts) < 2:
                    raise BadRecord("a label, a context and a response are needed, with tabs between them")
                if (is_right := truth(label.strip().removesuffix(".0"))) is None:
                    raise BadRecord(f"the label is '{label[:20]}', not 0 or 1")
                yield Labelled(line, texts[:-1], texts[-1], is_right)


def _read_labelled(source: InputFile, _: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    for row in labelled_lines(source, stats):
        if row.is_right:
            yield None, {"turns": [*((turn, False) for turn in row.context), (row.response, True)]}
        else:
            stats.drop(LABELLED_WRONG)


def _is_marked(source: InputFile) -> bool:
    lines = _first_lines(source)
    marked = [bool(marked_turns(line)) for line in lines]
    is_csv = ".csv" in source.path.suffixes and not all(marked[:1])
    return sum(marked) >= max(1, 0.8 * len(lines)) and not is_csv and not has_header(source)


def _read_marked(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    for line, content in source.lines(stats):
        if turns := marked_turns(content):
            yield None, {"turns": with_response_flags(turns, options)}
        elif content.strip():
            stats.bad(source.path, line, "it has no marks between its turns, such as __eou__")


LABELLED_READER = Reader(is_labelled_tsv, _read_labelled, assemble_row, "lines", general=True)
MARKED_READER = Reader(_is_marked, _read_marked, assemble_row, "lines", general=True, filters=("reply_role",))
