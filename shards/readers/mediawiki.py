"""MediaWiki's XML dumps."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser
from mwparserfromhell.parser.errors import ParserError

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.records import Document, Reader, Record, prose
from shards.readers.wikitext import is_too_broken, paragraphs_of
from shards.text.files.inputs import InputFile
from shards.text.files.opening import HEAD_BYTES, Bounded
from shards.text.read_stats import ReadStats

# Files and categories, by their numbers. Their names differ by language; the dump's header gives them.
_HIDDEN_NAMESPACES = ("-2", "6", "14")
_HIDDEN_PREFIXES = ("file", "image", "media", "category")


class _Pages:
    """A parser target that keeps only the current page, so that memory stays flat."""

    def __init__(self, stream: Bounded) -> None:
        self.finished: list[dict[str, str]] = []
        self.hidden: dict[str, str] = {}
        self._stream, self._key = stream, ""
        self._page: dict[str, str] = {}
        self._text: list[str] = []

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._text, self._key = [], attributes.get("key", "")

    def data(self, text: str) -> None:
        self._text.append(text)

    def end(self, tag: str) -> None:
        name, text = tag.rpartition("}")[2], "".join(self._text)
        if name == "namespace" and self._key in _HIDDEN_NAMESPACES:
            self.hidden[self._key] = text[:100].casefold()
        elif name in ("title", "ns", "redirect", "text"):  # Of several revisions, the last stays.
            self._page[name] = text
            self._stream.renew()
        elif name == "page":
            self.finished.append(self._page)
            self._page = {}
        self._text = []

    def close(self) -> None:
        pass


def _pages(source: InputFile) -> Iterator[tuple[dict[str, str], list[str]]]:
    stream = Bounded(source.utf8(), f"A page of {source.path}")
    pages = _Pages(stream)
    parser: Any = XMLParser(target=pages, encoding="utf-8", forbid_dtd=True)
    try:
        data = stream.read(HEAD_BYTES).lstrip()
        while data:
            parser.feed(data)
            yield from ((page, [*pages.hidden.values()]) for page in pages.finished)
            pages.finished.clear()
            data = stream.read(HEAD_BYTES)
        parser.close()
        yield from ((page, [*pages.hidden.values()]) for page in pages.finished)
    except ParseError as error:
        raise UserError(f"{source.path} is cut short, or not valid XML ({error}). Download it again.") from None
    except DefusedXmlException:
        raise UserError(
            f"{source.path} declares a DTD or entities, which no MediaWiki dump does. Remove them."
        ) from None


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    for page, hidden in _pages(source):
        if page.get("ns", "0").strip() != "0":
            stats.drop("not an article")
        elif "redirect" in page or page.get("text", "")[:20].lstrip().upper().startswith("#REDIRECT"):
            stats.drop("redirect")
        else:
            yield None, [page.get("title", ""), page.get("text", ""), hidden]


def _assemble(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    title, markup, hidden = records[0]
    with suppress(ParserError, RecursionError):
        if not is_too_broken(markup):
            return prose(paragraphs_of(markup, {*_HIDDEN_PREFIXES, *hidden}), options, stats, title, has_holes=True)
    stats.skip("markup that cannot be parsed")
    return None


def _recognises(source: InputFile) -> bool:
    return source.first_line.startswith("<") and any("<mediawiki" in line for line in source.head_lines[:20])


READER = Reader(_recognises, _read, _assemble, "pages")
