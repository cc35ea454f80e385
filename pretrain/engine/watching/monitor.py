"""Adding up what the ranks measure, watching the loss, and showing both on the terminal and in the logs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyenc_core.console import format_duration, log
from polyenc_core.processes import peak_resident_bytes
from pretrain.engine.job import Job, Measure, StepWork, Validation
from pretrain.engine.progress.divergence import Diverged
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.watching.logs import Logs
from pretrain.engine.zero.engine import DTYPES, NORMS, Engine
from pretrain.timing import peak_flops

TERMINAL_SECONDS = 5
_LOSS_SUM = (0, 0)  # Its place in the window.


class Monitor:
    """Every rank calls every method, and the first rank writes."""

    def __init__(
        self, run: RunFolder, job: Job, engine: Engine, progress: TrainingState, measures: tuple[str, ...]
    ) -> None:
        self._job, self._engine, self._progress = job, engine, progress
        self._ranks = engine.ranks
        self._names = ("loss", *measures, "grad_norm", "skipped_share", *NORMS)
        self._peak = peak_flops(self._ranks.device, DTYPES[engine.zero.precision], job.config.cpu_kernels)
        # A sum and a count for each name, since the last line. Those on the device wait there until they are needed.
        self._window = np.zeros((len(self._names), 2))
        self._unread: list[tuple[int, tuple[int, int], Tensor]] = []
        # For each step that the watch has not seen yet: the learning rate and chance, and this rank's part of the loss.
        self._unwatched_lrs: dict[int, tuple[float, float | None]] = {}
        self._unwatched_losses: dict[int, float] = {}
        self._logs: Logs | None = None
        self._last_shown = -math.inf
        if self._ranks.is_first:
            self._window += [progress.window.get(name, [0, 0]) for name in self._names]
            self._logs = Logs(run, job, progress.step)
        self._restart_clock()
        self._new_tokens = 0

    def _restart_clock(self) -> None:
        self._started = time.perf_counter()
        self._steps = self._tokens = 0
        self._flops = self._waited = 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started

    def record(self, work: StepWork, norm: Tensor, skipped: bool, lr: float) -> None:
        step, is_fatal = self._progress.step, skipped and self._engine.zero.precision != "fp16"
        if not skipped or is_fatal:  # fp16 skips steps in search of its loss scale.
            self._unwatched_lrs[step], self._unwatched_losses[step] = (lr, work.chance), math.nan if is_fatal else 0.0
        if is_fatal:
            self.sum_over_ranks()
        once = 1 / self._ranks.size
        measures: dict[str, Measure] = {"skipped_share": (skipped * once, once)}
        if not skipped or bool(work.loss.isfinite()):
            measures |= {"loss": (work.loss.detach(), once), **work.measures}
        if not skipped:
            measures["grad_norm"] = (norm * once, once)
            measures |= {name: (squares, once) for name, squares in self._engine.squared_norms.items()}
        for name, measure in measures.items():
            for column, value in enumerate(measure):
                if isinstance(value, Tensor):
                    self._unread.append((step, (self._names.index(name), column), value))
                else:
                    self._window[self._names.index(name), column] += value
        self._steps += 1
        self._tokens += work.tokens
        self._new_tokens += work.tokens
        self._flops += work.flops

    def _local_sums(self) -> list[float]:
        if self._unread:
            steps, cells, values = zip(*self._unread, strict=True)
            for step, cell, value in zip(steps, cells, torch.stack(values).tolist(), strict=True):
                self._window[cell] += value
                if step in self._unwatched_losses and (cell == _LOSS_SUM or not math.isfinite(value)):
                    self._unwatched_losses[step] += value
            self._unread.clear()
        return [*self._window.flatten().tolist(), self._new_tokens, *self._unwatched_losses.values()]

    def _add_up(self, sums: NDArray[np.float64]) -> None:
        window, (tokens,), losses = np.split(sums.sum(0), [self._window.size, self._window.size + 1])
        lrs, self._unwatched_lrs, self._unwatched_losses = self._unwatched_lrs, {}, {}
        watch, config = self._progress.watch, self._job.config
        for (step, (lr, chance)), loss in zip(lrs.items(), losses.tolist(), strict=True):
            watch.note(step, loss, lr, config.spike_steps, chance)
            if chance and config.spike_steps and step > config.warmup_steps:
                watch.note_stall(step, loss, config.spike_steps, chance)
        self._progress.window = dict(zip(self._names, window.reshape(-1, 2).tolist(), strict=True))
        self._progress.tokens += int(tokens)
        self._new_tokens = 0

    def sum_over_ranks(self) -> None:
        """Add the ranks' sums into the progress, and raise `Diverged` if they show that. Call before saving."""
        self._add_up(self._ranks.gather_numbers(self._local_sums()))

    def local_numbers(self) -> list[float]:
        """This rank's row of the table that `log_step` takes."""
        sums, device = self._local_sums(), self._ranks.device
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
        """A line with the means since the last one, from each rank's `local_numbers`."""
        sums, speeds = np.hsplit(table, [self._window.size + 1 + len(self._unwatched_lrs)])
        self._add_up(sums)
        progress, step_seconds = self._progress, (time.perf_counter() - self._started) / self._steps
        means = {name: total / count for name, (total, count) in progress.window.items() if count}
        means |= {name: math.sqrt(means[name]) for name in NORMS if name in means}
        position = {
            **self._job.position(progress.step),
            "tokens": progress.tokens,
            "hours": progress.seconds / 3600,
        }
        line = {**means, "lr": lr, "loss_scale": self._engine.loss_scale, **position, **self._speed(speeds)}
        self._window.fill(0)
        self._restart_clock()
        if self._logs is None:
            return
        self._logs.add_training(progress.step, line)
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
            raise Diverged(f"The held-out loss is not finite by step {self._progress.step:,}")
        if self._logs is None:
            return
        self._logs.add_validation(self._progress.step, validation.metrics, validation.texts)
        log(
            f"step {self._progress.step:,}  held out:  "
            + "  ".join(f"{name} {value:.3f}" for name, value in validation.metrics.items() if "_loss/" not in name)
        )

    def flush(self) -> None:
        """A checkpoint should not be ahead of the logs."""
        if self._logs is not None:
            self._logs.flush_to_disk()

    def close(self, has_failed: bool) -> None:
        if self._logs is not None:
            self._logs.close(has_failed)
