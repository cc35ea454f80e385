"""The running text of a wiki page.

This walks mwparserfromhell's tokens. Its tree costs five times as much, mostly for templates and references that
are thrown away.
"""

import html
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from operator import itemgetter
from typing import Any

from mwparserfromhell import parser
from mwparserfromhell.parser import tokens

from shards.readers.records import HOLE

HIDDEN_TAGS = {
    "ref", "references", "table", "gallery", "timeline", "imagemap", "score", "source", "syntaxhighlight", "pre"
}  # fmt: skip
FORMULA_TAGS = {"math", "chem", "ce", "hiero"}
LANGUAGE_LINK = re.compile(r"(?:[a-z]{2,3}(?:-[a-z]+)*|simple):")
_OPENING = {
    tokens.TemplateOpen, tokens.ArgumentOpen, tokens.WikilinkOpen, tokens.ExternalLinkOpen, tokens.HTMLEntityStart,
    tokens.HeadingStart, tokens.CommentStart, tokens.TagOpenOpen,
}  # fmt: skip
_CLOSING = {
    tokens.TemplateClose, tokens.ArgumentClose, tokens.WikilinkClose, tokens.ExternalLinkClose, tokens.HTMLEntityEnd,
    tokens.HeadingEnd, tokens.CommentEnd, tokens.TagCloseClose, tokens.TagCloseSelfclose,
}  # fmt: skip
# How each kind of node opens, in the group, and how it closes. Some tags need no end.
_BRACKETS = (
    r"(\{\{)|\}\}", r"(\[\[)|\]\]", r"(\{\|)|\|\}", r"(<!--)|-->", r"(<)[A-Za-z]|>",
    r"(?i)(<)(?!br|hr|li|t[dhr]|d[td])[a-z]|</|/>",
)  # fmt: skip
_MOST_UNCLOSED = 300
_LIST_OR_TABLE_LINE = re.compile(r"[*#;:|!{}]")
_LEFTOVERS = re.compile(r"'{2,}|__[A-Z]+__")
# Templates that are no part of a sentence: a box before a paragraph, or a note after a punctuation mark.
_OUTSIDE_SENTENCES = re.compile(
    rf"""^[{HOLE}\s]+$|^{HOLE}+(?=\w)|(?:(?<=[.!?,;。])|(?<=[.!?]["”)])){HOLE}+(?!\S)|(?<=[.!?。]) [{HOLE} ]+$"""
)
_UNITS = {
    **{unit: unit for unit in ("km", "m", "cm", "mm", "mi", "ft", "in", "yd", "nmi", "ha", "kg", "g", "lb", "oz", "t")},
    **{unit: unit for unit in ("km/h", "mph", "m/s", "kn", "kW", "MW", "hp", "L", "K", "°C", "°F")},
    "km2": "km²", "m2": "m²", "m3": "m³", "sqmi": "sq mi", "sqft": "sq ft", "acre": "acres", "C": "°C", "F": "°F",
}  # fmt: skip
_NUMBER = r"[-−]?\d[\d,.]*"
# A number or a range, its unit, and perhaps a smaller unit: 12|km, 3|to|5|m or 6|ft|2|in.
_QUANTITY = re.compile(
    rf"({_NUMBER}(?:\|(?:to|and|or|by|x|-|–)\|{_NUMBER})*)\|([^|]+)(?:\|({_NUMBER}\|(?:in|oz))(?:\||$))?"
)
# Footnotes, and editors' remarks.
_NOTE = re.compile(
    r"sfn\w*|efn(-\w+)?|refn?|r|rp|#tag:ref|cn|fact|clarify|dubious|vague|sic|anchor|wh(o|en|ere|ich|y)|dead link"
    r"|(by|according to) whom|.* needed|.*[- ]inline|(better|unreliable|verify) source.*|failed verification"
)


def _quantity(arguments: list[str]) -> str:
    match = _QUANTITY.match("|".join(arguments))
    if not match or match[2] not in _UNITS:
        return HOLE
    amount = re.sub(r"\|[-–]\|", "–", match[1])
    return "|".join(filter(None, (amount, _UNITS[match[2]], match[3]))).replace("|", " ")


# What the commonest templates inside a sentence show, from their unnamed arguments. Any other leaves a hole.
_TEMPLATES: dict[str, Callable[[list[str]], str]] = {
    **dict.fromkeys(("convert", "cvt"), _quantity),
    **dict.fromkeys(
        ("lang", "transl", "transliteration", "nowrap", "nobr", "small", "sc", "em", "var"), itemgetter(-1)
    ),
    **dict.fromkeys(("nihongo", "abbr", "ill"), itemgetter(0)),
}
_CHARACTERS = {"nbsp": " ", "ndash": "–", "mdash": "—", "snd": " – ", "spaced ndash": " – ", "'": "’", "'s": "’s"}


def template_text(name: str, arguments: Callable[[], list[str]]) -> str:
    """`arguments` is only called where they are shown, since an infobox's cost much."""
    name = name.strip().lower().replace("_", " ")
    if name.startswith("formatnum:"):
        return name.partition(":")[2].strip() or HOLE
    if name in _TEMPLATES and (given := arguments()):
        return _TEMPLATES[name](given) or HOLE
    return "" if _NOTE.fullmatch(name) else _CHARACTERS.get(name, HOLE)


class _Page:
    def __init__(self, markup: str, hidden_prefixes: Collection[str]) -> None:
        # An unbalanced '' makes the parser give up on the reference or table around it, so those are removed after.
        tokenizer: Any = parser.Parser()._tokenizer  # The one in C, where that is built.
        self.tokens: list[Any] = tokenizer.tokenize(markup, 0, True)
        self._hidden = hidden_prefixes
        # Where the node that starts at each token ends.
        self._ends = list(range(len(self.tokens)))
        opened = []
        for index, kind in enumerate(map(type, self.tokens)):
            if kind in _OPENING:
                opened.append(index)
            elif kind in _CLOSING:
                self._ends[opened.pop()] = index

    def _nodes(self, start: int, stop: int) -> Iterator[int]:
        while start < stop:
            yield start
            start = self._ends[start] + 1

    def _find(self, kind: type, node: int) -> int:
        """The place of one of the node's top-level separators, or else of its end."""
        end = self._ends[node]
        return next((index for index in self._nodes(node + 1, end) if type(self.tokens[index]) is kind), end)

    def visible(self, start: int, stop: int) -> str:
        return "".join(map(self._node_text, self._nodes(start, stop)))

    def _node_text(self, node: int) -> str:
        """Comments and headings give nothing."""
        token, end = self.tokens[node], self._ends[node]
        kind = type(token)
        if kind is tokens.Text:
            return str(token["text"])
        if kind is tokens.TemplateOpen:
            name = self.visible(node + 1, self._find(tokens.TemplateParamSeparator, node))
            return template_text(name, lambda: self._arguments(node))
        if kind is tokens.WikilinkOpen:
            return self._link_text(node)
        if kind is tokens.ExternalLinkOpen:
            return self.visible(self._find(tokens.ExternalLinkSeparator, node) + 1, end)
        if kind is tokens.HTMLEntityStart:
            return html.unescape(f"&{('', '#', '#x')[end - node - 2]}{self.tokens[end - 1].text};")
        if kind is not tokens.TagOpenOpen or str(self.tokens[node + 1].text).lower() in HIDDEN_TAGS:
            return ""
        if str(self.tokens[node + 1].text).lower() in FORMULA_TAGS:
            return HOLE
        if type(self.tokens[end]) is tokens.TagCloseSelfclose:
            return token.wiki_markup or " "
        return self.visible(self._find(tokens.TagCloseOpen, node) + 1, self._find(tokens.TagOpenClose, node))

    def _arguments(self, node: int) -> list[str]:
        """A template's unnamed ones."""
        kinds = {index: type(self.tokens[index]) for index in self._nodes(node + 1, self._ends[node])}
        bars = [index for index, kind in kinds.items() if kind is tokens.TemplateParamSeparator]
        return [
            self.visible(bar + 1, end).strip()
            for bar, end in itertools.pairwise([*bars, self._ends[node]])
            if not any(kinds[index] is tokens.TemplateParamEquals for index in self._nodes(bar + 1, end))
        ]

    def _link_text(self, node: int) -> str:
        bar, end = self._find(tokens.WikilinkSeparator, node), self._ends[node]
        target = self.visible(node + 1, bar).strip()
        prefix, colon, _ = target.partition(":")
        if colon and (prefix.strip().casefold() in self._hidden or (bar == end and LANGUAGE_LINK.match(target))):
            return ""
        return self.visible(bar + 1, end) if bar + 1 < end else target.lstrip(":")


def is_too_broken(markup: str) -> bool:
    """The tokenizer reads to the page's end from each bracket that is never closed, which takes quadratic time."""
    for pattern in _BRACKETS:
        depths = [0, *itertools.accumulate(1 if opens else -1 for opens in re.findall(pattern, markup))]
        if depths[-1] - min(depths) > _MOST_UNCLOSED:
            return True
    return False


def visible_text(markup: str, hidden_prefixes: Collection[str]) -> str:
    """`hidden_prefixes` are the namespaces of links that show no text, such as files and categories."""
    page = _Page(markup, hidden_prefixes)
    return page.visible(0, len(page.tokens))


def paragraphs_of(markup: str, hidden_prefixes: Collection[str]) -> list[str]:
    """A `HOLE` stands for what cannot be shown."""
    text = _LEFTOVERS.sub("", visible_text(markup, hidden_prefixes))
    lines = (_OUTSIDE_SENTENCES.sub("", line.strip()).strip() for line in text.splitlines())
    return [line for line in lines if line and not _LIST_OR_TABLE_LINE.match(line)]
