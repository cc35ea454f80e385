"""Markdown: a file is a document, without its front matter, code and markup."""

import html
import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.prose_evidence import doubt_about
from shards.readers.records import Document, Reader, Record, prose
from shards.text.files.inputs import InputFile
from shards.text.files.splits import is_markdown
from shards.text.read_stats import ReadStats

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# The parser takes hundreds of bytes for each character, and its time grows faster than a paragraph does.
MAX_PAGE_CHARACTERS = 2**21
_PIECE_CHARACTERS = 20_000
_FRONT_MATTER = re.compile(r"""(?s)\s*(---|\+\+\+)[ \t]*\n(?=#|["\w-]+ *[:=])(.*?)\n(?:\1|\.\.\.)[ \t]*(?:\n|$)""")
_TITLE = re.compile(r"(?m)^title *[:=] *(.*)")
# What site generators and GitHub add to CommonMark: shortcodes, callouts, a heading's anchor, MDX's imports.
_EXTENSIONS = re.compile(
    r"(?m)\{\{[<%][^{}]{0,500}\}\}|\{%[^{}]{0,500}%\}|\{#[\w-]+\}|\[![A-Z]+\]"
    r"|^(?::::|!!! ).*|^import .{1,200} from ['\"].*"
)
_HIDDEN_HTML = re.compile(r"(?i)\s*<(script|style|pre|!--)")
_TAG = re.compile(r"<[^<>]*>")


class Block(NamedTuple):
    kind: Literal["heading", "paragraph", "row"]
    text: str


@cache
def _parser() -> "MarkdownIt":
    """It parses blocks only, so that each paragraph's tokens can be made and dropped in turn."""
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default", {"html": True, "maxNesting": 30}).disable("inline")


def _inline_text(markup: str, references: dict[str, Any]) -> str:
    parser, markup, texts = _parser(), _EXTENSIONS.sub("", markup), []
    for start in range(0, len(markup), _PIECE_CHARACTERS):
        for token in parser.inline.parse(markup[start : start + _PIECE_CHARACTERS], parser, references, []):
            if token.type in ("text", "text_special", "code_inline"):
                texts.append(token.content)
            elif token.type in ("softbreak", "hardbreak") or token.content.lower().startswith("<br"):
                texts.append(" ")
    return " ".join("".join(texts).split())


def blocks_of(page: str) -> list[Block]:
    """The texts that a reader sees, but for code and pictures. The front matter's title is the first heading."""
    front, references = _FRONT_MATTER.match(page), dict[str, Any]()
    blocks: list[Block] = []
    opened = ""
    for token in _parser().parse(page[front.end() if front else 0 :], references):
        if token.type == "tr_open":
            blocks.append(Block("row", ""))
        elif token.type == "html_block" and not _HIDDEN_HTML.match(token.content):
            blocks.append(Block("paragraph", " ".join(html.unescape(_TAG.sub(" ", token.content)).split())))
        elif token.type == "inline" and opened in ("th_open", "td_open"):
            cells = filter(None, [blocks[-1].text, _inline_text(token.content, references)])
            blocks[-1] = Block("row", "; ".join(cells))
        elif token.type == "inline":
            kind: Literal["heading", "paragraph"] = "heading" if opened == "heading_open" else "paragraph"
            blocks.append(Block(kind, _inline_text(token.content, references)))
        opened = token.type
    blocks = [block for block in blocks if block.text]
    if front and (title := _TITLE.search(front[2])):
        heading = Block("heading", title[1].strip().strip("\"'"))
        blocks[:0] = [heading] if heading.text and blocks[:1] != [heading] else []
    return blocks


def read_page(source: InputFile, stats: ReadStats) -> str:
    lines, size = [], 0
    for _, line in source.lines(stats):
        stats.good_lines += 1
        lines.append(line)
        if (size := size + len(line)) > MAX_PAGE_CHARACTERS:
            raise UserError(
                f"{source.path} is longer than the limit of {MAX_PAGE_CHARACTERS:,} characters for a Markdown page. "
                "Split it into a file for each page or chapter."
            )
    return "".join(lines)


def _recognises(source: InputFile) -> bool:
    """Without its suffix, a page must begin like one and hold prose: a script begins with # too."""
    if is_markdown(source.path.name):
        return source.container == "text"
    head = "\n".join(source.head_lines).lstrip()
    if not _FRONT_MATTER.match(head) and not re.match(r"#{1,2} .*\n\n", head):
        return False
    paragraphs = [block.text for block in blocks_of(head) if block.kind == "paragraph"]
    return any(text.endswith((".", "。")) for text in paragraphs) and not doubt_about(paragraphs)


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    yield None, read_page(source, stats)


def _assemble(records: list[Any], options: CorpusOptions, stats: ReadStats) -> Document | None:
    return prose((block.text for block in blocks_of(records[0]) if block.kind == "paragraph"), options, stats)


READER = Reader(_recognises, _read, _assemble, "pages")
