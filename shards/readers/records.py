"""What a corpus reader is.

Reading has two halves. `read` runs once over a file and does as little as it can. `assemble` gets all the records
that share a key, from any file, and does the costly work; a build spreads that over all cores.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import regex

from shards.config import CorpusOptions
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ColumnMapping, ReadStats
from shards.text.sentences import split_sentences

Kind = Literal["prose", "conversation"]
# A key and a JSON value. The key is None for a record that is a whole document.
Record = tuple[str | None, Any]
LABELLED_WRONG = "labelled as wrong"
NO_PAIR = "no parent or reply"
# Where a template or a formula stood. It is Unicode's mark for an object that cannot be shown.
HOLE = "\ufffc"
_PARENTHESIS = re.compile(r"( ?)\(([^()]*)\)")
_BETWEEN_WORDS = regex.compile(
    r"(?V1) |(?<=\S)(?=[[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&\p{L}])"
)


@dataclass(frozen=True)
class Document:
    """A forest of texts, depth first. Each response makes a pair with its ancestors (in prose, with its parent)."""

    kind: Kind
    texts: list[str]
    parents: list[int]
    is_response: list[bool]
    title: str = ""


@dataclass(frozen=True)
class Reader:
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, CorpusOptions, ReadStats], Iterator[Record]]
    assemble: Callable[[list[Any], CorpusOptions, ReadStats], Document | None]
    # What `ReadStats` counts.
    unit: str
    # Whether files of this format with different names hold different kinds of text.
    general: bool = False
    # Whether a document's records may lie in several files.
    spans_files: bool = False
    # Whether, in JSON Lines, it gives each line's records before it takes the next, and needs no other line for them.
    by_lines: bool = False
    # Of the settings that only some formats have, those that it applies.
    filters: tuple[str, ...] = ()
    # Refuses a file that would be misread, before any work is done, and says what becomes of a table's columns.
    check: Callable[[InputFile], ColumnMapping | None] = lambda _: None

    def records(self, source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
        """Each is counted as read. `read` itself counts only what it leaves out."""
        for record in self.read(source, options, stats):
            stats.read += 1
            yield record


def chained(chains: Sequence[Sequence[str]], title: str) -> Document:
    """Prose in which each text follows the one before it in its chain."""
    is_response = [position > 0 for chain in chains for position in range(len(chain))]
    parents = [index - 1 if responds else -1 for index, responds in enumerate(is_response)]
    return Document("prose", [text for chain in chains for text in chain], parents, is_response, title)


def _without_parts_with_holes(parenthesis: re.Match[str]) -> str:
    space, parts = parenthesis[1], parenthesis[2].split(";")
    kept = [part for part in parts if HOLE not in part and part.strip(" ,")]
    if kept == parts:
        return parenthesis[0]
    return f"{space}({';'.join(kept).strip(' ,')})" if kept else ""


def halves(sentence: str) -> list[str]:
    """A pair from a text of one sentence, unless it is one word.

    >>> halves("Where is my new card?"), halves("我的卡在哪里"), halves("Thanks!")
    (['Where is my', 'new card?'], ['我的卡', '在哪里'], ['Thanks!'])
    """
    middle = len(sentence) // 2
    cut = _BETWEEN_WORDS.search(sentence, middle) or _BETWEEN_WORDS.search(sentence, 1)
    return [sentence[: cut.start()], sentence[cut.end() :]] if cut else [sentence]


def prose(
    paragraphs: Iterable[str], options: CorpusOptions, stats: ReadStats, title: str = "", has_holes: bool = False
) -> Document | None:
    """One record of prose as a chain of sentences.

    With `has_holes`, a sentence with a `HOLE` is dropped, and those on either side of it make no pair. A parenthesis
    only loses the part with the hole: "Bonn (HOLE; 1949) is" gives "Bonn (1949) is".
    """
    if has_holes:
        paragraphs = (_PARENTHESIS.sub(_without_parts_with_holes, text) for text in paragraphs)
    sentences = [part for text in paragraphs for part in split_sentences(options.clean(text), options.language)]
    if len(sentences) == 1 and not has_holes:
        sentences = halves(sentences[0])
    runs = itertools.groupby(sentences, lambda sentence: has_holes and HOLE in sentence)
    chains = [chain for is_broken, run in runs if not is_broken and len(chain := list(run)) > 1]
    if not chains:
        stats.skip("no two whole sentences in a row" if has_holes else "fewer than two words")
        return None
    stats.kept += 1
    return chained(chains, options.clean(title))


def conversation(
    turns: Iterable[tuple[str, bool]], options: CorpusOptions, stats: ReadStats, records: int = 1
) -> Document | None:
    """Turns, each with whether it may be a response, as a chain."""
    kept = [(text, may_respond) for raw, may_respond in turns if (text := options.clean(raw))]
    is_response = [may_respond and index > 0 for index, (_, may_respond) in enumerate(kept)]
    if not any(is_response):
        reason = "no reply by the --reply-role speaker" if options.reply_role else "no turn that may be a response"
        stats.skip("fewer than two turns" if len(kept) < 2 else reason, records)
        return None
    stats.kept += records
    return Document("conversation", [text for text, _ in kept], list(range(-1, len(kept) - 1)), is_response)
