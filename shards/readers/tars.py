"""WebDataset tars whose members are `.txt` or `.json` documents."""

import itertools
import tarfile
from collections.abc import Iterator
from typing import IO, Any, Self

from polyenc_core.errors import UserError, first_line
from shards.config import CorpusOptions
from shards.readers.records import Reader, Record
from shards.readers.rows import assemble_row, record_of
from shards.text.encodings import UTF8, announce_guess, guess_encoding
from shards.text.inputs import InputFile
from shards.text.json_values import parse_json
from shards.text.opening import MAX_RECORD_SIZE, Bounded, open_bytes, too_large, undecodable
from shards.text.options import column_key
from shards.text.tables import find_roles
from shards.text.tally import BadRecord, Tally

# A member's key, extension and content.
Member = tuple[str, str, bytes]
_EXTENSIONS = ("txt", "json")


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
    """webdataset's own reader would load a member before its size can be checked."""
    stream: Any = Bounded(file, f"A header of {source.path}")
    tar: Any
    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header) as tar:
            while member := tar.next():
                tar.members.clear()
                stream.renew(member.size)
                folder, _, name = member.name.rpartition("/")
                if not member.isfile() or name.startswith("."):
                    continue
                extension = name.rpartition(".")[2].lower()
                if extension in _EXTENSIONS and member.size > MAX_RECORD_SIZE:
                    raise too_large(f"{member.name} in {source.path}")
                content = tar.extractfile(member).read() if extension in _EXTENSIONS else b""
                yield f"{folder}/{name.partition('.')[0]}", extension, content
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


def _documents(sample: Iterator[Member], tally: Tally) -> Iterator[tuple[str, bytes]]:
    """Beside a text, JSON is taken for its metadata."""
    objects, has_text = [], False
    for _, extension, content in sample:
        if extension == "txt":
            has_text = True
            yield extension, content
        elif extension == "json":
            objects.append((extension, content))
    if not has_text:
        yield from objects
    if not has_text and not objects:
        tally.drop("no .txt or .json member")


def _record(source: InputFile, extension: str, content: bytes, options: CorpusOptions) -> dict[str, Any]:
    encoding = options.encoding or guess_encoding(content) or UTF8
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
    row = {column_key(name): cell for name, cell in value.items()}
    return record_of(row, find_roles(row, options), options)


def _read(source: InputFile, options: CorpusOptions, tally: Tally) -> Iterator[Record]:
    with open_bytes(source.path) as file:
        for number, (_, sample) in enumerate(itertools.groupby(_members(source, file), lambda member: member[0]), 1):
            for extension, content in _documents(sample, tally):
                with tally.record_at(source.path, number):
                    record = _record(source, extension, content, options)
                    tally.read += 1
                    yield None, record


READER = Reader(lambda source: source.container == "tar", _read, assemble_row, "samples", general=True)
