"""WebDataset tars whose members are `.txt` or `.json` documents."""

import itertools
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any, Self

from polyenc_core.errors import UserError, first_line
from shards.config import CorpusOptions
from shards.readers.records import Reader, Record
from shards.readers.rows import assemble_row, corpus_columns, read_rows
from shards.readers.shapes import shape_of
from shards.text.columns.mapping import Columns
from shards.text.files.inputs import InputFile
from shards.text.files.json_values import parse_json
from shards.text.files.opening import (
    MAX_RECORD_SIZE,
    Bounded,
    announce_guess,
    guess_encoding,
    open_bytes,
    too_large,
    undecodable,
)
from shards.text.options import column_key
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.tables.table import Row, Rows, Table

# A member's key, extension and content.
Member = tuple[str, str, bytes]
_EXTENSIONS = ("txt", "json")
_LONGEST_KEY = 1024


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """tarfile itself takes a damaged or missing header for the end of the archive."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _members(source: InputFile, file: IO[bytes]) -> Iterator[Member]:
    """webdataset's reader would load a member before its size can be checked."""
    stream: Any = Bounded(file, f"A header of {source.path}")
    tar: Any
    key, sample_size = "", 0
    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header) as tar:
            while member := tar.next():
                tar.members.clear()
                stream.renew(member.size)
                folder, _, name = member.name.rpartition("/")
                if not member.isfile() or name.startswith("."):
                    continue
                extension = name.rpartition(".")[2].lower()
                previous, key = key, f"{folder}/{name.partition('.')[0]}"[-_LONGEST_KEY:]
                # A sample's members are held together, and so share the limit.
                sample_size = sample_size * (key == previous) + (member.size + tarfile.BLOCKSIZE) * (
                    extension in _EXTENSIONS
                )
                if sample_size > MAX_RECORD_SIZE + tarfile.BLOCKSIZE:
                    raise too_large(f"The sample {key.removeprefix('/')} in {source.path}")
                content = tar.extractfile(member).read() if extension in _EXTENSIONS else b""
                yield key, extension, content
            # Reading on also makes the decompressor compare its checksum.
            while padding := tar.fileobj.read(2**16):
                if any(padding):
                    raise tarfile.ReadError("it continues after its end marker")
    except UserError:
        raise
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise UserError(
            f"{source.path} is cut short, damaged or no tar ({first_line(error)}). Download or copy it again."
        ) from None


def _documents(source: InputFile, stats: ReadStats) -> Iterator[tuple[int, Member]]:
    """Beside a text, JSON is taken for its metadata."""
    with open_bytes(source.path) as file:
        for number, (_, sample) in enumerate(itertools.groupby(_members(source, file), lambda member: member[0]), 1):
            objects, has_text = [], False
            for member in sample:
                if member[1] == "txt":
                    has_text = True
                    yield number, member
                elif member[1] == "json":
                    objects.append((number, member))
            if not has_text:
                yield from objects
            if not has_text and not objects:
                stats.drop("no .txt or .json member")


def _row(source: InputFile, extension: str, content: bytes) -> Row:
    options = source.options
    encoding = options.encoding or guess_encoding(content)
    if not options.encoding:
        announce_guess(source.path, encoding)
    try:
        text = content.decode(encoding).lstrip("\ufeff")
    except UnicodeError:
        raise BadRecord(f"this sample is {undecodable(encoding)}") from None
    if extension == "txt":
        return {"text": text}
    value = parse_json(text)
    if not isinstance(value, dict):
        raise BadRecord("this sample is not a JSON object")
    return {column_key(name): cell for name, cell in value.items()}


def _has_text(row: Row, source: InputFile) -> bool:
    table = Table(list(row), lambda _: iter([(1, row)]))
    return shape_of(table, source.options.named_columns, for_task=False) is not None


def _rows(source: InputFile, stats: ReadStats) -> Rows:
    """In a tar that is not sorted, a text's metadata lies apart from it, and is known by having no text itself."""
    texts: set[str] = set()
    without_text: dict[str, int] = {}
    for number, (key, extension, content) in _documents(source, stats):
        with stats.record_at(source.path, number):
            row = _row(source, extension, content)
            if extension == "txt":
                texts.add(key)
                yield number, row
            elif key in texts:
                continue
            elif _has_text(row, source):
                yield number, row
            else:
                without_text[key] = number
    for key, number in without_text.items():
        if key not in texts:
            stats.bad(source.path, number, f"{key}.json has neither a text nor turns, and no .txt has its name")


def _table(source: InputFile) -> Table:
    table = Table([], partial(_rows, source))
    return replace(table, header=list(dict.fromkeys(name for row in table.head for name in row)))


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    return read_rows(source, _table(source), options, stats, has_bare_texts=True)


def _check(source: InputFile) -> Columns | None:
    table = _table(source)
    return corpus_columns(source, table) if table.header not in ([], ["text"]) else None


READER = Reader(
    lambda source: source.container == "tar",
    _read,
    assemble_row,
    "samples",
    general=True,
    filters=("reply_role",),
    check=_check,
)
