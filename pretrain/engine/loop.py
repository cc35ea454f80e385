"""The training loop."""

import gc
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from polyenc_core.console import ProgressBar, log, warn
from polyenc_core.errors import EXIT_UNFINISHED, NotFinite, UserError
from polyenc_core.lease import Lease
from polyenc_core.retries import retrying
from pretrain.engine.cluster import stopping
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.hardware.fast_paths import choose_fast_paths, is_compiled
from pretrain.engine.hardware.memory import fit_micro_batch, reuse_freed_memory
from pretrain.engine.job import Job, Task
from pretrain.engine.lifecycle.opening import opened
from pretrain.engine.lifecycle.rescue import end_diverged_run
from pretrain.engine.loader import loading
from pretrain.engine.mirror.background import Mirror
from pretrain.engine.progress.divergence import Diverged
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.saving import state
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.saving.tensors import StoredTensors, load_weights
from pretrain.engine.watching.monitor import Monitor
from pretrain.engine.watching.profiler import Profiler
from pretrain.engine.watching.start_watch import StartWatch
from pretrain.engine.zero.config import ZeroConfig
from pretrain.engine.zero.engine import Engine, zero_config_on
from pretrain.engine.zero.gradient_order import confirm_one_order


class _Agreement(NamedTuple):
    """The same on every rank. Tables have a row for each rank."""

    stop: int  # A signal's number, or 0.
    load_failed: bool
    unsaved_seconds: float
    seconds: float
    counts: NDArray[np.float64]
    log_numbers: NDArray[np.float64]


class _Loop:
    def __init__(
        self,
        job: Job,
        run: RunFolder,
        task: Task,
        ranks: Ranks,
        zero: ZeroConfig,
        lease: Lease | None,
        watch: StartWatch,
    ) -> None:
        self.start_watch, self.phases = watch, watch.phases
        self.job, self.config, self.run, self.task, self.ranks, self.lease = job, job.config, run, task, ranks, lease
        self.saved_step, damaged = state.newest_whole(run, ranks)
        if self.saved_step is not None:
            load_weights(task.module, StoredTensors(run.checkpoints.path(self.saved_step)))
        fast_paths = choose_fast_paths(task.module, self.config, zero, ranks)  # First, since they change the memory.
        task.run_description = ranks.on_first(run.description)
        fitted: dict[str, int] = task.run_description["micro_batch_tokens"]
        micro_batch_tokens = self.config.micro_batch_tokens or _micro_batch_tokens(fitted, job, task, ranks, zero)
        self.engine = Engine(task.module, self.config, zero, ranks, micro_batch_tokens)
        self.progress = TrainingState()
        if (step := self.saved_step) is not None:
            self.progress = state.restore(self.engine, run.checkpoints, step)
            ranks.on_first(partial(state.fall_back, run, step, damaged))
        facts = {"saved_step": step, "micro_batch_tokens": fitted, "fast_paths": fast_paths, "hosts": ranks.hosts}
        ranks.on_first(partial(run.confirm, job, **facts))
        if ranks.on_first(lambda: run.description().get("extended_at")) == self.progress.step and self.stopped_early:
            self.progress.validations_since_best = 0
        if len(ranks.on_first(run.checkpoints.steps)) == 1:  # A job that stopped in good health has kept no other.
            self.progress.watch.healthy_step = self.progress.watch.trusted_step
        # Whether an older checkpoint may be waiting until the loss shows that the newest is healthy.
        self.has_spare_checkpoint = step is not None
        self.monitor = Monitor(run, job, self.engine, self.progress, task.measures)
        watch.begin_log(self.progress)
        self.saved_at = time.monotonic()
        self.clock_start = self.saved_at - self.progress.seconds

    @property
    def stopped_early(self) -> bool:
        return self.task.patience is not None and self.progress.validations_since_best >= self.task.patience

    @property
    def is_finished(self) -> bool:
        out_of_time = self.config.max_hours is not None and self.progress.seconds >= self.config.max_hours * 3600
        return self.progress.step >= self.job.total_steps or out_of_time or self.stopped_early

    @property
    def is_validation_due(self) -> bool:
        step, every, last = self.progress.step, self.task.valid_steps, self.task.last_valid_step
        if not every or (last is not None and step > last):
            return False
        return step % every == 0 or step == last or self.is_finished

    def train(self, batches: Iterator[Any], bar: ProgressBar, profiler: Profiler) -> int:
        """Returns the signal that stopped the run, or 0 once it is finished."""
        config, progress, engine = self.config, self.progress, self.engine
        if progress.step == 0 and self.task.valid_steps:
            self.validate()
        lr, is_best, first_step = 0.0, False, progress.step
        while True:
            profiler.between_steps(progress.step)
            has_stepped = progress.step > first_step
            logs = has_stepped and (progress.step % config.log_steps == 0 or self.is_finished)
            with self.phases.during("storage"), self.monitor.waiting_for_data():
                batch = None if self.is_finished else next(batches)
            agreed = self.agree(batch, logs)
            if logs:
                with self.phases.during("storage"):
                    self.monitor.log_step(lr, agreed.log_numbers)
                    self.drop_spare_checkpoint()
            is_due = any(every and progress.step % every == 0 for every in (config.save_steps, config.keep_every))
            is_overdue = agreed.unsaved_seconds >= config.save_minutes * 60
            is_last = self.is_finished or bool(agreed.stop) or agreed.load_failed
            if self.is_finished:
                progress.watch.note_end(progress.step, config.spike_steps)
            if is_best or is_due or is_overdue or is_last:
                self.save(is_last)
            if agreed.load_failed:
                self.ranks.on_each(partial(_raise_if_error, batch))
            if self.is_finished or agreed.stop:
                return 0 if self.is_finished else agreed.stop

            progress.step, progress.seconds = progress.step + 1, agreed.seconds
            self.phases.begin_step()
            engine.step_number = progress.step
            lr = progress.learning_rate(self.job.total_steps, config)
            work = self.task.accumulate(engine, batch, agreed.counts)
            self.monitor.record(work, *engine.step(lr), lr)
            bar.advance()

            is_best = self.is_validation_due and self.validate()

    def agree(self, batch: Any, logs: bool) -> _Agreement:
        """A step's one exchange between hosts, about the step before and the batch for the next.

        Signals and clocks differ between ranks, so what follows from them is decided together.
        """
        load_failed, now = isinstance(batch, UserError), time.monotonic()
        local_counts = [] if batch is None or load_failed else self.task.count(batch, self.engine.micro_batch_tokens)
        with self.phases.during("storage"):
            is_replaced = self.lease is not None and self.lease.seems_lost()
        parts: list[list[float]] = [
            [stopping.received(), load_failed, is_replaced, now - self.saved_at, now - self.clock_start],
            [self.engine.gradient_order.take_digest()],
            [*local_counts, *[0] * (self.task.max_counts - len(local_counts))],
            self.monitor.local_numbers() if logs else [],
        ]
        table = self.ranks.gather_numbers([number for part in parts for number in part])
        flags, digests, counts, log_numbers = np.hsplit(table, np.cumsum([len(part) for part in parts[:-1]]))
        stop, any_failed, any_replaced, unsaved_seconds, seconds = flags.max(0).tolist()
        confirm_one_order(digests.flatten().tolist(), self.ranks.is_first)
        if any_replaced:
            self.ranks.on_first(self.confirm_lease)
        return _Agreement(int(stop), bool(any_failed), unsaved_seconds, seconds, counts, log_numbers)

    def confirm_lease(self) -> None:
        """A job that was frozen, and has been replaced, must not add to its successor's logs."""
        if self.lease is not None:
            self.lease.confirm()

    def validate(self) -> bool:
        """Whether this is the best model so far."""
        started = time.perf_counter()
        try:
            with self.phases.during("validation"), self.engine.whole_model() as module:
                validation = self.task.validate(module, self.engine.micro_batch_tokens)
        except NotFinite:
            raise Diverged(f"The held-out scores are not finite by step {self.progress.step:,}") from None
        with self.phases.during("storage"):
            self.ranks.on_first(self.confirm_lease)
            self.monitor.log_validation(validation, time.perf_counter() - started)
        if self.progress.step == 0:
            return False
        # The extra validation at the end must not move the schedule of a run that is later made longer.
        if self.task.valid_steps and self.progress.step % self.task.valid_steps == 0 and "loss" in validation.metrics:
            self.progress.note_loss(validation.metrics["loss"], self.config)
        return self.task.best_by is not None and self.progress.note_metric(validation.metrics[self.task.best_by])

    def save(self, is_last: bool) -> None:
        progress, is_new = self.progress, self.progress.step not in (0, self.saved_step)
        if is_new:
            self.monitor.sum_over_ranks()
            with self.phases.during("saving"):
                self.start_watch.log_time()  # The training so far is what this checkpoint keeps.
                self.monitor.flush()
                self.drop_spare_checkpoint()
                state.save(self.engine, progress, self.run, self.lease, self.config)
            self.saved_step, self.has_spare_checkpoint = progress.step, True
        if is_new or is_last:
            self.prune(progress.watch.trusted_step if is_last else progress.watch.healthy_step)
        self.saved_at = time.monotonic()

    def drop_spare_checkpoint(self) -> None:
        if self.has_spare_checkpoint and self.progress.watch.healthy_step >= (self.saved_step or 0):
            self.has_spare_checkpoint = False
            self.prune(self.progress.watch.healthy_step)

    def prune(self, healthy_step: int) -> None:
        def prune_as_holder() -> None:
            self.confirm_lease()
            may_stall = self.progress.watch.is_at_chance and not self.is_finished
            self.run.prune(self.config, healthy_step, also=self.job.first_step if may_stall else None)

        with self.phases.during("storage", counted_as="saving"):
            self.ranks.on_first(prune_as_holder)

    def end_as_diverged(self, error: Diverged) -> None:
        try:
            self.monitor.sum_over_ranks()  # The steps that are not yet logged may show an earlier cause.
        except Diverged as earlier:
            error = earlier
        self.ranks.on_first(partial(end_diverged_run, str(error), self.job, self.run, self.progress))

    def finish(self) -> None:
        run, progress = self.run, self.progress
        chosen = progress.best_step or progress.step
        is_gone = chosen not in run.checkpoints.steps()
        if not (is_gone and run.exported_step() == chosen):
            if is_gone:
                warn(f"Step {chosen:,} was the best, but its checkpoint is gone. The last step takes its place.")
                chosen = progress.step
            retrying(partial(self.job.export, run, run.checkpoints.for_export(chosen), run.model))
        reason = ""
        if self.stopped_early:
            reason = " Validation had stopped improving."
        elif progress.step < self.job.total_steps:
            reason = " --max-hours was reached."
        log(f"Finished at step {progress.step:,}.{reason} The model of step {chosen:,} is in {run.model}.")
        _report(self.job, run, progress, self.stopped_early)


def _report(job: Job, run: RunFolder, progress: TrainingState, stopped_early: bool) -> None:
    retrying(partial(job.final_report, run))
    run.update(finished={"step": progress.step, "seconds": progress.seconds, "stopped_early": stopped_early})


def _raise_if_error(batch: object) -> None:
    if isinstance(batch, UserError):
        raise batch


def _micro_batch_tokens(fitted: dict[str, int], job: Job, task: Task, ranks: Ranks, zero: ZeroConfig) -> int:
    """Fitted once for each layout and then stored, since dropout and rounding depend on it."""
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    modes = ", recomputing" * job.config.activation_checkpointing + ", compiled" * is_compiled(task.module)
    key = ranks.on_first(lambda: f"{ranks.size} x {device}, {zero}{modes}")
    if key not in fitted:
        fitted[key] = fit_micro_batch(task, zero, ranks, job.config)
    return fitted[key]


def _build_task(job: Job, run: RunFolder, ranks: Ranks) -> Task:
    built: list[Task] = []

    def attempt() -> None:
        torch.manual_seed(job.config.seed)
        built.append(job.task(run, ranks))

    ranks.on_each(partial(retrying, attempt))  # A task stays on its rank, and only a failure is shared.
    return built[0]


def train(job: Job, run: RunFolder, ranks: Ranks) -> int:
    """Run or resume a job on these ranks. Returns the exit code."""
    config = job.config
    zero = ranks.on_each(lambda: zero_config_on(ranks.device, config, alone=ranks.size == 1))[0]
    if ranks.device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, where the GPU has it.
    else:
        reuse_freed_memory()
    with opened(job, run, ranks) as lease, ExitStack() as stack:
        if not job.total_steps and not ranks.on_first(run.checkpoints.steps):
            ranks.on_first(partial(run.confirm, job))
            ranks.on_first(partial(_report, job, run, TrainingState(), False))
            return 0
        watch = StartWatch(run, ranks, config, stack)
        task = _build_task(job, run, ranks)
        # DeepSpeed asks for full collections, each of which would walk the libraries' million objects.
        gc.freeze()
        stack.callback(gc.unfreeze)
        loop = _Loop(job, run, task, ranks, zero, lease, watch)
        stack.push(lambda _, error, __: loop.monitor.close(has_failed=error is not None))
        if ranks.is_first:
            for note in zero.notes:
                warn(note)
            log(
                f"{task.shape.parameters:,} parameters, {job.total_steps:,} steps; "
                f"{ranks.size} x {ranks.device.type}, {zero}, "
                f"micro-batches of up to {loop.engine.micro_batch_tokens:,} tokens. Watch with: "
                f"tensorboard --logdir {run.tensorboard}"
            )
        steps = range(loop.progress.step, job.total_steps)
        traced_steps = config.profile_steps if ranks.is_first else None
        with (
            loading(task.load, steps, config.loader_workers) as batches,
            ProgressBar("Training", job.total_steps, steps.start, visible=ranks.is_first, plain=False) as bar,
            closing(Profiler(run.traces, traced_steps, steps)) as profiler,
        ):
            mirror = stack.enter_context(Mirror(run, config, ranks.is_first))
            try:
                stop = loop.train(batches, bar, profiler)
            except Diverged as error:
                loop.end_as_diverged(error)
            finally:
                watch.phases.enter("finishing")
        if not stop:
            ranks.on_first(loop.finish)
            ranks.on_first(mirror.finish)
            return 0
        if ranks.is_first:
            log(
                f"Stopped by {signal.Signals(stop).name} after step {loop.progress.step:,}, with the state saved. "
                f"{ranks.advice}"
            )
    ranks.gather(None)  # Slurm may kill the others as soon as one rank has left.
    return EXIT_UNFINISHED
