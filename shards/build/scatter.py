"""Scattering: each input is read once, and its records go to buckets by the hash of their thread or content.

`--redact` is applied before they are spilled, so that no intermediate file holds what it removes.
"""

import hashlib
import html
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil

from polyenc_core.console import log
from polyenc_core.errors import UserError, as_transient, writing
from polyenc_core.lease import Lease
from polyenc_core.storage import Json, remove, replacing, write_json
from shards.build.overlap import BATCH_CHARACTERS, OVERLAPS
from shards.build.plan import Bucket, Input, groups_within
from shards.build.pool import Worker
from shards.build.segments import Parsed, Parser, Position, has_segments, read_segments
from shards.build.spill import Spill
from shards.build.workspace import Workspace
from shards.config import CorpusOptions, ShardConfig
from shards.readers import READERS, FileStats, read_records
from shards.readers.records import Document, Reader, Record
from shards.text.files.inputs import InputFile
from shards.text.files.opening import zstd
from shards.text.options import clean_text
from shards.text.read_stats import ReadStats

_KEY_CHARACTERS = 24
_AS_BLANKS = str.maketrans("01", " \t")
_WHOLE, _ASSEMBLED, _JOINED = b"w", b"a", b"j"


def _assemble_early(record: Any, reader: Reader, options: CorpusOptions) -> list[Any]:
    """A record that is a whole document becomes that document, which is redacted, with what it adds to the counts."""
    stats = ReadStats()
    document = reader.assemble([record], options, stats)
    return [document, stats.to_json()]


def _early_document(assembled: list[Any], stats: ReadStats) -> Document | None:
    stats.add(ReadStats.from_json(assembled[1]))
    return Document(**assembled[0]) if assembled[0] else None


def _redact_strings(value: Any, options: CorpusOptions) -> Any:
    """For a part of a thread, which must wait for the others. Its texts are redacted again once markup is gone.

    Ids and speakers must stay distinct, so a changed string ends in a hash. That is spelled in blanks, which cleaning
    takes off a text.
    """
    if isinstance(value, list | tuple):
        return [_redact_strings(item, options) for item in value]
    if isinstance(value, dict):
        return {key: _redact_strings(item, options) for key, item in value.items()}
    if not isinstance(value, str) or value == (options.reply_role or "").strip().casefold():
        return value
    text = html.unescape(html.unescape(value))
    if (cleaned := options.clean(text)) == clean_text(text):
        return value
    with_lines = options.redacted(text)  # Markdown is read by lines.
    digest = int.from_bytes(hashlib.sha256(value.encode()).digest()[:6])
    return (with_lines if clean_text(with_lines) == cleaned else cleaned) + f"{digest:048b}".translate(_AS_BLANKS)


def _place(config: ShardConfig, item: Input, buckets: int, record: Record) -> tuple[int, bytes]:
    key, content, reader = record[0], orjson.dumps(record[1]), READERS[item.format]
    scope = "" if reader.spans_files else item.fingerprint  # Two exports may each have a conversation 1.
    name = b"%d/%s" % (config.seed, content if key is None else (scope + key).encode())
    digest, kind = hashlib.sha256(name).hexdigest()[:_KEY_CHARACTERS].encode(), _WHOLE if key is None else _JOINED
    if config.redact and key is None:
        kind, content = _ASSEMBLED, orjson.dumps(_assemble_early(orjson.loads(content), reader, config))
    elif config.redact:
        content = orjson.dumps(_redact_strings(record[1], config))
    return int(digest[-8:], 16) % buckets, digest + kind + content


def megabytes(inputs: list[Input]) -> float:
    return sum(item.bytes for item in inputs) / 1e6


class _Reading:
    """One input on its way into the spill. A checkpoint gets what its `resumed` must be."""

    def __init__(
        self, worker: Worker, item: Input, spill: Spill, checkpoint: Callable[[Json], None], megabytes_before: float
    ) -> None:
        self._worker, self._item, self._spill, self._checkpoint = worker, item, spill, checkpoint
        self._before, self._reported_at = megabytes_before, time.monotonic()
        self._path, self._config = item.file, worker.workspace.config
        self._place = partial(_place, self._config, item, worker.workspace.plan.bucket_counts[item.source])

    def run(self, resumed: Json) -> ReadStats:
        self._item.check_unchanged()
        source = InputFile(self._path, self._config)
        if has_segments(source, self._item.format):
            stats = self._by_segments(resumed)
        else:
            stats = self._by_records(source, resumed.get("records", 0))
        self._item.check_unchanged()  # Or the manifest would name content that was not read.
        return stats

    def _by_segments(self, resumed: Json) -> ReadStats:
        stats = FileStats(self._path, self._item.format, self._config.max_bad_share, strict=False)
        start = Position(*resumed.get("position", ()))
        if resumed:
            stats.add(ReadStats.from_json(resumed["tally"]))
            log(f"Resuming {self._path} at line {start.line:,}.")

        def deliver(parsed: Parsed) -> None:
            for bucket, lines in parsed.lines_by_bucket.items():
                self._spill.add(bucket, lines)
            stats.add(parsed.stats)
            stats.check_hope()
            if self._spill.is_due:
                self._checkpoint({"position": parsed.end, "tally": stats.to_json()})
            self._report()

        parser = Parser(self._path, self._item.format, self._config, self._place)
        read_segments(parser, start, self._worker.cores, deliver, self._report)
        stats.check(self._config.max_bad_share)
        return stats

    def _by_records(self, source: InputFile, stored: int) -> ReadStats:
        """A parser's state cannot be saved, so the `stored` records are read again, and only not written again."""
        stats = ReadStats()
        if stored:
            log(f"Resuming {self._path} after record {stored:,}.")
        for count, record in enumerate(read_records(source, self._item.format, self._config, stats), 1):
            if count > stored:
                self._spill.add(*self._place(record))
                if self._spill.is_due:
                    self._checkpoint({"records": count})
            self._report()
        return stats

    def _report(self) -> None:
        """The system knows how far the file has been read, whichever library reads it."""
        if time.monotonic() - self._reported_at > 1:
            self._reported_at, path = time.monotonic(), str(self._path.resolve())
            offsets = (getattr(file, "position", 0) for file in psutil.Process().open_files() if file.path == path)
            self._worker.report(self._before + max(offsets, default=0) / 1e6)


def _scatter(worker: Worker, part: str, folder: Path, lease: Lease) -> None:
    workspace, inputs = worker.workspace, worker.workspace.plan.parts[part]
    spill = Spill(workspace.part_file(part, "zst"), folder, workspace.plan.bucket_counts[inputs[0].source])
    resumed = spill.resumed or {"input": 0, "tally": ReadStats().to_json(), "inside": {}}
    stats = ReadStats.from_json(resumed["tally"])

    def checkpoint(number: int, inside: Json) -> None:
        lease.confirm()
        spill.checkpoint({"input": number, "tally": stats.to_json(), "inside": inside})

    for number, item in itertools.islice(enumerate(inputs), resumed["input"], None):
        reading = _Reading(worker, item, spill, partial(checkpoint, number), megabytes(inputs[:number]))
        stats.add(reading.run(resumed["inside"] if number == resumed["input"] else {}))
    lease.confirm()
    frames = spill.finish()
    with replacing(workspace.part_file(part, "npy")) as tmp_path, tmp_path.open("wb") as file:
        np.save(file, frames)
    write_json(workspace.part_file(part, "json"), stats.to_json())


def scatter_part(worker: Worker, part: str) -> None:
    workspace = worker.workspace
    folder = workspace.part_file(part, "unfinished")
    with writing(workspace.part_file(part, "zst")):
        folder.mkdir(exist_ok=True)
        # Two tasks that were given the same part would append to one file.
        with Lease(folder) as lease:
            if not workspace.part_file(part, "json").exists():
                _scatter(worker, part, folder, lease)
        remove(folder)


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
        except (OSError, ValueError, EOFError, zstd.ZstdError) as error:
            if as_transient(error):
                raise
            workspace.part_file(part, "json").unlink(missing_ok=True)
            raise UserError(f"The intermediate file {path} is damaged. Run the command again to remake it.") from None


def _assembled(workspace: Workspace, bucket: Bucket, stats: ReadStats) -> Iterator[tuple[Document, int]]:
    """Each document, and the records that it adds to `stats.kept`."""
    groups: dict[bytes, list[bytes]] = defaultdict(list)
    for line in _lines_of(workspace, bucket):
        groups[line[: _KEY_CHARACTERS + 1]].append(line[_KEY_CHARACTERS + 1 :])
    reader, config = READERS[bucket.format], workspace.config
    for key in sorted(groups):
        records = [orjson.loads(content) for content in groups.pop(key)]
        copies = 1 if key.endswith(_JOINED) else len(records)
        if config.drop_duplicates:
            stats.skip("duplicate", copies - 1)
        for _ in range(1 if config.drop_duplicates else copies):
            is_early, kept_before = key.endswith(_ASSEMBLED), stats.kept
            if document := _early_document(records[0], stats) if is_early else reader.assemble(records, config, stats):
                yield document, stats.kept - kept_before


def gather_documents(workspace: Workspace, bucket: Bucket, stats: ReadStats) -> Iterator[Document]:
    """A bucket's documents in the order of their hashes, which is a shuffle."""
    assembled, excluded = _assembled(workspace, bucket, stats), workspace.excluded
    for batch in groups_within(assembled, lambda item: sum(map(len, item[0].texts)), BATCH_CHARACTERS):
        overlap = excluded.overlap([document.texts for document, _ in batch]) if excluded else [False] * len(batch)
        for (document, records), overlaps in zip(batch, overlap, strict=True):
            if overlaps:
                stats.kept -= records
                stats.skip(OVERLAPS, records)
            else:
                yield document
