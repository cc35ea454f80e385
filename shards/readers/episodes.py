"""ParlAI's two text formats: ConvAI2's numbered lines, and tab-separated `key:value` fields."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.records import Reader, Record
from shards.readers.rows import assemble_row
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats

SILENCE = "__SILENCE__"
_NUMBERED = re.compile(r"(\d{1,9}) (.*)", re.DOTALL)


class Entry(NamedTuple):
    """One line of a dialogue."""

    line: int
    episode: int
    # What comes before the labels: the partner's turn, a persona, or nothing.
    texts: list[str]
    labels: list[str]
    candidates: list[str]
    # The partner says nothing, so that the other speaker opens the dialogue.
    is_silent: bool


Entries = Callable[[InputFile, ReadStats], Iterator[Entry]]


def is_convai2(source: InputFile) -> bool:
    lines = source.filled_lines[:50]
    numbered = sum(bool(_NUMBERED.match(line)) for line in lines)
    return source.first_line.startswith("1 ") and numbered >= 0.8 * len(lines) and any("\t" in line for line in lines)


def convai2_entries(source: InputFile, stats: ReadStats) -> Iterator[Entry]:
    """Each line is `number text TAB label TAB TAB candidates`."""
    previous = start = 0
    for line, content in source.lines(stats):
        if not content.strip():
            continue
        if not (numbered := _NUMBERED.match(content.rstrip("\n"))):
            stats.bad(source.path, line, "it does not start with its number in the dialogue")
            continue
        if int(numbered[1]) <= previous:
            start = line
        previous = int(numbered[1])
        text, *fields = numbered[2].split("\t")
        candidates = fields[2].split("|") if len(fields) > 2 and fields[2].strip() else []
        is_silent = text.strip() == SILENCE
        yield Entry(line, start, [] if is_silent else [text], fields[:1], candidates, is_silent)


def is_parlai(source: InputFile) -> bool:
    return bool(re.search(r"(^|\t)text:", source.first_line)) and any(
        re.search(r"(^|\s)(eval_)?labels:", line) for line in source.head_lines[:50]
    )


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def _items(field: str) -> list[str]:
    return [_unescaped(item) for item in field.split("|")] if field else []


def parlai_entries(source: InputFile, stats: ReadStats) -> Iterator[Entry]:
    episode = labelled = 0
    for line, content in source.lines(stats):
        parts = [part.partition(":") for part in content.rstrip("\n").split("\t") if part.strip()]
        if not all(colon for _, colon, _ in parts):
            stats.bad(source.path, line, "a field is not key:value; a tab inside a text is written \\t")
            continue
        if len(parts) == 1 and re.search(r" (eval_)?labels:", content):
            stats.bad(source.path, line, "its fields are separated by spaces, and ParlAI's format needs tabs")
            continue
        fields = {key.strip(): value for key, _, value in parts}
        texts = [turn for turn in _unescaped(fields.get("text", "")).split("\n") if turn.strip() not in ("", SILENCE)]
        written = fields.get("labels", fields.get("eval_labels"))
        labels = [] if written is None else _items(written) or [""]
        labelled += bool(labels)
        if parts:
            yield Entry(line, episode, texts, labels, _items(fields.get("label_candidates", "")), SILENCE in content)
        episode += fields.get("episode_done", "").strip().lower() in ("true", "1")
    if labelled > 1 and not episode:
        raise UserError(
            f"No line of {source.path} has episode_done:True, so it is not known where a dialogue ends. "
            "Add that field to the last line of each dialogue."
        )


def _read(entries: Entries, source: InputFile, _: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    """Personas, passages and the opening turn are only context."""
    for _episode, episode_entries in itertools.groupby(entries(source, stats), lambda entry: entry.episode):
        turns: list[tuple[str, bool]] = []
        has_begun = False
        for entry in episode_entries:
            stats.good_lines += 1
            turns += [(text, has_begun and len(entry.texts) == 1) for text in entry.texts]
            turns += [(label, has_begun or bool(entry.texts)) for label in entry.labels[:1]]
            has_begun = has_begun or bool(entry.labels)
        yield None, {"turns": turns}


CONVAI2_READER = Reader(is_convai2, partial(_read, convai2_entries), assemble_row, "dialogues", general=True)
PARLAI_READER = Reader(is_parlai, partial(_read, parlai_entries), assemble_row, "dialogues", general=True)
