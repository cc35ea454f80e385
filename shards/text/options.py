"""The settings of every command that reads text, and the cleaning that all text gets."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from pydantic import field_validator

from polyenc_core.errors import suggestion
from polyenc_core.settings import Settings, setting
from shards.text.redaction import check_pattern, patterns_in, remover, stored_form
from shards.text.roles import COLUMN_NAMES

_SURROGATE = re.compile("[\ud800-\udfff]")
# Combining marks count neither as letters nor as spaces.
_RUN_OF_MARKS = re.compile(r"[^\w\s\0-\x7f]{32,}")


def _in_canonical_order(run: re.Match[str]) -> str:
    decomposed = run[0].translate({ord(mark): unicodedata.normalize("NFD", mark) for mark in set(run[0])})
    groups = itertools.groupby(decomposed, lambda mark: unicodedata.combining(mark) > 0)
    return "".join("".join(sorted(marks, key=unicodedata.combining)) for _, marks in groups)


def composed(text: str) -> str:
    """NFC. Python orders combining marks by insertion, in quadratic time, so long runs of them are sorted first."""
    if unicodedata.is_normalized("NFC", text):
        return text
    return unicodedata.normalize("NFC", _RUN_OF_MARKS.sub(_in_canonical_order, text))


def column_key(name: object) -> str:
    """A column's name without the case, spaces and hyphens that people vary."""
    return re.sub(r"[\s-]+", "_", composed(str(name)).strip("\ufeff \t\n\xa0").casefold())


def valid_unicode(text: str) -> str:
    """Python strings may hold lone surrogates, which cannot be written to a file."""
    return _SURROGATE.sub("\ufffd", text)


def clean_text(text: str) -> str:
    """Composed Unicode with single spaces. Line breaks go too, so that one can mark the end of a turn."""
    if not text.isascii():
        text = composed(valid_unicode(text))
    if text.isprintable() and "  " not in text:  # No white space but the plain one counts as printable.
        return text.strip()
    return " ".join(text.split())


class ReadOptions(Settings):
    heading = "reading the input"

    format: str | None = setting(None, "The input's format, where it cannot be detected from the content.", flag="NAME")
    encoding: str | None = setting(None, "Of the text files, such as cp1250, where the guess is wrong.", flag="NAME")
    columns: str | None = setting(
        None,
        "Which column or JSON key holds what, by name or number, as in context=Question,response=2.",
        flag="ROLE=NAME,...",
    )
    reply_role: str | None = setting(None, "In conversations, only this speaker's turns are responses.", flag="ROLE")
    redact: list[str] = setting([], "Remove whatever this pattern matches. May be repeated.", flag="REGEX")

    @classmethod
    def from_text(cls, key: str, text: str) -> object:
        return patterns_in(text) if key == "redact" else super().from_text(key, text)

    @field_validator("encoding")
    @classmethod
    def _encoding_exists(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding)  # Unlike `lookup`, this refuses codecs that are not for text.
        except (LookupError, ValueError):
            raise ValueError("there is no such encoding. Name one such as utf-8, cp1252 or shift_jis") from None
        return codecs.lookup(encoding).name

    @field_validator("redact")
    @classmethod
    def _patterns_compile(cls, patterns: list[str]) -> list[str]:
        return list(map(check_pattern, patterns))

    @field_validator("columns")
    @classmethod
    def _roles_exist(cls, columns: str | None) -> str | None:
        if not columns:
            return columns
        for item in columns.split(","):
            role, equals, name = item.partition("=")
            if not equals or not name.strip():
                raise ValueError("write it as ROLE=NAME, such as context=Question,response=Answer")
            if role.strip() not in COLUMN_NAMES:
                raise ValueError(f"there is no role '{role}'. {suggestion(role, COLUMN_NAMES)}")
        return columns

    @cached_property
    def named_columns(self) -> dict[str, str]:
        items = (item.partition("=") for item in self.columns.split(",")) if self.columns else ()
        return {role.strip(): column_key(name) for role, _, name in items}

    @property
    def field_columns(self) -> Sequence[str]:
        """Those that the user has named as plain data."""
        return ()

    @cached_property
    def _removers(self) -> list[Callable[[str], str]]:
        return [remover(composed(pattern)) for pattern in self.redact]

    def redacted(self, text: str) -> str:
        for remove in self._removers:
            text = remove(composed(text))
        return text

    def clean(self, text: str) -> str:
        if not self.redact:
            return clean_text(text)
        # Twice, since a pattern may be written for the raw text or for the single-spaced one.
        return clean_text(self.redacted(clean_text(self.redacted(text))))

    def defining(self) -> dict[str, Any]:
        keys = {**super().defining(), "redact": list(map(stored_form, self.redact))}
        if self.encoding is None:  # What was stored before this key existed must still match its command.
            del keys["encoding"]
        return keys
