"""TensorBoard's event files, written without `SummaryWriter`, whose thread hides a full disk and fails later."""

import io
import socket
import time
from functools import partial
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from pretrain.engine.watching.log_file import LogFile

_PREFIX = "events.out.tfevents."


def _new_event_file(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    # Files are read in the order of their names, and the clock of an earlier start's node may have been ahead.
    stamps = (path.name.removeprefix(_PREFIX).partition(".")[0] for path in folder.glob(f"{_PREFIX}*"))
    stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
    path = folder / f"{_PREFIX}{stamp}.{socket.gethostname()}"
    path.touch(exist_ok=False)
    return path


class TensorBoardWriter:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard will drop what earlier starts logged from `first_step` on."""
        self.file = LogFile(folder, partial(_new_event_file, folder))
        self._write({"file_version": "brain.Event:2"})
        self._write({"step": first_step, "session_log": SessionLog(status=SessionLog.START)})

    def _write(self, *events: dict[str, Any]) -> None:
        records = io.BytesIO()
        for fields in events:
            RecordWriter(records).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.file.write(records.getvalue())

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        self._write(*({"step": step, "summary": summary.scalar(tag, value)} for tag, value in values.items()))

    def add_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown; an indented block stays text.
        block = "\n".join(f"    {line}" for line in text.splitlines())
        self._write({"step": step, "summary": summary.text(tag, block)})
