"""The patterns of `--redact`. None may be misread, since text would then stay in without a word."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint

_STORED_FORM = re.compile(r"sha256:[0-9a-f]{12}")
# As in \S+ or [\w.]+
_LEADING_RUN = re.compile(r"(\\[sSwWdD]|\.|\[\^?+(?:\\.|[^]\\])+\])\+")
_LONG_RUN = 64


def stored_form(pattern: str) -> str:
    """A pattern may spell out the very name that it hides."""
    return f"sha256:{fingerprint(pattern)[:12]}"


def _mistake_in(pattern: str) -> str | None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        return str(error)
    return None


def check_pattern(pattern: str) -> str:
    if _STORED_FORM.fullmatch(pattern):
        raise ValueError("that is only the hash of a pattern, as a run stores it. Give the pattern again with --redact")
    if mistake := _mistake_in(pattern):
        raise ValueError(f"it is no regular expression ({mistake})")
    return pattern


def patterns_in(text: str) -> list[str]:
    """The list in `--set redact=TEXT`. A comma inside brackets, braces or parentheses belongs to its pattern.

    >>> patterns_in("[0-9]{3,4},(Ann|Bo, Jr)")
    ['[0-9]{3,4}', '(Ann|Bo, Jr)']
    """
    # Brackets around the whole are a list's, unlike those of [A-Z][a-z].
    if listed := re.fullmatch(r"\[((?:\\.|\[[^]]*\]|[^][\\])*)\]", text):
        if listed[1] and not {",", "["} & set(listed[1]):
            raise UserError(f"--set redact={text} can mean a list or a character class. Give the pattern to --redact.")
        text = listed[1]
    patterns: list[str] = []
    for piece in re.split(r",(?!\d*\})", text):
        if patterns and _mistake_in(patterns[-1]):
            patterns[-1] += f",{piece}"
        else:
            patterns.append(piece)
    return [pattern.strip() for pattern in patterns if pattern.strip()]


def redacted_ids(ids: Sequence[str | int | None], redact: Callable[[str], str]) -> list[str | int]:
    """An id that is missing or loses a part gets its position, which unlike a hash says nothing about that part.

    >>> redacted_ids(["ann@x.org", "faq 7", "faq bo@x.org", None, "#0", 9], remover(r"\\S+@\\S+"))
    ['##0', 'faq 7', 'faq #2', '#3', '#0', 9]
    """
    taken, names = set(ids), list[str | int]()
    for position, name in enumerate(ids):
        rest = "" if name is None else redact(str(name))
        if name is not None and rest == str(name):
            names.append(name)
            continue
        while f"{rest}#{position}" in taken:
            rest += "#"
        names.append(f"{rest}#{position}")
    return names


def as_substitution(pattern: str) -> tuple[str, str]:
    """A pattern and a replacement that remove this pattern's matches."""
    leading = _LEADING_RUN.match(pattern)
    if leading is None or "|" in pattern:
        return pattern, ""
    # \S+@\S+ would be tried again from each letter of a pasted image. If it fails at the start of a run, it fails in
    # all of it, so a second branch takes the run and puts it back.
    return f"{pattern}|(?P<_run>{leading[1]}{{{_LONG_RUN},}})", r"\g<_run>"


def remover(pattern: str) -> Callable[[str], str]:
    """A function that removes the pattern's matches from a text."""
    search, replacement = as_substitution(pattern)
    return partial(re.compile(search).sub, replacement)
