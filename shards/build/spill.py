"""A part's records on their way to disk, with checkpoints from which a stopped build resumes."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from polyenc_core.storage import Json, flush_to_disk, write_json
from shards.text.files.opening import zstd

BUFFER_BYTES = 16 * 2**20
# With thousands of buckets the buffer grows, so that reading one does not take a seek for every few records.
FRAME_BYTES = 32 * 2**10
# For the same reason, checkpoints come less often there: 40 seconds apart with 8,192 buckets.
CHECKPOINT_SECONDS = 2.0
_SECONDS_PER_BUCKET = 0.005
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class Spill:
    """Appends to `data` a compressed frame for each bucket whenever the buffer is written.

    `folder` holds the list of frames and the last checkpoint. What was appended after that is cut off again.
    """

    def __init__(self, data: Path, folder: Path, buckets: int) -> None:
        self._data, self._folder, self._frames = data, folder, folder / "frames"
        self._limit = max(BUFFER_BYTES, buckets * FRAME_BYTES)
        self._seconds = max(CHECKPOINT_SECONDS, buckets * _SECONDS_PER_BUCKET)
        self._lines: dict[int, list[bytes]] = defaultdict(list)
        self._size, self._written_at = 0, time.monotonic()
        saved = self._last_checkpoint()
        # Where the reading stood, as `checkpoint` was told.
        self.resumed: Json | None = saved and saved["reading"]
        self._number: int = saved["number"] if saved else 0
        for path, size in zip((data, self._frames), saved["sizes"] if saved else (0, 0), strict=True):
            path.touch()
            os.truncate(path, size)

    def _last_checkpoint(self) -> Json | None:
        paths = sorted(self._folder.glob("checkpoint-*.json"))
        try:
            saved: Json = json.loads(paths[-1].read_bytes())
            if all(now >= then for now, then in zip(self._sizes(), saved["sizes"], strict=True)):
                return saved
        except (IndexError, ValueError, FileNotFoundError):
            pass
        for path in paths:
            path.unlink()
        return None

    def _sizes(self) -> list[int]:
        return [path.stat().st_size for path in (self._data, self._frames)]

    def add(self, bucket: int, lines: bytes) -> None:
        self._lines[bucket].append(lines)
        self._size += len(lines)

    @property
    def is_due(self) -> bool:
        return self._size > self._limit or time.monotonic() - self._written_at >= self._seconds

    def _write(self) -> None:
        with self._data.open("ab") as file:
            frames = [
                (bucket, file.tell(), file.write(zstd.compress(b"\n".join(lines), options=_ZSTD_OPTIONS)))
                for bucket, lines in self._lines.items()
            ]
        flush_to_disk(self._data)
        with self._frames.open("ab") as file:
            file.write(np.array(frames, "<i8").tobytes())
        self._lines.clear()
        self._size = 0

    def checkpoint(self, reading: Json) -> None:
        """Each has a new name, from which a Slurm job sees that it has made progress."""
        self._write()
        flush_to_disk(self._frames)
        earlier = list(self._folder.glob("checkpoint-*.json"))
        self._number += 1
        saved = {"number": self._number, "sizes": self._sizes(), "reading": reading}
        write_json(self._folder / f"checkpoint-{self._number:09d}.json", saved)
        for path in earlier:
            path.unlink()
        self._written_at = time.monotonic()

    def finish(self) -> np.ndarray[Any, Any]:
        """The frames' buckets, offsets and sizes as three rows, in the order of the buckets."""
        self._write()
        frames = np.fromfile(self._frames, "<i8").reshape(-1, 3)
        return np.ascontiguousarray(frames[frames[:, 0].argsort(kind="stable")].T)
