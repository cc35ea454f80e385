"""What `--dry-run` says about a run to come, and `inspect` about one that exists."""

import collections
import json
import math
import shutil
from collections.abc import Collection

from polyenc_core.console import format_bytes, show_table, warn
from polyenc_core.lease import live_holder
from polyenc_core.storage import Json, nearest_existing
from pretrain.engine.job import Job
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.engine.recipes import GIVEN, RULE
from pretrain.engine.saving.run_folder import RunFolder, read_log
from pretrain.engine.watching.goodput import goodput

# Tokens for each GPU in a step. Below the first, the host cannot launch BERT-base's kernels as fast as a GPU runs them.
STARVED_GPU_TOKENS, BUSY_GPU_TOKENS = 16_000, 32_000
MANY_EPOCHS, USUAL_EPOCHS = 100, 10
# The host memory of a rank and its loader before they have a model. CUDA's libraries and NCCL add most of it.
_PROCESS_BYTES = {"cpu": 0.6e9, "cuda": 4e9}


def resume_step(run: RunFolder, thorough: bool = False) -> int | None:
    return next((step for step in run.checkpoints.steps() if not run.checkpoints.damage(step, thorough=thorough)), None)


def warn_of_waste(job: Job, ranks: int, on_gpu: bool) -> None:
    """Of GPUs with too little to do, and of data that is repeated too often."""
    if on_gpu and job.step_tokens / ranks < STARVED_GPU_TOKENS:
        flag, enough = job.batch_flag(BUSY_GPU_TOKENS * ranks), max(1, round(job.step_tokens / BUSY_GPU_TOKENS))
        cures = [f"start a run with {flag}"] if flag else []
        if enough < ranks:
            cures.append(f"use {enough} GPU{'s' * (enough > 1)} instead of {ranks}")
        if cures:
            warn(
                f"{job.step_tokens / ranks:,.0f} tokens a step are too few to keep a GPU busy. "
                f"To give each about {BUSY_GPU_TOKENS:,}, {', or '.join(cures)}."
            )
    inputs = job.readings_by_input()
    for name, epochs in inputs:
        if epochs >= MANY_EPOCHS:
            limit = ", unless --max-hours ends it first" if job.config.max_hours else ""
            others = ", or lower this set's --weights" if epochs > 2 * min(count for _, count in inputs) else ""
            warn(
                f"The run reads the text of {name} {epochs:,.0f} times{limit}, so the model may memorise it. Add data"
                f"{others}, or stop after {USUAL_EPOCHS} times with "
                f"--steps {math.ceil(job.total_steps * USUAL_EPOCHS / epochs)}."
            )


def show_settings(job: Job, flags: Collection[str]) -> None:
    """Every key's value and its source. `flags` are the keys that the command line set."""
    rows = []
    for key, value in job.config.shown().items():
        shown, source, rule = json.dumps(value, ensure_ascii=False), job.sources[key], job.config.rule_text(key)
        if source == GIVEN:
            source = "flag or --set" if key in flags else "recipe"
        elif source == RULE:
            source = f"rule: {rule}"
        elif job.config.trait(key, "auto") and value in (None, [], "auto"):
            shown, source = "auto", f"rule: {rule}"
        rows.append((f"{key}: {shown}", source))
    show_table(rows, header=("setting", "comes from"))


def show_plan(job: Job, run: RunFolder, ranks: int, on_gpu: bool | None = None) -> float:
    """`on_gpu` describes another machine; without it the plan is for this one. Returns a rank's bytes on its host."""
    from pretrain.devices import default_device
    from pretrain.engine.hardware.memory import LARGEST_MICRO_BATCH, activation_bytes, state_bytes
    from pretrain.engine.hardware.speed import expected_time
    from pretrain.engine.zero.config import zero_config
    from pretrain.engine.zero.engine import check_with_deepspeed, zero_config_on

    config = job.config
    if on_gpu is None:
        device = default_device()
        on_gpu, zero = device.type == "cuda", zero_config_on(device, config, alone=ranks == 1)
    else:
        zero = zero_config(config, "bf16" if on_gpu else "fp32", on_gpu, alone=ranks == 1)
        check_with_deepspeed(zero, config)
    (shape, data_rows), step_tokens = job.describe(), job.step_tokens
    per_rank = step_tokens / ranks
    micro = min(per_rank, config.micro_batch_tokens or LARGEST_MICRO_BATCH["cuda" if on_gpu else "cpu"])
    states = state_bytes(shape, zero, ranks, config)
    activations = micro * activation_bytes(shape, zero, config.activation_checkpointing, on_gpu)
    checkpoint = shape.parameters * 4 * (1 + len(OPTIMIZERS[config.optimizer].state))  # All in fp32.
    # A rank copies its part of the weights and moments to save them. With a GPU it also builds the model on the host,
    # keeps exact weights while DeepSpeed starts, and exports them.
    offloaded = 20 * shape.parameters if zero.offloads else 0
    host = _PROCESS_BYTES["cuda" if on_gpu else "cpu"] + (checkpoint + offloaded) / ranks
    host += 12 * shape.parameters if on_gpu else states + activations
    milestones = (job.total_steps - job.first_step) // config.keep_every if config.keep_every else 0
    disk = checkpoint * (config.keep_checkpoints + milestones + 1) + 4 * shape.parameters
    resumes_at = run.earlier() is not None and resume_step(run)
    start = f"continues from step {resumes_at:,}" if resumes_at else f"step {job.first_step:,}"
    if job.lineage and not resumes_at:
        start += f" of {job.lineage[-1]['run']}"
    flops = shape.token_flops * step_tokens * max(0, job.total_steps - (resumes_at or job.first_step))
    rows = {
        "steps": f"{job.total_steps:,}" + (f", or {config.max_hours:g} hours" if config.max_hours else ""),
        "tokens": f"{step_tokens * job.total_steps:,.0f} in all, {step_tokens:,.0f} a step, "
        f"{per_rank:,.0f} for each rank",
        "epochs": f"{(job.total_steps + job.steps_ahead) / job.steps_per_epoch:,.2f}",
        "learning rate": f"{config.lr:g}, {config.warmup_steps:,} warm-up steps, then {config.schedule}",
        "layout": f"{ranks} x {'GPU' if on_gpu else 'CPU'}, {zero}",
        "time": expected_time(flops, ranks, on_gpu, config.max_hours),
        "memory": f"about {format_bytes(states + activations)} for each rank: {format_bytes(states)} of state, "
        f"{format_bytes(activations)} for {micro:,.0f} tokens at once",
        "host memory": f"about {format_bytes(host)} for each rank{'' if on_gpu else ', with the above'}",
        "disk": f"about {format_bytes(disk)}: {config.keep_checkpoints + milestones} checkpoints of "
        f"{format_bytes(checkpoint)}, one being written, and the model",
        "files": f"{ranks + 1} in each checkpoint, under {run.checkpoints.folder}",
        "start": "already finished" if run.is_finished(job) else start,
    }
    show_table([("parameters", shape.parameters), *data_rows, *rows.items()])
    for note in zero.notes:
        warn(note)
    warn_of_waste(job, ranks, on_gpu)
    free = shutil.disk_usage(nearest_existing(run.path)).free
    if free < disk and not resumes_at:
        warn(
            f"The disk of {run.path} has only {format_bytes(free)} free. Lower --keep-checkpoints, "
            "or choose another --out."
        )
    return host


def describe_run(run: RunFolder, thorough: bool) -> Json:
    description, holder = run.description(), live_holder(run.path)
    metrics, validation = (
        next(iter(collections.deque(read_log(path), 1)), None) for path in (run.metrics, run.validation)
    )
    resume = resume_step(run, thorough)
    ending = next((state for state in ("finished", "diverged") if description.get(state)), "stopped")
    state, kept_step = "running" if holder else ending, math.inf
    if state == "stopped":
        kept_step = resume or 0
    elif state == "diverged":
        kept_step = description["diverged"]["from_step"]
    return {
        "type": "run",
        "kind": description["kind"],
        "state": state,
        "diverged": description.get("diverged"),
        "lineage": [{key: ancestor[key] for key in ("run", "step")} for ancestor in description.get("lineage", [])],
        "alive": holder is not None,
        "held_by": holder,
        "step": max(metrics["step"] if metrics else 0, resume or 0),
        "total_steps": description.get("total_steps"),
        "resume_step": resume,
        "checkpoints": sorted(run.checkpoints.steps()),
        "model": str(run.model) if run.model.exists() else None,
        "last_metrics": metrics,
        "last_validation": validation,
        "goodput": goodput(run, kept_step),
    }
