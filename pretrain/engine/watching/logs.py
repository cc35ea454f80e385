"""All that the first rank logs to: `metrics.jsonl`, `validation.jsonl`, TensorBoard and any trackers."""

import json
from functools import partial
from pathlib import Path

from polyenc_core.storage import replacing
from pretrain.engine.config import TrainingConfig
from pretrain.engine.saving.run_folder import RunFolder, log_text, settings_text
from pretrain.engine.trackers import TrackedRun, Tracker
from pretrain.engine.watching.log_file import LogFile
from pretrain.engine.watching.stragglers import StragglerWatch
from pretrain.engine.watching.tensorboard_writer import TensorBoardWriter

_GROUPS = {
    "optimizer": ("lr", "grad_norm", "loss_scale", "skipped_share"),
    "speed": ("tokens_per_second", "mfu", "data_wait_share", "slowest_rank", "slowest_rank_lag", "memory_gb"),
    "progress": ("epoch", "tokens", "hours"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}


def _cut_after(path: Path, step: int) -> Path:
    with replacing(path) as tmp_path:
        tmp_path.write_text(log_text(path, step), encoding="utf-8")
    return path


class Logs:
    def __init__(self, run: RunFolder, config: TrainingConfig, resumed_step: int) -> None:
        """Whatever was logged after `resumed_step` is dropped, since those steps come again."""
        kept = resumed_step or -1
        self._metrics, self._validation = (
            LogFile(path, partial(_cut_after, path, kept)) for path in (run.metrics, run.validation)
        )
        self._tensorboard = TensorBoardWriter(run.tensorboard, kept + 1)
        self._tensorboard.add_text("config", settings_text(config), kept + 1)
        self._files = self._metrics, self._validation, self._tensorboard.file
        description = run.description()
        self._stragglers = StragglerWatch(description["hosts"])
        tracked = TrackedRun(description["id"], run.path.resolve(), config.shown())
        self._trackers = [Tracker(name, tracked) for name in dict.fromkeys(config.report_to)]

    def add_training(self, step: int, values: dict[str, float]) -> None:
        self._metrics.write(json.dumps({"step": step, "loss": None, **values}).encode() + b"\n")
        self._add_curves(step, {f"{_GROUP_OF.get(name, 'train')}/{name}": value for name, value in values.items()})
        self._stragglers.note(int(values["slowest_rank"]), values["slowest_rank_lag"])

    def add_validation(self, step: int, values: dict[str, float], texts: dict[str, str]) -> None:
        self._validation.write(json.dumps({"step": step, **values}).encode() + b"\n")
        self._add_curves(step, {f"valid/{name}": value for name, value in values.items()})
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
