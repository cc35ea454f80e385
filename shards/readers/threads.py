"""Rebuilding a thread from items that name their parents, in any order."""

import html
import re
from collections import defaultdict
from typing import Any

from shards.config import CorpusOptions
from shards.readers.records import NO_PAIR, Document
from shards.text.read_stats import ReadStats

_DELETED = ("[deleted]", "[removed]", "[ Removed by Reddit ]", "[deleted by user]")
_URL = re.compile(r"(?:https?://|www\.)\S+")
_MARKDOWN_LINK = re.compile(r"\[([^\[\]]{0,500})\] ?\((?:[^()\s]|\([^()\s]{0,200}\)){1,2000}(?: \"[^\"]{0,200}\")?\)")
_MARKDOWN_MARKS = re.compile(r"(?m)^[ \t]{0,3}(?:#{1,6} |(?:> ?)+)|\*\*|~~")
_EMPHASIS = re.compile(r"(?<![\w*\\])\*(?=\S)([^*\n]{1,200})(?<=\S)\*(?![\w*])")
_WORD = re.compile(r"\w")
_ENTITY = re.compile(r"&#?\w{1,8};")


def is_deleted(body: str) -> bool:
    return body.strip() in _DELETED


def _without_entities(body: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), body)


def _without_markup(body: str) -> tuple[str, bool]:
    """The text as its readers saw it, and whether it holds only links."""
    # The dumps escape entities that authors had typed themselves a second time.
    for _ in range(2 if "&" in body else 0):
        body = _without_entities(body)
    link_only = False
    if "://" in body or "www." in body or "](" in body:
        link_only = not _WORD.search(_URL.sub("", _MARKDOWN_LINK.sub("", body)))
        body = _MARKDOWN_LINK.sub(r"\1", body)
    if "*" in body or ">" in body or "#" in body or "~" in body:
        body = _EMPHASIS.sub(r"\1", _MARKDOWN_MARKS.sub("", body))
    return body.replace("\u200b", ""), link_only


def assemble_thread(
    items: list[Any], options: CorpusOptions, stats: ReadStats, is_markdown: bool = True
) -> Document | None:
    """`items` are [id, parent id, text, may respond]. A reply to a dropped item starts a new chain."""
    texts: dict[str, tuple[str | None, str, bool]] = {}
    ids: set[str] = set()
    replies: set[tuple[str | None, str]] = set()
    for item_id, parent, body, may_respond in sorted(items, key=lambda item: item[0]):
        body, link_only = _without_markup(body) if is_markdown else (_without_entities(body), False)
        text = options.clean(body)
        if item_id in ids or (options.drop_duplicates and (parent, text) in replies):
            stats.skip("duplicate")
        elif not text:
            stats.skip("empty")
        elif link_only and options.drop_link_only:
            stats.skip("link only")
        else:
            texts[item_id] = parent, text, may_respond
            replies.add((parent, text))
        ids.add(item_id)

    children: dict[str | None, list[str]] = defaultdict(list)
    for item_id, (parent, _, _) in texts.items():
        children[parent if parent in texts else None].append(item_id)
    ordered: list[str] = []
    parents: list[int] = []
    # Items whose parents form a loop are never reached from a root.
    pending = [(root, -1) for root in reversed(children[None]) if root in children]
    while pending:
        item_id, parent_index = pending.pop()
        pending += [(child, len(ordered)) for child in reversed(children.get(item_id, []))]
        ordered.append(item_id)
        parents.append(parent_index)
    is_response = [parent >= 0 and texts[item_id][2] for item_id, parent in zip(ordered, parents, strict=True)]
    kept = len(ordered) if any(is_response) else 0
    stats.kept += kept
    stats.skip(NO_PAIR, len(texts) - kept)
    return Document("conversation", [texts[item_id][1] for item_id in ordered], parents, is_response) if kept else None
