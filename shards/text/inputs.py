"""The files that a user names, and a first look at each."""

import codecs
import glob
import hashlib
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from polyenc_core.errors import UserError, suggestion
from shards.formats import SHARDS, TOKENIZER
from shards.text.encodings import UTF8, guess_encoding
from shards.text.json_values import array_items, parse_json
from shards.text.opening import HEAD_BYTES, detect_encoding, open_bytes, read_head, read_lines
from shards.text.options import ReadOptions
from shards.text.tally import BadRecord, Tally

Container = Literal["text", "parquet", "sheet", "tar", "binary"]
# What comes along in a download without being data.
_NOT_DATA = re.compile(
    r"(?i)(\..*|__MACOSX|~\$.*|thumbs\.db|desktop\.ini|(readme|license|licence|_success|sha\d*sums?|md5sums?)(\.\w+)?"
    r"|dataset_infos?\.json|.*\.(md5|sha\d*|torrent))"
)
_CONVOKIT_EXTRAS = {"corpus.json", "index.json", "users.json", "speakers.json", "conversations.json"}
_FULL_HASH_BYTES = 64 * 2**20
_HEAD_LINES = 2000


def _files_below(folder: Path, seen: set[Path]) -> list[Path]:
    """Links may lead in a circle, and the folder may hold what polyenc made of it."""
    if folder.resolve() in seen or SHARDS.is_at(folder) or TOKENIZER.is_at(folder):
        return []
    seen.add(folder.resolve())
    extras = _CONVOKIT_EXTRAS if any(folder.glob("utterances.json*")) else set()
    found: list[Path] = []
    for path in sorted(folder.iterdir()):
        if not _NOT_DATA.fullmatch(path.name) and path.name not in extras:
            found += _files_below(path, seen) if path.is_dir() else [path]
    return found


def expand_inputs(names: Sequence[str]) -> list[Path]:
    """Files, folders and globs as a list of files, each once."""
    files: dict[Path, Path] = {}
    for name in names:
        matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if not matches:
            raise UserError(f"{name} does not exist, and matches no file. Check the path.")
        try:
            found = [
                file for path in map(Path, matches) for file in (_files_below(path, set()) if path.is_dir() else [path])
            ]
        except OSError as error:
            raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from None
        if not found:
            raise UserError(f"{name} holds no data files. Check the path.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def content_fingerprint(path: Path) -> str:
    """A hash of the content. Of a large file, its size and 16 MiB of evenly spread samples stand for the whole."""
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        if size <= _FULL_HASH_BYTES:
            digest = hashlib.file_digest(file, lambda: digest)
        else:
            for sample in range(256):
                file.seek((size - 2**16) * sample // 255)
                digest.update(file.read(2**16))
    return digest.hexdigest()[:32]


class InputFile:
    """A file, with the views of its beginning from which its format is detected."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options

    @cached_property
    def head(self) -> bytes:
        return read_head(self.path)

    @cached_property
    def encoding(self) -> str:
        return self.options.encoding or detect_encoding(self.path)

    @cached_property
    def container(self) -> Container:
        head = self.head
        if head.startswith(b"PAR1"):
            return "parquet"
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return "sheet"
        if head[257:262] == b"ustar":
            return "tar"
        text = head.decode(guess_encoding(head) or UTF8, "replace")
        if len(re.findall("[\x00-\x08\x0e-\x1a\ufffd]", text)) > len(text) / 8:
            return "binary"
        return "text"

    @cached_property
    def head_lines(self) -> list[str]:
        """The first lines, blank ones too, without their ends."""
        if self.container != "text":
            return []
        start = self.head.removeprefix(codecs.BOM_UTF8).lstrip()
        if len(self.head) == HEAD_BYTES and start.count(b"\n") < 2 and start.startswith(b"["):
            return [start.decode(errors="ignore")]  # A JSON array on one line may be of any size.
        lines: list[str] = []
        size = 0
        for _, line in read_lines(self.path, lambda *_: None, self.encoding):
            lines.append(line.rstrip("\n"))
            size += len(line)
            if len(lines) >= _HEAD_LINES or size > HEAD_BYTES:
                break
        return lines

    @cached_property
    def first_line(self) -> str:
        return next((line.strip() for line in self.head_lines if line.strip()), "")

    @property
    def is_empty(self) -> bool:
        return self.container == "text" and not self.first_line and len(self.head) < HEAD_BYTES

    def named_format(self, formats: Collection[str], kind: str) -> str | None:
        """The one of `formats` that the user chose, if any. A file that no format could read is refused."""
        named = self.options.format
        if named is not None and named not in formats:
            raise UserError(f"There is no {kind} format '{named}'. {suggestion(named, formats)}")
        if self.is_empty:
            raise UserError(f"{self.path} is empty. Check the path, or save or download the file again.")
        if self.container == "binary":
            raise UserError(
                f"{self.path} is not text, nor any other format that polyenc reads. "
                "Leave it out, or convert it to JSON Lines or CSV."
            )
        return named

    @cached_property
    def is_json_lines(self) -> bool:
        """True also where lines are malformed, so that broken JSON is never taken for prose."""
        lines = [line.strip() for line in self.head_lines if line.strip()][:50]
        opening = sum(bool(re.match(r"""\{\s*("|'|\}|$)""", line)) for line in lines)
        return bool(self.head_objects) or 2 * opening >= len(lines) > 0 or self.first_line == "{"

    @cached_property
    def is_json_array(self) -> bool:
        return bool(re.match(r'\s*\[\s*(\{\s*"|\]\s*$)', "".join(line[:200] for line in self.head_lines[:20])))

    @cached_property
    def head_objects(self) -> list[dict[str, Any]]:
        """The JSON objects among the first lines."""
        lines = [line for line in self.head_lines if line.strip()][:50]
        objects = []
        for line in lines:
            try:
                value = parse_json(line)
            except BadRecord:
                continue
            if isinstance(value, dict) and value:
                objects.append(value)
        return objects if 4 * len(objects) >= len(lines) else []

    def has_keys(self, *keys: str) -> bool:
        return any(all(key in value for key in keys) for value in self.head_items or self.head_objects)

    @cached_property
    def head_items(self) -> list[dict[str, Any]]:
        """The first objects of a JSON array."""
        items = itertools.islice(self._items(), 5) if self.is_json_array else ()
        return [item for _, item in items if isinstance(item, dict)]

    def _items(self) -> Iterator[tuple[int, Any]]:
        if self.encoding not in (UTF8, "utf-8-sig"):
            yield from array_items(self.utf8(), self.path)
            return
        with open_bytes(self.path) as file:  # Not by lines, since one may hold the whole array.
            file.read(len(codecs.BOM_UTF8) * self.head.startswith(codecs.BOM_UTF8))
            yield from array_items(file, self.path)

    def lines(self, tally: Tally) -> Iterator[tuple[int, str]]:
        if self.container != "text":
            raise UserError(f"{self.path} is not a text file. Check the path and --format.")
        return read_lines(self.path, tally.bad, self.encoding)

    def _line_values(self, tally: Tally) -> Iterator[tuple[int, Any]]:
        for number, line in self.lines(tally):
            try:
                if line and not line.isspace():
                    yield number, parse_json(line)
            except BadRecord as error:
                tally.bad(self.path, number, str(error))

    def objects(self, tally: Tally) -> Iterator[tuple[int, dict[str, Any]]]:
        """The lines of a JSON Lines file, or the items of a JSON array."""
        for number, value in self._items() if self.is_json_array else self._line_values(tally):
            if isinstance(value, dict):
                yield number, value
            else:
                tally.bad(self.path, number, "not a JSON object")

    def utf8(self) -> io.BufferedReader:
        """The text as UTF-8 bytes, for parsers that stream."""
        return io.BufferedReader(_Transcoded(self.lines(Tally(strict=True))))


class _Transcoded(io.RawIOBase):
    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines, self._pending = lines, bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._pending) < len(buffer) and (line := next(self._lines, None)):
            self._pending += line[1].encode()
        count = min(len(buffer), len(self._pending))
        buffer[:count] = self._pending[:count]
        del self._pending[:count]
        return count
