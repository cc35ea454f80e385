"""Fetching shards from any URL that webdataset or fsspec opens, with retries, into a bounded cache on the node."""

import hashlib
import io
import os
import re
import selectors
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from polyenc_core.errors import TransientError, UserError, first_line, is_transient_status, writing
from polyenc_core.retries import retrying
from polyenc_core.urls import is_url, redact
from shards.object_stores import file_system, is_transient, uses_fsspec

DEFAULT_CACHE_GB = 20.0
RETRY_PAUSES = (0.1, 0.5, 1, 2, 5, 15, 30, 60, 120)
STALL_SECONDS = 120.0
SMALL_FILE_BYTES = 2**28
# A small file is fetched first, when a mistyped address is likelier than an outage.
_SMALL_FILE_RETRIES = 7
_WRONG_CONTENT_ATTEMPTS = 4
_PREFETCHES_AT_ONCE = 4
_LOCK_DIGITS = 3
# curl's statuses when its reader has had enough.
_STOPPED_READING = [23, 141]
# A shell's statuses for a program that it cannot start.
_CANNOT_RUN = (126, 127)
_CURL = ("curl", "--connect-timeout", "30", "--fail", "--silent", "--show-error", "--location")
_PROGRAMS = {
    **dict.fromkeys(("http", "https", "sftp", "ftps", "scp"), _CURL),
    "gs": ("gsutil", "cat"),
    "pipe": ("sh", "-c"),
}
# As curl, gsutil, wget and aws give it.
_HTTP_STATUS = re.compile(r"(?:returned error: |Exception: |ERROR |An error occurred \()([45]\d\d)\b")
_REFUSAL = re.compile(
    r"(?i)no such file|no URLs matched|matched no objects|NoSuch(?:Key|Bucket)|(?:permission|access|login) ?denied"
)
_STORE_BLOCK_BYTES = 16 * 2**20


def join_url(location: str, name: str) -> str:
    """`{}` marks where a file's name goes, as a `pipe:` command or a signed URL needs."""
    return location.replace("{}", name) if "{}" in location and is_url(location) else f"{location.rstrip('/')}/{name}"


def shown_url(url: str) -> str:
    """For messages. It still names the file where that was inside the hidden part."""
    shown, name = redact(url), re.search(r"\b((train|valid)-\d+\.(tar|json)|(manifest|tokenizer\w*)\.json)", url)
    return f"{name[0]} from {shown}" if name and name[0] not in shown else shown


def _chunks(stream: Any) -> Iterator[bytes]:
    """webdataset reads most URLs through a program, which would wait for ever on a silent server."""
    process = getattr(stream, "proc", None)
    if process is None:
        yield from iter(lambda: stream.read(2**20), b"")
        return
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while selector.select(STALL_SECONDS):
            if not (data := os.read(process.stdout.fileno(), 2**20)):
                return
            yield data
    stream.ignore_errors = True
    process.kill()
    raise TimeoutError(f"nothing arrived for {STALL_SECONDS:g} s")


def _open(url: str, errors: IO[bytes]) -> Any:
    """webdataset's calls of these programs hide what they say, and so cannot tell an outage from a typo."""
    from webdataset.gopen import Pipe, gopen, rewrite_url

    scheme, _, rest = (url := rewrite_url(url)).partition(":")
    if uses_fsspec(url) or scheme == "hf":
        system, path = file_system(url)
        return system.open(path, block_size=_STORE_BLOCK_BYTES)
    if scheme not in _PROGRAMS:
        return gopen(url)
    command = [*_PROGRAMS[scheme], rest if scheme == "pipe" else url]
    return Pipe(command, mode="rb", stderr=errors, ignore_status=_STOPPED_READING)


def _failure_of(exit_code: int, said: str) -> tuple[str, bool]:
    """What a program says may hold an access token, so only known words of it are repeated."""
    if answer := _HTTP_STATUS.search(said):
        if is_transient_status(status := int(answer[1])):
            return f"the server answered {status}", True
        return f"the server refused it, or has no such file ({status})", False
    if exit_code in _CANNOT_RUN:
        return "its program is not installed, or cannot be run", False
    if refusal := _REFUSAL.search(said):
        return f'its program says "{refusal[0]}"', False
    return f"the transfer ended with status {exit_code}", True


def _attempt(url: str, file: IO[bytes], limit: int) -> tuple[str, bool] | None:
    """What went wrong, if anything, and whether it is transient."""
    process = None
    with tempfile.TemporaryFile() as errors:
        try:
            with _open(url, errors) as stream:
                process = getattr(stream, "proc", None)
                for data in _chunks(stream):
                    with writing(Path(getattr(file, "name", url))):
                        file.write(data)
                    if file.tell() > limit:
                        break
        except UserError:
            raise
        except Exception as error:  # Each scheme raises other kinds.
            if process is None:
                is_absent = isinstance(error, FileNotFoundError) and not error.errno  # A store gives only the path.
                cause = "there is no such file" if is_absent else first_line(error).replace(url, redact(url))
                return cause, is_transient(error)
            if isinstance(error, TimeoutError):
                return str(error), True
            errors.seek(0)
            return _failure_of(process.returncode, errors.read().decode(errors="replace"))
    return None


def _download(url: str, file: IO[bytes], limit: int, is_right: Callable[[], bool], pauses: Sequence[float]) -> None:
    wrong = 0

    def attempt() -> None:
        nonlocal wrong
        file.seek(0)
        file.truncate()
        failure = _attempt(url, file, limit)
        if failure is None:
            if file.tell() <= limit and is_right():
                return
            wrong += 1
            failure = "what arrives is damaged, or is another file", wrong < _WRONG_CONTENT_ATTEMPTS
        problem = f"Cannot fetch {shown_url(url)}: {failure[0].rstrip('.')}"
        cure = "Check the address, your right to read it, and the file there."
        raise TransientError(problem) if failure[1] else UserError(f"{problem}. {cure}")

    retrying(attempt, pauses)


def fetch_small(url: str, is_right: Callable[[bytes], bool], is_patient: bool = False) -> bytes:
    """`is_patient` waits out an outage as long as for a shard."""
    buffer, pauses = io.BytesIO(), RETRY_PAUSES if is_patient else RETRY_PAUSES[:_SMALL_FILE_RETRIES]
    _download(url, buffer, SMALL_FILE_BYTES, lambda: is_right(buffer.getvalue()), pauses)
    return buffer.getvalue()


class ShardCache:
    """Entries are named by checksum, so two sets never collide, and the processes of a node share them.

    A download holds its shard's lock throughout, and reserves its room with a file whose name holds its size.
    The folder's lock is held only to reserve room and to add or remove an entry.
    """

    def __init__(self, folder: str | None = None, gigabytes: float = DEFAULT_CACHE_GB) -> None:
        self._folder = Path(folder or Path(tempfile.gettempdir()) / f"polyenc-{os.getuid()}") / "shard-cache"
        self._mode = 0o777 if folder else 0o700  # All users of a node can look into its temporary folder.
        self.limit = gigabytes * 1e9
        self._prefetch_slots = threading.Semaphore(_PREFETCHES_AT_ONCE)

    def _path(self, sha256: str) -> Path:
        return self._folder / f"{sha256}.tar"

    def _shard_lock(self, sha256: str, wait: bool) -> FileLock:
        """Shards whose checksums start alike share one, so that lock files do not pile up."""
        return FileLock(self._folder.with_name("shard-locks") / sha256[:_LOCK_DIGITS], blocking=wait)

    def open(self, url: str, size: int, sha256: str) -> io.BufferedReader:
        """An open file stays readable even when another process evicts it."""
        with suppress(OSError):
            os.utime(self._path(sha256))
            return self._path(sha256).open("rb")
        with writing(self._folder), self._shard_lock(sha256, wait=True):
            return self._fetch(url, size, sha256, RETRY_PAUSES)

    def prefetch(self, url: str, size: int, sha256: str) -> None:
        """One attempt, in the background. If it fails, `open` tries again and reports why."""

        def attempt() -> None:
            # A lock that is taken raises an OSError too: another process is fetching the shard.
            with self._prefetch_slots, suppress(UserError, OSError), self._shard_lock(sha256, wait=False):
                self._fetch(url, size, sha256, ()).close()

        try:
            os.utime(self._path(sha256))
        except OSError:
            threading.Thread(target=attempt, name="prefetch", daemon=True).start()

    def _fetch(self, url: str, size: int, sha256: str, pauses: Sequence[float]) -> io.BufferedReader:
        """Call with the shard's lock held."""
        path, tmp_path = self._path(sha256), self._folder / f"{sha256}.{size}.download"
        with suppress(FileNotFoundError):
            return path.open("rb")
        self._folder.mkdir(self._mode, parents=True, exist_ok=True)
        try:
            while not self._reserve(tmp_path, size):
                time.sleep(0.1)
            with tmp_path.open("w+b") as file:

                def is_right() -> bool:
                    file.seek(0)
                    return hashlib.file_digest(file, "sha256").hexdigest() == sha256

                _download(url, file, size, is_right, pauses)
            with FileLock(self._folder / "lock"):
                return tmp_path.replace(path).open("rb")
        finally:
            tmp_path.unlink(missing_ok=True)

    def forget(self, sha256: str) -> None:
        if self._path(sha256).exists():
            with writing(self._folder), FileLock(self._folder / "lock"):
                self._path(sha256).unlink(missing_ok=True)

    def _reserved_by_others(self, tmp_path: Path) -> int:
        """Also removes the files of killed downloads, whose locks are free."""
        reserved = 0
        for download in self._folder.glob("*.download"):
            shares_our_lock = download.name[:_LOCK_DIGITS] == tmp_path.name[:_LOCK_DIGITS]
            try:
                with nullcontext() if shares_our_lock else self._shard_lock(download.name, wait=False):
                    download.unlink(missing_ok=True)
            except Timeout:
                reserved += int(download.name.split(".")[1])
        return reserved

    def _reserve(self, tmp_path: Path, size: int) -> bool:
        """Evict the least recently used shards to make room. False while other downloads leave too little."""
        with FileLock(self._folder / "lock"):
            reserved = self._reserved_by_others(tmp_path)
            if reserved and reserved + size > self.limit:
                return False
            entries = sorted((path.stat().st_mtime, path.stat().st_size, path) for path in self._folder.glob("*.tar"))
            used = reserved + size + sum(entry_size for _, entry_size, _ in entries)
            for _, entry_size, path in entries:
                if used <= self.limit:
                    break
                path.unlink()
                used -= entry_size
            tmp_path.touch()
            return True
