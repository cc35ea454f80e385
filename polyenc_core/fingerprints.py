"""Short names for content. Two files have the same one only if all of their bytes are the same."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from polyenc_core.urls import is_url

HASHED_AT_ONCE = 8
# Earlier releases hashed only samples of a larger file.
_SAMPLED_ABOVE_BYTES = 64 * 2**20
_CACHED_ABOVE_BYTES = 16 * 2**20
# A file system's clock may tick this slowly, so a file that was written more recently can change and keep its times.
_CLOCK_TICK_SECONDS = 2


class Fingerprint(str):
    """A hash, which also equals the `sampled` one that an earlier release stored for the same content.

    Only stored strings are compared that way, never two of these. So their runs still resume, and their indexes open.
    """

    sampled: str

    @classmethod
    def of(cls, whole: str, sampled: str) -> Self:
        result = cls(whole)
        result.sampled = sampled
        return result

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Fingerprint) else other in (str(self), self.sampled)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _as_sampled(value: object) -> object:
    if isinstance(value, dict):
        return {key: _as_sampled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_sampled(item) for item in value]
    return value.sampled if isinstance(value, Fingerprint) else value


def fingerprint(value: object) -> str:
    """A short name for any JSON value."""
    whole, sampled = (
        hashlib.sha256(json.dumps(form, sort_keys=True).encode()).hexdigest()[:32]
        for form in (value, _as_sampled(value))
    )
    return whole if whole == sampled else Fingerprint.of(whole, sampled)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def change_stamp(path: Path) -> str | None:
    """It differs after any write, since no program can set a file's ctime. None if the file is too new to tell."""
    status = path.stat()
    if abs(time.time() - status.st_ctime) < _CLOCK_TICK_SECONDS:
        return None
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _whole_hash(path: Path, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(b"%d" % size)).hexdigest()[:32]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "polyenc")  # noqa: PTH111


def _cached_hash(path: Path, size: int) -> str:
    entry, stamp = cache_folder() / "fingerprints" / fingerprint(str(path.resolve())), change_stamp(path)
    with suppress(OSError, ValueError):
        cached_stamp, cached = json.loads(entry.read_bytes())
        if cached_stamp == stamp:
            return str(cached)
    whole = _whole_hash(path, size)
    if stamp:
        with suppress(OSError):  # It only saves time.
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(json.dumps([stamp, whole]))
    return whole


def sampled_fingerprint(path: Path) -> str | None:
    """What earlier releases stored for a large file: a hash of its size, and of 16 MiB of evenly spread samples."""
    if (size := path.stat().st_size) <= _SAMPLED_ABOVE_BYTES or is_url(str(path)):  # They read no URLs.
        return None
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        for sample in range(256):
            file.seek((size - 2**16) * sample // 255)
            digest.update(file.read(2**16))
    return digest.hexdigest()[:32]


def content_fingerprint(path: Path) -> str:
    """A hash of the whole file. A large one is read again only after its `change_stamp` has changed."""
    size = path.stat().st_size
    whole = _cached_hash(path, size) if size > _CACHED_ABOVE_BYTES else _whole_hash(path, size)
    sampled = sampled_fingerprint(path)
    return Fingerprint.of(whole, sampled) if sampled else whole
