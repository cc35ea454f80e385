"""Folders that describe themselves in JSON, and appear whole or not at all."""

import filecmp
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from polyenc_core.errors import TransientError, UserError, reading, writing
from polyenc_core.lease import Lease
from polyenc_core.retries import retrying
from polyenc_core.written_files import (
    BY_NAME,
    Record,
    Written,
    describe_files,
    files_in,
    is_behind_link,
    is_taken,
    keep,
    parse_record,
    present,
    record_from_names,
    remove_empty_folders,
    unchanged,
)

Json = dict[str, Any]
T = TypeVar("T")
_PUBLISH_SECONDS = 10
# While a folder has no description, this lists the files that are polyenc's.
JOURNAL = ".polyenc-replacing"


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a name to write to. The file takes the place of `path` only if the block ends well."""
    tmp_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            yield tmp_path
            flush_to_disk(tmp_path)
            tmp_path.replace(path)
    finally:
        with suppress(OSError):
            tmp_path.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Give an empty folder to fill. It takes the name `path`, which must be free, only if the block ends well."""
    tmp_path = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            remove(tmp_path)
            tmp_path.mkdir(parents=True)
            yield tmp_path
            for written in tmp_path.rglob("*"):
                flush_to_disk(written)
            tmp_path.rename(path)
    finally:
        shutil.rmtree(tmp_path, ignore_errors=True)


def copy_file(source: Path, target: Path) -> None:
    """`shutil.copyfile` would blame the source for a full disk."""
    with reading(source):
        original = source.open("rb")
    with original, writing(target), target.open("wb") as copy:
        shutil.copyfileobj(original, copy, 2**20)


def write_text(path: Path, text: str) -> None:
    def attempt() -> None:
        with replacing(path) as tmp_path:
            tmp_path.write_text(text, encoding="utf-8")

    retrying(attempt)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def is_plain_name(name: object) -> bool:
    """Whether a name taken from a description stays inside its folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name and "\0" not in name


@dataclass(frozen=True)
class FolderKind:
    """A kind of stored thing: the file that describes it, and the newest format version that this code knows."""

    name: str
    marker: str
    noun: str
    version: int = 1
    # The sizes or checksums that a description states outside its record.
    checksums: Callable[[Json], object] = lambda description: description.get("checksums") or description.get("sizes")

    def parse(self, content: bytes, where: object) -> Json:
        try:
            description = json.loads(content)
            found, version = description["format"], int(description["format_version"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise UserError(
                f"{where}/{self.marker} is damaged, or was not written by polyenc. Restore it, or make the "
                f"{self.noun} again in another folder."
            ) from error
        if found != self.name:
            raise UserError(f"{where} holds a {found}, and a {self.noun} is needed here.")
        if version > self.version:
            raise UserError(
                f"{where} has format version {version}, and this polyenc reads up to {self.version}. Upgrade polyenc."
            )
        return dict(description)

    def _content(self, folder: Path) -> bytes | None:
        def attempt() -> bytes | None:
            with reading(folder / self.marker), suppress(FileNotFoundError):
                if (folder / self.marker).is_file():  # A pipe or a device would never end.
                    return (folder / self.marker).read_bytes()
            return None

        return retrying(attempt)

    def read(self, folder: Path) -> Json:
        if (content := self._content(folder)) is None:
            cause = f"is not a finished {self.noun}: it has no {self.marker}" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {cause}. Check the path, or finish the command that writes it.")
        return self.parse(content, folder)

    def is_at(self, folder: Path) -> bool:
        try:
            return bool(json.loads(self._content(folder) or b"")["format"] == self.name)
        except TransientError:  # A folder that cannot be reached just now is neither absent nor damaged.
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            return False

    def write(self, folder: Path, description: Json, indent: int | None = 1) -> None:
        write_json(folder / self.marker, {"format": self.name, "format_version": self.version, **description}, indent)

    def seal(self, folder: Path, description: Json, indent: int | None = 1) -> None:
        """Describe a finished folder, with the record of every file that it holds."""
        for path in folder.rglob("*"):
            flush_to_disk(path)
        names = [name for name in files_in(folder) if name != self.marker]
        files = describe_files(folder, names, parse_record(self.checksums(description)))
        self.write(folder, {**description, "files": files}, indent)

    def written(self, folder: Path) -> Record:
        """The files that polyenc wrote there, with the description last. Empty if it is another kind of folder."""
        record: Record = {}
        if self.is_at(folder):
            description = json.loads(self._content(folder) or b"")
            if not (record := parse_record(description.get("files"))):  # It is from an earlier release.
                record = record_from_names(folder, description.get("files"), (folder / self.marker).stat().st_mtime)
                record |= {name: Written() for name in record if name.endswith(".md")}  # A copy would hide an edit.
                record |= parse_record(self.checksums(description))
            record[self.marker] = BY_NAME
        with suppress(FileNotFoundError, NotADirectoryError):
            journal = folder / JOURNAL
            moving = record_from_names(folder, json.loads(journal.read_bytes()), journal.stat().st_mtime)
            record = {JOURNAL: BY_NAME, **moving, **record}
        return record


def work_folder(target: Path, suffix: str = "partial") -> Path:
    """Where `target` is prepared: on the same file system, so that a rename can finish it."""
    target = target.resolve()
    beside = target.with_name(f".{target.name}.{suffix}") if target.name else target
    return target / f".polyenc-{suffix}" if target.is_dir() and (beside == target or not beside.exists()) else beside


def nearest_existing(path: Path) -> Path:
    """The path itself, or the closest folder above it that exists."""
    return next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())


def check_writable(target: Path, folder: Path, cure: str = "Choose another --out") -> None:
    """Refuse a `target` that cannot be written in `folder`, which need not exist yet."""
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {target}: {nearest} is not a writable folder. {cure}.")


def check_target(target: Path, kind: FolderKind) -> None:
    """Refuse early an `--out` that could not be written."""
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file, and the {kind.noun} needs a folder. Choose another --out.")
    if kind.is_at(target):
        kind.read(target)  # It may be from a newer polyenc.
    elif (target / kind.marker).exists():
        raise UserError(f"{target} holds a {kind.marker} that belongs to no {kind.noun}. Choose another --out.")
    check_writable(target, target)


def _make_way(prepared: Path, target: Path, kind: FolderKind) -> set[str]:
    """Returns the files of `target` that may be deleted. Those that were changed move to other names."""
    record, new = kind.written(target), files_in(prepared)
    old = set(present(target, record)) - {JOURNAL}
    taken = (name for name in new if is_taken(target / name) or is_behind_link(target, name))
    if foreign := [name for name in taken if name not in old]:
        raise UserError(
            f"{target} holds {', '.join(foreign)}, which polyenc did not write and will not replace. "
            "Move that away, or choose another --out."
        )
    for name in sorted(old - unchanged(target, record)):
        if name not in new or not filecmp.cmp(target / name, prepared / name, shallow=False):
            keep(target / name)
            old.remove(name)
    return old


def publish(prepared: Path, target: Path, kind: FolderKind) -> None:
    """Move a sealed folder to `target`. An earlier one is replaced, and the user's files and changes there stay."""
    with writing(target):
        if not target.exists():
            prepared.rename(target.resolve())
            flush_to_disk(target.resolve().parent)
            return
        old, new = _make_way(prepared, target, kind), files_in(prepared)
        # The description goes first and comes back last.
        write_json(target / JOURNAL, sorted({*old, *new}))
        for leftover in target.glob(f".{JOURNAL}.*.partial"):
            leftover.unlink()
        for name in sorted(old, key=lambda name: name != kind.marker):
            (target / name).unlink()
        remove_empty_folders(target, old)
        for path in filter(Path.is_dir, prepared.rglob("*")):
            (target / path.relative_to(prepared)).mkdir(parents=True, exist_ok=True)
        for name in sorted(new, key=lambda name: name == kind.marker):
            shutil.move(prepared / name, target / name)
        (target / JOURNAL).unlink()
        remove(prepared)
        flush_to_disk(target)


def read_whole(folder: Path, kind: FolderKind, read: Callable[[], T]) -> T:
    """`read()` of the old folder or the new one, even while `publish` replaces it file by file."""

    def version() -> tuple[int, int] | None:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            marker = (folder / kind.marker).stat()
            return marker.st_ino, marker.st_mtime_ns
        return None

    deadline = time.monotonic() + _PUBLISH_SECONDS
    while True:
        before = version()
        try:
            result = read()
        except Exception:
            # A journal that stays is from a writer that was killed.
            is_replacing = before is None and os.path.exists(folder / JOURNAL) and time.monotonic() < deadline  # noqa: PTH110
            if not is_replacing and version() == before:
                raise
        else:
            if version() == before is not None:
                return result
        time.sleep(0.01)


@contextmanager
def staged(target: Path, kind: FolderKind) -> Iterator[Path]:
    """Give an empty folder to fill and seal. It becomes `target` only if the block ends well."""
    check_target(target, kind)
    work = work_folder(target)
    with writing(target):
        work.mkdir(parents=True, exist_ok=True)
        with Lease(work, guards=target):
            try:
                remove(work / "new")
                (work / "new").mkdir()
                yield work / "new"
                publish(work / "new", target, kind)
            finally:
                shutil.rmtree(work, ignore_errors=True)
