"""The record of the files that polyenc wrote. Only those, while they are unchanged, are deleted, replaced or uploaded.

A description holds it as `files`: each path below the folder, with its size and SHA-256.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from polyenc_core.console import warn
from polyenc_core.fingerprints import HASHED_AT_ONCE, sha256_of

KEPT = ".kept"
# Earlier releases listed a subfolder by its name alone, and wrote only these there.
_MODEL_FILE = re.compile(
    r"(config|design|sentence_bert_config|tokenizer|tokenizer_config)\.json"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


@dataclass(frozen=True)
class Written:
    """What is known of a file as polyenc left it. Earlier releases did not record every size and checksum."""

    size: int | None = None
    sha256: str | None = None
    # A file that was last modified by then is not read. Never for what users edit, since a copy has new times.
    trusted_until: float = -math.inf

    def matches(self, path: Path) -> bool:
        if not path.is_file() or self.size not in (None, path.stat().st_size):
            return False
        if path.stat().st_mtime <= self.trusted_until:
            return True
        return sha256_of(path) == self.sha256 if self.sha256 else self.size is not None


Record = dict[str, Written]
# A description, or a log that grows: no record can hold its checksum.
BY_NAME = Written(trusted_until=math.inf)


def _stays_inside(name: object) -> bool:
    return isinstance(name, str) and "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def parse_record(files: object, trusted_until: float = -math.inf) -> Record:
    """From a mapping of paths to [size, checksum], or to either alone. It may be a stranger's."""
    record = {}
    for name, entry in files.items() if isinstance(files, dict) else ():
        facts = {type(fact): fact for fact in (entry if isinstance(entry, list) else [entry])}
        if _stays_inside(name):
            record[name] = Written(facts.get(int), facts.get(str), trusted_until)
    return record


def record_from_names(folder: Path, names: object, listed_at: float) -> Record:
    """For a list without checksums, where only a file's time can tell of a change."""
    record: Record = {}
    for name in filter(_stays_inside, names if isinstance(names, list) else ()):
        if (folder / name).is_dir():
            inside = [f"{name}/{path.name}" for path in (folder / name).iterdir() if _MODEL_FILE.fullmatch(path.name)]
        else:
            inside = [name]
        record |= dict.fromkeys(inside, Written(trusted_until=listed_at))
    return record


def files_in(folder: Path) -> list[str]:
    """Every path below it that is no folder. A link counts as a file, and is not followed."""
    names = []
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        names += [f"{path.name}/{name}" for name in files_in(path)] if is_folder else [path.name]
    return names


def describe_files(folder: Path, names: Iterable[str], known: Mapping[str, Written] | None = None) -> dict[str, Any]:
    """The record as it is stored. A file whose checksum is `known` is not read again."""
    return {
        name: [(folder / name).stat().st_size, (known or {}).get(name, Written()).sha256 or sha256_of(folder / name)]
        for name in names
    }


def is_taken(path: Path) -> bool:
    """Unlike `os.path.lexists`, it does not mistake a storage error for a missing file."""
    return path.is_symlink() or path.exists()


def is_behind_link(folder: Path, name: str) -> bool:
    return any((folder / parent).is_symlink() for parent in PurePosixPath(name).parents[:-1])


def present(folder: Path, record: Record) -> list[str]:
    """The recorded files that are there, changed or not. What lies behind a link belongs to another folder."""
    return [name for name in record if is_taken(folder / name) and not is_behind_link(folder, name)]


def unchanged(folder: Path, record: Record) -> set[str]:
    with ThreadPoolExecutor(HASHED_AT_ONCE) as pool:
        return set(itertools.compress(record, pool.map(lambda name: record[name].matches(folder / name), record)))


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def free_name(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not is_taken(candidate))


def keep(path: Path, target: Path | None = None) -> None:
    """Move a file that may hold a user's work out of the way: to `target`, or else beside itself."""
    move(path, target := free_name(target or path.with_name(path.name + KEPT)))
    warn(f"{path.name} may hold your own work, so it is kept as {target}.")


def remove_empty_folders(folder: Path, names: Iterable[str]) -> None:
    """Those below `folder` that held these files."""
    for parent in sorted({parent for name in names for parent in PurePosixPath(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()
