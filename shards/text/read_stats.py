"""Counting what was read and what was left out, so that nothing is dropped silently."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from polyenc_core.console import log
from polyenc_core.errors import UserError, as_transient

BAD_LINE = "bad line"
SHOWN_BAD_LINES = 5
SHOWN_COLUMNS = 30
Item = TypeVar("Item")


class BadRecord(Exception):
    """One record cannot be used; the message says why."""


@contextmanager
def ignoring_bad_input() -> Iterator[None]:
    """For a first look at a file. A transient error is raised, or an outage would decide how the file is read."""
    try:
        yield
    except (BadRecord, UserError) as error:
        if as_transient(error):
            raise


@dataclass
class Limit:
    """How much of a file is read, where its beginning may stand for the whole."""

    characters: int | None = None
    is_reached: bool = False

    def take(self, items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[Item]:
        if self.characters is None:
            yield from items
            return
        left = self.characters
        for item in items:
            if left < 0:
                self.is_reached = True
                return
            left -= size(item)
            yield item


@dataclass
class ColumnMapping:
    """What became of a table's columns."""

    header: list[str]
    # The columns of each role.
    used: dict[str, list[str]]
    # Where in its file the table lies, if that is not plain.
    note: str = ""
    # By rows of another shape than most have.
    also_used: dict[str, list[str]] = field(default_factory=dict)

    @property
    def roles(self) -> dict[str, str]:
        return {name: role for used in (self.also_used, self.used) for role, names in used.items() for name in names}

    @property
    def unused(self) -> list[str]:
        roles = self.roles
        return [name for name in dict.fromkeys(self.header) if name and name not in roles]

    def __str__(self) -> str:
        used = ", ".join(f"{role}={'+'.join(names)}" for role, names in self.used.items())
        unused = ", ".join(name[:40] for name in self.unused[:SHOWN_COLUMNS])
        more = ", ..." if len(self.unused) > SHOWN_COLUMNS else ""
        return "; ".join(filter(None, [self.note, f"columns {used}", unused and f"not used: {unused}{more}"]))


def report_columns(mappings: Mapping[Path, ColumnMapping]) -> None:
    """Once for all the files that were read alike. Of a single column there is nothing to say."""
    alike: dict[str, list[Path]] = {}
    for path, mapping in mappings.items():
        if len(mapping.header) > 1 or mapping.note:
            alike.setdefault(str(mapping), []).append(path)
    for summary, paths in alike.items():
        log(f"{paths[0]} and {len(paths) - 1:,} more: {summary}" if len(paths) > 1 else f"{paths[0]}: {summary}")


@dataclass
class ReadStats:
    """With `strict`, the first bad line is an error. Otherwise bad lines are counted, and the first few kept."""

    strict: bool = False
    read: int = 0
    kept: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    bad_lines: list[str] = field(default_factory=list)
    # Counted where a record spans many lines, so that one bad line does not count as much as a whole book.
    good_lines: int = 0
    mappings: dict[Path, ColumnMapping] = field(default_factory=dict)
    # The tab or key that is being read, and a comma, where a file has several.
    part: str = ""

    def where(self, path: Path, line: int) -> str:
        return f"{path}, {self.part}line {line}"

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
            raise UserError(f"{self.where(path, line)}: {reason}. Fix or remove that line.")
        self.drop(BAD_LINE)
        if len(self.bad_lines) < SHOWN_BAD_LINES:
            self.bad_lines.append(f"{self.where(path, line)}: {reason}")

    @contextmanager
    def record_at(self, path: Path, line: int) -> Iterator[None]:
        """A `BadRecord` ends the block, and counts as a bad line."""
        try:
            yield
        except BadRecord as error:
            self.bad(path, line, str(error))

    def add(self, other: "ReadStats") -> None:
        self.read += other.read
        self.kept += other.kept
        self.skipped.update(other.skipped)
        self.bad_lines = (self.bad_lines + other.bad_lines)[:SHOWN_BAD_LINES]

    def take(self) -> "ReadStats":
        """The counts so far. These start again from zero."""
        taken = ReadStats(self.strict, self.read, self.kept, self.skipped, self.bad_lines)
        self.read, self.kept, self.skipped, self.bad_lines = 0, 0, Counter(), []
        return taken

    def to_json(self) -> dict[str, Any]:
        skipped = dict(sorted(self.skipped.items()))
        return {"read": self.read, "kept": self.kept, "skipped": skipped, "bad_lines": self.bad_lines}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(False, stored["read"], stored["kept"], Counter(stored["skipped"]), stored["bad_lines"])
