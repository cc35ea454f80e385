"""A file's bytes and lines, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from polyenc_core.errors import UserError, first_line
from shards.text.encodings import decode_line, legacy_encoding, looks_like_utf8, wide_encoding

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = [
    "HEAD_BYTES",
    "MAX_RECORD_SIZE",
    "Bounded",
    "is_compressed",
    "open_bytes",
    "read_head",
    "read_lines",
    "too_large",
    "zstd",
]

MAX_RECORD_SIZE = 32 * 2**20
HEAD_BYTES = 2**18
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def _open_zstd(file: IO[bytes]) -> Any:
    # Pushshift's files declare a 2 GiB window, which decoders refuse by default.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P")): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _open_zstd,
}


def too_large(where: str) -> UserError:
    return UserError(
        f"{where} is longer than the limit of {MAX_RECORD_SIZE // 2**20} MiB for one line or record. "
        "Split it, or check that the file has the format that you expect."
    )


class Bounded:
    """A stream for a parser that would otherwise take in a record of any size. Call `renew` after each record."""

    def __init__(self, file: IO[bytes], what: str) -> None:
        self._file, self.what = file, what
        self.renew()

    def renew(self, extra: int = 0) -> None:
        self._left = MAX_RECORD_SIZE + extra

    def read(self, size: int) -> bytes:
        if self._left < 0:
            raise too_large(self.what)
        data = self._file.read(size)
        self._left -= len(data)
        return data


def _decompressor(file: io.BufferedReader) -> Callable[[IO[bytes]], Any] | None:
    start = file.peek(16)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def _open_raw(path: Path) -> io.BufferedReader:
    if not path.is_file():
        cause = "is a folder or a pipe, and a file is needed" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Check the path.")
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def is_compressed(path: Path) -> bool:
    with _open_raw(path) as file:
        return _decompressor(file) is not None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with _open_raw(path) as file:
        decompress = _decompressor(file)
        try:
            stream = decompress(file) if decompress else file
            yield stream
            # bz2 and xz take a later stream whose beginning is damaged for the end of the file.
            if decompress and not stream.read(1) and file.read(1):
                raise EOFError("it continues after the last stream that can be read")
        except (*_DAMAGE, MemoryError) as error:
            if isinstance(error, MemoryError) or "not enough memory" in str(error):
                raise UserError(
                    f"There is not enough memory to read {path}. Allow more: a .zst file can need 2 GiB."
                ) from None
            raise UserError(
                f"{path} is cut short or damaged ({first_line(error)}). Download or copy it again."
            ) from None


def read_head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(HEAD_BYTES)


class _Replayed(io.RawIOBase):
    """A stream whose first bytes were already read, made whole again without decompressing them twice."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _refuse(path: Path, number: int, reason: str) -> None:
    raise UserError(f"{path}, line {number}: {reason}. Fix the line, or save the file as UTF-8.")


def read_lines(path: Path, on_bad: Callable[[Path, int, str], None] = _refuse) -> Iterator[tuple[int, str]]:
    """Each line's number and text, with "\\n" as its end. A line that cannot be decoded goes to `on_bad`."""
    with open_bytes(path) as file:
        head = file.read(HEAD_BYTES)
        wide = wide_encoding(head)
        # The head may be plain ASCII, and then the first line that is not decides.
        undecided = wide is None and head.isascii()
        legacy = None if wide or undecided or looks_like_utf8(head) else legacy_encoding(head, path)
        stream = io.BufferedReader(_Replayed(head, file), HEAD_BYTES)
        text = io.TextIOWrapper(stream, wide or ("latin-1" if legacy else "utf-8"), errors="surrogateescape")
        number = 0
        try:
            while line := text.readline(MAX_RECORD_SIZE + 1):
                number += 1
                if len(line) > MAX_RECORD_SIZE:
                    raise too_large(f"{path}, line {number},")
                if not line.isascii():
                    raw = line.encode(text.encoding if legacy else "utf-8", "surrogateescape")
                    if undecided and not looks_like_utf8(raw):
                        legacy = legacy_encoding(raw, path)
                    undecided = False
                    try:
                        # Files joined with `cat` have a byte order mark in the middle too.
                        line = decode_line(raw, legacy).lstrip("\ufeff")
                    except UnicodeDecodeError:
                        on_bad(path, number, f"not valid {legacy or wide or 'UTF-8'}")
                        continue
                yield number, line
        except UnicodeError:
            raise UserError(f"{path} is not valid {wide} after line {number}. Save it again as UTF-8.") from None
