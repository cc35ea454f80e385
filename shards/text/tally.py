"""Counting what was read and what was left out, so that nothing is dropped silently."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from polyenc_core.errors import UserError

BAD_LINE = "bad line"
SHOWN_BAD_LINES = 5


class BadRecord(Exception):
    """One record cannot be used; the message says why."""


@dataclass
class Tally:
    """With `strict`, the first bad line is an error. Otherwise bad lines are counted, and the first few kept."""

    strict: bool = False
    read: int = 0
    kept: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    bad_lines: list[str] = field(default_factory=list)
    # Counted where a record spans many lines, so that one bad line does not weigh as much as a whole book.
    good_lines: int = 0

    def skip(self, reason: str, count: int = 1) -> None:
        """Leave out records that were counted as read."""
        if count:
            self.skipped[reason] += count

    def drop(self, reason: str) -> None:
        """Count a record as read and as left out."""
        self.read += 1
        self.skip(reason)

    def bad(self, path: Path, line: int, reason: str) -> None:
        if self.strict:
            raise UserError(f"{path}, line {line}: {reason}. Fix or remove that line.")
        self.drop(BAD_LINE)
        if len(self.bad_lines) < SHOWN_BAD_LINES:
            self.bad_lines.append(f"{path}, line {line}: {reason}")

    @contextmanager
    def record_at(self, path: Path, line: int) -> Iterator[None]:
        """A `BadRecord` ends the block, and counts as a bad line."""
        try:
            yield
        except BadRecord as error:
            self.bad(path, line, str(error))

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.kept += other.kept
        self.skipped.update(other.skipped)
        self.bad_lines = (self.bad_lines + other.bad_lines)[:SHOWN_BAD_LINES]

    def to_json(self) -> dict[str, Any]:
        skipped = dict(sorted(self.skipped.items()))
        return {"read": self.read, "kept": self.kept, "skipped": skipped, "bad_lines": self.bad_lines}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(False, stored["read"], stored["kept"], Counter(stored["skipped"]), stored["bad_lines"])
