"""A run's checkpoint folders. One counts once it has its final name; they are found by looking, not by a pointer."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from polyenc_core.console import warn
from polyenc_core.errors import UserError, reading
from polyenc_core.fingerprints import fingerprint
from polyenc_core.retries import retrying
from polyenc_core.storage import Json, flush_to_disk, is_plain_name, remove
from polyenc_core.written_files import (
    BY_NAME,
    KEPT,
    Record,
    Written,
    files_in,
    free_name,
    keep,
    parse_record,
    unchanged,
)
from pretrain.formats import CHECKPOINT

_NAME = re.compile(r"step-(\d+)")


def shard_files(content: Json) -> Json:
    """Each one's size and checksum. An older checkpoint also lists DeepSpeed's files, which are not needed."""
    return {name: entry for name, entry in content["files"].items() if name.startswith("state-")}


def names_in(folder: Path) -> list[str]:
    """Not by `glob`, to which a folder that is out of reach may look empty."""
    try:
        return retrying(lambda: sorted(path.name for path in folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _file_damage(path: Path, size: int, checksum: str | None) -> str | None:
    with reading(path):
        if not path.is_file():
            return "is missing"
        return None if Written(size, checksum).matches(path) else "does not match its checksum"


def _for_each(action: Callable[[Any], object], items: Iterable[Any]) -> None:
    """One that fails does not hold up the others."""
    errors = []
    for item in items:
        try:
            action(item)
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def unfinished_path(self, step: int) -> Path:
        return self.folder / f".step-{step}.partial"

    def steps(self) -> list[int]:
        """Newest first."""
        names = map(_NAME.fullmatch, names_in(self.folder))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def content(self, step: int) -> Json:
        """Empty if the description is damaged. One from a newer polyenc is an error, not a reason to fall back."""
        description = CHECKPOINT.read(self.path(step)) if CHECKPOINT.is_at(self.path(step)) else {}
        is_whole = description.get("checksum") == fingerprint(description.get("content"))
        return dict(description["content"]) if is_whole else {}

    def written(self, step: int) -> Record:
        """Hashing a checkpoint again would hold up each save, so only files that were modified after it are read."""
        content = self.content(step)
        saved_at = (self.path(step) / CHECKPOINT.marker).stat().st_mtime if content else 0
        return {**parse_record(content.get("files"), saved_at), CHECKPOINT.marker: BY_NAME}

    def damage(self, step: int, rank: int = 0, ranks: int = 1, thorough: bool = True) -> str | None:
        """What is wrong, if anything is. Each rank checks its part of the files."""
        if not (content := self.content(step)):
            return f"{CHECKPOINT.marker} is missing or damaged"
        for name, (size, checksum) in sorted(shard_files(content).items())[rank::ranks]:
            check = partial(_file_damage, self.path(step) / name, size, checksum if thorough else None)
            if problem := retrying(check) if is_plain_name(name) else "is missing":
                return f"{name} {problem}"
        return None

    def commit(self, step: int, content: Json) -> None:
        """It can be repeated: a network file system may report an error for a rename that it has made."""
        unfinished = self.unfinished_path(step)
        if unfinished.exists() or not self.path(step).exists():
            CHECKPOINT.write(unfinished, {"content": content, "checksum": fingerprint(content)})
            flush_to_disk(unfinished)
            unfinished.rename(self.path(step))
        flush_to_disk(self.folder)

    def rename_damaged(self, step: int) -> Path:
        """A damaged checkpoint makes way for the one that will be written again, but is not removed."""
        return self.path(step).rename(free_name(self.folder / f"damaged-step-{step}"))

    def _retire(self, step: int) -> None:
        folder = self.path(step)
        if not folder.is_symlink():
            for name in sorted({*files_in(folder)} - unchanged(folder, self.written(step))):
                keep(folder / name, folder.with_name(folder.name + KEPT) / name)
        folder.rename(self.unfinished_path(step))  # A half-removed one must not look like a checkpoint.

    def prune(self, count: int, others: Collection[int]) -> None:
        """Keep the newest, whichever they name as their best, and the `others`."""
        steps = self.steps()
        best = (self.content(step).get("progress", {}).get("best_step") for step in steps[:count])
        unwanted = set(steps) - {*steps[:count], *best, *others}
        try:
            _for_each(self._retire, unwanted)
        finally:
            self.remove_unfinished()

    def remove_unfinished(self) -> None:
        _for_each(remove, list(self.folder.glob(".step-*.partial")))

    def whole_step(self, step: int | None, flag: str) -> int:
        """`step` if its checkpoint is whole; without one, the newest that is. `flag` is how a user names another."""
        steps = self.steps()
        candidates = steps if step is None else [step]
        if not candidates or candidates[0] not in steps:
            have = (
                f"Its checkpoints are at steps {', '.join(map(str, sorted(steps)))}: choose one with {flag}."
                if steps
                else "Train until it saves one."
            )
            raise UserError(
                f"{self.folder.parent} has no checkpoint{f' at step {candidates[0]}' if candidates else ''}. {have}"
            )
        for candidate in candidates:
            if not (damage := self.damage(candidate)):
                return candidate
            warn(f"{self.path(candidate)} is damaged: {damage}.")
        raise UserError(
            f"No whole checkpoint is left to use in {self.folder.parent}. Restore one, or choose another with {flag}."
        )

    def for_export(self, step: int | None) -> Path:
        """The named checkpoint; or else the best, where the run keeps one; or else the newest whole one."""
        if step is None:
            contents = map(self.content, self.steps())
            step = next((content["progress"]["best_step"] for content in contents if content), None)
        return self.path(self.whole_step(step, "--step"))
