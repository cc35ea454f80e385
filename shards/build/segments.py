"""Reading JSON Lines in segments of whole lines, so that the reading can resume at one, and use several cores.

A compressed stream can only be unpacked from its start, by one process. But parsing takes ten times as long, so that
is what a resumed build skips, and what other processes take over.
"""

import io
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from shards.build.pool import helper_processes, received
from shards.config import CorpusOptions
from shards.readers import READERS
from shards.readers.records import Record
from shards.text.files.inputs import InputFile
from shards.text.files.opening import MAX_RECORD_SIZE, UTF8, is_compressed, lines_in, open_bytes
from shards.text.read_stats import ReadStats

SEGMENT_BYTES = 4 * 2**20
# One process cannot unpack for more.
MOST_PARSERS = 8
_SEGMENTS_WORTH_A_PROCESS = 4


class Position(NamedTuple):
    offset: int = 0  # In the unpacked bytes.
    line: int = 1


class Segment(NamedTuple):
    data: bytes
    first_line: int
    end: Position


class Parsed(NamedTuple):
    lines_by_bucket: dict[int, bytes]
    stats: ReadStats
    end: Position


def has_segments(source: InputFile, format_name: str) -> bool:
    is_json_lines = len(source.head_objects) > 1 and not source.head_items and b"\n" in source.head
    return READERS[format_name].by_lines and is_json_lines and source.encoding in (UTF8, "utf-8-sig")


def _segments(path: Path, start: Position, on_skip: Callable[[], None]) -> Iterator[Segment]:
    offset, line = start
    with open_bytes(path) as file:
        if not is_compressed(path):
            file.seek(offset)
        while (left := offset - file.tell()) > 0 and file.read(min(left, SEGMENT_BYTES)):
            on_skip()
        # A line that this cuts is too long in any case, since a character takes at most four bytes.
        while data := file.read(SEGMENT_BYTES) + file.readline(4 * MAX_RECORD_SIZE + 4):
            first_line, offset, line = line, offset + len(data), line + data.count(b"\n")
            yield Segment(data, first_line, Position(offset, line))


class _FedFile(InputFile):
    """The lines that are counted in `stats` come from `feed`. A reader's other looks at the file see it whole."""

    def __init__(self, path: Path, options: CorpusOptions, stats: ReadStats, feed: Iterator[tuple[int, str]]) -> None:
        super().__init__(path, options)
        self._stats, self._feed = stats, feed

    def lines(self, stats: ReadStats) -> Iterator[tuple[int, str]]:
        return self._feed if stats is self._stats else super().lines(stats)


@dataclass(frozen=True)
class Parser:
    path: Path
    format: str
    options: CorpusOptions
    # A record's bucket, and its line there.
    place: Callable[[Record], tuple[int, bytes]]

    def run(self, segments: Iterator[Segment], deliver: Callable[[Parsed], None]) -> None:
        """One reading serves all the segments, so that a table's columns are chosen once."""
        stats, placed = ReadStats(), defaultdict[int, list[bytes]](list)

        def feed() -> Iterator[tuple[int, str]]:
            for data, first_line, end in segments:
                yield from lines_in(io.BytesIO(data), self.path, stats.bad, UTF8, first_line)
                # The reader asks for another line, so it has given all the records of these.
                deliver(Parsed({bucket: b"\n".join(lines) for bucket, lines in placed.items()}, stats.take(), end))
                placed.clear()

        source = _FedFile(self.path, self.options, stats, feed())
        for bucket, line in map(self.place, READERS[self.format].records(source, self.options, stats)):
            placed[bucket].append(line)
        assert not placed, f"The {self.format} reader does not read line by line."

    def serve(self, pipe: Connection) -> None:
        self.run(iter(pipe.recv, None), pipe.send)


def read_segments(
    parser: Parser, start: Position, cores: int, deliver: Callable[[Parsed], None], on_skip: Callable[[], None]
) -> None:
    """Deliver each segment from `start` on, in the order of the file."""
    segments = _segments(parser.path, start, on_skip)
    first = list(itertools.islice(segments, _SEGMENTS_WORTH_A_PROCESS if cores > 1 else 0))
    if len(first) < _SEGMENTS_WORTH_A_PROCESS:
        parser.run(itertools.chain(first, segments), deliver)
        return
    with helper_processes(min(cores, MOST_PARSERS), parser.serve) as pipes:
        idle, busy = deque(pipes), deque[Connection]()
        for segment in itertools.chain(first, segments):
            parsed = None if idle else received(busy[0])
            pipe = (idle or busy).popleft()
            pipe.send(segment)  # Before the result is stored, so that the process does not wait.
            busy.append(pipe)
            if parsed:
                deliver(parsed)
        for pipe in busy:
            deliver(received(pipe))
