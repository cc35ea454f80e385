"""Applying `--redact` to records before they are spilled, so that no intermediate file holds what it removes."""

import dataclasses
import hashlib
import html
from typing import Any

from shards.config import CorpusOptions
from shards.readers.records import Document, Reader
from shards.text.options import clean_text
from shards.text.tally import Tally

_AS_BLANKS = str.maketrans("01", " \t")


def assemble_early(record: Any, reader: Reader, options: CorpusOptions) -> list[Any]:
    """A record that is a whole document becomes that document, which is redacted, with what it adds to the counts."""
    tally = Tally()
    document = reader.assemble([record], options, tally)
    fields = document and {**dataclasses.asdict(document), "parents": list(document.parents)}
    return [fields, tally.to_json()]


def early_document(assembled: list[Any], tally: Tally) -> Document | None:
    tally.add(Tally.from_json(assembled[1]))
    return Document(**assembled[0]) if assembled[0] else None


def redact_strings(value: Any, options: CorpusOptions) -> Any:
    """For a part of a thread, which must wait for the others. Its texts are redacted again once markup is gone.

    Ids and speakers must stay distinct, so a changed string ends in a hash. That is spelled in blanks, which cleaning
    takes off a text.
    """
    if isinstance(value, list | tuple):
        return [redact_strings(item, options) for item in value]
    if isinstance(value, dict):
        return {key: redact_strings(item, options) for key, item in value.items()}
    if not isinstance(value, str) or value == (options.reply_role or "").strip().casefold():
        return value
    text = html.unescape(html.unescape(value))
    if (cleaned := options.clean(text)) == clean_text(text):
        return value
    with_lines = options.redacted(text)  # Markdown is read by lines.
    digest = int.from_bytes(hashlib.sha256(value.encode()).digest()[:6])
    return (with_lines if clean_text(with_lines) == cleaned else cleaned) + f"{digest:048b}".translate(_AS_BLANKS)
