"""Inputs at URLs. They are read in ranges, so that nothing is copied to disk and a retry repeats little."""

import glob
import io
import time
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, Self, cast
from urllib.parse import unquote, urlsplit

from polyenc_core.errors import TransientError, UserError
from polyenc_core.fingerprints import fingerprint
from polyenc_core.storage import Json
from polyenc_core.urls import is_url, redact
from shards.object_stores import call_store, is_http

RANGE_BYTES = 8 * 2**20
# What the stores call the details that change when a file is written.
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "last_modified", "mtime", "generation", "blob_id")


class RemoteFile:
    """The part of `Path` that readers and fingerprints use. It prints without the URL's secrets.

    It is a snapshot: the server is asked for the size and version once.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        path = PurePosixPath(unquote(urlsplit(url).path) if is_http(url) else redact(url))
        self.name, self.suffixes = path.name, path.suffixes

    def __str__(self) -> str:
        return redact(self.url)

    def resolve(self) -> Self:
        return self

    def is_file(self) -> bool:
        """Anything else is refused, with its cause, on the first use."""
        return True

    @cached_property
    def _details(self) -> Json:
        details: Json = call_store("read", self.url, lambda system, path: system.info(path))
        if details["type"] == "directory":
            raise UserError(f"{self} is a folder. At a URL, name the files, as in '{str(self).rstrip('/')}/*.jsonl'.")
        if details["size"] is None:
            raise UserError(f"The server of {self} does not give its size. Download the file, and name the copy.")
        return details

    def stat(self) -> SimpleNamespace:
        """The version stands for the inode. A file without one counts as just written, so it is always hashed."""
        version = [str(self._details[key]) for key in _VERSION_KEYS if self._details.get(key)]
        times = {"st_ctime": 0 if version else time.time(), "st_ctime_ns": 0, "st_mtime_ns": 0}
        return SimpleNamespace(st_size=self._details["size"], st_ino=fingerprint(version), **times)

    def open(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self), 2**16)


@lru_cache(maxsize=8)
def _read_range(file: RemoteFile, start: int, size: int) -> bytes:
    """Cached, since detecting a format opens a file many times, and Parquet's columns are read in turns."""
    count = min(RANGE_BYTES, size - start)

    def read(system: Any, path: str) -> bytes:
        # Unlike `cat_file`, this notices a server that ignores the range.
        with system.open(path, cache_type="none", **({"size": size} if is_http(file.url) else {})) as stream:
            try:
                stream.seek(start)
                data = bytes(stream.read(count))
            except ValueError as error:
                if "range requests" not in str(error):
                    raise
                raise UserError(
                    f"The server of {file} does not answer range requests. Download the file, and name the copy."
                ) from None
        if len(data) != count:
            raise TransientError(f"Cannot read {file}: {len(data):,} bytes arrived instead of {count:,}")
        return data

    return call_store("read", file.url, read)


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._size, self._position = file, int(file.stat().st_size), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        inside = self._position % RANGE_BYTES
        data = _read_range(self._file, self._position - inside, self._size)[inside : inside + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def file_at(location: str) -> Path:
    return cast(Path, RemoteFile(location)) if is_url(location) else Path(location)


def location_of(file: Path) -> str:
    """What `file_at` takes. It may hold secrets."""
    return file.url if isinstance(file, RemoteFile) else str(file.absolute())


def remote_matches(url: str) -> list[Path]:
    """The files that a glob matches, or the one that a URL names. HTTP has no listings."""
    import fsspec

    if url.partition(":")[0] not in fsspec.available_protocols():
        raise UserError(f"fsspec cannot open {redact(url)}. Download the files, and name the copies.")
    if is_http(url) or not glob.has_magic(url):
        return [file_at(url)]

    def matches(system: Any, pattern: str) -> list[Path]:
        return [file_at(url.removesuffix(pattern) + path) for path in sorted(system.glob(pattern))]

    if not (files := call_store("list", url, matches)):
        raise UserError(f"{redact(url)} matches no file. Check the address.")
    return files
