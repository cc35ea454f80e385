"""The files that a user names, and a first look at each."""

import codecs
import glob
import io
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

from braceexpand import UnbalancedBracesError, braceexpand

from polyenc_core.errors import UserError, as_transient, reading, suggestion
from polyenc_core.urls import is_url, local_path, redact
from shards.formats import SHARDS, TOKENIZER
from shards.text.files.json_values import Member, json_items, outline, parse_json
from shards.text.files.opening import (
    HEAD_BYTES,
    UTF8,
    detect_encoding,
    guess_encoding,
    open_bytes,
    read_head,
    read_lines,
)
from shards.text.files.remote_files import location_of, remote_matches
from shards.text.files.splits import (
    DOCUMENTS,
    TRAIN,
    Split,
    choose_parts,
    describe_choice,
    is_markdown,
    of_split,
    parts_of,
)
from shards.text.options import ReadOptions
from shards.text.read_stats import BadRecord, Limit, ReadStats

Container = Literal["text", "parquet", "arrow", "workbook", "tar", "binary"]
# What comes along in a download without being data.
_NOT_DATA = re.compile(
    r"(?i)(\..*|__MACOSX|~\$.*|thumbs\.db|desktop\.ini|(readme|license|licence|_success|sha\d*sums?|md5sums?)(\.\w+)?"
    r"|dataset_infos?\.json|.*\.(md5|sha\d*|torrent|png|jpe?g|gif|svg|webp|ico))"
)
_CONVOKIT_EXTRAS = {"corpus.json", "index.json", "users.json", "speakers.json", "conversations.json"}
_SAVED_DATASET_EXTRAS = re.compile(r"state\.json|dataset_dict\.json|cache-.*\.arrow")
# Formats that can be mostly text inside: PDF, RTF, pickle, numpy, SQLite, Avro, ORC, HDF5, and TFRecord's length.
_BINARY = re.compile(
    rb"(?s)%PDF-|\{\\rtf|\x80[\x02-\x05]|\x93NUMPY|SQLite format 3|Obj\x01|ORC[\x00-\x08]|\x89HDF|.{3}\0{5}[^\0]"
)
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_HEAD_LINES = 2000


def _in_split(paths: list[Path], split: Split | None, tell: Callable[[str], None], where: object) -> list[Path]:
    names = dict.fromkeys(path.name for path in paths)
    chosen = dict.fromkeys(of_split(names, split)) if split else names
    if choice := describe_choice(chosen, names):
        tell(f"{where}: {choice}")
    return [path for path in paths if path.name in chosen]


def _files_below(
    folder: Path, seen: set[Path], split: Split | None, tell: Callable[[str], None], is_manual: bool
) -> list[Path]:
    """Links may lead in a circle, and the folder may hold what polyenc made of it."""
    if folder.resolve() in seen or SHARDS.is_at(folder) or TOKENIZER.is_at(folder):
        return []
    seen.add(folder.resolve())
    extras = _CONVOKIT_EXTRAS if any(folder.glob("utterances.json*")) else set()
    paths = [
        path
        for path in sorted(folder.iterdir())
        if path.name not in extras
        and (not _NOT_DATA.fullmatch(path.name) or (is_manual and path.name.lower() == "readme.md"))
    ]
    if split is not None and (parts := parts_of(folder)):
        chosen = choose_parts(parts, split)
        paths = [parts[name] for name in chosen]
        if choice := describe_choice(chosen, parts.keys() - {"corpus"}):
            tell(f"{folder}: {choice}")
    elif is_saved_dataset(folder):
        paths = [path for path in paths if not _SAVED_DATASET_EXTRAS.fullmatch(path.name)]
    else:
        paths = _in_split(paths, split, tell, folder)
    below = (_files_below(path, seen, split, tell, is_manual) if path.is_dir() else [path] for path in paths)
    return list(itertools.chain.from_iterable(below))


def _files_of(name: str, matches: list[Path], split: Split | None, tell: Callable[[str], None]) -> list[Path]:
    """In a manual of Markdown pages, a README is a page too, and `training` and `testing` are chapters."""

    def files(split: Split | None, is_manual: bool) -> list[Path]:
        paths = _in_split(matches, split, tell, name)
        below = (_files_below(path, set(), split, tell, is_manual) if path.is_dir() else [path] for path in paths)
        return list(itertools.chain.from_iterable(below))

    every = files(None, is_manual=False)
    if 2 * sum(is_markdown(file.name) for file in every) > len(every):
        return files(None, is_manual=True)
    return files(split, is_manual=False) if split else every


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def expand_inputs(
    names: Sequence[str], split: Split | None = None, tell: Callable[[str], None] = lambda _: None
) -> list[Path]:
    """Files, folders and globs as a list of files, each once. Of a data set with parts, only those of `split`."""
    files: dict[Path, Path] = {}
    for name in names:
        matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if not matches:
            raise UserError(f"{name} does not exist, and matches no file. Check the path.")
        with reading(Path(name)):
            found = _files_of(name, list(map(Path, matches)), split, tell)
        if not found:
            raise UserError(f"{name} holds no data files. Check the path.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def with_braces_expanded(names: Sequence[str]) -> Iterator[str]:
    """As a shell would have, so that each name of a range must exist.

    >>> list(with_braces_expanded(["RC_20{09..10}-{01,07}"]))
    ['RC_2009-01', 'RC_2009-07', 'RC_2010-01', 'RC_2010-07']
    """
    for name in names:
        try:
            yield from [name] if os.path.exists(name) else braceexpand(name, escape=False)  # noqa: PTH110
        except UnbalancedBracesError:
            yield name


def expand_corpus(names: Sequence[str], tell: Callable[[str], None] = lambda _: None) -> list[Path]:
    """The training files that `shard` and `tokenizer` are given, which may be brace ranges and URLs too."""
    split, local, remote = (*DOCUMENTS, *TRAIN), [], dict[str, Path]()
    for name in with_braces_expanded(names):
        if name.startswith("file:/") or not is_url(name):
            local.append(str(local_path(name)) if name.startswith("file:/") else name)
            continue
        for file in _in_split(remote_matches(name), split, tell, redact(name)):
            if location_of(remote.setdefault(str(file), file)) != location_of(file):
                raise UserError(
                    f"Two inputs are {file}, and differ only in parts that are never stored, since they may be "
                    "secret. Download them, and name the copies."
                )
    return [*expand_inputs(local, split, tell), *remote.values()]


def _is_one_document(start: bytes) -> bool:
    """Whether a long line of JSON holds many rows, as opposed to being the first of them."""
    return start.startswith(b"[") or (start.startswith(b"{") and b"\n" not in start and start.count(b'{"') > 100)


class InputFile:
    """A file, with the views of its beginning from which its format is detected."""

    def __init__(self, path: Path, options: ReadOptions, split: Split = TRAIN, limit: Limit | None = None) -> None:
        self.path, self.options, self.split, self.limit = path, options, split, limit or Limit()
        # Of each way to read the file as a grid of cells.
        self.first_rows: dict[int, list[tuple[int, Sequence[object]]]] = {}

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
            return "workbook"
        if head[257:262] == b"ustar":
            return "tar"
        if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return "arrow"
        if _BINARY.match(head):
            return "binary"
        text = head.decode(guess_encoding(head), "replace")
        if len(re.findall("[\x00-\x08\x0e-\x1a\ufffd]", text)) > len(text) / 8:
            return "binary"
        return "text"

    @cached_property
    def head_lines(self) -> list[str]:
        """The first lines, blank ones too, without their ends."""
        if self.container != "text":
            return []
        start = self.head.removeprefix(codecs.BOM_UTF8).lstrip()
        if len(self.head) == HEAD_BYTES and start.count(b"\n") < 2 and _is_one_document(start):
            return [start.decode(errors="ignore")]  # It may be of any size, on one line.
        lines: list[str] = []
        size = 0
        for _, line in read_lines(self.path, lambda *_: None, self.encoding):
            lines.append(line.rstrip("\n"))
            size += len(line)
            if len(lines) >= _HEAD_LINES or size > HEAD_BYTES:
                break
        return lines

    @cached_property
    def filled_lines(self) -> list[str]:
        """The first lines that are not blank."""
        return [line for line in self.head_lines if line.strip()]

    @cached_property
    def first_line(self) -> str:
        return self.filled_lines[0].strip() if self.filled_lines else ""

    @property
    def is_empty(self) -> bool:
        return self.container == "text" and not self.first_line and len(self.head) < HEAD_BYTES

    def has_suffix(self, *suffixes: str) -> bool:
        return any(suffix.lower() in suffixes for suffix in self.path.suffixes)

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
                "Convert it to JSON Lines or CSV, or leave it out: in a folder, name the others, as in 'FOLDER/*.csv'."
            )
        return named

    @cached_property
    def is_json_lines(self) -> bool:
        """True also where lines are malformed, so that broken JSON is never taken for prose."""
        lines = [line.strip() for line in self.filled_lines[:50]]
        row = r"""\{\s*("|'|\}|$)""" + r"""|\[\s*["'{].*\]$""" * self.first_line.startswith("[")
        opening = sum(bool(re.match(row, line)) for line in lines)
        continues = re.match(r'\{\s*($|".*[\[{,]$)', self.first_line)
        return bool(self.head_objects or continues) or 2 * opening >= len(lines) > 0

    @cached_property
    def is_json_array(self) -> bool:
        start = "".join(line[:5000] for line in self.head_lines[:20])
        is_array = re.match(rf'\s*\[\s*(\{{\s*"|\]\s*$|\[\s*["{{]|{_JSON_STRING}\s*[,\]])', start)
        # Or else each line is a list of turns.
        return bool(is_array) and not (self.first_line.endswith("]") and len(self.filled_lines) > 1)

    @property
    def is_json(self) -> bool:
        return self.is_json_lines or self.is_json_array

    @cached_property
    def json_members(self) -> dict[str, Member] | None:
        """The outline of a file that is one JSON object."""
        if not self.first_line.startswith("{") or (len(self.filled_lines) > 1 and self.first_line.endswith("}")):
            return None
        try:
            with self._json() as file:
                return outline(file, self.path)
        except UserError as error:
            if self.first_line == "{" or as_transient(error):
                raise
            return None  # JSON Lines, whose first line is bad.

    @cached_property
    def head_objects(self) -> list[dict[str, Any]]:
        """The JSON objects among the first lines."""
        lines = self.filled_lines[:50]
        objects = []
        for line in lines:
            try:
                value = parse_json(line)
            except BadRecord:
                continue
            if isinstance(value, list) and self.first_line.startswith("[") and not self.is_json_array:
                value = {"turns": value} if value and isinstance(value[0], str | dict | list) else None
            if isinstance(value, dict) and value:
                objects.append(value)
        return objects if 4 * len(objects) >= len(lines) else []

    def has_keys(self, *keys: str) -> bool:
        return any(all(key in value for key in keys) for value in self.head_items or self.head_objects)

    @cached_property
    def head_items(self) -> list[dict[str, Any]]:
        """The first rows of a JSON array, or of objects that each take several lines."""
        if self._prefix is None:
            return []
        return [row for _, row in itertools.islice(self.objects(ReadStats()), 5)]

    @cached_property
    def _prefix(self) -> str | None:
        """Where ijson finds the rows, unless each is one line."""
        return "item" if self.is_json_array else "" if self.first_line == "{" and self.json_members is None else None

    @contextmanager
    def _json(self) -> Iterator[IO[bytes]]:
        if self.encoding not in (UTF8, "utf-8-sig"):
            yield self.utf8()
            return
        with open_bytes(self.path) as file:  # Not by lines, since one may hold the whole document.
            file.read(len(codecs.BOM_UTF8) * self.head.startswith(codecs.BOM_UTF8))
            yield file

    def json_items(self, prefix: str | None) -> Iterator[tuple[int, Any]]:
        with self._json() as file:
            yield from json_items(file, self.path, prefix)

    def lines(self, stats: ReadStats) -> Iterator[tuple[int, str]]:
        if self.container != "text":
            raise UserError(f"{self.path} is not a text file. Check the path and --format.")
        return read_lines(self.path, stats.bad, self.encoding)

    def _line_values(self, stats: ReadStats) -> Iterator[tuple[int, Any]]:
        for number, line in self.lines(stats):
            try:
                if line and not line.isspace():
                    yield number, parse_json(line)
            except BadRecord as error:
                stats.bad(self.path, number, str(error))

    def objects(self, stats: ReadStats) -> Iterator[tuple[int, dict[str, Any]]]:
        """The lines of a JSON Lines file, or the items of a JSON array."""
        for number, value in self._line_values(stats) if self._prefix is None else self.json_items(self._prefix):
            if isinstance(value, dict):
                yield number, value
            elif isinstance(value, list | str) and self.first_line.startswith("["):
                yield number, {"turns" if isinstance(value, list) else "text": value}
            else:
                stats.bad(self.path, number, "not a JSON object")

    def utf8(self) -> io.BufferedReader:
        """The text as UTF-8 bytes, for parsers that stream."""
        return io.BufferedReader(_Transcoded(self.lines(ReadStats(strict=True))))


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
