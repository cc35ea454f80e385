"""All that the first rank logs to: `metrics.jsonl`, `validation.jsonl`, TensorBoard and any trackers."""

import io
import itertools
import json
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from polyenc_core.storage import replacing
from pretrain.engine.saving.run_folder import JobPlan, RunFolder, log_text, read_log, settings_text
from pretrain.engine.trackers import TrackedRun, Tracker
from pretrain.engine.watching.log_file import LogFile
from pretrain.engine.watching.stragglers import StragglerWatch

_GROUPS = {
    "optimizer": ("lr", "grad_norm", "weight_norm", "update_norm", "loss_scale", "skipped_share"),
    "speed": ("tokens_per_second", "mfu", "data_wait_share", "slowest_rank", "slowest_rank_lag", "memory_gb"),
    "progress": ("epoch", "tokens", "hours", "stage"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}
# Of the lines that a branch takes over. TensorBoard shows no more either.
_MOST_REPLAYED = 1000
_PREFIX = "events.out.tfevents."


def _cut_after(path: Path, step: int) -> Path:
    with replacing(path) as tmp_path:
        tmp_path.write_text(log_text(path, step), encoding="utf-8")
    return path


def _new_event_file(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    # Files are read in the order of their names, and the clock of an earlier start's node may have been ahead.
    stamps = (path.name.removeprefix(_PREFIX).partition(".")[0] for path in folder.glob(f"{_PREFIX}*"))
    stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
    path = folder / f"{_PREFIX}{stamp}.{socket.gethostname()}"
    path.touch(exist_ok=False)
    return path


class _TensorBoardWriter:
    """Not `SummaryWriter`, whose thread hides a full disk and fails later."""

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


def _validation_curves(_: int, values: dict[str, float]) -> dict[str, float]:
    return {f"valid/{name}": value for name, value in values.items()}


class Logs:
    def __init__(self, run: RunFolder, job: JobPlan, resumed_step: int) -> None:
        """Whatever was logged after `resumed_step` is dropped, since those steps come again."""
        config, kept, self._lineage = job.config, resumed_step or -1, job.lineage
        is_new_branch = 0 < resumed_step == job.first_step
        self._metrics, self._validation = (
            LogFile(path, partial(_cut_after, path, kept)) for path in (run.metrics, run.validation)
        )
        self._tensorboard = _TensorBoardWriter(run.tensorboard, 0 if is_new_branch else kept + 1)
        self._tensorboard.add_text("config", settings_text(config), kept + 1)
        self._files = self._metrics, self._validation, self._tensorboard.file
        description = run.description()
        self._stragglers = StragglerWatch(description["hosts"])
        tracked = TrackedRun(description["id"], run.path.resolve(), config.shown())
        self._trackers = [Tracker(name, tracked) for name in dict.fromkeys(config.report_to)]
        if is_new_branch:
            with suppress(OSError):  # Trouble with a log never ends training.
                self._replay(run)

    def _replay(self, run: RunFolder) -> None:
        """The ancestors' curves, with a text where each stage began."""
        points = []
        for path, curves in ((run.metrics, self._training_curves), (run.validation, _validation_curves)):
            stride = max(1, -(-sum(1 for _ in read_log(path)) // _MOST_REPLAYED))
            for line in itertools.islice(read_log(path), 0, None, stride):
                step = line.pop("step")
                points.append((step, curves(step, {name: value for name, value in line.items() if value is not None})))
        for step, values in sorted(points, key=lambda point: point[0]):
            self._add_curves(step, values)
        for number, ancestor in enumerate(self._lineage, 2):
            text = f"Stage {number} branched from {Path(ancestor['run']).name}."
            self._tensorboard.add_text("stage", text, ancestor["step"] + 1)

    def _training_curves(self, step: int, values: dict[str, float]) -> dict[str, float]:
        if self._lineage:
            values = values | {"stage": 1 + sum(ancestor["step"] < step for ancestor in self._lineage)}
        return {f"{_GROUP_OF.get(name.partition('/')[0], 'train')}/{name}": value for name, value in values.items()}

    def add_training(self, step: int, values: dict[str, float]) -> None:
        self._metrics.write(json.dumps({"step": step, "loss": None, **values}).encode() + b"\n")
        self._add_curves(step, self._training_curves(step, values))
        self._stragglers.note(int(values["slowest_rank"]), values["slowest_rank_lag"])

    def add_validation(self, step: int, values: dict[str, float], texts: dict[str, str]) -> None:
        self._validation.write(json.dumps({"step": step, **values}).encode() + b"\n")
        self._add_curves(step, _validation_curves(step, values))
        for name, text in texts.items():
            self._tensorboard.add_text(name, text, step)

    def _add_curves(self, step: int, values: dict[str, float]) -> None:
        self._tensorboard.add_scalars(values, step)
        for tracker in self._trackers:
            tracker.add(step, values)

    def flush_to_disk(self) -> None:
        for file in self._files:
            file.flush_to_disk()

    def close(self, has_failed: bool) -> None:
        for file in self._files:
            file.close(patiently=not has_failed)
        for tracker in self._trackers:
            tracker.close(has_failed)
