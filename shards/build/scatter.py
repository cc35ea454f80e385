"""Scattering: each input is read once, and its records go to buckets by the hash of their thread or content."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from polyenc_core.errors import UserError
from polyenc_core.storage import replacing, write_json
from shards.build.plan import Bucket
from shards.build.workspace import Workspace
from shards.readers import READERS, read_records
from shards.readers.records import Document
from shards.text.inputs import InputFile
from shards.text.opening import zstd
from shards.text.tally import Tally

BUFFER_BYTES = 16 * 2**20
# With thousands of buckets the buffer grows, so that reading one does not take a seek for every few records.
FRAME_BYTES = 32 * 2**10
_KEY_CHARACTERS = 24
_WHOLE, _JOINED = b"w", b"j"
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class _Spill:
    """Writes lines to one file, as a compressed frame for each bucket whenever the buffer is full."""

    def __init__(self, file: IO[bytes], buckets: int) -> None:
        self._file, self._size, self._limit = file, 0, max(BUFFER_BYTES, buckets * FRAME_BYTES)
        self._lines: dict[int, list[bytes]] = defaultdict(list)
        self._frames = [np.zeros((0, 3), np.int64)]

    def add(self, bucket: int, line: bytes) -> None:
        self._lines[bucket].append(line)
        self._size += len(line)
        if self._size > self._limit:
            self._flush()

    def _flush(self) -> None:
        frames = [
            (bucket, self._file.tell(), self._file.write(zstd.compress(b"\n".join(lines), options=_ZSTD_OPTIONS)))
            for bucket, lines in self._lines.items()
        ]
        self._frames.append(np.array(frames, np.int64).reshape(-1, 3))
        self._lines.clear()
        self._size = 0

    def finish(self) -> np.ndarray[Any, Any]:
        """The frames' buckets, offsets and sizes as three rows, in the order of the buckets."""
        self._flush()
        frames = np.concatenate(self._frames)
        return np.ascontiguousarray(frames[frames[:, 0].argsort(kind="stable")].T)


def scatter_part(workspace: Workspace, part: str) -> None:
    config, tally, inputs = workspace.config, Tally(), workspace.plan.parts[part]
    count = workspace.plan.bucket_counts[inputs[0].source]
    with replacing(workspace.part_file(part, "zst")) as aside, aside.open("wb") as file:
        spill = _Spill(file, count)
        for item in inputs:
            item.check_unchanged()
            # Two exports may each have a conversation 1.
            scope = b"" if READERS[item.format].spans_files else item.fingerprint.encode()
            for key, record in read_records(InputFile(Path(item.path), config), item.format, config, tally):
                content = orjson.dumps(record)
                name = b"%d/%s" % (config.seed, content if key is None else scope + key.encode())
                digest = hashlib.sha256(name).hexdigest()[:_KEY_CHARACTERS].encode()
                spill.add(int(digest[-8:], 16) % count, digest + (_WHOLE if key is None else _JOINED) + content)
        frames = spill.finish()
    with replacing(workspace.part_file(part, "npy")) as aside, aside.open("wb") as file:
        np.save(file, frames)
    write_json(workspace.part_file(part, "json"), tally.to_json())


def _lines_of(workspace: Workspace, bucket: Bucket) -> Iterator[bytes]:
    for part, inputs in workspace.plan.parts.items():
        if inputs[0].source != bucket.source:
            continue
        path = workspace.part_file(part, "zst")
        try:
            buckets, offsets, sizes = np.load(workspace.part_file(part, "npy"), mmap_mode="r")
            with path.open("rb") as file:
                for frame in range(*np.searchsorted(buckets, [bucket.number, bucket.number + 1])):
                    file.seek(offsets[frame])
                    yield from zstd.decompress(file.read(sizes[frame])).split(b"\n")
        except (OSError, ValueError, EOFError, zstd.ZstdError):
            workspace.part_file(part, "json").unlink(missing_ok=True)
            raise UserError(f"The intermediate file {path} is damaged. Run the command again to remake it.") from None


def gather_documents(workspace: Workspace, bucket: Bucket, tally: Tally) -> Iterator[Document]:
    """A bucket's documents in the order of their hashes, which is a shuffle."""
    groups: dict[bytes, list[bytes]] = defaultdict(list)
    for line in _lines_of(workspace, bucket):
        groups[line[: _KEY_CHARACTERS + 1]].append(line[_KEY_CHARACTERS + 1 :])
    reader, config = READERS[bucket.format], workspace.config
    for key in sorted(groups):
        records = [orjson.loads(content) for content in groups.pop(key)]
        copies = len(records) if key.endswith(_WHOLE) else 1
        if config.drop_duplicates:
            tally.skip("duplicate", copies - 1)
        for _ in range(1 if config.drop_duplicates else copies):
            if document := reader.assemble(records, config, tally):
                yield document
