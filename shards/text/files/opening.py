"""A file's bytes and lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import functools
import gzip
import io
import itertools
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line, reading

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

UTF8 = "utf-8"
# These have a byte order mark, or bytes that nothing else gives.
_CERTAIN = (UTF8, "utf-8-sig", "utf-16", "utf-32")
MAX_RECORD_SIZE = 32 * 2**20
HEAD_BYTES = 2**18
# How far into a file a byte that is not ASCII is looked for.
_ENCODING_SEARCH_BYTES = 8 * 2**20
# Stands for bytes that cannot be decoded. No valid text holds a lone surrogate.
_UNDECODABLE = "\udcff"
MARK_UNDECODABLE = "polyenc-mark"
codecs.register_error(MARK_UNDECODABLE, lambda error: (_UNDECODABLE, error.end))
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def _open_zstd(file: IO[bytes]) -> Any:
    # Pushshift's files declare a 2 GiB window, which decoders refuse by default.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


def _strict(opener: Callable[[IO[bytes]], Any], file: IO[bytes]) -> Any:
    """bz2 and lzma would take a later stream whose beginning is damaged for the end of the file."""
    stream = opener(file)
    stream._buffer.raw._trailing_error = ()
    return stream


_BZ2_STARTS = tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P"))
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    _BZ2_STARTS: functools.partial(_strict, bz2.open),
    (b"\xfd7zXZ\x00",): functools.partial(_strict, lzma.open),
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
    with reading(path):
        return path.open("rb")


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
            if decompress:
                stream.read(1)  # A parser may stop just before the damage.
        except (*_DAMAGE, MemoryError) as error:
            if isinstance(error, MemoryError) and decompress is not _open_zstd:
                raise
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


def guess_encoding(sample: bytes) -> str:
    """UTF-8 also if the sample is not text."""
    # UTF-8 needs no guess, even with a few damaged bytes. For one such byte, chardet takes a whole book for KOI8-R.
    text = sample.decode(errors="replace")
    if 2 * (text.count("\ufffd") + text.count("\0")) <= len(text) - len(text.encode("ascii", "ignore")):
        return UTF8
    import chardet

    guess = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)["encoding"]
    return guess if guess and guess != "ascii" else UTF8


@functools.cache
def announce_guess(path: Path, encoding: str) -> None:
    if encoding not in _CERTAIN:
        warn(
            f"{path} is not UTF-8, and is read as {encoding}, which is a guess. "
            "If that is wrong, give --encoding NAME, or save the file as UTF-8."
        )


def detect_encoding(path: Path) -> str:
    """Guessed from the text that begins at the first line that is not ASCII, which any encoding would fit."""
    with open_bytes(path) as file:
        sample = file.read(HEAD_BYTES)
        if b"\0" not in sample:  # UTF-16 and UTF-32 cannot be split at a byte.
            while sample.isascii() and file.tell() < _ENCODING_SEARCH_BYTES and (more := file.read(HEAD_BYTES)):
                sample = more
            telling = list(itertools.dropwhile(bytes.isascii, sample.splitlines(keepends=True)))
            sample = b"".join(telling)
    encoding = guess_encoding(sample)
    announce_guess(path, encoding)
    return encoding


def undecodable(encoding: str) -> str:
    return f"not valid {'UTF-8' if encoding == UTF8 else encoding}; if the file has another encoding, give --encoding"


def _refuse(path: Path, number: int, reason: str) -> None:
    raise UserError(f"{path}, line {number}: {reason}. Fix the line, or save the file as UTF-8.")


def read_lines(
    path: Path, on_bad: Callable[[Path, int, str], None] = _refuse, encoding: str | None = None
) -> Iterator[tuple[int, str]]:
    """Each line's number and text, with "\\n" as its end. A line that cannot be decoded goes to `on_bad`."""
    encoding = encoding or detect_encoding(path)
    with open_bytes(path) as file:
        yield from lines_in(file, path, on_bad, encoding)


def lines_in(
    file: IO[bytes], path: Path, on_bad: Callable[[Path, int, str], None], encoding: str, first: int = 1
) -> Iterator[tuple[int, str]]:
    text, number = io.TextIOWrapper(file, encoding, errors=MARK_UNDECODABLE), first - 1
    try:
        while line := text.readline(MAX_RECORD_SIZE + 1):
            number += 1
            if len(line) > MAX_RECORD_SIZE:
                raise too_large(f"{path}, line {number},")
            if _UNDECODABLE in line:
                on_bad(path, number, undecodable(encoding))
            else:
                # Files joined with `cat` have a byte order mark in the middle too.
                yield number, line.lstrip("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{path} cannot be read as {encoding} ({error}). Give another --encoding.") from None
    text.detach()  # Or it would close the file, which its owner still checks.
