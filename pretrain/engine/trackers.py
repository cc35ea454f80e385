"""`--report-to`: experiment trackers. Each client runs in a thread, so that a slow or absent server costs no step."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import Json

RETRY_SECONDS = 30.0
# How long the end of a job waits for a tracker. The checkpoint is saved by then.
CLOSING_SECONDS = 60.0
_MOST_WAITING = 100_000
_PROJECT = "polyenc"


@dataclass(frozen=True)
class TrackedRun:
    # The same at every start, so that a requeued job continues the same curves.
    id: str
    folder: Path
    settings: Json


class _Wandb:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder = os.environ.get("WANDB_DIR", run.folder)
        options: Json = {
            "id": run.id,
            "name": os.environ.get("WANDB_NAME", run.folder.name),
            "project": os.environ.get("WANDB_PROJECT", _PROJECT),
            "config": run.settings,
            "dir": folder,
            # Its metadata and its copy of the terminal would hold the command line, with the secrets of any URL.
            "settings": wandb.Settings(console="off", x_disable_meta=True, silent=True),
        }
        if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            self._run = wandb.init(**options)
            return
        try:
            if not wandb.login(prompt=False):
                raise UserError("nobody is logged in")
            self._run = wandb.init(resume="allow", **options)
        except Exception as error:  # The client has many kinds.
            warn(f"wandb logs offline ({first_line(error)[:200]}). Upload with: wandb sync {folder}/wandb/offline-*")
            self._run = wandb.init(mode="offline", **options)

    def log(self, step: int, values: dict[str, float]) -> None:
        if step >= self._run.step:  # After a kill, the steps since the checkpoint come again.
            self._run.log(values, step=step)

    def finish(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class _Mlflow:
    _ID_TAG, _STEP_TAG = "polyenc.id", "polyenc.last_step"

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        existing = client.get_experiment_by_name(name)
        experiment = existing.experiment_id if existing else client.create_experiment(name)
        found = client.search_runs([experiment], f"tags.`{self._ID_TAG}` = '{run.id}'")
        tracked = (
            found[0] if found else client.create_run(experiment, tags={self._ID_TAG: run.id}, run_name=run.folder.name)
        )
        self._id, self._logged_before = tracked.info.run_id, int(tracked.data.tags.get(self._STEP_TAG, -1))
        # MLflow refuses to change a parameter, so it shows those of the first start.
        new = [Param(key, str(value)) for key, value in run.settings.items() if key not in tracked.data.params]
        client.log_batch(self._id, params=new)
        client.update_run(self._id, status="RUNNING")

    def log(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric, RunTag

        if step > self._logged_before:  # After a kill, the steps since the checkpoint come again.
            now = int(time.time() * 1000)
            metrics = [Metric(name.replace("@", "_at_"), float(value), now, step) for name, value in values.items()]
            self._client.log_batch(self._id, metrics, tags=[RunTag(self._STEP_TAG, str(step))])

    def finish(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


# Each name is also that of the library, and of the extra that installs it.
TRACKERS: dict[str, Callable[[TrackedRun], _Wandb | _Mlflow]] = {"wandb": _Wandb, "mlflow": _Mlflow}


class Tracker:
    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._run = name, run
        self._waiting: deque[tuple[int, dict[str, float]]] = deque()
        self._has_work, self._is_closing = threading.Event(), threading.Event()
        self._has_failed = False
        self._thread = threading.Thread(target=self._send_until_closed, name=name, daemon=True)

    def add(self, step: int, values: dict[str, float]) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append((step, values))
        self._has_work.set()
        if self._thread.ident is None:  # Only now, since loaders must not be forked while it imports its library.
            self._thread.start()

    def close(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._is_closing.set()
        self._has_work.set()
        if self._thread.is_alive():
            self._thread.join(CLOSING_SECONDS)
        if self._waiting:
            warn(f"{self._name} lacks the curves from step {self._waiting[0][0]:,} on. metrics.jsonl has them.")

    def _send_until_closed(self) -> None:
        client, has_warned, is_last_try = None, False, False
        while not is_last_try:
            self._has_work.wait()
            self._has_work.clear()
            is_last_try = self._is_closing.is_set()
            try:
                client = client or TRACKERS[self._name](self._run)
                while self._waiting:
                    client.log(*self._waiting[0])
                    self._waiting.popleft()
                if is_last_try:
                    client.finish(self._has_failed)
            except Exception as error:  # Whatever a client raises, training continues.
                if not has_warned:
                    warn(f"Cannot report to {self._name} ({first_line(error)[:200]}). Training continues.")
                has_warned = True
                self._is_closing.wait(RETRY_SECONDS)
                self._has_work.set()
