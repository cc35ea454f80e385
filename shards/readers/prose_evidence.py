"""Whether a text file reads as prose. What does not is refused, so that no log, mail or markup is trained on."""

import re
from collections.abc import Sequence
from email.parser import HeaderParser

from polyenc_core.errors import UserError
from shards.text.columns.missing import likely_columns
from shards.text.files.inputs import InputFile
from shards.text.tables.table import plain_readings

_CONVERT = (
    'Convert it to JSON Lines, with {"text": "..."} for each document or {"turns": ["...", "..."]} for each '
    "conversation"
)
_OR_AS_IT_IS = "To train on it as it stands, add --format text."
_LINES, _LINE_CHARACTERS = 500, 2000
# Known formats that a damaged or unusual beginning has hidden.
_FORMATS = {"convai2": r"\d+ (.*\t|(your|partner's) persona:)", "parlai": r"(.*\t)?text:.*\s(eval_)?labels:"}
# How a line of prose does not begin.
_OPENINGS = {
    "begin with a time or a date": re.compile(r".{0,30}?\d:\d\d|\W?\d{1,4}[./-]\d\d?[./-]\d"),
    "begin with markup": re.compile(r"[<>{#|=\\@%/;]|\.\. \w|\[\[|:\w+:"),
    "begin with a speaker or a key": re.compile(r"""\W{0,4}[\w.-]+(?:"? ?|(?: [\w.-]+){1,2}):(\s|$)|\[[^]]{1,30}\] """),
}
_LOG_LINE = re.compile(r".{0,20}?\d:\d\d(:\d\d|\] |.{0,6} - [^:]{1,40}: | <)|<[\w|^-]+> ")
_SYNTAX = re.compile(r"[>{}=|\\]|\w@\w|\]\(|\[\[|\+\+|__")
# Thai and Lao end a sentence with a space.
_SENTENCE_END = re.compile(r"[^\s\d] ?[.!?](?![A-Za-z\d])|[。！？…｡．।॥۔؟։።။។།]|[\u0e01-\u0edf]( |$)")
_CHARACTERS_FOR_AN_END = 1000
_MOST_ODD_LINES = 0.1


def _oddity(line: str) -> str:
    if opening := next((name for name, pattern in _OPENINGS.items() if pattern.match(line)), ""):
        return opening
    is_code = 30 * len(_SYNTAX.findall(line)) > len(line) or 3 * sum(map(str.isdecimal, line)) > len(line)
    return "are mostly code or numbers" if is_code else ""


def _is_mail(lines: Sequence[str]) -> bool:
    headers = HeaderParser().parsestr("\n".join(lines[:_LINES]).lstrip())
    return "from" in headers and any(name in headers for name in ("to", "subject", "date", "message-id"))


def is_log_mail_or_page(lines: Sequence[str]) -> bool:
    """The surest signs, for lines that need not be sentences."""
    filled = [line.strip() for line in lines if line.strip()][:_LINES]
    is_log = sum(bool(_LOG_LINE.match(line)) for line in filled) >= max(2, 0.6 * len(filled))
    return is_log or _is_mail(lines) or any(re.match(r"(?i)<(!doctype|\?xml|html)", line) for line in filled[:1])


def doubt_about(lines: Sequence[str]) -> str:
    """Why these first lines are no prose, or nothing. Prose has sentences, and nearly every line of it has words."""
    if _is_mail(lines):
        return "it begins with the headers of a mail"
    # A row of stars or dashes says nothing either way.
    numbered = [(number, line.strip()[:_LINE_CHARACTERS]) for number, line in enumerate(lines, 1)]
    numbered = [(number, line) for number, line in numbered if re.search(r"[^\W_]", line)][:_LINES]
    if numbered and re.match(r"<[?!A-Za-z][^<>]*>.*>$|<[?!]|<html|\\documentclass", numbered[0][1]):
        return "it begins with markup"
    odd = [(number, oddity) for number, line in numbered if (oddity := _oddity(line))]
    # A short text may have a title, a date and a caption.
    if len(odd) > max(5, _MOST_ODD_LINES * len(numbered)) or 2 * len(odd) >= max(3, len(numbered)):
        kinds = [oddity for _, oddity in odd]
        commonest = max(kinds, key=kinds.count)
        return (
            f"{kinds.count(commonest)} of its first {len(numbered)} lines {commonest}, "
            f"such as line {odd[kinds.index(commonest)][0]}"
        )
    ends = sum(len(_SENTENCE_END.findall(line)) for _, line in numbered)
    return "it has no sentences" if ends < sum(len(line) for _, line in numbered) // _CHARACTERS_FOR_AN_END else ""


def check_prose(source: InputFile) -> None:
    lines = [line.strip()[:_LINE_CHARACTERS] for line in source.filled_lines[:_LINES]]
    for name, pattern in _FORMATS.items():
        if sum(bool(re.match(pattern, line)) for line in lines) >= max(2, len(lines) / 2):
            raise UserError(f"{source.path} is no prose, but dialogue. Add --format {name}. {_OR_AS_IT_IS}")
    tabs = {line.strip().count("\t") for line in source.filled_lines}
    if len(lines) > 1 and len(tabs) == 1 and (count := tabs.pop()):
        table = next((table for table in plain_readings(source) if len(table.header) == count + 1), None)
        pairs = likely_columns(table, ("context", "response")) if table else "--columns context=1,response=2"
        raise UserError(
            f"{source.path} is no prose, but a table of {count + 1} columns that seems to have no header of known "
            f"names. Say what they hold, as in {pairs} or --columns text=2. {_OR_AS_IT_IS}"
        )
    if doubt := doubt_about(source.head_lines):
        has_headings = any(re.match(r"#{1,6} |```", line) for line in lines)
        markdown = " If it is Markdown, add --format markdown." * has_headings
        raise UserError(
            f"{source.path} is not a known format, and is no prose: {doubt}. {_CONVERT}.{markdown} {_OR_AS_IT_IS}"
        )
