"""What a run reports: `metrics.jsonl`, `validation.jsonl`, TensorBoard and the terminal."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyenc_core.console import format_duration, log
from polyenc_core.errors import RunFailed, writing
from polyenc_core.processes import peak_resident_bytes
from polyenc_core.storage import flush_to_disk, write_text
from pretrain.engine.job import Job, Measure, StepWork, Validation
from pretrain.engine.saving.run_folder import RunFolder, read_log
from pretrain.engine.tensorboard_writer import TensorBoardWriter
from pretrain.engine.timing import peak_flops
from pretrain.engine.training_state import TrainingState
from pretrain.engine.zero.engine import DTYPES, Engine

TERMINAL_SECONDS = 5
_GROUPS = {
    "optimizer": ("lr", "grad_norm", "loss_scale", "skipped_share"),
    "speed": ("tokens_per_second", "mfu", "data_wait_share", "slowest_rank", "slowest_rank_lag", "memory_gb"),
    "progress": ("epoch", "tokens", "hours"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}


class Monitor:
    """Every rank calls every method, and the first rank writes."""

    def __init__(
        self, run: RunFolder, job: Job, engine: Engine, progress: TrainingState, measures: tuple[str, ...]
    ) -> None:
        self._run, self._job, self._engine, self._progress = run, job, engine, progress
        self._ranks = engine.ranks
        self._names = ("loss", *measures, "grad_norm", "skipped_share")
        self._peak = peak_flops(self._ranks.device, DTYPES[engine.zero.precision], job.config.cpu_kernels)
        # A sum and a count for each name, since the last line. Those on the device wait there until they are needed.
        self._window = np.zeros((len(self._names), 2))
        self._unread: list[tuple[tuple[int, int], Tensor]] = []
        self._tensorboard: TensorBoardWriter | None = None
        self._last_shown = -math.inf
        if self._ranks.is_first:
            self._window += [progress.window.get(name, [0, 0]) for name in self._names]
            self._open_logs()
        self._restart_clock()
        self._new_tokens = 0

    def _open_logs(self) -> None:
        """Whatever was logged after the checkpoint is dropped, since those steps come again."""
        kept = self._progress.step or -1
        for path in (self._run.metrics, self._run.validation):
            write_text(path, "".join(json.dumps(line) + "\n" for line in read_log(path) if line["step"] <= kept))
        self._tensorboard = TensorBoardWriter(self._run.tensorboard, kept + 1)
        self._tensorboard.add_text("config", (self._run.path / "config.yaml").read_text(encoding="utf-8"), kept + 1)

    def _restart_clock(self) -> None:
        self._started = time.perf_counter()
        self._steps = self._tokens = 0
        self._flops = self._waited = 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started

    def record(self, work: StepWork, norm: Tensor, skipped: bool) -> None:
        if skipped and self._engine.zero.precision != "fp16":
            raise self._diverged()
        once = 1 / self._ranks.size
        measures: dict[str, Measure] = {"skipped_share": (skipped * once, once)}
        if not skipped or bool(work.loss.isfinite()):
            measures |= {"loss": (work.loss.detach(), once), **work.measures}
        if not skipped:
            measures["grad_norm"] = (norm * once, once)
        for name, measure in measures.items():
            for column, value in enumerate(measure):
                if isinstance(value, Tensor):
                    self._unread.append(((self._names.index(name), column), value))
                else:
                    self._window[self._names.index(name), column] += value
        self._steps += 1
        self._tokens += work.tokens
        self._new_tokens += work.tokens
        self._flops += work.flops

    def _diverged(self) -> RunFailed:
        message = (
            f"The loss or its gradient is not finite by step {self._progress.step}, and that state is not saved. "
            "Try --precision fp32; or export the last checkpoint, and start a new run from it with a lower --lr."
        )
        return RunFailed(message if self._ranks.is_first else "")

    def _own_sums(self) -> list[float]:
        if self._unread:
            cells, values = zip(*self._unread, strict=True)
            for cell, value in zip(cells, torch.stack(values).tolist(), strict=True):
                self._window[cell] += value
            self._unread.clear()
        return [*self._window.flatten().tolist(), self._new_tokens]

    def _add_up(self, sums: NDArray[np.float64]) -> None:
        totals = sums.sum(0)
        if not np.isfinite(totals).all():
            raise self._diverged()
        self._progress.window = dict(zip(self._names, totals[:-1].reshape(-1, 2).tolist(), strict=True))
        self._progress.tokens += int(totals[-1])
        self._new_tokens = 0

    def sum_over_ranks(self) -> None:
        """Add the ranks' sums into the progress, and stop if any is not finite. Call before saving."""
        self._add_up(self._ranks.gather_numbers(self._own_sums()))

    def own_numbers(self) -> list[float]:
        """This rank's row of the table that `log_step` takes."""
        sums, device = self._own_sums(), self._ranks.device
        memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_bytes()
        # Backward passes wait for each other, so only loading and forward passes show which rank is behind.
        busy = self._waited + self._engine.forward_time.take()
        return [*sums, self._tokens, self._flops, self._peak, self._waited, busy, memory]

    def _speed(self, table: NDArray[np.float64]) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        tokens, flops, peak, waited, busy, memories = table.T
        return {
            "tokens_per_second": tokens.sum() / seconds,
            "mfu": flops.sum() / seconds / peak.sum(),
            "data_wait_share": waited.max() / seconds,
            "slowest_rank": int(busy.argmax()),
            "slowest_rank_lag": busy.max() / busy.mean(),
            "memory_gb": memories.max() / 1e9,
        }

    def log_step(self, lr: float, table: NDArray[np.float64]) -> None:
        """A line with the means since the last one, from each rank's `own_numbers`."""
        sums, speeds = np.hsplit(table, [self._window.size + 1])
        self._add_up(sums)
        progress, step_seconds = self._progress, (time.perf_counter() - self._started) / self._steps
        means = {name: total / count for name, (total, count) in progress.window.items() if count}
        position = {
            "epoch": progress.step / self._job.steps_per_epoch,
            "tokens": progress.tokens,
            "hours": progress.seconds / 3600,
        }
        line = {**means, "lr": lr, "loss_scale": self._engine.loss_scale, **position, **self._speed(speeds)}
        self._window.fill(0)
        self._restart_clock()
        if self._tensorboard is None:
            return
        self._append(self._run.metrics, {"loss": None, **line})
        tagged = {f"{_GROUP_OF.get(name, 'train')}/{name}": value for name, value in line.items()}
        self._tensorboard.add_scalars(tagged, progress.step)
        if time.monotonic() - self._last_shown > TERMINAL_SECONDS or progress.step == self._job.total_steps:
            self._last_shown = time.monotonic()
            left = (self._job.total_steps - progress.step) * step_seconds
            if hours := self._job.config.max_hours:
                left = max(0, min(left, hours * 3600 - progress.seconds))
            log(
                f"step {progress.step:,}/{self._job.total_steps:,}  loss {line.get('loss', math.nan):.3f}  "
                f"lr {lr:.2e}  {line['tokens_per_second']:,.0f} tokens/s  MFU {line['mfu']:.0%}  "
                f"{format_duration(left)} left"
            )

    def log_validation(self, validation: Validation, seconds: float) -> None:
        self._started += seconds
        if not all(map(math.isfinite, validation.metrics.values())):
            raise self._diverged()
        if self._tensorboard is None:
            return
        self._append(self._run.validation, dict(validation.metrics))
        tagged = {f"valid/{name}": value for name, value in validation.metrics.items()}
        self._tensorboard.add_scalars(tagged, self._progress.step)
        for name, text in validation.texts.items():
            self._tensorboard.add_text(name, text, self._progress.step)
        log(
            f"step {self._progress.step:,}  held out:  "
            + "  ".join(f"{name} {value:.3f}" for name, value in validation.metrics.items())
        )

    def _append(self, path: Path, line: dict[str, float | None]) -> None:
        with writing(path), path.open("a") as file:
            file.write(json.dumps({"step": self._progress.step, **line}) + "\n")

    def flush(self) -> None:
        """A checkpoint must not be ahead of the logs."""
        if self._tensorboard is not None:
            with writing(self._run.path):
                for path in (self._tensorboard.path, self._run.metrics, self._run.validation):
                    flush_to_disk(path)

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
