"""A run's checkpoint folders. One counts once it has its final name; they are found by looking, not by a pointer."""

import re
from collections.abc import Sequence
from pathlib import Path

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, fingerprint, flush_to_disk, is_plain_name, remove, sha256_of
from pretrain.formats import CHECKPOINT

_NAME = re.compile(r"step-(\d+)")


def shard_files(content: Json) -> Json:
    """Each one's size and checksum. An older checkpoint also lists DeepSpeed's own files, which are not needed."""
    return {name: entry for name, entry in content["files"].items() if name.startswith("state-")}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def unfinished_path(self, step: int) -> Path:
        return self.folder / f".step-{step}.partial"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def describe(self, step: int) -> Json | None:
        """None if the description is damaged. One from a newer polyenc is an error, not a reason to fall back."""
        if not CHECKPOINT.is_at(self.path(step)):
            return None
        description = CHECKPOINT.read(self.path(step))
        return description if description.get("checksum") == fingerprint(description.get("content")) else None

    def content(self, step: int) -> Json:
        description = self.describe(step)
        return dict(description["content"]) if description else {}

    def damage(self, step: int, rank: int = 0, ranks: int = 1, thorough: bool = True) -> str | None:
        """What is wrong, if anything is. Each rank checks its part of the files."""
        if not (content := self.content(step)):
            return f"{CHECKPOINT.marker} is missing or damaged"
        for name, (size, checksum) in sorted(shard_files(content).items())[rank::ranks]:
            path = self.path(step) / name
            if not is_plain_name(name) or not path.is_file():
                return f"{name} is missing"
            try:
                if path.stat().st_size != size or (thorough and sha256_of(path) != checksum):
                    return f"{name} does not match its checksum"
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions, and the disk.") from None
        return None

    def commit(self, step: int, content: Json) -> None:
        unfinished = self.unfinished_path(step)
        CHECKPOINT.write(unfinished, {"content": content, "checksum": fingerprint(content)})
        flush_to_disk(unfinished)
        unfinished.rename(self.path(step))
        flush_to_disk(self.folder)

    def set_aside(self, step: int) -> Path:
        """A damaged checkpoint makes way for the one that will be written again, but is not removed."""
        aside = self.folder / f"damaged-step-{step}"
        remove(aside)
        return self.path(step).rename(aside)

    def prune(self, keep: int) -> None:
        """Keep the newest, and whichever they name as their best."""
        steps = self.steps()
        wanted = {*steps[:keep], *(self.content(step).get("progress", {}).get("best_step") for step in steps[:keep])}
        for step in set(steps) - wanted:
            self.path(step).rename(self.unfinished_path(step))  # A half-removed one must not look like a checkpoint.
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        for path in self.folder.glob(".step-*.partial"):
            remove(path)

    def for_export(self, step: int | None) -> Path:
        """The named checkpoint; or else the best, where the run keeps one; or else the newest whole one."""
        steps = self.steps()
        if step is None:
            best = next((content["progress"]["best_step"] for content in map(self.content, steps) if content), None)
            candidates: Sequence[int] = steps if best is None else [best]
        else:
            candidates = [step]
        if not candidates or candidates[0] not in steps:
            have = (
                f"Its checkpoints are at steps {', '.join(map(str, sorted(steps)))}: choose one with --step."
                if steps
                else "Train until it saves one."
            )
            raise UserError(
                f"{self.folder.parent} has no checkpoint{f' at step {candidates[0]}' if candidates else ''}. {have}"
            )
        for candidate in candidates:
            if not (damage := self.damage(candidate)):
                return self.path(candidate)
            warn(f"{self.path(candidate)} is damaged: {damage}.")
        raise UserError(
            f"No whole checkpoint is left to export from {self.folder.parent}. Restore one, "
            "or choose another with --step."
        )
