"""Pushshift's monthly dumps of comments (RC_*) and submissions (RS_*)."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shards.config import CorpusOptions
from shards.readers.records import Reader, Record
from shards.readers.threads import assemble_thread, is_deleted
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.tables.table import Table, cell_text, name_text, open_table

_KEYS = ({"id", "parent_id", "link_id", "body"}, {"id", "title", "selftext"})
_FILTERS = (
    "subreddits",
    "exclude_subreddits",
    "drop_deleted",
    "drop_link_only",
    "bot_authors",
    "bot_text",
    "min_score",
)


def _columnar(source: InputFile) -> Table | None:
    """The Hub has the dumps as Parquet."""
    if source.container not in ("parquet", "arrow") or source.options.columns:
        return None
    return open_table(source, lambda table: any(keys.issubset(table.header) for keys in _KEYS))


def _recognises(source: InputFile) -> bool:
    return any(source.has_keys(*keys) for keys in _KEYS) or _columnar(source) is not None


def _full_name(value: object, prefix: str, key: str) -> str:
    name = cell_text(value, key)
    if not name:
        raise BadRecord(f"it has no {key}")
    return name if name.startswith(("t1_", "t3_")) else prefix + name


def _parent(item: dict[str, Any], thread: str, ids_are_base36: bool) -> str:
    """Some months give a parent's id as the number that it spells, and null for the submission."""
    parent = item.get("parent_id", "")
    if type(parent) is int and ids_are_base36:
        name = np.base_repr(parent, 36).lower()
        return thread if f"t3_{name}" == thread else f"t1_{name}"
    return thread if parent is None else _full_name(parent, "t1_", "parent_id")


def _parse(item: dict[str, Any], ids_are_base36: bool) -> tuple[str, str, str | None, str]:
    """The item's thread, id, parent and text."""
    if "body" in item:
        thread = _full_name(item.get("link_id"), "t3_", "link_id")
        parent = _parent(item, thread, ids_are_base36)
        return thread, _full_name(item.get("id"), "t1_", "id"), parent, cell_text(item["body"], "body")
    if "title" not in item:
        raise BadRecord("it has neither a body nor a title")
    name, body = _full_name(item.get("id"), "t3_", "id"), cell_text(item.get("selftext"), "selftext")
    return name, name, None, cell_text(item["title"], "title") + ("" if is_deleted(body) else f"\n{body}")


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    bot_author, bot_text = (re.compile(pattern or "(?!)").search for pattern in (options.bot_authors, options.bot_text))
    table = _columnar(source)
    first = table.head if table else source.head_items or source.head_objects
    ids_are_base36 = not all(name_text(item.get("id")).isdecimal() for item in first)
    for number, item in table.rows(stats) if table else source.objects(stats):
        try:
            thread, name, parent, text = _parse(item, ids_are_base36)
        except BadRecord as error:
            stats.bad(source.path, number, str(error))
            continue
        score = item.get("score")
        if not options.wants_subreddit(name_text(item.get("subreddit"))):
            stats.drop("subreddit left out")
        elif options.drop_deleted and is_deleted(text):
            stats.drop("deleted")
        elif bot_author(name_text(item.get("author"))) or bot_text(text):
            stats.drop("bot")
        elif options.min_score is not None and isinstance(score, int | float) and score < options.min_score:
            stats.drop("low score")
        else:
            yield thread, [name, parent, text, True]


READER = Reader(_recognises, _read, assemble_thread, "items", spans_files=True, by_lines=True, filters=_FILTERS)
